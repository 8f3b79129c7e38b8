import pytest

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from tests.data.exports import get_sorted_heads, write_dataset

HEAD_ROW = "0 0.2 0.3 0.04 0.08\n"


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        ("names: [head]", HEAD_ROW),
        ("names:\n  0: head", "\ufeff\r\n0\t0.2  0.3 4e-2 0.08 \r\n"),
        ("names: [head]", "0.0 0.2 0.3 0.04 0.08 0.93"),
        ("names: [head, person]", HEAD_ROW + "1 0.2 0.5 0.1 0.6"),
        ("names: [head]", "0 0.18 0.26 0.22 0.26 0.22 0.34 0.18 0.34"),
        ("names: [person]\nkpt_shape: [1, 3]", "0 0.2 0.5 0.1 0.6 0.2 0.3 2"),
        ("names: [person]\nkpt_shape: [17, 2]", "0 0.2 0.5 0.1 0.6 0.2 0.3" + " 0 0" * 15 + " 1 1"),
        (
            "names: [person]\nkpt_shape: [2, 3]\nkpt_names: {0: [foot, head]}",
            "0 0.2 0.5 0.1 0.6 0.2 0.8 2 0.2 0.3 1",
        ),
    ],
    ids=range(8),
)
def test_rows_give_one_head(tmp_path, config, rows):
    write_dataset(tmp_path, {"data.yaml": config, "labels/a.txt": rows})
    for root in (tmp_path, tmp_path / "data.yaml"):
        dataset = open_dataset(root)
        assert (dataset.layout, dataset.problems) == ("YOLO", ())
        assert get_sorted_heads(dataset) == [[40, 30]]


@pytest.mark.parametrize(
    ("train_directory", "val_directory", "other_files"),
    [
        ("{}/train", "{}/val", {"data.yaml": "names: [head]"}),
        ("train/{}", "valid/{}", {"data.yaml": "names: [head]\nval: ../valid/images"}),
        ("{}/train2017", "{}/val2017", {"classes.txt": "head\n"}),
        ("{}/may", "{}/june", {"data.yaml": "names: [head]\ntrain: images/may\nval: images/june"}),
        ("obj", "obj", {"obj.names": "head", "train.txt": "obj/a.jpg", "valid.txt": "obj/b.jpg"}),
        ("{}", "{}", {"data.yaml": "names: [head]\nval: held.txt", "held.txt": "./images/b.jpg"}),
    ],
)
def test_splits_are_read(tmp_path, train_directory, val_directory, other_files):
    stems = {f"{train_directory}/a": HEAD_ROW, f"{val_directory}/b": ""}
    files = {f"{stem.format('labels')}.txt": rows for stem, rows in stems.items()}
    images = [f"{stem.format('images')}.png" for stem in stems]
    dataset = open_dataset(write_dataset(tmp_path, files | other_files, images))
    assert (dataset.has_own_validation, dataset.problems) == (True, ())
    samples = {s.image.stem: (s.split, len(s.points)) for s in dataset.samples}
    assert samples == {"a": ("train", 1), "b": ("val", 0)}


def test_missing_image_and_missing_label_file_are_reported(tmp_path):
    files = {"classes.txt": "head", "labels/gate/a.txt": HEAD_ROW, "labels/gate/b.txt": HEAD_ROW}
    dataset = open_dataset(write_dataset(tmp_path, files, ["images/gate/a.jpg", "images/x/b.jpg"]))
    assert "gate/b.jpg: left out: the image is missing" in dataset.problems[0]
    assert "an empty .txt file" in dataset.problems[1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/a.txt": HEAD_ROW + "0 40 30 8 8"}, r"a\.txt, line 2: .*fractions"),
        ({"labels/a.txt": HEAD_ROW + "0 0.2 0.3"}, "line 2: expected `class x y width height`"),
        ({"labels/a.txt": "0 0,2 0,3 0,04 0,08"}, "line 1: '0,2' is not a number"),
        ({"labels/a.txt": HEAD_ROW + "1 .2 .3 .04 .08"}, "class '0', '1'.*name the class `head`"),
        ({"labels/a.txt": "1 .2 .3 .04 .08", "classes.txt": "head"}, "class 1 is not among"),
        ({"classes.txt": "head", "data.yaml": "names: [car]"}, "different class names"),
        ({"data.yaml": "names: [head"}, r"data\.yaml is not valid YAML"),
    ],
)
def test_malformed_or_ambiguous_labels_are_rejected(tmp_path, files, message):
    with pytest.raises(HeadtallyError, match=message):
        open_dataset(write_dataset(tmp_path, {"labels/a.txt": HEAD_ROW} | files))
