"""Which devices an operator uses."""

from typing import Literal

from perception.config.parsing import ConfigSection
from perception.config.rig import RosName
from perception.control.teleop.joy import JoyMapping


class TeleopConfig(ConfigSection):
    device: Literal["joy", "leader", "keyboard"]
    joy: JoyMapping | None  # with a leader, for the dead-man and the other buttons
    leader_topic: RosName
    leader_gripper_topic: RosName
    records_corrections: bool = False  # if True, starting an episode starts the policy
