"""The `Label` type, and parsing helpers that the readers share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headtally.data.samples import Points
from headtally.errors import HeadtallyError

MAX_BYTES = 256 << 20
"""Maximum size of one label file: about ten million points."""

_SPLIT_PATTERN = re.compile(
    r"(?:(?:labels?|points|annotations?)[-_ ])?(train|val|test)(?:ing|id|idation)?"
    r"(?:[-_ ](?:data|set|frames?|images|labels?|points|annotations?))?",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Shape:
    """One annotation of a labelling tool, before it is interpreted as a head or ignored."""

    geometry: str
    """`point`, `box`, `polygon`, `skeleton`, or the tool's own term for any other geometry."""
    name: str
    """The class name; empty if there is none."""
    vertices: Points
    """Of a skeleton: its head position, or nothing if that is unknown."""
    group: str = ""
    """The ID that the tool gives to related shapes, such as one person's keypoints."""


@dataclass(frozen=True, eq=False)
class Label:
    """One image's entry in a label file, before its image file is resolved."""

    image: Path | str
    """A `Path` if the layout fixes the location; otherwise the name that the label file gives."""
    points: Points
    split: str = ""
    """Empty if the file does not specify it."""
    part: str = ""
    duplicate_group: str = ""
    region: Points | None = None
    size: tuple[float, float] | None = None
    """Width and height of the image as it was labelled, if the file records them."""
    shapes: tuple[Shape, ...] = ()
    """Annotations that `HeadExtractor` converts to `points`."""
    is_normalised: bool = False
    """True if `shapes` and `region` are in fractions of the image size instead of pixels."""
    warning: str = ""
    total: float | None = None
    """The number of people, if the file gives no positions."""
    teacher: str = ""
    """The model that placed the points, if they are pre-labels that no one has reviewed."""

    @property
    def count(self) -> float:
        return len(self.points) if self.total is None else self.total


def parse_teacher(provenance: object) -> str:
    """Return the model that `count --prelabels` names in a file's description, or ""."""
    match = re.fullmatch(r"model-labelled by (.+) [0-9a-f]{12}", str(provenance))
    return match[1] if match else ""


def parse_split_name(*names: str) -> str:
    """Return the split of the first name like `Train`, `val_set` or `test_data`, or ""."""
    matches = (_SPLIT_PATTERN.fullmatch(name.strip()) for name in names)
    return next((match[1].lower() for match in matches if match), "")


def find_split_word(name: str) -> str:
    """Return the split that one word of `name` gives, as in `instances_val2017`, or ""."""
    splits = {parse_split_name(word) for word in re.findall(r"[A-Za-z]+", name)} - {""}
    return splits.pop() if len(splits) == 1 else ""


def check_pixel_coordinates(points: Points, path: Path) -> None:
    """Reject a file whose coordinates are evidently fractions of the image size."""
    if len(points) > 2 and points.max() <= 1 and (points % 1).any():
        raise HeadtallyError(f"{path}: every x and y is at most 1; give pixels, not fractions")


def parse_points(values: Any) -> Points:
    """Convert pairs of numbers to an N x 2 array. Raises `ValueError` for anything else."""
    try:
        with np.errstate(over="ignore"):
            points = np.asarray(values, np.float32)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError("each point must be two numbers, x then y") from error
    if points.size and (points.ndim > 2 or points.shape[-1:] != (2,)):
        raise ValueError(f"each point must be two numbers, x then y; the shape is {points.shape}")
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is missing or is not a finite number")
    return points.reshape(-1, 2)


@contextmanager
def report_parse_errors(location: object) -> Iterator[None]:
    """Convert parsing exceptions to a `HeadtallyError` whose message starts with `location`."""
    try:
        yield
    except KeyError as error:
        raise HeadtallyError(f"{location}: {error} is missing") from error
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise HeadtallyError(f"{location}: {error}") from error


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise HeadtallyError(f"{path} is over the limit of {MAX_BYTES >> 20} MB; split it")
    return path.read_bytes()


def read_text(path: Path) -> str:
    content = read_bytes(path)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise HeadtallyError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path), object_pairs_hook=_reject_duplicate_keys)
    except json.JSONDecodeError as error:
        raise HeadtallyError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise HeadtallyError(f"{path}: not valid JSON in UTF-8: {error}") from error


def read_mat(path: Path) -> Any:
    """Read a MATLAB file of any version as dictionaries, lists and squeezed arrays."""
    import pymatreader

    try:
        return pymatreader.read_mat(path)
    except Exception as error:  # SciPy and h5py raise many exception types on a corrupt file
        raise HeadtallyError(f"{path} is not a readable MATLAB file: {error}") from error


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value:
            raise ValueError(f"{key!r} is a duplicate key in one object; merge the two values")
    return values
