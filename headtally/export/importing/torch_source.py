"""A PyTorch module as a network to import, and its construction from `package.module:Class`."""

from __future__ import annotations

import copy
import importlib
import inspect
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from headtally.errors import HeadtallyError
from headtally.export.importing.source import (
    Floats,
    Size,
    SourceError,
    check_map_shape,
    select_output,
)
from headtally.export.modules import format_exception, trace_graph
from headtally.models import Graph
from headtally.models.baselines import PUBLISHED_NETWORKS


class TorchSource:
    fixed_size: Size | None = None

    def __init__(self, module: nn.Module, name: str, density_output: str | None) -> None:
        self.name = name
        self._module = _DensityOutput(module, density_output).cpu().float().eval()

    def run(self, inputs: Floats) -> Floats:
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # research code calls deprecated functions
                density: Floats = self._module(torch.tensor(inputs)).numpy()
        except HeadtallyError:
            raise
        except Exception as error:  # the user's code may raise anything
            size = "{3}x{2}".format(*inputs.shape)
            raise SourceError(f"{self.name} fails at {size}: {format_exception(error)}") from error
        return density

    def convert_to_onnx(self, example: Floats, dynamic: bool) -> onnx.ModelProto:
        axes = {"input": {0: "batch", 2: "height", 3: "width"}}
        graph = Graph(self._module, ("input",), ("output",), axes)
        return trace_graph(graph, [torch.tensor(example)], dynamic)


def copy_module(module: nn.Module) -> nn.Module:
    """Copy `module`, so that importing changes neither its device nor its mode."""
    # `deepcopy` rejects the computed tensors that `weight_norm` or a cached activation leaves.
    attributes = (value for each in module.modules() for value in vars(each).values())
    computed = {id(v): v.detach() for v in attributes if isinstance(v, Tensor) and not v.is_leaf}
    return copy.deepcopy(module, computed)


def create_module(reference: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Call `package.module:name` or `path/file.py:name`, or create a published network."""
    factory = PUBLISHED_NETWORKS.get(reference) or _import_factory(reference)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = factory(**arguments)
    except Exception as error:
        raise HeadtallyError(
            f"{reference}{inspect.signature(factory)} raised {format_exception(error)}. Set its "
            "parameters with --argument NAME=VALUE; it needs neither a GPU nor pretrained weights"
        ) from error
    if not isinstance(module, nn.Module):
        raise HeadtallyError(f"{reference} returned a {type(module).__name__}, not an nn.Module")
    return module


def _import_factory(reference: str) -> Any:
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise HeadtallyError(
            "a network to import is package.module:Class, path/file.py:Class, an .onnx file, "
            f"{' or '.join(PUBLISHED_NETWORKS)}; not {reference!r}"
        )
    roots, module_name = [Path.cwd()], location
    if location.endswith(".py"):
        path = Path(location).expanduser().absolute()
        if not path.is_file():
            raise HeadtallyError(f"{location} does not exist")
        roots.insert(0, next(p for p in path.parents if not (p / "__init__.py").exists()))
        roots.append(path.parent)  # scripts import their siblings by name
        module_name = ".".join(path.relative_to(roots[0]).with_suffix("").parts)
    # The entries stay, because a constructor or `forward` may import further modules.
    sys.path[:0] = map(str, roots)
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:  # a script may parse `sys.argv` on import
        raise HeadtallyError(
            f"cannot import {location} from {roots[0]}: {format_exception(error)}"
        ) from error
    if not callable(factory := getattr(module, name, None)):
        defined = [n for n, v in vars(module).items() if inspect.getmodule(v) is module]
        raise HeadtallyError(
            f"{module.__file__} has no class or function {name!r}; it defines "
            f"{', '.join(defined) or 'none'}"
        )
    return factory


class _DensityOutput(nn.Module):
    def __init__(self, network: nn.Module, selection: str | None) -> None:
        super().__init__()
        # A parallel wrapper would move the input to a GPU.
        while isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
            network = network.module
        self.network, self._selection = getattr(network, "_orig_mod", network), selection

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _flatten_outputs(self.network(inputs))
        shapes = {name: value.shape for name, value in outputs.items()}
        density = outputs[select_output(shapes, self._selection)]
        if not torch.onnx.is_in_onnx_export():
            check_map_shape(density.shape, len(inputs))
        if density.dim() == 4:
            return density
        return density.unsqueeze(1) if density.dim() == 3 else density[None, None]


def _flatten_outputs(value: Any, keys: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """Name each tensor by its indices and keys, such as `0`, `density` or `1.density`."""
    if isinstance(value, Tensor):
        return {".".join(keys) or "0": value}
    children = dict(enumerate(value)) if isinstance(value, tuple | list) else value
    if not isinstance(children, Mapping):
        return {}
    return {
        name: tensor
        for key, child in children.items()
        for name, tensor in _flatten_outputs(child, (*keys, str(key))).items()
    }
