"""Detects the layout of a dataset's label files, and reads them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headtally.data.file_index import FileIndex
from headtally.data.labels import Label, read_json, report_parse_errors
from headtally.data.readers import (
    coco,
    csv_json,
    cvat,
    label_studio,
    labelme,
    p2pnet,
    published,
    shanghaitech,
    text_rows,
    totals,
    via,
    yolo,
)
from headtally.errors import HeadtallyError
from headtally.modelcard import CARD_FILENAME

# Layout name, pattern for the end of a label file's path, and reader. The first match is used.
_PATH_READERS: tuple[tuple[str, str, Callable[[Path], list[Label] | None]], ...] = (
    ("ShanghaiTech", r"ground[-_ ]?truths?/GT_[^/]+\.mat", shanghaitech.read_shanghaitech),
    ("UCF-QNRF", r"img_\d+_ann\.mat", published.read_ucf),
    ("UCF_CC_50", r"[^/]+_ann\.mat", published.read_ucf),
    ("WorldExpo'10", r"(train|test)_label/[^/]+/[^/]+\.mat", published.read_worldexpo),
    ("NWPU-Crowd", r"jsons/[^/]+\.json|mats/[^/]+\.mat", published.read_nwpu),
    ("JHU-Crowd++", r"gt/[^/]+\.txt", published.read_jhu),
    ("Mall", r"mall_gt\.mat", published.read_mall),
    ("CVAT", r"[^/]+\.xml", cvat.read_cvat),
    ("VIA", r"[^/]+\.[ct]sv", via.read_via_csv),
    ("CSV", r"[^/]+\.[ct]sv", csv_json.read_csv),
)
_JSON_READERS: tuple[tuple[str, Callable[[Path, Any], list[Label] | None]], ...] = (
    ("Label Studio", label_studio.read_label_studio),
    ("LabelMe", labelme.read_labelme),
    ("COCO", coco.read_coco),
    ("VIA", via.read_via_json),
    ("JSON", csv_json.read_points_json),
)
_TABLE_SUFFIXES = (".csv", ".tsv")
_OUTPUT_FILENAMES = (CARD_FILENAME, "checkpoint.json")  # a run may be written beside its data
_UNRECOGNISED_REASONS = {
    ".csv": "no row names the columns image, x and y, or image and count",
    ".tsv": "no row names the columns image, x and y, or image and count",
    ".json": 'not Label Studio, LabelMe, COCO or VIA, nor like {"a.jpg": [[x, y], ...]}',
    ".xml": "not a CVAT export",
    ".list": "no row holds an image's path and its .txt file's path",
    ".xlsx": "a workbook; save it as CSV",
    ".zip": "an archive; unpack it",
}


@dataclass(frozen=True)
class LabelFiles:
    layout: str
    labels: dict[Path, list[Label]]
    """By label file."""
    problems: list[str]


def read_labels(root: Path, file_index: FileIndex) -> LabelFiles:
    """Read the label file `root`, or all under the directory `root`. They must share a layout."""
    files = [file_index.root / root.name] if root.is_file() else file_index.other_files
    layouts: dict[str, dict[Path, list[Label]]] = defaultdict(dict)
    errors: dict[Path, HeadtallyError] = {}
    unrecognised: dict[Path, str] = {}
    for path in files:
        try:
            with report_parse_errors(path):
                layout, labels = _read_file(path)
        except HeadtallyError as error:
            errors[path] = error
            continue
        reason = _UNRECOGNISED_REASONS.get(path.suffix.lower())
        if labels is not None:
            layouts[layout][path] = labels
        elif reason and path.name not in _OUTPUT_FILENAMES:
            unrecognised[path] = f"{path}: {reason}"
    # Text files beside annotations in another layout are usually conversions of them.
    has_annotations = any(
        len(label.points) or label.shapes
        for sources in layouts.values()
        for file_labels in sources.values()
        for label in file_labels
    )
    if not has_annotations and (text_layouts := _read_text_layout(files, file_index)):
        layouts = text_layouts
        # JHU-Crowd++'s reader rejects P2PNet and YOLO rows in a directory named `gt`.
        errors = {path: error for path, error in errors.items() if path.suffix != ".txt"}
    # Totals beside head positions are usually derived from them.
    if not layouts and not any(path.suffix.lower() in _TABLE_SUFFIXES for path in errors):
        layouts = _read_totals_layout(files)
    read_paths = {path for sources in layouts.values() for path in sources}
    used_suffixes = {path.suffix.lower() for path in read_paths}
    for path, read_error in errors.items():
        if not layouts or path.suffix.lower() in used_suffixes:
            raise read_error
    if len(layouts) > 1:
        examples = " and ".join(f"{name} ({next(iter(paths))})" for name, paths in layouts.items())
        raise HeadtallyError(
            f"{root} holds labels in {len(layouts)} layouts, {examples}; pass one label file or "
            "one subdirectory"
        )
    if not layouts:
        reasons = "".join(f"\n  {reason}" for reason in list(unrecognised.values())[:5])
        raise HeadtallyError(
            f"no labels in {root}: expected a CVAT, Label Studio, LabelMe or VIA export, COCO, "
            "YOLO or P2PNet labels, a CSV or JSON of points, a CSV of totals with the columns "
            f"image and count, or a published dataset (docs/datasets.md lists them); "
            f"`train --teacher` needs no labels{reasons}"
        )
    skipped = [str(error) for error in errors.values()] + [
        reason
        for path, reason in unrecognised.items()
        if path.suffix.lower() in used_suffixes and path not in read_paths
    ]
    ((layout, sources),) = layouts.items()
    return LabelFiles(layout, sources, [f"not read: {reason}" for reason in skipped])


def _read_file(path: Path) -> tuple[str, list[Label] | None]:
    path_end = "/" + "/".join(path.parts[-3:])
    for layout, pattern, read_path in _PATH_READERS:
        is_match = re.search(f"/({pattern})$", path_end, re.IGNORECASE)
        if is_match and (labels := read_path(path)) is not None:
            return layout, labels
    if path.suffix.lower() == ".json":
        content = read_json(path)
        for layout, read_content in _JSON_READERS:
            if (labels := read_content(path, content)) is not None:
                return layout, labels
    return "", None


def _read_totals_layout(files: Sequence[Path]) -> dict[str, dict[Path, list[Label]]]:
    sources = {
        path: labels
        for path in files
        if path.suffix.lower() in _TABLE_SUFFIXES
        and (labels := totals.read_totals(path)) is not None
    }
    return {totals.LAYOUT: sources} if sources else {}


def _read_text_layout(
    files: Sequence[Path], file_index: FileIndex
) -> dict[str, dict[Path, list[Label]]]:
    """Read P2PNet or YOLO labels. An empty file fits both, so all the files decide together."""
    if list_paths := list(filter(p2pnet.is_list_file, files)):
        return {"P2PNet": {path: p2pnet.read_list_file(path, file_index) for path in list_paths}}
    is_config = len(files) == 1 and files[0].suffix.lower() in yolo.CONFIG_SUFFIXES
    paths = text_rows.find_label_files(file_index.other_files if is_config else files, file_index)
    column_counts = Counter(filter(None, map(text_rows.count_columns, paths)))
    if not column_counts:
        for path in paths:
            list(text_rows.read_rows(path))  # raises the error of a malformed first row
        return {}
    column_count = column_counts.most_common(1)[0][0]
    if column_count == 6 and any(path.parent.name.lower() == "gt" for path in paths):
        return {}  # malformed JHU-Crowd++ files
    if column_count < 5:
        return {"P2PNet": p2pnet.read_point_files(paths, file_index)}
    return {"YOLO": yolo.read_yolo(paths, file_index, files[0] if is_config else None)}
