"""Trains and scores policies on Meta-World, with no option, constant or rule for any task."""

import argparse
import sys
from pathlib import Path

from benchmarks.meta_world import commands
from benchmarks.meta_world.demonstrations import DEMONSTRATION_SEEDS
from benchmarks.meta_world.evaluation import FIRST_EVALUATION_SEED
from benchmarks.meta_world.tasks import HARD_TASKS, INSTRUCTIONS
from perception.errors import PerceptionError
from perception.utils.allocator import reuse_large_buffers

MODEL_DIRECTORY = Path(__file__).with_name("model")
MULTI_TASK_STEPS = 6500


def parse_task(text):
    if (task := text.removesuffix("-v3")) not in INSTRUCTIONS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(INSTRUCTIONS)}")
    return task


def parse_count(text):
    if (count := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{count} is not positive")
    return count


def parse_seed(text):
    if (seed := int(text)) < DEMONSTRATION_SEEDS.stop:
        raise argparse.ArgumentTypeError(
            f"{seed} is below {DEMONSTRATION_SEEDS.stop}; those seeds are the demonstrations'"
        )
    return seed


def build_parser():
    parser = argparse.ArgumentParser("python -m benchmarks.meta_world", description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name, description, default_tasks):
        command = subparsers.add_parser(name, help=description, description=description)
        command.add_argument("tasks", nargs="*", type=parse_task, default=list(default_tasks))
        return command

    per_task = add_command("per-task", "Train and score a model for each task.", HARD_TASKS)
    per_task.add_argument("--architecture", choices=commands.DEFAULT_STEPS, default="dense")
    per_task.add_argument("--steps", type=parse_count, help=f"default: {commands.DEFAULT_STEPS}")
    add_command("collect", "Cache the features that `train` reads.", INSTRUCTIONS)
    train = add_command("train", "Train one dense model on all tasks.", INSTRUCTIONS)
    train.add_argument("--steps", type=parse_count, default=MULTI_TASK_STEPS)
    evaluate = add_command("evaluate", "Score one model on all tasks.", INSTRUCTIONS)
    evaluate.add_argument("--model", type=Path, default=MODEL_DIRECTORY)
    for command in (per_task, evaluate):
        command.add_argument("--episodes", type=parse_count, default=10, help="for each task")
        command.add_argument("--seed", type=parse_seed, default=FIRST_EVALUATION_SEED)
    for command in (per_task, train, evaluate):
        command.add_argument("--out", type=Path, required=True)
    return parser


def run_command(arguments):
    tasks = list(dict.fromkeys(arguments.tasks))
    if arguments.command == "collect":
        commands.collect_features(tasks)
    elif arguments.command == "train":
        commands.train_model(tasks, arguments.steps, arguments.out)
    else:
        seeds = range(arguments.seed, arguments.seed + arguments.episodes)
        if arguments.command == "evaluate":
            commands.evaluate_model(tasks, arguments.model, seeds, arguments.out)
        else:
            steps = arguments.steps or commands.DEFAULT_STEPS[arguments.architecture]
            commands.benchmark_tasks(tasks, arguments.architecture, steps, seeds, arguments.out)


if __name__ == "__main__":
    reuse_large_buffers()
    try:
        run_command(build_parser().parse_args())
    except PerceptionError as error:
        sys.exit(str(error))
