"""A counter whose count is a known function of the width of its input."""

import numpy as np

from headtally.modelcard import ModelCard, Tiling
from headtally.runtime.counter import Counter, CountOptions

SIDE = 64
IMAGE = np.zeros((SIDE, SIDE, 3), np.uint8)


class PowerLawBackend:
    """Spreads `count * (width / SIDE) ** exponent` evenly over its input."""

    name, precision, workers, batch_pixels = "fake", "fp32", 1, 0

    def __init__(self, count, exponent):
        self.count, self.exponent, self.widths = count, exponent, []

    def run(self, graph, inputs, single_threaded):
        batch, height, width, _ = inputs["image"].shape
        self.widths.append(width)
        rows, columns = (
            np.diff(np.minimum(np.arange(0, n + 8, 8), n)) / n for n in (height, width)
        )
        density = np.outer(rows, columns) * self.count * (width / SIDE) ** self.exponent
        return {"density": np.tile(density.astype(np.float32), (batch, 1, 1, 1))}


def create_counter(count, exponent=0, scale=1, **card_fields):
    card = ModelCard("fake", {}, 8, Tiling(), **card_fields)
    backend = PowerLawBackend(count, exponent)
    return Counter(card, backend, scale, options=CountOptions(confidence=True))
