"""The count drift of the default precision on the test splits."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from headtally.evaluate.drift import measure_drift
from headtally.modelcard import MAX_DRIFT

from ..context import BenchmarkContext
from ..networks import prepare_counter
from ..results import Check, Row, Table, check_target

_FP32_NOTE = "the default here is FP32, the reference itself"


def measure_default_drift(context: BenchmarkContext) -> Iterator[Table | Check]:
    rows: list[Row] = []
    for name in context.list_small_models():
        default_counter = context.get_model(name).create_counter()
        count, precision = prepare_counter(default_counter)
        if default_counter.backend.precision == "fp32":
            rows.append({"Model": name, "Precision": precision, "Note": _FP32_NOTE})
            yield check_target(f"{name}: drift in %", 0, "at most", 100 * MAX_DRIFT, _FP32_NOTE)
            continue
        count_in_fp32, _ = prepare_counter(
            context.get_model(name).create_counter(default_counter.backend.name, "fp32")
        )
        for part in sorted({sample.part for sample in context.test}):
            split = [each for each in context.test if each.part == part]
            images = context.sample_images(f"{name} drift", split)
            counts, fp32_counts = list(count(images)), list(count_in_fp32(images))
            drift = measure_drift(counts, fp32_counts, part, default_counter.backend.name)
            worst_index = int(np.abs(np.subtract(counts, fp32_counts)).argmax())
            actual, expected = counts[worst_index], fp32_counts[worst_index]
            worst = f"{images[worst_index].name}: {actual:.1f} against {expected:.1f}"
            rows.append(
                {
                    "Model": name,
                    "Precision": precision,
                    "Test split": part,
                    "Images": f"{len(images)} of {len(split)}",
                    "Drift, %": 100 * drift.mean,
                    "Worst, %": 100 * drift.worst,
                    "Worst image": worst,
                }
            )
            description = f"{name}, {len(images)} of {len(split)} in {part} test: drift in %"
            yield check_target(
                description, 100 * drift.mean, "at most", 100 * MAX_DRIFT, f"{precision}; {worst}"
            )
    note = "The difference from FP32 on the same backend, as a fraction of the split's mean count."
    yield Table("Drift of the default precision", note, rows)
