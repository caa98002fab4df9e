"""Experiment names, their hashes, and shared prefixes."""

import inspect
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from run_helpers import CHECKOUT

from longtail.engine.config.experiment_id import build_experiment_name, build_prefix_name, count_prefix_epochs
from longtail.engine.config.loading import nest_dotted_keys, parse_overrides
from longtail.engine.config.resolver import resolve_config
from longtail.engine.config.yaml_io import dump_yaml, parse_yaml, read_yaml
from longtail.engine.launch.scheduling import create_job
from longtail.losses import LOSSES, CrossEntropyLoss


def build_config(overrides):
    return resolve_config(nest_dotted_keys(parse_overrides(overrides.split())))


# Each inner list holds the variants of one setting, which give different results. Within a variant, `|` separates
# equivalent overrides.
SETTINGS = [
    [
        "|data.name=CIFAR10|data.root=elsewhere",
        "data.name=cifar100",
        "data.name=npz data.root=a/x.npz data.imbalance=exp|data.name=npz data.root=./a//x.npz data.imbalance=exp",
        "data.name=npz data.root=b/x.npz data.imbalance=exp",
    ],
    ["|data.factor=0.01|data.factor=1e2", "data.factor=50|data.factor=0.02", "data.factor=50.00001"],
    ["|data.subset_seed=0", "data.subset_seed=1"],
    ["|data.holdout=0.0", "data.holdout=5|data.holdout=5.0", "data.holdout=0.5"],
    ["|data.mean=AUTO", "data.mean=[0,0,0]|data.mean=[0.0,0,0]", "data.std=[1,1,1]", "data.augment=none"],
    ["", "model.name=resnet20|model=ResNet20", "model.init=glorot", "model.shortcut=average", "model.init_from=a"],
    [
        "|model.width=1|model.cosine_scale=null|method=plain",
        "model.width=2",
        "optim.sam=0.1",
        "optim.name=adamw optim.beta2=0.9",
    ],
    ["|loss=ce", "loss=focal|loss=focal loss.gamma=1", "loss=focal loss.gamma=2", "loss=ldam", "loss=hinge"],
    ["|mix=none", "mix=mixup|mix=mixup mix.alpha=1", "mix=mixup mix.alpha=0.2", "mix=cmo"],
    [
        "|class_weights.beta=0.9|class_weights.rule=inverse|class_weights.normalize=weight_sum",
        "schedule=reweight",
        "schedule=reweight class_weights.normalize=batch_size",
        "schedule=resample",
        "schedule=resample class_weights.beta=0.9",
        "schedule=drw schedule.start=0.5|schedule=drw schedule.start=100",
        "schedule=drw schedule.start=101",
        "schedule=drs class_weights.rule=inverse|schedule=drs class_weights.rule=inverse class_weights.beta=0.9",
    ],
    ["|optim.milestones=[160,180]|optim.milestones=[0.9,160]", "optim.milestones=[160]", "optim.curve=cosine"],
    ["|optim.warmup=0.025", "optim.warmup=0", "optim.warmup_by=step"],
    ["|optim.weight_decay=0.0002", "optim.weight_decay=0", "optim.momentum=0", "optim.ema=0.9", "optim.lr=1"],
    ["", "optim.batch_size=64", "optim.batch_size=64 optim.scale_lr_from=128"],
    [
        "|seed=3|runtime.device=cpu|runtime.compile=false|runtime.checkpoint_seconds=0|runtime.test_every=5",
        "runtime.precision=float32",
        "runtime.precision=bfloat16",
        "runtime.deterministic=true",
    ],
]

EXPERIMENTS = st.tuples(*map(st.sampled_from, SETTINGS))


def sample_config(experiment, random):
    """Build the config of `experiment`, with a random choice among the equivalent overrides of each variant."""
    return build_config(" ".join(random.choice(variant.split("|")) for variant in experiment))


@pytest.mark.slow
@given(EXPERIMENTS, st.randoms())
def test_equivalent_configs_have_same_name(experiment, random):
    first, second = sample_config(experiment, random), sample_config(experiment, random)
    assert build_experiment_name(first) == build_experiment_name(second)


@pytest.mark.slow
@given(EXPERIMENTS, st.sampled_from(range(len(SETTINGS))), st.randoms())
def test_different_configs_have_different_hashes(experiment, index, random):
    variants = [(*experiment[:index], other, *experiment[index + 1 :]) for other in SETTINGS[index]]
    assert len({build_experiment_name(sample_config(variant, random))[-10:] for variant in variants}) == len(variants)


