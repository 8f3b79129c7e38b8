"""Video files as cameras, counted as fast as the machine allows and timed by the recording."""

from __future__ import annotations

import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from heapq import merge
from pathlib import Path

from headtally.errors import HeadtallyError, InputError
from headtally.history.times import MAX_DAYS, get_time_zone
from headtally.live.alerts.settings import JsonLinesConfig
from headtally.live.cameras.faults import CameraFaultError
from headtally.live.cameras.state import CameraState, Observation
from headtally.live.config import Config
from headtally.live.watcher import Watcher, get_state_directory
from headtally.media.capture_times import read_capture_time
from headtally.media.discovery import is_video
from headtally.media.video import read_frames

_MAX_QUEUED_ROWS = 200


def select_recording(config: Config, recording: Path, camera_name: str | None) -> Config:
    """Return `config` with only one camera, whose source is `recording`."""
    cameras = [camera for camera in config.cameras if camera_name in (None, camera.name)]
    if len(cameras) != 1:
        names = ", ".join(repr(camera.name) for camera in config.cameras)
        raise HeadtallyError(f"--replay needs --camera with one of {names}")
    if not (recording.is_file() and is_video(recording.name)):
        raise HeadtallyError(f"--replay needs a video file, and {recording} is none")
    camera = replace(cameras[0], url=str(recording), gstreamer=None, start=None)
    return replace(config, cameras=(camera,))


def disable_sinks(config: Config) -> Config:
    """Return `config` with standard output as its only sink."""
    return replace(config, jsonl=JsonLinesConfig(), mqtt=None, webhook=None, web=None)


def isolate_state(config: Config) -> Config:
    """Return `config` with a new state directory, inside that of the live cameras."""
    parent, history = get_state_directory(config), config.history
    if parent is None or not history.enabled:
        return replace(config, history=replace(history, path=None))
    try:
        parent.mkdir(parents=True, exist_ok=True)
        directory = tempfile.mkdtemp(prefix=time.strftime("replay-%Y%m%d-%H%M%S-"), dir=parent)
    except OSError:  # the rows still go to standard output
        return replace(config, history=replace(history, path=None))
    history = replace(history, raw_days=MAX_DAYS, minute_days=MAX_DAYS, hour_days=MAX_DAYS)
    return replace(config, history=replace(history, path=str(Path(directory, "history.db"))))


def replay_recordings(watcher: Watcher, is_stopped: Callable[[], bool]) -> bool:
    """Publish the rows of every camera in order of time. Return whether all files were complete."""
    origins = {state: _get_origin(state, watcher.config) for state in watcher.camera_states}
    streams = [_observe_recording(state) for state in watcher.camera_states]
    batcher, is_complete = watcher.batcher, True
    max_pending = 2 * batcher.worker_count * batcher.counter.estimator.images_per_batch
    pending: deque[tuple[CameraState, Observation]] = deque()

    def publish_oldest() -> None:
        state, observation = pending.popleft()
        timestamp, fields = origins[state] + observation.time, {"delay": None}
        watcher.publish_row(state, observation, observation.wait_for_result(), timestamp, fields)
        if state.row_count % _MAX_QUEUED_ROWS == 0:
            _wait_for_outputs(watcher, is_stopped)

    for state, observation in merge(*streams, key=lambda item: origins[item[0]] + item[1].time):
        if is_stopped():
            break
        is_complete &= observation.fault != "dead"
        observation.submit(batcher)
        pending.append((state, observation))
        if len(pending) > max_pending:
            publish_oldest()
    while pending:
        publish_oldest()
    for state in watcher.camera_states:
        watcher.dispatcher.end_camera(state.camera.name, "the recording ended")
    _wait_for_outputs(watcher, is_stopped)
    return is_complete


def _get_origin(state: CameraState, config: Config) -> float:
    """Return the Unix time of the recording's first frame."""
    start = state.camera.start_time or read_capture_time(Path(state.camera.url or ""))
    if start is None:
        return time.time()
    return start.replace(tzinfo=start.tzinfo or get_time_zone(config.history.time_zone)).timestamp()


def _observe_recording(state: CameraState) -> Iterator[tuple[CameraState, Observation]]:
    camera, position = state.camera, -state.camera.every
    for frame in read_frames(camera.url or "", camera.every, aspect=camera.display_aspect):
        position = position + camera.every if frame.time is None else frame.time
        if frame.pixels is not None:
            yield state, state.inspect_frame(frame.pixels, position)
        elif frame.time is None:
            error = CameraFaultError("dead", frame.error or "")
            yield state, Observation.from_error(error, position)
        else:
            yield state, Observation.from_error(InputError(frame.error), position)


def _wait_for_outputs(watcher: Watcher, is_stopped: Callable[[], bool]) -> None:
    """A replay outruns its outputs, whose queues drop rows when they are full."""
    if watcher.history:
        watcher.history.flush()
    while not is_stopped() and any(
        sink["queued"] and not sink["error"] for sink in watcher.dispatcher.list_sinks()
    ):
        time.sleep(0.01)
