"""The interface of a network to import, and the selection of its density output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from headtally.errors import HeadtallyError

Size: TypeAlias = tuple[int, int]
"""Width and height."""
Floats: TypeAlias = NDArray[np.float32]


class Source(Protocol):
    """A network from preprocessed N x 3 x H x W to one N x 1 x h x w map."""

    name: str
    fixed_size: Size | None
    """The only input size at which it is known to be correct, if there is one."""

    def run(self, inputs: Floats) -> Floats:
        """Run the original network. Raises `SourceError` if it fails on this input."""

    def convert_to_onnx(self, example: Floats, dynamic: bool) -> onnx.ModelProto:
        """Return it as a graph with one input and one output, in opset 17 or later."""


class SourceError(HeadtallyError):
    """The network fails on one input, and may accept another size."""


def select_output(shapes: Mapping[str, Sequence[object]], selection: str | None) -> str:
    """Return the name of the density output."""
    names = list(shapes)
    if selection is None and len(names) == 1:
        return names[0]
    if selection in names:
        return selection
    listed = ", ".join(f"{name} ({'x'.join(map(str, shape))})" for name, shape in shapes.items())
    raise HeadtallyError(
        f"the network's outputs are {listed or 'not tensors'}; select the density map with "
        "--density-output"
    )


def check_map_shape(shape: Sequence[int], batch_size: int) -> None:
    """Raise unless `shape` is N x 1 x h x w, with or without its axes of length 1."""
    leading = [length for length in shape[:-2] if length != 1]
    if not 2 <= len(shape) <= 4 or leading != [batch_size] * (batch_size > 1):
        raise HeadtallyError(
            f"the network's output has the shape {list(shape)} for {batch_size} image(s); expected "
            "a density map, N x 1 x h x w. Select another with --density-output, or wrap the "
            "network in a module that returns one"
        )
