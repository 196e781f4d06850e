import pytest

from perception.cli.commands.record import make_teleop_config
from perception.cli.main import build_parser
from perception.config.rig import load_rig
from perception.errors import PerceptionError


def parse_config(flags):
    arguments = build_parser().parse_args(f"record --rig rig.yaml --out bags {flags}".split())
    return make_teleop_config(arguments, load_rig())


def test_joy_topic_defaults_to_that_of_the_preset():
    assert parse_config("") is None
    assert parse_config("--teleop leader").joy is None
    assert parse_config("--teleop joy").joy.topic == "/joy"
    assert parse_config("--teleop joy --joy spacemouse").joy.topic == "/spacenav/joy"
    assert parse_config("--teleop leader --joy-topic /pedal").joy.topic == "/pedal"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--corrections", "--corrections needs --teleop joy or leader or keyboard"),
        ("--teleop keyboard --joy gamepad", "--joy needs --teleop joy or leader"),
        ("--teleop leader --leader-topic /sim/joint_states", "the arm's own topic"),
        ("--teleop joy --joy-topic 1!", "joy.topic"),
    ],
)
def test_invalid_options_are_refused(flags, message):
    with pytest.raises(PerceptionError, match=message):
        parse_config(flags)
