import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, autoaugment

from longtail.datasets.transforms.autoaugment import POLICY, SKIPPED, AutoAugment, apply_operations, build_operation

REFERENCE = autoaugment.AutoAugment(autoaugment.AutoAugmentPolicy.CIFAR10)
OPERATIONS = sorted({name for steps in POLICY for name, _, _ in steps})


def make_images(height, width):
    """Return full-range noise, narrow-range noise, a constant channel, a constant image, and a mostly white image."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(5, height, width, 3), dtype=np.uint8)
    images[1] = images[1] // 4 + np.uint8([0, 90, 190])
    images[2, ..., 1] = 77
    images[3] = 200
    images[4, 1:] = 255
    return torch.from_numpy(images)


def apply_torchvision_step(image, name, level, sign):
    magnitudes, signed = REFERENCE._augmentation_space(10, image.shape[:2])[name]
    magnitude = (float(magnitudes[level]) if magnitudes.ndim else 0.0) * (sign if signed else 1)
    result = autoaugment._apply_op(image.permute(2, 0, 1), name, magnitude, InterpolationMode.NEAREST, [128.0] * 3)
    return result.permute(1, 2, 0)


def test_policy_table_equals_torchvision():
    assert list(POLICY) == [tuple((name, p, level or 0) for name, p, level in steps) for steps in REFERENCE.policies]


@pytest.mark.slow
@pytest.mark.parametrize("size", [(32, 32), (21, 40), (2, 1)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_matches_torchvision_with_per_image_levels(name, size):
    cases = [(image, level, sign) for image in make_images(*size) for level in range(10) for sign in (-1, 1)]
    operations = [build_operation(name, level, sign, *size) for _, level, sign in cases]
    result = apply_operations(torch.stack([image for image, _, _ in cases]), operations, np.arange(len(cases)))
    for actual, (image, level, sign) in zip(result, cases, strict=True):
        difference = (actual.int() - apply_torchvision_step(image, name, level, sign).int()).abs()
        if name in ("Brightness", "Color", "Contrast", "Sharpness"):
            assert difference.max() <= 1  # factors differ in their last bit, and results are truncated
        elif name in ("Rotate", "ShearY") and min(size) > 2:
            assert (difference > 0).any(-1).sum() <= 3 * size[0] * (name == "ShearY") + 2  # ties between two pixels
        else:
            assert difference.max() == 0


@pytest.mark.parametrize("level", [7, 8])
@pytest.mark.parametrize("sign", [-1, 1])
def test_shear_matches_pillow(level, sign):
    images = make_images(32, 32)[:1]
    matrix = (1, 0, 0, sign * level / 30, 1, 0)
    expected = Image.fromarray(images[0].numpy()).transform((32, 32), Image.AFFINE, matrix, fillcolor=(128,) * 3)
    result = apply_operations(images, [build_operation("ShearY", level, sign, 32, 32)], np.array([0]))
    assert np.array_equal(result[0].numpy(), np.asarray(expected))


@pytest.mark.slow
def test_each_image_gets_both_sampled_steps():
    images = make_images(24, 32)[:2].repeat(100, 1, 1, 1)
    draws = AutoAugment().draw(np.random.default_rng(0), len(images), (24, 32))
    for image, actual, choices in zip(images, AutoAugment().apply(images, draws), draws, strict=True):
        for step, choice in enumerate(choices):
            if choice != SKIPPED:
                name, _, level = POLICY[choice // 2][step]
                image = apply_operations(
                    image[None], [build_operation(name, level, (-1, 1)[choice % 2], 24, 32)], np.array([0])
                )[0]
        assert torch.equal(actual, image)


def test_step_frequencies_match_policy():
    draws = AutoAugment().draw(np.random.default_rng(0), 250_000, (32, 32))
    for step in (0, 1):
        applied = draws[draws[:, step] != SKIPPED, step]
        expected = [steps[step][1] for steps in REFERENCE.policies]
        assert np.bincount(applied // 2, minlength=25) / 10_000 == pytest.approx(expected, abs=0.04)
        assert (applied % 2).mean() == pytest.approx(0.5, abs=0.01)
    both_applied = draws[(draws != SKIPPED).all(1)]
    assert np.array_equal(both_applied[:, 0] // 2, both_applied[:, 1] // 2)
