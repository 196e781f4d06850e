"""The files that version 0.1.0 wrote, and the computations whose outputs it stored."""

import lzma
import shutil
from functools import cache
from itertools import islice

import numpy as np

from perception.api import Pipeline, make_frame
from perception.config.rig import load_rig
from perception.datasets.goal_images import load_goal_image
from perception.datasets.recording import Recording
from perception.engines.runtime import choose_runtime
from perception.policies.mpc.model import WorldModel
from perception.policies.mpc.planner import Planner
from perception.policies.pipeline import InferencePipeline
from perception.vision.backbone import resolve_encoder_config
from perception.vision.config import MemoryConfig
from perception.vision.pipeline import VisionPipeline
from support.data import ROOT

FIXTURES = ROOT / "tests/fixtures/v0.1.0"
BAG = FIXTURES / "place_007000"
INSTRUCTION = "put the red cube in the tray"  # of the bag, and so of the models trained on it
# Verbatim from the shipped policy's training set. Version 0.1.0 encoded any other sentence as it
# was, whereas later versions encode the matching training sentence.
SHIPPED_INSTRUCTION = "place the red cube into the tray."


def extract_model(name, output_directory):
    """Copies a model's directory and decompresses its weights. Returns the copy's path."""
    directory = shutil.copytree(FIXTURES / name, output_directory / name)
    for archive in directory.glob("*.xz"):
        archive.with_suffix("").write_bytes(lzma.decompress(archive.read_bytes()))
        archive.unlink()
    return directory


@cache
def read_observations():
    """The approach, the grasp and the start of the transport, at 2 Hz."""
    return list(islice(Recording(BAG), 8))


def _stack_chunks(chunks):
    return {
        name: np.stack([getattr(chunk, name) for chunk in chunks])
        for name in ("times", "poses", "widths")
    }


def compute_policy_outputs(model_directory=None):
    pipeline = Pipeline(model_directory, engine="pytorch")
    pipeline.instruct(INSTRUCTION if model_directory else SHIPPED_INSTRUCTION)
    chunks, features, centres = [], [], []
    for index, observation in enumerate(read_observations()):
        (view,) = observation.frames
        frame = make_frame(view.color, view.depth, view.intrinsics.matrix, view.pose)
        tokens = pipeline.tokens(frame, view.joints, observation.hand.width, index / 2)
        chunks.append(pipeline.act(tokens))
        features.append(tokens.features[0, ::7, ::13].numpy().copy())
        centres.append(tokens.centres().numpy())
    return {"features": np.stack(features), "centres": np.stack(centres), **_stack_chunks(chunks)}


def compute_planner_outputs(model_directory=None):
    """The first plan from each of three frames, towards the cube in the tray."""
    workspace = load_rig(BAG / "rig.yaml").workspace
    stack = InferencePipeline(
        Planner(WorldModel.load(model_directory), 1, choose_runtime("pytorch"), workspace)
    )
    stack.policy.set_goal_images([list(load_goal_image(str(FIXTURES / "goal")).values())])
    chunks, costs = [], []
    for observation in read_observations()[:3]:
        stack.reset()
        chunks.append(stack(observation))
        costs.append(stack.policy.goal_monitor.cost)
    (goal,) = stack.policy.goals
    return {
        "goal_end_effector": goal.hand,
        "goal_objects": goal.objects.positions,
        "goal_latent": goal.latent.numpy(),
        "costs": np.array(costs),
        **_stack_chunks(chunks),
    }


def compute_encoder_outputs(encoder_directory):
    config = resolve_encoder_config(
        {"backbone": str(encoder_directory), "descriptor": "token"}, grid=(4, 3)
    )
    tokens = VisionPipeline(config, MemoryConfig(), 1, choose_runtime("pytorch"))(
        read_observations()[0]
    )
    return {"features": tokens.features.numpy(), "descriptor": tokens.memory.descriptor.numpy()}


def compute_image_summary(frame):
    return {
        "color": frame.color[::40, ::40],
        "depth": frame.depth[::40, ::40] * frame.depth_scale,
        "intrinsics": frame.intrinsics.matrix,
        "camera_pose": frame.pose,
    }


def compute_bag_outputs(observations):
    summaries = [
        compute_image_summary(observation.frames[0])
        | {
            "stamp_ns": observation.stamp_ns,
            "joints": observation.frames[0].joints,
            "end_effector_pose": observation.hand.pose,
            "gripper_width": observation.hand.width,
        }
        for observation in observations
    ]
    return {name: np.array([summary[name] for summary in summaries]) for name in summaries[0]}


# Absolute, in each output's unit. Other outputs must match to 1e-6, and integers exactly.
_TOLERANCES = {
    "features": 2e-3,
    "descriptor": 2e-3,
    "centres": 1e-4,
    "poses": 1e-3,
    "widths": 1e-3,
    "goal_end_effector": 1e-3,
    "goal_objects": 1e-4,
    "goal_latent": 1e-3,
    "costs": 1e-3,
    "color": 2,  # JPEG decoders may round differently
}


def assert_matches_release(outputs, name):
    with np.load(FIXTURES / f"outputs/{name}.npz") as stored:
        assert set(outputs) == set(stored)
        for key, expected in stored.items():
            actual = np.asarray(outputs[key])
            assert actual.shape == expected.shape, key
            if expected.dtype == np.int64:
                np.testing.assert_array_equal(actual, expected, err_msg=key)
            else:
                tolerance = _TOLERANCES.get(key, 1e-6)
                np.testing.assert_allclose(
                    actual.astype(float), expected, rtol=0, atol=tolerance, err_msg=key
                )
