"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` always iterates in BF16. A CPU without BF16 emulates it, which doubles the time
of a whole training step, so this one stays in FP32 there.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """Updates are scaled to AdamW's typical RMS, so that both take the same learning rates."""

    def __init__(self, matrices: list[Tensor], rate: float, decay: float, momentum: float) -> None:
        super().__init__(matrices, {"lr": rate})
        self._decay, self._momentum = decay, momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        if not matrices:
            return
        gradients = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
        torch._foreach_mul_(matrices, 1 - group["lr"] * self._decay)
        # Kernel launches dominate on a GPU, so matrices of one shape are batched.
        indices_by_shape: dict[torch.Size, list[int]] = defaultdict(list)
        for index, matrix in enumerate(matrices):
            indices_by_shape[matrix.shape].append(index)
        nesterov_updates = torch._foreach_lerp(gradients, momenta, self._momentum)
        for shape, indices in indices_by_shape.items():
            updates = orthogonalise_matrices(
                torch.stack([nesterov_updates[index] for index in indices])
            )
            rate = group["lr"] * 0.2 * max(shape) ** 0.5
            torch._foreach_sub_([matrices[i] for i in indices], updates.unbind(), alpha=rate)


def orthogonalise_matrices(stack: Tensor) -> Tensor:
    """Move each matrix's singular values close to 1, by Newton-Schulz iteration."""
    if stack.shape[1] > stack.shape[2]:
        return orthogonalise_matrices(stack.mT).mT.contiguous()
    a, b, c = _POLYNOMIAL
    stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if stack.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        stack = stack.bfloat16()
    for _ in range(_ITERATIONS):
        gram = stack.bmm(stack.mT)
        stack = stack.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), stack, beta=a)
    return stack.float().contiguous()
