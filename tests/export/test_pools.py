import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from headtally import HeadtallyError
from headtally.backends.onnxruntime import create_cpu_session
from headtally.export import export_module

SIDES = st.tuples(st.integers(1, 70), st.integers(1, 70))
BINS = st.tuples(st.integers(1, 9), st.integers(1, 9))


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, cells):
        return self.function(cells)


def generate_cells(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_exact(module, path, cells):
    (actual,) = create_cpu_session(path.read_bytes(), 1).run(None, {"input": cells.numpy()})
    np.testing.assert_allclose(actual, module(cells).numpy(), rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("pools") / "pool.onnx"


@given(SIDES, BINS, st.sampled_from([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d]))
def test_fixed_size_pools_are_exact_and_use_fixed_kernels(path, sides, bins, kind):
    export_module(kind(bins), generate_cells(2, 3, *sides), path)
    assert_exact(kind(bins), path, generate_cells(2, 3, *sides) * 3)
    model = onnx.load(path)
    assert {node.op_type for node in model.graph.node} <= {
        "AveragePool",
        "MaxPool",
        "Slice",
        "Concat",
    }
    assert [each.version for each in model.opset_import] == [17]


@settings(max_examples=20)
@given(st.lists(SIDES, min_size=4, max_size=4), BINS, st.sampled_from(["avg", "max"]))
def test_dynamic_size_pools_are_exact_at_every_size(path, sizes, bins, kind):
    module = FunctionModule(lambda cells: getattr(F, f"adaptive_{kind}_pool2d")(cells, bins))
    export_module(module, generate_cells(1, 3, *sizes[0]), path, dynamic=True)
    for sides in sizes:
        assert_exact(module, path, generate_cells(2, 3, *sides))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.AdaptiveAvgPool1d(5), (1, 2, 13)),
        (nn.AdaptiveAvgPool2d((None, 3)), (1, 2, 5, 11)),
        (nn.AdaptiveAvgPool3d((2, 3, 4)), (1, 2, 5, 7, 9)),
        (FunctionModule(lambda x: F.adaptive_avg_pool2d(input=x, output_size=6)), (1, 2, 135, 240)),
    ],
)
def test_other_pool_variants_are_exact(path, module, shape, dynamic):
    export_module(module, generate_cells(*shape), path, dynamic)
    assert_exact(module, path, generate_cells(*shape))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "module",
    [
        FunctionModule(lambda x: F.interpolate(x, size=(7, 9), mode="area")),
        FunctionModule(lambda x: F.interpolate(x, 50, mode="area")),
        FunctionModule(lambda x: F.interpolate(x, scale_factor=(0.29, 1 / 3), mode="area")),
        FunctionModule(lambda x: F.interpolate(x[..., ::3, ::2], x.shape[2:], mode="area")),
        FunctionModule(lambda x: F.adaptive_max_pool2d(x, 3, return_indices=True)[0]),
        nn.Upsample(scale_factor=0.5, mode="area"),
    ],
)
def test_area_resizes_and_max_pools_with_indices_are_exact(path, module, dynamic):
    export_module(module, generate_cells(1, 3, 21, 28), path, dynamic)
    for sides in [(21, 28), (100, 33), (9, 70)] if dynamic else [(21, 28)]:
        assert_exact(module, path, generate_cells(1, 3, *sides))


@settings(max_examples=4)
@given(SIDES, BINS, st.booleans())
def test_max_pool_indices_equal_pytorch_s_with_ties(path, sides, bins, dynamic):
    module = FunctionModule(lambda x: nn.AdaptiveMaxPool2d(bins, return_indices=True)(x)[1])
    export_module(module, generate_cells(2, 3, *sides), path, dynamic)
    assert_exact(module, path, generate_cells(2, 3, *sides).round())


def test_graph_that_is_valid_at_only_one_size_is_not_written(tmp_path):
    module = FunctionModule(lambda cells: cells / int(cells.shape[-1]))
    with pytest.raises(HeadtallyError, match="not kept"):
        export_module(module, generate_cells(1, 1, 8, 8), tmp_path / "wrong.onnx", dynamic=True)
    assert not list(tmp_path.iterdir())


def test_module_is_exported_in_evaluation_mode_and_left_unchanged(path):
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.5), nn.AdaptiveAvgPool2d(2)).train()
    export_module(module, generate_cells(2, 3, 5, 5), path)
    assert module.training
    assert_exact(module.eval().requires_grad_(False), path, generate_cells(2, 3, 5, 5))
