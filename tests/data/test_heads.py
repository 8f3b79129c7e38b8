"""The conversion of shapes to heads, through every format that has shapes."""

import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from tests.data import exports
from tests.data.exports import create_box, create_point, get_sorted_heads, write_dataset

parametrize_box_formats = pytest.mark.parametrize("build_files", exports.BOX_BUILDERS)
parametrize_mixed_formats = pytest.mark.parametrize("build_files", exports.MIXED_SHAPE_BUILDERS)
create_body = partial(create_box, name="person", width=20, height=60)


def open_cvat_elements(directory, elements):
    return open_dataset(write_dataset(directory, {"a.xml": exports.wrap_cvat_elements(elements)}))


@given(
    st.sampled_from(exports.MIXED_SHAPE_BUILDERS),
    st.dictionaries(
        st.tuples(st.integers(1, 9), st.integers(1, 4)),
        st.sets(st.sampled_from(["point", "head", "face"]), min_size=1),
        min_size=1,
    ),
    st.booleans(),
)
def test_each_person_counts_once_however_annotated(tmp_path_factory, build_files, people, bodies):
    annotations, expected = [], sorted([20 * column, 20 * row] for column, row in people)
    for (column, row), names in people.items():
        x, y = 20 * column, 20 * row
        annotations += [
            create_point(x, y) if name == "point" else create_box(x, y, name)
            for name in sorted(names)
        ]
        annotations += [create_body(x, y + 20)] if bodies else []
    directory = write_dataset(tmp_path_factory.mktemp("data"), build_files(annotations))
    assert get_sorted_heads(open_dataset(directory)) == expected


@parametrize_box_formats
@pytest.mark.parametrize("name", ["head", "Heads", "person_head", "humanHead", "face"])
def test_overlapping_head_boxes_give_their_centres(tmp_path, build_files, name):
    files = build_files([create_box(40, 30, name), create_box(42, 31, name)])
    dataset = open_dataset(write_dataset(tmp_path, files))
    assert (get_sorted_heads(dataset), dataset.problems) == ([[40, 30], [42, 31]], ())


@parametrize_mixed_formats
def test_point_merges_with_only_one_box_and_is_reported(tmp_path, build_files):
    files = build_files([create_point(41, 30), create_box(40, 30), create_box(42, 31)])
    dataset = open_dataset(write_dataset(tmp_path, files))
    assert len(get_sorted_heads(dataset)) == 2
    assert "each pair counts once" in dataset.problems[0]


@parametrize_box_formats
@pytest.mark.parametrize("name", ["person", "Pedestrian", "label1", "headlight", "no_head"])
def test_boxes_without_heads_are_rejected(tmp_path, build_files, name):
    write_dataset(tmp_path, build_files([create_body(40, 40, name=name)]))
    with pytest.raises(HeadtallyError, match=f"'{name}'.*whole bodies.*name the class `head`"):
        open_dataset(tmp_path)


@parametrize_box_formats
def test_image_with_a_body_without_a_head_is_skipped(tmp_path, build_files):
    files = build_files([create_box(40, 20), create_body(40, 40), create_body(44, 40)])
    dataset = open_dataset(write_dataset(tmp_path, files), allow_empty=True)
    assert (dataset.samples, dataset.skipped) == ((), ("train",))
    assert "1 boxes or polygons of the class 'person'" in dataset.problems[0]


@parametrize_mixed_formats
def test_boxes_of_the_points_class_are_not_ignored(tmp_path, build_files):
    write_dataset(tmp_path, build_files([create_point(9, 9, "Kopf"), create_box(40, 30, "Kopf")]))
    with pytest.raises(HeadtallyError, match="'Kopf' contain no marked head"):
        open_dataset(tmp_path)


@parametrize_box_formats
def test_other_classes_are_ignored_and_reported(tmp_path, build_files):
    files = build_files([create_box(40, 30), create_box(80, 30, "car"), create_box(9, 9, "car")])
    dataset = open_dataset(write_dataset(tmp_path, files))
    assert get_sorted_heads(dataset) == [[40, 30]]
    assert "2 shapes are not counted, since their class ('car')" in dataset.problems[0]


