"""Conversion between `ViT` and DINOv2 or ViT checkpoints in the Hugging Face layout."""

import json
import math
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional as F

from perception.config.parsing import read_yaml, validate_config
from perception.errors import PerceptionError
from perception.utils.files import write_atomically
from perception.utils.hub import fetch_file, read_weights, verify_digest
from perception.vision.config import EncoderConfig
from perception.vision.vit import TransformerBlock, ViT

_LAYER_NAMES = {  # name in `Block`: (name in DINOv2, name in the plain ViT)
    "norm1": ("norm1", "layernorm_before"),
    "merge": ("attention.output.dense", "attention.output.dense"),
    "norm2": ("norm2", "layernorm_after"),
    "expand": ("mlp.fc1", "intermediate.dense"),
    "reduce": ("mlp.fc2", "output.dense"),
}
PREPROCESSOR_CONFIG_NAME = "preprocessor_config.json"
POSITION_EMBEDDINGS_KEY = "embeddings.position_embeddings"
_PROJECTION = "embeddings.patch_embeddings.projection"
_QKV = ("query", "key", "value")


class _ArchitectureConfig(BaseModel):
    model_type: Literal["dinov2", "dinov2_with_registers", "vit"]
    hidden_act: Literal["gelu"] = "gelu"
    use_swiglu_ffn: Literal[False] = False
    hidden_size: int
    num_attention_heads: int
    num_hidden_layers: int
    layer_norm_eps: float
    patch_size: int | None = None
    is_whole: bool = False  # set by `save_backbone`: trained with exactly these blocks and patch


class _PreprocessorConfig(BaseModel):
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]


def resolve_encoder_config(
    overrides: dict[str, Any],
    defaults: dict[str, Any] | None = None,
    grid: tuple[int, int] | None = None,
) -> EncoderConfig:
    """Precedence: `overrides`, then the settings of an encoder pre-trained here, then `defaults`.

    Args:
        grid: Patch columns and rows, used if no setting gives the image size.
    """
    backbone, pretrained_settings = overrides.get("backbone"), {}
    if backbone and Path(backbone).expanduser().is_dir():
        overrides = overrides | {"backbone": str(Path(backbone).expanduser().resolve())}
        architecture = read_yaml(
            fetch_file(overrides["backbone"], "config.json"), _ArchitectureConfig
        )
        if architecture.is_whole:
            pretrained_settings = {
                "blocks": architecture.num_hidden_layers,
                "patch": architecture.patch_size,
            }
    settings: dict[str, Any] = (defaults or {}) | pretrained_settings | overrides
    default = EncoderConfig()
    patch = settings.get("patch", default.patch)
    columns, rows = grid or (default.columns, default.rows)
    size = {"width": columns * patch, "height": rows * patch}
    return validate_config(size | settings, EncoderConfig, "The encoder configuration")


def load_backbone(config: EncoderConfig) -> tuple[ViT, EncoderConfig]:
    """Returns the network, and `config` with its normalisation and digest filled in."""
    architecture = read_yaml(fetch_file(config.backbone, "config.json"), _ArchitectureConfig)
    if config.blocks > architecture.num_hidden_layers:
        raise PerceptionError(
            f"{config.backbone} has only {architecture.num_hidden_layers} blocks."
        )
    if config.mean is None or config.std is None:
        preprocessor = read_yaml(
            fetch_file(config.backbone, PREPROCESSOR_CONFIG_NAME), _PreprocessorConfig
        )
        update = {
            "mean": config.mean or preprocessor.image_mean,
            "std": config.std or preprocessor.image_std,
        }
        config = config.model_copy(update=update)

    checkpoint = read_weights(config.backbone, config.blocks)
    digest = verify_digest(config.backbone, checkpoint, config.digest)
    weights = _convert_checkpoint(checkpoint, config, architecture)
    channels, eps = architecture.hidden_size, architecture.layer_norm_eps
    hidden_channels = len(weights["blocks.0.expand.bias"])
    extra_token_count = weights["extras"].shape[1]
    with torch.device("meta"):
        blocks = [
            TransformerBlock(channels, architecture.num_attention_heads, hidden_channels, eps)
            for _ in range(config.blocks)
        ]
        vit = ViT(blocks, channels, config.patch, config.patches, extra_token_count, eps)
    vit.load_state_dict(weights, assign=True)
    vit.returns_class_token = config.descriptor == "token"
    return vit.requires_grad_(False).eval(), config.model_copy(update={"digest": digest})


