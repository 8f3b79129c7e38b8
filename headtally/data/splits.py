"""The validation split and the folds, for datasets that do not define them."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from headtally.data.samples import Dataset, Sample
from headtally.errors import HeadtallyError


def add_validation_split(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """Hold out a tenth of each part's training images (a fifth of a small part).

    They are sampled at a fixed step from the images sorted by head count, so the split spans every
    crowd size and needs no seed: training and `evaluate --split val` always get the same split.
    """
    if any(sample.split == "val" for sample in samples):
        return tuple(samples)
    training = [sample for sample in samples if sample.split == "train"]
    # A model agrees with its own pre-labels, so they validate only for lack of reviewed ones.
    reviewed = [sample for sample in training if not sample.teacher]
    training = reviewed if len(reviewed) > 1 else training
    parts = defaultdict(list)
    for sample in training:
        parts[sample.part].append(sample)
    held_out = {sample for part in parts.values() for sample in _select_validation_samples(part)}
    held_out = held_out or _select_validation_samples(training)
    return tuple(replace(s, split="val") if s in held_out else s for s in samples)


def select_fold(dataset: Dataset, fold: int, folds: int) -> Dataset:
    """Return `dataset` with one of `folds` equal subsets as its test split. `fold` is 1-based.

    The shuffle depends only on the file names, so it is the same on every machine.
    """
    usable = [sample for sample in dataset.samples if sample.split != "unused"]
    groups = sorted(
        _group_duplicates(usable),
        key=lambda group: hashlib.sha256(ascii(group[0].image.name).encode()).digest(),
    )
    if not 2 <= folds <= len(groups):
        raise HeadtallyError(f"--folds must be from 2 to {len(groups)} here, not {folds}")
    if not 1 <= fold <= folds:
        raise HeadtallyError(f"--fold must be from 1 to {folds}, not {fold}")
    test_samples = {sample for group in groups[fold - 1 :: folds] for sample in group}
    samples = [replace(s, split="test" if s in test_samples else "train") for s in usable]
    return replace(dataset, samples=add_validation_split(samples), has_own_validation=False)


def _group_duplicates(samples: Iterable[Sample]) -> list[list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.duplicate_group or str(sample.image)].append(sample)
    return list(groups.values())


def _select_validation_samples(samples: Iterable[Sample]) -> set[Sample]:
    ranked = sorted(
        _group_duplicates(samples), key=lambda group: (group[0].count, group[0].image.name)
    )
    step = 10 if len(ranked) >= 200 else 5
    offset = max(1, min(step // 2, len(ranked) // 2))
    return {sample for group in ranked[offset::step] for sample in group}
