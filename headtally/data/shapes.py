"""The shapes of annotation tools, in one representation that all their readers produce."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from headtally.data.class_names import (
    is_head_keypoint_name,
    is_head_name,
    is_keypoint_name,
    is_region_name,
)
from headtally.data.labels import Label, Shape, parse_points


def create_shape(geometry: str, name: object, vertices: Any = (), group: object = None) -> Shape:
    """Validate `vertices` and convert `name` and `group` to text. Raises `ValueError`."""
    group_key = "" if group is None else str(group)
    return Shape(geometry, str(name or "").strip(), parse_points(vertices), group_key)


def create_box(name: object, left: Any, top: Any, width: Any, height: Any) -> Shape:
    corner, size = parse_points([(left, top), (width, height)])
    return create_shape("box", name, [corner, corner + size])


def create_ellipse(name: object, centre: Any, radii: Any) -> Shape:
    """Return the ellipse's bounding box."""
    centre, radii = parse_points([centre, radii])
    return create_shape("box", name, [centre - radii, centre + radii])


def create_skeleton(name: object, keypoints: Sequence[tuple[str, Any]]) -> Shape:
    """Reduce one person's keypoints to the head position; no vertices if that is unknown.

    `keypoints` holds the name and (x, y) of each keypoint, with None for an unlabelled position.
    """
    head_names = [key for key, _ in keypoints if is_head_name(key.strip("0123456789"))]
    if len({key.strip("0123456789").lower() for key in head_names}) < len(head_names):
        return create_shape("skeleton", name)  # `head1`, `head2`: possibly several people
    use_all = len(keypoints) == 1 or is_head_name(str(name))
    if use_all and len(keypoints) > 1 and not all(key for key, _ in keypoints):
        return create_shape("skeleton", name)  # unnamed keypoints: possibly one per person
    positions = parse_points(
        [xy for key, xy in keypoints if xy is not None and (use_all or is_head_keypoint_name(key))]
    )
    return create_shape("skeleton", name, positions.mean(axis=0) if len(positions) else ())


def build_label(
    image: object, shapes: Iterable[Shape], size: tuple[Any, Any] = (None, None), split: str = ""
) -> Label:
    """Separate the region polygon from `shapes`, and merge grouped keypoints into skeletons."""
    regions: list[Shape] = []
    other_shapes: list[Shape] = []
    for shape in shapes:
        is_region = shape.geometry == "polygon" and is_region_name(shape.name)
        (regions if is_region else other_shapes).append(shape)
    if len(regions) > 1:
        raise ValueError(f"{image} has {len(regions)} regions; draw one")
    label = Label(
        str(image),
        parse_points([]),
        split,
        region=regions[0].vertices if regions else None,
        shapes=_merge_keypoint_groups(other_shapes),
    )
    return replace(label, size=(float(size[0]), float(size[1]))) if all(size) else label


def _merge_keypoint_groups(shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    """Points that share a group and name distinct body parts are one person."""
    groups = defaultdict(list)
    for shape in shapes:
        if shape.group and shape.geometry == "point" and len(shape.vertices) == 1:
            groups[shape.group].append(shape)
    skeletons, merged = [], set()
    for members in groups.values():
        names = {shape.name for shape in members}
        is_pose = any(is_keypoint_name(name) and not is_head_name(name) for name in names)
        if is_pose and len(names) == len(members):
            keypoints = [(shape.name, shape.vertices[0]) for shape in members]
            # The unlabelled keypoint stops a lone `left_knee` from being taken as the head.
            skeletons.append(create_skeleton("person", [*keypoints, ("", None)]))
            merged.update(members)
    return (*(shape for shape in shapes if shape not in merged), *skeletons)
