"""One or two RealSense drivers, with the shared-memory profile that their frames need.

ros2 launch perception realsense.launch.py [serial:=N] [wrist_serial:=N]
"""

from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node

from launch import LaunchDescription
from perception.nodes.dds import get_network_environment

OPTIONS = {
    "serial": ("", "The first camera's serial number. With none, whichever is plugged in."),
    "wrist_serial": ("", "A second camera's serial number. Its topics are /camera/wrist/…"),
    "profile": ("640,480,30", "Width, height and rate."),
    "network": ("host", "host or lan, as in the rig file."),
}
# Without rs_launch.py, the node enables these. On a D415 or D455, the default profile of `infra`
# conflicts with the depth profile.
UNUSED_STREAMS = (
    "infra",
    "infra1",
    "infra2",
    "gyro",
    "accel",
    "motion",
    "safety",
    "labeled_point_cloud",
    "occupancy",
)


def create_driver_nodes(context):
    serial, wrist_serial, profile, network = (
        LaunchConfiguration(name).perform(context) for name in OPTIONS
    )
    if wrist_serial and not serial:
        raise RuntimeError("With two cameras, give serial:= too, or the drivers may swap them.")
    # The publisher's profile decides whether a frame fits in shared memory.
    environment = get_network_environment(network)
    cameras = {"camera": serial} | ({"wrist": wrist_serial} if wrist_serial else {})
    return [
        Node(
            package="realsense2_camera",
            executable="realsense2_camera_node",
            namespace="camera",
            name=name,
            parameters=[
                {
                    "camera_name": name,
                    # The driver drops the underscore, which keeps the digits a string.
                    **({"serial_no": f"_{number.lstrip('_')}"} if number else {}),
                    "align_depth.enable": True,
                    "enable_sync": True,
                    **{f"enable_{stream}": False for stream in UNUSED_STREAMS},
                    "rgb_camera.color_profile": profile,
                    "depth_module.color_profile": profile,  # the D405's colour
                    "depth_module.depth_profile": profile,
                }
            ],
            additional_env=environment,
            output="screen",
        )
        for name, number in cameras.items()
    ]


def generate_launch_description():
    arguments = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in OPTIONS.items()
    ]
    return LaunchDescription([*arguments, OpaqueFunction(function=create_driver_nodes)])
