"""`--points`, `--confidence` and `--density-maps`."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from headtally import HeadtallyError
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import VerifierOffsets
from headtally.output.rows import RowWriter, build_columns
from tests.batch.files import SCENES, ZONE_NAME, keep_lines, parse_rows, save_oriented


def test_options_only_add_fields(workspace, count_rows):
    _, plain_rows = count_rows("in", every=2, zones="zones.json")
    _, rows = count_rows("in", every=2, zones="zones.json", points=True, confidence=True)
    for plain, row in zip(plain_rows, rows, strict=True):
        assert row.keys() - plain.keys() == {"low", "high", "zone_low", "zone_high", "points"}
        assert all(row[key] == plain[key] for key in plain.keys() - {"warning"})
        if row["count"] is None:
            assert [row["low"], row["high"], row["points"], row["zone_low"]["rest"]] == [None] * 4
            continue
        assert abs(len(row["points"]) - row["count"]) <= 0.5
        assert row["low"] <= row["count"] < row["high"]
        for name, zone_count in row["zones"].items():
            assert row["zone_low"][name] <= zone_count < row["zone_high"][name]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_points_are_in_the_upright_image(workspace, count_rows, orientation):
    save_oriented("upright.png", SCENES[0], 1)
    save_oriented("rotated.png", SCENES[0], orientation)
    _, (upright, rotated) = count_rows("upright.png", "rotated.png", points=True)
    assert rotated["points"] == upright["points"] != []


def test_points_are_in_the_pixels_of_a_scaled_file(workspace, count_rows, counter, monkeypatch):
    Image.fromarray(SCENES[0].repeat(2, axis=0).repeat(2, axis=1)).save("large.png")
    Image.fromarray(SCENES[0]).save("small.png")
    _, (small,) = count_rows("small.png", points=True)
    monkeypatch.setattr(counter, "scale", 0.5)
    _, (large,) = count_rows("large.png", points=True)
    assert large["points"] == pytest.approx(2 * np.array(small["points"]), abs=0.2)


def test_points_are_in_the_pixels_of_a_squeezed_file(workspace, count_rows):
    squeezed = Image.fromarray(SCENES[0]).resize((64, 64))
    squeezed.save("squeezed.png")
    _, (row,) = count_rows("squeezed.png", points=True, aspect="2:1")
    assert 48 < max(x for x, _ in row["points"]) < 64


def test_points_of_a_tiled_image_follow_its_saved_density_map(workspace, count_rows):
    image = np.full((64, 4500, 3), 120, np.uint8)
    image[:, 1900:2300], image[:, 4100:] = draw_crowd(400, 64, 1), draw_crowd(400, 64, 2)
    Image.fromarray(image).save("wide.png")
    _, (row,) = count_rows("wide.png", points=True, density_maps="maps")
    density = np.load("maps/wide.density.npy")
    assert density.shape == (8, 563)
    assert density.sum() == pytest.approx(row["count"], abs=0.01)
    x = np.array(row["points"])[:, 0]
    assert (x > 3200).sum() == pytest.approx(density[:, 400:].sum(), rel=0.15)
    assert ((x > 1880) & (x < 2320) | (x > 4080)).mean() > 0.95


def test_density_maps_of_a_video_and_of_equal_names(workspace, count_rows):
    for directory, scene in zip("ab", SCENES, strict=False):
        Path(directory).mkdir()
        Image.fromarray(scene).save(f"{directory}/x.png")
    rows = [count_rows(f"{name}/x.png", density_maps="maps")[1][0] for name in "aba"]
    totals = [np.load(f"maps/{name}.density.npy").sum() for name in ("x", "x-2", "x")]
    assert totals == pytest.approx([row["count"] for row in rows], abs=0.01)
    _, rows = count_rows("in/12:00.mp4", every=1, density_maps="maps")
    with np.load("maps/12:00.density.npz") as archive:
        totals = {int(frame): density.sum() for frame, density in archive.items()}
    assert totals == pytest.approx({row["frame"]: row["count"] for row in rows}, abs=0.01)
    assert len(list(Path("maps").iterdir())) == 3


def test_csv_and_json_lines_hold_the_same_values_and_are_resumed(workspace, count):
    options = {"every": 2, "zones": "zones.json", "points": True, "confidence": True}
    for name in ("rows.csv", "rows.jsonl"):
        count("in", output=name, **options)
        expected = Path(name).read_bytes()
        keep_lines(name, 3)
        count("in", output=name, resume=True, **options)
        assert Path(name).read_bytes() == expected
    with open("rows.csv", newline="", errors="surrogateescape") as file:
        pairs = list(zip(csv.DictReader(file), parse_rows(expected), strict=True))
    for cells, row in pairs[1:]:
        assert json.loads(cells["points"]) == row["points"]
        assert float(cells["low"]) == row["low"]
        assert float(cells[f"zone_high:{ZONE_NAME}"]) == row["zone_high"][ZONE_NAME]


@pytest.mark.parametrize("output_format", ["csv", "jsonl"])
def test_a_row_of_100000_points_is_resumed(workspace, count, output_format):
    output = Path(f"rows.{output_format}")
    for name in ("a.png", "b.png"):
        Image.fromarray(SCENES[0]).save(name)
    count("a.png", output=output, points=True)
    row = {"source": "a.png", "count": 1e5, "error": None, "points": [[1234.5, 678.9]] * 100_000}
    with output.open("w") as file:
        RowWriter(file, output_format, build_columns((), False, points=True)).write(row)
    assert count("a.png", "b.png", output=output, points=True, resume=True) == 0
    assert output.read_text().count("a.png") == output.read_text().count("b.png") == 1


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
@pytest.mark.parametrize("flag", ["points", "confidence"])
def test_rows_with_other_fields_are_not_resumed(workspace, count, name, flag):
    count("in/12:00.mp4", every=9, output=name)
    Path(f".{name}.settings").unlink()
    with pytest.raises(HeadtallyError, match=f"use the same .*--{flag}"):
        count("in", every=9, output=name, resume=True, **{flag: True})


def test_rows_of_another_verifier_version_are_not_resumed(workspace, count, counter, monkeypatch):
    count("in/12:00.mp4", every=9, output="rows.csv")
    manifest = workspace / "verifier.json"
    manifest.write_text('{"hashes": {"screen.fp32.onnx": "0"}}')
    for target, value in [
        (("headtally.batch.counter_options.VERIFIER_DIRECTORY",), workspace),
        ((counter, "card"), replace(counter.card, verifier=VerifierOffsets(-0.123, -0.123))),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*target, value)
            with pytest.raises(HeadtallyError, match="another verifier version"):
                count("in", every=9, output="rows.csv", resume=True)


def test_points_default_to_json_lines(workspace, count, capsys):
    count("in/12:00.mp4", every=9, points=True)
    assert parse_rows(capsys.readouterr().out)[0]["points"]


@pytest.mark.parametrize(
    "options",
    [
        {"points": True, "output_format": "table"},
        {"blur_heads": True},
        {"prelabel_format": "labelme"},
    ],
)
def test_an_option_that_would_have_no_effect_is_rejected(workspace, count, options):
    with pytest.raises(HeadtallyError, match=r"cannot hold|needs"):
        count("in", **options)
