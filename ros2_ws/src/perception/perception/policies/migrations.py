"""Upgrades stored models to the current format when they are loaded. Their files are unchanged."""

from typing import Any, TypeVar

T = TypeVar("T")

_POINT_ENCODER_NAMES = {"across": "depthwise_conv", "mix": "mlp"}

# For each architecture and format version, the components of weight keys that the next version
# renames, at any depth.
_RENAMED_MODULES: dict[tuple[str, int], dict[str, str]] = {
    ("waypoint", 2): {
        **_POINT_ENCODER_NAMES,
        "reader": "instruction_parser",
        "neighbours": "context_conv",
        "count": "to_counters",
        "parse": "word_mlp",
        "gist": "embed_sentence",
        "places": "step_queries",
        "to_facts": "to_attributes",
        "to_sense": "to_validity",
        "recall": "memory_attention",
        "look": "embed_patches",
        "to_meaning": "to_embedding",
        "spotter": "keypoint_detector",
        "embed_nearby": "embed_neighbors",
        "to_turning": "to_harmonics",
        "to_details": "to_detection",
        "judge": "score_head",
        "traits": "embed_step",
        "selector": "subgoal_classifier",
        "pilot": "action_head",
        "steer": "motion_head",
        "trigger": "gripper_head",
        "example": "example_steps",
    },
    ("mpc", 1): {
        **_POINT_ENCODER_NAMES,
        "finder": "object_detector",
        "fine": "point_head",
        "coarse": "patch_head",
        "thing_stages": "object_stages",
        "share": "global_mlp",
        "contact": "push_dynamics",
        "places": "position_embedding",
        "steps": "step_embedding",
        "empty": "empty_query",
        "unknown": "unknown_query",
    },
}


def add_architecture_key(config: dict[str, Any]) -> None:
    """Policy format 2 and planner format 1 had one architecture each, and did not store it."""
    config.setdefault("architecture", "mpc" if config.get("kind") == "planner" else "waypoint")


def get_current_version(architecture: str, version: int) -> int:
    """The format version that a model stored at `version` has after its migrations."""
    while (architecture, version) in _RENAMED_MODULES:
        version += 1
    return version


def migrate_weights(weights: dict[str, T], architecture: str, version: int) -> dict[str, T]:
    for step in range(version, get_current_version(architecture, version)):
        names = _RENAMED_MODULES[architecture, step]
        weights = {
            ".".join(names.get(part, part) for part in key.split(".")): tensor
            for key, tensor in weights.items()
        }
    return weights
