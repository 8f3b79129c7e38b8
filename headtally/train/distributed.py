"""The process group of a run: a single process, or those that `torchrun` starts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from headtally.errors import HeadtallyError

# The other processes wait while the main process validates or exports.
_COLLECTIVE_TIMEOUT = timedelta(hours=3)


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this process validates, prints and writes the files."""
        return self.rank == 0

    def gather(self, value: float) -> list[float]:
        """All-gather `value`, in rank order. A collective call: it blocks until all make it."""
        if self.size == 1:
            return [value]
        values = torch.zeros(self.size, dtype=torch.float64, device=self.device)
        values[self.rank] = value
        distributed.all_reduce(values)
        return values.tolist()


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    """Select a GPU if there is one, and join the process group under `torchrun`."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if device.index >= (device_count := torch.cuda.device_count()):
            raise HeadtallyError(f"--nproc-per-node exceeds this machine's {device_count} GPUs")
        torch.cuda.set_device(device)
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(device)
        return
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT
    )
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
