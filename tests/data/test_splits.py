from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally.data import Dataset, Sample
from headtally.data.splits import add_validation_split, select_fold
from headtally.errors import HeadtallyError


def create_samples(counts, duplicate_count=0):
    return tuple(
        Sample(
            Path(f"{n}.jpg"),
            np.ones((count, 2), np.float32),
            duplicate_group="pair" * (n < duplicate_count),
        )
        for n, count in enumerate(counts)
    )


def get_image_names(samples, split):
    return {s.image.name for s in samples if s.split == split}


@given(st.lists(st.integers(0, 50), min_size=3, max_size=60))
def test_validation_split_is_non_empty_order_independent_and_groups_duplicates(counts):
    samples = add_validation_split(create_samples(counts, duplicate_count=2))
    assert get_image_names(samples, "train")
    assert get_image_names(samples, "val")
    assert samples[0].split == samples[1].split
    unique_samples = create_samples(counts)
    assert get_image_names(add_validation_split(unique_samples), "val") == get_image_names(
        add_validation_split(unique_samples[::-1]), "val"
    )


def test_validation_split_spans_crowd_sizes():
    held_out = [
        len(s.points) for s in add_validation_split(create_samples(range(50))) if s.split == "val"
    ]
    assert held_out == list(range(2, 50, 5))


@given(st.integers(10, 60), st.integers(2, 5))
def test_each_image_is_in_exactly_one_test_fold(image_count, folds):
    dataset = Dataset(Path(), "CSV", create_samples(range(image_count)))
    fold_datasets = [select_fold(dataset, fold, folds) for fold in range(1, folds + 1)]
    test_names = [get_image_names(fold_dataset.samples, "test") for fold_dataset in fold_datasets]
    assert sum(map(len, test_names)) == len(set().union(*test_names)) == image_count
    assert max(map(len, test_names)) - min(map(len, test_names)) <= 1
    assert all(fold_dataset.splits == ["train", "val", "test"] for fold_dataset in fold_datasets)


def test_more_folds_than_images_are_rejected():
    with pytest.raises(HeadtallyError, match="from 2 to 3"):
        select_fold(Dataset(Path(), "CSV", create_samples(range(3))), 1, 5)
