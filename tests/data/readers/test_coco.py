import pytest

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from tests.data.exports import build_coco_json, get_sorted_heads, write_dataset

CATEGORIES = [
    {"id": 1, "name": "person", "keypoints": ["nose", "left_eye", "left_ankle"]},
    {"id": 2, "name": "head", "keypoints": ["centre"]},
    {"id": 3, "name": "region"},
]
HEAD = {"category_id": 2, "bbox": [36, 26, 8, 8]}


def open_annotations(directory, *annotations, name="coco.json"):
    content = build_coco_json([{"image_id": 7} | entry for entry in annotations], CATEGORIES)
    return open_dataset(write_dataset(directory, {name: content}))


@pytest.mark.parametrize(
    "annotation",
    [
        {"category_id": 1, "keypoints": [39, 31, 2, 41, 29, 1, 40, 90, 2], "bbox": [0, 0, 99, 99]},
        {"category_id": 1, "keypoints": [40, 30, 2, 0, 0, 0, 0, 0, 0]},
        HEAD | {"keypoints": [0, 0, 0]},
        HEAD | {"image_id": "7", "keypoints": [], "segmentation": []},
        {"category_id": 2, "segmentation": [[36, 26, 44, 26, 44, 34]]},
    ],
    ids=range(5),
)
def test_annotation_gives_one_head(tmp_path, annotation):
    dataset = open_annotations(tmp_path, annotation)
    assert (dataset.layout, get_sorted_heads(dataset), dataset.problems) == ("COCO", [[40, 30]], ())


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (HEAD | {"iscrowd": 1}, "iscrowd"),
        (HEAD | {"image_id": 8}, "annotation 2: image_id 8 is not in `images`"),
        (HEAD | {"bbox": [1, 2]}, "annotation 2: expected `keypoints`, or `bbox`"),
        (HEAD | {"keypoints": [1, 2, 2, 3, 4, 2]}, "one annotation per person"),
        ({"category_id": 1, "keypoints": [0, 0, 0, 0, 0, 0, 9, 9, 2]}, "no single head position"),
    ],
)
def test_annotation_without_head_position_is_rejected(tmp_path, annotation, message):
    with pytest.raises(HeadtallyError, match=message):
        open_annotations(tmp_path, HEAD, annotation)


def test_region_and_split_are_read(tmp_path):
    region = {"category_id": 3, "bbox": [0, 0, 99, 99], "segmentation": [[0, 0, 99, 0, 0, 99]]}
    name = "annotations/instances_test2017.json"
    (sample,) = open_annotations(tmp_path, HEAD, region, name=name).samples
    assert (sample.split, sample.region.tolist()) == ("test", [[0, 0], [99, 0], [0, 99]])
