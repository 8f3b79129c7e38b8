"""`--output` and `--resume` lose no data, and never mix settings."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from headtally import HeadtallyError
from headtally.media.video import read_frames
from tests.batch.files import IMAGE_NAMES, SCENES, keep_lines, parse_rows, write_video

IMAGE = f"in/{IMAGE_NAMES[0]}"
RELEASED_OUTPUTS = Path(__file__).parent / "released_outputs"
"""Written by commit 0d261c2 for a.png, b.mp4 and c.png, then truncated inside frame 2's row."""


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        b"name,age\nAda,36\n",
        b"my notes",
        b"source,count\na.jpg,3\n",
        b"source,count,error,truth",
        b"source,count,error,truth\na.jpg,3.00,,4\n",
        b"source,count,error\na.jpg,3.00,\nmy notes\n",
        b'{"source": "a.jpg", "points": []}',
        b'{"source": "a.jpg", "count": 3, "error": null, "truth": 4}\n',
        b"\0\0\0\x18ftyp",
    ],
)
def test_foreign_file_is_never_modified(workspace, count, content, resume):
    Path("labels.csv").write_bytes(content)
    with pytest.raises(HeadtallyError, match="not a row written by headtally"):
        count(IMAGE, output="labels.csv", resume=resume)
    assert Path("labels.csv").read_bytes() == content


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.txt"])
def test_rows_are_replaced_only_once_a_new_row_is_a_count(workspace, count, name):
    count("in", zones="zones.json", every=1, output=name)
    files = {path: path.read_bytes() for path in workspace.glob("*rows*")}
    assert count("typo", "in/0.jpg", output=name) == 1
    assert {path: path.read_bytes() for path in workspace.glob("*rows*")} == files
    count("typo", IMAGE, output=name)
    count("typo", IMAGE, output=f"new-{name}")
    assert Path(name).read_bytes() == Path(f"new-{name}").read_bytes()


def test_failures_are_written_to_a_new_file(workspace, count):
    assert count("typo", output="rows.jsonl") == 1
    (row,) = parse_rows(Path("rows.jsonl").read_text())
    assert "No such file" in row["error"]


def test_output_may_be_a_stream(workspace, run_cli):
    process = run_cli("count", IMAGE, "--format", "jsonl", "--output", "/dev/stdout")
    assert [row["source"] for row in parse_rows(process.stdout)] == [IMAGE]


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_resuming_from_any_byte_gives_the_same_file(workspace, count, name):
    inputs, options = ("in", "in/12:00.mp4", "in/0.jpg"), {"every": 1, "output": name}
    count(*inputs, **options)
    expected = Path(name).read_bytes()
    ends = [index + 1 for index, byte in enumerate(expected) if byte == ord("\n")]
    for length in {0, 5, len(expected), *(end - (0, 1, 9)[n % 3] for n, end in enumerate(ends))}:
        Path(name).write_bytes(expected[:length])
        assert count(*inputs, **options, resume=True) == 1  # the damaged file, in either run
        assert Path(name).read_bytes() == expected, length


def test_resuming_finishes_the_video_and_its_heatmap_and_adds_new_files(workspace, count):
    count("in", output="rows.jsonl", heatmaps="maps")
    expected = parse_rows(Path("rows.jsonl").read_text())
    keep_lines("rows.jsonl", 5)
    shutil.rmtree("maps")
    Image.fromarray(SCENES[0]).save("in/1.png")
    count("in", output="rows.jsonl", heatmaps="maps", resume=True)
    rows = parse_rows(Path("rows.jsonl").read_text())
    assert rows.pop(13)["source"] == "in/1.png"
    assert rows == expected
    assert len(list(read_frames("maps/12:00.heatmap.mp4"))) == 12