@pytest.mark.slow
@given(EXPERIMENTS, st.randoms())
def test_config_round_trips_through_yaml(experiment, random):
    original = sample_config(experiment, random)
    assert resolve_config(nest_dotted_keys(parse_yaml(dump_yaml(original.to_dict()), "config.yaml"))) == original


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("loss=cb", "loss=cb schedule=reweight class_weights.normalize=batch_size", True),
        ("loss=cb", "loss=cb class_weights.beta=0.9", False),
        ("data.factor=1", "data.imbalance=none data.factor=7", True),
        ("data.imbalance=step", "", False),
        ("optim.epochs=201 optim.milestones=[160,180]", "", False),
        ("optim.decay=0.1", "", False),
        ("optim.curve=cosine", "optim.curve=cosine optim.decay=0.1 optim.milestones=[3]", True),
        ("optim.curve=cosine schedule=drw", "optim.curve=cosine schedule=drw optim.milestones=[3]", False),
        ("data=folder data.size=64", "data=folder data.size=32", False),
    ],
)
def test_interdependent_settings(first, second, is_same):
    assert (build_experiment_name(build_config(first)) == build_experiment_name(build_config(second))) == is_same


def test_name_of_ldam_drw_is_stable():
    assert build_experiment_name(build_config("loss=ldam schedule=drw")) == "cifar10-exp100-ldam-drw-08d4f3123f"


@pytest.mark.slow
def test_recorded_runs_keep_their_directory_names():
    records = list(CHECKOUT.glob("results/*/*/seed*/config.yaml"))
    assert len(records) > 30
    for file in records:
        assert build_experiment_name(resolve_config(read_yaml(file))) == file.parents[1].name


def register_custom_loss(monkeypatch, **option_defaults):
    """Register a loss with these options and defaults, and return a config that uses it."""

    class CustomLoss(CrossEntropyLoss):
        __signature__ = inspect.Signature(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=float)
            for name, default in option_defaults.items()
        )

    monkeypatch.setitem(LOSSES, "custom", CustomLoss)
    return build_config("loss=custom")


def create_run_directory(root, config):
    directory = create_job(root, config).directory
    directory.mkdir(parents=True)
    (directory / "config.yaml").write_text(dump_yaml(config.to_dict()))
    return directory


def test_adding_option_keeps_run_directory(monkeypatch, tmp_path):
    directory = create_run_directory(tmp_path, register_custom_loss(monkeypatch, epsilon=0.1))
    assert create_job(tmp_path, register_custom_loss(monkeypatch, epsilon=0.1, weight=2.0)).directory == directory


def test_each_edited_default_gets_stable_separate_directory(monkeypatch, tmp_path):
    directories = {
        default: create_run_directory(tmp_path, register_custom_loss(monkeypatch, epsilon=default))
        for default in (0.1, 0.2, 0.3)
    }
    assert len(set(directories.values())) == 3
    for default, directory in directories.items():
        assert create_job(tmp_path, register_custom_loss(monkeypatch, epsilon=default)).directory == directory


def test_name_includes_non_default_settings():
    name = build_experiment_name(build_config("data=npz data.root=a/skin.npz loss=focal loss.gamma=2 optim.epochs=20"))
    assert name.startswith("skin-focal-erm-gamma2-epochs20-")


@pytest.mark.slow
@given(st.text("a./\\ *?:\n-é", min_size=1) | st.sampled_from([".", "..", "/", "-rf", "猫" * 200]))
def test_any_data_root_gives_safe_directory_name(root):
    name = build_experiment_name(resolve_config({"data": {"name": "folder", "root": root}}))
    assert re.fullmatch(r"\w[\w.-]*", name)
    assert len(name.encode()) <= 101


def test_prefix_name_is_equal_only_if_initial_epochs_are_identical():
    groups = [
        ["", "schedule=drw", "schedule=drs class_weights.beta=0.9", "schedule=drw schedule.start=3"],
        ["seed=1"],
        ["schedule=reweight"],
        ["schedule=reweight class_weights.beta=0.9"],
        ["schedule=resample"],
        ["loss=cb", "loss=cb schedule=drs"],
        ["loss=cb schedule=drw"],
        ["loss=ldam", "loss=ldam schedule=drw"],
    ]
    prefixes = [{build_prefix_name(build_config(overrides)) for overrides in group} for group in groups]
    assert [len(names) for names in prefixes] == [1] * len(groups)
    assert len(set.union(*prefixes)) == len(groups)
    assert [count_prefix_epochs(build_config(overrides)) for overrides in groups[0]] == [200, 160, 160, 3]
