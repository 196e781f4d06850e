"""Caches latched messages, which may predate a recording but are needed in every bag."""

from collections.abc import Iterator

from perception.ros_io.messages import CAMERA_INFO, INSTRUCTION_TOPIC, Message


class LatchedMessageCache:
    def __init__(self) -> None:
        self._messages: dict[object, Message] = {}

    def add_message(self, message: Message) -> None:
        if message.topic.endswith("/tf_static"):  # each publisher sends its own links
            links = frozenset(link.child_frame_id for link in message.decode().transforms)
            self._messages.pop(links, None)
            self._messages[links] = message
        elif message.type == CAMERA_INFO or message.topic.endswith(INSTRUCTION_TOPIC):
            self._messages[message.topic] = message

    def restamp_messages(self, received_ns: int) -> Iterator[Message]:
        return (message._replace(received_ns=received_ns) for message in self._messages.values())
