import io

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from headtally import InputError
from headtally.media.images import read_image, read_image_size
from headtally.media.synthetic import draw_crowd

SCENE = draw_crowd(96, 64)
TRUNCATABLE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, image_format, **options)
    return file.getvalue()


def compute_mean_difference(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF", "BMP", "JPEG2000", "PPM"])
def test_lossless_formats_round_trip(image_format):
    content = encode_image(Image.fromarray(SCENE), image_format, lossless=True)
    assert np.array_equal(read_image(content), SCENE)


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("L", "PNG", {}),
        ("LA", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("1", "PNG", {}),
    ],
)
def test_colour_modes_decode_as_a_viewer_displays_them(mode, image_format, options):
    image = Image.fromarray(SCENE).convert(mode)
    lossy_options = {"quality": 98, "subsampling": 0} if image_format == "JPEG" else {}
    pixels = read_image(encode_image(image, image_format, **options, **lossy_options))
    assert compute_mean_difference(pixels, np.asarray(image.convert("RGB"))) < 2


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_not_clipped(image_format):
    grey = SCENE[..., 1]
    pixels = read_image(encode_image(Image.fromarray(grey.astype(np.uint16) * 257), image_format))
    assert np.array_equal(pixels, np.dstack([grey] * 3))


def test_transparent_pixels_are_composited_on_white():
    transparent = np.dstack([SCENE, np.zeros(SCENE.shape[:2], np.uint8)])
    assert (read_image(encode_image(Image.fromarray(transparent), "PNG")) == 255).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(SCENE), image_format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert expected.shape[:2] == ((96, 64) if orientation >= 5 else (64, 96))
    assert compute_mean_difference(read_image(content), expected) < 2
    assert read_image_size(content) == expected.shape[1::-1]


@pytest.mark.parametrize("number", range(9))
def test_real_rotated_photographs_decode_upright(data_directory, number):
    upright = read_image(data_directory / "exif/Landscape_1.jpg")
    assert (
        compute_mean_difference(
            read_image(data_directory / f"exif/Landscape_{number}.jpg"), upright
        )
        < 5
    )


@pytest.mark.parametrize(
    ("image_format", "options"),
    [("JPEG", {"progressive": True}), *((name, {}) for name in TRUNCATABLE_FORMATS)],
)
@given(fraction=st.floats(0, 0.97))
def test_truncated_file_is_rejected(image_format, options, fraction):
    content = encode_image(Image.fromarray(SCENE), image_format, **options)
    with pytest.raises(InputError):
        read_image(content[: int(len(content) * fraction)])


def test_truncated_jpeg_with_an_end_marker_is_rejected():
    content = encode_image(Image.fromarray(SCENE), "JPEG")
    with pytest.raises(InputError, match="cut short"):
        read_image(content[: len(content) // 2] + b"\xff\xd9")


def test_extraneous_jpeg_bytes_are_ignored():
    content = encode_image(Image.fromarray(SCENE), "JPEG")
    padded = content[:-2] + bytes(range(1, 40)) + content[-2:] + b"trailer"
    assert compute_mean_difference(read_image(padded), read_image(content)) < 2


def encode_jpeg_with_header_size(side):
    content = bytearray(encode_image(Image.fromarray(SCENE), "JPEG"))
    size = content.index(b"\xff\xc0") + 5
    content[size : size + 4] = side.to_bytes(2, "big") * 2
    return bytes(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_oversized_image_is_rejected_from_its_header(side):
    with pytest.raises(InputError, match="over the limit of 250 megapixels"):
        read_image(encode_jpeg_with_header_size(side))


@pytest.mark.filterwarnings("error")
def test_200_megapixels_are_within_the_limit():
    assert read_image_size(encode_jpeg_with_header_size(14_200)) == (14_200, 14_200)


def test_mpo_decodes_as_its_first_jpeg():
    first = Image.fromarray(SCENE)
    content = encode_image(first, "MPO", save_all=True, append_images=[first.rotate(180)])
    assert np.array_equal(read_image(content), read_image(encode_image(first, "JPEG")))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"", "empty"),
        (b"source,count\n", "not a JPEG"),
        ("no/such.jpg", "No such file"),
        (SCENE[..., 0], "H x W x 3"),
        (SCENE / 255, "uint8"),
        (SCENE[:0], "H x W x 3"),
        (None, "expected a path"),
    ],
)
def test_invalid_source_is_rejected_with_its_reason(source, reason):
    with pytest.raises(InputError, match=reason):
        read_image(source)


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_phone_formats_decode_upright(image_format, orientation):
    image = Image.fromarray(SCENE)
    image.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    content = encode_image(
        Image.fromarray(SCENE), image_format, quality=95, exif=image.getexif().tobytes()
    )
    assert compute_mean_difference(read_image(content), expected) < 4
    assert read_image_size(content) == expected.shape[1::-1]


def encode_bt2100(pixels, transfer):
    """Convert SDR to a BT.2020 signal in [0, 1], with white at 203 cd/m2 (ITU-R BT.2408)."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    luminance = 203 * (pixels / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == 16:
        power = (luminance / 10000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = (luminance / 1000) ** (1 / 1.2)
    highlights = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), highlights)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
@pytest.mark.parametrize("image_format", ["PNG", "AVIF", "HEIF"])
def test_hdr_image_is_tone_mapped(image_format, transfer):
    signal = encode_bt2100(SCENE, transfer)
    image = Image.fromarray(np.uint8(signal * 255 + 0.5))
    if image_format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([9, transfer, 0, 1]))
        content = encode_image(image, "PNG", pnginfo=chunks)
    elif image_format == "AVIF":
        content = encode_image(image, "AVIF", quality=100, subsampling="4:4:4")
        content = content.replace(b"nclx\0\x01\0\x0d", b"nclx" + bytes([0, 9, 0, transfer]))
    else:
        file, samples = io.BytesIO(), np.uint16(signal * 65535).tobytes()
        pillow_heif.from_bytes("RGB;16", image.size, samples).save(
            file, quality=95, chroma=444, color_primaries=9, transfer_characteristics=transfer
        )
        content = file.getvalue()
    assert compute_mean_difference(np.asarray(image), SCENE) > 8
    assert compute_mean_difference(read_image(content), SCENE) < 4


@pytest.mark.parametrize("tags", [{254: 1}, {50706: b"\x01\x04\0\0"}], ids=["preview", "DNG"])
def test_preview_in_a_camera_raw_file_is_not_counted(tags):
    with pytest.raises(InputError, match="camera raw"):
        read_image(encode_image(Image.fromarray(SCENE), "TIFF", tiffinfo=tags))
