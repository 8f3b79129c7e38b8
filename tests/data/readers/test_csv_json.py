"""The CSV and JSON point readers."""

import json

import pytest

from headtally.data import labels, open_dataset
from headtally.errors import HeadtallyError
from tests.data.files import get_heads_by_name, write_image, write_text

CLEAN = "image,x,y\na.jpg,10.5,20.25\na.jpg,40,30\ncafé.jpg,,\n"
EXPECTED = {"a.jpg": [[10.5, 20.25], [40, 30]], "café.jpg": []}


@pytest.fixture
def open_labels(tmp_path):
    for name in EXPECTED:
        write_image(tmp_path / name)

    def open_labels(content, name="labels.csv"):
        write_text(tmp_path / name, content)
        return open_dataset(tmp_path)

    return open_labels


CSV_VARIANTS = {
    "clean": CLEAN,
    "a BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": "image;x;y\na.jpg;10,5;20,25\na.jpg;40;30\ncafé.jpg;;\n",
    "tabs": CLEAN.replace(",", "\t"),
    "capitals": CLEAN.upper(),
    "a decomposed accent": CLEAN.replace("é", "e\u0301"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "a title": "Heads at the north gate, May\n\n" + CLEAN,
    "a separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "other columns": ",Y (px),X (px),File name\n0,20.25,10.5,a.jpg\n1,30,40,a.jpg\n2,,,café.jpg",
    "Windows paths": CLEAN.replace("a.jpg", "C:\\Users\\me\\a.jpg"),
    "no suffixes": CLEAN.replace(".jpg", ""),
    "two files joined": CLEAN.replace("café", "image,x,y\ncafé"),
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variants_give_same_result(open_labels, content):
    dataset = open_labels(content)
    assert (dataset.layout, get_heads_by_name(dataset), dataset.problems) == ("CSV", EXPECTED, ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "a.jpg,ten,3\n", "line 5: 'ten' is not a number"),
        ("A title\n\n" + CLEAN + "a.jpg,3\n", "line 7: a head needs both x and y"),
        (CLEAN + "a.jpg,nan,3\n", "line 5: .*not a finite number"),
        (CLEAN + "a.jpg,1e99,3\n", "line 5: .*not a finite number"),
        (CLEAN + ",1,3\n", "line 5: the image's name is missing"),
        (CLEAN + "a.jpg,1,5,3,5\n", "line 5: 5 values under 3 column names"),
        (CLEAN + 'a.jpg,"1,234",3\n', "line 5: 1,234 may be thousands or a fraction"),
        (CLEAN + 'a.jpg,"1,3\n', "line 5: unexpected end"),
        ("image,x,x,y\na.jpg,1,2,3\n", "line 1: two columns are called x"),
        ("image,x,y,split\na.jpg,1,2,dev\n", "line 2: the split must be train, val or test"),
        ("image,x,y\n" + "a.jpg,0.5,0.25\n" * 3, "give pixels, not fractions"),
        (CLEAN.partition("\n")[2], "no row names the columns image, x and y"),
        (CLEAN.replace("image", "bild"), "no column called image"),
        (CLEAN.encode("cp1252"), "line 4: not UTF-8"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_malformed_csv_error_has_line_number(open_labels, content, message):
    with pytest.raises(HeadtallyError, match=rf"labels\.csv.*{message}"):
        open_labels(content)


@pytest.mark.parametrize(
    "content",
    [
        EXPECTED,
        {name: {"points": heads} for name, heads in EXPECTED.items()},
        {name: [{"x": x, "y": y} for x, y in heads] for name, heads in EXPECTED.items()},
        [{"Image": name, "Points": heads} for name, heads in EXPECTED.items()],
        {"images": [{"file_name": name, "points": heads} for name, heads in EXPECTED.items()]},
    ],
)
def test_json_variants_give_same_result(open_labels, content):
    dataset = open_labels("\ufeff" + json.dumps(content), "labels.json")
    assert (dataset.layout, get_heads_by_name(dataset)) == ("JSON", EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a.jpg": [[1, 2]],\n "b.jpg": [[1, 2],]}', "line 2: not valid JSON"),
        ('{"a.jpg": [[1, 2]], "a.jpg": []}', "duplicate key"),
        ('{"a.jpg": [[1, 2, 3]]}', r"a\.jpg.*two numbers"),
        ('{"a.jpg": 57}', r"a\.jpg.*a list of \[x, y\]"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(5),
)
def test_malformed_json_error_names_file(open_labels, content, message):
    with pytest.raises(HeadtallyError, match=rf"labels\.json.*{message}"):
        open_labels(content, "labels.json")


def test_one_file_per_image(open_labels, tmp_path):
    write_text(tmp_path / "café.csv", "x,y\n")
    assert get_heads_by_name(open_labels("x,y\n10.5,20.25\n40,30\n", "a.csv")) == EXPECTED


def test_columns_define_split_and_scene(open_labels):
    dataset = open_labels(
        "image,x,y,Split,camera\na.jpg,1,2,Validation,gate\ncafé.jpg,,,train,hall\n"
    )
    assert [(s.split, s.part) for s in dataset.samples] == [("val", "gate"), ("train", "hall")]


def test_oversized_file_is_rejected(open_labels, monkeypatch):
    monkeypatch.setattr(labels, "MAX_BYTES", len(CLEAN) - 1)
    with pytest.raises(HeadtallyError, match="over the limit"):
        open_labels(CLEAN)
