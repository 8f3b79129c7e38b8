"""The cameras of one configuration, with their alerts, sinks and history."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from headtally.geometry.zones import Zone
from headtally.history.records import CameraRecord, Threshold
from headtally.history.writer import HistoryWriter
from headtally.live.alerts.dispatcher import Dispatcher
from headtally.live.batching import Batcher
from headtally.live.cameras.scheduler import Scheduler
from headtally.live.cameras.state import CameraState, Observation
from headtally.live.config import Config, SetupStore, UnknownCameraError
from headtally.live.models import Models
from headtally.output.rows import Row
from headtally.results import Result

__all__ = ["CameraState", "Watcher", "get_state_directory"]

FLUSH_SECONDS = 5.0

_log = logging.getLogger(__name__)


class Watcher:
    """Thread-safe. Nothing is stored unless `config.history.path` is set, as `read_config` does."""

    def __init__(self, config: Config, setups: SetupStore, models: Models) -> None:
        self.batcher = Batcher(models.default_counter)
        self.config, self._setups, self._models = _merge_alerts(config, setups), setups, models
        self.camera_states: list[CameraState] = []
        """Replaced as a whole on a reload."""
        self._lock = threading.RLock()  # serialises the changes of configuration
        self._scheduler = Scheduler(self.batcher, self.publish_row)
        settings = config.history
        is_stored = settings.enabled and settings.path
        self.history = HistoryWriter(Path(settings.path or ""), settings) if is_stored else None
        self.dispatcher = Dispatcher(
            self.config,
            _get_zones(setups),
            get_state_directory(config),
            store_alert=self.history.store_alert if self.history else None,
        )
        self._apply_configuration()

    @property
    def events(self) -> deque[Row]:
        return self.dispatcher.events

    def run(self, wait: Callable[[], object]) -> None:
        """Count the live cameras until `wait` returns, then close."""
        self._scheduler.start()
        try:
            wait()
        finally:
            self._scheduler.stop()
            self.close()

    def close(self) -> None:
        """Flush the sinks and the history."""
        self.dispatcher.close(time.monotonic() + FLUSH_SECONDS)
        if self.history:
            self.history.close()

    def reload(self, read_config: Callable[[], tuple[Config, SetupStore]]) -> None:
        """Apply what `read_config` returns. After a `HeadtallyError`, nothing has changed."""
        with self._lock:  # so that no edit is stored after the edits have been read
            config, setups = read_config()
            models = Models(config, self._models)
            config = _merge_alerts(config, setups)
            self.dispatcher.reconfigure(config, _get_zones(setups))
            self.config, self._setups, self._models = config, setups, models
            self.batcher.counter = models.default_counter
            self._apply_configuration()
        for line in models.describe_cameras():
            _log.info("%s", line)

    def reopen_log(self) -> None:
        with self._lock:
            self.dispatcher.reconfigure(self.config, _get_zones(self._setups))

    def get_setup(self, name: str) -> dict[str, Any]:
        """Return the camera's zones, masks and alerts as JSON values."""
        return self._setups.describe_setup(name)

    def replace_setup(self, name: str, values: object) -> dict[str, Any]:
        """Validate, store and apply the sections in `values`. An error changes nothing."""
        with self._lock:
            self._setups.replace_setup(name, values)
            self.config = _merge_alerts(self.config, self._setups)
            self.dispatcher.update_alerts(self.config, _get_zones(self._setups))
            self._apply_configuration()
            _log.info("%s: its setup was edited", name)
            return self.get_setup(name)

    def accept_view(self, name: str) -> None:
        """Take the camera's current view as the one from which it must not be turned away."""
        for state in self.camera_states:
            if state.camera.name == name:
                return state.accept_view()
        raise UnknownCameraError(f"no camera is called {name[:100]!r}")

    def get_connection_count(self, name: str) -> int:
        return self._scheduler.get_connection_count(name)

    def publish_row(
        self,
        state: CameraState,
        observation: Observation,
        result: Result,
        timestamp: float,
        fields: Row,
    ) -> None:
        """Send the row of the Unix time `timestamp` to the page, the history and the sinks."""
        row, pixels = state.record_row(observation, result, timestamp, fields), observation.pixels
        if not (self.config.web and self.config.web.pictures):
            state.image = state.counted_frame = None
        elif pixels is None:
            state.counted_frame = None
        else:
            state.image = pixels
            state.counted_frame = None if result.count is None else (pixels, result)
        if self.history:
            self.history.add_row(row, result, pixels)
        self.dispatcher.publish(row, observation.time, pixels)

    def _apply_configuration(self) -> None:
        self._setups.archive_superseded_edits()
        previous_states = {state.camera.name: state for state in self.camera_states}
        states = []
        for camera in self.config.cameras:
            state = previous_states.get(camera.name) or CameraState()
            state.configure(
                camera,
                self._setups.setups[camera.name],
                self._models.get_info(camera),
                self._models.get_counter(camera),
                self.config.confidence if camera.confidence is None else camera.confidence,
            )
            states.append(state)
        self.camera_states = states
        if self.history:
            self.history.set_cameras(list(map(_build_camera_record, states)))
        self._scheduler.set_cameras(states)


def get_state_directory(config: Config) -> Path | None:
    """Return the directory of the history, which also has the alerts' state and the edits."""
    return Path(config.history.path).parent if config.history.path else None


def _merge_alerts(config: Config, setups: SetupStore) -> Config:
    cameras = (replace(each, alerts=setups.setups[each.name].alerts) for each in config.cameras)
    return replace(config, cameras=tuple(cameras))


def _get_zones(setups: SetupStore) -> dict[str, tuple[Zone, ...]]:
    return {name: setup.zones for name, setup in setups.setups.items()}


def _build_camera_record(state: CameraState) -> CameraRecord:
    thresholds = tuple(
        Threshold(name=rule.label, zone=rule.zone, on=rule.on, above=rule.above, below=rule.below)
        for rule in state.camera.alerts
    )
    return CameraRecord(
        state.camera.name, state.camera.every, zones=state.zones, thresholds=thresholds
    )
