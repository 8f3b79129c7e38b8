"""The time at which a video or a photo was taken, as its metadata states it."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path

import av
from PIL import ExifTags

from headtally.errors import InputError
from headtally.media.discovery import is_video
from headtally.media.images import get_file_error, open_image
from headtally.media.video import INPUT_OPTIONS

_MIN_YEAR = 1980  # a device without a clock states 1904 or 1970


def read_capture_time(path: Path) -> datetime | None:
    """Return None if the file is unreadable or states none. It may have no UTC offset."""
    try:
        if get_file_error(path):
            return None
        moment = _read_video_time(path) if is_video(str(path)) else _read_exif_time(path)
    except (av.FFmpegError, InputError, KeyError, ValueError):
        return None
    return moment if _MIN_YEAR <= moment.year <= datetime.now().year + 1 else None


def _read_video_time(path: Path) -> datetime:
    with av.open(f"file:{path}", "r", options=INPUT_OPTIONS) as container:
        text = container.metadata["creation_time"]
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _read_exif_time(path: Path) -> datetime:
    with open_image(path) as (image, _):
        tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
    date, time = str(tags[ExifTags.Base.DateTimeOriginal]).strip("\0").split()
    offset = str(tags.get(ExifTags.Base.OffsetTimeOriginal, "")).strip("\0 :")
    return datetime.fromisoformat(f"{date.replace(':', '-')}T{time}{offset}")
