"""The dense policy's loss terms. Each returns one value for each sample of the batch.

Position errors have a Student's t likelihood, so that the network predicts the mode of a
multimodal target and ignores what the images cannot explain.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from perception.policies.dense.action_head import Actions
from perception.policies.dense.color_prior import AnchorColors, ColorMixture
from perception.policies.dense.config import DenseConfig
from perception.policies.dense.keypoint_detector import Heatmaps
from perception.policies.dense.keypoint_fusion import FusionResult
from perception.policies.dense.keypoints import HEATMAP_COUNT, Keyframe, Keypoints
from perception.policies.modules.layers import ABSENT, compute_norm
from perception.policies.modules.surfaces import compute_squared_distances
from perception.vision.scene import gather_points, get_hand_positions, get_hand_rotations

_UNIT_SCALE, _MIN_SCALE, _MIN_ANCHOR_SCALE = 0.01, 0.002, 0.012  # m
_MIXTURE_SCALE = 0.02  # m; a smaller one would favour precise candidates over likely ones
_MAX_SPEED, _MAX_ANGULAR_SPEED = 0.4, 2.0  # m/s and rad/s
_DEGREES_OF_FREEDOM = 3
_OFFSET_PENALTY = 4.0  # per m; of two anchors that predict a keyframe, the nearer is preferred
_DISTRACTOR_DISTANCE = 0.08  # m
_SURFACE_SIGMA, _MAX_SURFACE_DISTANCE = 0.01, 0.035  # m from a keyframe
_KEYFRAME_WEIGHTS = (1.0, 0.5, 0.3, 0.5, 0.3, 0.5)
_MAX_RETREAT_CONFIDENCE = 1.0  # log-odds


def compute_heatmap_loss(heatmaps: Heatmaps, keyframes: Tensor, is_retreating: Tensor) -> Tensor:
    """The marginal likelihood over anchors, which are unlabelled."""
    squares = compute_squared_distances(
        get_hand_positions(keyframes[:, :HEATMAP_COUNT]) - heatmaps.offsets, heatmaps.points
    )
    scale = _MIN_ANCHOR_SCALE + 0.04 * heatmaps.log_scales.sigmoid()
    logits = heatmaps.logits
    joint = (logits + _compute_log_likelihood(squares.clamp(min=0), scale)).logsumexp(2)
    loss = F.softplus(logits.logsumexp(2)) - joint.clamp(min=-ABSENT / 100)
    # Distractors must score below 0, so that the confidence falls when the anchor is absent.
    distractors = logits.masked_fill(squares < _DISTRACTOR_DISTANCE**2, -ABSENT).logsumexp(2)
    offset_penalty = _OFFSET_PENALTY * compute_norm(heatmaps.offsets)[..., 0]
    # The final retreat must score low, so that any object that remains to be grasped outranks it.
    excess = logits[:, Keyframe.NEXT_EVENT].logsumexp(1) - _MAX_RETREAT_CONFIDENCE
    retreat_loss = 0.3 * is_retreating * F.softplus(excess)
    return _sum_keyframes(loss + 0.2 * F.softplus(distractors) + offset_penalty) + retreat_loss


@torch.no_grad()
def measure_surface_colors(heatmaps: Heatmaps, keyframes: Tensor) -> Tensor:
    """[B, K, 4]: the chroma of the points nearest to each keyframe, and 1 if they are near it.

    These labels ignore the heatmaps, which with the prior would converge on the table's colour.
    """
    squares = compute_squared_distances(
        get_hand_positions(keyframes[:, :HEATMAP_COUNT]), heatmaps.points
    )
    squares, indices = (squares + 1 - heatmaps.is_free[:, None]).topk(4, largest=False)
    weights = (-squares / (2 * _SURFACE_SIGMA**2)).softmax(2)
    chroma = (weights[..., None] * gather_points(heatmaps.chroma, indices)).sum(2)
    return torch.cat([chroma, squares[..., :1] < _MAX_SURFACE_DISTANCE**2], dim=2)


def compute_color_loss(
    mixture: ColorMixture, patch_logits: Tensor, patch_chroma: Tensor, surface_colors: Tensor
) -> Tensor:
    """The marginal likelihood over the components, and over the J patches that a head may copy.

    Args:
        patch_logits: [B, A, J].
        patch_chroma: [B, J, 3].
        surface_colors: From `measure_surface_colors`.
    """
    chroma, has_surface = surface_colors[..., :3], surface_colors[..., 3]
    predicted, copied = (
        AnchorColors(chroma, x, torch.ones_like(x)) for x in mixture.scales.split(1, dim=2)
    )
    predicted_kernel = predicted.compute_log_kernel(mixture.predicted_chroma).diagonal(0, 1, 2)
    copied_kernel = copied.compute_log_kernel(patch_chroma).exp() @ patch_logits.softmax(2).mT
    likelihoods = torch.cat(
        [
            predicted_kernel[..., None] - 2 * predicted.scale.log(),
            copied_kernel.log() - 2 * copied.scale.log(),
        ],
        dim=2,
    )
    likelihood = (mixture.logits.log_softmax(2) + likelihoods).logsumexp(2)
    surface_loss = F.binary_cross_entropy_with_logits(
        mixture.surface_logit[..., 0], has_surface, reduction="none"
    )
    return _sum_keyframes(surface_loss - has_surface * likelihood)


def compute_keypoint_loss(keypoints: Keypoints, keyframes: Tensor, is_last: Tensor) -> Tensor:
    squares = (keypoints.position - get_hand_positions(keyframes)).square().sum(2, keepdim=True)
    position_loss = -_compute_log_likelihood(squares, _get_scale(keypoints))[..., 0]
    _, y_axis, z_axis = get_hand_rotations(keyframes).unbind(3)
    y_error, flipped_error = (compute_norm(keypoints.y_axis - x) for x in (y_axis, -y_axis))
    # The unsigned error trains the axis wherever the sign is still wrong.
    errors = [y_error, y_error.minimum(flipped_error), compute_norm(keypoints.z_axis - z_axis)]
    is_near = 1 / (1 + squares[..., 0].detach() / _DISTRACTOR_DISTANCE**2)
    rotation_loss = is_near * (torch.cat(errors, dim=2) / 0.1).log1p().sum(2)
    end_loss = F.binary_cross_entropy_with_logits(
        keypoints.descriptor[..., 0], is_last, reduction="none"
    )
    return _sum_keyframes(position_loss + rotation_loss + is_near * end_loss)


def compute_fusion_loss(result: FusionResult, keyframes: Tensor, is_last: Tensor) -> Tensor:
    """The mixture term trains the weights of candidates outside the selected cluster."""
    squares = compute_squared_distances(get_hand_positions(keyframes), result.candidates.position)
    likelihoods = _compute_log_likelihood(squares.clamp(min=0), squares.new_tensor(_MIXTURE_SCALE))
    mixture_loss = -(result.logits.log_softmax(2) + likelihoods).logsumexp(2)
    return _sum_keyframes(mixture_loss) + compute_keypoint_loss(
        result.keypoints, keyframes, is_last
    )


def compute_displacements(hands: Tensor, targets: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Translations and rotation vectors [B, H, 3], from `hands` [B] to `targets` [B, H].

    A commanded target may be far ahead of the hand. It is clipped to what `step` seconds allow.
    """
    relative = get_hand_rotations(targets) @ get_hand_rotations(hands)[:, None].mT
    skew = (relative - relative.mT) / 2
    axes = torch.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], dim=-1)
    sines, cosines = (
        compute_norm(axes),
        (relative.diagonal(0, -2, -1).sum(-1, keepdim=True) - 1) / 2,
    )
    translations = get_hand_positions(targets) - get_hand_positions(hands)[:, None]
    times = step * torch.arange(1, targets.shape[1] + 1, device=targets.device)[:, None]
    angles = sines.atan2(cosines).minimum(_MAX_ANGULAR_SPEED * times)
    translations = translations * (_MAX_SPEED * times / compute_norm(translations)).clamp(max=1)
    return translations, axes * angles / sines


