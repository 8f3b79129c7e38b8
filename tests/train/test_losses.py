import pytest
import torch

from headtally.train.losses import compute_density_loss
from headtally.train.recipe import Loss


def find_optimal_count(settings):
    """Return the count that minimises the loss on a head at any of 16 positions."""
    targets = torch.zeros(16, 1, 16, 16)
    for n in range(16):
        targets[n, 0, n // 4 * 4, n % 4 * 4] = 1
    prediction = targets.mean(0, keepdim=True).expand_as(targets)
    totals = [n / 100 for n in range(50, 151)]
    return min(
        totals, key=lambda total: compute_density_loss(total * prediction, targets, settings)
    )


def test_smooth_l1_beta_removes_undercount_of_uncertain_head():
    assert find_optimal_count(Loss(blocks=1)) < 0.8
    assert find_optimal_count(Loss(blocks=1, slack=2)) == 1


@pytest.mark.parametrize(("slack", "cost"), [(0, 10), (2, 9)])
def test_large_error_is_linear_at_each_block_size(slack, cost):
    target = torch.ones(1, 1, 16, 16)
    density = target.clone()
    density[0, 0, 0, 0] += 10
    blocks = compute_density_loss(density, target, Loss(blocks=1, slack=slack))
    assert float(blocks - compute_density_loss(density, target, Loss())) == pytest.approx(3 * cost)
