import pytest

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from tests.data.exports import get_sorted_heads, write_dataset
from tests.data.files import get_heads_by_name

ROWS = "40 30\n80.5 60\n"
EXPECTED = [[40, 30], [80.5, 60]]


@pytest.mark.parametrize(
    "rows", [ROWS, "\ufeffx y\r\n4e1\t30\r\n\r\n 80.5  60 ", "40,30\n80.5, 60", "# x y\n" + ROWS]
)
@pytest.mark.parametrize("directory", ["images", "labels", "gt", "points"])
def test_point_files_are_read_without_a_list(tmp_path, rows, directory):
    dataset = open_dataset(write_dataset(tmp_path, {f"{directory}/a.txt": rows}))
    assert (dataset.layout, get_sorted_heads(dataset), dataset.problems) == ("P2PNet", EXPECTED, ())


@pytest.mark.parametrize("list_name", ["{}.list", "shanghai_tech_part_a_{}.list", "{}.txt"])
@pytest.mark.parametrize("prefix", ["", "./", "/home/user/data/", "D:\\data\\"])
def test_lists_give_splits_and_pair_files(tmp_path, list_name, prefix):
    files = {"gt/GT 1.txt": ROWS, "gt/GT 2.txt": ""}
    for number, split in enumerate(("train", "test"), 1):
        row = f"{prefix}frames/IMG {number}.jpg {prefix}gt/GT {number}.txt\r\n"
        files[list_name.format(split)] = row
    dataset = open_dataset(write_dataset(tmp_path, files, ["frames/IMG 1.jpg", "frames/IMG 2.jpg"]))
    assert get_heads_by_name(dataset) == {"IMG 1.jpg": EXPECTED, "IMG 2.jpg": []}
    assert (dataset.split("test")[0].image.name, dataset.problems) == ("IMG 2.jpg", ())


def test_text_files_beside_another_layout_are_read_only_on_request(tmp_path):
    files = {"a.txt": ROWS, "train.list": "images/a.jpg a.txt", "a.csv": "x,y\n1,2"}
    assert open_dataset(write_dataset(tmp_path, files)).layout == "CSV"
    assert get_sorted_heads(open_dataset(tmp_path / "train.list")) == EXPECTED


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": ROWS + "1 2 3"}, r"a\.txt, line 3: expected two numbers"),
        ({"a.txt": ROWS + "1 nan"}, r"a\.txt, line 3: .*finite"),
        ({"a.txt": "0.1 0.2\n" * 3}, "give pixels, not fractions"),
        ({"train.list": "a.jpg b.txt"}, r"train\.list, line 1: the label file b\.txt is missing"),
        ({"train.list": "a.jpg a.txt\nb.jpg"}, r"train\.list, line 2: expected an image's path"),
    ],
)
def test_malformed_file_error_has_line_number(tmp_path, files, message):
    with pytest.raises(HeadtallyError, match=message):
        open_dataset(write_dataset(tmp_path, {"a.txt": ROWS} | files))
