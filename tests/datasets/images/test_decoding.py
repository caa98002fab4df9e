"""Tests of `read_image` and `find_images`."""

import struct
import zlib

import numpy as np
import pytest
from image_helpers import save_image
from PIL import Image, ImageCms

from longtail.datasets import find_images, read_image
from longtail.datasets.images.decoding import PreprocessingConfig

pytestmark = pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Image size")

ORANGE, WHITE = (250, 130, 10), (255, 255, 255)
NOISE = np.random.RandomState(0).randint(0, 256, (16, 16, 3), dtype=np.uint8)


def make_solid_image(mode, color):
    return Image.new(mode, (16, 16), color)


def make_palette_image():
    image = make_solid_image("P", 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        *[
            (f"a.{suffix}", make_solid_image("RGB", ORANGE), {}, ORANGE)
            for suffix in ("JPG", "bmp", "webp", "ppm", "jp2", "tif")
        ],
        ("gray.jpg", make_solid_image("L", 77), {}, (77, 77, 77)),
        ("bilevel.tif", make_solid_image("1", 1), {"compression": "group4"}, WHITE),
        ("palette.png", make_palette_image(), {}, ORANGE),
        (
            "animation.gif",
            make_palette_image(),
            {"save_all": True, "append_images": [make_solid_image("L", 9)]},
            ORANGE,
        ),
        ("transparent_palette.png", make_palette_image(), {"transparency": 1}, WHITE),
        ("transparent_color.png", make_solid_image("RGB", ORANGE), {"transparency": ORANGE}, WHITE),
        ("opaque.png", make_solid_image("RGBA", (*ORANGE, 255)), {}, ORANGE),
        ("half_transparent.png", make_solid_image("RGBA", (255, 0, 0, 128)), {}, (255, 127, 127)),
        ("transparent_gray.png", make_solid_image("LA", (0, 0)), {}, WHITE),
        ("cmyk.jpg", make_solid_image("CMYK", (5, 125, 245, 0)), {}, ORANGE),
        ("cmyk.tif", make_solid_image("CMYK", (0, 0, 0, 255)), {}, (0, 0, 0)),
        ("lab.tif", make_solid_image("LAB", (128, 128, 128)), {}, (119, 119, 119)),
        *[
            (f"16_bit.{suffix}", make_solid_image("I;16", 257 * 100), {}, (100, 100, 100))
            for suffix in ("png", "tif", "pgm")
        ],
        ("big_endian.tif", Image.fromarray(np.full((16, 16), 25600, ">u2")), {}, (100, 100, 100)),
        ("white_is_zero.tif", make_solid_image("I;16", 257 * 100), {"tiffinfo": {262: 0}}, (155, 155, 155)),
        ("float.tif", make_solid_image("F", 0.2), {}, (51, 51, 51)),
        ("bad_profile.jpg", make_solid_image("RGB", ORANGE), {"icc_profile": b"nonsense"}, ORANGE),
        ("bad_exif.jpg", make_solid_image("RGB", ORANGE), {"exif": b"Exif\0\0nonsense"}, ORANGE),
    ],
)
def test_modes_and_formats_convert_to_srgb(tmp_path, name, image, options, expected):
    image.save(tmp_path / name, **options)
    pixels = read_image(tmp_path / name, 8)
    assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, pixels.shape), atol=3)


def test_values_outside_format_range_are_rescaled(tmp_path):
    Image.fromarray(np.array([[-1000, 0], [1000, 4000]], np.int32)).save(tmp_path / "scan.tif")
    assert read_image(tmp_path / "scan.tif", 2)[..., 0].tolist() == [[0, 51], [102, 255]]


def test_icc_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    make_solid_image("RGB", ORANGE).save(tmp_path / "a.png", icc_profile=red_and_blue_swapped)
    np.testing.assert_allclose(read_image(tmp_path / "a.png", 1)[0, 0], ORANGE[::-1], atol=2)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(1, NOISE), (2, NOISE[:, ::-1]), (3, NOISE[::-1, ::-1]), (6, np.rot90(NOISE, -1)), (8, np.rot90(NOISE))],
)
def test_exif_orientation_is_applied(tmp_path, suffix, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}", 16), upright)


def test_exif_orientation_is_applied_to_downscaled_jpeg(tmp_path):
    stored, exif = np.zeros((600, 800), np.uint8), Image.Exif()
    stored[:, :400], exif[0x0112] = 255, 6
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    pixels = read_image(tmp_path / "a.jpg", 32)
    assert pixels[:14].min() > 250 and pixels[18:].max() < 5


def test_center_crop_preserves_aspect_ratio(tmp_path):
    Image.fromarray(NOISE[:8]).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", 8), NOISE[:8, 4:12])
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", (8, 12)), NOISE[:8, 2:14])


def test_pad_preserves_entire_image(tmp_path):
    pixels = np.random.RandomState(0).randint(1, 256, (4, 8, 3), np.uint8)
    expected = np.pad(pixels, [(2, 2), (0, 0), (0, 0)])
    np.testing.assert_array_equal(
        read_image(save_image(tmp_path / "a.png", pixels), 8, PreprocessingConfig("pad")), expected
    )
    narrow = read_image(save_image(tmp_path / "b.png", np.full((900, 1), 255, np.uint8)), 8, PreprocessingConfig("pad"))
    assert narrow[..., 0].sum(axis=0).tolist() == [0, 0, 0, 8 * 255, 0, 0, 0, 0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp", "gif"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.9])
def test_truncated_file_error_contains_file_name(tmp_path, suffix, fraction):
    path = tmp_path / f"broken.{suffix}"
    Image.fromarray(NOISE).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=path.name):
        read_image(path, 8)


@pytest.mark.parametrize("side", [11_000, 100_000])
def test_oversized_image_is_rejected_from_header(tmp_path, side):
    path = tmp_path / "huge.png"
    make_solid_image("L", 0).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">2I", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ValueError, match=r"huge\.png has more than 120,000,000 pixels"):
        read_image(path, 8)


def test_find_images_sorts_naturally_and_skips_hidden_files(tmp_path):
    expected = ["2.JPG", "10.png", "deep/er/1.jpeg"]
    for name in [*expected, "._2.JPG", "Thumbs.db", "notes.txt", ".ipynb_checkpoints/1.png", "__MACOSX/deep/1.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep/cycle").symlink_to(tmp_path)
    assert find_images([tmp_path / "notes.txt", tmp_path]) == [tmp_path / name for name in ["notes.txt", *expected]]
    with pytest.raises(FileNotFoundError, match="nowhere"):
        find_images([tmp_path / "nowhere"])
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="empty contains no images"):
        find_images([tmp_path / "empty"])
