import numpy as np
import pytest
import torch

from longtail.datasets.augment import AUGMENTATIONS
from longtail.datasets.loader.loader import Loader
from longtail.datasets.mixing import CMO, Mixup
from longtail.datasets.splits import Split
from longtail.datasets.views import View

COUNTS = [5400, 540, 60]
LABELS = np.repeat(np.arange(3), COUNTS)
CLASS_VALUES = np.uint8([10, 121, 250])


def load_mixed_epoch(mix, epoch=100, augment="none", **options):
    """Return one epoch as a batch. Each class has a constant pixel value, which reveals what was mixed."""
    images = np.broadcast_to(CLASS_VALUES[LABELS, None, None, None], (len(LABELS), 8, 16, 3))
    loader = Loader(Split(images, LABELS), "cpu")
    view = View(AUGMENTATIONS[augment], mix)
    ((batch,),) = loader.iter_training_batches([view], seed=0, epoch=epoch, batch_size=6000, **options)
    return (tensor.numpy() for tensor in batch)


def test_mixup_uses_same_weights_for_pixels_and_labels():
    images, labels, shares = load_mixed_epoch(Mixup(COUNTS, 200))
    expected = (CLASS_VALUES[labels] * shares).sum(0)
    assert np.abs(images - expected[:, None, None, None]).max() <= 0.5001
    assert shares.sum(0) == pytest.approx(1)
    assert np.bincount(labels[0]).tolist() == np.bincount(labels[1]).tolist() == COUNTS
    assert (labels[0] != labels[1]).mean() == pytest.approx(1 - 0.9**2 - 0.09**2 - 0.01**2, abs=0.02)


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_mixup_weights_have_moments_of_beta_distribution(alpha):
    _, _, shares = load_mixed_epoch(Mixup(COUNTS, 200, alpha=alpha))
    assert shares[1].mean() == pytest.approx(0.5, abs=0.02)
    assert shares[1].var() == pytest.approx(1 / (8 * alpha + 4), rel=0.06)


def test_mixup_partners_follow_sampling_weights():
    _, labels, _ = load_mixed_epoch(Mixup(COUNTS, 200), sampling_weights=1 / np.array(COUNTS))
    assert np.bincount(labels[1]) / 6000 == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("augment", ["none", "zoom_flip"])
def test_cmo_label_weights_equal_pasted_areas(augment):
    images, labels, shares = load_mixed_epoch(CMO(COUNTS, 200), augment=augment)
    labels_differ = labels[0] != labels[1]
    is_base, is_partner = images[labels_differ, ..., 0] == CLASS_VALUES[labels[:, labels_differ, None, None]]
    assert is_base.mean((1, 2)) == pytest.approx(shares[0, labels_differ])
    assert is_partner.mean((1, 2)) == pytest.approx(shares[1, labels_differ])
    assert np.array_equal(is_partner, is_partner.any(1, keepdims=True) & is_partner.any(2, keepdims=True))


@pytest.mark.parametrize(("exponent", "expected"), [(1, [1, 1, 1]), (0, COUNTS), (0.5, np.sqrt(COUNTS))])
def test_cmo_oversamples_only_foregrounds(exponent, expected):
    _, labels, _ = load_mixed_epoch(CMO(COUNTS, 200, exponent=exponent))
    assert np.bincount(labels[0]).tolist() == COUNTS
    assert np.bincount(labels[1]) / 6000 == pytest.approx(np.divide(expected, sum(expected)), abs=0.03)


def test_cmo_mixes_half_of_the_images_with_cutmix_mean_area():
    shares = CMO(COUNTS, 200).draw(np.random.default_rng(0), np.arange(6000), LABELS, (1000, 1000), 100).shares
    assert (shares > 0).mean() == pytest.approx(0.5, abs=0.02)
    # A side s keeps s − s²/4 on average after clipping; s² is uniform, so the mean area is 1/2 − 1/5 + 1/48.
    assert shares[shares > 0].mean() == pytest.approx(77 / 240, abs=0.01)


@pytest.mark.parametrize(
    ("epochs", "options", "first", "last"),
    [
        (200, {}, 5, 197),
        (2, {}, 1, 2),
        (10, {"plain_first": 0, "plain_last": 3}, 1, 7),
        (90, {"plain_first": 0.7, "plain_last": 0}, 64, 90),
    ],
)
def test_cmo_skips_first_and_last_epochs(epochs, options, first, last):
    mix, rng = CMO([50, 10], epochs, **options), np.random.default_rng(0)
    labels = np.repeat([0, 1], [50, 10])
    mixed = [n for n in range(1, epochs + 1) if mix.draw(rng, np.arange(60), labels, (32, 32), n).shares.any()]
    assert mixed == list(range(first, last + 1))


def test_unmixed_cmo_epoch_has_unmixed_images_and_mixed_label_shape():
    images = np.random.default_rng(0).integers(256, size=(len(LABELS), 8, 8, 3), dtype=np.uint8)
    loader, options = Loader(Split(images, LABELS), "cpu"), {"seed": 0, "epoch": 1, "batch_size": 128}
    with_mix = loader.iter_training_batches([View(AUGMENTATIONS["crop"], CMO(COUNTS, 200))], **options)
    without_mix = loader.iter_training_batches([View(AUGMENTATIONS["crop"])], **options)
    for (actual,), (unmixed,) in zip(with_mix, without_mix, strict=True):
        assert torch.equal(actual.images, unmixed.images)
        assert torch.equal(actual.labels[0], unmixed.labels)
        assert actual.labels.shape == actual.shares.shape == (2, len(unmixed.labels))
        assert (actual.shares == torch.tensor([[1], [0]])).all()


def test_cmo_rejects_schedule_without_mixed_epochs():
    with pytest.raises(ValueError, match=r"never mix.*plain_first"):
        CMO(COUNTS, 5, plain_first=2, plain_last=3)
