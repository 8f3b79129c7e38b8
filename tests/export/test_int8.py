import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as F

from headtally.backends.onnxruntime import create_cpu_session
from headtally.export import export_module
from headtally.export.int8 import quantise_to_int8
from headtally.export.modules import trace_graph
from headtally.export.rounding import WindowStatistics
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from headtally.models import Network
from headtally.models.layers import to_channels_first


@pytest.fixture(scope="module")
def graphs():
    exact = onnx.load(open_model("hanet-lite").graph_path("density", "fp32"))
    return exact, quantise_to_int8(
        exact, [{"image": draw_crowd(192, 160, n)[None]} for n in range(4)]
    )


def test_int8_matches_fp32_on_an_unseen_scene(graphs):
    feed = {"image": draw_crowd(320, 256, 9)[None]}
    exact, rounded = (
        create_cpu_session(g.SerializeToString(), 1).run(None, feed)[0] for g in graphs
    )
    assert rounded.sum() == pytest.approx(exact.sum(), rel=0.03)


def test_no_pair_of_products_can_saturate_16_bits(graphs):
    tensors = map(numpy_helper.to_array, graphs[1].graph.initializer)
    dense = [t for t in tensors if t.dtype == np.int8 and t.ndim == 4 and t.shape[1] > 1]
    assert len(dense) > 20
    assert 2 * 255 * max(int(np.abs(weight).max()) for weight in dense) < 2**15


@pytest.mark.parametrize(("groups", "dilation"), [(1, 1), (1, 2), (8, 1)])
def test_compensated_rounding_beats_round_to_nearest(groups, dilation):
    torch.manual_seed(0)
    smooth = F.interpolate(torch.rand(2, 8, 6, 6), 48, mode="bicubic")
    weight, gain = torch.randn(8, 8 // groups, 3, 3), torch.rand(8) + 0.5
    windows = WindowStatistics(weight.shape, (dilation, dilation))
    windows.add(smooth.numpy(), np.random.default_rng(0))
    integers, scale, shift = map(
        torch.from_numpy, windows.quantise_weights(weight.numpy(), gain.numpy(), 15)
    )

    def measure_error(features, rounded, bias=None):
        outputs = F.conv2d(features, rounded, bias, 1, dilation, dilation, groups)
        return (outputs - F.conv2d(smooth, weight, None, 1, dilation, dilation, groups)).std()

    step = weight.abs().amax((1, 2, 3), keepdim=True) / 15
    compensated_error = measure_error(
        smooth * gain.view(-1, 1, 1), integers * scale.view(-1, 1, 1, 1), shift
    )
    assert compensated_error < 0.7 * measure_error(smooth, (weight / step).round() * step)


def test_nearly_constant_inputs_are_quantised_accurately():
    rng = np.random.default_rng(0)
    features = (200 + rng.normal(0, 0.01, (1, 96, 9, 9))).astype(np.float32)
    weight, windows = rng.normal(size=(4, 96, 1, 1)), WindowStatistics((4, 96, 1, 1), (1, 1))
    windows.add(features, rng)
    integers, scale, shift = windows.quantise_weights(weight, np.ones(96), 64)
    actual = integers.sum(axis=(1, 2, 3)) * scale * 200 + shift
    assert actual == pytest.approx(weight.sum(axis=(1, 2, 3)) * 200, abs=0.01)


class TwoHeads(Network):
    """The head of the extra output comes last in the graph, and also has a scalar bias."""

    extra_outputs = ("confidence",)

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 8, 3, 4)
        self.density, self.confidence = nn.Conv2d(8, 1, 1), nn.Conv2d(8, 1, 1)

    def compute_outputs(self, image):
        features = F.relu(self.features(to_channels_first(image)))
        return F.softplus(self.density(features) / 8), self.confidence(features)


def test_totals_are_matched_on_the_count_output_among_several():
    torch.manual_seed(0)
    feed = {"image": draw_crowd(96, 64)[None]}
    graph = trace_graph(TwoHeads().graphs()["density"], [torch.from_numpy(feed["image"])], True)
    expected, actual = (
        create_cpu_session(each.SerializeToString(), 1).run(["density"], feed)[0].sum()
        for each in (graph, quantise_to_int8(graph, [feed]))
    )
    assert actual == pytest.approx(expected, rel=1e-5)


class PassthroughNetwork(nn.Module):
    """Pools, upsamples and concatenates convolution outputs. `second`'s may be negative."""

    def __init__(self, signed, kernel):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 1)
        self.last, self.signed = nn.Conv2d(32, 16, kernel, padding=kernel // 2), signed

    def forward(self, image):
        fine = F.relu(self.first(to_channels_first(image)))
        coarse = self.second(F.max_pool2d(fine, 2, ceil_mode=True))
        coarse = F.interpolate(coarse if self.signed else F.relu(coarse), fine.shape[2:])
        return self.last(torch.cat([fine, coarse], dim=1))


@pytest.mark.parametrize(("signed", "kernel"), [(False, 3), (True, 3), (True, 1)])
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_passthrough_operators_run_in_uint8(tmp_path, signed, kernel, runtime):
    torch.manual_seed(0)
    module, image = PassthroughNetwork(signed, kernel), draw_crowd(75, 52)[None]
    export_module(module, torch.from_numpy(image), tmp_path / "joining.onnx", dynamic=True)
    graph = quantise_to_int8(onnx.load(tmp_path / "joining.onnx"), [{"input": image}])

    typed = onnx.shape_inference.infer_shapes(graph).graph
    types = {each.name: each.type.tensor_type.elem_type for each in typed.value_info}
    node_types = {(node.op_type, types.get(node.output[0])) for node in typed.node}
    assert {
        (kind, onnx.TensorProto.UINT8) for kind in ("MaxPool", "Resize", "Concat")
    } <= node_types
    assert ("Mul", onnx.TensorProto.FLOAT) not in node_types

    if runtime == "openvino":
        core = pytest.importorskip("headtally.backends.openvino").ov.Core()
        model = core.read_model(graph.SerializeToString())
        actual = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(image)[0]
    else:
        (actual,) = create_cpu_session(graph.SerializeToString(), 1).run(None, {"input": image})
    exact = module(torch.from_numpy(image)).detach().numpy()
    assert np.abs(actual - exact).max() < 0.03 * np.abs(exact).max()
