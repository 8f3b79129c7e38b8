"""Display aspect ratios, for recorders that store squeezed frames and state no ratio."""

from __future__ import annotations

import re
from fractions import Fraction

from headtally.errors import HeadtallyError
from headtally.media.images import Pixels, resize_image

MAX_ASPECT = 10
"""A ratio above this, or below its reciprocal, is treated as a typing error."""

_NUMBER = r"\s*([0-9]{1,6}(?:\.[0-9]{1,20})?)\s*"


def parse_aspect(text: str) -> Fraction:
    """Parse the width-to-height ratio of the displayed image: "16:9", "16/9" or "1.78"."""
    if match := re.fullmatch(f"{_NUMBER}(?:[:/]{_NUMBER})?", text):
        width, height = Fraction(match[1]), Fraction(match[2] or 1)
        if height and Fraction(1, MAX_ASPECT) <= width / height <= MAX_ASPECT:
            return width / height
    raise HeadtallyError(
        'aspect must be the displayed width-to-height ratio, such as "16:9" or "1.78", '
        f"from 1:{MAX_ASPECT} to {MAX_ASPECT}:1"
    )


def apply_aspect(pixels: Pixels, aspect: Fraction | None) -> Pixels:
    """Stretch upright `pixels` to the display ratio `aspect`. None leaves them unchanged.

    The squeezed axis is enlarged and the other one is kept, so no detail is lost. A difference
    under 0.5%, such as that between "1.78" and 16:9, is not worth resampling.
    """
    height, width = pixels.shape[:2]
    if aspect is None or abs(aspect * height / width - 1) < 0.005:
        return pixels
    return resize_image(
        pixels, max(width, round(height * aspect)), max(height, round(width / aspect))
    )
