"""The model card of the selected weights: their training, validation score and intervals."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace

from headtally.data import Dataset
from headtally.evaluate.calibration import MIN_IMAGE_COUNT, calibrate_intervals
from headtally.modelcard import Accuracy, ModelCard, TeacherAgreement, Training
from headtally.models.backend import TorchBackend
from headtally.runtime.counter import Counter
from headtally.train.recipe import Recipe
from headtally.train.selection.weights import Selection

log = logging.getLogger(__name__)


def build_trained_card(
    initial_card: ModelCard, selection: Selection, dataset: Dataset, recipe: Recipe, hours: float
) -> ModelCard:
    """Replace everything on `initial_card` that was measured with the initial weights."""
    data, licence = _describe_data(dataset, initial_card.training)
    card = replace(
        initial_card,
        training=Training(data, licence, selection.step, round(hours, 3), asdict(recipe)),
        accuracy=(),
        teacher_agreement=None,
        intervals=None,
    )
    parts = {} if selection.is_selected_by_validation else selection.validation.parts
    if dataset.teacher:  # agreement with a teacher bounds no true error, so it gives no intervals
        for scores in parts.values():  # model-labelled data has one part
            differences = round(scores.mae, 2), round(scores.mean_count, 2)
            agreement = TeacherAgreement(dataset.teacher, scores.images, *differences)
            card = replace(card, teacher_agreement=agreement)
        return card
    accuracy = tuple(
        Accuracy(part or dataset.name, "val", s.images, round(s.mae, 2), round(s.rmse, 2))
        for part, s in parts.items()
    )
    samples = dataset.split("val")
    intervals = calibrate_intervals(Counter(card, TorchBackend(selection.network)), samples)
    if intervals is None:
        log.info(
            "--confidence keeps its wide default intervals: calibration needs %d validation "
            "images, and there are %d",
            *(MIN_IMAGE_COUNT, len(samples)),
        )
    return replace(card, accuracy=accuracy, intervals=intervals)


def _describe_data(dataset: Dataset, previous: Training | None) -> tuple[str, str]:
    """Return the data's name and licence. A fine-tuned model also lists its initial model's."""
    name = dataset.name + f" (model-labelled by {dataset.teacher})" * bool(dataset.teacher)
    if not previous:
        return name, dataset.licence
    if previous.data.split(", then ")[-1] == name:
        return previous.data, previous.licence
    return f"{previous.data}, then {name}", f"{previous.licence}, then {dataset.licence}"
