"""The checks that every layout gets."""

import pytest

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from tests.data.files import get_heads_by_name, write_camera_dataset, write_image, write_text


def test_outside_points_are_clipped_or_dropped_and_reported(tmp_path):
    write_image(tmp_path / "a.jpg", (100, 50))
    write_text(tmp_path / "a.csv", "x,y\n-1,10\n101,50\n-30,10\n20,70\n")
    dataset = open_dataset(tmp_path)
    assert dataset.samples[0].points.astype(int).tolist() == [[0, 10], [99, 49]]
    assert "2 moved onto its edge, 2 dropped" in dataset.problems[0]


def test_missing_and_unlabelled_images_are_reported(tmp_path):
    write_camera_dataset(tmp_path, 3)
    (tmp_path / "1.png").rename(tmp_path / "other.png")
    dataset = open_dataset(tmp_path)
    assert (list(get_heads_by_name(dataset)), len(dataset.skipped)) == (["0.png", "2.png"], 1)
    assert "1.png: left out: the image is missing" in dataset.problems[0]
    assert "other.png" in dataset.problems[1]


def test_two_layouts_are_rejected_unless_label_file_is_passed(tmp_path):
    write_camera_dataset(tmp_path, 3)
    label_path = write_text(tmp_path / "points.json", '{"0.png": [[1, 2]]}')
    with pytest.raises(HeadtallyError, match=r"2 layouts, CSV \(.*labels.csv\) and JSON"):
        open_dataset(tmp_path)
    assert get_heads_by_name(open_dataset(label_path)) == {"0.png": [[1, 2]]}


def test_conflicting_labels_for_one_image_are_rejected(tmp_path):
    write_text(write_camera_dataset(tmp_path, 3) / "labels copy.csv", "image,x,y\n0.png,1,2\n")
    with pytest.raises(HeadtallyError, match=r"0\.png is labelled twice"):
        open_dataset(tmp_path)


def test_identical_labels_for_one_image_count_once(tmp_path):
    expected = get_heads_by_name(open_dataset(write_camera_dataset(tmp_path, 3)))
    header, *rows = (tmp_path / "labels.csv").read_text().splitlines()
    write_text(tmp_path / "labels copy.csv", "\n".join([header, *reversed(rows)]))
    dataset = open_dataset(tmp_path)
    assert (get_heads_by_name(dataset), len(dataset.samples)) == (expected, 3)


def test_ambiguous_image_name_is_rejected(tmp_path):
    write_image(tmp_path / "gate/a.jpg")
    write_image(tmp_path / "hall/a.jpg")
    write_text(tmp_path / "labels.csv", "image,x,y\na.jpg,1,2\n")
    with pytest.raises(HeadtallyError, match=r"may be .*gate.* or .*hall"):
        open_dataset(tmp_path)


def test_directories_define_splits_and_images_are_not_matched_across_splits(tmp_path):
    for split in ("train", "test"):
        write_camera_dataset(tmp_path / split, 2)
    (tmp_path / "test/1.png").unlink()
    dataset = open_dataset(tmp_path)
    assert [s.image for s in dataset.split("test")] == [tmp_path.resolve() / "test/0.png"]
    assert dataset.skipped == ("test",)


def test_unrelated_files_are_ignored(tmp_path):
    expected = get_heads_by_name(open_dataset(write_camera_dataset(tmp_path, 3)))
    for name in ("._labels.csv", "__MACOSX/labels.csv", "~$labels.csv", "notes.txt"):
        write_text(tmp_path / name, b"\x00\x05\x16\x07")
    write_text(tmp_path / "runs/model/model.json", "{}")
    write_image(tmp_path / "drawn/0.points.jpg")
    (tmp_path / "again").symlink_to(tmp_path)
    dataset = open_dataset(tmp_path)
    assert (get_heads_by_name(dataset), dataset.problems) == (expected, ())


@pytest.mark.parametrize(("name", "message"), [("", "no labels in"), ("nowhere", "does not exist")])
def test_missing_data_is_rejected(tmp_path, name, message):
    with pytest.raises(HeadtallyError, match=message):
        open_dataset(tmp_path / name)
