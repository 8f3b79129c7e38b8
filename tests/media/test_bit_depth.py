import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL.TiffImagePlugin import OPEN_INFO

from headtally import InputError
from headtally.media.images import decode_image, read_image
from headtally.media.synthetic import draw_crowd

COLOUR = draw_crowd(96, 64)
GREY = np.dstack([COLOUR[..., 1]] * 3)


def encode_samples(samples, suffix):
    return cv2.imencode(suffix, samples[..., ::-1] if samples.ndim == 3 else samples)[1].tobytes()


def encode_tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


@pytest.mark.parametrize("depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("expected", [GREY, COLOUR], ids=["grey", "colour"])
def test_low_aligned_samples_are_rescaled_with_a_warning(expected, suffix, depth):
    samples = expected.astype(np.uint16) << (depth - 8)
    decoded = decode_image(encode_samples(samples[..., 0] if expected is GREY else samples, suffix))
    assert np.abs(decoded.pixels - expected.astype(int)).max() <= 1
    assert decoded.warning is None if depth == 16 else f"taken to be {depth}" in decoded.warning


@pytest.mark.parametrize("factor", [1, 256, 257])
def test_dark_8_bit_image_stays_dark(factor):
    dark = COLOUR // 16
    samples = dark if factor == 1 else dark.astype(np.uint16) * factor
    decoded = decode_image(encode_samples(samples, ".png"))
    assert np.array_equal(decoded.pixels, dark)
    assert decoded.warning is None


@pytest.mark.parametrize("depth", [12, 16])
def test_stated_maximum_is_used_without_a_warning(depth):
    samples = GREY[..., 0].astype(np.uint16)
    decoded = decode_image(encode_tiff(samples, extratags=[(281, "H", 1, 2**depth - 1)]))
    assert np.array_equal(decoded.pixels, GREY.astype(int) >> (depth - 8))
    assert decoded.warning is None


@pytest.mark.parametrize(("magic", "expected"), [(b"P5", GREY // 8), (b"P6", COLOUR // 8)])
def test_dark_ppm_is_scaled_by_its_header(magic, expected):
    samples = expected.astype(np.uint16) * 16
    samples = samples[..., 0] if magic == b"P5" else samples
    decoded = decode_image(magic + b" 96 64 4095\n" + samples.astype(">u2").tobytes())
    assert np.abs(decoded.pixels - expected.astype(int)).max() <= 1
    assert decoded.warning is None


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("depth", [8, 12, 16])
def test_white_is_zero_tiff_is_inverted(depth, byte_order):
    if byte_order == ">" and (b"MM", 0, (1,), 1, (16,), ()) not in OPEN_INFO:
        pytest.skip("this Pillow version rejects the layout")
    samples = 255 - GREY[..., 0]
    samples = samples if depth == 8 else samples.astype(np.uint16) << (depth - 8)
    content = encode_tiff(samples, photometric="miniswhite", byteorder=byte_order)
    assert np.array_equal(read_image(content), GREY)


def test_rescaled_colour_tiff_is_oriented_once():
    content = encode_tiff(COLOUR.astype(np.uint16) * 16, extratags=[(274, "H", 1, 6)])
    assert np.array_equal(read_image(content), np.rot90(COLOUR, -1))


def test_planar_low_aligned_tiff_is_rejected():
    planes = np.moveaxis(COLOUR.astype(np.uint16) * 16, 2, 0)
    with pytest.raises(InputError, match="bit depth"):
        read_image(encode_tiff(planes, photometric="rgb", planarconfig="separate"))
