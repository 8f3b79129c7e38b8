"""The optimisers of a recipe, and its learning-rate schedule."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from headtally.train.muon import Muon
from headtally.train.recipe import Optimiser


class Optimisers:
    """Updates a network's weights. With Muon, AdamW handles the non-matrix parameters."""

    def __init__(self, network: nn.Module, settings: Optimiser) -> None:
        self._settings = settings
        self._matrices: list[tuple[Tensor, Tensor]] = []
        groups: dict[tuple[str, float, float], list[Tensor]] = defaultdict(list)
        for name, parameter in network.named_parameters():
            if not parameter.requires_grad:
                continue
            kind, rate = settings.kind, settings.rate
            weight: Tensor = parameter
            if name.startswith("backbone.") and settings.backbone_rate is not None:
                rate = settings.backbone_rate
            if kind == "muon" and parameter.ndim > 1 and min(parameter.shape[:2]) >= 16:
                weight = _view_as_matrix(parameter.detach())
                assert weight.data_ptr() == parameter.data_ptr(), "weights must be channels last"
                self._matrices.append((parameter, weight))
            elif kind == "muon":
                kind = "adamw"
            has_weight_decay = parameter.ndim > 1 or kind == "sgd"
            groups[kind, rate, settings.weight_decay * has_weight_decay].append(weight)
        self._optimisers = [
            self._create_optimiser(*key, weights) for key, weights in groups.items()
        ]
        self._rates = [rate for _, rate, _ in groups]
        self.param_groups = [{"params": list(network.parameters())}]
        """`GradScaler` reads the gradients from this attribute."""

    def step(self, step: int, progress: float) -> None:
        """Apply the gradients at the learning rate for `step` and `progress` (0 to 1)."""
        settings = self._settings
        factor = min(1.0, (step + 1) / (settings.warmup_steps + 1))
        if settings.decay:
            factor *= min(1.0, (1 - progress) / settings.decay)
        for parameter, matrix in self._matrices:
            matrix.grad = None if parameter.grad is None else _view_as_matrix(parameter.grad)
        for optimiser, rate in zip(self._optimisers, self._rates, strict=True):
            optimiser.param_groups[0]["lr"] = rate * factor
            optimiser.step()

    def get_state(self) -> dict[str, Tensor]:
        return {
            f"{optimiser_index}.{index}.{name}": value
            for optimiser_index, optimiser in enumerate(self._optimisers)
            for index, values in optimiser.state_dict()["state"].items()
            for name, value in values.items()
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        nested: list[dict[int, Any]] = [defaultdict(dict) for _ in self._optimisers]
        for key, value in state.items():
            optimiser_index, index, name = key.split(".")
            weight = self._optimisers[int(optimiser_index)].param_groups[0]["params"][int(index)]
            # Fused optimisers pair elements by address, so a moment needs its weight's layout.
            has_weight_shape = value.shape == weight.shape
            nested[int(optimiser_index)][int(index)][name] = (
                torch.empty_like(weight).copy_(value) if has_weight_shape else value
            )
        for optimiser, values in zip(self._optimisers, nested, strict=True):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(values)})

    def _create_optimiser(
        self, kind: str, rate: float, decay: float, weights: list[Tensor]
    ) -> torch.optim.Optimizer:
        momentum = self._settings.momentum
        if kind == "sgd":
            return torch.optim.SGD(weights, rate, momentum, weight_decay=decay)
        if kind == "muon":
            return Muon(weights, rate, decay, momentum)
        return torch.optim.AdamW(weights, rate, (0.9, 0.99), weight_decay=decay)


def _view_as_matrix(weight: Tensor) -> Tensor:
    """Reshape to one row per output. For a channels-last convolution this is a view."""
    return weight.movedim(1, -1).flatten(1)
