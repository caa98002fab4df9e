"""Runs with a frozen backbone: a head trained on cached features, and adapters."""

import numpy as np
import pytest
import torch
from run_helpers import interrupt_run, load_metric_rows, load_result
from safetensors.torch import load_file, save_file

from longtail.analysis.trained import load_run
from longtail.engine.config.resolver import resolve_config
from longtail.engine.config.schema import Config
from longtail.engine.runs.checkpoint import Checkpoint
from longtail.engine.training import builders
from longtail.engine.training.feature_cache import FeatureCache
from longtail.methods import METHODS
from longtail.utils.errors import UserError

pytestmark = pytest.mark.slow

HEAD_ONLY = ["model.tune=head", "model.cosine_scale=25", "loss=balanced_softmax"]
ADAPTERS = [*HEAD_ONLY, "model.tune=adapters", "model.name=test_vit", "model.pretrained=false", "data.size=32"]


@pytest.fixture(autouse=True)
def computed_counts(tmp_path, monkeypatch):
    """Start with an empty feature cache, and return a list that receives the image count of each computation."""
    monkeypatch.setenv("LONGTAIL_CACHE", str(tmp_path / "cache"))
    counts, compute_features = [], FeatureCache._compute_features

    def record_computation(cache, split):
        counts.append(len(split))
        return compute_features(cache, split)

    monkeypatch.setattr(FeatureCache, "_compute_features", record_computation)
    return counts


def load_model_state(run_directory):
    return load_file(f"{run_directory}/model.safetensors")


def test_training_on_cached_features_matches_training_on_images(tiny, cli, monkeypatch):
    argv = [tiny, *HEAD_ONLY, "schedule.name=drs", "optim.ema=0.5"]
    cli(*argv, "--out", "cached")
    monkeypatch.setattr(Config, "trains_on_features", False)
    cli(*argv, "--out", "images")
    torch.testing.assert_close(load_model_state("cached"), load_model_state("images"), atol=1e-4, rtol=1e-3)
    assert load_result("cached")["test"]["nll"] == pytest.approx(load_result("images")["test"]["nll"], abs=1e-3)


def test_features_are_reused_until_normalization_precision_or_weights_change(tiny, cli, computed_counts):
    cli(tiny, "optim.epochs=1", "--out", "backbone")
    argv = [tiny, *HEAD_ONLY, "model.init_from=backbone", "optim.epochs=2"]
    cli(*argv, "grid.seed=[0,1]", "grid.schedule.name=[erm,resample]", "grid.loss.name=[ce,ldam]")
    assert computed_counts == [24, 12]
    cli(*argv, "data.mean=[0.1,0.2,0.3]")
    cli(*argv, "runtime.precision=bfloat16")
    cli(tiny, *HEAD_ONLY)  # other weights
    assert computed_counts == [24, 12] * 4


def test_only_a_new_cosine_head_is_initialized_from_class_means(tiny, cli):
    cli(tiny, *HEAD_ONLY, "optim.epochs=0", "--out", "start")
    run = load_run("start")
    train = run.load_data().train
    means = np.stack([run.extract_split_features(train)[train.labels == label].mean(0) for label in range(3)])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(load_model_state("start")["linear.weight"].T, expected, atol=1e-4)
    cli(tiny, *HEAD_ONLY, "--out", "first")
    cli(tiny, *HEAD_ONLY, "model.init_from=first", "optim.epochs=0", "--out", "second")
    assert torch.equal(load_model_state("first")["linear.weight"], load_model_state("second")["linear.weight"])


@pytest.mark.parametrize("overrides", [HEAD_ONLY, ADAPTERS], ids=["head", "adapters"])
def test_checkpoint_omits_frozen_weights_and_resumes_exactly(tiny, cli, tmp_path, overrides):
    pytest.importorskip("timm")
    cli(tiny, *overrides, "--out", "uninterrupted")
    interrupt_run(cli, tiny, *overrides, "runtime.checkpoint_seconds=0", "--out", "resumed", after=2)
    saved = Checkpoint.load(tmp_path / "resumed/checkpoint.safetensors").state
    assert "model.linear.weight" in saved and not any("conv" in name or "qkv" in name for name in saved)
    assert "resuming" in cli(tiny, *overrides, "--out", "resumed").err
    assert load_metric_rows("resumed") == load_metric_rows("uninterrupted")
    torch.testing.assert_close(load_model_state("resumed"), load_model_state("uninterrupted"), atol=0, rtol=0)
    assert f"{load_result('uninterrupted')['test']['accuracy']:.2f}" in cli("evaluate", "uninterrupted").out


def test_augmentation_disables_cached_features_and_logs_a_hint(tiny, cli):
    assert "features" not in cli(tiny, "optim.epochs=1").err
    assert "data.augment=crop" in cli(tiny, *HEAD_ONLY, "data.augment=crop", "--out", "cropped").err
    cli(tiny, *HEAD_ONLY, "--out", "plain")
    assert load_metric_rows("cropped") != load_metric_rows("plain")


def test_double_prior_correction_logs_a_warning(tiny, cli):
    assert "twice" in cli(tiny, *HEAD_ONLY, "schedule.name=drw").err
    assert "twice" not in cli(tiny, *HEAD_ONLY).err + cli(tiny, *HEAD_ONLY, "loss=ce", "schedule.name=drw").err


def test_data_size_for_fixed_size_images_requires_a_transformer():
    pytest.importorskip("timm")
    child = resolve_config(
        {"data": {"size": 64}, "model": {"name": "test_vit", "init_from": {"model": {"name": "resnet20"}}}}
    )
    assert (child.data.size, child.initial_weights.config.data.size) == (64, "auto")
    with pytest.raises(UserError, match="only a transformer rescales"):
        resolve_config({"data": {"size": 64}, "model": {"name": "resnet18"}})


def test_head_only_runs_share_one_backbone_and_match_a_run_from_the_weights_file(tiny, cli, monkeypatch):
    timm = pytest.importorskip("timm")
    downloads = []

    def mock_download(network, *arguments, **options):
        downloads.append(save_file(network.state_dict(), "downloaded.safetensors"))

    monkeypatch.setattr(timm.models._builder, "load_pretrained", mock_download)
    builders._load_frozen_backbone.cache_clear()
    argv = tiny, "model.name=test_resnet", "model.tune=head", "optim.epochs=1"
    cli(*argv, "seed=0", "--out", "first")
    cli(*argv, "seed=1", "--out", "second")
    builders._load_frozen_backbone.cache_clear()
    cli(*argv, "seed=1", "model.init_from=downloaded.safetensors", "--out", "from_file")
    assert len(downloads) == 1 and load_metric_rows("first") != load_metric_rows("second")
    torch.testing.assert_close(load_model_state("second"), load_model_state("from_file"), atol=0, rtol=0)


def test_second_stage_method_rejects_random_weights(monkeypatch):
    monkeypatch.setattr(METHODS["plain"], "needs_trained_model", True)
    with pytest.raises(UserError, match="needs trained weights"):
        resolve_config({})
    assert resolve_config({"model": {"init_from": "run"}}).has_trained_weights