@pytest.mark.parametrize("inputs_between", [["in"], ["in/0.jpg", IMAGE], ["in/12:00.mp4", IMAGE]])
def test_video_is_finished_although_another_run_came_between(workspace, count, inputs_between):
    count("in", output="rows.jsonl")
    expected = Path("rows.jsonl").read_text().splitlines()
    keep_lines("rows.jsonl", 5)
    os.rename("in/12:00.mp4", "moved.mp4")
    count(*inputs_between, output="rows.jsonl", resume=True)
    os.rename("moved.mp4", "in/12:00.mp4")
    for _ in range(2):
        count("in", output="rows.jsonl", resume=True)
        lines = Path("rows.jsonl").read_text().splitlines()
        assert sorted(line for line in lines if "No such file" not in line) == sorted(expected)


def test_video_that_became_unreadable_gets_an_error_row(workspace, count):
    count("in/12:00.mp4", output="rows.jsonl")
    keep_lines("rows.jsonl", 5)
    Path("in/12:00.mp4").write_text("damaged")
    assert count("in/12:00.mp4", output="rows.jsonl", resume=True) == 1
    assert "cannot resume" in parse_rows(Path("rows.jsonl").read_text())[-1]["error"]


@pytest.mark.parametrize(
    ("directory", "options", "message"),
    [
        ("in", {"every": 2}, "another --every"),
        ("in", {"scale": 0.5}, "another --scale"),
        ("in", {"aspect": "16:9"}, "another --aspect"),
        ("in", {"zones": "zones.json"}, "line 1"),
        ("in", {"output_format": "jsonl"}, "line 1"),
        ("in", {"output_format": "table"}, "CSV or JSON lines"),
        ("in/../in", {}, "name the inputs as before"),
    ],
)
def test_rows_of_a_finished_run_with_other_settings_are_rejected(
    workspace, count, directory, options, message
):
    count("in", output="rows.csv")
    content = Path("rows.csv").read_bytes()
    with pytest.raises(HeadtallyError, match=message):
        count(directory, output="rows.csv", resume=True, **options)
    assert Path("rows.csv").read_bytes() == content


@pytest.mark.parametrize("options", [{"every": 2}, {"every": 1, "aspect": "4:1"}])
def test_rows_without_a_settings_file_are_verified_by_recounting(workspace, count, options):
    count("in", every=1, output="rows.csv")
    expected = Path("rows.csv").read_bytes()
    keep_lines("rows.csv", 4)
    os.remove(".rows.csv.settings")
    with pytest.raises(HeadtallyError, match="other settings"):
        count("in", output="rows.csv", resume=True, **options)
    count("in", every=1, output="rows.csv", resume=True)
    assert Path("rows.csv").read_bytes() == expected


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
@pytest.mark.parametrize("verify", [True, False])
def test_output_of_the_released_version_is_resumed(workspace, count, counter, caplog, name, verify):
    for image_name in ("a.png", "c.png"):
        Image.fromarray(SCENES[0]).save(image_name)
    write_video("b.mp4", SCENES[:4])
    stored = (RELEASED_OUTPUTS / name).read_text()
    Path(name).write_text(stored)
    # The shipped weights and the fastest precision vary, so only their values are substituted.
    settings = json.loads((RELEASED_OUTPUTS / f"{name}.settings").read_text())
    settings["--model"][1] = counter.card.weights
    settings["--precision"] = counter.backend.precision
    Path(f".{name}.settings").write_text(json.dumps(settings))

    assert count("a.png", "b.mp4", "c.png", output=name, resume=True, verify=verify) == 0
    assert ("predate the verifier" in caplog.text) == verify

    text = Path(name).read_text()
    assert text.startswith(stored[: stored.rindex("\n") + 1])
    rows = list(csv.DictReader(text.splitlines())) if name == "rows.csv" else parse_rows(text)
    assert [f"{row['source']}{row.get('frame', '')}" for row in rows] == [
        "a.png",
        *(f"b.mp4{frame}" for frame in range(4)),
        "c.png",
    ]
    assert all(None not in row for row in rows)  # no cell beyond the stored header
