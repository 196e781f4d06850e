import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from perception.engines.cache import get_or_build_file
from perception.engines.export import export_onnx_file
from perception.engines.network import Network
from perception.engines.runtime import Runtime, choose_runtime
from perception.errors import PerceptionError
from perception.policies.mpc.cost import CostWeights
from perception.policies.mpc.networks import build_cost_network, build_state_encoder_network
from perception.policies.pipeline import create_pipeline
from perception.policies.waypoint.engine_inputs import build_policy_network
from perception.vision.encoder import build_encoder_network
from perception.vision.memory_bank import MemoryBank
from perception.vision.preprocessing import ImagePreprocessor
from perception.vision.samples import load_sample_observations
from perception.vision.tokens import EncodedObservation
from perception.vision.unprojection import DepthUnprojector
from support.data import load_shelf_observations

CPU = torch.device("cpu")


class Projection(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = nn.Linear(64, 64).requires_grad_(False)

    def forward(self, x):
        return (self.layer(x),)


def make_small_network(seed=0, rows=8, tolerance=1.0):
    def check_parity(outputs, reference):
        return "outputs differ" if (outputs[0] - reference[0]).abs().max() > tolerance else None

    module = Projection(seed)
    samples = [(torch.randn(1, rows, 64),) for _ in range(2)]
    return Network("small", module, samples, check_parity, is_compute_bound=True)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_default_engine_matches_reference_on_unseen_frames(model, stack):
    reference = create_pipeline(model, 1, Runtime("pytorch", CPU))
    for observation in load_shelf_observations()[::4]:
        actual, expected = (
            pipeline.vision(observation).features for pipeline in (stack, reference)
        )
        assert F.cosine_similarity(actual, expected, dim=-1).mean() > 0.99


def test_runtime_falls_back_after_parity_failure(empty_cache, caplog):
    assert Runtime("openvino", CPU).load(make_small_network(tolerance=1e-4)).name == "openvino fp32"
    assert "failed on openvino at int8: outputs differ" in caplog.text
    assert Runtime("openvino", CPU).load(make_small_network(tolerance=-1)).name == "pytorch fp32"


@pytest.mark.parametrize("use_convolutions", [False, True])
def test_int8_engine_passes_parity_as_matmul_and_convolution(
    empty_cache, monkeypatch, use_convolutions
):
    monkeypatch.setattr("perception.engines.quantize.USE_CONVOLUTIONS", use_convolutions)
    engine = Runtime("openvino", CPU).load(make_small_network())
    assert engine.name == "openvino int8"
    operators = {node.op_type for node in onnx.load(engine.file).graph.node}
    assert ("Conv" in operators) == use_convolutions


def test_engine_cache_rebuilds_after_key_change_or_corruption(empty_cache):
    builds = []

    def get_file(network, platform="a"):
        return get_or_build_file(network, ".bin", platform, lambda: builds.append(1) or b"intact")

    path = get_file(make_small_network())
    assert (get_file(make_small_network()), len(builds)) == (path, 1)
    other_paths = {
        get_file(make_small_network(seed=1)),
        get_file(make_small_network(rows=9)),
        get_file(make_small_network(), "b"),
    }
    assert len(other_paths | {path}) == len(builds) == 4
    path.write_bytes(b"int")
    assert (get_file(make_small_network()).read_bytes(), len(builds)) == (b"intact", 5)


@pytest.mark.parametrize("network_name", ["encoder", "policy", "sight", "cost"])
def test_fp16_export_matches_reference_and_keeps_norms_in_fp32(model, world_model, network_name):
    network = {
        "encoder": lambda: build_encoder_network(model.config.encoder, 1),
        "policy": lambda: build_policy_network(model, 1),
        "sight": lambda: build_state_encoder_network(world_model, 1),
        "cost": lambda: build_cost_network(world_model, CostWeights()),
    }[network_name]()
    path = export_onnx_file(network, "fp16")
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    scales = [node.input[1] for node in graph.node if node.op_type == "LayerNormalization"]
    assert onnx.TensorProto.FLOAT16 in types.values()
    assert {types[name] for name in scales} == {onnx.TensorProto.FLOAT}

    session = onnxruntime.InferenceSession(path)
    for inputs, reference in zip(network.sample_inputs, network.reference_outputs, strict=True):
        outputs = session.run(None, {f"input{i}": x.numpy() for i, x in enumerate(inputs)})
        assert [output.dtype for output in outputs] == [np.float32] * len(reference)
        assert network.check_parity(tuple(map(torch.from_numpy, outputs)), reference) is None


def test_policy_parity_check_detects_small_error(model):
    network = build_policy_network(model, 1)
    moving_references = [outputs for outputs in network.reference_outputs if outputs[0][0, 7] == 1]
    assert moving_references  # otherwise the samples would not exercise the action head
    plan, *rest = reference = moving_references[-1]
    assert network.check_parity((plan + 0.003, *rest), reference)


def test_vision_stages_need_no_device_synchronization(model):
    """Meta tensors hold no data, so any operation that needs a GPU sync fails on them."""
    meta = torch.device("meta")
    config = model.config
    observation = load_sample_observations(2)[0]
    images = ImagePreprocessor(config.encoder, 2, meta)(observation).images
    assert images.is_meta
    features = torch.empty(2, config.encoder.patches, config.channels, device=meta)
    bank = MemoryBank(config.memory, meta)
    memory = [bank.update(stamp, features) for stamp in (1, 2, 10**9)][-1]
    assert DepthUnprojector(config.encoder, 2, meta)(
        EncodedObservation(0, None, observation.frames, images, features, memory)
    ).points.is_meta


def test_batched_cameras_match_single_camera_tokens(model):
    runtime, observation = Runtime("pytorch", CPU), load_sample_observations(2)[3]
    batched = create_pipeline(model, 2, runtime, "put the red cube in the tray")
    tokens, single_camera_vision = (
        batched.vision(observation),
        create_pipeline(model, 1, runtime).vision,
    )
    for index, frame in enumerate(observation.frames):
        single_tokens = single_camera_vision(replace(observation, frames=(frame,)))
        torch.testing.assert_close(
            tokens.features[index], single_tokens.features[0], atol=1e-3, rtol=1e-3
        )
    batched.policy(tokens)
    assert batched.policy.heatmap.shape == (2, tokens.valid[0].numel())


def test_openvino_import_does_not_load_telemetry():
    code = (
        "import sys, perception.engines.openvino; print([n for n, m in sys.modules.items() if m])"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "'openvino'" in modules
    assert "openvino_telemetry" not in modules


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_choose_runtime_rejects_tensorrt_without_gpu():
    with pytest.raises(PerceptionError, match="--engine openvino"):
        choose_runtime("tensorrt")
