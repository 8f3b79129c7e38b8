from fractions import Fraction

import numpy as np
import pytest

from headtally import HeadtallyError
from headtally.media.aspect import apply_aspect, parse_aspect


@pytest.mark.parametrize(
    ("text", "expected"),
    [("16:9", "16/9"), (" 4 / 3 ", "4/3"), ("1.78", "1.78"), ("2.35:1", "2.35"), ("9:16", "9/16")],
)
def test_aspect_is_parsed(text, expected):
    assert parse_aspect(text) == Fraction(expected)


@pytest.mark.parametrize("text", ["", "0", "16:0", "0:0", "-1", "169", "nan", "1e9", "4:3:2"])
def test_invalid_aspect_is_rejected(text):
    with pytest.raises(HeadtallyError, match="16:9"):
        parse_aspect(text)


@pytest.mark.parametrize(
    ("stored_wh", "aspect", "expected_wh"),
    [
        ((960, 1080), "16:9", (1920, 1080)),
        ((704, 288), "4:3", (704, 528)),
        ((1920, 1080), "1.78", (1920, 1080)),
    ],
)
def test_only_the_squeezed_axis_is_enlarged(stored_wh, aspect, expected_wh):
    pixels = np.zeros((*stored_wh[::-1], 3), np.uint8)
    assert apply_aspect(pixels, parse_aspect(aspect)).shape[1::-1] == expected_wh
