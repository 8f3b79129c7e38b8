import json
from pathlib import Path

import pytest
import typer
from PIL import Image

from headtally.batch import counter_options
from headtally.cli.count import count as count_command
from tests.batch.files import IMAGE_NAMES, SCENES, ZONE_NAME, write_video

PATH_OPTIONS = {"output", "heatmaps", "zones", "density_maps", "report", "prelabels"}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working directory, with `zones.json`, and in `in` a damaged file, a video and images."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "0.jpg").write_text("not an image")
    write_video(tmp_path / "in" / "12:00.mp4", SCENES)
    for name, scene in zip(IMAGE_NAMES, SCENES, strict=False):
        Image.fromarray(scene).save(tmp_path / "in" / name)
    zones = [
        {"name": ZONE_NAME, "polygon": [[0, 0], [1, 0], [0, 1]], "area_m2": 4},
        {"name": "rest", "polygon": [[1, 1], [1, 0], [0, 1]]},
    ]
    (tmp_path / "zones.json").write_text(json.dumps({"zones": zones}))
    return tmp_path


@pytest.fixture
def count(monkeypatch, counter):
    """Call the command's function with the session's counter, and return the exit status."""
    monkeypatch.setattr(counter_options, "load", lambda **_: counter)

    def call_count(*inputs, **options):
        paths = {key: Path(options[key]) for key in options.keys() & PATH_OPTIONS}
        with pytest.raises(typer.Exit) as exit_info:
            count_command([Path(path) for path in inputs], **options | paths)
        return exit_info.value.exit_code

    return call_count


@pytest.fixture
def count_rows(count, capsys):
    """Return the exit status and the JSON rows."""

    def call_count(*inputs, **options):
        capsys.readouterr()
        status = count(*inputs, output_format="jsonl", **options)
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return call_count
