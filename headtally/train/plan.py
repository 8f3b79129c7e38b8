"""Resolution of the `headtally train` options into a recipe."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from pathlib import Path

from headtally.errors import HeadtallyError
from headtally.evaluate.trials import get_fold_directory
from headtally.modelcard import DEFAULT_MODEL, LARGE_MODEL, list_shipped_models, open_model
from headtally.models import ARCHITECTURES
from headtally.train.recipe import MIN_FRAME_COUNT, Labelling, Recipe, read_recipe
from headtally.train.run_directory import read_record

_DEFAULT_RECIPE_DIRECTORY = Path(__file__).parent

log = logging.getLogger(__name__)


def plan_run(
    path: Path | None,
    model: str | None = None,
    minutes: float | None = None,
    folds: int | None = None,
    pretrained: bool = True,
    resumed: Path | None = None,
    teacher: str | None = None,
    frames: int | None = None,
) -> Recipe:
    """Read `path`, else the `resumed` run's recipe, else the default; then apply the options."""
    if minutes is not None and not 0 < minutes < math.inf:
        raise HeadtallyError(f"--minutes must be above 0, not {minutes:g}")
    if folds is not None and folds < 2:
        raise HeadtallyError(f"--folds must be 2 or more, not {folds}")
    if frames is not None and frames < MIN_FRAME_COUNT:
        raise HeadtallyError(f"--frames must be {MIN_FRAME_COUNT} or more, not {frames}")
    record = resumed and (read_record(resumed) or read_record(get_fold_directory(resumed, 1)))
    if path:
        recipe = read_recipe(path)
    elif record:
        recipe = record.recipe
    else:
        recipe = _read_fine_tuning_recipe(model or DEFAULT_MODEL, pretrained)
    if model and model not in ARCHITECTURES:
        if not pretrained:
            raise HeadtallyError(
                f"--no-pretrained uses random weights, so --model must name a network, not {model}"
            )
        recipe = replace(recipe, start="trained")
    # A resumed run keeps its teacher, even under a new recipe that names none.
    stored = (
        record.recipe.labelling if record and not recipe.labelling.teacher else recipe.labelling
    )
    labelling = Labelling(teacher or stored.teacher, frames or stored.frames)
    if frames and not labelling.teacher:
        raise HeadtallyError("--frames requires --teacher; every labelled image is used")
    if labelling.teacher and (folds or recipe.folds):
        raise HeadtallyError("--folds measures accuracy, which --teacher's labels cannot give")
    if labelling.teacher == (model or recipe.model) and recipe.start == "trained":
        log.warning(
            "%s is both --teacher and --model, so it learns only what the verifier removes",
            labelling.teacher,
        )
    return replace(
        recipe,
        labelling=labelling,
        model=model or recipe.model,
        minutes=minutes or recipe.minutes,
        folds=folds or recipe.folds,
        start=recipe.start if pretrained else "random",
    )


def _read_fine_tuning_recipe(model: str, pretrained: bool) -> Recipe:
    has_weights = model not in ARCHITECTURES or model in list_shipped_models()
    has_weights |= model == LARGE_MODEL and pretrained
    architecture = open_model(model).card.architecture if has_weights else model
    name = "finetune-prm.toml" if architecture.startswith("prm") else "finetune.toml"
    recipe = read_recipe(_DEFAULT_RECIPE_DIRECTORY / name)
    if has_weights:
        return recipe
    log.warning(
        "%s ships without trained weights, so it needs hours on a GPU; train/recipes has the "
        "papers' settings for --recipe",
        model,
    )
    return replace(recipe, start="imagenet")
