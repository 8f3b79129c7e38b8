"""Detection of frozen, blinded and moved cameras, which would give plausible but wrong counts."""

from __future__ import annotations

from typing import Literal, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from headtally.errors import InputError
from headtally.live.cameras.thumbnails import GREY_SIZE, Thumbnails

FaultKind: TypeAlias = Literal["dead", "frozen", "blinded", "moved", "damaged", "failed"]

# In grey levels. Encoder noise changes the thumbnail of a frozen 720p image by up to 4, and that
# of a smaller image by more, because each of its cells is the mean of fewer pixels.
_FROZEN_TOLERANCE = 5
# The mean difference between two frames. Encoding one image twice gives less; a sensor gives more.
_MIN_SENSOR_NOISE = 1.0
_CAPTION_MARGIN = GREY_SIZE[1] // 5  # thumbnail rows at the top and bottom that may hold a clock
_MAX_CAPTION_HEIGHT = GREY_SIZE[1] // 9

_BLOCK_GRID = (8, 6)
_MIN_BLOCK_CONTRAST = 0.2  # as a fraction of the mean edge strength; a flatter block has no vote
_MIN_CORRELATION = 0.6
_MIN_STABLE_SHARE, _MAX_MOVED_SHARE = 0.5, 0.12  # of the blocks that match the background
_MIN_STABLE_FRAMES = 5
_BACKGROUND_FRAMES = 20  # the length of the moving average


class CameraFaultError(InputError):
    def __init__(self, kind: FaultKind, reason: str) -> None:
        super().__init__(f"{kind}: {reason}")
        self.kind = kind


class FaultDetector:
    """Inspects one camera's frames in order. A threshold of 0 disables its test."""

    def __init__(self, frozen_after: float, min_detail: float, moved_after: float = 0) -> None:
        self.set_thresholds(frozen_after, min_detail, moved_after)
        self._freeze, self._view = _FreezeTracker(), _ViewTracker()

    def set_thresholds(self, frozen_after: float, min_detail: float, moved_after: float) -> None:
        self._frozen_after, self._moved_after = frozen_after, moved_after
        self._min_detail = min_detail

    def check_frame(self, thumbnails: Thumbnails, now: float) -> None:
        """Raise `CameraFaultError` for a frame that must not be counted."""
        laplacian = np.abs(cv2.Laplacian(thumbnails.grey, cv2.CV_32F))
        # A percentile, so that an on-screen caption does not count as scene detail.
        if np.count_nonzero(laplacian >= self._min_detail) < 0.1 * laplacian.size:
            self._freeze = _FreezeTracker()
            raise CameraFaultError("blinded", "the image is dark, glaring, covered or out of focus")
        if 0 < self._frozen_after <= self._freeze.measure_duration(thumbnails, now):
            raise CameraFaultError(
                "frozen", f"the image has not changed for {self._frozen_after:g} s"
            )
        if self._moved_after and self._moved_after <= self._view.measure_absence(thumbnails, now):
            raise CameraFaultError(
                "moved", "the camera was turned away or its view is blocked; restore or accept it"
            )

    def accept_view(self) -> None:
        self._view = _ViewTracker()


class _FreezeTracker:
    def __init__(self) -> None:
        self._reference: Thumbnails | None = None
        self._reference_time = 0.0
        self._previous_samples = np.zeros(0, np.float32)
        self._has_repeated = False

    def measure_duration(self, thumbnails: Thumbnails, now: float) -> float:
        """Return the seconds for which one image has been repeated, apart from a caption."""
        previous_samples, self._previous_samples = self._previous_samples, thumbnails.samples
        if self._reference is None or not _differs_only_in_captions(self._reference, thumbnails):
            self._reference, self._reference_time, self._has_repeated = thumbnails, now, False
            return 0.0
        margin = len(previous_samples) // 5
        noise = np.abs(thumbnails.samples - previous_samples)[margin:-margin].mean()
        self._has_repeated |= bool(noise < _MIN_SENSOR_NOISE)
        return now - self._reference_time if self._has_repeated else 0.0


