import numpy as np
import pytest

from perception.control.teleop.device import Command
from perception.control.teleop.joy import JOY_PRESETS, JoyDevice, load_joy_mapping
from perception.control.teleop.keyboard import DEAD_MAN_KEYS, JOG_KEYS, KeyboardDevice, split_keys
from perception.errors import InputError, PerceptionError
from support.sensor_data import MS, T0
from support.teleop import GAMEPAD, make_joy

DEAD_MAN = GAMEPAD.dead_man


def connect_device(mapping=GAMEPAD, button_count=21):
    device = JoyDevice(mapping)
    device.add_message(make_joy(button_count=button_count), T0)
    return device


def test_gamepad_moves_only_with_dead_man():
    device, axes = connect_device(), (0.25, 0.5, -0.75, 1, -1, -1)
    device.add_message(make_joy(axes=axes), T0)
    assert device.read_deflection(T0) is None
    device.add_message(make_joy(DEAD_MAN, 13, 11, axes=axes), T0)
    assert device.read_deflection(T0) == pytest.approx([0.5, 0.25, 1, 0.25, -0.25, -0.75])


def test_spacemouse_has_dead_zone_and_bounded_deflection():
    device = connect_device(JOY_PRESETS["spacemouse"], button_count=2)
    joy = make_joy(0, 1, axes=(0.04, -0.525, 1.4, 0, 0, 1), button_count=2)
    assert device.add_message(joy, T0) == [Command.TOGGLE_GRIPPER]
    assert device.read_deflection(T0) == pytest.approx([0, -0.5, 1, 0, 0, 1])


def test_repeated_message_gives_no_second_command():
    device = connect_device()
    assert device.add_message(make_joy(GAMEPAD.discard), T0) == [Command.DISCARD]
    assert device.add_message(make_joy(GAMEPAD.discard), T0 + 50 * MS) == []


def test_dead_man_resumes_after_gap_but_not_after_disconnection():
    device, joy = connect_device(), make_joy(DEAD_MAN)
    device.add_message(joy, T0)
    assert device.read_deflection(T0 + 100 * MS) is not None
    assert device.read_deflection(T0 + 130 * MS) is None
    device.add_message(joy, T0 + 200 * MS)
    assert device.read_deflection(T0 + 200 * MS) is not None
    for now_ns in (T0 + 800 * MS, T0 + 850 * MS):
        assert device.add_message(make_joy(DEAD_MAN, GAMEPAD.start), now_ns) == []
        assert device.read_deflection(now_ns) is None


@pytest.mark.parametrize(
    ("joy", "message"),
    [
        (make_joy(DEAD_MAN, axes=[0] * 8), "8 axes .* game_controller_node"),
        (make_joy(DEAD_MAN, button_count=11), "11 buttons"),
        (make_joy(axes=[], button_count=0), "0 axes"),
        (make_joy(DEAD_MAN, axes=[np.nan] * 6), "NaN"),
    ],
)
def test_invalid_joy_releases_dead_man(joy, message):
    device = connect_device()
    device.add_message(make_joy(DEAD_MAN), T0)
    with pytest.raises(InputError, match=message):
        device.add_message(joy, T0)
    assert device.read_deflection(T0) is None


def test_mapping_file_is_loaded(tmp_path):
    (path := tmp_path / "pad.yaml").write_text("dead_man: 4\nz: {axis: 1, scale: -0.5}\nkeep: 0")
    device = connect_device(load_joy_mapping(str(path)))
    assert device.add_message(make_joy(0, 4, axes=(1, 1)), T0) == [Command.KEEP]
    assert device.read_deflection(T0) == pytest.approx([0, 0, -0.5, 0, 0, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x: {axis: 1}", "dead_man: Field required"),
        ("dead_man: 1\ndiscard: 1", "button 1 has more than one function"),
        ("dead_man: 1\nx: {scale: 1}", "either `axis` or `buttons`"),
        ("dead_man: -1", "greater than or equal to 0"),
        (None, r"neither a file nor a preset \(gamepad, spacemouse\)"),
    ],
)
def test_invalid_mapping_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "pad.yaml").write_text(text)
    with pytest.raises(PerceptionError, match=message):
        load_joy_mapping(str(tmp_path / "pad.yaml"))


def test_escape_sequences_are_not_read_as_commands():
    assert split_keys(b"K\x1b[D\x1bOD\x1b[5~") == [b"k", b"\x1b[D", b"\x1b[D", b"\x1b[5~"]
    assert KeyboardDevice(JOG_KEYS).add_input(b"\x1b[1;5D\x1bOS\x1bd\x1b[H", T0) == []


def test_key_moves_only_while_it_repeats():
    device = KeyboardDevice(JOG_KEYS)
    device.add_input(b"\x1b[A\x1b[C", T0)
    assert device.read_deflection(T0 + 100 * MS) == pytest.approx([0, -0.3, 0, 0, 0, 0])
    assert device.read_deflection(T0 + 130 * MS) is None
    assert device.add_input(b"k", T0) == [Command.KEEP]
    assert device.read_deflection(T0) is None


def test_arrow_key_is_no_dead_man_for_leader_and_eof_quits():
    device = KeyboardDevice(DEAD_MAN_KEYS)
    device.add_input(b"\x1b[A", T0)
    assert device.read_deflection(T0) is None
    assert device.add_input(b"", T0) == [Command.QUIT]


def test_sticks_must_be_centred_after_reconnection():
    device, now_ns, deflected = connect_device(), T0 + 800 * MS, make_joy(DEAD_MAN, axes=[1] * 6)
    for joy in (make_joy(), deflected):
        device.add_message(joy, now_ns)
    assert not device.read_deflection(now_ns).any()
    for joy in (make_joy(DEAD_MAN), deflected):
        device.add_message(joy, now_ns)
    assert device.read_deflection(now_ns).any()