def save_backbone(vit: ViT, positions: Tensor, directory: Path) -> None:
    """Saves in DINOv2 format, which `transformers` also loads. `positions` is [1, side², D]."""
    state = {name: x.detach().cpu() for name, x in vit.state_dict().items()}
    class_token, registers = state["extras"][:, :1], state["extras"][:, 1:]
    checkpoint = {
        POSITION_EMBEDDINGS_KEY: torch.cat([0 * class_token, positions], dim=1),
        "embeddings.cls_token": class_token,
        "embeddings.mask_token": 0 * class_token[0],
        **({"embeddings.register_tokens": registers} if registers.numel() else {}),
    }
    for parameter_name in ("weight", "bias"):
        checkpoint[f"{_PROJECTION}.{parameter_name}"] = state[f"embed.{parameter_name}"]
        checkpoint[f"layernorm.{parameter_name}"] = state[f"norm.{parameter_name}"]
        for index in range(len(vit.blocks)):
            checkpoint_prefix, block = f"encoder.layer.{index}.", f"blocks.{index}."
            for part, values in zip(
                _QKV, state[f"{block}qkv.{parameter_name}"].chunk(3), strict=True
            ):
                checkpoint[f"{checkpoint_prefix}attention.attention.{part}.{parameter_name}"] = (
                    values
                )
            for layer, (name, _) in _LAYER_NAMES.items():
                checkpoint[f"{checkpoint_prefix}{name}.{parameter_name}"] = state[
                    f"{block}{layer}.{parameter_name}"
                ]
            checkpoint |= {
                f"{checkpoint_prefix}layer_scale{n}.lambda1": torch.ones(vit.channels)
                for n in (1, 2)
            }
    patch = vit.embed.kernel_size[0]
    architecture = {
        "model_type": "dinov2_with_registers" if registers.numel() else "dinov2",
        "num_register_tokens": registers.shape[1],
        "hidden_size": vit.channels,
        "mlp_ratio": len(state["blocks.0.expand.bias"]) // vit.channels,
        "num_attention_heads": vit.blocks[0].heads,
        "num_hidden_layers": len(vit.blocks),
        "layer_norm_eps": vit.norm.eps,
        "patch_size": patch,
        "image_size": patch * math.isqrt(positions.shape[1]),
        "is_whole": True,
    }
    normalization = {f"image_{name}": (state[name] / 255).tolist() for name in ("mean", "std")}
    for name, content in {
        "model.safetensors": save({name: x.contiguous().clone() for name, x in checkpoint.items()}),
        PREPROCESSOR_CONFIG_NAME: json.dumps(normalization, indent=2).encode(),
        "config.json": json.dumps(architecture, indent=2).encode(),
    }.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def _convert_checkpoint(
    checkpoint: dict[str, Tensor], config: EncoderConfig, architecture: _ArchitectureConfig
) -> dict[str, Tensor]:
    positions = checkpoint[POSITION_EMBEDDINGS_KEY]
    side = math.isqrt(positions.shape[1] - 1)
    grid = F.interpolate(
        positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2),
        (config.rows, config.columns),
        mode="bicubic",
        antialias=architecture.model_type == "dinov2_with_registers",  # as each was trained
    )
    extras = [checkpoint["embeddings.cls_token"] + positions[:, :1]]
    if "embeddings.register_tokens" in checkpoint:
        extras.append(checkpoint["embeddings.register_tokens"])
    kernel = checkpoint[f"{_PROJECTION}.weight"]
    weights = {
        "mean": 255 * torch.tensor(config.mean),
        "std": 255 * torch.tensor(config.std),
        "embed.weight": _resize_kernel(kernel, config.patch),
        "embed.bias": checkpoint[f"{_PROJECTION}.bias"],
        "positions": grid.flatten(2).transpose(1, 2),
        "extras": torch.cat(extras, dim=1),
        "norm.weight": checkpoint["layernorm.weight"],
        "norm.bias": checkpoint["layernorm.bias"],
    }
    for index in range(config.blocks):
        checkpoint_prefix, block_prefix = f"encoder.layer.{index}.", f"blocks.{index}."
        for parameter_name in ("weight", "bias"):
            parts = [f"{checkpoint_prefix}attention.attention.{p}.{parameter_name}" for p in _QKV]
            weights[f"{block_prefix}qkv.{parameter_name}"] = torch.cat(
                [checkpoint[part] for part in parts]
            )
            for layer, names in _LAYER_NAMES.items():
                name = names[architecture.model_type == "vit"]
                weights[f"{block_prefix}{layer}.{parameter_name}"] = checkpoint[
                    f"{checkpoint_prefix}{name}.{parameter_name}"
                ]
        for number, layer in ((1, "merge"), (2, "reduce")):  # fuse LayerScale into the layer
            if (
                scale := checkpoint.get(f"{checkpoint_prefix}layer_scale{number}.lambda1")
            ) is not None:
                weights[f"{block_prefix}{layer}.weight"] = (
                    weights[f"{block_prefix}{layer}.weight"] * scale[:, None]
                )
                weights[f"{block_prefix}{layer}.bias"] = (
                    weights[f"{block_prefix}{layer}.bias"] * scale
                )
    return {name: value.contiguous() for name, value in weights.items()}


def _resize_kernel(kernel: Tensor, patch: int) -> Tensor:
    """Returns a kernel whose output on a patch equals `kernel`'s output on the resized patch."""
    side = kernel.shape[-1]
    if patch == side:
        return kernel
    pixels = torch.eye(patch * patch).reshape(-1, 1, patch, patch)
    resized = F.interpolate(pixels, (side, side), mode="bicubic", antialias=True)
    return (kernel.flatten(2) @ resized.flatten(1).T).reshape(*kernel.shape[:2], patch, patch)
