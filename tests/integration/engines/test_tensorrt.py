"""Tests of the TensorRT engine that need no GPU."""

import ast
import inspect
import subprocess
import sys
from importlib.util import find_spec

import onnx
import pytest

from perception.cli.main import main
from perception.engines import tensorrt
from perception.engines.export import export_onnx_file
from perception.policies.waypoint.engine_inputs import build_policy_network
from perception.utils.files import get_resource_path

# The TensorRT class of each variable in `TensorRTEngine`.
CLASS_BY_VARIABLE = {"runtime": "Runtime", "engine": "ICudaEngine", "context": "IExecutionContext"}


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="tensorrt-rtx is not installed")
@pytest.mark.parametrize(
    ("kind", "network_names"), [("policy", {"policy"}), ("planner", {"sight", "cost"})]
)
def test_build_creates_tensorrt_engines_for_bundled_models(kind, network_names, tmp_path):
    arguments = "--model", str(get_resource_path(f"models/{kind}")), "--out", str(tmp_path)
    assert main(["build", "--engine", "tensorrt", *arguments]) == 0
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert sizes.keys() == {f"{name}.engine" for name in ("encoder", *network_names)}
    assert min(sizes.values()) > 200_000


def test_onnx_tensor_names_match_engine_bindings(model):
    network = build_policy_network(model, 1)
    graph = onnx.load(export_onnx_file(network, "fp16")).graph
    assert [x.name for x in graph.input] == [
        f"input{i}" for i in range(len(network.sample_inputs[0]))
    ]
    assert [x.name for x in graph.output] == [
        f"output{i}" for i in range(len(network.reference_outputs[0]))
    ]


@pytest.mark.parametrize("bindings", ["tensorrt_lean_bindings", "tensorrt_rtx"])
def test_runtime_calls_match_binding_signatures(bindings):
    if not find_spec(bindings):
        pytest.skip(f"{bindings} is not installed")
    calls = {
        (CLASS_BY_VARIABLE[node.func.value.id], node.func.attr): len(node.args)
        for node in ast.walk(ast.parse(inspect.getsource(tensorrt.TensorRTEngine)))
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and getattr(node.func.value, "id", None) in CLASS_BY_VARIABLE
    }
    assert len(calls) == 4
    for (class_name, method), argument_count in calls.items():
        # In a subprocess, since one process cannot load two sets of bindings.
        code = f"import {bindings} as trt; print(trt.{class_name}.{method}.__doc__)"
        text = subprocess.check_output([sys.executable, "-c", code], text=True)
        signatures = [
            line.split("(self: ")[1].split(") ->")[0]
            for line in text.splitlines()
            if f"{method}(self: " in line
        ]
        arities = [range(s.count(": ") - s.count(" = "), s.count(": ") + 1) for s in signatures]
        assert any(argument_count in arity for arity in arities), (class_name, method, signatures)
