"""One process of the stack: some nodes, brought up and run until a signal."""

import gc
import importlib
import os
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import TYPE_CHECKING, cast

from perception.errors import PerceptionError
from perception.nodes.base import BaseNode
from perception.nodes.compatibility import check_compatibility
from perception.nodes.graph import LaunchOptions, check_nodes
from perception.nodes.options import STACK, STAGE_NODES
from perception.nodes.overrides import apply_overrides, expand_stack, get_node_name
from perception.nodes.ros_arguments import ROS_ARGUMENTS_FLAG, RosArguments
from perception.nodes.session import RosSession, open_ros_session
from perception.nodes.topics import NODE_NAMESPACE
from perception.utils.allocator import prefault_heap
from perception.utils.parallel import reserve_core

if TYPE_CHECKING:
    from perception.nodes.stage import StageNode

_SHUTDOWN_TIMEOUT = 2.0  # seconds


def run_nodes(names: list[str], options: LaunchOptions, ros_argv: list[str]) -> None:
    """`ros_argv` is the command line from `--ros-args` on. Its parameters replace `options`."""
    ros_arguments = RosArguments(ros_argv)
    has_stack, names = STACK in names, expand_stack(names, options, ros_arguments)
    options, rig = apply_overrides(options, names, ros_arguments)
    order = options.get_stages()
    if has_stack:  # a parameter may have named a policy server, which needs fewer stages
        names = [name for name in names if name in order or name not in STAGE_NODES]
    check_nodes(names, options, rig)
    if "franka" in names:
        check_compatibility(rig)
    if rig.simulated and set(names) & set(order):
        # The simulator fills a core. An engine's thread that shared it would delay the others.
        available = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, available[:-1] or available)
    elif len(rig.cameras) > 1:
        reserve_core()  # for the last stage, which then has a worker of its own
    node_classes = {name: _import_node_class(name, options) for name in names}
    if names in (["blackbox"], ["viewer"]):
        # It receives each frame just when inference needs the cores. The DDS threads, which copy
        # the frames, inherit the priority only if it is set before they start.
        os.nice(10)
    with (
        suppress(KeyboardInterrupt),
        open_ros_session(rig, _make_name_rules(names, ros_arguments) + ros_argv) as session,
        ExitStack() as exit_stack,
    ):
        nodes: dict[str, BaseNode] = {}
        for name, node_class in node_classes.items():
            nodes[name] = session.add_node(node_class(name, rig, options))
            if name == "franka" and rig.simulated:
                _check_simulated_remappings(nodes[name], ros_arguments)
            nodes[name].configure_or_raise()
            session.run_checks()
        if stages := [cast("StageNode", nodes[name]) for name in order if name in nodes]:
            _connect_stages(stages, order)
            for worker in filter(None, (stage.worker for stage in stages)):
                exit_stack.callback(worker.close)
                session.checks.append(worker.raise_if_failed)
        # Existing objects are permanent. Freezing them avoids long garbage collection pauses.
        gc.collect()
        gc.freeze()
        prefault_heap()
        exit_stack.callback(_finish_pending_work, session, list(nodes.values()))
        for node in reversed(nodes.values()):
            node.trigger_activate()
            exit_stack.callback(node.on_shutdown, None)
        session.spin_until(lambda: any(node.is_finished for node in nodes.values()))


def _import_node_class(name: str, options: LaunchOptions) -> type[BaseNode]:
    """By name, so that the supervisor's process never loads PyTorch or MuJoCo."""
    module_name = "policy" if name == "planner" else name  # one class serves both
    if name == "policy" and options.policy_server:
        module_name = "remote_policy"
    module = importlib.import_module(f"perception.nodes.{module_name}")
    return cast("type[BaseNode]", getattr(module, f"{module_name.title().replace('_', '')}Node"))


def _make_name_rules(names: list[str], arguments: RosArguments) -> list[str]:
    """rcl applies the first matching rule, so these must precede the user's."""
    rules = (f"{name}:__node:={get_node_name(name, names, arguments)}" for name in names)
    return [ROS_ARGUMENTS_FLAG, *(x for rule in rules for x in ("-r", rule))]


def _check_simulated_remappings(supervisor: BaseNode, arguments: RosArguments) -> None:
    """A simulated arm enables itself, so no remapping may connect it to a real arm's driver."""
    namespace, own_namespace = map(supervisor.rig.resolve_topic, ("", f"{NODE_NAMESPACE}/"))
    for name in arguments.get_remapped_names():
        source = supervisor.resolve_topic_name(name, only_expand=True)
        if source.startswith(namespace) and not source.startswith(own_namespace):
            for target in (
                supervisor.resolve_topic_name(name),
                supervisor.resolve_service_name(name),
            ):
                if not target.startswith(namespace):
                    raise PerceptionError(
                        f"A simulated arm's topics must stay under {namespace}, but {source} is "
                        f"remapped to {target}. Remove the remapping."
                    )


def _finish_pending_work(session: RosSession, nodes: list[BaseNode]) -> None:
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT
    while time.monotonic() < deadline and any(node.has_pending_work() for node in nodes):
        session.executor.spin_once(0.05)


def _connect_stages(stages: "list[StageNode]", order: tuple[str, ...]) -> None:
    for stage, next_stage in pairwise(stages):
        next_stage.worker = next_stage.create_worker()
        stage.forward_result = next_stage.worker.put if next_stage.worker else next_stage.run
    if later := order[order.index(stages[-1].role) + 1 :]:
        stages[-1].connect_output(later[0])
    stages[0].start_worker(stages)
