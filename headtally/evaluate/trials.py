"""Evaluates a model on a split, or each cross-validation model on its fold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from headtally.data import Dataset
from headtally.data.splits import select_fold
from headtally.errors import HeadtallyError
from headtally.evaluate.classes import ClassScores, compute_class_scores
from headtally.evaluate.metrics import (
    Prediction,
    Scores,
    predict_counts,
    score_parts,
    score_predictions,
)
from headtally.runtime.counter import Counter
from headtally.runtime.loading import load


@dataclass(frozen=True)
class Trial:
    """One model's predictions."""

    counter: Counter
    predictions: list[Prediction]


@dataclass(frozen=True)
class Summary:
    overall: Scores
    parts: dict[str, Scores]
    """By fold, or else by the data's parts or scenes."""
    classes: dict[str, ClassScores] | None
    """None unless exactly one model was evaluated and it classifies patches."""

    @property
    def mean_of_parts(self) -> dict[str, float]:
        """Unweighted means, as papers report for folds and for WorldExpo'10's scenes."""
        mae, rmse = np.mean([(s.mae, s.rmse) for s in self.parts.values()], axis=0).tolist()
        return {"mae": mae, "rmse": rmse}


def get_fold_directory(output: Path, fold: int) -> Path:
    return output / f"fold-{fold}"


def build_fold_datasets(dataset: Dataset, output: Path, folds: int | None) -> dict[Path, Dataset]:
    """Map each model directory of a training run to the dataset with that model's splits."""
    if folds is None:
        return {output: dataset}
    if folds < 2:
        raise HeadtallyError(f"--folds must be 2 or more, not {folds}")
    return {
        get_fold_directory(output, n): select_fold(dataset, n, folds) for n in range(1, folds + 1)
    }


def run_trials(
    dataset: Dataset,
    model: str,
    split: str,
    folds: int | None = None,
    open_counter: Callable[[str], Counter] = load,
    track: Callable[[Iterable[Prediction], int], Iterable[Prediction]] = lambda items, total: items,
) -> list[Trial]:
    """If `folds` is set, `model` is the output directory of `train` with the same `--folds`."""
    if get_fold_directory(Path(model), 1).is_dir() != bool(folds):
        raise HeadtallyError(
            f"{model} has no fold-1; --folds scores what `headtally train --folds` wrote"
            if folds
            else f"{model} holds a model for each fold: add --folds, or pass one fold's directory"
        )
    trials = []
    for directory, fold_dataset in build_fold_datasets(dataset, Path(model), folds).items():
        samples = fold_dataset.split(split)
        counter = open_counter(str(directory) if folds else model)
        trained_folds = counter.card.training and counter.card.training.recipe.get("folds")
        if folds and trained_folds != folds:
            raise HeadtallyError(
                f"{directory} was trained with --folds {trained_folds}; with {folds} it would be "
                "tested on its own training images"
            )
        trials.append(Trial(counter, list(track(predict_counts(counter, samples), len(samples)))))
    return trials


def summarise_trials(trials: Sequence[Trial]) -> Summary:
    predictions = [prediction for trial in trials for prediction in trial.predictions]
    if len(trials) > 1:
        parts = {
            f"fold-{n}": score_predictions(trial.predictions) for n, trial in enumerate(trials, 1)
        }
        return Summary(score_predictions(predictions), parts, None)
    return Summary(
        score_predictions(predictions), score_parts(predictions), _score_patch_classes(trials[0])
    )


def _score_patch_classes(trial: Trial) -> dict[str, ClassScores] | None:
    card, scale = trial.counter.card, np.float32(trial.counter.scale)
    classified_images = [
        (prediction.sample.points * scale, prediction.classes)
        for prediction in trial.predictions
        # True classes are unknown for a plain total, and outside a region.
        if prediction.classes is not None
        and prediction.sample.has_points
        and prediction.sample.region is None
    ]
    if not (classified_images and card.cc_max and card.settings.get("rescale")):
        return None
    return compute_class_scores(classified_images, card.cc_max)
