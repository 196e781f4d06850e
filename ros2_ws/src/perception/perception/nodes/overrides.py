"""Applies ROS parameter overrides and node names to the options of one process."""

import logging
from dataclasses import replace
from typing import Any

from perception.config.rig import Rig
from perception.errors import PerceptionError
from perception.nodes.graph import LaunchOptions
from perception.nodes.options import MODES, OPTIONS, STACK, STAGE_NODES, parse_parameter
from perception.nodes.ros_arguments import RosArguments
from perception.nodes.topics import NODE_NAMESPACE

_log = logging.getLogger(__name__)

USE_SIM_TIME = "use_sim_time"
_RCLPY_PARAMETERS = (USE_SIM_TIME, "start_type_description_service")
_RIG_OPTIONS = ("rig", "bag")  # these determine the nodes' default namespace
_YAML_TRUE = ("true", "yes", "y", "on")


def get_node_name(node: str, nodes: list[str], arguments: RosArguments) -> str:
    """The ROS name of `node`. A name given to a process of several `nodes` becomes a prefix."""
    name, is_for_all = arguments.find_remapping(node, "__node") or (node, False)
    return f"{name}_{node}" if is_for_all and len(nodes) > 1 else name


def expand_stack(names: list[str], options: LaunchOptions, arguments: RosArguments) -> list[str]:
    """Replaces `stack` by the stages of the mode, which a parameter of any stage may set."""
    if STACK in names:
        candidates = _find_patterns(list(STAGE_NODES), arguments, None)
        options = replace(options, **_select_options(("mode",), candidates, arguments))
    stages = MODES[options.mode]
    return list(dict.fromkeys(x for name in names for x in (stages if name == STACK else [name])))


def apply_overrides(
    options: LaunchOptions, nodes: list[str], arguments: RosArguments
) -> tuple[LaunchOptions, Rig]:
    """The options that all `nodes` share, and their rig. Parameters replace `options`' values."""
    candidates = _find_patterns(nodes, arguments, None)
    options = replace(options, **_select_options(_RIG_OPTIONS, candidates, arguments))
    rig = options.load_rig()
    namespace = rig.resolve_topic(NODE_NAMESPACE)
    patterns = _find_patterns(nodes, arguments, namespace)
    matching = {pattern for node_patterns in patterns.values() for pattern in node_patterns}
    for pattern in sorted({x for xs in candidates.values() for x in xs} - matching):
        # A wildcard in another namespace may address another package's nodes.
        relevant = (*_RIG_OPTIONS, "mode") if pattern.endswith("*") else OPTIONS
        if names := [name for name in relevant if name in arguments.overrides[pattern]]:
            raise PerceptionError(
                f"`{names[0]}` is set for {pattern}, but this rig's nodes lie under {namespace}. "
                "Use a node's full name, /**/NAME or /**."
            )

    shared: dict[str, Any] = {}
    declared: dict[str, tuple[str, Any]] = {}
    for node, node_patterns in patterns.items():
        values = arguments.merge_overrides(node_patterns)
        for name in sorted(values.keys() & OPTIONS.keys()):
            shared[name] = value = parse_parameter(name, values[name])
            if node in OPTIONS[name].nodes:
                other_node, other_value = declared.setdefault(name, (node, value))
                if other_value != value:
                    raise PerceptionError(
                        f"The nodes of one process share their parameters, but `{name}` is "
                        f"{other_value} for {other_node} and {value} for {node}."
                    )
        _check_clock(values, rig)
    _check_undeclared_names({name for x in matching for name in arguments.overrides[x]})
    return replace(options, **shared | {name: x for name, (_, x) in declared.items()}), rig


def _find_patterns(
    nodes: list[str], arguments: RosArguments, default_namespace: str | None
) -> dict[str, list[str]]:
    patterns = {}
    for node in nodes:
        name = get_node_name(node, nodes, arguments)
        namespace, _ = arguments.find_remapping(name, "__ns") or (default_namespace, False)
        process_name, _ = arguments.find_remapping(node, "__node") or (node, False)
        patterns[node] = arguments.find_patterns(namespace, {name, process_name})
    return patterns


def _select_options(
    names: tuple[str, ...], candidates: dict[str, list[str]], arguments: RosArguments
) -> dict[str, Any]:
    """Values needed before the namespace is known. `apply_overrides` checks their patterns."""
    return {
        name: parse_parameter(name, value)
        for patterns in candidates.values()
        for name, value in arguments.merge_overrides(patterns).items()
        if name in names
    }


def _check_clock(values: dict[str, Any], rig: Rig) -> None:
    value = values.get(USE_SIM_TIME)
    if value is not None and (str(value).lower() in _YAML_TRUE) != (rig.clock == "simulated"):
        raise PerceptionError(
            f"`{USE_SIM_TIME}` is {value}, but the rig's `clock` is {rig.clock}. "
            "Remove the parameter, or change the rig file."
        )


def _check_undeclared_names(names: set[str]) -> None:
    """A file may also serve other packages' nodes, so only a key of the rig is an error."""
    for name in sorted(names - {*OPTIONS, *_RCLPY_PARAMETERS}):
        if name.partition(".")[0] in Rig.model_fields:
            raise PerceptionError(f"`{name}` is not a parameter. Set it in the rig file.")
        _log.warning("The parameter `%s` is ignored. The nodes have: %s.", name, ", ".join(OPTIONS))
