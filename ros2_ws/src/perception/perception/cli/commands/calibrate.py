"""`perception calibrate`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING

from perception.cli.arguments import (
    add_rig_argument,
    parse_path,
)
from perception.errors import PerceptionError

if TYPE_CHECKING:
    from perception.calibration.result import CalibrationResult

_INSTRUCTIONS = (
    "Move the arm through a dozen distinct joint configurations, with the hand rotated and tilted, "
    "and pause at each. A fixed camera must see the hand and the forearm, and a wrist camera the "
    "table."
)


def add_arguments(parser: ArgumentParser) -> None:
    help_text = "a recording of a dozen joint configurations (default: the rig's live topics)"
    parser.add_argument("bag", type=parse_path, nargs="?", metavar="BAG", help=help_text)
    add_rig_argument(parser, "its cameras' poses are ignored", required=True)


def run(arguments: Namespace) -> int:
    """Print each camera's `pose`, or why its calibration failed."""
    from perception.calibration.procedure import (
        CalibrationSampler,
        calibrate_camera,
        reset_camera_poses,
    )
    from perception.config.rig import load_rig
    from perception.datasets.recording import Recording

    rig, samples = load_rig(arguments.rig), CalibrationSampler()
    if arguments.bag:
        for observation in Recording(arguments.bag, reset_camera_poses(rig)):
            samples.add_observation(observation)
    else:
        from perception.nodes.tools.snapshot import receive_observations

        print(f"{_INSTRUCTIONS}\nPress Enter when that is done.", flush=True)
        receive_observations(reset_camera_poses(rig), samples.add_observation)
    exit_code = 0
    for index, (name, camera) in enumerate(rig.cameras.items()):
        frames = samples.get_frames(index)
        try:
            result = calibrate_camera(rig.robot_model, frames, camera, rig.simulated)
            print(_format_pose_entry(name, result, rig.base_frame))
        except PerceptionError as error:
            print(f"# Camera {name} FAILED. {error}\n# {_INSTRUCTIONS}")
            exit_code = 1
    return exit_code


def _format_pose_entry(name: str, result: "CalibrationResult", base_frame: str) -> str:
    """Return YAML with the indentation of a rig file."""
    from perception.geometry import get_rotation
    from perception.robots.names import get_name_prefix

    prefix = get_name_prefix(base_frame) if base_frame.endswith("link0") else "fr3_"
    lines = [
        f"# Camera {name}: {result.sample_count} joint configurations, "
        f"residual {1e3 * result.residual:.1f} mm; "
        f"fits to two subsets agree within {1e3 * result.translation_difference:.1f} mm "
        f"and {result.rotation_difference:.2f}°.",
        "    pose:",
        *([f"      parent: {prefix}hand"] if result.is_on_wrist else []),
        f"      translation: {_format_vector(result.pose[:3, 3], 4)}",
        f"      rotation_xyzw: {_format_vector(get_rotation(result.pose).as_quat(), 6)}",
    ]
    return "\n".join(lines)


def _format_vector(values: Iterable[float], digits: int) -> str:
    return f"[{', '.join(f'{value:.{digits}f}' for value in values)}]"
