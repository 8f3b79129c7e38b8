"""The `--prelabels` directory: a dataset of images and model-labelled points.

No image in it is ever replaced. A label file is replaced only if its checksum shows that it is as
an earlier run wrote it, so a user's corrections are never lost.
"""

from __future__ import annotations

import filecmp
import hashlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias

import simplejpeg

from headtally.batch.artifacts import records
from headtally.batch.artifacts.options import PrelabelFormat
from headtally.batch.artifacts.prelabel_copies import record_copy
from headtally.batch.artifacts.tagged_directory import get_short_stem
from headtally.batch.items import CountedItem, Job
from headtally.errors import HeadtallyError
from headtally.files import replace_atomically, write_file
from headtally.media.images import resize_image
from headtally.output.prelabels import Prelabel, format_cvat, format_label_studio, format_labelme

_Location: TypeAlias = tuple[Path, int]
"""A record, and the byte offset of one image's line."""

_FILENAMES = {"cvat": "prelabels.cvat.xml", "label-studio": "prelabels.label-studio.json"}
_SUPPORTED_SUFFIXES = (".jpg", ".jpeg", ".png")  # by all three tools
_JPEG_QUALITY = 95

log = logging.getLogger(__name__)


def write_records(items: Iterable[CountedItem], directory: Path) -> Iterator[CountedItem]:
    """Record each item's points. Save it as a JPEG if the tools cannot open its source."""
    for job, job_items in itertools.groupby(items, lambda item: item.job):
        record_path = records.get_record_path(directory / records.PRELABEL_DIRECTORY, job)
        with ExitStack() as stack:
            file = stack.enter_context(
                stack.enter_context(replace_atomically(record_path)).open("w")
            )
            for item in job_items:
                if item.result.count is not None:
                    is_supported = item.path.lower().endswith(_SUPPORTED_SUFFIXES)
                    image = None if is_supported else _save_jpeg(item, directory)
                    file.write(json.dumps([image, item.size, item.row["points"]]) + "\n")
                yield item


class PrelabelDirectory:
    def __init__(self, directory: Path, label_format: PrelabelFormat) -> None:
        """Raises if the one file that `label_format` has for all images was edited."""
        self._directory, self._format = directory, label_format
        self._record_directory = directory / records.PRELABEL_DIRECTORY
        self._checksum_path = self._record_directory / "checksums"
        has_checksums = self._checksum_path.exists()
        self._checksums = {*self._checksum_path.read_bytes().split()} if has_checksums else set()
        if label_format in _FILENAMES and self._is_edited(directory / _FILENAMES[label_format]):
            raise HeadtallyError(
                f"{directory / _FILENAMES[label_format]} is not as headtally wrote it, and may "
                "hold corrections; rename it, or give another --prelabels"
            )

    def write_labels(self, jobs: Sequence[Job], provenance: str) -> None:
        """Assemble the records of `jobs`, and copy the images that are outside the directory."""
        locations = self._index_records(jobs)
        if not locations:
            log.warning("no input was counted, so %s has no new pre-labels", self._directory)
            return
        merged_locations = self._merge_records(locations)
        if self._format in _FILENAMES:  # the one file must keep the images of earlier runs
            locations = merged_locations
        prelabels = (_read_prelabel(image, *locations[image]) for image in sorted(locations))
        if self._format == "labelme":
            files: Iterable[tuple[str, Iterable[str]]] = _format_labelme_files(
                prelabels, provenance
            )
        elif self._format == "cvat":
            files = [(_FILENAMES["cvat"], format_cvat(prelabels, provenance))]
        else:
            chunks = format_label_studio(prelabels, provenance, self._directory.resolve().name)
            files = [(_FILENAMES["label-studio"], chunks)]
        kept = [name for name, chunks in files if not self._write_unless_edited(name, chunks)]
        records.delete_other_records(self._record_directory, jobs)
        log.info("%s: %d model-labelled image(s)", self._directory, len(locations))
        if kept:
            log.warning("kept %d file(s) that may hold corrections, such as %s", len(kept), kept[0])

    def _index_records(self, jobs: Sequence[Job]) -> dict[str, _Location]:
        importer = _ImageImporter(self._directory)
        return {
            image or importer.import_image(job.source): location
            for job in jobs
            for image, location in _index_file(records.get_record_path(self._record_directory, job))
        }

    def _merge_records(self, locations: dict[str, _Location]) -> dict[str, _Location]:
        """Update the record of all runs, less the images that were deleted, and index it."""
        path = self._record_directory / "all.jsonl"
        merged = (dict(_index_file(path)) if path.exists() else {}) | locations
        with replace_atomically(path) as temporary, temporary.open("w") as file:
            for image, location in merged.items():
                if (self._directory / image).exists():
                    prelabel = _read_prelabel(image, *location)
                    file.write(json.dumps([image, prelabel.size, prelabel.points]) + "\n")
        return dict(_index_file(path))

    def _write_unless_edited(self, name: str, chunks: Iterable[str]) -> bool:
        if self._is_edited(path := self._directory / name):
            return False
        with replace_atomically(path) as temporary:
            with temporary.open("w", encoding="utf-8") as file:
                file.writelines(chunks)
            with self._checksum_path.open("ab") as checksum_file:
                checksum_file.write(b"\n" + _compute_checksum(temporary))
        return True

    def _is_edited(self, path: Path) -> bool:
        return os.path.lexists(path) and not (
            path.is_file() and _compute_checksum(path) in self._checksums
        )


