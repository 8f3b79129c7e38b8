"""Loads a checkpoint into a module, in the layouts that training scripts save. It runs no code."""

from __future__ import annotations

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from headtally.errors import HeadtallyError
from headtally.export.importing.legacy_checkpoints import read_legacy_checkpoint

_WRAPPER_NAMES = {"module", "_orig_mod"}  # added to keys by DataParallel and torch.compile
_PROFILER_BUFFERS = {"total_ops", "total_params"}  # left in a module by `thop`
_MAX_LISTED_KEYS = 5
_MAX_NESTING = 3
_SAVE_REMEDY = (
    "If you trust its source, load it with its own code and save the weights alone: "
    'torch.save(model.state_dict(), "weights.pth")'
)


def load_checkpoint(module: nn.Module, path: Path, key: str | None = None) -> None:
    """Load every parameter and buffer, or raise. `key` selects among several state dicts."""
    state = _select_state_dict(dict(_find_state_dicts(_read_checkpoint(path))), path, key)
    expected = module.state_dict()
    own_names = {_remove_wrappers(name): name for name in expected}
    state = _remove_prefix({_remove_wrappers(n): value for n, value in state.items()}, own_names)
    problems = {
        "missing": [
            name
            for name in own_names
            if name not in state and not name.endswith("num_batches_tracked")
        ],
        "unexpected": [
            name
            for name in state
            if name not in own_names and name.rpartition(".")[2] not in _PROFILER_BUFFERS
        ],
        "of another shape": [
            f"{name} ({list(state[name].shape)}, expected {list(expected[own].shape)})"
            for name, own in own_names.items()
            if name in state and state[name].shape != expected[own].shape
        ],
        "with NaN": [name for name, value in state.items() if value.isnan().any()],
    }
    if found := [f"{len(v)} {kind}: {_format_keys(v)}" for kind, v in problems.items() if v]:
        raise HeadtallyError(
            f"the keys of {path} do not fit {type(module).__name__}. {'; '.join(found)}"
        )
    module.load_state_dict({own: state.get(name, expected[own]) for name, own in own_names.items()})


def _read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise HeadtallyError(f"--weights takes a checkpoint file, and {path} is not one")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if not zipfile.is_zipfile(path):
            return read_legacy_checkpoint(path)
        with torch.serialization.safe_globals(_list_data_types()), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the pickle protocol
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises many types
        unsafe = isinstance(error, pickle.UnpicklingError) and re.search(
            r"GLOBAL (\S+)", str(error)
        )
        problem = (
            f"contains a pickled {unsafe[1]}, and loading that could run code"
            if unsafe
            else f"is damaged, or is not a checkpoint of weights ({type(error).__name__})"
        )
        raise HeadtallyError(f"{path} {problem}. {_SAVE_REMEDY}") from error


def _list_data_types() -> list[Any]:
    """Return the plain data types that scripts save with the weights, such as the best MAE."""
    constructors: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    return [
        argparse.Namespace,
        PosixPath,
        (PosixPath, "pathlib._local.PosixPath"),  # its name in Python 3.13
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
        *constructors,
        *((each, f"numpy.core.multiarray.{each.__name__}") for each in constructors),  # NumPy 1
    ]


def _find_state_dicts(
    value: Any, keys: tuple[str, ...] = ()
) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
    """Yield each mapping of names to tensors, with its dotted key. Optimiser state has integers."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        return
    if value and all(isinstance(each, Tensor) for each in value.values()):
        yield ".".join(keys), value
    elif len(keys) < _MAX_NESTING:
        for name, child in value.items():
            yield from _find_state_dicts(child, (*keys, name))


def _select_state_dict(
    candidates: Mapping[str, Mapping[str, Tensor]], path: Path, key: str | None
) -> Mapping[str, Tensor]:
    if not candidates:
        raise HeadtallyError(f"{path} contains no state dict. {_SAVE_REMEDY}")
    if key is not None and key in candidates:
        return candidates[key]
    # Weights are never scalars alone, as a dict of losses is.
    names = [n for n, state in candidates.items() if any(each.dim() for each in state.values())]
    if key is None and len(names) == 1:
        return candidates[names[0]]
    raise HeadtallyError(
        f"{path} has state dicts under {', '.join(map(repr, candidates))}; select one of them "
        "with --weights-key"
    )


def _remove_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def _remove_prefix(state: dict[str, Tensor], expected: Collection[str]) -> dict[str, Tensor]:
    """Remove the prefix that a training wrapper adds to every key, such as Lightning's `model.`."""
    stripped = state
    while stripped.keys().isdisjoint(expected):
        if len({name.partition(".")[0] for name in stripped}) > 1 or "" in stripped:
            return state
        stripped = {name.partition(".")[2]: value for name, value in stripped.items()}
    return stripped


def _format_keys(keys: Sequence[str]) -> str:
    return ", ".join(keys[:_MAX_LISTED_KEYS]) + ", ..." * (len(keys) > _MAX_LISTED_KEYS)
