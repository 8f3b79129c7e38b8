"""Real cameras on loopback: MediaMTX, fed by ffmpeg. For the live benchmarks and tests."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from headtally.errors import HeadtallyError
from headtally.media.images import Pixels

T = TypeVar("T")

_TOOLS_DIRECTORY = Path(__file__).parents[1] / ".tools" / "bin"


def find_program(name: str) -> str:
    path = shutil.which(
        name, path=os.pathsep.join([str(_TOOLS_DIRECTORY), os.environ["PATH"], "/usr/sbin"])
    )
    if path is None:
        raise HeadtallyError(f"{name} is not installed; .ci/live installs it")
    return path


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def wait_until(condition: Callable[[], T | None], timeout: float = 90) -> T:
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was not met within {timeout:g} s")
        time.sleep(0.05)
    return result


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_process(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_rtsp_server(
    directory: Path, port: int, credentials: tuple[str, str] = ("any", ""), **overrides: object
) -> Iterator[subprocess.Popen[Any]]:
    """Start MediaMTX. Publishing is open, and reading requires `credentials`.

    `overrides` are further keys of its configuration file.
    """
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "logLevel": "error",
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": credentials[0], "pass": credentials[1], "permissions": [{"action": "read"}]},
        ],
        "paths": {"all_others": {}},
    }
    (directory / "mediamtx.yml").write_text(json.dumps(settings | overrides))
    with start_process(
        [find_program("mediamtx"), directory / "mediamtx.yml"], cwd=directory
    ) as server:
        wait_until(lambda: is_listening(port))
        yield server


def publish_clip(clip: Path, url: str) -> Any:
    """Return a context that streams `clip` in a loop, in real time and without re-encoding."""
    source = ["-re", "-stream_loop", "-1", "-i", clip]
    target = ["-c", "copy", "-f", "rtsp", "-rtsp_transport", "tcp", url]
    return start_process([find_program("ffmpeg"), "-loglevel", "fatal", *source, *target])


def generate_panning_frames(image: Pixels, frame_count: int) -> Iterator[Pixels]:
    """Every pixel moves in every frame, which is harder to decode than a fixed camera's view."""
    return (np.roll(image, index, axis=1) for index in range(frame_count))


def encode_clip(clip: Path, images: Iterable[Pixels], rate: int, *options: object) -> Path:
    """H.264 as cameras send it: no B-frames, and a key frame every two seconds."""
    first = next(images := iter(images))
    size = f"{first.shape[1]}x{first.shape[0]}"
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", rate, "-i", "-"]
    codec = ["-c:v", "libx264", "-preset", "veryfast", "-pix_fmt", "yuv420p", "-bf", 0]
    command = [
        find_program("ffmpeg"),
        "-loglevel",
        "error",
        *source,
        *codec,
        "-g",
        2 * rate,
        *options,
    ]
    with subprocess.Popen([*map(str, command), clip], stdin=subprocess.PIPE) as ffmpeg:
        assert ffmpeg.stdin is not None
        ffmpeg.stdin.write(first.tobytes())
        ffmpeg.stdin.writelines(image.tobytes() for image in images)
    if ffmpeg.returncode:
        raise HeadtallyError(f"ffmpeg could not write {clip}")
    return clip
