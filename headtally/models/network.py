"""The interface that training, export and the PyTorch backends require of a network."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from headtally.methods import DENSITY
from headtally.modelcard import Tiling


@dataclass(frozen=True)
class Graph:
    """A part of a network that is exported as one ONNX file and run by one session."""

    module: nn.Module
    inputs: tuple[str, ...]
    """In the order of the parameters of `module.forward`."""
    outputs: tuple[str, ...]
    free: dict[str, dict[int, str]] = field(default_factory=dict)
    """The dynamic axes of each input, with their names. Axes with equal names have equal sizes."""


class Network(nn.Module):
    """Takes `image`, uint8, N x H x W x 3, RGB. Modules under `backbone` may be pretrained."""

    stride: int
    """Pixels per side of a density cell."""
    tiling = Tiling()
    method = "density"
    """A key of `headtally.methods.METHODS`."""
    extra_outputs: tuple[str, ...] = ()
    """The names of the tensors that `compute_outputs` returns after the density."""
    settings: Any
    """The frozen dataclass that the network was built from. It is stored on the model card."""

    @property
    def output_bias(self) -> Tensor | None:
        """The last layer's bias. Adding x to it multiplies a sparse crowd's count by exp(x)."""
        return getattr(getattr(self, "output", None), "bias", None)

    def compute_outputs(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the density, then the `extra_outputs`. `forward` returns only the density."""
        return (self(image),)

    def graphs(self) -> dict[str, Graph]:
        """Return the graphs that the runtime runs, by name. They share this network's weights."""
        (name,) = DENSITY.graphs
        module = _AllOutputs(self) if self.extra_outputs else self
        outputs = (DENSITY.count_output, *self.extra_outputs)
        return {name: Graph(module, ("image",), outputs, {"image": dict(DENSITY.image_axes)})}


class _AllOutputs(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return self.network.compute_outputs(image)
