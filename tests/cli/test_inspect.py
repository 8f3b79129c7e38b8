import json
import re
import shutil

import pytest
import simplejpeg

from headtally.media.images import read_image
from tests.data.files import write_camera_dataset, write_text


def test_valid_dataset_is_summarised_and_visualised(run_cli, tmp_path):
    directory = write_camera_dataset(tmp_path / "spots")
    process = run_cli("inspect", directory, "--output", tmp_path / "drawn")
    assert process.returncode == 0, process.stderr
    assert [line.split() for line in process.stdout.splitlines()] == [
        ["CSV:", "10", "images,", "55", "heads"],
        ["split", "images", "heads", "fewest", "most", "empty"],
        ["train", "8", "44", "1", "10", "0"],
        ["val", "2", "11", "3", "8", "0"],
        ["problems:", "none"],
    ]
    assert len(list(tmp_path.glob("drawn/*/*.points.jpg"))) == 10
    _, x, y = (directory / "labels.csv").read_text().splitlines()[1].split(",")
    dot = read_image(tmp_path / "drawn/train/0.points.jpg")[int(y), int(x)]
    assert dot.tolist() == pytest.approx([255, 40, 40], abs=50)


def test_each_problem_type_is_listed(run_cli, tmp_path):
    train, test = write_camera_dataset(tmp_path / "train", 4), tmp_path / "test"
    write_text(test / "labels.csv", "image,x,y\ncopy.png,900,5\ngone.png,1,1\n")
    shutil.copy(train / "0.png", test / "copy.png")
    pixels = read_image(train / "3.png")
    write_text(train / "3.png", simplejpeg.encode_jpeg(pixels)[:-300])
    process = run_cli("inspect", tmp_path, "--format", "json")
    problems = json.loads(process.stdout)["problems"]
    assert process.returncode == 1
    expected = [
        "copy.png: points outside the image",
        "gone.png: left out: the image is missing",
        "3.png: the image is damaged",
        "copy.png .test. looks like a duplicate",
    ]
    assert all(
        re.search(message, problem) for message, problem in zip(expected, problems, strict=True)
    ), problems


def test_malformed_label_file_gives_one_line_error(run_cli, tmp_path):
    path = write_text(
        write_camera_dataset(tmp_path, 2) / "labels.csv", "image,x,y\n0.png,3,4\n1.png,left,4\n"
    )
    process = run_cli("inspect", tmp_path)
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr == f"error: {path}, line 3: 'left' is not a number\n"