def compute_action_loss(
    actions: Actions, hands: Tensor, targets: Tensor, is_done: Tensor, config: DenseConfig
) -> Tensor:
    """Early steps weigh more: later ones are executed only if the next chunk is late."""
    translations, rotations = compute_displacements(hands, targets, config.memory.step)
    loss = (compute_norm(actions.translations - translations) / 0.008).log1p()
    loss = loss + 1.5 * (compute_norm(actions.rotations - rotations) / 0.15).log1p()
    openings = (targets[..., 12:13] / config.max_width).clamp(0, 1)
    loss = loss + F.binary_cross_entropy_with_logits(
        actions.width_logits, openings, reduction="none"
    )
    step_weights = 0.7 ** (torch.arange(loss.shape[1], device=loss.device) - 2).clamp(min=0)
    done_loss = F.binary_cross_entropy_with_logits(
        actions.done_logit[:, 0], is_done, reduction="none"
    )
    return loss[..., 0] @ step_weights / step_weights.sum() + 0.5 * done_loss


def _get_scale(keypoints: Keypoints) -> Tensor:
    return _MIN_SCALE + _UNIT_SCALE * keypoints.log_scale.exp()


def _compute_log_likelihood(squared_errors: Tensor, scale: Tensor) -> Tensor:
    tail = (squared_errors / (_DEGREES_OF_FREEDOM * scale.square())).log1p()
    return -(_DEGREES_OF_FREEDOM + 3) / 2 * tail - 3 * (scale / _UNIT_SCALE).log()


def _sum_keyframes(losses: Tensor) -> Tensor:
    return losses @ losses.new_tensor(_KEYFRAME_WEIGHTS[: losses.shape[1]]) / sum(_KEYFRAME_WEIGHTS)
