"""Reads `cameras.toml`, and validates it completely before any of it takes effect.

No error message includes a URL, a pipeline or a header, because each may contain a password.
"""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from headtally.errors import HeadtallyError
from headtally.geometry.zones import read_zones
from headtally.history.settings import get_database_path
from headtally.live.alerts.settings import JsonLinesConfig, MqttConfig, WebhookConfig
from headtally.live.config.edits import EDITS_FILE_NAME, SetupStore
from headtally.live.config.settings import Camera, Config
from headtally.live.config.setups import Setup
from headtally.settings import build_settings, read_toml

_TlsSettings = TypeVar("_TlsSettings", Camera, MqttConfig, WebhookConfig)

_SECRET_TABLE_KEYS = ("headers", "options")
_SECRET_KEYS = ("url", "gstreamer", "username", "password", *_SECRET_TABLE_KEYS)
_VARIABLE_PATTERN = r"\$\{(\w+)\}"
# A path has one slash after the scheme, because `Path` collapses the two.
_URL_PATTERN = re.compile(r"(?:\w{2,}://?)?[^\s:/'\"]*:(?!//,)\S+@\S*|\w{2,}://?[^\s,/]\S*")


@contextmanager
def redact_urls() -> Iterator[None]:
    """Remove URLs and `user:password@host` from an error, whichever setting they were put in."""
    try:
        yield
    except HeadtallyError as error:
        raise HeadtallyError(_URL_PATTERN.sub("<URL>", str(error))) from None


@redact_urls()
def read_config(path: Path) -> tuple[Config, SetupStore]:
    """Return the settings, and each camera's setup with the page's edits. Writes nothing."""
    config = build_settings(Config, expand_variables(read_toml(path), path), str(path))
    directory = path.parent
    setups = {
        camera.name: Setup(
            read_zones(directory / camera.zones) if camera.zones else (),
            read_zones(directory / camera.masks) if camera.masks else (),
            camera.alerts,
        )
        for camera in config.cameras
    }
    database_path = get_database_path(path, config.history)
    config = replace(
        config,
        cameras=tuple(_resolve_camera(camera, path) for camera in config.cameras),
        model=_resolve_model(config.model, directory),
        mqtt=config.mqtt and _resolve_ca_file(config.mqtt, directory),
        webhook=config.webhook and _resolve_ca_file(config.webhook, directory),
        history=replace(config.history, path=str(database_path)),
    )
    if config.jsonl and config.jsonl.path != "-":
        config = replace(config, jsonl=JsonLinesConfig(str(directory / config.jsonl.path)))
    if not (config.jsonl or config.mqtt or config.webhook):
        config = replace(config, jsonl=JsonLinesConfig())
    return config, SetupStore(setups, database_path.with_name(EDITS_FILE_NAME), str(path))


def _resolve_camera(camera: Camera, path: Path) -> Camera:
    camera, location = _resolve_ca_file(camera, path.parent), f"{path}: camera {camera.name!r}"
    if camera.ca_file is not None:
        try:
            ssl.create_default_context(cafile=camera.ca_file)
        except OSError as error:
            reason = "it has no PEM certificate" if isinstance(error, ssl.SSLError) else None
            raise HeadtallyError(
                f"{location}: cannot read ca_file {camera.ca_file}: {reason or error.strerror}"
            ) from error
    if camera.url and camera.is_recording:
        if not os.path.isfile(recording := path.parent / camera.url):
            raise HeadtallyError(f"{location}: url is neither a camera's address nor a file")
        camera = replace(camera, url=str(recording))
    return replace(camera, model=camera.model and _resolve_model(camera.model, path.parent))


def _resolve_model(model: str, directory: Path) -> str:
    """A model directory next to the file takes precedence over a shipped model of its name."""
    is_directory = (directory / model / "model.json").is_file()
    return os.path.abspath(directory / model) if is_directory else model


def _resolve_ca_file(settings: _TlsSettings, directory: Path) -> _TlsSettings:
    if settings.ca_file is None:
        return settings
    return replace(settings, ca_file=str(directory / settings.ca_file))


def expand_variables(value: Any, path: Path, key: str = "") -> Any:
    """Replace each `${NAME}` in the strings of `value` with that environment variable.

    Also checks the type of each secret, because `build_settings` would quote an invalid one.
    """

    def get_variable(match: re.Match[str]) -> str:
        if match[1] in os.environ:
            return os.environ[match[1]]
        if key in _SECRET_KEYS and not match[1].isupper():  # it may be part of a literal password
            raise HeadtallyError(
                f"{path}: {key} uses a ${{...}} that is not set in the environment"
            )
        raise HeadtallyError(f"{path} uses {match[0]}, which is not set in the environment")

    if key in _SECRET_TABLE_KEYS:
        if not isinstance(value, dict) or not all(isinstance(v, str) for v in value.values()):
            raise HeadtallyError(f"{path}: {key} must be a table of text in quotes")
        return {name: re.sub(_VARIABLE_PATTERN, get_variable, text) for name, text in value.items()}
    if key in _SECRET_KEYS and not isinstance(value, str):
        raise HeadtallyError(f"{path}: {key} must be text in quotes")
    if isinstance(value, dict):
        return {name: expand_variables(item, path, name) for name, item in value.items()}
    if isinstance(value, list):
        return [expand_variables(item, path) for item in value]
    return re.sub(_VARIABLE_PATTERN, get_variable, value) if isinstance(value, str) else value
