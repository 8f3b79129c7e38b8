"""The PyTorch backend: the reference that every export is compared with."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from headtally.modelcard import Model
from headtally.models import Network
from headtally.models.serialization import load_network, require_network


def list_precisions(model: Model) -> list[str]:
    require_network(model)
    return ["fp32"]


def open_backend(model: Model, precision: str) -> TorchBackend:
    return TorchBackend(load_network(model))


class TorchBackend:
    """Runs a network that is in evaluation mode, on its current device."""

    name = "torch"
    precision = "fp32"
    workers = 1  # PyTorch spreads each call over the cores itself
    batch_pixels = 0

    def __init__(self, network: Network) -> None:
        self._graphs = network.graphs()
        self._device = next(network.parameters()).device

    def run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        *,
        device_outputs: Collection[str] = (),
        single_threaded: bool = False,
    ) -> dict[str, Any]:
        selected = self._graphs[graph]
        with torch.inference_mode():
            values = self.forward(
                graph, [self._to_tensor(inputs[name]) for name in selected.inputs]
            )
        named = zip(selected.outputs, values, strict=True)
        return {
            name: value if name in device_outputs else value.cpu().numpy() for name, value in named
        }

    def forward(self, graph: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = self._graphs[graph].module(*inputs)
        return list(values) if isinstance(values, tuple) else [values]

    def _to_tensor(self, value: Any) -> torch.Tensor:
        return (
            value if isinstance(value, torch.Tensor) else torch.tensor(value, device=self._device)
        )
