import numpy as np
import pytest
import torch
from seeded_steps import COUNTS, run_seeded_steps, wrap_network

from longtail.datasets.augment import AUGMENTATIONS
from longtail.losses import LOSSES
from longtail.methods import METHODS, Batch, View
from longtail.models import CifarResNet

# The three terms and the gradient norm in two epochs of ynu-yangpeng/GLMC at 2c0261c, with the same random draws.
REFERENCE_VALUES = [
    [3.849013, 0.000000, 0.469177, 9.943282],
    [3.142960, 0.000000, 0.163149, 10.096083],
    [2.585454, 0.738253, -0.524633, 8.365546],
    [2.935901, 0.668492, -1.349001, 10.762700],
]


def build_glmc(**options):
    torch.manual_seed(0)
    return METHODS["glmc"](wrap_network(CifarResNet(8, 5)), LOSSES["ce"](COUNTS), **options)


def test_matches_reference_implementation():
    steps = run_seeded_steps(build_glmc(consistency_weight=4), label_sources=[0, 0, 2, 2])
    np.testing.assert_allclose(list(steps), REFERENCE_VALUES, atol=1e-4)


def test_views_are_two_of_the_batch_and_two_of_the_partners():
    first, second, *partners = build_glmc(sampling_exponent=0.5).views(View(AUGMENTATIONS["crop"]))
    assert first.sampling_weights is second.sampling_weights is None
    np.testing.assert_allclose([view.sampling_weights for view in partners], [1 / np.sqrt(COUNTS)] * 2)


@pytest.mark.parametrize("seed", range(8))
def test_mixup_and_cutmix_share_ratio_for_premixed_non_square_images(seed):
    method, black = build_glmc(), torch.zeros(2, 20, 30, 3, dtype=torch.uint8)
    original = Batch(black, torch.tensor([[0, 1], [2, 3]]), torch.tensor([[0.75, 1], [0.25, 0]]))
    partner = Batch(black + 200, torch.tensor([4, 4]))
    torch.manual_seed(seed)
    mixup_batch, cutmix_batch = method.mix(original, original, partner, partner)

    partner_ratio = mixup_batch.images.mean() / 200
    for batch in (mixup_batch, cutmix_batch):
        assert batch.labels.tolist() == [[0, 1], [2, 3], [4, 4]]
        torch.testing.assert_close(
            batch.shares, torch.vstack([(1 - partner_ratio) * original.shares, partner_ratio.expand(2)])
        )
    box = cutmix_batch.images[0, :, :, 0] == 200
    assert box.equal(box.any(1)[:, None] & box.any(0))
    for covered, length in ((box.any(1).sum(), 20), (box.any(0).sum(), 30)):
        assert (
            partner_ratio.sqrt() * length / 2 - 1 <= covered <= partner_ratio.sqrt() * length + 1
        )  # at most half is clipped
