"""Reads parameter overrides and node names from `--ros-args`, without creating a node.

rclpy gives overrides only to an existing node, and Fast DDS reads its profile once per process,
for the first node. The `rig` parameter selects that profile, so it must be known earlier.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from perception.errors import PerceptionError

ROS_ARGUMENTS_FLAG = "--ros-args"

_ALL_NODES = "/**"
# [node:][rostopic://]name:=value
_RULE = re.compile(r"(?:(\w+):(?!=|//))?(?:ros\w+://)?([^:]+):=(.*)", re.DOTALL)


class RosArguments:
    """Scalars stay text, so YAML never turns an instruction or a path into a number or a bool."""

    def __init__(self, argv: list[str]) -> None:
        self.overrides: dict[str, dict[str, Any]] = {}  # by node pattern; a later one wins
        self._remappings: list[tuple[str | None, str, str]] = []
        for flag, value in _iterate_flags(argv):
            if flag == "--params-file":
                self._add_section(_parse_yaml(Path(value).read_bytes(), value), "", value)
                continue
            if (rule := _RULE.fullmatch(value)) is None:
                raise PerceptionError(f"{flag} takes NAME:=VALUE, not {value!r}.")
            node, name, text = rule.groups()
            if flag in ("-r", "--remap"):
                self._remappings.append((node, name, text))
            else:
                parameters = self.overrides.setdefault(f"/{node}" if node else _ALL_NODES, {})
                parameters[name] = _parse_yaml(text, f"{flag} {value}") or ""

    def find_remapping(self, node: str, key: str) -> tuple[str, bool] | None:
        """The first rule's value for `__node` or `__ns`, and whether it applies to all nodes."""
        for prefix, name, value in self._remappings:
            if prefix in (None, node) and name.replace("__name", "__node") == key:
                return value, prefix is None
        return None

    def get_remapped_names(self) -> list[str]:
        """The topics and services that any rule renames."""
        return [name for _, name, _ in self._remappings if not name.startswith("__")]

    def find_patterns(self, namespace: str | None, names: set[str]) -> list[str]:
        """The patterns that match any of the node names. With no `namespace`, in any namespace."""

        def is_match(pattern: str, name: str) -> bool:
            if namespace is None:
                return pattern.rpartition("/")[2] in (name, "*", "**")
            expression = re.escape(pattern).replace(r"/\*\*", r"(/\w+)*").replace(r"/\*", r"/\w+")
            return bool(re.fullmatch(expression, f"{namespace.rstrip('/')}/{name}"))

        return [x for x in self.overrides if any(is_match(x, name) for name in names)]

    def merge_overrides(self, patterns: list[str]) -> dict[str, Any]:
        return {name: x for pattern in patterns for name, x in self.overrides[pattern].items()}

    def _add_section(self, content: Any, pattern: str, path: str) -> None:
        if not isinstance(content, dict) or (not pattern and "ros__parameters" in content):
            raise PerceptionError(
                f"{path} is not a parameter file: each value must lie under a node name, such as "
                f"`{_ALL_NODES}`, and then `ros__parameters`."
            )
        for key, value in content.items():
            if key == "ros__parameters" and isinstance(value, dict):
                self.overrides.setdefault(pattern, {}).update(value)
            else:
                self._add_section(value, f"{pattern}/{key.strip('/')}", path)


def _iterate_flags(argv: list[str]) -> Iterator[tuple[str, str]]:
    """The parameter and remapping flags, with their values. rcl validates the other flags."""
    is_ros_argument, arguments = False, iter(argv)
    for argument in arguments:
        if argument in (ROS_ARGUMENTS_FLAG, "--"):
            is_ros_argument = argument == ROS_ARGUMENTS_FLAG
        elif is_ros_argument and argument in ("-p", "--param", "--params-file", "-r", "--remap"):
            if (value := next(arguments, None)) is None:
                raise PerceptionError(f"{argument} needs a value.")
            yield argument, value
        elif not is_ros_argument:
            raise PerceptionError(f"Put {argument!r} before {ROS_ARGUMENTS_FLAG}.")


def _parse_yaml(content: str | bytes, source: str) -> Any:
    try:
        return yaml.load(content, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise PerceptionError(
            f"{source} is not valid YAML: {' '.join(str(error).split())}"
        ) from error
