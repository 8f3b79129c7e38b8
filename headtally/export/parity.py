"""The parity check: an exported graph must agree with its source, in counts and in single cells."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from headtally.backends.onnxruntime import create_cpu_session, import_onnxruntime
from headtally.concurrency import get_cpu_count
from headtally.errors import HeadtallyError
from headtally.models import Graph

TOLERANCE = 1e-3
"""The default limit on the difference in an output's sum, relative to the sum of its magnitudes."""
CELL_TOLERANCE_FACTOR = 10
"""A single value may differ by this many tolerances of the largest: rounding cancels in a sum."""

_MIN_CELL_SCALE = 1e-3  # differences in a map of near-zero values are relative to this


def validate_tolerance(tolerance: float) -> None:
    if not 0 < tolerance < 1:
        raise HeadtallyError(f"the tolerance must be above 0 and below 1, not {tolerance:g}")


def check_parity(
    graph: Graph,
    model: onnx.ModelProto,
    trials: Iterable[Sequence[Tensor]],
    tolerance: float = TOLERANCE,
) -> None:
    """Raise unless `model` and `graph.module` agree on every trial. The first is the traced one."""
    validate_tolerance(tolerance)
    try:
        session = create_cpu_session(model.SerializeToString(), get_cpu_count())
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise HeadtallyError(f"ONNX Runtime cannot load the exported graph: {error}") from error
    used = {each.name for each in session.get_inputs()}
    traced_shapes = None
    largest_failure, required_tolerance = "", tolerance
    for inputs in trials:
        shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in inputs)
        traced_shapes = traced_shapes or shapes
        is_resized = shapes != traced_shapes and not largest_failure
        size_advice = (
            f". It agrees at {traced_shapes}, so a size or a branch was probably fixed when it was "
            "traced; export it for one --size"
        ) * is_resized
        with torch.no_grad():
            expected = tree_leaves(graph.module(*(tensor.clone() for tensor in inputs)))
        feed = {n: t.numpy() for n, t in zip(graph.inputs, inputs, strict=True) if n in used}
        try:
            actual = run_without_logging(session, graph.outputs, feed)
        except Exception as error:
            raise HeadtallyError(
                f"the exported graph fails at {shapes}, and was not kept{size_advice}. "
                f"ONNX Runtime reported: {error}"
            ) from error
        for name, exported, original in zip(graph.outputs, actual, expected, strict=True):
            required, problem = _measure_difference(exported, original.numpy())
            if required <= required_tolerance:
                continue
            failure = f"the exported {name} {problem} at {shapes}, so the graph was not kept"
            if required > CELL_TOLERANCE_FACTOR * max(tolerance, TOLERANCE):  # beyond rounding
                raise HeadtallyError(failure + size_advice)
            largest_failure, required_tolerance = failure, required
    if largest_failure:
        raise HeadtallyError(
            f"{largest_failure}. The tolerance is {tolerance:g}; if this is only rounding, "
            f"--tolerance {1.1 * required_tolerance:.2g} accepts it"
        )


def run_without_logging(
    session: Any, outputs: Sequence[str], feed: Mapping[str, NDArray[Any]]
) -> list[NDArray[Any]]:
    """Run a session that may fail. ONNX Runtime would also print the error that it raises."""
    options = import_onnxruntime().RunOptions()
    options.log_severity_level = 4
    return list(session.run(list(outputs), dict(feed), options))


def _measure_difference(actual: NDArray[Any], expected: NDArray[Any]) -> tuple[float, str]:
    """Return the smallest tolerance that accepts `actual`, and a description of the difference."""
    if actual.shape != expected.shape:
        return math.inf, f"has the shape {actual.shape} and the original has {expected.shape}"
    if not np.isfinite(expected).all():
        return math.inf, "cannot be checked: the original returns NaN or infinity"
    if not np.isfinite(actual).all():
        return math.inf, "contains NaN or infinity"
    if expected.dtype.kind != "f" or not expected.size:
        is_equal = np.array_equal(actual, expected)
        return 0 if is_equal else math.inf, "has other integers than the original"
    rows = np.atleast_1d(expected).astype(np.float64)
    rows = rows.reshape(len(rows), -1) if rows.ndim > 2 else rows.reshape(1, -1)  # one per image
    errors, magnitudes = actual.reshape(rows.shape) - rows, np.abs(rows)
    min_sum_scale = min(1, _MIN_CELL_SCALE * rows.shape[1])
    sum_error = (np.abs(errors.sum(1)) / np.maximum(magnitudes.sum(1), min_sum_scale)).max()
    cell_error = np.abs(errors).max() / magnitudes.max(initial=_MIN_CELL_SCALE)
    return max(sum_error, cell_error / CELL_TOLERANCE_FACTOR), (
        f"differs from the original by {sum_error:.2g} of its sum, and in one cell by "
        f"{cell_error:.2g} of its largest value,"
    )
