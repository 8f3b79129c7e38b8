"""ShanghaiTech (Zhang et al., CVPR 2016): `part_X/{train,test}_data/{images,ground-truth}`."""

from __future__ import annotations

import re
from pathlib import Path

from headtally.data.labels import Label, parse_points, parse_split_name, read_mat

# Training images keyed by name and point count, so that other data in this layout is unaffected.
# Six are also in Part A's test split, and the last one's points belong to another image.
_EXCLUDED_IMAGES = {
    ("IMG_2", 707),
    ("IMG_60", 280),
    ("IMG_97", 222),
    ("IMG_121", 156),
    ("IMG_139", 212),
    ("IMG_154", 211),
    ("IMG_108", 209),
}
_DUPLICATE_GROUPS = {
    ("IMG_167", 271): "167",
    ("IMG_169", 269): "167",
    ("IMG_118", 1620): "118",
    ("IMG_283", 1427): "118",
}


def read_shanghaitech(path: Path) -> list[Label]:
    """Read one `GT_IMG_n.mat`."""
    directory, name = path.parent.parent, path.stem[len("GT_") :]
    points = parse_points(read_mat(path)["image_info"]["location"])
    split = parse_split_name(directory.name)
    key = (name.upper(), len(points) if split != "test" else -1)
    part_match = re.search(
        r"(?:part|tech)[-_ ]?([ab])(?![a-z])", directory.parent.name, re.IGNORECASE
    )
    part = f"part_{part_match[1].upper()}" if part_match else ""
    effective_split = "unused" if key in _EXCLUDED_IMAGES else split
    return [
        Label(
            directory / "images" / f"{name}.jpg",
            points,
            effective_split,
            part,
            _DUPLICATE_GROUPS.get(key, ""),
        )
    ]
