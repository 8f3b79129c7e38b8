"""The page's edits, which are stored apart from `cameras.toml` and merged with it.

Each edit replaces one section of one camera, and records what the file had there at the time.
Once the file has anything else there, it was changed later, and the edit no longer applies.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from headtally.errors import HeadtallyError
from headtally.files import write_file
from headtally.live.config.setups import (
    SECTIONS,
    Setup,
    SetupError,
    parse_section,
    serialize_section,
)
from headtally.settings import build_settings

EDITS_FILE_NAME = "edits.json"

_log = logging.getLogger(__name__)


class UnknownCameraError(HeadtallyError):
    pass


class StaleRevisionError(HeadtallyError):
    """The setup has changed since the editor read it."""


@dataclass(frozen=True)
class _Edit:
    base: Any
    """The section in `cameras.toml` when the edit was made."""
    value: Any


_Edits: TypeAlias = dict[str, dict[str, _Edit]]  # by camera, then by section


@dataclass(frozen=True)
class _EditsFile:
    format: Literal[1]
    cameras: dict[str, dict[str, _Edit]]


class SetupStore:
    """Each camera's effective setup. Not thread-safe. Without a `path`, edits are not stored."""

    def __init__(
        self, configured: Mapping[str, Setup], path: Path | None = None, location: str = "settings"
    ) -> None:
        """`configured` has the setups of the file at `location`."""
        self._configured, self._path = configured, path
        self._edits = self._read_edits()
        self._superseded: _Edits = {}
        self.setups = {name: self._merge_edits(name, location) for name in configured}

    def describe_setup(self, name: str) -> dict[str, Any]:
        """Return the setup as JSON values, with its `revision` and its `edited` sections."""
        if name not in self.setups:
            raise UnknownCameraError(f"no camera is called {name[:100]!r}")
        sections = {key: serialize_section(getattr(self.setups[name], key)) for key in SECTIONS}
        revision = hashlib.sha256(json.dumps(sections).encode()).hexdigest()[:16]
        edited = [section for section in SECTIONS if section in self._edits.get(name, {})]
        return {"revision": revision, **sections, "edited": edited}

    def replace_setup(self, name: str, values: object) -> None:
        """Validate and store the sections in the parsed JSON `values`. An error changes nothing."""
        description = self.describe_setup(name)
        if not isinstance(values, dict) or not values.keys() <= description.keys():
            raise SetupError("the setup must be an object with any of zones, masks and alerts")
        if values.get("revision", description["revision"]) != description["revision"]:
            raise StaleRevisionError("this camera's setup was changed elsewhere in the meantime")
        sections = {key: parse_section(key, values[key]) for key in SECTIONS if key in values}
        setup = replace(self.setups[name], **sections)
        setup.check_references("the camera")
        camera_edits = {
            section: _Edit(serialize_section(base), serialize_section(getattr(setup, section)))
            for section in SECTIONS
            if (base := getattr(self._configured[name], section)) != getattr(setup, section)
        }
        edits = self._edits | {name: camera_edits}
        if self._path is not None:
            _write_edits(self._path, edits)
        self._edits, self.setups = edits, self.setups | {name: setup}

    def detach_file(self) -> None:
        """Keep further changes in memory only."""
        self._path = None

    def archive_superseded_edits(self) -> None:
        """Move them to another file, so that they do not return if `cameras.toml` is reverted."""
        if not self._superseded or self._path is None:
            return
        archive = self._path.with_suffix(".superseded.json")
        for name, sections in self._superseded.items():
            message = "%s: the file's %s changed, and replace the page's, which are now in %s"
            _log.warning(message, name, " and ".join(sections), archive)
        try:
            _write_edits(archive, self._superseded)
            _write_edits(self._path, self._edits)
        except HeadtallyError as error:
            _log.warning("%s", error)
        self._superseded = {}

    def _read_edits(self) -> _Edits:
        if self._path is None:
            return {}
        try:
            values = json.loads(self._path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise HeadtallyError(
                f"cannot read the page's edits in {self._path}: {reason}; repair or delete the file"
            ) from error
        return build_settings(_EditsFile, values, str(self._path)).cameras

    def _merge_edits(self, name: str, location: str) -> Setup:
        setup, edits = self._configured[name], self._edits.get(name, {})
        subject = f"{location}: camera {name!r}"
        for section in (section for section in SECTIONS if section in edits):
            if serialize_section(getattr(setup, section)) != edits[section].base:
                self._superseded.setdefault(name, {})[section] = edits.pop(section)
                continue
            try:
                setup = replace(setup, **{section: parse_section(section, edits[section].value)})
            except SetupError as error:
                raise HeadtallyError(f"{self._path}: camera {name!r}: {error}") from error
        if edits:
            subject += f", with the {' and '.join(edits)} that the page stored in {self._path},"
        setup.check_references(subject)
        return setup


def _write_edits(path: Path, edits: _Edits) -> None:
    cameras = {
        name: {section: vars(edit) for section, edit in sections.items()}
        for name, sections in edits.items()
        if sections
    }
    try:
        write_file(path, json.dumps({"format": 1, "cameras": cameras}, indent=1) + "\n")
    except OSError as error:
        raise HeadtallyError(f"cannot store the edits in {path}: {error.strerror}") from error
