"""Counts live cameras, each at its own interval, and in batches where the backend has them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from headtally.live.batching import Batcher
from headtally.live.cameras.feed import Feed
from headtally.live.cameras.schedule import Schedule
from headtally.live.cameras.state import CameraState, Observation
from headtally.live.config import Camera
from headtally.output.rows import Row
from headtally.results import Result

Publisher: TypeAlias = Callable[[CameraState, Observation, Result, float, Row], None]

_FEED_SETTINGS = (
    *("url", "gstreamer", "username", "password", "options", "ca_file", "tls_verify"),
    *("aspect", "timeout", "every"),
)

_log = logging.getLogger(__name__)


class _Connection:
    def __init__(self, state: CameraState, first_due: float) -> None:
        self.state, self.camera, self.feed = state, state.camera, Feed(state.camera)
        self.schedule = Schedule(self.feed, first_due)
        self.feed.start(first_due)

    def matches(self, camera: Camera) -> bool:
        return all(getattr(camera, key) == getattr(self.camera, key) for key in _FEED_SETTINGS)


class Scheduler:
    def __init__(self, batcher: Batcher, publish: Publisher) -> None:
        self._batcher, self._publish = batcher, publish
        counter = batcher.counter
        # On a CPU, cameras are staggered so that they seldom queue. A GPU takes them together.
        self._group_size = counter.estimator.images_per_batch if counter.backend.batch_pixels else 1
        # Cameras queue here, so that each takes its frame only when the model is available.
        self._executor = ThreadPoolExecutor(batcher.worker_count, "headtally-camera")
        self._decoders = ThreadPoolExecutor(batcher.worker_count, "headtally-decoder")
        self._condition = threading.Condition()
        self._states: Sequence[CameraState] = ()
        self._connections: dict[str, _Connection] = {}
        self._busy_states: set[CameraState] = set()
        self._origin: float | None = None
        self._is_stopped = False
        self._thread = threading.Thread(target=self._dispatch_due_cameras, daemon=True)

    def set_cameras(self, states: Sequence[CameraState]) -> None:
        """A camera keeps its connection unless its source has changed."""
        with self._condition:
            self._states = states
            if self._origin is not None and not self._is_stopped:
                self._update_connections(self._origin)
                self._condition.notify()

    def get_connection_count(self, name: str) -> int:
        connection = self._connections.get(name)
        return connection.feed.connection_count if connection else 0

    def start(self) -> None:
        self._origin = time.monotonic()
        self.set_cameras(self._states)
        self._thread.start()

    def stop(self) -> None:
        """Return once the last row is published."""
        with self._condition:
            self._is_stopped = True
            self._condition.notify()
        for connection in self._connections.values():
            connection.feed.stop()
        self._thread.join()
        self._executor.shutdown(cancel_futures=True)
        self._decoders.shutdown()
        deadline = time.monotonic() + 1  # for the feeds to close their connections
        for connection in self._connections.values():
            connection.feed.join(deadline)

    def _update_connections(self, origin: float) -> None:
        previous_connections, connections = dict(self._connections), {}
        now = time.monotonic()
        for index, state in enumerate(self._states):
            camera, connection = state.camera, previous_connections.get(state.camera.name)
            if connection and connection.state is state and connection.matches(camera):
                connections[camera.name] = previous_connections.pop(camera.name)
                continue
            if connection and (camera.url, camera.gstreamer) != (
                connection.camera.url,
                connection.camera.gstreamer,
            ):
                state.accept_view()
            period = min(camera.every, 1)
            phase = period * index / len(self._states) if self._group_size == 1 else 0
            first_due = now - (now - origin) % period + phase
            connections[camera.name] = _Connection(state, first_due)
        for connection in previous_connections.values():
            connection.feed.stop()
        self._connections = connections

    def _dispatch_due_cameras(self) -> None:
        with self._condition:
            while not self._is_stopped:
                now = time.monotonic()
                delays = {
                    connection: connection.schedule.get_delay(now)
                    for connection in self._connections.values()
                    if connection.state not in self._busy_states
                }
                due = [connection for connection, delay in delays.items() if delay <= 0]
                if self._group_size > 1 and any(
                    delay > 0 and connection.schedule.is_just_due(now)
                    for connection, delay in delays.items()
                ):
                    due = []
                due.sort(key=lambda connection: connection.state.batch_key)
                self._busy_states.update(connection.state for connection in due)
                for start in range(0, len(due), self._group_size):
                    self._executor.submit(self._count_group, due[start : start + self._group_size])
                self._condition.wait(min((d for d in delays.values() if d > 0), default=None))

    def _count_group(self, connections: list[_Connection]) -> None:
        try:
            map_frames = self._decoders.map if len(connections) > 1 else map
            observations = list(map_frames(_observe_camera, connections))
            with self._batcher.pause():
                for each in filter(None, observations):
                    each.submit(self._batcher)
            for connection, observation in zip(connections, observations, strict=True):
                self._finish_row(connection, observation)
        finally:
            with self._condition:
                self._busy_states.difference_update(each.state for each in connections)
                self._condition.notify()

    def _finish_row(self, connection: _Connection, observation: Observation | None) -> None:
        state = connection.state
        if observation is None:
            connection.schedule.postpone(time.monotonic())
            return
        result, now = observation.wait_for_result(), time.monotonic()
        is_dead, delay = observation.fault == "dead", now - observation.time
        state.missed_count += connection.schedule.record_row(state.camera, now, is_dead)
        fields = {"delay": None if result.count is None else round(delay, 3)}
        try:
            self._publish(state, observation, result, time.time() - delay, fields)
        except Exception as error:  # the executor would hide it
            _log.error("%s: cannot publish a row: %r", state.camera.name, error)


def _observe_camera(connection: _Connection) -> Observation | None:
    """Return None if there is no new frame."""
    try:
        if (frame := connection.feed.get_latest_frame()) is None:
            return None
        return connection.state.inspect_frame(frame.pixels, frame.arrival_time)
    except Exception as error:
        return Observation.from_error(error, time.monotonic())
