import csv
import json
import subprocess
import sys

import pytest
from PIL import Image

import headtally
from headtally.media.synthetic import draw_crowd


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "in/more").mkdir(parents=True)
    for width, name in ((100, "gate.png"), (200, "more/Gate.JPG"), (300, "more/gate-2.webp")):
        Image.fromarray(draw_crowd(width, 90)).save(tmp_path / "in" / name)
    (tmp_path / "in/notes.txt").write_text("not an image")
    return tmp_path / "in"


def test_damaged_file_gets_an_error_row_and_others_are_counted(run_cli, image_directory, counter):
    (image_directory / "cut.jpg").write_bytes(
        (image_directory / "more/Gate.JPG").read_bytes()[:2000]
    )
    process = run_cli("count", image_directory, "--format", "jsonl")
    failed_row, *rows = map(json.loads, process.stdout.splitlines())
    assert process.returncode == 1
    assert (failed_row["source"], failed_row["count"]) == (str(image_directory / "cut.jpg"), None)
    assert "cut short" in failed_row["error"]
    assert len(rows) == 3
    for row in rows:
        assert row["count"] == pytest.approx(counter.count(row["source"]).count, abs=0.02)


def test_csv_output_and_separate_maps_for_each_image(run_cli, image_directory, tmp_path):
    rows, maps = tmp_path / "rows.csv", tmp_path / "maps"
    process = run_cli(
        "count", image_directory, "--model", "prm-lite", "--output", rows, "--heatmaps", maps
    )
    assert (process.returncode, process.stdout) == (0, "")
    table = list(csv.DictReader(rows.read_text(encoding="utf-8-sig").splitlines()))
    expected = headtally.load("prm-lite").count_many(row["source"] for row in table)
    assert [row["count"] for row in table] == [f"{result.count:.2f}" for result in expected]
    for kind in ("heatmap", "classes", "segmentation"):
        widths = [Image.open(file).width for file in maps.glob(f"*.{kind}.jpg")]
        assert sorted(widths) == [100, 200, 300]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--model", "hanet"], "headtally train"),
        (["--scale", "-1"], "scale"),
        (["--aspect", "wide"], "16:9"),
        (["--output", "gate.png"], "overwrite"),
    ],
)
def test_invalid_option_gets_one_message_and_modifies_nothing(
    run_cli, image_directory, options, reason
):
    before = (image_directory / "gate.png").read_bytes()
    process = run_cli("count", "gate.png", *options, cwd=image_directory)
    assert (process.returncode, process.stdout) == (2, "")
    assert reason in process.stderr
    assert "Traceback" not in process.stderr
    assert (image_directory / "gate.png").read_bytes() == before


@pytest.mark.parametrize(("flag", "allowed"), [("--no-verify", set()), ("--verify", {"cv2"})])
def test_counting_an_image_imports_no_slow_package(image_directory, flag, allowed):
    command = [sys.executable, "-X", "importtime", "-m", "headtally", "count"]
    command += [image_directory / "gate.png", flag]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "numpy" in imported
    slow = {"torch", "cv2", "av", "ray", "fastapi", "scipy", "pi_heif", "openvino_telemetry"}
    assert imported & slow <= allowed


def test_verifier_keeps_the_count_of_a_drawn_crowd(tmp_path, run_cli):
    path = tmp_path / "drawing.png"
    Image.fromarray(draw_crowd(1024, 768)).save(path)  # the input of `make count`
    verified, unverified = (
        json.loads(run_cli("count", path, "--format", "jsonl", *flags, in_process=True).stdout)
        for flags in ([], ["--no-verify"])
    )
    assert verified["count"] == pytest.approx(unverified["count"], rel=0.01)
    assert verified["count"] > 500
