"""Tests that the head rows of `model.init_from` are matched by class name."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from image_helpers import save_image
from run_helpers import interrupt_run, load_result
from safetensors.torch import load_file, save_file

from longtail.analysis.trained import load_run
from longtail.models import HEADS, Classifier, load_weights
from longtail.models.class_matching import match_classes
from longtail.models.experts import CosineExpertHeads, LinearExpertHeads
from longtail.models.heads import ScaledLinear

FEATURE_SIZE = 4  # equal to some class counts, so that a shape does not identify the class axis
HEAD_BUILDERS = {
    "linear": lambda class_count: HEADS["linear"](FEATURE_SIZE, class_count),
    "cosine": lambda class_count: HEADS["cosine"](FEATURE_SIZE, class_count),
    "linear_experts": lambda class_count: LinearExpertHeads(2, FEATURE_SIZE // 2, class_count),
    "cosine_experts": lambda class_count: CosineExpertHeads(2, FEATURE_SIZE // 2, class_count),
}
COLORS = {"ant": (210, 50, 50), "bee": (50, 210, 50), "cat": (50, 50, 210), "dog": (50,) * 3, "elk": (210,) * 3}
class_name_lists = st.lists(st.sampled_from("abcdef"), min_size=2, unique=True)


def build_classifier(head_type, class_count):
    model = Classifier()
    model.linear = HEAD_BUILDERS[head_type.replace("scaled", "linear")](class_count)
    return model


def save_weights(path, model, class_names):
    save_file(model.state_dict(), path, class_names and {"class_names": json.dumps(list(class_names))})
    return path


@pytest.mark.parametrize("head_type", [*HEAD_BUILDERS, "scaled"])
@settings(max_examples=20)
@given(saved_names=class_name_lists, class_names=class_name_lists)
def test_output_of_each_class_is_preserved(tmp_path_factory, head_type, saved_names, class_names):
    torch.manual_seed(0)
    parent, model = build_classifier(head_type, len(saved_names)), build_classifier(head_type, len(class_names))
    if head_type == "scaled":
        parent.linear = ScaledLinear(parent.linear)
        torch.nn.init.uniform_(parent.linear.scales, 0.5, 2)
    features = torch.randn(3, FEATURE_SIZE)
    outputs = dict(zip(class_names, model.linear(features).T, strict=True))
    outputs |= zip(saved_names, parent.linear(features).T, strict=True)
    file = save_weights(tmp_path_factory.getbasetemp() / "copied.safetensors", parent, saved_names)
    messages = load_weights(model, file, class_names)
    torch.testing.assert_close(model.linear(features), torch.stack([outputs[name] for name in class_names], 1))
    assert bool(messages) == (saved_names != class_names)


@pytest.mark.parametrize(
    ("saved_type", "head_type"), [("linear", "cosine"), ("cosine", "linear"), ("linear", "linear_experts")]
)
def test_head_of_another_type_is_reinitialized(tmp_path, saved_type, head_type):
    model = build_classifier(head_type, 4)
    initial_weight = model.linear.weight.clone()
    file = save_weights(tmp_path / "a.safetensors", build_classifier(saved_type, 4), "abcd")
    (message,) = load_weights(model, file, list("bcde"))
    assert "Initializing a new head" in message and torch.equal(model.linear.weight, initial_weight)


def test_checkpoint_without_class_names_is_loaded_in_order(tmp_path):
    parent, model = build_classifier("linear", 3), build_classifier("linear", 3)
    (message,) = load_weights(model, save_weights(tmp_path / "a.safetensors", parent, None), list("abc"))
    assert "no class names" in message and torch.equal(model.linear.weight, parent.linear.weight)


def test_case_and_normalization_are_ignored_only_if_unambiguous():
    decomposed_name = unicodedata.normalize("NFD", "émeu")
    assert match_classes(["Cat", decomposed_name], ["émeu", "cat"]) == {0: 1, 1: 0}
    assert match_classes(["A", "a", "B"], ["a", "b", "B"]) == {0: 1, 2: 2}


@pytest.fixture
def train_argv(tiny):
    """Write the datasets old/ (ant to dog) and new/ (bee to elk), and return the arguments that train on them."""
    rng = np.random.RandomState(0)
    for root, class_names in {"old": list(COLORS)[:4], "new": list(COLORS)[1:]}.items():
        for name in class_names:
            for index in range(5):
                pixels = rng.randint(-40, 40, (8, 8, 3)) + COLORS[name]
                save_image(Path(root, name, f"{index}.png"), pixels.astype(np.uint8))
    return tiny, "data.name=folder", "data.size=8", "data.augment=none", "data.folds=0", "optim.epochs=2"


@pytest.mark.slow
def test_run_matches_rows_of_parent_directory_or_weights_file(train_argv, cli):
    cli(*train_argv, "data.root=old", "--out", "parent")
    child_argv = *train_argv, "data.root=new", "optim.epochs=0"
    cli(*child_argv, "--out", "random")
    parent, initial = load_file("parent/model.safetensors"), load_file("random/model.safetensors")
    for index, source in enumerate(["parent", "parent/model.safetensors"]):
        error_output = cli(*child_argv, f"model.init_from={source}", "--out", f"child{index}").err
        assert "3 of 4 classes. Initializing new rows for: elk. Dropping the rows of: ant." in error_output
        child = load_file(f"child{index}/model.safetensors")
        for key in ("linear.weight", "linear.bias"):
            assert torch.equal(child[key], torch.cat([parent[key][1:], initial[key][3:]]))


@pytest.mark.slow
def test_run_with_matched_rows_resumes_exactly(train_argv, cli):
    cli(*train_argv, "data.root=old", "--out", "parent")
    shutil.rmtree("new/dog")
    child_argv = *train_argv, "data.root=new", "model.init_from=parent", "runtime.checkpoint_seconds=0"
    cli(*child_argv, "--out", "uninterrupted")
    interrupt_run(cli, *child_argv, "--out", "resumed", after=1)
    cli(*child_argv, "--out", "resumed")
    assert load_result("resumed")["class_names"] == ["bee", "cat", "elk"]
    actual, expected = (load_file(f"{name}/model.safetensors") for name in ("resumed", "uninterrupted"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_new_class_of_frozen_cosine_head_starts_from_its_class_mean(train_argv, cli):
    cli(*train_argv, "data.root=old", "model.cosine_scale=10", "--out", "parent")
    child_overrides = "model.cosine_scale=10", "model.tune=head", "model.init_from=parent", "optim.epochs=0"
    cli(*train_argv, "data.root=new", *child_overrides, "--out", "child")
    parent, child = (load_file(f"{name}/model.safetensors")["linear.weight"].T for name in ("parent", "child"))
    assert torch.equal(child[:3], parent[1:])
    run = load_run("child")
    train = run.load_data().train
    class_mean = run.extract_split_features(train)[train.labels == 3].mean(0)
    np.testing.assert_allclose(child[3], class_mean / np.linalg.norm(class_mean), atol=1e-3)
