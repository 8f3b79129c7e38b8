"""Removes from a density map what is certainly not people, such as gravel, and reports doubt.

The screen runs on every tile with a count. The classifier runs only if the screen doubts most of
the image's count or rejects a significant share. Only the classifier can remove anything.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from headtally.media.images import Pixels
from headtally.modelcard import VerifierOffsets
from headtally.results import Density
from headtally.verifier.grids import resample_grid, split_into_tiles
from headtally.verifier.networks import Logits, VerifierNetworks, create_thumbnail
from headtally.verifier.screening import SCREEN_THRESHOLD, crop_cells, screen_tile
from headtally.verifier.view_cache import CachedView, ViewCache

# Chosen on the validation splits of ShanghaiTech and of the negatives.
_SCREEN_REJECTION_THRESHOLD = -1.0
REMOVAL_THRESHOLD = -4.0
"""A cell is removed if the classifier's logit is lower.

Each cell is judged alone. Averaging over a region would remove isolated people with the gravel.
"""
_MIN_SIGNIFICANT_COUNT = 3.0
_MIN_SIGNIFICANT_SHARE = 0.05
_MIN_TILE_COUNT = 0.25
_ACCEPTED_GROWTH = 2.0
_CALIBRATION_QUANTILE = 0.02
_CALIBRATION_TILE_COUNT = 4


@dataclass(frozen=True, eq=False)
class _Tile:
    cells: tuple[slice, slice]
    pixels: Pixels
    density: Density
    thumbnail: Pixels
    screen_logits: Logits
    """At the shape of `density`."""


class Verifier:
    """Thread-safe. With `offsets` None, the model's scenes are unknown, so nothing is removed."""

    def __init__(
        self, networks: VerifierNetworks, stride: int, offsets: VerifierOffsets | None
    ) -> None:
        self._networks, self._stride, self._views = networks, stride, ViewCache()
        self._may_remove, self._offsets = offsets is not None, offsets or VerifierOffsets()

    def verify_density(
        self, image: Pixels, density: Density, *, is_frame: bool
    ) -> tuple[Density, str | None]:
        """Return the density without its false positives, and a warning.

        `is_frame` allows logits from an earlier frame of the same view to be reused. It is false
        for files, so that their counts never depend on what else was counted.
        """
        total = float(density.sum())
        if total < _MIN_SIGNIFICANT_COUNT:
            return density, None
        tiles = list(self._screen_tiles(image, density))
        suspect_counts = [float(self._select_suspect_density(tile).sum()) for tile in tiles]
        # Mild doubt about a part of a crowd is common, and not worth the classifier's time.
        is_mostly_suspect = sum(suspect_counts) >= max(_MIN_SIGNIFICANT_COUNT, total / 2)
        rejected_count = sum(
            float(self._select_suspect_density(tile, _SCREEN_REJECTION_THRESHOLD).sum())
            for tile in tiles
        )
        if not (is_mostly_suspect or _is_significant(rejected_count, total)):
            return density, None
        is_removed, is_doubted = np.zeros((2, *density.shape), bool)
        for tile, suspect_count in zip(tiles, suspect_counts, strict=True):
            if suspect_count >= _MIN_TILE_COUNT:
                classify = self._classify_frame if is_frame else self._classify
                logits, shape = classify(tile), tile.density.shape
                is_doubted[tile.cells] = resample_grid(logits < 0, shape)
                is_empty = resample_grid(logits < REMOVAL_THRESHOLD, shape)
                is_removed[tile.cells] = is_empty & self._may_remove
        removed_count, warnings = float(density[is_removed].sum()), []
        if removed_count >= 1:
            density = np.where(is_removed, np.float32(0), density)
            warnings.append(f"the verifier removed {removed_count:.0f} in regions without people")
        doubted_count = float(density[is_doubted].sum())
        if _is_significant(doubted_count, float(density.sum())):
            warnings.append(
                f"{doubted_count:.0f} of this count may not be people; see the heat map"
            )
        return density, "; ".join(warnings) or None

    def calibrate_offsets(self, examples: Iterable[tuple[Pixels, Density]]) -> VerifierOffsets:
        """Return the least offsets with which nearly all the labelled people are accepted."""
        screened: list[tuple[Logits, Density]] = []
        hardest: list[_Tile] = []
        for image, labels in examples:
            tiles = list(self._screen_tiles(image, labels))
            screened += [(tile.screen_logits, tile.density) for tile in tiles]
            hardest = heapq.nlargest(_CALIBRATION_TILE_COUNT, hardest + tiles, _count_suspects)
        classified = [
            (
                resample_grid(self._networks.run_classifier(t.pixels), t.density.shape),
                t.density,
            )
            for t in hardest
            if _count_suspects(t) > _CALIBRATION_QUANTILE * t.density.sum()
        ]
        return VerifierOffsets(
            _compute_offset(screened, SCREEN_THRESHOLD), _compute_offset(classified, 0)
        )

    def _screen_tiles(self, image: Pixels, density: Density) -> Iterator[_Tile]:
        for cells in split_into_tiles(density.shape, self._stride):
            if density[cells].sum() >= _MIN_TILE_COUNT:
                thumbnail = create_thumbnail(pixels := crop_cells(image, cells, self._stride))
                logits = screen_tile(
                    self._networks, pixels, thumbnail, density[cells], self._stride
                )
                yield _Tile(cells, pixels, density[cells], thumbnail, logits)

    def _select_suspect_density(self, tile: _Tile, threshold: float = SCREEN_THRESHOLD) -> Density:
        return tile.density * (tile.screen_logits + self._offsets.screen < threshold)

    def _classify(self, tile: _Tile) -> Logits:
        logits = self._networks.run_classifier(tile.pixels)
        return logits + np.float32(self._offsets.classifier)

    def _classify_frame(self, tile: _Tile) -> Logits:
        suspects, shape = self._select_suspect_density(tile), tile.density.shape
        if match := self._views.find_view(tile.thumbnail):
            view, has_changed = match
            # People may move about in a view that the classifier has accepted, and more may come.
            tolerance = _MIN_SIGNIFICANT_COUNT + _ACCEPTED_GROWTH * view.accepted_count
            if suspects[resample_grid(has_changed, shape)].sum() < tolerance:
                # Someone may have walked into a changed cell, so its count stands.
                return np.where(has_changed, np.float32(np.inf), view.logits)
            self._views.remove_view(view)
        logits = self._classify(tile)
        doubted_count = float(tile.density[resample_grid(logits < 0, shape)].sum())
        is_accepted = not _is_significant(doubted_count, float(tile.density.sum()))
        self._views.add_view(
            CachedView(tile.thumbnail, logits, is_accepted * float(suspects.sum()))
        )
        return logits


def _is_significant(count: float, total: float) -> bool:
    return count >= max(_MIN_SIGNIFICANT_COUNT, _MIN_SIGNIFICANT_SHARE * total)


def _count_suspects(tile: _Tile) -> float:
    """Return the count that the screen doubts when it has no offset."""
    return float(tile.density[tile.screen_logits < SCREEN_THRESHOLD].sum())


def _compute_offset(tiles: Sequence[tuple[Logits, Density]], threshold: float) -> float:
    """Return what lifts the logits at all but `_CALIBRATION_QUANTILE` of people to `threshold`."""
    if not tiles:
        return 0.0
    logits, people = (np.concatenate(maps, axis=None) for maps in zip(*tiles, strict=True))
    order = np.argsort(logits)
    index = np.searchsorted(people[order].cumsum(), _CALIBRATION_QUANTILE * people.sum())
    return round(max(0.0, threshold - float(logits[order[index]])), 2)
