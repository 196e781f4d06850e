"""Serves a LeRobot checkpoint that was trained on a data set from `perception export`.

Run it in LeRobot's environment, with msgpack and websockets installed:

    PYTHONPATH=ros2_ws/src/perception python examples/serve_lerobot.py CHECKPOINT/pretrained_model
    perception eval --policy-server ws://127.0.0.1:8000
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference

from perception.policies.remote.server import serve_policy

ACTION_NAMES = ["tcp.x", "tcp.y", "tcp.z", *(f"tcp.r{n}" for n in range(1, 7)), "gripper.width"]


class LeRobotPolicy:
    def __init__(self, checkpoint, device):
        self.config = config = PreTrainedConfig.from_pretrained(checkpoint)
        config.device = device or config.device
        self.policy = get_policy_class(config.type).from_pretrained(checkpoint, config=config)
        overrides = {"device_processor": {"device": config.device}}
        self.preprocess, self.postprocess = make_pre_post_processors(
            config, str(checkpoint), preprocessor_overrides=overrides
        )

    @torch.inference_mode()
    def predict_actions(self, observation):
        config, inputs = self.config, {}
        for key, feature in config.input_features.items():
            if key not in observation:
                raise KeyError(f"The checkpoint needs {key}, but got {', '.join(observation)}.")
            inputs[key] = np.array(observation[key])
            if key in config.image_features:  # resized as `perception export --size` does
                inputs[key] = cv2.resize(
                    inputs[key], feature.shape[:0:-1], interpolation=cv2.INTER_AREA
                )
        batch = prepare_observation_for_inference(inputs, config.device, observation.get("task"))
        batch = self.preprocess(batch)
        # After a reset, the first call runs the network, and the others return its queued steps.
        self.policy.reset()
        steps = [self.policy.select_action(dict(batch)) for _ in range(config.n_action_steps)]
        return {"actions": torch.cat(list(map(self.postprocess, steps))).float().cpu().numpy()}


def read_frame_rate(checkpoint, dataset_directory):
    """Exits unless the training data has the action layout that the client executes."""
    train_config_path = checkpoint / "train_config.json"
    if not dataset_directory and train_config_path.is_file():
        dataset_directory = json.loads(train_config_path.read_text())["dataset"]["root"]
    if not (dataset_directory and (path := Path(dataset_directory, "meta/info.json")).is_file()):
        raise SystemExit("The training data set's meta/info.json was not found. Give --dataset.")
    info = json.loads(path.read_text())
    if (names := info["features"]["action"]["names"]) != ACTION_NAMES:
        raise SystemExit(f"The actions in {path} are {names}, but {ACTION_NAMES} are expected.")
    return info["fps"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="a pretrained_model directory")
    parser.add_argument("--dataset", help="the training data (default: from the checkpoint)")
    parser.add_argument("--device", help="default: the checkpoint's, if it is available")
    parser.add_argument("--host", default="127.0.0.1", help="the server has no authentication")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    if not (arguments.checkpoint / "config.json").is_file():
        parser.error(f"{arguments.checkpoint} has no config.json")
    fps = read_frame_rate(arguments.checkpoint, arguments.dataset)
    policy = LeRobotPolicy(arguments.checkpoint, arguments.device)
    metadata = {"preset": "lerobot", "fps": fps}
    serve_policy(policy.predict_actions, metadata, arguments.host, arguments.port)
