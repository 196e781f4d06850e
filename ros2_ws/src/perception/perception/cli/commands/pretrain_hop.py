"""`perception pretrain hop`."""

from argparse import ArgumentParser, Namespace

from perception.cli import outputs
from perception.cli.arguments import (
    add_demonstration_arguments,
    add_descriptor_argument,
    add_training_arguments,
    make_train_config,
    open_training_episodes,
    use_training_workers,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_demonstration_arguments(parser)
    tasks = ("mlm", "tim", "tom", "gom", "aph")
    parser.add_argument("--tasks", choices=tasks, nargs="+", default=tasks, help="default: all")
    add_descriptor_argument(parser)
    add_training_arguments(parser, "trunk", 2000)


def run(arguments: Namespace) -> None:
    with outputs.open_output(arguments, outputs.MODELS["trunk"]) as output_directory:
        from perception.policies.waypoint.hop.pretrain import pretrain_hop

        config, episodes = make_train_config(arguments), open_training_episodes(arguments)
        with use_training_workers(arguments):
            summary = pretrain_hop(episodes, config, output_directory, tasks=arguments.tasks)
    print(f"Pre-trained on {summary['episodes']} episodes, and wrote {arguments.out}")
    for name, accuracy in summary.get("per_cent_right", {}).items():
        template = "{with_hand}%, or {misled}% with a mismatched trajectory; chance is {chance}%"
        print(f"  {name.upper()} validation accuracy: {template.format(**accuracy)}")
