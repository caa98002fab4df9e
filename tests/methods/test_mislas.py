import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from seeded_steps import COUNTS, make_seeded_batch, run_seeded_steps, wrap_network

from longtail.datasets.augment import AUGMENTATIONS
from longtail.losses import LOSSES
from longtail.methods import METHODS, Batch, View
from longtail.models import CifarResNet, load_weights

# The loss and the gradient norm in four steps of dvlab-research/MiSLAS at 0fc381e, keyed by its option `shift_bn`.
REFERENCE_VALUES = {
    False: [[2.497329, 3.721980], [2.670520, 4.510787], [3.808839, 6.361111], [2.072648, 3.336142]],
    True: [[2.187748, 3.112214], [1.867967, 2.880216], [3.292421, 5.189186], [1.998785, 2.934642]],
}


def build_mislas(loss=None, head="linear", **options):
    torch.manual_seed(0)
    options = {"head_smoothing": 0.4, "tail_smoothing": 0.1, "classifier_lr_factor": 0.2} | options
    return METHODS["mislas"](wrap_network(CifarResNet(8, 5, head)), loss or LOSSES["ce"](COUNTS), **options)


@pytest.mark.parametrize("update_batch_norm", REFERENCE_VALUES)
def test_matches_reference_implementation_and_updates_only_head_and_statistics(update_batch_norm):
    method = build_mislas(update_batch_norm=update_batch_norm)
    before = {name: tensor.clone() for name, tensor in method.network.model.state_dict().items()}
    steps = [[label_loss + uniform_loss, norm] for label_loss, uniform_loss, norm in run_seeded_steps(method)]
    np.testing.assert_allclose(steps, REFERENCE_VALUES[update_batch_norm], atol=1e-4)

    changed = {name for name, tensor in method.network.model.state_dict().items() if not tensor.equal(before[name])}
    statistics = {name for name in before if "running_" in name or "num_batches" in name}
    assert changed == {"linear.weight", "linear.bias", "linear.scales"} | (statistics if update_batch_norm else set())


def test_sampling_is_class_balanced():
    (view,) = build_mislas().views(View(AUGMENTATIONS["none"]))
    np.testing.assert_allclose(view.sampling_weights * COUNTS, 1)


def test_saved_scales_load_as_equivalent_linear_head(tmp_path):
    method = build_mislas()
    list(run_seeded_steps(method))
    trained, loaded = method.network.model, CifarResNet(8, 5)
    save_file({name: tensor.contiguous() for name, tensor in trained.state_dict().items()}, tmp_path / "w.safetensors")
    assert load_weights(loaded, tmp_path / "w.safetensors") == []
    features = torch.randn(7, 64)
    assert loaded.linear(features).equal(trained.linear(features))


def test_equal_counts_match_pytorch_label_smoothing_with_weights_and_mixed_labels():
    weights = torch.tensor([1.0, 2, 3, 4, 5])
    images, labels, _ = make_seeded_batch(0)
    batch = Batch(images, torch.stack([labels, labels.flip(0)]), torch.tensor([[0.7], [0.3]]).expand(2, 6))
    logits, terms = build_mislas(LOSSES["ce"]([9] * 5, weights))(batch)
    losses = torch.stack([F.cross_entropy(logits, row, label_smoothing=0.1, reduction="none") for row in batch.labels])
    label_weights = weights[batch.labels] * batch.shares
    torch.testing.assert_close(sum(terms.values()), (losses * label_weights).sum() / label_weights.sum())


def test_cosine_head_is_rejected():
    with pytest.raises(ValueError, match="requires a linear head"):
        build_mislas(head="cosine")


@pytest.mark.slow
def test_one_command_trains_both_stages(tiny, cli):
    overrides = [
        "data.name=npz",
        "data.root=patterns.npz",
        "model.name=resnet20",
        "optim.epochs=2",
        "runtime.device=cpu",
    ]
    cli("configs/cifar10/mislas.yaml", *overrides)
    (first,), (second,) = (list(tiny.parent.glob(f"runs/*{name}*/seed0")) for name in ("mixup", "mislas"))
    first, second = (load_file(directory / "model.safetensors") for directory in (first, second))
    assert all(second[name].equal(first[name]) != name.startswith("linear.") for name in first)
    assert (second["linear.scales"] != 1).all()
