import collections
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headtally.errors import HeadtallyError
from headtally.media.synthetic import draw_crowd
from headtally.models import ARCHITECTURES, create
from headtally.models.backend import TorchBackend
from headtally.models.baselines.parts import Baseline, extract_windows
from headtally.models.baselines.patches import (
    PAPER_MIX,
    PatchBaseline,
    PatchSettings,
    generate_paper_classes,
)
from headtally.models.serialization import build_model_card
from headtally.runtime.counter import Counter

BASELINES = [name for name, entry in ARCHITECTURES.items() if issubclass(entry.build, Baseline)]


@cache
def create_on_meta_device(name):
    with torch.device("meta"):
        return create(name).eval()


@pytest.mark.parametrize(("name", "expected"), [("csrnet", 16_263_489), ("dm-count", 21_499_457)])
def test_exact_baselines_have_their_published_size(name, expected):
    assert sum(each.numel() for each in create_on_meta_device(name).parameters()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_counts_an_odd_size_through_the_runtime(name):
    torch.manual_seed(0)
    network = create(name).eval()
    result = Counter(build_model_card(name, network), TorchBackend(network)).count(
        draw_crowd(67, 41)
    )
    assert result.density.shape == (-(-41 // network.stride), -(-67 // network.stride))
    assert result.density.min() >= 0


@pytest.mark.parametrize("name", BASELINES)
def test_pretrained_option_is_rejected(name):
    with pytest.raises(HeadtallyError, match="--no-pretrained"):
        create(name, pretrained=True)


@given(st.integers(1, 40), st.integers(1, 40))
def test_windows_contain_each_pixel_once(height, width):
    pixels = torch.arange(1.0, 3 * height * width + 1).view(1, 3, height, width)
    windows, (rows, columns) = extract_windows(pixels, 8, 8)
    assert (rows, columns) == (-(-height // 8), -(-width // 8))
    assert torch.equal(windows[windows > 0].sort().values, pixels.flatten())
    assert torch.equal(windows[-1, :, 0, 0], pixels[0, :, (rows - 1) * 8, (columns - 1) * 8])


@given(st.integers(0, 10_000))
def test_any_slice_of_classes_approximates_the_paper_mix(first):
    class_counts = collections.Counter(generate_paper_classes(first, 100))
    assert [class_counts[each] / 100 for each in range(4)] == pytest.approx(PAPER_MIX, abs=0.03)


class TenPerView(PatchBaseline):
    def classify(self, patches):
        return torch.eye(4)[: len(patches)]

    def regress(self, views):
        assert views.shape[1:] == (3, 224, 224)
        return torch.full((len(views), 1), 10.0)


@pytest.mark.parametrize(("width", "expected"), [(800, [0, 10, 10, 40]), (100, [0])])
def test_a_patch_is_counted_in_the_views_of_its_class(width, expected):
    network = TenPerView(PatchSettings(paper_mix=False), False)
    density = network(torch.zeros(1, 100, width, 3, dtype=torch.uint8))
    assert density.flatten().tolist() == pytest.approx(expected, abs=1e-3)
