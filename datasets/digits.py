"""scikit-learn's handwritten digits: a real dataset that needs no download and trains in seconds."""

from pathlib import Path

import numpy as np

from .splits import Split, Splits
from .subsets import group_indices_by_class

# The smallest class has 174 images.
TRAIN_PER_CLASS = 120
TEST_PER_CLASS = 50


def read_digits(root: Path) -> Splits:
    """Return balanced splits of 8x8 images: the first images of each class for training, the last for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    grayscale = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    dataset = Split(grayscale[..., None].repeat(3, axis=3), digits.target.astype(np.int64))
    class_indices = group_indices_by_class(dataset.labels, 10)
    return Splits(
        [str(digit) for digit in range(10)],
        train=dataset.take(np.concatenate([indices[:TRAIN_PER_CLASS] for indices in class_indices])),
        test=dataset.take(np.concatenate([indices[-TEST_PER_CLASS:] for indices in class_indices])),
    )
