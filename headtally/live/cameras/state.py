"""The conversion of one camera's frames to rows, and its latest results."""

from __future__ import annotations

import logging
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from headtally.errors import InputError
from headtally.geometry.zones import Zone
from headtally.live.batching import Batcher
from headtally.live.cameras.faults import CameraFaultError, FaultDetector, FaultKind
from headtally.live.cameras.reuse import ChangeDetector
from headtally.live.cameras.thumbnails import Thumbnails
from headtally.live.config import Camera, Setup
from headtally.live.models import ModelInfo
from headtally.media.images import Pixels
from headtally.output.rows import Row, build_row
from headtally.results import Result
from headtally.runtime.counter import Counter, CountOptions

HISTORY_LENGTH = 600
"""The number of counts kept per camera for the page."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CountSettings:
    """Everything besides the pixels that a count depends on."""

    counter: Counter
    options: CountOptions


@dataclass(eq=False)
class Observation:
    """A frame or a fault from which a row will be built."""

    time: float
    """Seconds on the camera's clock: `time.monotonic`, or the position in a recording."""
    pixels: Pixels | None = None
    future: Future[Result] | None = None
    settings: CountSettings | None = None
    """Set if the frame must be counted. Otherwise `future` is that of an earlier frame."""
    fault: FaultKind | None = None
    error: str | None = None

    @classmethod
    def from_error(cls, error: Exception, time: float, pixels: Pixels | None = None) -> Observation:
        if isinstance(error, CameraFaultError):
            return cls(time, pixels, fault=error.kind, error=str(error))
        if isinstance(error, InputError):
            return cls(time, pixels, fault="damaged", error=str(error))
        return cls(time, pixels, fault="failed", error=f"counting failed: {error}")

    def submit(self, batcher: Batcher) -> None:
        if self.settings is not None:
            assert self.pixels is not None
            counter, options = self.settings.counter, self.settings.options
            batcher.submit(
                self.pixels, urgent=True, options=options, counter=counter, future=self.future
            )

    def wait_for_result(self) -> Result:
        if self.future is None:
            return Result(None, error=self.error)
        try:
            result = self.future.result()
        except Exception as error:  # without a row, a failed camera would look alert-free
            result = Result(None, error=f"counting failed: {error}")
        self.fault = None if result.error is None else "failed"
        return result


class CameraState:
    """Frames must be inspected by one thread at a time. Any thread may read the attributes."""

    camera: Camera
    setup: Setup
    model: ModelInfo

    def __init__(self) -> None:
        self.row: Row | None = None
        self.image: Pixels | None = None
        self.counted_frame: tuple[Pixels, Result] | None = None
        """`image` with its result, if the last row has a count."""
        self.frame_time: float | None = None
        """When the last frame arrived, in Unix seconds."""
        self.fault: FaultKind | None = None
        self.history: deque[float | None] = deque(maxlen=HISTORY_LENGTH)
        self.row_count = self.reused_count = self.missed_count = 0
        self._frame_shape: tuple[int, ...] = ()
        self._fault_detector = FaultDetector(0, 0)
        self._reusable: tuple[CountSettings, ChangeDetector, Future[Result] | None] | None = None

    @property
    def zones(self) -> tuple[Zone, ...]:
        return self.setup.zones

    @property
    def batch_key(self) -> tuple[int, tuple[int, ...]]:
        """Equal for the cameras whose frames can share a batch."""
        return id(self._settings.counter), self._frame_shape

    def configure(
        self, camera: Camera, setup: Setup, model: ModelInfo, counter: Counter, confidence: bool
    ) -> None:
        """Apply the settings from the next frame on."""
        masks = tuple(mask.polygon for mask in setup.masks)
        self._settings = CountSettings(counter, CountOptions(confidence=confidence, masks=masks))
        self._fault_detector.set_thresholds(
            camera.frozen_after, camera.min_detail, camera.moved_after
        )
        self.camera, self.setup, self.model = camera, setup, model

    def accept_view(self) -> None:
        self._fault_detector.accept_view()

    def inspect_frame(self, pixels: Pixels, time: float) -> Observation:
        """Decide whether the frame is faulty, repeats the last counted one, or must be counted."""
        settings, self._frame_shape = self._settings, pixels.shape
        try:
            thumbnails = Thumbnails(pixels)
            self._fault_detector.check_frame(thumbnails, time)
        except Exception as error:
            return Observation.from_error(error, time, pixels)
        if not self.camera.reuse:
            return Observation(time, pixels, Future(), settings)
        previous_settings, detector, future = self._reusable or (None, None, None)
        if detector is None or previous_settings != settings:
            detector = ChangeDetector(settings.options.masks, settings.counter.scale)
        if not detector.detect_change(thumbnails, time):
            self.reused_count += 1
            return Observation(time, pixels, future)
        self._reusable = settings, detector, (future := Future())
        return Observation(time, pixels, future, settings)

    def record_row(
        self, observation: Observation, result: Result, timestamp: float, fields: Row
    ) -> Row:
        """Build the row of the Unix time `timestamp`, with the additional `fields`."""
        name, previous_error = self.camera.name, self.row["error"] if self.row else None
        time = datetime.fromtimestamp(timestamp, timezone.utc).isoformat(timespec="milliseconds")
        confidence = self._settings.options.confidence
        counts = build_row(replace(result, source=name), self.zones, confidence=confidence)
        row = {"type": "count", "time": time, **counts, **fields}
        if observation.fault == "failed":
            self._reusable = None
        if observation.pixels is not None:
            self.frame_time = timestamp
        self.row, self.fault, self.row_count = row, observation.fault, self.row_count + 1
        self.history.append(row["count"])
        if result.error != previous_error:
            _log.info("%s: %s", name, result.error or "counting again")
        return row
