"""YOLO's layout (Ultralytics and Darknet): a text file per image, with normalised coordinates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from headtally.data.class_names import is_head_name
from headtally.data.file_index import FileIndex
from headtally.data.labels import Label, Shape, find_split_word, read_text, report_parse_errors
from headtally.data.readers.text_rows import locate_image, read_rows
from headtally.data.shapes import build_label, create_ellipse, create_shape, create_skeleton
from headtally.errors import HeadtallyError
from headtally.media.images import IMAGE_SUFFIXES

CONFIG_SUFFIXES = (".yaml", ".yml")

_CLASS_FILENAMES = ("classes.txt", "labels.txt", "_darknet.labels")
_COCO_KEYPOINTS = ("nose", "left_eye", "right_eye", "left_ear", "right_ear", *["joint"] * 12)
_MAX_COORDINATE = 1.5  # a box may extend past the image; larger values are pixels


@dataclass(frozen=True)
class _Config:
    class_names: dict[int, str] = field(default_factory=dict)
    keypoint_shape: tuple[int, ...] = ()
    """For pose labels: the keypoint count, and 2 or 3 values per keypoint."""
    keypoint_names: dict[int, list[str]] = field(default_factory=dict)
    """By class index."""
    split_paths: tuple[tuple[str, PurePosixPath], ...] = ()
    """Each split's image directories or image lists."""


def read_yolo(
    paths: Sequence[Path], file_index: FileIndex, config_path: Path | None = None
) -> dict[Path, list[Label]]:
    """Read the label files `paths` with `config_path`, or else the nearest class list."""
    files_by_directory = defaultdict(list)
    for path in file_index.other_files:
        files_by_directory[path.parent].append(path)

    @cache
    def find_config(directory: Path) -> _Config:
        config = _read_config([config_path] if config_path else files_by_directory[directory])
        if config or file_index.root not in directory.parents:
            return config or _Config()
        return find_config(directory.parent)

    configs = {path: find_config(path.parent) for path in paths}
    list_splits = {
        split_path.name: split for c in configs.values() for split, split_path in c.split_paths
    }
    listed_splits = _read_image_lists(set(file_index.other_files) - set(paths), list_splits)
    labels = {}
    for path, config in configs.items():
        image, shapes = locate_image(path, file_index), []
        for location, numbers in read_rows(path):
            with report_parse_errors(location):
                shapes.append(_parse_row(numbers, config))
        directory = (image if isinstance(image, Path) else path).parent
        split = _select_split(directory.relative_to(file_index.root), config)
        if not split and (splits := listed_splits.get(path.stem)):
            split = "train" if "train" in splits else min(splits)
        label = build_label(image, shapes, split=split)
        labels[path] = [replace(label, image=image, is_normalised=True)]
    return labels


def _read_config(files: Sequence[Path]) -> _Config | None:
    """Read the class names in one directory. Return None if it defines none."""
    configs = {}
    for path in sorted(files, key=lambda path: path.suffix.lower() not in CONFIG_SUFFIXES):
        if path.suffix.lower() in CONFIG_SUFFIXES:
            if config := _read_yaml_config(path):
                configs[path] = config
        elif path.name.lower() in _CLASS_FILENAMES or path.suffix.lower() == ".names":
            names = [line.strip() for line in read_text(path).strip().splitlines()]
            configs[path] = _Config(dict(enumerate(names)))
    first_path = next(iter(configs), None)
    for path, config in configs.items():
        if first_path and config.class_names != configs[first_path].class_names:
            raise HeadtallyError(f"{first_path} and {path} give different class names; remove one")
    return next(iter(configs.values()), None)


