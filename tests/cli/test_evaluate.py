import base64
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from headtally import CountOptions
from headtally.evaluate.report import WORST_IMAGE_COUNT
from headtally.media.images import read_image
from tests.data.files import write_camera_dataset, write_image, write_text


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + " "


def test_scores_match_counter_and_report_is_self_contained(run_cli, counter, tmp_path):
    directory, unsafe_name = write_camera_dataset(tmp_path / "spots"), "<script>&.png"
    write_image(directory / unsafe_name, (320, 240))
    write_text(directory / "more.csv", f"image,x,y\n{unsafe_name},,\n")
    process = run_cli("evaluate", directory, "--format", "json", "--report", tmp_path / "report")
    assert process.returncode == 0, process.stderr
    scores = json.loads(process.stdout)
    errors = [counter.count(directory / f"{n}.png").count - n - 1 for n in range(10)]
    errors = np.array([*errors, counter.count(directory / unsafe_name).count])
    assert (scores["images"], scores["split"], scores["left_out"]) == (11, "all", 0)
    assert scores["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert scores["rmse"] == pytest.approx(np.square(errors).mean() ** 0.5, rel=1e-3)
    for name in ("mae", "rmse"):
        assert scores[f"{name}_interval"][0] < scores[name] < scores[f"{name}_interval"][1]

    (path,) = (tmp_path / "report").iterdir()
    page = ReportParser(path)
    assert all(url.startswith("data:") for url in page.urls)
    assert "script" not in page.tags
    assert "url(" not in page.text
    assert f"{scores['mae']:.2f}" in page.text
    assert unsafe_name in page.text.partition("The worst images")[2].partition("counted")[0]
    images = [url.partition(",")[2] for url in page.urls if url.startswith("data:image")]
    assert len([read_image(base64.b64decode(url)) for url in images]) == 2 + 2 * WORST_IMAGE_COUNT


def test_prm_class_scores_are_printed_and_missing_image_sets_exit_status(run_cli, tmp_path):
    (write_camera_dataset(tmp_path / "test", 4) / "1.png").unlink()
    process = run_cli("evaluate", tmp_path, "--model", "prm-lite")
    assert process.returncode == 1
    assert "the scores exclude 1 labelled images" in process.stderr
    assert re.search(r"^all +3 ", process.stdout, re.MULTILINE)
    assert re.search(r"class +patches +precision +recall\nNCP +0 .*\nLCP +3 ", process.stdout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--split", "test"], "has no test split; it has train, val, all"),
        (["--folds", 2], "has no fold-1"),
    ],
)
def test_invalid_options_are_rejected(run_cli, tmp_path, options, message):
    process = run_cli("evaluate", write_camera_dataset(tmp_path, 4), *options)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr


def test_dataset_without_heads_is_not_scored(run_cli, tmp_path):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "labels.csv", "image,x,y\na.jpg,,\n")
    process = run_cli("evaluate", tmp_path)
    assert (process.returncode, process.stdout) == (2, "")
    assert "no image has a labelled head" in process.stderr
    process = run_cli("inspect", tmp_path)
    assert process.returncode == 1
    assert "no image has a labelled head" in process.stdout


def test_plain_totals_are_scored_with_their_intervals(run_cli, counter, tmp_path):
    data = tmp_path / "data"
    result = counter.count(write_image(data / "a.png", (96, 64)), CountOptions(confidence=True))
    write_text(data / "b.png", (data / "a.png").read_bytes())
    write_text(data / "totals.csv", f"image,count\na.png,{result.count}\nb.png,5000.5\n")
    arguments = ["evaluate", data, "--confidence", "--format", "json", "--report", tmp_path / "out"]
    process = run_cli(*arguments, in_process=True)
    assert process.returncode == 0, process.stderr
    scores = json.loads(process.stdout)
    assert scores["mae"] == pytest.approx((5000.5 - result.count) / 2, abs=0.01)
    assert scores["confidence"]["coverage"] == 0.5
    expected_width = (result.high - result.low) / max(1, result.count)
    assert scores["confidence"]["median_width"] == pytest.approx(expected_width, rel=1e-3)
    text = ReportParser(tmp_path / "out/index.html").text
    assert "5000.5 labelled" in text
    assert "50.0%" in text.partition("Intervals of the counts")[2]
    table = run_cli("evaluate", data, "--confidence", "--model", "prm-lite", in_process=True).stdout
    assert re.search(r"90% intervals +coverage .*\nall +\d+\.0%", table)
    assert "precision" not in table
