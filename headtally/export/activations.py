"""Reads the intermediate tensors of an ONNX graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from headtally.backends.onnxruntime import create_cpu_session
from headtally.concurrency import get_cpu_count

Feed: TypeAlias = Mapping[str, NDArray[Any]]
"""One call's inputs, by name."""


def collect_activations(
    model: onnx.ModelProto, names: Sequence[str], feeds: Iterable[Feed]
) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the values of the tensors in `names`, for each feed."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    present = {output.name for output in probe.graph.output}
    probe.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in present)
    session = create_cpu_session(probe.SerializeToString(), get_cpu_count())
    for feed in feeds:
        yield dict(zip(names, session.run(list(names), dict(feed)), strict=True))


def measure_peaks(
    model: onnx.ModelProto, names: Sequence[str], feeds: Iterable[Feed]
) -> dict[str, float]:
    """Return each tensor's largest magnitude. It is reduced inside the graph, to save memory."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    reduced_names = []
    for name in names:
        for reduction in ("ReduceMin", "ReduceMax"):
            reduced_names.append(f"{name}/{reduction}")
            probe.graph.node.append(
                onnx.helper.make_node(reduction, [name], reduced_names[-1:], keepdims=0)
            )
    extremes = [list(each.values()) for each in collect_activations(probe, reduced_names, feeds)]
    largest = np.abs(extremes).reshape(len(extremes), len(names), 2).max(axis=(0, 2))
    return dict(zip(names, map(float, largest), strict=True))
