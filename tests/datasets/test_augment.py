import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from longtail.datasets.augment import AUGMENTATIONS, Crop, Cutout, Flip, Zoom


def make_noise(count, height, width):
    """Return random images without zeros, so that padding and cutout are distinguishable."""
    return np.random.default_rng(0).integers(1, 256, size=(count, height, width, 3), dtype=np.uint8)


def draw_and_apply(transform, images):
    draws = transform.draw(np.random.default_rng(1), len(images), images.shape[1:3])
    return draws, transform.apply(torch.from_numpy(images), draws).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(("height", "width", "border"), [(32, 32, (4, 4)), (64, 64, (8, 8)), (17, 40, (5, 2))])
def test_crop_matches_pillow_pad_and_crop(height, width, border):
    images = make_noise(300, height, width)
    draws, result = draw_and_apply(Crop(), images)
    assert set(draws[:, 1]) == set(range(2 * border[0] + 1))
    assert set(draws[:, 0]) == set(range(2 * border[1] + 1))
    for image, (top, left), actual in zip(images, draws.tolist(), result, strict=True):
        expected = ImageOps.expand(Image.fromarray(image), border).crop((left, top, left + width, top + height))
        assert np.array_equal(actual, expected)


def test_zoom_crops_224_pixels_from_256():
    images = make_noise(4, 256, 256)
    draws, result = draw_and_apply(Zoom(), images)
    for image, (top, left), actual in zip(images, draws, result, strict=True):
        assert np.array_equal(actual, image[top : top + 224, left : left + 224])
    assert set(Zoom().draw(np.random.default_rng(0), 1000, (256, 256)).flat) == set(range(33))


def test_flip_applies_to_half_of_the_images():
    images = make_noise(1000, 3, 4)
    draws, result = draw_and_apply(Flip(), images)
    assert draws.mean() == pytest.approx(0.5, abs=0.05)
    assert np.array_equal(result[draws], images[draws, :, ::-1])
    assert np.array_equal(result[~draws], images[~draws])


def test_cutout_zeroes_16_pixel_box_at_any_center():
    images = make_noise(2000, 32, 32)
    draws, result = draw_and_apply(Cutout(), images)
    for image, (top, left, bottom, right) in zip(images, draws, strict=True):
        image[top:bottom, left:right] = 0
    assert np.array_equal(result, images)
    spans = {(max(center - 8, 0), min(center + 8, 32)) for center in range(32)}
    assert set(map(tuple, draws[:, ::2])) == set(map(tuple, draws[:, 1::2])) == spans


@pytest.mark.slow
@settings(max_examples=60)
@given(st.sampled_from(list(AUGMENTATIONS)), st.integers(1, 40), st.integers(1, 25), st.integers(1, 25))
def test_output_is_independent_of_other_images_in_batch(name, count, height, width):
    augmentation, images = AUGMENTATIONS[name], make_noise(count, height, width)
    draws, batched = draw_and_apply(augmentation, images)
    assert np.array_equal(images, make_noise(count, height, width))
    assert batched.shape == (count, *augmentation.output_size((height, width)), 3)
    assert batched.dtype == np.uint8
    for row in range(count):
        single = augmentation.apply(
            torch.from_numpy(images[[row]]), [transform_draws[[row]] for transform_draws in draws]
        )
        assert np.array_equal(single[0], batched[row])


@pytest.mark.parametrize("name", ["crop_flip", "zoom_flip"])
def test_per_image_path_matches_batched_path(name, monkeypatch):
    rng = np.random.default_rng(0)
    images = torch.from_numpy(rng.integers(0, 256, (9, 160, 170, 3), dtype=np.uint8))
    draws = AUGMENTATIONS[name].draw(rng, 9, (160, 170))
    per_image = AUGMENTATIONS[name].apply(images, draws)
    monkeypatch.setattr("longtail.datasets.augment._should_process_per_image", lambda images: False)
    assert torch.equal(per_image, AUGMENTATIONS[name].apply(images, draws))
