"""Indexes the files under a dataset's directory, and resolves image names in labels to files."""

from __future__ import annotations

import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath

from headtally.data.labels import parse_split_name
from headtally.errors import HeadtallyError
from headtally.media.discovery import get_length_sort_key, is_heatmap, walk_directory
from headtally.media.images import IMAGE_SUFFIXES

MAX_FILES = 1_000_000

# Label Studio prefixes an upload's name with 8 characters of a UUID, or formerly an MD5 hash.
_UPLOAD_PREFIX = re.compile(r"^(?:[0-9a-f]{8}|[0-9a-f]{32})-")


class FileIndex:
    """Lists `root` once. Lookups ignore letter case, and the suffix if no file has that suffix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.images: list[Path] = []
        self.other_files: list[Path] = []
        for file_count, path in enumerate(_list_files(root)):
            if file_count == MAX_FILES:
                raise HeadtallyError(f"{root} holds over {MAX_FILES:,} files; pass a subdirectory")
            (self.images if path.suffix.lower() in IMAGE_SUFFIXES else self.other_files).append(
                path
            )
        self.image_directories = {path.parent for path in self.images}
        self._directory_names = {_normalise_name(path.name) for path in self.image_directories}
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._images_by_upload_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.images:
            self._images_by_stem[_normalise_name(path.stem)].append(path)
            for upload_stem in _list_upload_stems(path.stem):
                self._images_by_upload_stem[upload_stem].append(path)

    def has_image_stem(self, stem: str) -> bool:
        return _normalise_name(stem) in self._images_by_stem

    def infer_split(self, path: Path) -> str:
        """Return the split named by the nearest parent of `path` below the root, or ""."""
        parents = path.parent.relative_to(self.root).parts if self.root in path.parents else ()
        return parse_split_name(*reversed(parents))

    def find_image(self, image: Path | str, source: Path, split: str) -> Path | None:
        """Return the file that the label file `source` refers to as `image`, or None."""
        name = PurePosixPath(str(image).replace("\\", "/"))
        if os.path.isfile(expected := Path(os.path.normpath(source.parent / name))):
            return expected
        candidates = self._find_by_stem(name)
        if isinstance(image, Path):
            directory = _normalise_name(image.parent)
            candidates = [path for path in candidates if _normalise_name(path.parent) == directory]
        elif _normalise_name(name.parent.name) in self._directory_names:
            candidates = [p for p in candidates if _count_common_parts(p.parent, name.parent, -1)]
        candidates = [p for p in candidates if not split or self.infer_split(p) in ("", split)]

        def score_match(path: Path) -> tuple[int, int, bool]:
            return (
                _count_common_parts(path.parent, name.parent, -1),
                _count_common_parts(path, source, 1),
                path.suffix.lower() == name.suffix.lower(),
            )

        candidates.sort(key=score_match, reverse=True)
        if len(candidates) > 1 and score_match(candidates[0]) == score_match(candidates[1]):
            raise HeadtallyError(
                f"{source}: {image} may be {candidates[0]} or {candidates[1]}; include its "
                "directory in the label, or remove one of them"
            )
        return candidates[0] if candidates else None

    def _find_by_stem(self, name: PurePosixPath) -> list[Path]:
        stem = _normalise_name(name.stem if name.suffix.lower() in IMAGE_SUFFIXES else name.name)
        paths, upload_stem = self._images_by_stem.get(stem, []), _UPLOAD_PREFIX.sub("", stem)
        if paths or (upload_stem == stem and name.parent.name != "upload"):
            return paths
        return self._images_by_upload_stem.get(upload_stem, [])


def _list_files(root: Path) -> Iterator[Path]:
    """Yield regular files in an order that is independent of the file system."""

    def is_excluded(name: str) -> bool:
        return name.startswith("~$") or name in ("__MACOSX", "lost+found")

    for path in walk_directory(root, get_length_sort_key, exclude=is_excluded, raise_errors=True):
        if os.path.isfile(path) and not (path.endswith(".points.jpg") or is_heatmap(path)):
            yield Path(path)


def _normalise_name(name: object) -> str:
    return unicodedata.normalize("NFC", str(name)).casefold()


def _list_upload_stems(stem: str) -> set[str]:
    """Return the stems that Label Studio may store for an upload, without the prefix.

    It applies Django's `get_valid_filename`, which also removes decomposed (NFD) accents.
    """
    forms = (unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem))
    valid_stems = (re.sub(r"[^-\w.]", "", form.lstrip().replace(" ", "_")) for form in forms)
    return {_normalise_name(name) for name in (stem, *valid_stems)}


def _count_common_parts(path: PurePath, other_path: PurePath, direction: int) -> int:
    """Count the leading (`direction` 1) or trailing (-1) components that two paths share."""
    names = [[_normalise_name(name) for name in p.parts[::direction]] for p in (path, other_path)]
    return sum(1 for _ in takewhile(bool, map(operator.eq, *names)))
