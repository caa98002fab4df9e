"""Compare BCL and ProCo with the results of their authors' code on the same seeded steps."""

import numpy as np
import pytest
import torch
from scipy.stats import vonmises_fisher
from torch import nn
from training_helpers import build_trainer, get_first_views, write_patterns

from longtail.losses import BalancedSoftmaxLoss
from longtail.methods import METHODS, Batch
from longtail.models import CosineHead

COUNTS = [50, 20, 10, 5, 2]
# The labels of each batch of two epochs. Class 3 is missing from most batches, and class 4 from all of epoch 0.
EPOCHS = {
    "several": [["00001122", "00011133", "00000222"], ["00011222", "00044411", "00333444"]],
    "single": [["00001123", "0"], ["4", "0001123"]],  # some classes and batches have a single image
}


class TinyNetwork(nn.Module):
    feature_size = 64

    def __init__(self, head):
        super().__init__()
        self.body, self.head = nn.Linear(48, 64), head

    def features(self, images):
        return self.body(images.flatten(1) / 128 - 1)

    def class_vectors(self):
        return self.head.weight.T if isinstance(self.head, CosineHead) else self.head.weight


def build_method(name, **options):
    head = CosineHead(64, len(COUNTS), scale=30) if name == "bcl" else nn.Linear(64, len(COUNTS))
    method = METHODS[name](TinyNetwork(head), BalancedSoftmaxLoss(COUNTS), **options)
    torch.manual_seed(0)
    method.begin_epoch(0, 1)  # ProCo resamples its initial class means, now from a known seed.
    return method


def run_sgd_steps(method, epochs):
    """Return one row per SGD step: the two loss terms, and the gradient projected on three random directions."""
    rng, rows = np.random.RandomState(0), []
    for parameter in method.parameters():
        parameter.data.copy_(torch.from_numpy(rng.normal(0, 0.1, parameter.shape)))
    for epoch, batches in enumerate(epochs):
        torch.manual_seed(epoch + 1)
        method.begin_epoch(epoch, len(epochs))
        for labels in batches:
            labels = torch.tensor(list(map(int, labels)))
            images = torch.from_numpy(rng.randint(256, size=(3, len(labels), 4, 4, 3)).astype(np.uint8))
            terms = method(*(Batch(view, labels) for view in images)).terms
            method.zero_grad()
            sum(terms.values()).backward()
            gradient = torch.cat([parameter.grad.flatten() for parameter in method.parameters()]).numpy()
            projections = rng.normal(0, 0.1, (3, len(gradient))) @ gradient
            rows.append([*(term.item() for term in terms.values()), *projections])
            for parameter in method.parameters():
                parameter.data -= 0.01 * parameter.grad
    return np.array(rows)


# From FlamieZhu/Balanced-Contrastive-Learning at f72d070, and LeapLabTHU/ProCo at af9e78e, both run in float64.
REFERENCE_VALUES = {
    ("bcl", "several"): [
        [7.520525, 1.506725, 0.789114, 9.038001, 1.217489],
        [6.901607, 1.516228, -1.835801, -3.17937, -0.670332],
        [8.9383, 1.021696, -6.786744, 0.865222, -3.099135],
        [9.364615, 1.504241, -10.596448, -2.70284, -4.851165],
        [12.06997, 1.414363, -3.504089, 2.14593, -13.843557],
        [8.712274, 1.404549, 3.962872, -3.479609, -9.567743],
    ],
    ("bcl", "single"): [
        [6.014876, 1.920594, -0.01775, 7.265244, 1.117236],
        [0.058323, 1.573413, 0.617275, 0.074455, -2.384675],
        [24.382326, 1.281508, 4.401017, 27.853178, -13.915278],
        [13.61988, 1.87129, 3.24022, 9.183541, 3.701319],
    ],
    ("proco", "several"): [
        [1.187169, 0.653337, 0.268398, -0.157628, 0.091881],
        [1.542563, 1.149172, -0.13129, -0.085755, -0.177342],
        [1.385946, 1.072315, 0.167056, -0.067123, -0.177367],
        [1.37248, 1.231135, -0.053304, -0.052216, -0.160279],
        [1.983693, 1.776897, 0.035605, -0.018859, -0.078924],
        [2.665745, 2.432838, -0.039038, -0.18224, 0.162439],
    ],
    ("proco", "single"): [
        [1.229832, 0.58999, 0.192199, -0.074672, 0.125375],
        [0.467526, 0.435035, -0.175606, 0.071157, -0.089659],
        [4.665411, 2.32258, 0.039282, 0.875488, -0.194354],
        [1.615003, 1.064131, -0.322603, 0.073287, 0.12166],
    ],
}


@pytest.mark.parametrize(("name", "batches"), REFERENCE_VALUES)
def test_terms_and_gradients_match_reference_implementation(name, batches):
    np.testing.assert_allclose(
        run_sgd_steps(build_method(name), EPOCHS[batches]), REFERENCE_VALUES[name, batches], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("size", [3, 16, 128])
@pytest.mark.parametrize("mean_norm", [0.05, 0.5, 0.97, 1])
def test_proco_logits_match_scipy_densities(size, mean_norm):
    """E[exp(u · v / T)] is the ratio of the vMF normalizing constants for the parameters κμ and κμ + u / T."""
    method = build_method("proco", embedding_size=size)
    directions, embeddings = nn.functional.normalize(torch.randn(2, len(COUNTS), size).double(), dim=2)
    method.means[0] = mean_norm * directions
    concentration = size * mean_norm / (1 - mean_norm**2) if mean_norm < 1 else 1e5

    def compute_log_normalizer(vector):
        norm = np.linalg.norm(vector)
        return vonmises_fisher(vector / norm, norm).logpdf(vector / norm) - norm

    centers = concentration * directions.numpy()
    expected = [
        [compute_log_normalizer(c) - compute_log_normalizer(c + u / 0.1) for c in centers] for u in embeddings.numpy()
    ]
    np.testing.assert_allclose(method.compute_contrastive_logits(embeddings.float()), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["bcl", "proco"])
@pytest.mark.slow
def test_only_first_view_is_mixed_and_all_views_have_same_size(name, tmp_path):
    settings = {"method.name": name, "mix.name": "mixup", "data.augment": "zoom_flip"}
    trainer = build_trainer(write_patterns(tmp_path / "patterns.npz", side=16), settings)
    first, second, third = views = get_first_views(trainer)
    assert [view.shares is None for view in views] == [False, True, True]
    assert {view.images.shape for view in views} == {(16, 14, 14, 3)}
    assert torch.equal(first.labels[0], second.labels) and torch.equal(second.labels, third.labels)
    assert not torch.equal(second.images, third.images) and trainer.step(*views).isfinite()
