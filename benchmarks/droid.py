"""The world model on real Franka episodes: python -m benchmarks.droid FOLDER

FOLDER holds DROID episodes in Ctrl-World's layout. They have no depth, so tokens are 2D.
"""

import json
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.tables import print_table
from perception.config.calibration_files import ExtrinsicsConfig
from perception.config.rig import CameraConfig, load_rig
from perception.datasets.factory import open_episodes
from perception.evaluation.replay import ReplayConfig, replay_episodes
from perception.intrinsics import Intrinsics
from perception.policies.mpc.training.train import train_planner
from perception.ros_io.bags.writer import BagWriter
from perception.ros_io.messages import JOINT_STATE, build_message, make_header, pack_message
from perception.sim.drivers import make_camera_info_message, make_image_message
from perception.training.config import TrainConfig
from perception.types import SECOND

JOINT_NAMES = [*(f"panda_joint{index}" for index in range(1, 8)), "panda_finger_joint1"]


def write_bag(directory, split, name, path, cameras=2):
    """Converts an episode's fixed cameras. Their poses are unknown, and unused without depth."""
    episode = json.loads((directory / "annotation" / split / f"{name}.json").read_text())
    videos = [
        cv2.VideoCapture(str(directory / x["video_path"])) for x in episode["videos"][:cameras]
    ]
    views = {
        str(n): CameraConfig(color=f"view{n}/image", pose=ExtrinsicsConfig.from_pose(np.eye(4)))
        for n in range(cameras)
    }
    rig = load_rig().model_copy(update={"cameras": views})
    states = (episode[f"observation.state.{part}_position"] for part in ("joint", "gripper"))
    with BagWriter(path, rig) as bag:
        for step, (q, closed_fraction) in enumerate(zip(*states, strict=True)):
            stamp = make_header(now_ns := SECOND + step * SECOND // 15)
            position, empty = np.array([*q, 0.04 * (1 - closed_fraction)]), np.empty(0)
            contents = {
                "joint_states": build_message(
                    JOINT_STATE, stamp, JOINT_NAMES, position, empty, empty
                )
            }
            for index, video in enumerate(videos if step % 3 == 0 else ()):
                if (image := video.read()[1]) is not None:
                    intrinsics = Intrinsics(*image.shape[1::-1], 200.0, 200.0, 160.0, 96.0)
                    contents[f"view{index}/camera_info"] = make_camera_info_message(
                        stamp, intrinsics
                    )
                    contents[f"view{index}/image"] = make_image_message(stamp, image, "bgr8")
            for topic, content in contents.items():
                bag.write_message(pack_message(rig.resolve_topic(topic), content, now_ns))


def aggregate_scores(summary):
    """Returns the query count of all bags, and the accuracy in % by metric and predictor."""
    scores = [bag["foresight"] for bag in summary["bags"] if bag["foresight"]["questions"]]
    counts = [score["questions"] for score in scores]
    return sum(counts), {
        metric: {
            predictor: np.average([s[metric][predictor] for s in scores], weights=counts)
            for predictor in scores[0][metric]
        }
        for metric in ("retrieval", "matching")
    }


def main(directory, temporary_directory):
    bags = {"train": [], "val": []}
    for split, paths in bags.items():
        for file in sorted((directory / "annotation" / split).glob("*.json")):
            paths.append(temporary_directory / f"{split}_{file.stem}")
            write_bag(directory, split, file.stem, paths[-1])
    train_planner(open_episodes(bags["train"]), TrainConfig(), temporary_directory / "model")
    rows = []
    for split, paths in bags.items():
        summary = replay_episodes(
            open_episodes(paths),
            temporary_directory / split,
            ReplayConfig(temporary_directory / "model"),
        )
        count, scores = aggregate_scores(summary)
        for metric, accuracies in scores.items():
            rows.append(
                [
                    split,
                    count,
                    metric,
                    accuracies["model"],
                    accuracies["blind"],
                    accuracies["chance"],
                ]
            )
    print_table(
        "DROID, per cent right", ["Split", "Questions", "", "Model", "Blind", "Chance"], rows
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_path:
        main(Path(sys.argv[1]), Path(temporary_path))
