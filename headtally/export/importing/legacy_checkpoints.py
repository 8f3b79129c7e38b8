"""Reads the tensors of a checkpoint from before PyTorch 1.6, as most published ones are.

`torch.load(weights_only=True)` accepts only the newer zip format. The old one is five pickles (a
magic number, a version, system information, the checkpoint and its storage keys), then each
storage's length and bytes. This reader imports nothing that a file names: any object other than a
container or a tensor becomes an inert placeholder.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_legacy_checkpoint(path: Path) -> Any:
    """Return the checkpoint, with its tensors on the CPU. A damaged file raises any exception."""
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:

        def read_pickle() -> Any:
            return _DataUnpickler(file, storages).load()

        if read_pickle() != _MAGIC_NUMBER:
            raise ValueError("the magic number is not PyTorch's")
        _, system, checkpoint, keys = (read_pickle() for _ in range(4))
        if not system["little_endian"] or sorted(keys) != sorted(storages):
            raise ValueError("the storages are big-endian or incomplete")
        for storage in map(storages.__getitem__, keys):
            length = int.from_bytes(file.read(8), "little")
            buffer = storage.view(torch.uint8).numpy().data
            if length != len(storage) or file.readinto(buffer) != storage.nbytes:
                raise ValueError("a storage is truncated")
    return checkpoint


class _DataUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 pickled raw bytes as text
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.cuda") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: Tensor.as_strided(
                storage, shape, strides, storage.storage_offset() + offset
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Placeholder", (_Placeholder,), {})  # a new type, as a pickle can modify it

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "storage":  # the class of a pickled module
            return pid[1]
        _, data_type, key, _, length, view = pid
        if key not in self._storages:
            self._storages[key] = torch.empty(length, dtype=data_type)
        _, offset, view_length = view or (None, 0, length)
        return self._storages[key][offset : offset + view_length]


class _Placeholder:
    """Accepts and discards whatever a pickle does to construct an object."""

    def _discard(self, *arguments: Any, **options: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = __call__ = append = extend = _discard
