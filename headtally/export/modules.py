"""Exports any PyTorch module to ONNX, and checks parity before the file is written."""

from __future__ import annotations

import copy
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from headtally.errors import HeadtallyError
from headtally.export.parity import TOLERANCE, check_parity
from headtally.export.pools import ExactPools
from headtally.files import write_file
from headtally.models import Graph

OPSET = 17
"""The highest that TensorRT 8.5, on JetPack 5, reads."""


def export_module(
    module: nn.Module,
    example: Tensor | Sequence[Tensor],
    path: str | os.PathLike[str],
    dynamic: bool = False,
    tolerance: float = TOLERANCE,
) -> None:
    """Write `module`, in evaluation mode, as an ONNX file. `dynamic` lets N, H and W vary.

    H and W are the axes after the channels, or those before them in a uint8 N x H x W x C image.
    Nothing is written unless the graph agrees with PyTorch, also at other sizes if `dynamic`:
    each output's sum to `tolerance`, and each value to ten times that of the largest.
    """
    inputs = (example,) if isinstance(example, Tensor) else tuple(example)
    inputs = tuple(tensor.detach().cpu() for tensor in inputs)
    module = copy.deepcopy(module).cpu().eval()
    with torch.no_grad():
        outputs = tree_leaves(module(*(tensor.clone() for tensor in inputs)))
    names = _number_names("input", len(inputs))
    axes = [_infer_dynamic_axes(tensor) if dynamic else {} for tensor in inputs]
    graph = Graph(
        module, names, _number_names("output", len(outputs)), dict(zip(names, axes, strict=True))
    )
    model = trace_graph(graph, inputs, dynamic)
    trials = [inputs, *_generate_trials(module, inputs, axes)]
    check_parity(graph, model, trials, tolerance)
    write_file(Path(path), model.SerializeToString())


def trace_graph(graph: Graph, example: Sequence[Tensor], free: bool) -> onnx.ModelProto:
    """Convert `graph` to ONNX, with its dynamic axes if `free`, else at the example's size."""
    buffer = io.BytesIO()
    torch._C._jit_set_onnx_log_enabled(False)  # on failure it prints the whole graph
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parity check covers the tracer's warnings
        try:
            # The TorchScript exporter: the newer one writes opset 18 regardless of `opset_version`.
            torch.onnx.export(
                _WithExactPools(graph.module, free).eval(),
                tuple(tensor.clone() for tensor in example),
                buffer,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_axes=graph.free if free else None,
            )
        except Exception as error:  # the module's own code runs here, on traced sizes
            raise HeadtallyError(
                f"the module cannot be exported to ONNX opset {OPSET}: {format_exception(error)}"
            ) from error
    model = onnxscript.optimizer.optimize(onnx.load_from_string(buffer.getvalue()))
    onnx.checker.check_model(model)
    if (opsets := {each.domain: each.version for each in model.opset_import}) != {"": OPSET}:
        raise HeadtallyError(f"the exporter wrote the opsets {opsets}, not {OPSET} alone")
    return model


def format_exception(error: BaseException) -> str:
    """Return the type and the first line of an exception from a library or from a user's code."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


class _WithExactPools(nn.Module):
    def __init__(self, module: nn.Module, free: bool) -> None:
        super().__init__()
        self.net, self._free = module, free

    def forward(self, *inputs: Tensor) -> Any:
        with ExactPools(self._free):
            return self.net(*inputs)


def _number_names(name: str, count: int) -> tuple[str, ...]:
    return (name,) if count == 1 else tuple(f"{name}_{index}" for index in range(count))


def _infer_dynamic_axes(tensor: Tensor) -> dict[int, str]:
    is_image = tensor.dtype == torch.uint8 and tensor.dim() == 4 and tensor.shape[3] <= 4
    spatial = (1, 2) if is_image else range(2, tensor.dim())
    names = dict(zip(reversed(spatial), ("width", "height", "depth"), strict=False))
    return {0: "batch"} | names if tensor.dim() else {}


def _generate_trials(
    module: nn.Module, example: Sequence[Tensor], axes: Sequence[dict[int, str]]
) -> list[tuple[Tensor, ...]]:
    """Return random inputs (an all-zero example proves little) at the sizes that run."""
    generator = torch.Generator().manual_seed(0)

    def generate_like(tensor: Tensor, shape: list[int]) -> Tensor:
        if tensor.dtype == torch.uint8:
            return torch.randint(256, shape, generator=generator, dtype=torch.uint8)
        if tensor.is_floating_point():
            return torch.rand(shape, generator=generator, dtype=tensor.dtype)
        return tensor.flatten()[torch.randint(tensor.numel(), shape, generator=generator)]

    trials = []
    for factor, extra in ((1, 0), (1.25, 3), (0.5, 1), (2, 0))[: 4 if any(axes) else 1]:
        inputs = tuple(
            generate_like(
                t, [int(n * factor) + extra if i in free else n for i, n in enumerate(t.shape)]
            )
            for t, free in zip(example, axes, strict=True)
        )
        try:
            with torch.no_grad():
                module(*(tensor.clone() for tensor in inputs))
        except (RuntimeError, ValueError, AssertionError):
            continue
        trials.append(inputs)
    if any(axes) and len(trials) < 2:
        raise HeadtallyError("the module runs at no size but the example's; pass dynamic=False")
    return trials
