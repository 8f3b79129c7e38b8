"""Names and writes heat maps and density maps, so that one source's maps never replace another's.

Each file ends with a tag that identifies its source: a JPEG or ZIP comment, an MP4 `free` box, or
bytes after a NumPy array. A later run therefore replaces the maps of the same source, and picks a
new name for a different one.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from headtally.files import replace_atomically, write_file

if TYPE_CHECKING:
    from zipfile import ZipFile

    from headtally.media.video import VideoWriter

DENSITY_SUFFIXES = (".density.npy", ".density.npz")

_MAX_STEM_BYTES = 200  # most file systems allow 255 for the whole name
_TAG_PATTERN = re.compile(rb"headtally source [0-9a-f]{16}")


class TaggedDirectory:
    def __init__(self, directory: Path, suffixes: Sequence[str]) -> None:
        """A name is in use if a file with one of `suffixes` has another source's tag."""
        self._directory, self._suffixes = directory, suffixes
        self._reserved_names: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}

    def reserve_name(self, source: str) -> str:
        """Return the stem of `source`, or `<stem>-2` and so on if that name is in use."""
        name = stem = get_short_stem(source)
        numbers = self._numbers.setdefault(_normalise(stem), itertools.count(2))
        while _normalise(name) in self._reserved_names or self._has_other_source(name, source):
            name = f"{stem}-{next(numbers)}"
        self._reserved_names.add(_normalise(name))
        return name

    def write_files(self, name: str, source: str, contents: Mapping[str, bytes]) -> None:
        """Write each of `contents`, a JPEG or NumPy file, to `name` followed by its key."""
        tag, name = _build_tag(source), self._confirm_name(name, source)
        comment = b"\xff\xfe" + (len(tag) + 2).to_bytes(2, "big") + tag
        for suffix, content in contents.items():
            is_jpeg = suffix.endswith(".jpg")
            tagged = content[:-2] + comment + content[-2:] if is_jpeg else content + tag
            write_file(self._directory / (name + suffix), tagged)

    @contextmanager
    def open_video(self, name: str, source: str) -> Iterator[VideoWriter]:
        """Write `<name>.heatmap.mp4` when the block ends."""
        from headtally.media.video import open_video_writer

        tag = _build_tag(source)
        with self._stage_file(name, source, ".heatmap.mp4") as staged:
            with open_video_writer(staged) as writer:
                yield writer
            with staged.open("ab") as file:
                file.write((len(tag) + 8).to_bytes(4, "big") + b"free" + tag)

    @contextmanager
    def open_archive(self, name: str, source: str) -> Iterator[ZipFile]:
        """Write `<name>.density.npz` when the block ends."""
        from zipfile import ZIP_DEFLATED, ZipFile

        with (
            self._stage_file(name, source, ".density.npz") as staged,
            replace_atomically(staged) as temporary,
            ZipFile(temporary, "w", ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            archive.comment = _build_tag(source)
            yield archive

    @contextmanager
    def _stage_file(self, name: str, source: str, suffix: str) -> Iterator[Path]:
        # The name is fixed, so that the next run replaces this file if a kill leaves it.
        extension = suffix.rpartition(".")[2]
        staged = self._directory / f".{_build_tag(source)[-16:].decode()}.{name}.{extension}"
        yield staged
        staged.replace(self._directory / (self._confirm_name(name, source) + suffix))

    def _confirm_name(self, name: str, source: str) -> str:
        """A concurrent run may have used `name` since it was reserved."""
        candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return next(each for each in candidates if not self._has_other_source(each, source))

    def _has_other_source(self, name: str, source: str) -> bool:
        tags = {_read_tag(self._directory / (name + suffix)) for suffix in self._suffixes}
        return bool(tags - {None, _build_tag(source)})


def get_short_stem(source: str) -> str:
    """Return the stem of `source`, truncated to leave room for a suffix in a file name."""
    return os.fsdecode(os.fsencode(Path(source).stem)[:_MAX_STEM_BYTES])


def _normalise(name: str) -> str:
    """Some file systems ignore case and Unicode normalisation."""
    return unicodedata.normalize("NFC", name).casefold()


def _build_tag(source: str) -> bytes:
    # A link such as `latest.jpg` keeps its heat map when its target changes.
    directory, name = os.path.split(source)
    digest = hashlib.sha256(os.fsencode(os.path.join(os.path.realpath(directory), name)))
    return f"headtally source {digest.hexdigest()[:16]}".encode()


def _read_tag(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 64))
        match = _TAG_PATTERN.search(file.read())
    return match[0] if match else None
