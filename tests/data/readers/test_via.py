import pytest

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from tests.data.exports import build_via_csv_files, create_point, get_sorted_heads, write_dataset

CSV_TEXT = build_via_csv_files([create_point(40, 30)])["via.csv"]


@pytest.mark.parametrize("content", [CSV_TEXT[1:], "\ufeffNorth gate\n\n" + CSV_TEXT + ",,,\n"])
def test_csv_variants_give_same_result(tmp_path, content):
    dataset = open_dataset(write_dataset(tmp_path, {"via.csv": content}))
    assert (dataset.layout, get_sorted_heads(dataset)) == ("VIA", [[40, 30]])


@pytest.mark.parametrize(
    ("row", "message"),
    [("a.jpg,9,{},2,1,,{}", "expected a JSON object"), ("a.jpg,9", "2 values under 7")],
)
def test_malformed_csv_error_has_line_number(tmp_path, row, message):
    with pytest.raises(HeadtallyError, match=rf"via\.csv, line 3: {message}"):
        open_dataset(write_dataset(tmp_path, {"via.csv": CSV_TEXT + row}))
