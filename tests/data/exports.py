"""Writes the same annotations of `a.jpg` in each tool's format.

An annotation is (geometry, class name, x, y, width, height), where (x, y) is the centre.
"""

import csv
import io
import json

from tests.data.files import write_image, write_text

WIDTH, HEIGHT = 200, 100


def create_point(x, y, name="head"):
    return ("point", name, x, y, 0, 0)


def create_box(x, y, name="head", width=8, height=8):
    return ("box", name, x, y, width, height)


def build_cvat_files(annotations):
    elements = [
        f'<points label="{name}" points="{x},{y}"/>'
        if geometry == "point"
        else f'<box label="{name}" xtl="{x - w / 2}" ytl="{y - h / 2}" '
        f'xbr="{x + w / 2}" ybr="{y + h / 2}"/>'
        for geometry, name, x, y, w, h in annotations
    ]
    return {"annotations.xml": wrap_cvat_elements("".join(elements))}


def wrap_cvat_elements(elements):
    image = f'<image name="a.jpg" width="{WIDTH}" height="{HEIGHT}">{elements}</image>'
    return f"<annotations>{image}</annotations>"


def build_studio_result(result_type, result_id=None, **value):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"id": result_id, "type": result_type, "value": value} | size


def build_studio_task(results, url="/data/upload/1/0a1b2c3d-a.jpg"):
    return {"data": {"image": url}, "annotations": [{"result": results}]}


def build_studio_files(annotations):
    results = []
    for index, (geometry, name, x, y, w, h) in enumerate(annotations):
        value = {"x": 100 * (x - w / 2) / WIDTH, "y": 100 * (y - h / 2) / HEIGHT, "width": 0.5}
        if geometry == "box":
            value |= {"width": 100 * w / WIDTH, "height": 100 * h / HEIGHT}
        result_type = "keypointlabels" if geometry == "point" else "rectanglelabels"
        value[result_type] = [name]
        results.append(build_studio_result(result_type, f"r{index}", **value))
    return {"export.json": json.dumps([build_studio_task(results)])}


def build_labelme_files(annotations):
    shapes = [
        {"label": name, "shape_type": "point", "points": [[x, y]]}
        if geometry == "point"
        else {
            "label": name,
            "shape_type": "rectangle",
            "points": [[x + w / 2, y + h / 2], [x - w / 2, y - h / 2]],
        }
        for geometry, name, x, y, w, h in annotations
    ]
    return {"a.json": json.dumps({"shapes": shapes, "imagePath": "a.jpg"})}


def build_coco_files(annotations):
    names = sorted({annotation[1] for annotation in annotations})
    entries = [
        {"image_id": 7, "category_id": names.index(name)}
        | ({"bbox": [x - w / 2, y - h / 2, w, h]} if w else {"keypoints": [x, y, 2]})
        for _, name, x, y, w, h in annotations
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    return {"coco.json": build_coco_json(entries, categories)}


def build_coco_json(annotations, categories):
    images = [{"id": 7, "file_name": "a.jpg", "width": WIDTH, "height": HEIGHT}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def build_via_regions(annotations):
    return [
        {
            "shape_attributes": {"name": "point", "cx": x, "cy": y}
            if geometry == "point"
            else {"name": "rect", "x": x - w / 2, "y": y - h / 2, "width": w, "height": h},
            "region_attributes": {"occluded": "no", "class": name},
        }
        for geometry, name, x, y, w, h in annotations
    ]


def build_via_json_files(annotations):
    entry = {"filename": "a.jpg", "size": 9, "regions": build_via_regions(annotations)}
    return {"via.json": json.dumps({"a.jpg9": entry})}


def build_via_1_files(annotations):
    entry = {"filename": "a.jpg", "regions": dict(enumerate(build_via_regions(annotations)))}
    return {"via.json": json.dumps({"a.jpg": entry})}


def build_via_project_files(annotations):
    metadata = json.loads(build_via_json_files(annotations)["via.json"])
    return {"via.json": json.dumps({"_via_settings": {}, "_via_img_metadata": metadata})}


def build_via_csv_files(annotations):
    text = io.StringIO()
    text.write("#filename,file_size,file_attributes,region_count,region_id,")
    text.write("region_shape_attributes,region_attributes\n")
    regions = build_via_regions(annotations) or [{"shape_attributes": {}, "region_attributes": {}}]
    for index, region in enumerate(regions):
        row = ["a.jpg", 9, "{}", len(annotations), index, *map(json.dumps, region.values())]
        csv.writer(text).writerow(row)
    return {"via.csv": text.getvalue()}


def build_via_3_files(annotations):
    names = sorted({annotation[1] for annotation in annotations})
    metadata = {
        f"1_{index}": {
            "vid": "1",
            "z": [],
            "xy": [1, x, y] if geometry == "point" else [2, x - w / 2, y - h / 2, w, h],
            "av": {"1": str(names.index(name))},
        }
        for index, (geometry, name, x, y, w, h) in enumerate(annotations)
    }
    project = {
        "attribute": {"1": {"aname": "Class", "options": dict(enumerate(names))}},
        "file": {"4": {"fid": 4, "fname": "a.jpg"}},
        "view": {"1": {"fid_list": [4]}},
        "metadata": metadata,
    }
    return {"via.json": json.dumps(project)}


def build_yolo_files(annotations):
    names = sorted({annotation[1] for annotation in annotations})
    rows = [
        f"{names.index(name)} {x / WIDTH} {y / HEIGHT} {w / WIDTH} {h / HEIGHT}\n"
        for _, name, x, y, w, h in annotations
    ]
    return {"labels/a.txt": "".join(rows), "classes.txt": "\n".join(names)}


MIXED_SHAPE_BUILDERS = (
    *(build_cvat_files, build_studio_files, build_labelme_files, build_coco_files),
    *(build_via_json_files, build_via_1_files, build_via_project_files, build_via_csv_files),
    build_via_3_files,
)
BOX_BUILDERS = (*MIXED_SHAPE_BUILDERS, build_yolo_files)


def write_dataset(directory, files, images=("images/a.jpg",)):
    for name in images:
        write_image(directory / name, (WIDTH, HEIGHT))
    for name, content in files.items():
        write_text(directory / name, content)
    return directory


def get_sorted_heads(dataset):
    """Return the only sample's points, rounded to 0.01 pixels."""
    (sample,) = dataset.samples
    return sorted(sample.points.astype(float).round(2).tolist())
