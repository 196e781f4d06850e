"""Which processes make up the stack. `perception up` and the launch file both start these."""

import importlib.util
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from perception.config.rig import Rig, load_rig
from perception.datasets.recording import Recording
from perception.errors import PerceptionError
from perception.nodes.compatibility import check_ros_installation
from perception.nodes.dds import check_rmw, get_configured_rmw
from perception.nodes.options import RERUN_WINDOW, STACK, STAGE_NODES, OptionValues
from perception.policies.config import ModelConfig
from perception.policies.factory import load_config


@dataclass(frozen=True)
class LaunchOptions(OptionValues):
    """The options, and the rig, bag and model that they name."""

    def open_recording(self) -> Recording:
        assert self.bag is not None
        return Recording(self.bag, load_rig(self.rig) if self.rig else None)

    def load_rig(self) -> Rig:
        """A bag plays in a namespace of its own, on this host and its own clock, with no arm."""
        if self.bag is None:
            return load_rig(self.rig)
        sensors = self.open_recording().sensors

        def to_relative_topic(topic: str | None) -> str | None:
            return topic and sensors.resolve_topic(topic).lstrip("/")

        keys = ("color", "depth", "info", "depth_info")
        cameras = {
            name: camera.model_copy(
                update={key: to_relative_topic(getattr(camera, key)) for key in keys}
            )
            for name, camera in sensors.cameras.items()
        }
        relative_topics = {
            "cameras": cameras,
            "joint_states": tuple(map(to_relative_topic, sensors.joint_states)),
        }
        isolated = {"namespace": "replay", "network": "host", "clock": "simulated", "wrench": None}
        return load_rig().model_copy(
            update={"simulated": False, **dict(sensors), **relative_topics, **isolated}
        )

    def load_config(self) -> ModelConfig | None:
        """None with a policy server. With `external`, any kind of model can produce the tokens."""
        if self.policy_server:
            return None
        return load_config(self.model, None if self.mode == "external" else self.mode)

    def check_model(self, rig: Rig) -> None:
        if self.policy_server:
            if self.model or self.mode != "policy":
                raise PerceptionError(
                    "A policy server replaces the model. Remove `model` and `mode`, or the server."
                )
        elif self.policy_preset:
            raise PerceptionError("`policy_preset` needs a `policy_server`.")
        elif not (self.model or self.bag or rig.simulated or self.mode == "external"):
            raise PerceptionError(
                f"A real rig needs a model: pass `model:=DIR` or `--model DIR`, or set the `model` "
                f"parameter. The shipped {self.mode} has seen only simulation, so it is not the "
                "default there."
            )

    def get_simulator_task(self) -> str:
        return self.task or ("goal-reach" if self.mode == "planner" else "place")


def get_required_modules(rig: Rig, with_arm: bool = True, with_cameras: bool = True) -> list[str]:
    modules = ["rclpy", "sensor_msgs", "trajectory_msgs", "diagnostic_msgs", "std_srvs"]
    modules += ["mujoco", "franky_sim"] if with_arm and rig.simulated else []
    modules += ["franka_msgs"] if with_arm and rig.gripper.type == "franka_hand" else []
    has_tf = with_cameras and any(camera.pose is None for camera in rig.cameras.values())
    modules += ["tf2_msgs"] if has_tf else []
    return modules


def check_nodes(nodes: Collection[str], options: LaunchOptions, rig: Rig) -> None:
    """Raises unless `nodes` can run with `options`. Every process checks its own nodes."""
    check_ros_installation()
    check_rmw(rig.network, get_configured_rmw())
    if "simulator" in nodes and not rig.simulated:
        raise PerceptionError("The simulator runs only on a rig with `simulated: true`.")
    if options.bag and "franka" in nodes:
        raise PerceptionError("A bag is played with no arm, and so with no franka node.")
    if "player" in nodes and not options.bag:
        raise PerceptionError("The player node needs a `bag`.")
    with_arm = "franka" in nodes or "simulator" in nodes
    modules = get_required_modules(rig, with_arm, "camera" in nodes)
    if "viewer" in nodes:
        _check_rerun_target(options.rerun)
        modules += ["rerun", "visualization_msgs"]
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(name=module)
    if stages := [name for name in nodes if name in STAGE_NODES]:
        _check_stages(stages, options, rig)


def _check_rerun_target(target: str | None) -> None:
    if target is None:
        raise PerceptionError("The viewer node needs `rerun`.")
    if target == RERUN_WINDOW:
        if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise PerceptionError("There is no display for Rerun. Name a FILE.rrd to record to.")
    elif Path(target).exists() or not Path(target).parent.is_dir():
        raise PerceptionError(f"{target} must be a new file in an existing directory.")


def _check_stages(stages: list[str], options: LaunchOptions, rig: Rig) -> None:
    order = options.get_stages()
    options.check_model(rig)
    for name in stages:
        if name not in order and options.policy_server:
            raise PerceptionError(f"A policy server needs no {name} node.")
        if name not in order:
            raise PerceptionError(f"The {name} node needs `mode` {name}, not {options.mode}.")
    indices = sorted(map(order.index, stages))
    if indices != list(range(indices[0], indices[-1] + 1)):
        raise PerceptionError(
            f"The stages of one process must be consecutive in {', '.join(order)}, "
            f"unlike {', '.join(stages)}."
        )
    config = options.load_config()
    if config and options.mode != "external" and config.tool != rig.tool.offset:
        raise PerceptionError(
            f"This model controls a point {list(config.tool)} from the fingertips, but the rig's "
            f"`tool.offset` is {list(rig.tool.offset)}. Train with this rig."
        )
    if options.mode == "planner" and not rig.has_depth:
        raise PerceptionError("The planner needs a camera with `depth`.")
    if options.mode != "planner" and (options.goal or options.guide):
        raise PerceptionError("A goal or a guide is for the planner. Set the mode to planner.")


def group_nodes(
    options: LaunchOptions, split: bool, machine: str | None = None
) -> dict[str, tuple[str, ...]]:
    """The nodes of each process. Validates `options` before any starts, so errors print once.

    Args:
        machine: `robot` for the supervisor alone, `workstation` for the rest, or None for all.
    """
    rig, stages = options.load_rig(), options.get_stages()
    if machine and rig.network != "lan":
        raise PerceptionError("Two machines need a rig with `network: lan`.")
    groups = {STACK: stages}
    if split:
        groups = {stage: (stage,) for stage in stages}
    # The supervisor has its own process, so that it can stop the arm if the others hang.
    isolated = ["player"] if options.bag else ["franka", "blackbox", *["simulator"] * rig.simulated]
    isolated += ["viewer"] if options.rerun else []
    groups |= {name: (name,) for name in isolated if not (machine and name == "franka")}
    if machine == "robot":
        groups = {"franka": ("franka",)}
    check_nodes([node for nodes in groups.values() for node in nodes], options, rig)
    return groups


def describe_processes(
    options: LaunchOptions, split: bool, machine: str | None = None
) -> dict[str, list[str]]:
    """The arguments to `perception` for each process of `group_nodes`."""
    groups = group_nodes(options, split, machine)
    return {name: ["node", *nodes, *options.to_arguments()] for name, nodes in groups.items()}
