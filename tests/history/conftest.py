import csv

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


@pytest.fixture
def run_report(run_cli, tmp_path):
    """Run `headtally report` in UTC into `tmp_path / "report"`, and check its exit status."""

    def run_report(source, *options, status=0, time_zone="UTC"):
        options = [*options, *(["--time-zone", time_zone] if time_zone else [])]
        result = run_cli(
            "report", source, "--output", tmp_path / "report", *options, in_process=True
        )
        assert result.returncode == status, result.stderr
        return result.stderr

    return run_report


@pytest.fixture
def read_table(tmp_path):
    """Return the named columns of each row of one of the report's CSV files."""

    def read_table(name, *columns):
        with (tmp_path / "report" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]

    return read_table
