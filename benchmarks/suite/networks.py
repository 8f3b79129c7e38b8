"""The benchmarked networks, and the cases that run them through headtally's runtime."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from headtally import Counter, HeadtallyError, load
from headtally.backends.base import Backend
from headtally.geometry.patches import MEDIUM
from headtally.media.images import read_image
from headtally.modelcard import Model
from headtally.models import Network, create
from headtally.models.baselines.patches import generate_paper_classes
from headtally.models.hanet import HANet
from headtally.models.prm import PRM
from headtally.runtime.loading import load_backend

from .timing import CountFunction

_UNTRAINED_WEIGHTS = "seeded random weights, with batch-norm statistics from real images"


@dataclass(frozen=True)
class BenchmarkModel:
    model: Model
    get_network: Callable[[], Network]
    """Called only by cases that run PyTorch: an imported model has no network."""

    @property
    def network(self) -> Network:
        """On the CPU, in evaluation mode."""
        return self.get_network()

    @property
    def trained(self) -> bool:
        return self.model.card.training is not None

    @property
    def weights(self) -> str:
        return (
            f"trained weights {self.model.card.weights[:12]}"
            if self.trained
            else _UNTRAINED_WEIGHTS
        )

    def create_counter(
        self, backend: str = "auto", precision: str = "auto", verify: bool = True
    ) -> Counter:
        """Create a counter. A trained model is loaded as a user loads it, with all defaults."""
        if self.trained:
            return load(self.model.directory, backend=backend, precision=precision, verify=verify)
        return Counter(self.model.card, load_backend(self.model, backend, precision))


class BackendWrapper:
    """A backend that delegates every call to another."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.name, self.precision = backend.name, backend.precision
        self.workers, self.batch_pixels = backend.workers, backend.batch_pixels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        *,
        device_outputs: Collection[str] = (),
        single_threaded: bool = False,
    ) -> dict[str, Any]:
        outputs = self._backend.run(
            graph, inputs, device_outputs=device_outputs, single_threaded=single_threaded
        )
        self.after_run(graph, inputs, device_outputs, outputs)
        return outputs

    def after_run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        device_outputs: Collection[str],
        outputs: dict[str, Any],
    ) -> None:
        """Inspect a finished call, or modify its `outputs`."""


class PaperMixBackend(BackendWrapper):
    """Replaces an untrained classifier's constant output with the paper's mix of classes."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._patch_count, self._lock = 0, threading.Lock()

    def after_run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        device_outputs: Collection[str],
        outputs: dict[str, Any],
    ) -> None:
        if "classes" in outputs:
            batch_size, class_count = outputs["classes"].shape
            with self._lock:
                first_index = self._patch_count
                self._patch_count += int(inputs["image"].any(axis=(1, 2, 3)).sum())  # not padding
            outputs["classes"] = np.eye(class_count, dtype=np.float32)[
                generate_paper_classes(first_index, batch_size)
            ]


def create_untrained_network(name: str, images: Sequence[Path]) -> Network:
    """Create random weights with realistic activation scales, so that rounding errors show."""
    torch.manual_seed(0)
    network = create(name)
    batch = torch.from_numpy(np.stack([read_image(path)[:256, :256] for path in images]))
    norms = [each for each in network.modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
    with torch.no_grad():
        # With the default initialisation, the output bias alone would determine the count.
        if isinstance(network, HANet):
            nn.init.normal_(network.output.weight, std=2 * network.output.in_channels**-0.5)
        if norms and name.startswith(("hanet", "prm")):
            network.train()(batch)
        # Each patch is then counted once, so every runtime and precision does the same work.
        if isinstance(network, PRM):
            network.classifier[-1].get_parameter("bias")[MEDIUM] = 10
    return network.eval()


def prepare_counter(counter: Counter, one_by_one: bool = False) -> tuple[CountFunction, str]:
    """Count with `count_many`, or with `count` in a loop if `one_by_one`."""

    def count(paths: Sequence[Path]) -> Iterator[float]:
        for result in map(counter.count, paths) if one_by_one else counter.count_many(paths):
            if result.count is None:
                raise HeadtallyError(f"{result.source}: {result.error}")
            yield result.count

    return count, f"{counter.backend.precision} ({counter.backend.name})"


def prepare_paper_mix(counter: Counter) -> tuple[CountFunction, str]:
    """Count one image at a time. Every pass starts the paper's mix of classes anew."""

    def count(paths: Sequence[Path]) -> Iterable[float]:
        mixed = Counter(counter.card, PaperMixBackend(counter.backend))
        return prepare_counter(mixed, one_by_one=True)[0](paths)

    return count, prepare_counter(counter)[1]


def build_count_command(model: Model, *inputs: Path) -> list[str]:
    options = ["--model", str(model.directory), "--format", "jsonl"]
    return [sys.executable, "-m", "headtally", "count", *options, *map(str, inputs)]


def prepare_command(
    benchmark_model: BenchmarkModel, environment: Mapping[str, str]
) -> tuple[CountFunction, str]:
    """Count in a new command-line process, including its start-up time."""

    def count(paths: Sequence[Path]) -> list[float]:
        rows = capture_output(build_count_command(benchmark_model.model, *paths), environment)
        return [json.loads(row)["count"] for row in rows.splitlines()]

    return count, prepare_counter(benchmark_model.create_counter())[1]


def capture_output(command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    if process.returncode:
        raise HeadtallyError(f"exit status {process.returncode}: {process.stderr[-200:]}")
    return process.stdout
