"""Conventional baseline implementations: OpenCV, the `transformers` DINOv2-small, and NumPy."""

import warnings
from functools import cache

import cv2
import numpy as np
import torch

from benchmarks.scenes import INSTRUCTION
from perception.engines.runtime import Runtime
from perception.policies.waypoint.policy import WaypointPolicy
from perception.utils.files import get_cache_directory
from perception.vision.memory_bank import MemoryBank
from perception.vision.tokens import Tokens

CPU = torch.device("cpu")


class _PatchEncoder(torch.nn.Module):
    def __init__(self, blocks):
        from transformers import AutoModel, logging

        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.model = AutoModel.from_pretrained("facebook/dinov2-small", num_hidden_layers=blocks)
        self.requires_grad_(False).eval()

    def forward(self, pixels):
        return self.model(pixels).last_hidden_state[:, 1:]


def build_eager_encoder(config):
    module = _PatchEncoder(config.blocks)

    def encode_image(pixels):
        with torch.inference_mode():
            return module(torch.from_numpy(pixels)).numpy()

    return encode_image


@cache
def _export_onnx(config):
    path = (
        get_cache_directory("benchmarks")
        / f"dinov2-{config.blocks}-{config.width}x{config.height}.onnx"
    )
    if not path.exists():
        sample = torch.zeros(1, 3, config.height, config.width)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(_PatchEncoder(config.blocks), (sample,), verbose=False).save(path)
    return path


def build_onnx_runtime_encoder(config):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(_export_onnx(config))
    return lambda pixels: session.run(None, {"pixels": pixels})[0]


def build_openvino_encoder(config):
    """Uses OpenVINO's defaults, which include bf16 on a CPU that supports it."""
    from perception.engines.openvino import ov

    request = ov.Core().compile_model(_export_onnx(config), "CPU").create_infer_request()
    return lambda pixels: request.infer([pixels])[0]


BASELINE_ENCODERS = {
    "eager PyTorch": build_eager_encoder,
    "ONNX Runtime": build_onnx_runtime_encoder,
    "stock OpenVINO": build_openvino_encoder,
}


class BaselineVisionPipeline:
    """Unprojects one pixel per cell, with no fallback for invalid depth: less work than ours."""

    def __init__(self, config, memory, encode):
        self._config, self._encode = config, encode
        self._mean, self._std = (255 * np.array(x, np.float32) for x in (config.mean, config.std))
        self._bank = MemoryBank(memory, CPU)

    def __call__(self, observation):
        config, (frame,) = self._config, observation.frames
        resized = cv2.resize(frame.color, (config.width, config.height))
        pixels = ((resized - self._mean) / self._std).transpose(2, 0, 1)[None]
        features = torch.from_numpy(self._encode(np.ascontiguousarray(pixels)))

        intrinsics, grid = frame.intrinsics, config.grid
        u = (
            (np.arange(config.columns * grid) + 0.5) * intrinsics.width / config.columns / grid
        ).astype(int)
        v = ((np.arange(config.rows * grid) + 0.5) * intrinsics.height / config.rows / grid).astype(
            int
        )
        z = frame.depth[v[:, None], u] * frame.depth_scale
        optical = np.dstack(
            [
                (u - intrinsics.cx) / intrinsics.fx * z,
                (v[:, None] - intrinsics.cy) / intrinsics.fy * z,
                z,
            ]
        )
        colors = frame.color[v[:, None], u] / 255
        cells = np.dstack([optical @ frame.pose[:3, :3].T + frame.pose[:3, 3], z > 0, colors])
        cells = cells.reshape(config.rows, grid, config.columns, grid, 7).swapaxes(1, 2)
        cells = torch.from_numpy(cells.reshape(1, config.patches, -1, 7)).float()
        memory = self._bank.update(observation.stamp_ns, features[..., ::32])
        view = features, cells[..., :3], cells[..., 3], cells[..., 4:]
        return Tokens(observation.stamp_ns, observation.hand, frame.pose[None], *view, memory)


def build_baseline_pipeline(model, build_encoder, blocks=12):
    """Feeds a baseline encoder's tokens to the same policy network in eager PyTorch."""
    config = model.config.encoder.model_copy(update={"blocks": blocks})
    vision = BaselineVisionPipeline(config, model.config.memory, build_encoder(config))
    policy = WaypointPolicy(model, 1, Runtime("pytorch", CPU))
    policy.set_instruction(INSTRUCTION)
    return lambda observation: policy(vision(observation))
