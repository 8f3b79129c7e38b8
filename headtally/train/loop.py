"""A training run, from a recipe and a data set to an exported model directory."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeAlias

import torch

from headtally.concurrency import get_cpu_count, map_ordered
from headtally.data import Dataset, Sample
from headtally.errors import HeadtallyError
from headtally.export.model_directory import (
    CALIBRATION_IMAGE_COUNT,
    DRIFT_IMAGE_COUNT,
    ExportImages,
    write_model,
)
from headtally.media.sampling import sample_evenly
from headtally.modelcard import CARD_FILENAME, ModelCard, open_model
from headtally.models import Network, create
from headtally.models.serialization import build_model_card, load_network
from headtally.train import run_directory
from headtally.train.crops import CropSampler
from headtally.train.distributed import DistributedContext
from headtally.train.labelling.totals import estimate_points
from headtally.train.losses import Batch
from headtally.train.objectives import create_objective
from headtally.train.recipe import Recipe
from headtally.train.selection.card import build_trained_card
from headtally.train.selection.weights import is_clearly_better, select_weights
from headtally.train.trainer import Trainer, TrainingProgress
from headtally.train.validation import Validation, count_false_positives, validate_network
from headtally.train.verifier_calibration import calibrate_verifier

CHECKPOINT_SECONDS = 20

_MAX_OVERHEAD_FRACTION = 0.15  # of a time budget: for validation, and for estimating points
_AGREEMENT_NAME = "agreement with the teacher, mean difference"

StepCallback: TypeAlias = Callable[[TrainingProgress, float, float], None]
"""Called with the progress, the completed fraction of the run, and the last loss."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    before: Validation | None
    """The validation of the initial model, if the run fine-tuned one."""
    after: Validation
    """The validation of the new model. It is not a test score."""
    step: int
    """The step whose EMA weights were kept."""
    last_step: int
    is_selected_by_validation: bool
    """Validation overrode a default choice, so `after` is optimistically biased."""
    replaced: bool = True
    """False if the output directory held the initial model, and the new one is not `improved`."""

    @property
    def improved(self) -> bool:
        return self.before is None or is_clearly_better(self.after, self.before)


def train_model(
    dataset: Dataset,
    recipe: Recipe,
    output: Path,
    distributed: DistributedContext,
    resume: bool = False,
    on_step: StepCallback = lambda progress, fraction, loss: None,
    precision: str = "auto",
) -> TrainingResult | None:
    """Train, and export the weights that `select_weights` chooses into `output`.

    Returns None in all processes but the main one.
    """
    if recipe.crops.batch % distributed.size:
        raise HeadtallyError(
            f"{distributed.size} processes cannot share a batch of {recipe.crops.batch} evenly; "
            "set crops.batch to a multiple of the process count"
        )
    if not resume:
        run_directory.check_no_previous_run(output)
    dataset = _select_recipe_parts(dataset, recipe)
    with (
        run_directory.lock_output_directory(output)
        if distributed.is_main_process
        else nullcontext()
    ):
        run = _TrainingRun(dataset, recipe, output, distributed, resume)
        try:
            run.train(on_step)
        except torch.OutOfMemoryError as error:
            raise HeadtallyError(
                "the GPU is out of memory; lower crops.batch or crops.size, and --resume"
            ) from error
        result = run.export(precision) if distributed.is_main_process else None
    # A barrier: no process may start the next fold, or exit, before the main one has exported.
    distributed.gather(0)
    return result


