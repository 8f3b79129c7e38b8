"""The weights and precisions that the benchmark uses."""

from __future__ import annotations

from collections.abc import Iterator

from ..context import BenchmarkContext
from ..networks import prepare_counter
from ..results import Check, Row, Table


def describe_models(context: BenchmarkContext) -> Iterator[Table | Check]:
    """Describe each model. This exports the untrained ones, so it is the first section."""
    rows: list[Row] = []
    papers = ("prm", "hanet") if context.plan.include_slow_builds else ("hanet",)
    for name in dict.fromkeys((*context.list_trained_models(), *papers)):
        benchmark_model = context.get_model(name)
        drifts = (f"{p} {100 * d.mean:.2f}" for p, d in benchmark_model.model.card.drift.items())
        rows.append(
            {
                "Model": name,
                "Weights": benchmark_model.weights,
                "Default here": prepare_counter(benchmark_model.create_counter())[1],
                "Drift on the card, %": ", ".join(drifts) or "none measured",
            }
        )
    yield Table("The models", "The default is the fastest precision that drifts at most 1%.", rows)
