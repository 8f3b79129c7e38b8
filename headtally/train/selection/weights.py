"""Selection of the weights to export.

The totals of a few validation images are too noisy to select by: errors within an image cancel,
and the lowest of many scores is mostly luck. So each choice has a default that does not depend on
the validation split, and only a significant paired difference in block error overrides it.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headtally.data import Sample
from headtally.modelcard import ModelCard
from headtally.models import Network
from headtally.train.selection.bias_calibration import calibrate_output_bias
from headtally.train.selection.significance import is_significantly_greater
from headtally.train.trainer import Trainer
from headtally.train.validation import Validation, validate_network

# The earlier step is the best of many, so it must pass a stricter test than a single candidate.
_EARLIER_STEP_CONFIDENCE = 0.99
_EARLIER_STEP_MIN_GAIN = 0.05
# The blocks of one image are correlated, so they are the pairs only with fewer images than this.
_MIN_PAIRED_IMAGES = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    network: Network
    step: int
    validation: Validation
    is_selected_by_validation: bool = False
    """Validation overrode a default, so `validation` is optimistically biased."""


def select_weights(
    trainer: Trainer,
    card: ModelCard,
    validation_samples: Sequence[Sample],
    calibration_samples: Sequence[Sample] = (),
) -> Selection:
    """Select the last step's EMA weights, with their bias calibrated on `calibration_samples`.

    An earlier step is selected, or the calibration dropped, only if that is clearly better.
    """
    selection = _select_step(trainer, card, validation_samples)
    calibrated = calibrate_output_bias(selection.network, card, calibration_samples)
    if calibrated is None:
        return selection
    validation = validate_network(calibrated, card, validation_samples)
    if is_clearly_better(selection.validation, validation):
        log.info("bias calibration is not applied: it clearly raises the validation block error")
        return replace(selection, is_selected_by_validation=True)
    log.info("calibrated the output bias on the training images")
    return replace(selection, network=calibrated, validation=validation)


def is_clearly_better(
    candidate: Validation, baseline: Validation, confidence: float = 0.95, min_gain: float = 0.0
) -> bool:
    """Compare two validations of the same images.

    `candidate` needs a block error that is significantly lower at `confidence`, by more than the
    fraction `min_gain`. Its errors of totals must not be significantly higher.
    """
    return (
        candidate.relative_block_error < (1 - min_gain) * baseline.relative_block_error
        and is_significantly_greater(
            _list_paired_errors(baseline), _list_paired_errors(candidate), confidence
        )
        and not is_significantly_greater(
            [image.total for image in candidate.images], [image.total for image in baseline.images]
        )
    )


def _list_paired_errors(validation: Validation) -> list[float]:
    if len(validation.images) < _MIN_PAIRED_IMAGES:
        return [error for image in validation.images for error in image.blocks]
    return [sum(image.blocks) for image in validation.images]


def _select_step(trainer: Trainer, card: ModelCard, samples: Sequence[Sample]) -> Selection:
    progress, last = trainer.progress, validate_network(trainer.averaged, card, samples)
    if 0 < progress.best_step < progress.step:
        earlier = validate_network(trainer.best, card, samples)
        if is_clearly_better(earlier, last, _EARLIER_STEP_CONFIDENCE, _EARLIER_STEP_MIN_GAIN):
            log.info("the last step is clearly worse on the validation images: %s", last)
            return Selection(trainer.best, progress.best_step, earlier, True)
    return Selection(trainer.averaged, progress.step, last)