@parametrize_box_formats
def test_unnamed_boxes_are_heads_only_with_the_proportions_of_heads(tmp_path, build_files):
    dataset = open_dataset(write_dataset(tmp_path, build_files([create_box(40, 30, "")])))
    assert get_sorted_heads(dataset) == [[40, 30]]
    assert "the boxes have no class name" in dataset.problems[0]
    with pytest.raises(HeadtallyError, match="whole bodies"):
        open_dataset(write_dataset(tmp_path, build_files([create_body(40, 40, name="")])))


@parametrize_mixed_formats
def test_dataset_without_heads_is_rejected(tmp_path, build_files):
    write_dataset(tmp_path, build_files([]))
    with pytest.raises(HeadtallyError, match="no image has a labelled head"):
        open_dataset(tmp_path)
    assert get_sorted_heads(open_dataset(tmp_path, allow_empty=True)) == []


@pytest.mark.parametrize(
    "elements",
    [
        '<ellipse label="head" cx="40" cy="30" rx="4" ry="5"/>',
        '<polygon label="head" points="36,26;44,26;43,34"/>',
        '<mask label="head" rle="0, 64" left="36" top="26" width="8" height="8"/>',
        '<skeleton label="person"><points label="1" points="40,30"/></skeleton>',
        '<skeleton label="person"><points label="head" points="40,30"/>'
        '<points label="left_knee" points="38,80"/></skeleton>',
        '<skeleton label="person"><points label="nose" outside="1" points="0,0"/>'
        '<points label="leftEye" points="38,30"/><points label="rightEye" points="42,30"/>'
        "</skeleton>",
        '<points label="nose" points="40,30" group_id="1"/>'
        '<points label="left_hip" points="40,70" group_id="1"/>',
        '<skeleton label="person"><points label="nose" points="40,30"/></skeleton>'
        '<skeleton label="dog"><points label="nose" points="90,90"/></skeleton>',
    ],
    ids=range(8),
)
def test_cvat_shape_gives_one_head(tmp_path, elements):
    assert get_sorted_heads(open_cvat_elements(tmp_path, elements)) == [[40, 30]]


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        (
            '<skeleton label="person"><points label="head" outside="1" points="4,3"/>'
            '<points label="knee" points="38,80"/></skeleton>',
            "skeleton of the class 'person' has no single head position",
        ),
        (
            '<skeleton label="person"><points label="head1" points="4,3"/>'
            '<points label="head2" points="38,80"/></skeleton>',
            "no single head position",
        ),
        ('<points label="nose" points="4,3"/><points label="knee" points="4,9"/>', "not grouped"),
        ('<points label="head" points="4,3"/><cuboid label="person"/>', "a cuboid of the class"),
    ],
    ids=range(4),
)
def test_cvat_person_without_head_position_is_rejected(tmp_path, elements, message):
    with pytest.raises(HeadtallyError, match=message):
        open_cvat_elements(tmp_path, elements)


def test_grouped_head_points_stay_separate(tmp_path):
    elements = "".join(f'<points label="head" points="{x},3" group_id="1"/>' for x in (4, 9))
    assert get_sorted_heads(open_cvat_elements(tmp_path, elements)) == [[4, 3], [9, 3]]


def test_labelme_circle_and_pose_give_one_head_each(tmp_path):
    shapes = [
        {"label": "head", "shape_type": "circle", "points": [[40, 30], [43, 34]]},
        {"label": "nose", "shape_type": "point", "points": [[90, 20]], "group_id": 0},
        {"label": "ankle", "shape_type": "point", "points": [[90, 80]], "group_id": 0},
    ]
    dataset = open_dataset(write_dataset(tmp_path, {"a.json": json.dumps({"shapes": shapes})}))
    assert get_sorted_heads(dataset) == [[40, 30], [90, 20]]
