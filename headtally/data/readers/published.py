"""The other published datasets. Each function reads one label file."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path

import numpy as np

from headtally.data.labels import (
    Label,
    parse_points,
    parse_split_name,
    read_json,
    read_mat,
    read_text,
    report_parse_errors,
)

_MALL_TRAINING_FRAMES = 800  # the conventional split


def read_ucf(path: Path) -> list[Label]:
    """UCF_CC_50's `N_ann.mat` or UCF-QNRF's `img_NNNN_ann.mat`, beside its image."""
    image = path.with_name(path.stem[: -len("_ann")] + ".jpg")
    return [
        Label(image, parse_points(read_mat(path)["annPoints"]), parse_split_name(path.parent.name))
    ]


def read_worldexpo(path: Path) -> list[Label]:
    """`{train,test}_label/<scene>/<name>.mat`, with the scene's `roi.mat`."""
    if path.stem.lower() == "roi":
        return []
    scene, split = path.parent.name, parse_split_name(path.parents[1].name)
    frames = path.parents[2] / f"{split}_frame" / (scene if split == "test" else "")
    with report_parse_errors(roi := path.with_name("roi.mat")):
        corners = read_mat(roi)
        region = parse_points(np.stack([corners[f"maskVertices{a}Coordinates"] for a in "XY"], 1))
    points = parse_points(read_mat(path)["point_position"])
    return [Label(frames / f"{path.stem}.jpg", points, split, scene, region=region)]


def read_nwpu(path: Path) -> list[Label] | None:
    """`jsons/NNNN.json` or `mats/NNNN.mat`, with `train.txt` and `val.txt` above them."""
    # Unpacking `jsons.zip` into a directory of its own name gives `jsons/jsons`.
    root = path.parents[2 if path.parents[1].name == path.parent.name else 1]
    list_paths = [file for name in ("train", "val") if (file := root / f"{name}.txt").is_file()]
    if not list_paths:
        return None
    if path.suffix.lower() == ".json":
        points = read_json(path)["points"]
    elif any((root / name / f"{path.stem}.json").is_file() for name in ("jsons", "jsons/jsons")):
        return []
    else:
        points = read_mat(path)["annPoints"]
    splits = [
        file.stem
        for file in list_paths
        if path.stem in _read_image_ids(file, file.stat().st_mtime_ns)
    ]
    image = _find_nwpu_image(root, f"{path.stem}.jpg")
    return [Label(image, parse_points(points), split) for split in splits or ["unused"]]


def read_jhu(path: Path) -> list[Label]:
    """`{train,val,test}/gt/NNNN.txt`, with a line of `x y w h occlusion blur` for each head."""
    points = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        with report_parse_errors(f"{path}, line {line_number}"):
            if len(fields := line.split()) not in (0, 6):
                raise ValueError("expected six numbers with spaces between: x y w h occlusion blur")
            points += [(float(fields[0]), float(fields[1]))] if fields else []
    directory = path.parents[1]
    image = directory / "images" / f"{path.stem}.jpg"
    return [Label(image, parse_points(points), parse_split_name(directory.name))]


def read_mall(path: Path) -> list[Label]:
    """`mall_gt.mat`, beside `frames/`. Its `count` is uint8 and overflows, so it is ignored."""
    frames = read_mat(path)["frame"]
    return [
        Label(
            path.parent / "frames" / f"seq_{frame_number:06}.jpg",
            parse_points(frame["loc"]),
            "train" if frame_number <= _MALL_TRAINING_FRAMES else "test",
        )
        for frame_number, frame in enumerate([frames] if isinstance(frames, dict) else frames, 1)
    ]


def _find_nwpu_image(root: Path, filename: str) -> Path:
    """The images are distributed as `images_part1` to `images_part5`, and are often merged."""
    if not (merged_path := root / "images" / filename).is_file():
        for part in sorted([*root.glob("images_part*"), *root.glob("images/images_part*")]):
            for path in (part / filename, part / part.name / filename):
                if path.is_file():
                    return path
    return merged_path


@lru_cache(maxsize=2)
def _read_image_ids(list_path: Path, _mtime_ns: int) -> frozenset[str]:
    return frozenset(line.split()[0] for line in read_text(list_path).splitlines() if line.strip())
