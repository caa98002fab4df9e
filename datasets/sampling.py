"""The order of the training images in an epoch: shuffling, or class-weighted resampling."""

import numpy as np


def sample_epoch_indices(
    rng: np.random.Generator, labels: np.ndarray, class_weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the `len(labels)` image indices of one epoch.

    Without `class_weights`, the result is a permutation. Otherwise images are sampled with replacement, in proportion
    to the weight of their class, so the weights 1 / n_j make all classes equally frequent.
    """
    if class_weights is None:
        return rng.permutation(len(labels))
    image_weights = np.asarray(class_weights, dtype=np.float64)[labels]
    return rng.choice(len(labels), size=len(labels), p=image_weights / image_weights.sum())