def _differs_only_in_captions(first: Thumbnails, second: Thumbnails) -> bool:
    """Whether all changes lie in one line of text at the top and one at the bottom."""
    tolerance = _FROZEN_TOLERANCE * min(max(360 / len(first.half), 1), 4)
    is_changed = (np.abs(first.grey - second.grey) > tolerance).any(axis=1)
    if is_changed[_CAPTION_MARGIN:-_CAPTION_MARGIN].any():
        return False
    margins = is_changed[:_CAPTION_MARGIN], is_changed[-_CAPTION_MARGIN:]
    return all(
        not margin.any() or np.ptp(np.flatnonzero(margin)) < _MAX_CAPTION_HEIGHT
        for margin in margins
    )


class _ViewTracker:
    """Compares the edges in each block of a frame with their moving average.

    A crowd covers the blocks one by one and light changes only the edges' strength, but a turn
    replaces them all at once. A view that is never stable, as on a tour, is never reported.
    """

    def __init__(self) -> None:
        self._background: NDArray[np.float32] | None = None
        self._aspect = 0.0
        self._frame_count = self._stable_count = 0
        self._absent_since: float | None = None

    def measure_absence(self, thumbnails: Thumbnails, now: float) -> float:
        """Return the seconds since the established view was last seen."""
        edges = _compute_edges(thumbnails.grey)
        aspect = thumbnails.half.shape[1] / thumbnails.half.shape[0]
        if self._background is None or abs(aspect / self._aspect - 1) > 0.02:
            self._background, self._aspect, self._frame_count = edges, aspect, 1
            self._stable_count, self._absent_since = 0, None
            return 0.0
        share = _measure_matching_share(self._background, edges)
        # Hysteresis: a few blocks of the new view may match by chance.
        limit = _MAX_MOVED_SHARE * (1 if self._absent_since is None else 2)
        if self._stable_count >= _MIN_STABLE_FRAMES and share <= limit:
            self._absent_since = now if self._absent_since is None else self._absent_since
            return now - self._absent_since
        self._absent_since = None
        step = 1 if share >= _MIN_STABLE_SHARE else -1
        self._stable_count = min(max(self._stable_count + step, 0), _MIN_STABLE_FRAMES + 3)
        self._frame_count = min(self._frame_count + 1, _BACKGROUND_FRAMES)
        self._background += (edges - self._background) / self._frame_count
        return 0.0


def _compute_edges(grey: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the gradient's magnitude with a mean of 1, blurred so that sway does not matter."""
    gradients = cv2.Sobel(grey, cv2.CV_32F, 1, 0), cv2.Sobel(grey, cv2.CV_32F, 0, 1)
    edges = np.asarray(cv2.GaussianBlur(np.sqrt(cv2.magnitude(*gradients)), (0, 0), 1), np.float32)
    return edges / np.float32(edges.mean() + 1e-6)


def _measure_matching_share(background: NDArray[np.float32], edges: NDArray[np.float32]) -> float:
    """Return the share of the background's textured blocks that correlate with `edges`."""
    columns, rows = _BLOCK_GRID
    blocks = np.stack([background, edges]).reshape(2, rows, -1, columns, GREY_SIZE[0] // columns)
    blocks = blocks.swapaxes(2, 3).reshape(2, rows * columns, -1)
    blocks -= blocks.mean(axis=2, keepdims=True)
    deviations = np.sqrt((blocks * blocks).mean(axis=2))
    is_textured = deviations[0] >= min(_MIN_BLOCK_CONTRAST, np.median(deviations[0]))
    is_matching = (blocks[0] * blocks[1]).mean(axis=1) > _MIN_CORRELATION * deviations.prod(axis=0)
    return float(is_matching[is_textured].mean())
