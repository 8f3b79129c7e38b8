"""Converts an image's shapes to one point per person, or states why that is not possible."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from headtally.data.class_names import is_face_name, is_head_name, is_keypoint_name, is_person_name
from headtally.data.labels import Label, Shape, parse_points
from headtally.data.samples import Points
from headtally.errors import InputError

# Median height / width of unnamed boxes that are accepted as heads. A standing person is 2 or more.
_HEAD_ASPECT_RATIOS = (0.6, 1.6)


class HeadExtractor:
    """Interprets class names over a whole dataset, so that every image gets the same rules."""

    def __init__(self, labels: Iterable[Label]) -> None:
        shapes = [shape for label in labels for shape in label.shapes]
        skeleton_names = {shape.name for shape in shapes if shape.geometry == "skeleton"}
        # Skeletons of other classes (cars, dogs) are ignored if there are skeletons of people.
        self._skeleton_names = set(filter(is_person_name, skeleton_names)) or skeleton_names
        self._point_names = {shape.name for shape in shapes if self._is_point(shape)}
        self._has_unnamed_heads = _are_unnamed_head_boxes(shapes)
        self._has_heads = bool(self._point_names) or any(map(self._is_head_box, shapes))
        self._ignored_counts = Counter(shape.name for shape in shapes if self._is_ignored(shape))

    def extract_heads(self, label: Label) -> tuple[Label, list[str]]:
        """Return `label` with its shapes converted to points, and the warnings.

        Raises `InputError` if a shape may be a person whose head position is unknown.
        """
        if not label.shapes:
            return label, []
        shapes = [shape for shape in label.shapes if not self._is_ignored(shape)]
        _check_shapes_are_supported(shapes)
        points = parse_points([xy for s in shapes if self._is_point(s) for xy in s.vertices])
        head_boxes = [shape for shape in shapes if self._is_head_box(shape)]
        duplicate_count = 0
        for is_face in (True, False):  # faces first: a face's centre lies inside its head's box
            bounds = _compute_bounds([s for s in head_boxes if is_face_name(s.name) == is_face])
            is_matched = _match_points_to_boxes(points, bounds)
            duplicate_count += int(is_matched.sum())
            points = np.concatenate([points, bounds[~is_matched].mean(axis=1)])
        bodies = [shape for shape in shapes if _has_area(shape) and not self._is_head_box(shape)]
        _check_bodies_have_heads(bodies, points)
        warnings = []
        if duplicate_count:
            warnings.append(
                f"{duplicate_count} head boxes contain a point or a face; each pair counts once"
            )
        if not len(points):
            warnings.append("has shapes but no points or head boxes, so it counts as empty")
        return replace(label, points=points, shapes=()), warnings

    def list_problems(self) -> Iterator[str]:
        """Yield a message for each dataset-wide interpretation that affects the counts."""
        if len(self._point_names) > 1:
            names = _format_names(self._point_names)
            yield f"the points have {len(self._point_names)} names ({names}); each counts as a head"
        if self._has_unnamed_heads:
            yield (
                "the boxes have no class name; each counts as a head, since they have the "
                "aspect ratio of heads. Name the class `head` to confirm this"
            )
        if self._ignored_counts:
            yield (
                f"{self._ignored_counts.total()} shapes are not counted, since their class "
                f"({_format_names(self._ignored_counts)}) is not `head`; rename it if they are "
                "heads"
            )

    def _is_point(self, shape: Shape) -> bool:
        if shape.geometry == "skeleton":
            return shape.name in self._skeleton_names
        return shape.geometry == "point"

    def _is_head_box(self, shape: Shape) -> bool:
        return _has_area(shape) and (self._has_unnamed_heads or is_head_name(shape.name))

    def _is_ignored(self, shape: Shape) -> bool:
        may_be_person = (
            not self._has_heads
            or is_person_name(shape.name)
            or shape.name in self._point_names
            or (_has_area(shape) and not shape.name)
        )
        return not (may_be_person or self._is_head_box(shape))


def _has_area(shape: Shape) -> bool:
    return shape.geometry in ("box", "polygon") and len(shape.vertices) > 0


def _are_unnamed_head_boxes(shapes: Sequence[Shape]) -> bool:
    """Return True if all `shapes` are boxes of one unnamed class with the proportions of heads."""
    names = {shape.name for shape in shapes}
    if len(names) != 1 or not all(map(_has_area, shapes)) or names.pop().strip("0123456789"):
        return False
    widths, heights = np.ptp(_compute_bounds(shapes), axis=1).T
    aspect_ratio = np.median(np.maximum(heights, 1) / np.maximum(widths, 1))
    return bool(_HEAD_ASPECT_RATIOS[0] <= aspect_ratio <= _HEAD_ASPECT_RATIOS[1])


def _check_shapes_are_supported(shapes: Sequence[Shape]) -> None:
    for shape in shapes:
        name = _format_names([shape.name])
        if shape.geometry == "skeleton" and not len(shape.vertices):
            raise InputError(
                f"a skeleton of the class {name} has no single head position; give each person "
                "one skeleton with a labelled keypoint named head, nose, eye or ear"
            )
        if shape.geometry not in ("point", "skeleton") and not _has_area(shape):
            raise InputError(
                f"a {shape.geometry} of the class {name} may be people, but gives no head "
                "position; mark each head with a point or a box of the class `head`"
            )
    keypoint_names = {s.name for s in shapes if s.geometry == "point" and is_keypoint_name(s.name)}
    if len(keypoint_names) > 1 and not all(map(is_head_name, keypoint_names)):
        raise InputError(
            f"its points are pose keypoints ({_format_names(keypoint_names)}) that are not grouped "
            "by person; group each person's keypoints, or keep only one point per head"
        )


def _check_bodies_have_heads(bodies: Sequence[Shape], points: Points) -> None:
    is_matched = _match_points_to_boxes(points, _compute_bounds(bodies))
    names = [body.name for body, matched in zip(bodies, is_matched, strict=True) if not matched]
    if names:
        raise InputError(
            f"{len(names)} boxes or polygons of the class {_format_names(names)} contain no marked "
            "head, and may be whole bodies. If they are heads, name the class `head`; otherwise "
            "mark each head with a point or a box of that class"
        )


def _compute_bounds(shapes: Sequence[Shape]) -> NDArray[np.float32]:
    """Return N x 2 x 2: the minimum and maximum (x, y) of each shape."""
    bounds = [(shape.vertices.min(axis=0), shape.vertices.max(axis=0)) for shape in shapes]
    return np.array(bounds, np.float32).reshape(-1, 2, 2)


def _match_points_to_boxes(points: Points, bounds: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return which boxes contain a point, in a maximum one-to-one matching."""
    if not (len(points) and len(bounds)):
        return np.zeros(len(bounds), bool)
    radii = np.ptp(bounds, axis=1).max(axis=1) / 2 + 1
    candidates = KDTree(points).query_ball_point(bounds.mean(axis=1), radii, p=np.inf)
    rows = np.repeat(np.arange(len(bounds)), [len(indices) for indices in candidates])
    columns = np.concatenate(candidates).astype(int)
    inside = ((bounds[rows, 0] <= points[columns]) & (points[columns] <= bounds[rows, 1])).all(1)
    edges = (rows[inside].astype(np.int32), columns[inside].astype(np.int32))
    graph = csr_matrix((np.ones(inside.sum()), edges), (len(bounds), len(points)))
    return np.asarray(maximum_bipartite_matching(graph, perm_type="column") >= 0)


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) if name else "(unnamed)" for name in sorted(set(names))[:5])
