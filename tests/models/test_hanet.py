import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from headtally import HeadtallyError
from headtally.export.modules import trace_graph
from headtally.models import create


@pytest.mark.parametrize(
    ("scales", "parameters"),
    [([1], 11_780_801), ([1, 2], 14_567_873), ([1, 2, 3], 17_682_625), ([1, 2, 3, 6], 22_566_849)],
)
def test_hanet_has_the_papers_parameters(scales, parameters):
    with torch.device("meta"):
        assert sum(p.numel() for p in create("hanet", scales=scales).parameters()) == parameters


@pytest.mark.parametrize("name", ["hanet", "hanet-lite"])
def test_no_edge_pixel_is_dropped_and_no_cell_is_negative(name):
    with torch.no_grad():
        density = create(name).eval()(torch.randint(256, (2, 41, 17, 3), dtype=torch.uint8))
    assert density.shape == (2, 1, 6, 3)
    assert density.min() >= 0


def test_hanet_lite_costs_under_12_gmac_at_1080p():
    with torch.device("meta"), FlopCounterMode(display=False) as flops:
        create("hanet-lite").eval()(torch.zeros(1, 1080, 1920, 3, dtype=torch.uint8))
    assert 5e9 < flops.get_total_flops() / 2 < 12e9


@pytest.mark.slow
def test_hanet_at_1080p_exports_in_under_300_nodes():
    graph = create("hanet").eval().requires_grad_(False).graphs()["density"]
    model = trace_graph(graph, [torch.zeros(1, 1080, 1920, 3, dtype=torch.uint8)], free=False)
    assert len(model.graph.node) < 300


@pytest.mark.parametrize(
    ("name", "settings"), [("hanet", {"scales": [0]}), ("hanet", {"scale": 1}), ("unet", {})]
)
def test_invalid_name_or_setting_is_rejected(name, settings):
    with pytest.raises(HeadtallyError, match=r"scale|choose .*hanet"):
        create(name, **settings)
