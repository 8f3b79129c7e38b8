"""Camera inputs: RTSP, HTTP and USB through FFmpeg, and GStreamer through a pipe."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import av
from av.container import InputContainer

from headtally.errors import InputError
from headtally.live.cameras import gstreamer
from headtally.live.cameras.tls import build_tls_options
from headtally.live.config import Camera, find_gstreamer_library

_DEFAULT_OPTIONS = {
    "rtsp_transport": "tcp",  # UDP loses packets on a busy network, which damages frames
    "allowed_media_types": "video",
    "analyzeduration": "500000",  # microseconds
}
_PIPE_SINK = "! videoconvert ! video/x-raw,format=I420 ! y4menc ! fdsink sync=false fd={}"
_SEQUENCE_PATTERN = re.compile(r"http.*[%*?{}[\]].*\.(jpe?g|png|webp|bmp)", re.IGNORECASE)


@contextmanager
def open_camera(camera: Camera) -> Iterator[InputContainer]:
    """Raises FFmpeg's errors, whose text contains the URL and therefore the password."""
    with ExitStack() as stack:
        input_format = "v4l2" if camera.is_device else None
        if camera.gstreamer is not None:
            address = stack.enter_context(_run_pipeline(camera.gstreamer))
            input_format = "yuv4mpegpipe"
        elif _SEQUENCE_PATTERN.fullmatch(address := camera.build_url()):
            # FFmpeg would expand it to a sequence of files. An empty fragment hides the suffix,
            # so that the content decides the format, and is not sent to the camera.
            address += "#"
        timeout = (camera.timeout + 5, camera.timeout)
        options = _DEFAULT_OPTIONS | build_tls_options(camera) | camera.options
        with av.open(address, "r", input_format, options=options, timeout=timeout) as container:
            yield container


@contextmanager
def _run_pipeline(description: str) -> Iterator[str]:
    """Run a GStreamer pipeline and yield the FFmpeg URL of its raw frames."""
    import fcntl

    read_fd, write_fd = os.pipe()
    try:
        os.set_blocking(read_fd, False)  # FFmpeg checks its timeout only between reads
        with suppress(OSError, AttributeError):
            fcntl.fcntl(read_fd, fcntl.F_SETPIPE_SZ, 1 << 20)
        arguments = [*shlex.split(description), *_PIPE_SINK.format(write_fd).split()]
        command = [sys.executable, "-I", "-S", gstreamer.__file__, find_gstreamer_library()]
        devnull = subprocess.DEVNULL  # its messages include the pipeline and any password
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=devnull, stderr=devnull, pass_fds=[write_fd]
            )
        finally:
            os.close(write_fd)
        try:
            assert process.stdin is not None
            with process.stdin:
                process.stdin.write(json.dumps(arguments).encode())
            yield f"pipe:{read_fd}"
        except av.FFmpegError as error:
            raise InputError("the pipeline gives no video; try it in gst-launch-1.0") from error
        finally:
            process.kill()
            process.wait()
    finally:
        os.close(read_fd)