def _read_yaml_config(path: Path) -> _Config | None:
    import yaml  # type: ignore[import-untyped,unused-ignore]

    try:
        content = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise HeadtallyError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not (isinstance(content, dict) and "names" in content):
        return None
    with report_parse_errors(path):
        names = content["names"]
        items = names.items() if isinstance(names, dict) else enumerate(_to_list(names))
        return _Config(
            {int(index): str(name) for index, name in items},
            tuple(map(int, content.get("kpt_shape") or ())),
            {int(index): value for index, value in (content.get("kpt_names") or {}).items()},
            tuple(
                (split, PurePosixPath(value.replace("\\", "/")))
                for split in ("train", "val", "test")
                for value in _to_list(content.get(split) or [])
            ),
        )


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_image_lists(files: set[Path], list_splits: Mapping[str, str]) -> dict[str, set[str]]:
    """Map each image stem to the splits whose list, such as `val.txt`, contains it."""
    splits = defaultdict(set)
    for path in files:
        split = list_splits.get(path.name) or find_split_word(path.stem)
        if split and path.suffix.lower() == ".txt":
            for stem in _read_image_stems(path):
                splits[stem].add(split)
    return splits


def _read_image_stems(path: Path) -> Iterator[str]:
    for line in read_text(path).splitlines():
        image = PurePosixPath(line.strip().replace("\\", "/"))
        yield image.stem if image.suffix.lower() in IMAGE_SUFFIXES else image.name


def _select_split(directory: Path, config: _Config) -> str:
    """Return the split that `config` or its name gives the relative image `directory`, or ""."""
    for split, split_path in config.split_paths:
        parts = tuple(part for part in split_path.parts if part != "..")
        is_shared = sum(path == split_path for _, path in config.split_paths) > 1
        if parts and directory.parts[-len(parts) :] == parts and not is_shared:
            return split
    return next(filter(None, map(find_split_word, reversed(directory.parts))), "")


def _parse_row(numbers: Sequence[float], config: _Config) -> Shape:
    class_value, *values = numbers
    if not class_value.is_integer() or class_value < 0:
        raise ValueError(f"a YOLO row starts with a class index, not {class_value:g}")
    class_index = int(class_value)
    if config.class_names and class_index not in config.class_names:
        raise ValueError(f"class {class_index} is not among the {len(config.class_names)} names")
    name = config.class_names.get(class_index, str(class_index))
    if config.keypoint_shape and len(values) > 4:
        shape = _parse_pose(name, values[4:], config, class_index)
        if not len(shape.vertices) and is_head_name(name):
            shape = create_ellipse(name, values[:2], np.divide(values[2:4], 2))
    elif len(values) in (4, 5):  # a fifth value is a confidence or a track ID
        shape = create_ellipse(name, values[:2], np.divide(values[2:4], 2))
    elif len(values) >= 6 and len(values) % 2 == 0:  # a segmentation or an oriented box
        shape = create_shape("polygon", name, np.reshape(values, (-1, 2)))
    else:
        raise ValueError(
            f"expected `class x y width height` or a polygon, not {len(numbers)} numbers; "
            "pose labels need `kpt_shape` in data.yaml"
        )
    if np.abs(shape.vertices).max(initial=0) > _MAX_COORDINATE:
        raise ValueError("YOLO coordinates are fractions of the image size, from 0 to 1")
    return shape


def _parse_pose(name: str, values: Sequence[float], config: _Config, class_index: int) -> Shape:
    count, dimensions = config.keypoint_shape
    if len(values) != count * dimensions:
        raise ValueError(f"{len(values)} keypoint values do not match kpt_shape")
    default_names = _COCO_KEYPOINTS if count == len(_COCO_KEYPOINTS) else [""] * count
    names = config.keypoint_names.get(class_index, default_names)
    rows = np.reshape(values, (count, dimensions))
    # An unlabelled keypoint has a visibility of 0, or (0, 0) if there is no visibility.
    is_labelled = rows[:, 2] > 0 if dimensions == 3 else rows.any(axis=1)
    keypoints = [
        (str(key), row[:2] if labelled else None)
        for key, row, labelled in zip(names, rows, is_labelled, strict=False)
    ]
    return create_skeleton(name, keypoints)
