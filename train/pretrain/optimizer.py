"""Muon and AdamW with the learning rate in a tensor, so that a CUDA graph can replay the step."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor, nn

from headtally.train.muon import orthogonalise_matrices

from .recipe import LearnerSettings

_MOMENTUM = 0.95
_MIN_MATRIX_SIDE = 16


class CapturableOptimizer:
    def __init__(self, objective: nn.Module, settings: LearnerSettings) -> None:
        named = {name: p for name, p in objective.named_parameters() if p.requires_grad}
        self._parameters, self._weight_decay = list(named.values()), settings.weight_decay
        device = self._parameters[0].device
        self.learning_rate = torch.zeros((), device=device)
        self._matrices: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for name, parameter in named.items():
            factors = [
                f for k, f in settings.rate_factors.items() if name.startswith(f"network.{k}")
            ]
            is_matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= _MIN_MATRIX_SIDE
            if is_matrix and not factors:
                self._matrices[len(parameter), parameter[0].numel()].append(parameter)
            else:
                groups[min(factors, default=1), settings.weight_decay * is_matrix].append(parameter)
        self._momenta = {
            shape: torch.zeros(len(matrices), *shape, device=device)
            for shape, matrices in self._matrices.items()
        }
        self._adamw = torch.optim.AdamW(
            [
                {"params": p, "factor": f, "weight_decay": d, "lr": self.learning_rate.clone()}
                for (f, d), p in groups.items()
            ],
            betas=(0.9, 0.99),
            fused=True,
            capturable=device.type == "cuda",
        )

    @torch.no_grad()
    def step(self) -> None:
        nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=True)
        for group in self._adamw.param_groups:
            group["lr"].copy_(self.learning_rate * group["factor"])
        self._adamw.step()
        for shape, matrices in self._matrices.items():
            gradients = torch.stack([m.grad.reshape(shape) for m in matrices if m.grad is not None])
            momentum = self._momenta[shape].lerp_(gradients, 1 - _MOMENTUM)
            update = (
                orthogonalise_matrices(gradients.lerp_(momentum, _MOMENTUM))
                * 0.2
                * max(shape) ** 0.5
            )
            weights = torch.stack([matrix.reshape(shape) for matrix in matrices])
            weights -= self.learning_rate * (update + self._weight_decay * weights)
            torch._foreach_copy_(
                matrices, [new.view(old.shape) for new, old in zip(weights, matrices, strict=True)]
            )
