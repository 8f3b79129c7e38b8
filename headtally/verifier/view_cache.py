"""The classifier's logits for recent camera views, so that it need not run on every frame."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headtally.media.images import Pixels
from headtally.verifier.grids import dilate_mask
from headtally.verifier.networks import Logits

_CAPACITY = 256  # tiles, of 80 KB each
_MAX_REUSE_COUNT = 300
_PIXEL_TOLERANCE = 16  # levels of 255, in a thumbnail whose averaging removes sensor noise
_MAX_CHANGED_SHARE = 0.5  # of the pixels, for the view to be the same


@dataclass(eq=False)
class CachedView:
    thumbnail: Pixels
    logits: Logits
    accepted_count: float
    """The count that the screen doubted, if the classifier accepted it. Otherwise 0."""
    reuse_count: int = 0


class ViewCache:
    """Thread-safe. Views are matched by content, so any number of cameras may share it."""

    def __init__(self) -> None:
        self._views: deque[CachedView] = deque(maxlen=_CAPACITY)
        self._lock = threading.Lock()

    def find_view(self, thumbnail: Pixels) -> tuple[CachedView, NDArray[np.bool_]] | None:
        """Return the most similar view, and the cells of its logits near which pixels changed."""
        with self._lock:
            views = list(self._views)
        shares = [_compare(view.thumbnail[::4, ::4], thumbnail[::4, ::4]).mean() for view in views]
        if not views or min(shares) > _MAX_CHANGED_SHARE:
            return None
        view = views[int(np.argmin(shares))]
        view.reuse_count += 1
        if view.reuse_count > _MAX_REUSE_COUNT:
            self.remove_view(view)
            return None
        side = len(view.logits)
        changed = _compare(view.thumbnail, thumbnail).reshape(
            side, len(thumbnail) // side, side, -1
        )
        return view, dilate_mask(np.asarray(changed.any(axis=(1, 3))))

    def add_view(self, view: CachedView) -> None:
        with self._lock:
            self._views.append(view)

    def remove_view(self, view: CachedView) -> None:
        with self._lock:
            if view in self._views:
                self._views.remove(view)


def _compare(first: Pixels, second: Pixels) -> NDArray[np.bool_]:
    """Return which pixels differ."""
    difference = np.maximum(first, second) - np.minimum(first, second)
    return np.asarray((difference > _PIXEL_TOLERANCE).any(axis=2))