class _ImageImporter:
    """Copies images into a directory. Stems are unique, as CVAT and LabelMe ignore suffixes."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._paths_by_stem = {
            path.stem.casefold(): path
            for path in self._directory.iterdir()
            if path.suffix.lower() in _SUPPORTED_SUFFIXES
        }
        self._numbers: dict[str, Iterator[int]] = {}

    def import_image(self, source: str) -> str:
        """Return the relative path of `source`, or of its copy if it is outside the directory."""
        path = Path(source).parent.resolve() / Path(source).name
        if path.is_relative_to(self._directory):
            relative = path.relative_to(self._directory).as_posix()
            if relative == _sanitise_name(relative):
                return relative
        base = _sanitise_name(get_short_stem(source))
        numbers = self._numbers.setdefault(base.casefold(), itertools.count(1))
        while True:
            stem = base if (number := next(numbers)) == 1 else f"{base}-{number}"
            existing = self._paths_by_stem.get(stem.casefold())
            if existing is None:
                existing = self._directory / (stem + path.suffix)
                record_copy(existing, source)
                with replace_atomically(existing) as temporary:
                    shutil.copyfile(path, temporary)
                self._paths_by_stem[stem.casefold()] = existing
            if filecmp.cmp(path, existing, shallow=False):
                return existing.name


def _save_jpeg(item: CountedItem, directory: Path) -> str:
    """Return the file's name, which has a hash of its content so that it replaces no other."""
    assert item.result.image is not None
    jpeg = simplejpeg.encode_jpeg(resize_image(item.result.image, *item.size), _JPEG_QUALITY)
    frame = f"-{item.row['frame']:07}" if "frame" in item.row else ""
    stem = _sanitise_name(get_short_stem(item.path))
    name = f"{stem}{frame}-{hashlib.sha256(jpeg).hexdigest()[:8]}.jpg"
    if not (directory / name).exists():
        record_copy(directory / name, item.path)
        write_file(directory / name, jpeg)
    return name


def _sanitise_name(name: str) -> str:
    """XML cannot hold control characters, and the tools read a backslash as a separator."""
    return "".join(c if c.isprintable() and c != "\\" else "_" for c in name)


def _index_file(path: Path) -> Iterator[tuple[str, _Location]]:
    """Yield each line's image, which is empty if it is yet to be imported, and its location."""
    offset = 0
    with path.open("rb") as file:
        for line in file:
            yield json.loads(line)[0] or "", (path, offset)
            offset += len(line)


def _read_prelabel(image: str, record_path: Path, offset: int) -> Prelabel:
    with record_path.open("rb") as file:
        file.seek(offset)
        _, size, points = json.loads(file.readline())
    return Prelabel(image, size, points)


def _format_labelme_files(
    prelabels: Iterable[Prelabel], provenance: str
) -> Iterator[tuple[str, list[str]]]:
    stems = set()
    for prelabel in prelabels:
        stem = os.path.splitext(prelabel.image)[0]
        name = prelabel.image if stem in stems else stem  # `a.png` after `a.jpg`
        stems.add(stem)
        yield f"{name}.json", [format_labelme(prelabel, provenance)]


def _compute_checksum(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest().encode()
