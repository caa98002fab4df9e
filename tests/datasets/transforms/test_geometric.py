import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop as TorchvisionCrop
from torchvision.transforms.functional import resized_crop

from longtail.datasets.augment import Zoom
from longtail.datasets.transforms.geometric import (
    ASPECT_RATIOS,
    RandomResizedCrop,
    Rotate,
    _compute_resize_filter,
    _resample_rows,
)

SIDES = st.integers(1, 70)


def assert_matches_torchvision(crop, count, height, width):
    rng = np.random.default_rng(0)
    images = torch.from_numpy(rng.integers(256, size=(count, height, width, 3), dtype=np.uint8))
    boxes = crop.draw(rng, count, (height, width))
    result = crop.apply(images, boxes)
    for image, box, actual in zip(images, boxes.tolist(), result, strict=True):
        channels = [Image.fromarray(channel.float().numpy()) for channel in image.unbind(2)]  # floats are not rounded
        expected = np.dstack([resized_crop(channel, *box, crop.output_size((height, width))) for channel in channels])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1.01)
    return result


@pytest.mark.slow
@settings(max_examples=60)
@given(SIDES, SIDES, st.none() | SIDES, st.floats(0.01, 1))
def test_resized_crop_matches_torchvision_within_one_level(height, width, size, min_area):
    assert_matches_torchvision(RandomResizedCrop((min_area, 1), size), 5, height, width)


def test_output_size_can_be_function_of_input_size():
    assert assert_matches_torchvision(RandomResizedCrop(size=Zoom().output_size), 3, 256, 320).shape == (3, 224, 280, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "area"), [((32, 32), (0.08, 1)), ((30, 90), (0.2, 0.9)), ((90, 20), (0.9, 1))])
def test_box_distribution_matches_torchvision(size, area):
    torch.manual_seed(0)
    expected = np.array([TorchvisionCrop.get_params(torch.empty(3, *size), area, ASPECT_RATIOS) for _ in range(600)])
    boxes = RandomResizedCrop(area).draw(np.random.default_rng(0), 5000, size)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, :2] + boxes[:, 2:] <= size).all()
    for actual, reference in zip(np.transpose(boxes), np.transpose(expected), strict=True):
        assert ks_2samp(actual, reference, method="asymp").pvalue > 0.001


@pytest.mark.parametrize("output_length", [3, 40, 224])
def test_resampling_is_exact_in_float32(output_length):
    images = np.random.default_rng(0).integers(256, size=(50, 50, 4, 3))
    rows, weights = _compute_resize_filter(np.zeros(50, int), np.arange(1, 51), output_length)
    exact = (images[np.arange(50)[:, None, None], rows] * weights.astype(np.float64)[..., None, None]).sum(2)
    assert np.array_equal(exact.astype(np.float32), exact) and (weights.sum(-1) == 1).all()
    assert np.array_equal(_resample_rows(torch.from_numpy(images).float(), rows, weights), exact.round())


@pytest.mark.parametrize("area", [(0, 1), (0.5, 0.2), (8, 100)])
def test_invalid_area_raises(area):
    with pytest.raises(ValueError, match="area"):
        RandomResizedCrop(area)


@pytest.mark.parametrize("size", [(32, 32), (9, 20), (1, 1)])
def test_rotation_matches_pillow(size):
    rng = np.random.default_rng(0)
    images = rng.integers(1, 256, (40, *size, 3), dtype=np.uint8)
    degrees = Rotate().draw(rng, len(images), size)
    assert -15 <= degrees.min() < -12 and 12 < degrees.max() <= 15
    actual = Rotate().apply(torch.from_numpy(images), degrees).numpy()
    expected = [Image.fromarray(image).rotate(angle) for image, angle in zip(images, degrees, strict=True)]
    # Pillow uses fixed-point arithmetic, so it may round a coordinate between two pixels differently.
    assert (actual != np.stack(expected)).mean() < 0.002
