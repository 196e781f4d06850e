"""`perception record`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from perception.cli import outputs
from perception.cli.arguments import add_output_argument, add_rig_argument, parse_instruction
from perception.errors import PerceptionError

if TYPE_CHECKING:
    from perception.config.rig import Rig
    from perception.control.teleop.config import TeleopConfig

# Those of gello_software's franka_gello_state_publisher.
_LEADER_TOPIC = "/gello/joint_states"
_LEADER_GRIPPER_TOPIC = "/gripper/gripper_client/target_gripper_width_percent"

_DEVICES = ("joy", "leader", "keyboard")
_DEVICES_BY_OPTION = {
    "corrections": _DEVICES,
    "joy": ("joy", "leader"),
    "joy_topic": ("joy", "leader"),
    "leader_topic": ("leader",),
    "leader_gripper_topic": ("leader",),
}


def add_arguments(parser: ArgumentParser) -> None:
    add_rig_argument(parser, "the rig to record", required=True)
    add_output_argument(parser, "the bags")
    parser.add_argument(
        "--instruction",
        type=parse_instruction,
        default="",
        help="the task instruction (default: from its topic)",
    )
    group = parser.add_argument_group("teleoperation, which needs `perception up` running")
    group.add_argument("--teleop", choices=_DEVICES, help="move the arm with this device")
    help_text = "run the policy in each episode, and mark where the operator takes over"
    group.add_argument("--corrections", action="store_true", help=help_text)
    help_text = "gamepad (the default), spacemouse, or a mapping file; with a leader, its buttons"
    group.add_argument("--joy", metavar="MAPPING", help=help_text)
    for flag, help_text in (
        ("--joy-topic", "sensor_msgs/Joy (default: the mapping's)"),
        ("--leader-topic", f"sensor_msgs/JointState (default: {_LEADER_TOPIC})"),
        ("--leader-gripper-topic", f"std_msgs/Float32, 0 to 1 (default: {_LEADER_GRIPPER_TOPIC})"),
    ):
        group.add_argument(flag, metavar="TOPIC", help=help_text)


def run(arguments: Namespace) -> None:
    from perception.config.rig import load_rig
    from perception.nodes.tools.recorder import record_demonstrations
    from perception.nodes.tools.teleop_recorder import record_teleoperation

    # Recording only adds bags under unused names.
    with outputs.lock_output(arguments, may_contain_inputs=True):
        rig = load_rig(arguments.rig)
        if config := make_teleop_config(arguments, rig):
            record_teleoperation(rig, arguments.out, arguments.instruction, config)
        else:
            record_demonstrations(rig, arguments.out, arguments.instruction)


def make_teleop_config(arguments: Namespace, rig: "Rig") -> "TeleopConfig | None":
    from perception.config.parsing import validate_config
    from perception.control.teleop.config import TeleopConfig
    from perception.control.teleop.joy import load_joy_mapping

    for name, devices in _DEVICES_BY_OPTION.items():
        if getattr(arguments, name) and arguments.teleop not in devices:
            flag = name.replace("_", "-")
            raise PerceptionError(f"--{flag} needs --teleop {' or '.join(devices)}.")
    if not arguments.teleop:
        return None
    joy = None
    if arguments.teleop == "joy" or arguments.joy or arguments.joy_topic:
        joy = load_joy_mapping(arguments.joy or "gamepad").model_dump()
        joy["topic"] = arguments.joy_topic or joy["topic"]
    fields = {
        "device": arguments.teleop,
        "joy": joy,
        "leader_topic": arguments.leader_topic or _LEADER_TOPIC,
        "leader_gripper_topic": arguments.leader_gripper_topic or _LEADER_GRIPPER_TOPIC,
        "records_corrections": arguments.corrections,
    }
    config = validate_config(fields, TeleopConfig, "The teleoperation setting")
    if rig.resolve_topic(config.leader_topic) in map(rig.resolve_topic, rig.joint_states):
        raise PerceptionError(
            f"--leader-topic {config.leader_topic} is in the rig's `joint_states`, so it is the "
            "arm's own topic."
        )
    return config
