"""Closed-loop success on `place`, of policies that are trained on exported demonstrations."""

import json
import subprocess
import sys

from benchmarks.lerobot.environment import PYTHON, ROOT, make_environment
from benchmarks.tables import print_table

EPISODE_COUNT, ACT_EPISODE_COUNT = 30, 5
FIXED_VIEW = "37"  # degrees; a policy without calibration needs the camera where it was
ACT_OPTIONS = {  # a small transformer, for one CPU core
    "steps": 300,
    "batch_size": 8,
    "num_workers": 0,
    "log_freq": 50,
    "dataset.video_backend": "pyav",
    "policy.type": "act",
    "policy.device": "cpu",
    "policy.push_to_hub": "false",
    "policy.chunk_size": 10,
    "policy.n_action_steps": 10,
    "policy.dim_model": 128,
    "policy.dim_feedforward": 512,
    "policy.n_encoder_layers": 2,
    "policy.use_vae": "false",
    "policy.dropout": 0,
    "policy.optimizer_lr": 3e-4,
}
# `lerobot-train`. Denormal numbers would slow it down on a CPU.
_TRAIN_SCRIPT = """import torch
from lerobot.scripts.lerobot_train import main
torch.set_flush_denormal(True)
main()"""


def run_command(output_directory, *arguments):
    """Runs `perception` unless `output_directory` has files. Returns that directory."""
    if not any(output_directory.glob("[!.]*")):
        command = [sys.executable, "-m", "perception", *arguments, "--out", output_directory]
        subprocess.run(list(map(str, command)), check=True)
    return output_directory


def collect_bags(directory, *options):
    return run_command(directory, "collect", "--episodes", EPISODE_COUNT, "--rate", 5, *options)


def count_successes(directory, *options):
    summary = json.loads((run_command(directory, "eval", *options) / "summary.json").read_text())
    return f"{summary['successes']} of {summary['episodes']}"


def compare_round_trip(directory):
    bags, rows = collect_bags(directory / "bags"), []
    for data in (bags, run_command(directory / "export", "export", bags)):
        options = "--architecture", "waypoint", "--afresh", "--steps", 500
        model = run_command(directory / f"{data.name}_model", "train", "policy", data, *options)
        options = "--model", model, "--episodes", EPISODE_COUNT
        rows.append([data.name, count_successes(directory / f"{data.name}_eval", *options)])
    print_table("The waypoint policy, from unseen views", ["Trained on", "Successes"], rows)


def export_fixed_view(directory, name, *size):
    bags = collect_bags(directory / "fixed", "--views", FIXED_VIEW)
    return run_command(directory / name, "export", bags, "--size", *size)


def evaluate_uncalibrated(directory):
    """A mapping that names the cameras makes the reader ignore the depth and the calibration."""
    dataset = export_fixed_view(directory, "small", 160, 120)
    mapping = directory / "uncalibrated.yaml"
    mapping.write_text(f"dataset: {dataset.name}\ncameras: [observation.images.front]\n")
    options = "--architecture", "dense", "--steps", 600
    model = run_command(directory / "uncalibrated_model", "train", "policy", mapping, *options)
    options = "--model", model, "--episodes", 10, "--views", FIXED_VIEW
    rows = [["dense", count_successes(directory / "uncalibrated_eval", *options)]]
    print_table("RGB only, uncalibrated, from the training view", ["Policy", "Successes"], rows)


def train_act(directory):
    """Runs `lerobot-train`, and returns its checkpoint."""
    checkpoint = directory / "act/checkpoints/last/pretrained_model"
    if not checkpoint.exists():
        _cache_resnet_weights(directory / "torch/hub/checkpoints/resnet18-f37072fd.pth")
        dataset = export_fixed_view(directory, "tiny", 80, 60)
        paths = {"dataset.root": dataset, "output_dir": directory / "act"}
        options = ACT_OPTIONS | paths | {"dataset.repo_id": "local/place"}
        command = [PYTHON, "-c", _TRAIN_SCRIPT]
        command += [f"--{name}={value}" for name, value in options.items()]
        subprocess.run(command, env=make_environment(directory), cwd=directory, check=True)
    return checkpoint


def evaluate_act(directory):
    command = [PYTHON, ROOT / "examples/serve_lerobot.py", train_act(directory), "--port", "0"]
    environment = make_environment(directory)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "ws://" in line).split()[-1]
            options = "--policy-server", url, "--policy-latency", 0.1
            options += "--episodes", ACT_EPISODE_COUNT, "--views", FIXED_VIEW
            rows = [["ACT", count_successes(directory / "act_eval", *options)]]
        finally:
            server.terminate()
    print_table("Through the supervisor, from the training view", ["Policy", "Successes"], rows)


def _cache_resnet_weights(path):
    """Fills torchvision's cache from Hugging Face, from which the project gets all its weights."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), path)
