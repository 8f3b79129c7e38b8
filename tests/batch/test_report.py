import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from headtally import HeadtallyError
from headtally.batch.artifacts import report
from headtally.media.images import read_image
from headtally.media.synthetic import draw_crowd
from headtally.media.video import read_frames
from tests.batch.files import SCENES, ZONE_NAME, keep_lines, parse_rows, read_files, write_video
from tests.live.web.conftest import browser

__all__ = ["browser"]


def read_report(directory):
    files = read_files(directory)
    return files | {"index.html": re.sub(rb"[-\d]+ \d\d:\d\d UTC", b"", files["index.html"])}


@pytest.mark.slow
def test_page_shows_the_rows_without_a_network(workspace, count_rows, counter, browser):
    _, rows = count_rows(workspace / "in", every=1, zones="zones.json", report="report")
    images = [row for row in rows if row["count"] is not None and "frame" not in row]
    peak = max((row for row in rows if "frame" in row), key=lambda row: row["count"])
    directory = Path(shutil.move("report", "published")).resolve()
    page, urls = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto((directory / "index.html").as_uri())

    assert all(url.startswith(directory.as_uri()) for url in urls)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [1024] * 8
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.inner_text("#total") == f"{sum(row['count'] for row in images):.0f}"
    assert page.inner_text("#peak") == f"{peak['count']:.0f}"
    assert f"{peak['low']:.0f} to {peak['high']:.0f}" in page.inner_text("#file-2")
    assert f"(frame {peak['frame']})" in page.inner_text("#file-2")
    assert rows[0]["error"] in page.inner_text("#file-1")
    assert f"{ZONE_NAME}\t{images[0]['zones'][ZONE_NAME]:.0f}" in page.inner_text("#file-3")
    assert page.locator("b").count() == 0, "a name was interpreted as HTML"
    assert counter.card.weights in page.inner_text("#method")
    assert all(str(workspace).encode() not in content for content in read_files(directory).values())


def test_a_warning_is_shown(workspace, count_rows):
    Image.fromarray(SCENES[0][..., 0].astype(np.uint16) * 4).save("deep.png")
    _, (row,) = count_rows("deep.png", report="report", confidence=False)
    assert "low" not in row
    assert f"Warning: {row['warning'][:20]}" in Path("report/index.html").read_text()


def test_a_resumed_run_counts_only_what_the_report_lacks(workspace, count, monkeypatch):
    options = {"every": 1, "output": "rows.jsonl", "report": "report", "confidence": False}
    count("in", **options)
    expected, rows = read_report("report"), Path("rows.jsonl").read_bytes()
    keep_lines("rows.jsonl", 3)
    count("in", resume=True, **options)
    assert (read_report("report"), Path("rows.jsonl").read_bytes()) == (expected, rows)
    monkeypatch.setattr(report, "draw_heatmap", None)  # any further drawing fails
    Path("report/index.html").unlink()
    count("in", resume=True, **options)
    assert read_report("report") == expected
    assert "points" not in parse_rows(rows)[-1]


def test_a_page_of_another_origin_is_never_replaced(workspace, count):
    Path("index.html").write_text("<h1>Home</h1>")
    with pytest.raises(HeadtallyError, match="not written by"):
        count("in", report=".")
    assert Path("index.html").read_text() == "<h1>Home</h1>"


def test_a_run_without_a_count_keeps_the_earlier_report(workspace, count):
    count("in/12:00.mp4", every=9, report="report", confidence=False)
    expected = read_files("report")
    assert count("missing.jpg", report="report") == 1
    assert expected.items() <= read_files("report").items()


def measure_detail(image, points):
    """The median second derivative of brightness below `points`. A heat map adds little."""
    gradient = np.abs(np.diff(image.mean(axis=2), n=2, axis=1))
    return np.median([gradient[y + 6 : y + 12, x - 6 : x + 6].max() for x, y in points])


def test_blurring_leaves_no_sharp_head(workspace, count_rows, monkeypatch):
    monkeypatch.setattr("headtally.output.drawing.draw_points", lambda *_: None)  # dots are sharp
    crowd = draw_crowd(1024, 256)
    Image.fromarray(crowd).save("crowd.png")
    write_video("clip.mp4", [crowd])
    options = {"report": "report", "confidence": False, "points": True}
    _, (row, _) = count_rows("crowd.png", "clip.mp4", **options)
    points = [(int(x), int(y)) for x, y in row["points"] if 300 < x < 1000 and y < 240]

    def measure_report():
        return [measure_detail(read_image(p), points) for p in Path("report").rglob("*.jpg")]

    sharp_detail = min(measure_report())
    count_rows("crowd.png", "clip.mp4", blur_heads=True, heatmaps="maps", **options)
    (frame,) = read_frames("maps/clip.heatmap.mp4")
    heatmaps = [frame.pixels, read_image("maps/crowd.heatmap.jpg")]
    details = [*measure_report(), *(measure_detail(heatmap, points) for heatmap in heatmaps)]
    assert len(details) == 6
    assert max(details) < sharp_detail / 2


def test_an_interrupted_blurring_run_leaves_no_earlier_image(workspace, count, monkeypatch):
    count("in/12:00.mp4", every=9, report="report", confidence=False)
    monkeypatch.setattr(report, "draw_heatmap", None)
    with pytest.raises(TypeError):
        count("in/12:00.mp4", every=9, report="report", confidence=False, blur_heads=True)
    assert read_files("report") == {}


@pytest.mark.parametrize(
    "options", [{"report": "."}, {"report": "out", "prelabels": "out/labels"}], ids=str
)
def test_blurring_rejects_a_directory_with_other_images(workspace, count, options):
    expected = sorted(os.listdir())
    with pytest.raises(HeadtallyError, match="with --blur-heads"):
        count("in", blur_heads=True, **options)
    assert sorted(os.listdir()) == expected


def test_a_report_is_never_counted(workspace, count_rows):
    expected = count_rows("in", every=9, report="in/report", confidence=False)
    assert count_rows("in", every=9) == expected


def test_each_file_is_shown_once_under_its_shortest_name(workspace, count):
    paths = ["home/ann/a.png", "home/ann/day/b.png", "card/night/b.png"]
    for path, scene in zip(paths, SCENES, strict=False):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        Image.fromarray(scene).save(path)
    count("home", "card", workspace / paths[0], report="report", confidence=False)
    page = Path("report/index.html").read_text()
    assert "in 3 images" in page
    assert set(re.findall(r"[\w/]+\.png", page)) == {"a.png", "day/b.png", "night/b.png"}


def test_a_mistyped_input_keeps_the_report_under_blurring(workspace, count):
    count("in", every=9, report="report", confidence=False)
    expected = read_files("report")
    with pytest.raises(HeadtallyError, match="does not exist"):
        count("ni", report="report", blur_heads=True)
    assert read_files("report") == expected
