"""The XML export "CVAT for images 1.1"."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException, ElementTree

from headtally.data.labels import (
    Label,
    Shape,
    parse_split_name,
    parse_teacher,
    read_bytes,
    report_parse_errors,
)
from headtally.data.shapes import (
    build_label,
    create_box,
    create_ellipse,
    create_shape,
    create_skeleton,
)
from headtally.errors import HeadtallyError


def read_cvat(path: Path) -> list[Label] | None:
    """Return None for XML that is not a CVAT export."""
    try:
        root, line_numbers = _parse_xml(path)
    except DefusedXmlException as error:
        raise HeadtallyError(
            f"{path} declares XML entities, which are never expanded; export it again from CVAT"
        ) from error
    except (ParseError, LookupError) as error:
        raise HeadtallyError(f"{path} is not valid XML: {error}") from error
    if root.tag != "annotations":
        return None
    if root.find("track") is not None:
        raise HeadtallyError(f'{path} is "CVAT for video"; export "CVAT for images 1.1" instead')
    teacher = parse_teacher(root.findtext("meta/task/name"))  # an export has its task's name
    return [
        replace(_parse_image(image, f"{path}, line {line_numbers[image]}"), teacher=teacher)
        for image in root.findall("image")
    ]


def _parse_xml(path: Path) -> tuple[Element, dict[Element, int]]:
    """Return the root element and the first line number of each element."""
    line_numbers: dict[Element, int] = {}

    def create_element(tag: str, attributes: dict[str, str]) -> Element:
        element = Element(tag, attributes)
        line_numbers[element] = parser.parser.CurrentLineNumber
        return element

    parser = ElementTree.XMLParser(target=TreeBuilder(element_factory=create_element))
    parser.feed(read_bytes(path))
    return parser.close(), line_numbers


def _parse_image(image: Element, location: str) -> Label:
    with report_parse_errors(f"{location}, image {image.get('name') or image.get('id')}"):
        shapes = [
            _parse_shape(element)
            for element in image
            if element.tag != "tag" and not _is_outside(element)
        ]
        size = (image.get("width"), image.get("height"))
        split = parse_split_name(image.get("subset", ""))
        return build_label(image.attrib["name"], shapes, size, split)


def _parse_shape(element: Element) -> Shape:
    name, values = element.get("label"), element.attrib
    match element.tag:
        case "box":
            corners = [(values["xtl"], values["ytl"]), (values["xbr"], values["ybr"])]
            return create_shape("box", name, corners)  # a rotation is about the centre
        case "ellipse":
            return create_ellipse(name, (values["cx"], values["cy"]), (values["rx"], values["ry"]))
        case "mask":
            return create_box(name, *(values[key] for key in ("left", "top", "width", "height")))
        case "skeleton":
            keypoints = [
                (child.get("label", ""), None if _is_outside(child) else _split_points(child)[0])
                for child in element.findall("points")
            ]
            return create_skeleton(name, keypoints)
        case "points":
            return create_shape("point", name, _split_points(element), values.get("group_id"))
    return create_shape(element.tag, name, _split_points(element))


def _is_outside(element: Element) -> bool:
    return element.get("outside") == "1"


def _split_points(element: Element) -> list[list[str]]:
    return [pair.split(",") for pair in element.get("points", "").split(";") if pair.strip()]
