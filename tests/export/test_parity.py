import re

import pytest
import torch
from torch import nn

from headtally import HeadtallyError
from headtally.export import export_module


class Perturbed(nn.Module):
    """Adds `error` only while it is traced, as a graph with other rounding would."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, cells):
        density = 1 + 0 * cells
        return density + self.error if torch.jit.is_tracing() else density


def export_perturbed(path, error, **options):
    export_module(Perturbed(error), torch.zeros(1, 1, 16, 16), path / "graph.onnx", **options)


def create_cell_error(value):
    error = torch.zeros(16, 16)
    error[3, 4] = value
    return error


def test_rounding_in_one_cell_is_accepted(tmp_path):
    export_perturbed(tmp_path, create_cell_error(0.0027))
    assert (tmp_path / "graph.onnx").is_file()


@pytest.mark.parametrize("error", [torch.tensor(0.0027), create_cell_error(0.05)])
def test_count_or_cell_error_is_rejected_with_a_tolerance_that_accepts_it(tmp_path, error):
    with pytest.raises(HeadtallyError, match="not kept") as raised:
        export_perturbed(tmp_path, error)
    assert "traced" not in str(raised.value)
    assert not list(tmp_path.iterdir())
    tolerance = float(re.search(r"--tolerance (\S+)", str(raised.value))[1])
    export_perturbed(tmp_path, error, tolerance=tolerance)


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_gross_error_suggests_no_tolerance(tmp_path, error):
    with pytest.raises(HeadtallyError, match=r"not kept$"):
        export_perturbed(tmp_path, torch.tensor(error))


@pytest.mark.parametrize("tolerance", [0, -1, 1, float("nan")])
def test_invalid_tolerance_is_rejected(tmp_path, tolerance):
    with pytest.raises(HeadtallyError, match="above 0 and below 1"):
        export_perturbed(tmp_path, torch.tensor(0.0), tolerance=tolerance)
