"""Records the source of each image that `--prelabels` writes, so that both are never counted."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from headtally.batch.artifacts.records import PRELABEL_DIRECTORY
from headtally.files import write_file
from headtally.media.discovery import find_media


def record_copy(copy: Path, source: str) -> None:
    """Call it before `copy` is written, so that an interruption leaves no unrecorded copy."""
    write_file(Path(_get_record_path(str(copy))), os.fsencode(os.path.abspath(source)))


def find_media_without_copies(inputs: Sequence[Path]) -> Iterator[str]:
    """Like `find_media`, less the copies in a directory whose sources are among `inputs` too."""
    resolved_inputs = {*map(os.path.realpath, inputs)}
    for input_path in inputs:
        for path in find_media([input_path]):
            if path == str(input_path) or not _has_source_in(path, resolved_inputs):
                yield path


def _has_source_in(path: str, resolved_inputs: set[str]) -> bool:
    if not os.path.isfile(record_path := _get_record_path(path)):
        return False
    source = Path(os.fsdecode(Path(record_path).read_bytes()))
    ancestors = map(os.path.realpath, (source, *source.parents))
    return source.exists() and not resolved_inputs.isdisjoint(ancestors)


def _get_record_path(copy: str) -> str:
    directory, name = os.path.split(copy)
    return os.path.join(directory, PRELABEL_DIRECTORY, f"{name}.source")
