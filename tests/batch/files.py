"""Input files for the tests of `headtally count`."""

import json
import os
from pathlib import Path

import av
from PIL import ExifTags, Image, ImageOps

from headtally.media.discovery import walk_directory
from headtally.media.synthetic import draw_crowd

ZONE_NAME = '=HYPERLINK("x"),<b>'
IMAGE_NAMES = ['=1+1 "a".png', "<b>,\n\r.png", os.fsdecode(b"caf\xe9.png")]
SCENES = [draw_crowd(128, 64, seed) for seed in range(12)]


def write_video(path, images, rotation=0, **options):
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream("h264", rate=4, options={"g": "4", "crf": "10"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())
    return path


def parse_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def keep_lines(path, line_count):
    lines = Path(path).read_bytes().splitlines(keepends=True)
    Path(path).write_bytes(b"".join(lines[:line_count]))


def read_files(directory):
    """Map the relative path of each file that is not hidden to its content."""
    paths = map(Path, walk_directory(directory))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def save_oriented(path, upright, orientation):
    """Store `upright` so that the EXIF `orientation` restores it."""
    image = Image.fromarray(upright)
    image.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image).save(path, exif=exif, quality=95)
