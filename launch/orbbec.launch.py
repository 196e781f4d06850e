"""The Orbbec driver, with the stack's DDS settings, host timestamps and registered depth.

ros2 launch perception orbbec.launch.py camera_model:=gemini_330_series [the driver's arguments]
"""

from pathlib import Path

from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription, OpaqueFunction
from launch.substitutions import LaunchConfiguration

from launch import LaunchDescription


def include_driver(context):
    camera_model = LaunchConfiguration("camera_model").perform(context)
    defaults = {
        "depth_registration": "true",
        "enable_frame_sync": "true",
        # `device` is the camera's own clock, and `global` maps it to the host's. The driver does
        # not default to `global` for the original Femto, so that uses the time of arrival.
        "time_domain": "system" if camera_model == "femto" else "global",
    }
    driver = {"driver_package": "orbbec_camera", "driver_file": f"{camera_model}.launch.py"}
    return [
        *(DeclareLaunchArgument(name, default_value=value) for name, value in defaults.items()),
        IncludeLaunchDescription(
            str(Path(__file__).with_name("driver.launch.py")), launch_arguments=driver.items()
        ),
    ]


def generate_launch_description():
    camera_model = DeclareLaunchArgument(
        "camera_model", description="A launch file of orbbec_camera, without .launch.py."
    )
    return LaunchDescription([camera_model, OpaqueFunction(function=include_driver)])
