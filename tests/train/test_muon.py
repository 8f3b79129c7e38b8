import pytest
import torch

from headtally.train.muon import Muon, orthogonalise_matrices


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalisation_keeps_directions_and_normalises_scale(shape):
    matrix = 300 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = (
        left.T @ orthogonalise_matrices(torch.stack([matrix, 1e4 * matrix.flip(0)]))[0] @ right.T
    )
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25


def test_zero_gradient_gives_zero_update():
    assert not orthogonalise_matrices(torch.zeros(1, 16, 16)).any()


def test_steps_match_pytorch_muon():
    torch.manual_seed(0)
    start = torch.randn(24, 40)
    actual, expected = start.clone(), start.clone()
    optimisers = (
        Muon([actual], 0.01, 0.1, 0.9),
        torch.optim.Muon([expected], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        actual.grad = torch.randn_like(start)
        expected.grad = actual.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (actual - expected).norm() < 0.05 * (expected - start).norm()
