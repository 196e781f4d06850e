"""Reading and validating YAML and JSON configuration files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from perception.errors import PerceptionError

T = TypeVar("T", bound=pydantic.BaseModel)

MAX_USER_FILE_BYTES = 256 << 10  # rig, calibration and goal files

_MAX_FILE_BYTES = 8 << 20  # generated files, such as a bag's metadata
_MAX_DEPTH = 32
_MAX_ALIASED_NODES = 10_000
_MAX_ERROR_COUNT, _MAX_ERROR_LENGTH = 10, 600
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """SafeLoader with bounded nesting and aliases, unique keys, and YAML 1.2's numbers."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._key_path: list[str] = []
        self._expanded_sizes: dict[yaml.Node, int] = {}
        self._node_count = self._aliased_count = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._key_path.append(index.value if isinstance(index, yaml.ScalarNode) else "")
        if len(self._key_path) > _MAX_DEPTH:
            raise self._make_error(f"nesting exceeds the limit of {_MAX_DEPTH} levels")
        is_alias, count_before = self.check_event(yaml.AliasEvent), self._node_count
        node = super().compose_node(parent, index)
        if is_alias:
            # A recursive alias refers to a node whose size is not known yet.
            size = self._expanded_sizes.get(node, _MAX_ALIASED_NODES + 1)
            self._node_count += size
            self._aliased_count += size
            if self._aliased_count > _MAX_ALIASED_NODES:
                raise self._make_error(f"aliases exceed the limit of {_MAX_ALIASED_NODES} values")
        else:
            self._node_count += 1
            self._expanded_sizes[node] = self._node_count - count_before
        self._key_path.pop()
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML keeps the last of two equal keys, which would drop a pasted camera."""
        names = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            name = key.value if isinstance(key, yaml.ScalarNode) else key
            if name in names:
                raise yaml.MarkedYAMLError(None, None, f"{name} appears twice", key.start_mark)
            names.add(name)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """YAML 1.1 reads 030 as octal and 1:30 as base 60. Other text, or a date, is kept."""
        text = self.construct_scalar(node)
        if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
            return int(text)
        if re.fullmatch(r"[-+]?0x[0-9a-fA-F]{1,30}", text):
            return int(text, 16)
        if re.fullmatch(r"[-+]?(\.(inf|nan)|([0-9]+\.[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?)", text, re.I):
            return self.construct_yaml_float(node)
        return text

    def construct_boolean(self, node: yaml.ScalarNode) -> bool | str:
        text = self.construct_scalar(node)
        return self.bool_values.get(text.lower(), text)

    def construct_opencv_matrix(self, node: yaml.MappingNode) -> dict[Any, Any]:
        return self.construct_mapping(node, deep=True)

    def _make_error(self, problem: str) -> yaml.YAMLError:
        key = ".".join(filter(None, self._key_path)) or "top level"
        return yaml.YAMLError(f"{key}: {problem} (line {self.line + 1})")


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}bool", _Loader.construct_boolean)
_Loader.add_constructor(f"{_TAG}timestamp", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}opencv-matrix", _Loader.construct_opencv_matrix)


def read_file(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise PerceptionError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > max_bytes:
        raise PerceptionError(f"{path} exceeds the size limit of {max_bytes >> 10} KiB.")
    return data


def parse_yaml(
    data: bytes, path: Path, null_values: Mapping[str, str] | None = None
) -> dict[Any, Any]:
    """
    Args:
        null_values: For top-level keys, the value that an explicit `null` stands for.
    """
    try:
        loader = _Loader(data)
        root = loader.get_single_node()
        content = root and loader.construct_document(root)
    except yaml.YAMLError as error:
        raise PerceptionError(
            f"{path} is not valid YAML: {_truncate_message(str(error))}"
        ) from error
    if not (isinstance(root, yaml.MappingNode) and isinstance(content, dict)):
        raise PerceptionError(f"{path} must hold `key: value` lines, but it has none.")
    for key, value in root.value:
        if value.tag == f"{_TAG}null" and value.value and null_values and key.value in null_values:
            content[key.value] = null_values[key.value]
    return content


def read_yaml(path: Path, schema: type[T], max_bytes: int = _MAX_FILE_BYTES) -> T:
    """Read and validate a YAML or JSON file. Validators get its directory as their context."""
    return validate_config(
        parse_yaml(read_file(path, max_bytes), path), schema, str(path), path.parent
    )


def validate_config(
    content: object, schema: type[T], source: str, directory: Path | None = None
) -> T:
    try:
        return schema.model_validate(content, context=directory)
    except pydantic.ValidationError as error:
        lines = [
            f"  {'.'.join(map(str, detail['loc'])) or 'top level'}: "
            + detail["msg"].removeprefix("Value error, ")
            for detail in error.errors()[:_MAX_ERROR_COUNT]
        ]
        message = "\n".join([f"{source} is invalid:", *map(_truncate_message, lines)])
        raise PerceptionError(message) from error


def _truncate_message(text: str) -> str:
    half = _MAX_ERROR_LENGTH // 2
    return text if len(text) <= _MAX_ERROR_LENGTH else f"{text[:half]} … {text[-half:]}"


class ConfigSection(pydantic.BaseModel):
    """A section of a configuration file. Unknown keys are errors."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, content: Any) -> Any:
        for key, value in content.items() if isinstance(content, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; the keys are {', '.join(cls.model_fields)}")
            # YAML reads yes, no, on and off as booleans, which would pass for 1 and 0.
            items = value if isinstance(value, list) else [value]
            if cls.model_fields[key].annotation not in (bool, bool | None) and bool in map(
                type, items
            ):
                raise ValueError(f"{key} cannot be true or false")
        return content
