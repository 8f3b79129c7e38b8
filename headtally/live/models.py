"""The counters that a configuration needs. Each model is loaded once, whatever its scales."""

from __future__ import annotations

from dataclasses import dataclass

from headtally.live.config import Camera, Config, redact_urls
from headtally.modelcard import open_model
from headtally.runtime.counter import Counter
from headtally.runtime.loading import load


@dataclass(frozen=True)
class ModelInfo:
    name: str
    """A shipped model's name, or a model directory."""
    backend: str
    precision: str
    scale: float

    def __str__(self) -> str:
        scale = "" if self.scale == 1 else f" at scale {self.scale:g}"
        return f"{self.name} on {self.backend} in {self.precision}{scale}"


class Models:
    @redact_urls()
    def __init__(self, config: Config, previous: Models | None = None) -> None:
        """Load every model of `config`, except those that `previous` has loaded unchanged."""
        self._config = config
        self._loaded: dict[tuple[object, ...], Counter] = {}
        self._counters: dict[tuple[str, float], Counter] = {}
        keys = [self._get_key(camera) for camera in config.cameras]
        # Only uploads use the top-level model if every camera has its own.
        default_key = (config.model, config.scale) if config.web else keys[0]
        for model, scale in dict.fromkeys([default_key, *keys]):
            counter = self._load_model(model, previous._loaded if previous else {})
            self._counters[model, scale] = counter.with_scale(scale)
        self.default_counter = self._counters[default_key]

    def get_counter(self, camera: Camera) -> Counter:
        return self._counters[self._get_key(camera)]

    def get_info(self, camera: Camera) -> ModelInfo:
        (model, scale), backend = self._get_key(camera), self.get_counter(camera).backend
        return ModelInfo(model, backend.name, backend.precision, scale)

    def describe_cameras(self) -> list[str]:
        """Return a line for each model in use, with its cameras."""
        names: dict[ModelInfo, list[str]] = {}
        for camera in self._config.cameras:
            names.setdefault(self.get_info(camera), []).append(camera.name)
        lines = [f"{info}: {', '.join(cameras)}" for info, cameras in names.items()]
        backend = self.default_counter.backend
        if backend.name == "tensorrt" and not backend.batch_pixels and self._config.cameras[1:]:
            lines.append("to count cameras in batches, run `headtally compile` with their --size")
        return lines

    def _get_key(self, camera: Camera) -> tuple[str, float]:
        return camera.model or self._config.model, camera.scale or self._config.scale

    def _load_model(self, model: str, reusable: dict[tuple[object, ...], Counter]) -> Counter:
        config = self._config
        # The card has the hashes, so a model that was retrained into its directory is reloaded.
        key = model, repr(open_model(model).card), config.backend, config.precision, config.verify
        if key not in self._loaded:
            self._loaded[key] = reusable.get(key) or load(
                model, backend=config.backend, precision=config.precision, verify=config.verify
            )
        return self._loaded[key]
