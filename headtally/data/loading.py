"""Opens a dataset, with the validation that applies to every layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from headtally.data.file_index import FileIndex
from headtally.data.heads import HeadExtractor
from headtally.data.labels import Label, parse_split_name
from headtally.data.point_alignment import align_points, convert_to_pixels
from headtally.data.readers.detection import LabelFiles, read_labels
from headtally.data.samples import Dataset, Points, Sample
from headtally.data.splits import add_validation_split
from headtally.errors import HeadtallyError, InputError

_LICENCES = {"ShanghaiTech": "BSD-2-Clause"}
_NO_HEADS = "no image has a labelled head, so the data cannot be used for training or scoring"


@dataclass(frozen=True)
class _Entry:
    """A label with its image file and split resolved."""

    source: Path
    label: Label
    image: Path | None
    split: str
    error: str = ""


def open_dataset(root: Path, allow_empty: bool = False) -> Dataset:
    """Read a directory, or one label file and the images beside or below it. Decodes no image.

    Every point is inside its image, and there is a validation split. A malformed label file is an
    error, and so is a dataset without any head unless `allow_empty` is set. An image that is
    missing, or whose label cannot be used, is skipped and listed in `Dataset.problems`.
    """
    if not root.exists():
        raise HeadtallyError(f"{root} does not exist")
    file_index = FileIndex(root.parent.resolve() if root.is_file() else root.resolve())
    files = read_labels(root, file_index)
    _check_single_copy(files)
    entries = _remove_repeated_entries(
        [
            _resolve_entry(source, label, file_index)
            for source, labels in files.labels.items()
            for label in labels
        ]
    )
    extractor = HeadExtractor(entry.label for entry in entries if not entry.error)
    samples, skipped_splits, problems = [], [], list(files.problems)
    outside_region_count = 0
    for entry in entries:
        try:
            if entry.error or entry.image is None:
                raise InputError(entry.error)
            label, shape_warnings = extractor.extract_heads(entry.label)
            sample, warnings = align_points(label, entry.image, entry.split)
        except InputError as error:
            skipped_splits.append(entry.split)
            problems.append(f"{entry.image or entry.label.image}: left out: {error}")
            continue
        samples.append(sample)
        problems += [f"{entry.image}: {warning}" for warning in (*shape_warnings, *warnings)]
        if sample.region is not None:
            outside_region_count += len(label.points) - len(sample.points)
    if not samples and not allow_empty:
        reason = problems[0] if problems else "its label files name none"
        raise HeadtallyError(f"no labelled image in {root} can be used: {reason}")
    problems += extractor.list_problems()
    if outside_region_count:
        problems.append(f"heads outside their image's region are not used: {outside_region_count}")
    if samples and not any(sample.count for sample in samples):
        if not allow_empty:
            raise HeadtallyError(f"{root}: {'; '.join([_NO_HEADS, *problems[:1]])}")
        problems.append(_NO_HEADS)
    labelled_images = {entry.image for entry in entries}
    unlabelled_images = [path for path in file_index.images if path not in labelled_images]
    problems += _list_coverage_problems(files.layout, unlabelled_images, samples)
    if unreviewed := [sample for sample in samples if sample.teacher]:
        problems.insert(
            0,
            f"images with unreviewed pre-labels: {len(unreviewed)}, such as {unreviewed[0].image}; "
            f"they are model-labelled by {unreviewed[0].teacher}, so their scores are no accuracy",
        )
    split_samples = add_validation_split(samples)
    return Dataset(
        root,
        files.layout,
        split_samples,
        tuple(problems),
        _LICENCES.get(files.layout, "unknown") if any(s.part for s in samples) else "unknown",
        tuple(skipped_splits),
        has_own_validation=any(sample.split == "val" for sample in samples),
        teacher=max((s.teacher for s in split_samples if s.split == "val"), default=""),
    )


def _check_single_copy(files: LabelFiles) -> None:
    """Downloads of ShanghaiTech often hold it twice, under two directory names."""
    if files.layout != "ShanghaiTech":
        return
    first_sources: dict[tuple[str, str, str], Path] = {}
    for source, (label,) in files.labels.items():
        first_source = first_sources.setdefault((label.part, label.split, source.name), source)
        if label.part and first_source != source:
            raise HeadtallyError(
                f"there are two copies of {label.part}, in {first_source.parents[2]} and "
                f"{source.parents[2]}; pass one of them, or remove the other"
            )


def _resolve_entry(source: Path, label: Label, file_index: FileIndex) -> _Entry:
    split = label.split or parse_split_name(source.stem) or file_index.infer_split(source)
    image = file_index.find_image(label.image, source, split)
    split = split or (image and file_index.infer_split(image)) or "train"
    if image is None:
        return _Entry(source, label, None, split, f"the image is missing; {source.name} labels it")
    entry = _Entry(source, label, image, split)
    try:
        return replace(entry, label=convert_to_pixels(label, image))
    except InputError as error:
        return replace(entry, error=str(error))


def _remove_repeated_entries(entries: Sequence[_Entry]) -> list[_Entry]:
    """Keep the first of identical labels of an image. Raises if two labels of an image differ."""
    unique_entries: dict[object, _Entry] = {}
    for index, entry in enumerate(entries):
        key = (entry.image, entry.split) if entry.image else index
        first = unique_entries.setdefault(key, entry)
        if first is not entry and _list_annotations(first.label) != _list_annotations(entry.label):
            locations = [f"as {Path(e.label.image).name} in {e.source}" for e in (first, entry)]
            raise HeadtallyError(
                f"{entry.image} is labelled twice with different annotations, "
                f"{' and '.join(locations)}; remove one, or pass one label file"
            )
    return list(unique_entries.values())


def _list_annotations(label: Label) -> list[object]:
    """Return a value for comparing labels that does not depend on the order of annotations."""

    def sort_points(points: Points | None) -> list[list[float]]:
        return [] if points is None else sorted(np.round(points, 2).tolist())

    shapes = sorted((s.geometry, s.name, sort_points(s.vertices)) for s in label.shapes)
    points, region = sort_points(label.points), sort_points(label.region)
    return [points, region, shapes, label.size, label.part, label.total]


def _list_coverage_problems(
    layout: str, unlabelled_images: Sequence[Path], samples: Sequence[Sample]
) -> Iterator[str]:
    if unlabelled_images and layout != "NWPU-Crowd":  # whose test labels are withheld
        hint = "; give an image without people an empty .txt file" if layout == "YOLO" else ""
        yield (
            f"images without a label are not used: {len(unlabelled_images)}, "
            f"such as {unlabelled_images[0]}{hint}"
        )
    empty_images = [sample.image for sample in samples if not len(sample.points)]
    if empty_images and layout in ("CVAT", "VIA"):
        yield (
            f"images without heads count as empty scenes: {len(empty_images)}, such as "
            f"{empty_images[0]}; {layout} also exports images that were never labelled, so "
            "remove those"
        )
