"""`headtally report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from headtally.cli.terminal import print_status
from headtally.errors import HeadtallyError


def report(
    source: Annotated[
        Path, typer.Argument(help="A cameras.toml, its history.db, or rows that count wrote.")
    ],
    output: Annotated[Path, typer.Option(help="The directory for index.html and the CSV files.")],
    start: Annotated[
        str | None, typer.Option(help="Such as 2027-01-09, 2027-01-09T18:30 or -7d.")
    ] = None,
    end: Annotated[str | None, typer.Option(help="Like --start. A date includes that day.")] = None,
    time_zone: Annotated[
        str | None, typer.Option(help="Such as Europe/Paris. By default the file's or machine's.")
    ] = None,
    camera: Annotated[
        list[str] | None, typer.Option(help="Only this camera. May be repeated.")
    ] = None,
    zone: Annotated[str | None, typer.Option(help="Only the zone with this name.")] = None,
    above: Annotated[
        list[float] | None, typer.Option(help="Add the time above this count. May be repeated.")
    ] = None,
    below: Annotated[
        list[float] | None, typer.Option(help="Add the time below this count. May be repeated.")
    ] = None,
    step: Annotated[int | None, typer.Option(help="Seconds per row of occupancy.csv.")] = None,
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Occupancy report",
    recording_start: Annotated[
        list[str] | None,
        typer.Option(help="For rows: when the video began, as TIME, or NAME=TIME for each."),
    ] = None,
    every: Annotated[
        float | None, typer.Option(help="For rows of still images: the seconds between them.")
    ] = None,
) -> None:
    """Write a report of occupancy over time, as an HTML page and CSV files."""
    from headtally.history.report.building import write_report
    from headtally.history.report.options import ReportOptions

    if source.suffix.lower() == ".toml":
        source, configured_time_zone = _find_database(source)
        time_zone = time_zone or configured_time_zone
    options = ReportOptions(
        title=title,
        start=start,
        end=end,
        time_zone=time_zone,
        step=step,
        cameras=camera or (),
        zone=zone,
        above=above or (),
        below=below or (),
        recording_starts=recording_start or (),
        every=every,
    )
    print_status(f"wrote {write_report(source, output, options)}")


def _find_database(config_path: Path) -> tuple[Path, str | None]:
    """Return the database and the time zone. Only `[history]` is read, so no password is needed."""
    from headtally.history.settings import STATE_VARIABLE, HistoryConfig, get_database_path
    from headtally.live.config.reading import expand_variables
    from headtally.settings import build_settings, read_toml

    table = expand_variables(read_toml(config_path).get("history", {}), config_path)
    settings = build_settings(HistoryConfig, table, f"{config_path}: history")
    path = get_database_path(config_path, settings)
    if not path.is_file() and (replays := sorted(path.parent.glob("replay-*/history.db"))):
        path = replays[-1]
        print_status(f"reading the latest replay, {path}")
    if not path.is_file():
        raise HeadtallyError(
            f"{config_path} has no history in {path} yet. If watch runs under systemd or in an "
            f"image, set {STATE_VARIABLE}=/var/lib/headtally, or give the database as the source"
        )
    return path, settings.time_zone
