"""Compares a backend's counts with ONNX Runtime's FP32 counts on the CPU, using Polygraphy.

It compares final counts instead of one graph's tensors, so PRM's two engines are tested together,
through the code that will run them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from headtally.backends.base import Backend, read_model_graphs
from headtally.backends.cuda.imports import import_required
from headtally.backends.onnxruntime import OnnxRuntimeBackend
from headtally.evaluate.drift import measure_drift
from headtally.media.images import Pixels
from headtally.media.sampling import read_sample, sample_evenly
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import MAX_DRIFT, Drift, Model
from headtally.runtime.counter import Counter

_MAX_REAL_IMAGES = 32  # the reference runs on the CPU, which may be a Jetson's
_SYNTHETIC_SIZES = ((640, 480), (331, 277), (256, 512), (512, 288))


@dataclass(frozen=True)
class ComparisonResult:
    passed: bool
    drift: Drift


class Comparison:
    """Uses the images at `paths`, or synthetic scenes if there are none."""

    def __init__(self, model: Model, size: tuple[int, int] | None, paths: Sequence[Path]) -> None:
        self._polygraphy = import_required("polygraphy.comparator")
        self._card, self._size, self._paths = (
            model.card,
            size,
            sample_evenly(paths, _MAX_REAL_IMAGES),
        )
        self.uses_real_images = bool(paths)
        self._data_name = paths[0].resolve().parent.name if paths else "synthetic scenes"
        self._reference = self._count_images(
            OnnxRuntimeBackend(read_model_graphs(model, "fp32"), "fp32")
        )

    def compare_backend(self, backend: Backend, label: str) -> ComparisonResult:
        counts = self._count_images(backend)
        results = self._polygraphy.RunResults()
        results.add([{"count": np.array(counts)}], runner_name=label)
        results.add([{"count": np.array(self._reference)}], runner_name="onnxruntime")
        compare_func = self._polygraphy.SimpleCompareFunc(
            check_error_stat="mean", atol=MAX_DRIFT * float(np.mean(self._reference)), rtol=0
        )
        log = import_required("polygraphy.logger").G_LOGGER
        with log.verbosity(log.CRITICAL):  # it writes to standard output
            passed = self._polygraphy.Comparator.compare_accuracy(
                results, compare_func=compare_func
            )
        return ComparisonResult(
            bool(passed), measure_drift(counts, self._reference, self._data_name, label)
        )

    def _count_images(self, backend: Backend) -> list[float]:
        """A count is not finite if the backend overflowed."""
        estimator, images = Counter(self._card, backend).estimator, self._generate_images()
        counts: list[float] = []
        while batch := list(islice(images, estimator.images_per_batch)):
            estimates = estimator.estimate(batch, False)
            counts += [float(each.density.sum(dtype=np.float64)) for each in estimates]
        return counts

    def _generate_images(self) -> Iterator[Pixels]:
        for path in self._paths:
            yield read_sample(path, self._size)
        for seed, size in enumerate(() if self.uses_real_images else _SYNTHETIC_SIZES, start=1):
            yield draw_crowd(*(self._size or size), seed)
