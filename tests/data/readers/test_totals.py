"""The reader of plain totals."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headtally.data import open_dataset
from headtally.data.readers.totals import MAX_TOTAL, read_totals
from headtally.errors import HeadtallyError
from tests.data.files import write_image, write_text

CLEAN = "image,count\na.jpg,1234\nb.jpg,12\ncafé.jpg,0\n"
EXPECTED = {"a.jpg": 1234, "b.jpg": 12, "café.jpg": 0}

VARIANTS = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "title and empty rows": "Count by image, May\n\n" + CLEAN.replace("\n", "\n,\n"),
    "column aliases": CLEAN.replace("image,count", "File name,Number of people"),
    "other columns": ",total,count,image\n0,1,1234,a.jpg\n1,2,12,b.jpg\n2,3,0,café.jpg\n",
    "no suffixes": CLEAN.replace(".jpg", ""),
    "comma grouping": CLEAN.replace("1234", '"1,234"'),
    "space grouping": CLEAN.replace("1234", "1\u202f234"),
    "decimal points": 'image,count\na.jpg,"1,234.00"\nb.jpg,12.00\ncafé.jpg,0.00\n',
    "decimal commas": "image;count\na.jpg;1.234,00\nb.jpg;12,00\ncafé.jpg;0,00\n",
    "sum row": CLEAN + "Total,1246\n",
    "unnamed sum row": CLEAN + ",1246\n",
    "note row": CLEAN + "counted on 3 May,\n",
    "concatenated files": CLEAN.replace("b.jpg", "image,count\nb.jpg"),
}


@pytest.fixture
def open_totals(tmp_path):
    for name in EXPECTED:
        write_image(tmp_path / name)

    def open_totals(content):
        write_text(tmp_path / "totals.csv", content)
        return open_dataset(tmp_path)

    return open_totals


def get_counts_by_name(dataset):
    return {sample.image.name: sample.count for sample in dataset.samples}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_spreadsheet_variants_give_the_same_totals(open_totals, content):
    dataset = open_totals(content)
    assert (get_counts_by_name(dataset), dataset.problems) == (EXPECTED, ())
    assert not any(sample.has_points for sample in dataset.samples)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (CLEAN.replace(",12\n", f",{cell}\n"), "line 3: the count must be a number")
            for cell in ("-3", "nan", "inf", "1e9", "about 12", "10-15", "1_2", "#REF!", "1 2")
        ),
        (CLEAN.replace("1234", "1.234"), "line 2: 1.234 may be thousands or a fraction"),
        ("image;count\na.jpg;1,234\n", "line 2: 1,234 may be thousands or a fraction"),
        (CLEAN.replace("1234", "1,234"), "line 2: 3 values under 2 column names"),
        (CLEAN + "b.jpg,13\n", "line 5: b.jpg has an earlier row"),
        (CLEAN + "B.JPG,13\n", "labelled twice"),
        (CLEAN + ",13\n", "line 5: the image's name is missing"),
        ("image,people,heads\na.jpg,1,2\n", "people or heads; rename one"),
        ("image,count\na.jpg,0\n", "no image has a labelled head"),
        ("source,count,error,frame,time,warning\na.jpg,3.2,,0,0,\n", "no labels in"),
    ],
)
def test_invalid_totals_are_rejected(open_totals, content, message):
    with pytest.raises(HeadtallyError, match=message):
        open_totals(content)


def test_empty_count_is_unlabelled_instead_of_zero(open_totals):
    dataset = open_totals(CLEAN.replace(",12\n", ",\n"))
    assert get_counts_by_name(dataset) == {"a.jpg": 1234, "café.jpg": 0}
    assert "images without a label are not used: 1" in dataset.problems[0]


def test_repeated_row_counts_once_and_is_reported(open_totals):
    dataset = open_totals(CLEAN + "b.jpg,12\n")
    assert get_counts_by_name(dataset) == EXPECTED
    assert "not added up" in dataset.problems[0]


def test_split_scene_and_fractional_count_are_read(open_totals):
    (sample,) = open_totals("image,count,split,scene\na.jpg,12.5,Test,gate\n").samples
    assert (sample.count, sample.split, sample.part) == (12.5, "test", "gate")


def test_points_take_precedence_over_totals(open_totals, tmp_path):
    write_text(tmp_path / "points.csv", "image,x,y\na.jpg,3,4\n")
    assert get_counts_by_name(open_totals(CLEAN + "b.jpg,many\n")) == {"a.jpg": 1}
    write_text(tmp_path / "points.csv", "image,x,y\na.jpg,3,four\n")
    with pytest.raises(HeadtallyError, match=r"points\.csv, line 2"):
        open_totals(CLEAN)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, MAX_TOTAL * 4), min_size=1, max_size=4),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_locale_formats_round_trip(tmp_path_factory, quarters, separators):
    counts, translation = [value / 4 for value in quarters], str.maketrans(",.", separators)
    rows = [f"{n}.jpg;{f'{count:,.2f}'.translate(translation)}" for n, count in enumerate(counts)]
    path = write_text(tmp_path_factory.getbasetemp() / "t.csv", "\n".join(["image;count", *rows]))
    assert [label.total for label in read_totals(path)] == counts
