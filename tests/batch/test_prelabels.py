import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from headtally import HeadtallyError
from headtally.data import open_dataset
from headtally.media.images import read_image
from tests.batch.files import SCENES, keep_lines, read_files, save_oriented

FORMATS = ["cvat", "label-studio", "labelme"]


def assert_labels_match_rows(directory, rows):
    expected = sorted((row["points"] for row in rows if row["count"] is not None), key=str)
    samples = open_dataset(Path(directory)).samples
    actual = sorted((s.points.astype(float).round(2).tolist() for s in samples), key=str)
    assert actual == expected
    return samples


@pytest.mark.parametrize("label_format", FORMATS)
def test_every_point_is_read_back(workspace, count_rows, label_format):
    for orientation in range(1, 9):
        os.mkdir(f"in/{orientation}")
        save_oriented(f"in/{orientation}/same & name#%41.jpg", SCENES[orientation], orientation)
    Image.fromarray(SCENES[9]).save("in/scan.tiff")
    Image.new("RGB", (128, 64), "grey").save("in/empty.png")
    options = {"prelabels": "labels", "prelabel_format": label_format}
    _, rows = count_rows("in", every=2, points=True, **options)
    samples = assert_labels_match_rows("labels", rows)
    assert {read_image(sample.image).shape for sample in samples} == {SCENES[0].shape}
    _, (recounted,) = count_rows(samples[-1].image, points=True)
    assert len(recounted["points"]) == pytest.approx(len(samples[-1].points), abs=3)
    label_paths = [path for path in Path("labels").iterdir() if path.suffix in (".xml", ".json")]
    assert len(label_paths) == (len(samples) if label_format == "labelme" else 1)
    assert all("model-labelled by hanet-lite" in path.read_text() for path in label_paths)


@pytest.mark.parametrize("label_format", FORMATS)
@pytest.mark.parametrize("directory", ["frames", "frames/labels"])
def test_labels_among_the_inputs_are_written_once(workspace, count_rows, label_format, directory):
    os.makedirs("frames/day")
    for name, scene in zip(["a.jpg", "a.png", "day/a.jpg"], SCENES, strict=False):
        Image.fromarray(scene).save(f"frames/{name}")
    options = {"points": True, "prelabels": directory, "prelabel_format": label_format}
    first = count_rows("frames", **options), read_files("frames")
    assert (count_rows("frames", **options), read_files("frames")) == first
    assert len(assert_labels_match_rows(directory, first[0][1])) == 3


def test_labels_of_squeezed_inputs_match_their_images(workspace, count_rows):
    _, rows = count_rows("in", every=9, aspect="3:1", points=True, prelabels="labels")
    assert_labels_match_rows("labels", rows)


@pytest.mark.parametrize("label_format", FORMATS[:2])
def test_an_edited_file_stops_the_command(workspace, count, label_format):
    options = {"every": 9, "prelabels": "labels", "prelabel_format": label_format}
    count("in", **options)
    (path,) = Path("labels").glob("prelabels.*")
    path.write_text(path.read_text().replace("head", "person", 3))
    expected = read_files("labels")
    with pytest.raises(HeadtallyError, match="may hold corrections"):
        count("in", **options)
    assert read_files("labels") == expected


def test_a_corrected_labelme_file_and_its_image_are_kept(workspace, count, counter, monkeypatch):
    options = {"prelabels": "labels", "prelabel_format": "labelme"}
    for name, scene in zip("ab", SCENES, strict=False):
        Image.fromarray(scene).save(f"{name}.png")
    count("a.png", "b.png", **options)
    corrected = json.loads(Path("labels/a.json").read_text())
    corrected["shapes"].pop()
    Path("labels/a.json").write_text(json.dumps(corrected))
    before = read_files("labels")
    monkeypatch.setattr(counter, "scale", 1.5)
    count("a.png", "b.png", **options)
    Image.fromarray(SCENES[5]).save("a.png")
    count("a.png", **options)
    after = read_files("labels")
    assert {name for name in after if after[name] != before.get(name)} == {
        "b.json",
        "a-2.png",
        "a-2.json",
    }
    assert np.array_equal(read_image("labels/a-2.png"), SCENES[5])


@pytest.mark.parametrize("line_count", [3, 6])
def test_a_resumed_run_labels_all_inputs(workspace, count, line_count):
    count("in", every=1, prelabels="expected")
    count("in", every=1, output="rows.jsonl")
    rows = Path("rows.jsonl").read_bytes()
    keep_lines("rows.jsonl", line_count)
    count("in", every=1, output="rows.jsonl", resume=True, prelabels="labels")
    assert Path("rows.jsonl").read_bytes() == rows
    assert read_files("labels") == read_files("expected")


@pytest.mark.parametrize("directory", ["in", "in/labels"])
def test_copies_are_counted_only_without_their_sources(workspace, count_rows, directory):
    Image.fromarray(SCENES[9]).save("in/scan.tiff")
    expected = count_rows("in", every=2, prelabels=directory)
    assert count_rows("in", every=2, prelabels=directory) == expected
    assert count_rows("in", every=2) == expected
    (copy,) = Path(directory).glob("scan-*.jpg")
    assert [row["source"] for row in count_rows(copy, "in/scan.tiff")[1]] == [
        str(copy),
        "in/scan.tiff",
    ]
    os.remove("in/scan.tiff")
    assert str(copy) in [row["source"] for row in count_rows("in", every=2)[1]]


@pytest.mark.parametrize("label_format", FORMATS)
def test_a_second_batch_adds_to_the_labels(workspace, count_rows, label_format):
    options = {"points": True, "prelabels": "labels", "prelabel_format": label_format}
    rows = []
    for name, scene in zip("abc", SCENES, strict=False):
        Image.fromarray(scene).save(f"{name}.png")
        rows += count_rows(f"{name}.png", **options)[1]
    assert_labels_match_rows("labels", rows)
    os.remove("labels/a.png")
    count_rows("c.png", **options)
    assert_labels_match_rows("labels", rows[1:])


@pytest.mark.parametrize("label_format", FORMATS)
def test_unreviewed_labels_are_model_labelled(workspace, count, label_format):
    count("in", every=1, prelabels="labels", prelabel_format=label_format)
    dataset = open_dataset(Path("labels"))
    assert dataset.teacher == "hanet-lite"
    assert "model-labelled by hanet-lite, so their scores are no" in dataset.problems[0]


def test_reviewed_labels_alone_validate(workspace, count):
    count("in", every=1, prelabels="labels", prelabel_format="labelme")
    reviewed = sorted(Path("labels").glob("*.json"))[:2]
    for path in reviewed:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": "5.8.3"}))
    dataset = open_dataset(Path("labels"))
    assert dataset.teacher == ""
    assert {s.image.stem for s in dataset.split("val")} < {path.stem for path in reviewed}
