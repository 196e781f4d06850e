"""The findings of `perception doctor` about the cameras' poses."""

from collections.abc import Iterator, Sequence

from perception.calibration.monitor import CameraPoseMonitor, describe_fault
from perception.config.rig import Rig
from perception.sensors.pose_check import check_pose
from perception.types import Observation
from perception.utils.findings import Finding


def check_camera_poses(rig: Rig, observations: Sequence[Observation]) -> Iterator[Finding]:
    """One finding for each camera, from the latest few consecutive `observations`. It is ok only
    for a confirmed pose, and FAIL for one that is wrong or that prevents enabling."""
    assessments = CameraPoseMonitor(rig).assess_cameras(observations)
    for index, (name, camera) in enumerate(rig.cameras.items()):
        assessment = assessments[name]
        if assessment.status == "confirmed":
            yield Finding("ok", f"The pose of camera {name} is confirmed {assessment.reason}.")
        elif (
            finding := check_pose(name, observations[-1], index, rig.robot_model)
        ).level == "FAIL":
            yield finding  # which names the mistake, if it is a common one
        elif camera.verify_pose or assessment.status == "wrong":
            yield Finding("FAIL", f"Camera {name}: {describe_fault(name, camera, assessment)}.")
        else:
            yield Finding(
                "warn",
                f"The pose of camera {name} is not confirmed. With `verify_pose: false`, "
                "the arm can be enabled even if it is wrong.",
            )
