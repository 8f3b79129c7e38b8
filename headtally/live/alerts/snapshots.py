"""JPEG files of the frames that fired alerts."""

from __future__ import annotations

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import simplejpeg

from headtally.files import write_file
from headtally.media.images import Pixels, shrink_image

MAX_SNAPSHOT_FILES = 1000
MAX_SNAPSHOT_SIDE = 1280

_MAX_CACHED_SNAPSHOTS = 32
_NAME_PATTERN = re.compile(r"[0-9a-f]{32}\.jpg")

_log = logging.getLogger(__name__)


class Snapshots:
    """The latest snapshots are also kept in memory, so that a full disk does not lose them."""

    def __init__(self, directory: Path | None, max_file_count: int = MAX_SNAPSHOT_FILES) -> None:
        self._directory, self._max_file_count = directory, max_file_count
        self._cache: dict[str, bytes] = {}
        self._executor = ThreadPoolExecutor(1, "headtally-snapshot")

    def add(self, event_id: str, image: Pixels) -> str:
        """Encode `image`, store it in the background, and return its name. Not thread-safe."""
        name = f"{event_id}.jpg"
        pixels = np.ascontiguousarray(shrink_image(image, MAX_SNAPSHOT_SIDE))
        self._cache[name] = jpeg = simplejpeg.encode_jpeg(pixels, 80, colorsubsampling="420")
        if len(self._cache) > _MAX_CACHED_SNAPSHOTS:
            del self._cache[next(iter(self._cache))]
        if self._directory is not None:
            self._executor.submit(self._write_snapshot, self._directory / name, jpeg)
        return name

    def read(self, name: str) -> bytes | None:
        """Return the JPEG, or None if `name`, which may be any text, is not a stored snapshot."""
        jpeg = self._cache.get(name)
        if jpeg or self._directory is None or not _NAME_PATTERN.fullmatch(name):
            return jpeg
        try:
            return (self._directory / name).read_bytes()
        except OSError:
            return None

    def close(self) -> None:
        self._executor.shutdown()

    def _write_snapshot(self, path: Path, jpeg: bytes) -> None:
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            paths = [
                other for other in path.parent.iterdir() if _NAME_PATTERN.fullmatch(other.name)
            ]
            paths.sort(key=lambda other: other.stat().st_mtime_ns, reverse=True)
            for expired_path in paths[self._max_file_count - 1 :]:
                expired_path.unlink()
            write_file(path, jpeg)
        except OSError as error:
            _log.warning("cannot write the snapshot %s: %s", path, error.strerror)