class _TrainingRun:
    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        output: Path,
        distributed: DistributedContext,
        resume: bool,
    ) -> None:
        self.dataset, self.recipe, self.output = dataset, recipe, output
        self.distributed = distributed
        self.samples, self.validation_samples = dataset.split("train"), dataset.split("val")
        self.point_samples: Sequence[Sample] = self.samples
        """`samples`, with estimated points in place of plain totals."""
        self.has_totals = not self.samples[0].has_points
        if self.has_totals and recipe.start != "trained":
            raise HeadtallyError(
                "plain totals can only fine-tune a trained model, such as --model hanet-lite; "
                "label head points to train a new network"
            )
        self.score_name = _AGREEMENT_NAME if dataset.teacher else "validation MAE"
        self.sampler = CropSampler(self.samples, recipe.crops, recipe.seed)
        self.checkpoint = output / run_directory.CHECKPOINT_FILENAME
        has_checkpoint = resume and self.checkpoint.is_file()
        if len(set(distributed.gather(has_checkpoint))) > 1:
            raise HeadtallyError(f"not every machine sees {self.checkpoint}; share that directory")
        if resume and not has_checkpoint:
            log.warning("%s has no checkpoint yet, so the run starts from the beginning", output)
        torch.manual_seed(recipe.seed)
        network, card = _create_initial_network(recipe, download=not has_checkpoint)
        objective, self.card = create_objective(network, card, recipe, self.samples)
        optimiser, mean_count = recipe.optimiser, fmean(sample.count for sample in self.samples)
        if recipe.start == "trained" and mean_count < optimiser.freeze_norms_below:
            optimiser = replace(optimiser, freeze_norms=1)
        self.trainer = Trainer(
            network, objective, optimiser, distributed.device, distributed.size > 1
        )
        log.info(
            "%s trains on %d images and is validated on %d; %s",
            *(recipe.model, len(self.samples), len(self.validation_samples)),
            f"{distributed.size} x {distributed.device.type} in {self.trainer.precision}",
        )
        self.before: Validation | None = None
        if distributed.is_main_process and self.card.training:
            self.before = validate_network(
                self.trainer.averaged, self.card, self.validation_samples
            )
            log.info("before training: %s %s", self.score_name, self.before)
        if has_checkpoint:
            self.trainer.restore(self.checkpoint)
            log.info("resuming at step %d", self.trainer.progress.step)
        elif (output / CARD_FILENAME).is_file():
            log.info("%s contains a model, which is unchanged until this run ends", output)
        if distributed.is_main_process:
            self._write_record()
            self._rescore_best_weights()
        self.estimation_seconds = self._estimate_points() if self.has_totals else 0
        """The duration of one `_estimate_points`."""

    def train(self, on_step: StepCallback) -> None:
        trainer, distributed, progress = self.trainer, self.distributed, self.trainer.progress
        next_save, validation_seconds = 0.0, 0.0
        with closing(self._generate_batches()) as batches:
            while (fraction := self._get_completed_fraction()) < 1:
                started = time.monotonic()
                loss = trainer.step(next(batches), fraction)
                is_due = progress.step % self.recipe.validate_every == 0
                if distributed.is_main_process and is_due and self._fits_budget(validation_seconds):
                    validation_seconds += _time_call(self._validate)
                progress.seconds += distributed.gather(time.monotonic() - started)[0]
                if distributed.is_main_process and started >= next_save:
                    save_seconds = _time_call(partial(trainer.save, self.checkpoint))
                    next_save = started + max(CHECKPOINT_SECONDS, 30 * save_seconds)
                on_step(progress, min(1, self._get_completed_fraction()), loss)
        if distributed.is_main_process:
            trainer.save(self.checkpoint)

    def export(self, precision: str) -> TrainingResult:
        name, last_step = self.dataset.name, self.trainer.progress.step
        selection = select_weights(
            self.trainer,
            self.card,
            self.validation_samples,
            self.samples if self.recipe.level else (),
        )
        result = TrainingResult(
            self.before,
            selection.validation,
            selection.step,
            last_step,
            selection.is_selected_by_validation,
        )
        if not result.improved and self._would_overwrite_initial_model():
            return replace(result, replaced=False)
        false_positives = count_false_positives(
            selection.network, self.card, self.validation_samples[0]
        )
        if false_positives >= 1:
            log.warning(
                "the new model counts %.1f people in a blank frame; train longer, with some frames "
                "that are labelled as empty",
                false_positives,
            )
        log.info("exporting the weights of step %d", selection.step)
        images = ExportImages(
            sample_evenly([sample.image for sample in self.samples], CALIBRATION_IMAGE_COUNT),
            sample_evenly([sample.image for sample in self.validation_samples], DRIFT_IMAGE_COUNT),
            f"{name} val",
        )
        card = build_trained_card(
            replace(self.card, verifier=calibrate_verifier(self.card, self.point_samples)),
            *(selection, self.dataset, self.recipe, self._minutes / 60),
        )
        write_model(selection.network, card, self.output, precision, images)
        return result

    def _generate_batches(self) -> Generator[Batch, None, None]:
        """Prefetch batches. For plain totals, estimate the points again at validation steps."""
        worker_count = 1 if self.distributed.device.type == "cpu" else min(8, get_cpu_count())
        interval, estimation_seconds = self.recipe.validate_every, 0.0
        while True:
            first_step = self.trainer.progress.step
            steps: Iterable[int] = itertools.count(first_step)
            if self.has_totals:
                steps = range(first_step, (first_step // interval + 1) * interval)
            with closing(map_ordered(self._prepare_batch, steps, worker_count)) as batches:
                yield from batches
            if self._fits_budget(estimation_seconds + self.estimation_seconds):
                estimation_seconds += self._estimate_points()

    def _estimate_points(self) -> float:
        """Return the duration in seconds, which is the same in all processes."""
        started = time.monotonic()
        self.point_samples = estimate_points(self.trainer.averaged, self.card, self.samples)
        self.sampler.set_samples(self.point_samples)
        return self.distributed.gather(time.monotonic() - started)[0]

    def _fits_budget(self, overhead_seconds: float) -> bool:
        limit = _MAX_OVERHEAD_FRACTION * self.trainer.progress.seconds
        return overhead_seconds <= limit or not self.recipe.minutes

    def _prepare_batch(self, step: int) -> Batch:
        crops = self.sampler.sample_batch(step, self.distributed.rank, self.distributed.size)
        return self.trainer.objective.prepare(crops)

    def _get_completed_fraction(self) -> float:
        """Return the completed fraction of the run, by the limit that is nearest."""
        recipe, step, minutes = self.recipe, self.trainer.progress.step, self._minutes
        epochs = step * recipe.crops.batch / recipe.crops.per_image / len(self.samples)
        limits = ((step, recipe.steps), (epochs, recipe.epochs), (minutes, recipe.minutes))
        return max(done / limit for done, limit in limits if limit)

    @property
    def _minutes(self) -> float:
        return self.trainer.progress.seconds / 60

    def _validate(self) -> None:
        validation = validate_network(self.trainer.averaged, self.card, self.validation_samples)
        self.trainer.keep_if_best(validation.relative_block_error)
        log.info("step %d: %s %s", self.trainer.progress.step, self.score_name, validation)

    def _rescore_best_weights(self) -> None:
        """Replace a checkpoint's `best_error`, which may be an MAE, or of other images."""
        if self.trainer.progress.best_step:
            validation = validate_network(self.trainer.best, self.card, self.validation_samples)
            self.trainer.progress.best_error = validation.relative_block_error

    def _write_record(self) -> None:
        current = run_directory.RunRecord(
            self.recipe, run_directory.compute_fingerprint(self.validation_samples)
        )
        previous, progress = run_directory.read_record(self.output), self.trainer.progress
        if progress.step and previous and previous.recipe.folds != self.recipe.folds:
            raise HeadtallyError(
                f"{self.output} was started with {previous.recipe.folds or 'no'} folds, so it has "
                "trained on images that would now be test images; choose another --output"
            )
        if progress.step and previous and previous.validation != current.validation:
            log.warning(
                "the validation images or their labels have changed since the run began; "
                "if it has trained on some of them, its validation error is too low"
            )
        run_directory.write_record(self.output, current)

    def _would_overwrite_initial_model(self) -> bool:
        present = (self.output / CARD_FILENAME).is_file()
        return present and open_model(self.output).card.weights == self.card.weights


def _select_recipe_parts(dataset: Dataset, recipe: Recipe) -> Dataset:
    """Drop the parts that `crops.mix` omits, so that they do not affect weight selection."""
    recipe_parts = {mix.part for mix in recipe.crops.mix}
    present = {sample.part for sample in dataset.samples}
    if "" not in recipe_parts and recipe_parts <= present:
        dataset = replace(
            dataset, samples=tuple(s for s in dataset.samples if s.part in recipe_parts)
        )
    if "train" in dataset.splits and "val" not in dataset.splits:
        raise HeadtallyError(
            f"{dataset.root} has too few training images to validate on one; label about fifty"
        )
    return dataset


def _create_initial_network(recipe: Recipe, download: bool) -> tuple[Network, ModelCard]:
    if recipe.start != "trained":
        network = create(recipe.model, download and recipe.start == "imagenet", **recipe.settings)
        return network, build_model_card(recipe.model, network)
    model = open_model(recipe.model)
    for name, value in recipe.settings.items():
        if model.card.settings.get(name) != value:
            raise HeadtallyError(
                f"the recipe sets {name} to {value}, but {recipe.model} was trained with "
                f'{model.card.settings.get(name)}; set start = "imagenet" to train a new network'
            )
    return load_network(model), replace(model.card, size=None)


def _time_call(function: Callable[[], None]) -> float:
    started = time.monotonic()
    function()
    return time.monotonic() - started
