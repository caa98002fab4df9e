import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as reference
from PIL import Image
from torch._subclasses.fake_tensor import FakeTensorMode

from longtail.datasets.augment import AUGMENTATIONS
from longtail.datasets.transforms.color import SKIPPED, ColorJitter, RandomGrayscale

ADJUSTMENTS = reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation, reference.adjust_hue


def make_images(count):
    """Return noise whose first row has black, white, gray, and colors with two equal channels."""
    images = np.random.default_rng(0).integers(256, size=(count, 6, 27, 3), dtype=np.uint8)
    images[:, 0] = list(itertools.product([0, 100, 255], repeat=3))
    return torch.from_numpy(images)


@pytest.mark.slow
@pytest.mark.parametrize("strengths", [(0.4, 0.4, 0.4, 0.1), (0, 0, 0, 0.5), (1.2, 0.8, 0.8, 0.2)])
def test_jitter_matches_torchvision_within_one_level(strengths):
    jitter, images = ColorJitter(*strengths, probability=0.8), make_images(100)
    draws = jitter.draw(np.random.default_rng(1), 100, (6, 27))
    for image, draw, actual in zip(images, draws.tolist(), jitter.apply(images, draws), strict=True):
        expected = image.permute(2, 0, 1) / 255
        for index in map(int, draw[4:]):
            expected = expected if index == SKIPPED else ADJUSTMENTS[index](expected, draw[index])
        assert (actual - 255 * expected.permute(1, 2, 0)).abs().max() < 1


def test_simclr_samples_every_order_and_full_range_of_amounts():
    _, _, jitter, grayscale = AUGMENTATIONS["simclr"].draw(np.random.default_rng(0), 20000, (32, 32))
    assert jitter[:, :4].min(0) == pytest.approx([0.6, 0.6, 0.6, -0.1], abs=1e-3)
    assert jitter[:, :4].max(0) == pytest.approx([1.4, 1.4, 1.4, 0.1], abs=1e-3)
    orders, counts = np.unique(jitter[:, 4:], axis=0, return_counts=True)
    assert list(map(tuple, orders)) == [(SKIPPED,) * 4, *itertools.permutations(range(4))]
    assert counts / 20000 == pytest.approx([0.2] + [0.8 / 24] * 24, rel=0.15)
    assert grayscale.mean() == pytest.approx(0.2, abs=0.01)


def test_grayscale_matches_torchvision_within_one_level():
    images, draws = make_images(6), np.arange(6) % 2 == 0
    for image, is_grayscale, actual in zip(
        images.numpy(), draws, RandomGrayscale(0.5).apply(images, draws).numpy(), strict=True
    ):
        expected = reference.rgb_to_grayscale(Image.fromarray(image), 3) if is_grayscale else image
        assert abs(actual.astype(int) - np.asarray(expected)).max() <= is_grayscale


@pytest.mark.slow
def test_simclr_does_not_synchronize_with_device():
    simclr, images = AUGMENTATIONS["simclr"], make_images(40)
    draws = simclr.draw(np.random.default_rng(0), 40, (6, 27))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert simclr.apply(mode.from_tensor(images), draws).shape == images.shape
