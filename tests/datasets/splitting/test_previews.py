"""Tests of duplicate detection from the EXIF previews of large JPEG files."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from image_helpers import are_groups_intact, generate_burst, save_image
from PIL import Image, ImageOps

from longtail.datasets import load_data
from longtail.datasets.images import image_files
from longtail.datasets.images.decoding import load_image
from longtail.datasets.splitting import scan
from longtail.datasets.splitting.fingerprints import compute_image_fingerprint, read_preview_thumbnail

pytestmark = pytest.mark.slow


def save_with_preview(path, image, orientation=1, **options):
    """Save a JPEG whose EXIF data, like a camera's, has the orientation and a letterboxed 160x120 preview."""
    preview = io.BytesIO()
    ImageOps.pad(image, (160, 120)).save(preview, "JPEG")
    main_ifd = struct.pack("<HHHIII", 1, 0x112, 3, 1, orientation, 26)
    preview_ifd = struct.pack("<HHHIIHHIII", 2, 0x201, 4, 1, 56, 0x202, 4, 1, preview.tell(), 0)
    return save_image(
        path, image, exif=b"Exif\0\0II*\0\10\0\0\0" + main_ifd + preview_ifd + preview.getvalue(), **options
    )


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(image_files, "MAX_DECODED_IMAGES", 0)
    monkeypatch.setattr(scan, "MIN_PREVIEWED_BYTES", 0)


@pytest.mark.parametrize(("size", "orientation"), [((400, 300), 1), ((450, 300), 6), ((480, 270), 3), ((300, 400), 8)])
def test_preview_thumbnail_matches_image_thumbnail(tmp_path, size, orientation):
    path = save_with_preview(tmp_path / "a.jpg", next(generate_burst(0, 1)).resize(size), orientation)
    actual, expected = read_preview_thumbnail(path), compute_image_fingerprint(load_image(path, 64))[1]
    assert np.abs(actual.astype(int) - expected).mean() < 3


def test_missing_or_corrupt_preview_returns_none(tmp_path):
    image = next(generate_burst(0, 1))
    corrupt = save_with_preview(tmp_path / "a.jpg", image)
    content = corrupt.read_bytes()
    corrupt.write_bytes(content[:2] + content[2:].replace(b"\xff\xd8", b"\0\0", 1))
    for path in (corrupt, save_image(tmp_path / "b.jpg", image), save_image(tmp_path / "c.png", image)):
        assert read_preview_thumbnail(path) is None


def test_bursts_are_grouped_without_decoding_images(tmp_path, monkeypatch, all_large):
    for scene in range(20):
        for frame, image in enumerate(generate_burst(scene, 3, 160)):
            save_with_preview(tmp_path / "ab"[scene % 2] / f"{scene}_{frame}.jpg", image)
    monkeypatch.delattr(scan, "load_image")
    data = load_data("folder", tmp_path, size=8)
    assert are_groups_intact(data, lambda path: path[:-6]) and len(data.test) == 12 and "in part" not in data.summary


def test_copies_with_different_metadata_are_excluded_from_training(tmp_path, all_large):
    images = [next(generate_burst(scene, 1, 160)) for scene in range(8)]
    for scene, image in enumerate(images):
        save_with_preview(tmp_path / "train" / "ab"[scene % 2] / f"{scene}.jpg", image)
    save_with_preview(tmp_path / "test/a/tagged.jpg", images[0], comment="checked")
    save_image(tmp_path / "test/b/stripped.jpg", images[1])
    save_image(tmp_path / "test/a/converted.png", Image.open(tmp_path / "train/a/2.jpg"))
    assert sorted(Path(path).stem for path in load_data("folder", tmp_path, size=8).train.paths) == list("34567")
