"""Calibration of a trained network's output bias (the recipe key `level`).

The block loss is minimised by the median count, which is below the mean. A short run therefore
undercounts even its training images, by about 5%.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

import torch

from headtally.data import Sample
from headtally.evaluate.metrics import predict_counts
from headtally.media.sampling import sample_evenly
from headtally.modelcard import ModelCard
from headtally.models import Network
from headtally.models.backend import TorchBackend
from headtally.runtime.counter import Counter
from headtally.train.selection.significance import is_significantly_greater

_IMAGE_COUNT = 40
_MAX_FACTOR = 1.25  # a larger error is not only an output bias


def calibrate_output_bias(
    network: Network, card: ModelCard, samples: Sequence[Sample]
) -> Network | None:
    """Return a copy whose total over `samples` is closer to the labelled total.

    Returns None if the network has no output bias, or its mean error is not significant.
    """
    network = copy.deepcopy(network)
    if (bias := network.output_bias) is None:
        return None
    selected = sample_evenly(sorted(samples, key=lambda sample: sample.count), _IMAGE_COUNT)
    counter = Counter(card, TorchBackend(network))
    counts = [prediction.count for prediction in predict_counts(counter, selected)]
    labels = [float(sample.count) for sample in selected]
    counted, labelled = sum(counts), sum(labels)
    higher, lower = (counts, labels) if counted > labelled else (labels, counts)
    if not (counted and labelled and is_significantly_greater(higher, lower)):
        return None
    with torch.no_grad():
        bias += math.log(min(max(labelled / counted, 1 / _MAX_FACTOR), _MAX_FACTOR))
    return network
