"""Classifies the class and keypoint names of an annotation file by the words in them."""

from __future__ import annotations

import re
from functools import lru_cache

_HEAD_WORDS = {"head", "heads", "hbox"}
_FACE_WORDS = {"face", "faces"}
_FACIAL_LANDMARK_WORDS = {"nose", "eye", "eyes", "ear", "ears", "chin", "forehead", "mouth"}
_JOINT_WORDS = {
    *("neck", "shoulder", "elbow", "wrist", "hand", "thorax", "pelvis", "hip", "knee", "ankle"),
    *("foot", "feet", "heel", "toe"),
}
_PERSON_WORDS = {
    *("person", "persons", "people", "pedestrian", "pedestrians", "human", "humans", "body"),
    *("bodies", "man", "men", "woman", "women", "male", "female", "adult", "child", "children"),
    *("rider", "cyclist", "passenger", "worker", "crowd", "helmet", "hardhat", "fbox", "vbox"),
}
_NEGATION_WORDS = {"no", "not", "non", "without"}
_REGION_NAMES = ("region", "roi")


def is_head_name(name: str) -> bool:
    """True for `head`, `Heads`, `person_head` and face names; False for `headlight`, `no head`."""
    words = _split_words(name)
    return bool(words & (_HEAD_WORDS | _FACE_WORDS)) and not words & _NEGATION_WORDS


def is_face_name(name: str) -> bool:
    return is_head_name(name) and not _split_words(name) & _HEAD_WORDS


def is_person_name(name: str) -> bool:
    """True for a name that denotes a person or a person's head."""
    return is_head_name(name) or bool(_split_words(name) & _PERSON_WORDS)


def is_head_keypoint_name(name: str) -> bool:
    return is_head_name(name) or bool(_split_words(name) & _FACIAL_LANDMARK_WORDS)


def is_keypoint_name(name: str) -> bool:
    """True for any body part of a pose, such as `head`, `left_eye` or `rightKnee`."""
    return is_head_keypoint_name(name) or bool(_split_words(name) & _JOINT_WORDS)


def is_region_name(name: str) -> bool:
    return name.strip().lower() in _REGION_NAMES


@lru_cache(maxsize=1024)
def _split_words(name: str) -> frozenset[str]:
    """Split at camelCase boundaries and at every character that is not a letter."""
    return frozenset(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
