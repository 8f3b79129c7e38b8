"""Finds people in an image where the model counted almost none, such as a far crowd on a beach."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from headtally.media.images import Pixels
from headtally.verifier.grids import resample_grid
from headtally.verifier.networks import Logits, VerifierNetworks, create_thumbnail
from headtally.verifier.view_cache import CachedView, ViewCache

# Chosen on the validation splits of ShanghaiTech and of the negatives.
_MIN_PEOPLE_SHARE = 0.1  # of the image; those without people reach 0.01
_MIN_FULL_IMAGE_COUNT = 5.0
"""The least plausible count of an image that is full of people. A close-up has few."""


class MissedCrowdDetector:
    """Thread-safe. It needs the classifier, as the screen is not trained on very far crowds."""

    def __init__(self, networks: VerifierNetworks) -> None:
        self._networks, self._views = networks, ViewCache()

    def is_crowd_missed(
        self, image: Pixels, count: float, is_unmasked: NDArray[np.bool_], *, is_frame: bool
    ) -> bool:
        """`is_unmasked` is a grid over the image. `is_frame` is as in `Verifier.verify_density`."""
        if count >= _MIN_FULL_IMAGE_COUNT * is_unmasked.mean():
            return False
        logits = self._classify_frame(image) if is_frame else self._networks.run_classifier(image)
        share = float(((logits > 0) & resample_grid(is_unmasked, logits.shape)).mean())
        return share >= _MIN_PEOPLE_SHARE and count < _MIN_FULL_IMAGE_COUNT * share

    def _classify_frame(self, image: Pixels) -> Logits:
        thumbnail = create_thumbnail(image)
        if match := self._views.find_view(thumbnail):
            view, has_changed = match
            # The people of a changed cell may have left.
            return np.where(has_changed, np.float32(-np.inf), view.logits)
        logits = self._networks.run_classifier(image)
        self._views.add_view(CachedView(thumbnail, logits, accepted_count=0))
        return logits
