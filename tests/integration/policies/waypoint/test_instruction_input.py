import pytest

from perception.errors import InputError
from perception.policies.instruction_input import InstructionInput
from perception.ros_io.messages import INSTRUCTION_TOPIC, STRING, build_message, pack_message


def make_message(text):
    return pack_message(INSTRUCTION_TOPIC, build_message(STRING, text), 0)


def test_read_message_refuses_latin_1():
    message = make_message("open the drawer, Ren?")
    message = message._replace(data=message.data.replace(b"?", "é".encode("latin-1")))
    with pytest.raises(InputError, match="not valid UTF-8"):
        InstructionInput().read_message(message, 0)


def test_read_message_refuses_oversized_message_without_decoding():
    message = make_message("")._replace(data=b"\xff" * 3_000_000)
    with pytest.raises(InputError, match="3000000 bytes, and the limit is 1000 characters"):
        InstructionInput().read_message(message, 0)


def test_read_message_ignores_repeats_at_any_rate():
    reader, message = InstructionInput(), make_message("open the drawer")
    texts = [reader.read_message(message, index / 170) for index in range(340)]
    assert texts == ["open the drawer"] + [None] * 339


def test_read_message_refuses_flood_until_it_ends():
    reader, messages = InstructionInput(), [make_message("open"), make_message("close")]
    for index in range(10):
        assert reader.read_message(messages[index % 2], index / 170)
    for index in range(10, 510):
        with pytest.raises(InputError, match="more than 10 times a second"):
            reader.read_message(messages[index % 2], index / 170)
    assert reader.read_message(messages[1], 4.1) == "close"
