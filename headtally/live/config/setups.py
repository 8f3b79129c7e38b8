"""A camera's setup: the part of its configuration that the page can edit."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from headtally.errors import HeadtallyError
from headtally.geometry.zones import MAX_ZONES, Zone, check_distinct
from headtally.live.alerts.settings import AlertRule
from headtally.settings import build_settings

SECTIONS: dict[str, Any] = {"zones": Zone, "masks": Zone, "alerts": AlertRule}
"""The fields of `Setup`, with the type of their items."""


class SetupError(HeadtallyError):
    """An invalid setup. `section` and `index` locate the cause, where it has a location."""

    def __init__(self, message: str, section: str | None = None, index: int | None = None) -> None:
        super().__init__(message)
        self.section, self.index = section, index


@dataclass(frozen=True)
class Setup:
    zones: tuple[Zone, ...] = ()
    masks: tuple[Zone, ...] = ()
    """Polygons in which nothing is counted."""
    alerts: tuple[AlertRule, ...] = ()

    def check_references(self, subject: str) -> None:
        """Raise `SetupError` if an alert needs a zone or an area that the setup lacks."""
        areas = {zone.name: zone.area_m2 for zone in self.zones}
        for index, rule in enumerate(self.alerts):
            if rule.zone is not None and rule.zone not in areas:
                known = ", ".join(map(repr, areas)) or "no zones"
                message = f"{subject} has an alert on the zone {rule.zone!r}; it has {known}"
                raise SetupError(message, "alerts", index)
            if rule.on == "density" and not areas.get(rule.zone or ""):
                message = f"{subject}: an alert on density needs a zone that has an area_m2"
                raise SetupError(message, "alerts", index)


def parse_section(section: str, values: object) -> tuple[Any, ...]:
    """Build the items of one of `SECTIONS` from parsed JSON, or raise `SetupError`."""
    if not isinstance(values, list) or len(values) > MAX_ZONES:
        raise SetupError(f"{section} must be a list of at most {MAX_ZONES} items", section)
    items = []
    for index, entry in enumerate(values):
        try:
            items.append(build_settings(SECTIONS[section], entry, f"{section[:-1]} {index + 1}"))
            check_distinct((i.label if section == "alerts" else i.name for i in items), section)
        except (HeadtallyError, ValueError) as error:
            raise SetupError(str(error), section, index) from None
    return tuple(items)


def serialize_section(items: tuple[Any, ...]) -> list[dict[str, Any]]:
    """The inverse of `parse_section`."""
    return [
        {
            key: [list(corner) for corner in value] if key == "polygon" else value
            for key, value in asdict(item).items()
            if value is not None
        }
        for item in items
    ]
