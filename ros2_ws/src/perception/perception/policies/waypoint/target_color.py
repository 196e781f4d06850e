"""The colour that a detection must have, where the instruction names one.

The detector only discriminates between the training colours, so it confuses a new colour with the
nearest of them. The parser also predicts each waypoint's colour in the demonstrations, which is
precise enough to compare with the image.
"""

import math

import torch
from torch import Tensor

from perception.policies.language.vocabulary import split_words
from perception.policies.modules.layers import compute_norm
from perception.policies.waypoint.instruction_parser import InstructionParser, Steps

# Degrees on the colour wheel. They only decide which step a word refers to.
_NAMED_HUES = {"red": 0, "brown": 25, "orange": 30, "yellow": 60, "green": 120, "teal": 175}
_NAMED_HUES |= {"turquoise": 175, "cyan": 180, "blue": 225, "violet": 275, "purple": 280}
_NAMED_HUES |= {"magenta": 300, "pink": 335}
_NAME_TOLERANCE = math.radians(35)
_MIN_CHROMA = 0.25  # below which a hue is mostly noise
_MAX_OFFSET = 0.04  # m from a waypoint, past which the surface that marks it is another object's


def compute_target_colors(
    instruction_parser: InstructionParser, packed_steps: Tensor, task: str
) -> Tensor:
    """[K, 3]: the expected chroma at each waypoint whose colour `task` names, otherwise zero."""
    steps = Steps.from_packed(packed_steps[:-2])
    with torch.no_grad():
        colors: Tensor = instruction_parser.to_attributes(steps.embedding)[:, :3]
    has_waypoint = steps.role[:, :1] > steps.role[:, 1:2]
    is_usable = (
        has_waypoint
        & (compute_norm(colors) > _MIN_CHROMA)
        & (compute_norm(steps.offset) < _MAX_OFFSET)
    )
    hues = torch.tensor([_NAMED_HUES[word] for word in split_words(task) if word in _NAMED_HUES])
    named_colors = torch.cos(torch.deg2rad(hues[:, None] - torch.tensor([0.0, 120, 240])))
    similarity = torch.cosine_similarity(named_colors[:, None], colors, dim=2)
    matches = (similarity > math.cos(_NAME_TOLERANCE)) & is_usable[:, 0]  # [words, K]
    # A word that describes a grasped object does not also describe its destination.
    grasp_matches = matches & (steps.is_grasp[:, 0] > 0)
    matches = torch.where(grasp_matches.any(1, keepdim=True), grasp_matches, matches)
    return colors * matches.any(0)[:, None]
