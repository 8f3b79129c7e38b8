"""Calibration of the verifier to a model's training data, so that it accepts what was learned.

A thermal or inverted camera shows people that the verifier would otherwise remove.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from headtally.data import Sample
from headtally.data.targets import build_density_target
from headtally.media.images import Pixels, read_image
from headtally.media.sampling import sample_evenly
from headtally.modelcard import ModelCard, VerifierOffsets
from headtally.results import Density
from headtally.runtime.loading import create_verifier

_IMAGE_COUNT = 32
_SIGMA = 3.0  # pixels


def calibrate_verifier(card: ModelCard, samples: Sequence[Sample]) -> VerifierOffsets:
    def generate_examples() -> Iterator[tuple[Pixels, Density]]:
        for sample in sample_evenly([s for s in samples if len(s.points)], _IMAGE_COUNT):
            image = read_image(sample.image)
            height, width = image.shape[:2]
            yield image, build_density_target(sample.points, width, height, card.stride, _SIGMA)

    return create_verifier(card).calibrate_offsets(generate_examples())
