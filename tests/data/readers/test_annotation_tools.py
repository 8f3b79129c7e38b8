"""The exports of CVAT, Label Studio and LabelMe."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from headtally.data import open_dataset
from headtally.errors import HeadtallyError
from headtally.media.images import read_image
from tests.data.files import HEADS, get_heads_by_name, write_image, write_text


def build_cvat_xml(heads, size=(64, 48), extra_shapes=""):
    points = ";".join(f"{x},{y}" for x, y in heads)
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        f'<image id="0" name="a.jpg" width="{size[0]}" height="{size[1]}">\n'
        f'<points label="head" points="{points}"/>{extra_shapes}\n</image>\n</annotations>\n'
    )


def build_studio_task(heads, size=(64, 48), url="/data/upload/3/0a1b2c3d-a.jpg"):
    result = [
        {
            "type": "keypointlabels",
            "original_width": size[0],
            "original_height": size[1],
            "value": {"x": 100 * x / size[0], "y": 100 * y / size[1], "keypointlabels": ["head"]},
        }
        for x, y in heads
    ]
    return {"data": {"image": url}, "annotations": [{"result": result}]}


def build_studio_json(heads, size=(64, 48)):
    return json.dumps([build_studio_task(heads, size)], indent=1)


def build_labelme_json(heads, size=(64, 48)):
    shapes = [{"label": "head", "shape_type": "point", "points": [head]} for head in heads]
    metadata = {"imagePath": "..\\frames\\a.jpg", "imageWidth": size[0], "imageHeight": size[1]}
    return json.dumps({"shapes": shapes, "imageData": None} | metadata, indent=1)


TOOLS = {
    "CVAT": ("annotations.xml", build_cvat_xml),
    "Label Studio": ("project-3.json", build_studio_json),
    "LabelMe": ("a.json", build_labelme_json),
}
parametrize_tool = pytest.mark.parametrize("tool", TOOLS)


def write_export(directory, tool, *arguments):
    name, build_content = TOOLS[tool]
    return write_text(directory / name, build_content(*arguments))


@parametrize_tool
@pytest.mark.parametrize("heads", [HEADS, []], ids=len)
@pytest.mark.parametrize(("prefix", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_export_is_read(tmp_path, tool, heads, prefix, line_end):
    write_image(tmp_path / "images/A.JPG")
    path = write_export(tmp_path, tool, heads)
    write_text(path, prefix + path.read_text().replace("\n", line_end))
    for root in (tmp_path, path):
        dataset = open_dataset(root, allow_empty=not heads)
        assert dataset.layout == tool
        np.testing.assert_allclose(get_heads_by_name(dataset)["A.JPG"], heads, atol=1e-4)


def test_real_cvat_export(tmp_path, data_directory):
    shutil.copy(data_directory / "annotation-formats/cvat.xml", tmp_path)
    write_image(tmp_path / "img0.jpg", (8, 8))
    write_image(tmp_path / "img1.jpg", (10, 10))
    dataset = open_dataset(tmp_path)
    assert get_heads_by_name(dataset) == {"img0.jpg": [], "img1.jpg": [[1, 2], [3, 4], [5, 6]]}
    assert "img0.jpg: has shapes but no points" in dataset.problems[0]


def test_real_label_studio_export(tmp_path, data_directory):
    shutil.copy(data_directory / "annotation-formats/label-studio.json", tmp_path)
    write_image(tmp_path / "image1.jpg", (216, 174))
    dataset = open_dataset(tmp_path)
    # One person: a nose and two eyes, whose parent is a `person` box.
    np.testing.assert_allclose(dataset.samples[0].points, [[139.2, 59.32]], atol=0.01)
    assert not dataset.problems


def write_oriented_image(path, orientation):
    """A white head at (12, 8) of the stored pixels. Returns the displayed position and size."""
    stored, exif = Image.new("RGB", (64, 48)), Image.Exif()
    stored.paste("white", (10, 6, 14, 10))
    exif[0x0112] = orientation
    stored.save(path, exif=exif, quality=95)
    with Image.open(path) as opened:
        displayed = ImageOps.exif_transpose(opened)
    return (
        np.argwhere(np.asarray(displayed)[..., 0] > 128).mean(0)[::-1] + 0.5
    ).tolist(), displayed.size


def is_point_on_white(sample):
    ((x, y),) = sample.points.astype(int)
    return read_image(sample.image)[y, x].min() > 200


@parametrize_tool
@pytest.mark.parametrize("orientation", range(1, 9))
def test_points_on_exif_rotated_image_are_aligned(tmp_path, tool, orientation):
    head, size = write_oriented_image(tmp_path / "a.jpg", orientation)
    write_export(tmp_path, tool, [head], size)
    assert is_point_on_white(open_dataset(tmp_path).samples[0])


@parametrize_tool
@pytest.mark.parametrize("orientation", range(5, 9))
def test_points_in_stored_orientation_are_rotated(tmp_path, tool, orientation):
    write_oriented_image(tmp_path / "a.jpg", orientation)
    write_export(tmp_path, tool, [[12, 8]])
    dataset = open_dataset(tmp_path)
    assert is_point_on_white(dataset.samples[0])
    assert "without its EXIF rotation" in dataset.problems[0]


@parametrize_tool
def test_resized_image_scales_points_and_cropped_image_is_rejected(tmp_path, tool):
    write_export(tmp_path, tool, HEADS)
    write_image(tmp_path / "a.jpg", (128, 96))
    np.testing.assert_allclose(open_dataset(tmp_path).samples[0].points / 2, HEADS, atol=1e-4)
    write_image(tmp_path / "a.jpg", (64, 30))
    with pytest.raises(HeadtallyError, match="labelled at 64x48 and is 64x30"):
        open_dataset(tmp_path)


@parametrize_tool
def test_truncated_file_error_has_line_number(tmp_path, tool):
    write_image(tmp_path / "a.jpg")
    path = write_export(tmp_path, tool, HEADS)
    write_text(path, "\n".join(path.read_text().splitlines()[:4]))
    with pytest.raises(HeadtallyError, match=f"{path.name}.*line 4"):
        open_dataset(tmp_path)


def test_invalid_cvat_point_error_has_line_number(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "annotations.xml", build_cvat_xml([[1, "two"]]))
    with pytest.raises(HeadtallyError, match=r"annotations\.xml, line 4, image a\.jpg: .*numbers"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("entity", ['"a.jpg"', 'SYSTEM "name.txt"'])
def test_xml_entities_are_not_expanded(tmp_path, entity):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "name.txt", "a.jpg")
    doctype = f"<!DOCTYPE annotations [<!ENTITY name {entity}>]><annotations>&name;"
    write_text(
        tmp_path / "annotations.xml", build_cvat_xml(HEADS).replace("<annotations>", doctype)
    )
    with pytest.raises(HeadtallyError, match="entities, which are never expanded"):
        open_dataset(tmp_path)


def test_region_polygon_restricts_heads(tmp_path):
    write_image(tmp_path / "a.jpg")
    region = '<polygon label="Region" points="0,0;50,0;50,48;0,48"/>'
    write_text(tmp_path / "annotations.xml", build_cvat_xml(HEADS, extra_shapes=region))
    (sample,) = open_dataset(tmp_path).samples
    assert (sample.points.tolist(), len(sample.region)) == (HEADS[:2], 4)
    assert open_dataset(tmp_path).problems == (
        "heads outside their image's region are not used: 1",
    )


def test_self_intersecting_region_is_rejected(tmp_path):
    write_image(tmp_path / "a.jpg")
    region = '<polygon label="roi" points="0,0;64,48;64,0;0,48"/>'
    write_text(tmp_path / "annotations.xml", build_cvat_xml(HEADS, extra_shapes=region))
    with pytest.raises(HeadtallyError, match="its region crosses itself"):
        open_dataset(tmp_path)


def test_skipped_task_is_not_an_empty_scene(tmp_path):
    tasks = [
        build_studio_task(HEADS, url=f"/data/local-files/?d=my%20frames/{n}.jpg") for n in "abc"
    ]
    tasks[1]["annotations"] = [{"result": [], "was_cancelled": True}]
    tasks[2]["annotations"] = []
    for name in "abc":
        write_image(tmp_path / f"my frames/{name}.jpg")
    write_text(tmp_path / "export.json", json.dumps(tasks))
    dataset = open_dataset(tmp_path)
    assert list(get_heads_by_name(dataset)) == ["a.jpg"]
    assert "without a label are not used: 2" in dataset.problems[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", "<annotations><track/></annotations>", "CVAT for images 1.1"),
        ("a.json", '[{"annotation_id": 1}]', "JSON-MIN"),
        ("a.zip", "PK", "unpack it"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
)
def test_unsupported_export_error_states_fix(tmp_path, name, content, message):
    write_text(tmp_path / name, content)
    with pytest.raises(HeadtallyError, match=message):
        open_dataset(tmp_path)
