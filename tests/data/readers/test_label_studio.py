import base64
import json

import pytest

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from tests.data.exports import (
    build_studio_result,
    build_studio_task,
    get_sorted_heads,
    write_dataset,
)

POSITION = {"x": 20, "y": 30, "width": 0.5}
HEAD = build_studio_result("keypointlabels", "r0", keypointlabels=["head"], **POSITION)
ENCODED_URI = base64.urlsafe_b64encode(b"s3://bucket/gate/a b.jpg").decode()


def open_tasks(directory, tasks, images=("a.jpg",)):
    return open_dataset(write_dataset(directory, {"export.json": json.dumps(tasks)}, images))


@pytest.mark.parametrize(
    ("url", "image"),
    [
        ("/data/upload/1/0a1b2c3d-north_gate_2.jpg", "north gate (2).jpg"),
        ("/data/upload/1/north_gate_2.jpg", "north gate (2).jpg"),
        ("/data/upload/1/0a1b2c3d-caf%C3%A9_12.30.jpg", "café 12.30.jpg"),
        ("/data/upload/1/0a1b2c3d-cafe.jpg", "cafe\u0301.jpg"),
        (f"/data/upload/{'0a' * 16}-a_b.jpg", "a b.jpg"),
        ("https://studio.example/data/upload/1/0a1b2c3d-a_b.jpg", "a b.jpg"),
        ("/storage-data/uploaded/?filepath=upload/1/0a1b2c3d-a_b.jpg", "a b.jpg"),
        ("s3://bucket/gate/a #1.jpg", "gate/a #1.jpg"),
        ("gs://bucket/gate/50%25.jpg", "50%25.jpg"),
        ("azure-blob://container/gate/a.jpg", "gate/a.jpg"),
        ("https://bucket.example/gate/a%20b.jpg?X-Amz-Signature=1", "gate/a b.jpg"),
        (f"/tasks/7/presign/?fileuri={ENCODED_URI}", "gate/a b.jpg"),
        (f"/tasks/7/resolve/?fileuri={ENCODED_URI.rstrip('=')}", "gate/a b.jpg"),
        ("/tasks/7/presign/?fileuri=s3%3A%2F%2Fbucket%2Fgate%2Fa.jpg", "gate/a.jpg"),
    ],
)
@pytest.mark.parametrize("data_key", ["image", "photo"])
def test_url_resolves_to_local_image(tmp_path, url, image, data_key):
    task = build_studio_task([HEAD]) | {"data": {"note": "north", data_key: url}}
    (sample,) = open_tasks(tmp_path, [task], [image, "1/other.jpg"]).samples
    assert sample.image == tmp_path.resolve() / image


def test_upload_name_that_matches_two_images_is_rejected(tmp_path):
    task = build_studio_task([HEAD], "/data/upload/1/0a1b2c3d-a_b.jpg")
    with pytest.raises(HeadtallyError, match=r"may be .*a b\.jpg or .*a_b\.jpg"):
        open_tasks(tmp_path, [task], ["a b.jpg", "a_b.jpg"])


@pytest.mark.parametrize(
    "results",
    [
        [HEAD, build_studio_result("number", "r0", number=2, **POSITION)],
        [build_studio_result("choices", "r0", choices=["hat"], **POSITION), HEAD],
        [HEAD, build_studio_result("textarea", "r0", text=["a"], **POSITION)],
        [HEAD, build_studio_result("taxonomy", "r0", taxonomy=[["a", "b"]], **POSITION)],
        [HEAD, build_studio_result("rating", "whole-image", rating=3)],
        [
            build_studio_result("keypoint", "r0", **POSITION),
            build_studio_result("labels", "r0", labels=["head"], **POSITION),
        ],
        [{"type": "keypointlabels", "value": POSITION}],  # imported without a size or an ID
        [HEAD | {"original_width": 1, "original_height": 1}],
        [build_studio_result("ellipselabels", x=20, y=30, radiusX=2, radiusY=4, labels=["head"])],
        [
            build_studio_result(
                "rectanglelabels", x=25, y=26, width=4, height=20, rotation=90, labels=["head"]
            )
        ],
    ],
    ids=range(10),
)
def test_results_give_one_head(tmp_path, results):
    dataset = open_tasks(tmp_path, [build_studio_task(results)])
    assert (get_sorted_heads(dataset), dataset.problems) == ([[40, 30]], ())


@pytest.mark.parametrize("step", [1, -1])
def test_region_with_its_label_in_a_second_result(tmp_path, step):
    vertices = [[0, 0], [50, 0], [50, 100], [0, 100]]
    results = [
        HEAD,
        build_studio_result("keypointlabels", "r1", x=90, y=30, keypointlabels=["head"]),
        build_studio_result("polygon", "r2", points=vertices),
        build_studio_result("labels", "r2", points=vertices, labels=["region"]),
    ]
    dataset = open_tasks(tmp_path, [build_studio_task(results[::step])])
    assert get_sorted_heads(dataset) == [[40, 30]]
    assert dataset.samples[0].region.max(axis=0).tolist() == [100, 100]


def test_repeated_task_counts_once_unless_it_differs(tmp_path):
    assert get_sorted_heads(open_tasks(tmp_path, [build_studio_task([HEAD])] * 2)) == [[40, 30]]
    with pytest.raises(HeadtallyError, match="labelled twice with different annotations"):
        open_tasks(tmp_path, [build_studio_task([HEAD]), build_studio_task([])])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (HEAD | {"id": "r1", "item_index": 1}, "several images"),
        (build_studio_result("brushlabels", rle=[0], brushlabels=["head"]), "a brush of the class"),
    ],
)
def test_unsupported_result_is_rejected(tmp_path, result, message):
    with pytest.raises(HeadtallyError, match=message):
        open_tasks(tmp_path, [build_studio_task([HEAD, result])])
