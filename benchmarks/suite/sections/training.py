"""The time of one step of each lite model's default fine-tuning."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial

from headtally.train.crops import CropSampler
from headtally.train.objectives import create_objective
from headtally.train.plan import plan_run
from headtally.train.trainer import Trainer

from ..context import LITE_MODELS, BenchmarkContext
from ..machine import DEVICE
from ..results import Check, Row, Spread, Table
from ..timing import time_call

_WARM_UP_STEPS = 1


def time_training_step(context: BenchmarkContext) -> Iterator[Table | Check]:
    rows: list[Row] = []
    for name in LITE_MODELS:
        benchmark_model, samples = context.get_model(name), context.dataset.split("train")
        recipe = plan_run(None, name)
        network = copy.deepcopy(benchmark_model.network)
        objective, _ = create_objective(network, benchmark_model.model.card, recipe, samples)
        trainer = Trainer(network, objective, recipe.optimiser, DEVICE)
        sampler = CropSampler(samples, recipe.crops, recipe.seed)
        steps = range(_WARM_UP_STEPS + context.plan.repeats + context.plan.include_slow_builds)
        batches = map(objective.prepare, map(sampler.sample_batch, steps))
        times = [1000 * time_call(partial(trainer.step, batch, 0)) for batch in batches]
        step, crops = Spread.from_values(times[_WARM_UP_STEPS:]), recipe.crops
        rows.append(
            {
                "Model": name,
                "Batch": f"{crops.batch} crops of {crops.size}x{crops.size}",
                "Step, ms": step,
                "Crops per second": 1000 * crops.batch / step.median,
            }
        )
    note = "Forward, backward and the optimiser. Making crops and targets is not counted."
    yield Table("A training step", note, rows)
