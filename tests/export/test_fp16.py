import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from headtally.backends.onnx_metadata import requires_fp32_layers
from headtally.backends.onnxruntime import create_cpu_session
from headtally.export import fp16
from headtally.export.model_directory import write_model
from headtally.media.synthetic import draw_crowd
from headtally.models.serialization import build_model_card
from tests.engines.networks import TinyNetwork

FEED = {"image": draw_crowd(72, 56, seed=9)[None]}


def export_tiny_model(directory, gain):
    """Return the model, its FP16 graph, and PyTorch's count of an image that export did not see."""
    torch.manual_seed(0)
    network = TinyNetwork(gain=gain).eval()
    model = write_model(network, build_model_card("tiny", network), directory, "fp16")
    graph = onnx.load_from_string(model.read_graph("density", "fp16"))
    return model, graph, network(torch.from_numpy(FEED["image"])).sum().item()


def count_in_fp16(graph):
    return ReferenceEvaluator(graph).run(None, FEED)[0].sum(dtype=np.float64)


def count_in_simulation(graph):
    return (
        create_cpu_session(fp16.simulate_fp16(graph).SerializeToString(), 1)
        .run(None, FEED)[0]
        .sum()
    )


def test_weights_are_fp16_and_outputs_stay_fp32(tmp_path, caplog):
    model, graph, expected = export_tiny_model(tmp_path, gain=1)
    data_types = {each.name: each.data_type for each in graph.graph.initializer}
    weights = [data_types[node.input[1]] for node in graph.graph.node if node.op_type == "Conv"]
    assert weights == [onnx.TensorProto.FLOAT16] * 3
    assert graph.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    assert count_in_fp16(graph) == pytest.approx(expected, rel=0.005)
    assert count_in_simulation(graph) == pytest.approx(expected, rel=0.005)
    assert not requires_fp32_layers(model)
    assert "limit" not in caplog.text


def test_layers_that_would_overflow_are_found_and_kept_in_fp32(tmp_path, caplog):
    model, graph, expected = export_tiny_model(tmp_path, gain=1e6)
    assert "near FP16's limit, and stay in FP32" in caplog.text
    assert requires_fp32_layers(model)
    assert count_in_fp16(graph) == pytest.approx(expected, rel=0.005)
    assert any(each.data_type == onnx.TensorProto.FLOAT16 for each in graph.graph.initializer)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_network_overflows_without_fp32_layers_and_the_simulation_detects_it(tmp_path, monkeypatch):
    model, _, _ = export_tiny_model(tmp_path, gain=1e6)
    monkeypatch.setattr(fp16, "_LIMIT", np.inf)
    graph = fp16.convert_to_fp16(onnx.load_from_string(model.read_graph("density", "fp32")), [FEED])
    assert not np.isfinite(count_in_fp16(graph))
    assert not np.isfinite(count_in_simulation(graph))
