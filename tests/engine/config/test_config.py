"""Loading and validation of a single config: keys, base files and overrides."""

import re
from pathlib import Path
from typing import Annotated, Literal

import pytest
from annotated_types import Ge

from longtail.engine.config.grid import load_grid_cells
from longtail.engine.config.options import parse_options
from longtail.engine.config.resolver import resolve_config
from longtail.engine.config.schema import FIXED_SECTIONS, OptimConfig
from longtail.engine.config.yaml_io import parse_yaml
from longtail.utils.errors import UserError
from longtail.utils.files import PACKAGE_ROOT

REFERENCE_PAGE = (PACKAGE_ROOT / "docs/configuration.md").read_text(encoding="utf-8")


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    """A function that writes YAML to config.yaml in the working directory, and resolves it with overrides."""
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides):
        Path("config.yaml").write_text(text or "seed: 0", encoding="utf-8")
        (cell,) = load_grid_cells(Path("config.yaml"), overrides)
        return cell.config

    return load


def test_defaults_match_the_recipe_of_cao_et_al(load_config):
    config = load_config("")
    optim = config.optim
    assert (config.data.name, config.data.imbalance, config.data.factor) == ("cifar10", "exp", 100)
    assert (config.model.name, config.loss.name, config.schedule.name) == ("resnet32", "ce", "erm")
    assert (optim.epochs, optim.batch_size, optim.lr, optim.momentum, optim.weight_decay) == (200, 128, 0.1, 0.9, 2e-4)
    assert (optim.warmup, list(map(optim.to_epochs, optim.milestones)), optim.decay) == (5, [160, 180], 0.01)


@pytest.mark.slow
def test_defaults_depend_on_source_and_model(load_config):
    assert load_config("data: digits").data.augment == "none"
    assert load_config("data: folder").data.imbalance == "none"
    assert load_config("model: torchvision/resnet18").optim.lr == 0.01
    assert load_config("model: torchvision/resnet18", "optim.lr=0.1").optim.lr == 0.1
    assert load_config("model: torchvision/resnet18", "model.pretrained=false").optim.lr == 0.1


def test_unused_imbalance_factor_logs_warning(load_config, capsys):
    load_config("data: folder", "data.factor=10", "data.imbalance=step")
    assert capsys.readouterr().err == ""
    load_config("data: folder", "data.factor=10")
    assert "data.factor has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "epochs", "expected"), [(0.7, 90, 63), (0.29, 100, 29), (0.8, 2, 1), (1, 90, 1)])
def test_epoch_fractions_round_down_in_decimal_arithmetic(value, epochs, expected):
    assert OptimConfig(epochs=epochs).to_epochs(value) == expected


def test_schedule_start_defaults_to_earliest_milestone(load_config):
    assert load_config("schedule: drs", "optim.milestones=[150,0.5]").schedule.start == 0.5


def test_equivalent_syntax_gives_equal_configs(load_config):
    expected = load_config("data: {name: cifar100}\nloss: {name: ldam}\nschedule: {name: drw}\noptim: {lr: 0.0002}")
    assert load_config("Data.Name: CIFAR100\nloss: LDAM\nSCHEDULE: {Name: Drw}\noptim.lr: 2e-4\nruntime:") == expected
    overrides = "data=cifar100", "loss.name=Ldam", "schedule=drw", "optim.lr=1", "optim.lr=2e-4"
    assert load_config("x-a: 1", *overrides) == expected


@pytest.mark.parametrize("root", ["007", "a #b", "[2024] photos", "a=b: c", "~no-such-user"])
def test_path_override_is_not_parsed_as_yaml(load_config, root):
    assert load_config("", f"data.root={root}").data.root == root


def test_base_paths_are_relative_and_later_bases_take_precedence(load_config):
    Path("sub").mkdir()
    Path("sub/first.yaml").write_text("seed: 1\noptim: {lr: 1, epochs: 1, warmup: 1, batch_size: 1}")
    Path("sub/second.yaml").write_text("base: first.yaml\noptim: {lr: 2, epochs: 2, warmup: 2}")
    Path("third.yaml").write_text("optim: {lr: 3, epochs: 3}")
    config = load_config("Base: [sub\\second.yaml, third.yaml]\noptim: {lr: 4}\nseed: 4", "seed=5")
    optim = config.optim
    assert (optim.batch_size, optim.warmup, optim.epochs, optim.lr, config.seed) == (1, 2, 3, 4, 5)


def test_shipped_configs_load_from_any_directory(load_config):
    (cell,) = load_grid_cells(Path("configs/cifar10/ldam.yaml"))
    assert cell.config.loss.name == "ldam"
    assert load_config("base: cifar10/ldam.yaml") == cell.config


def test_cyclic_bases_are_rejected(load_config):
    Path("other.yaml").write_text("base: ./config.yaml")
    with pytest.raises(UserError, match=r"config.yaml -> other.yaml -> config.yaml"):
        load_config("base: other.yaml")


def test_repeated_bases_are_accepted_up_to_the_file_limit(load_config):
    Path("0.yaml").write_text("seed: 7")
    for level in range(1, 60):
        Path(f"{level}.yaml").write_text(f"base: [{level - 1}.yaml, {level - 1}.yaml]")
    assert load_config("base: 3.yaml").seed == 7
    with pytest.raises(UserError, match="more than 100 files"):
        load_config("base: 59.yaml")


@pytest.mark.parametrize(
    ("text", "override", "expected_text"),
    [
        ("loss: {name: ldam, scale: 10}", "loss.name=ce", "loss: ce"),
        ("loss: {name: ldam, scale: 10}", "loss=hinge", "loss: {name: hinge, scale: 10}"),
        ("loss: {name: cb, form: focal, gamma: 2}", "loss.name=focal", "loss: {name: focal, gamma: 2}"),
        ("schedule: {name: drw, start: 3}", "schedule.name=erm", ""),
        ("schedule: {name: drw, start: 3}", "schedule.name=drs", "schedule: {name: drs, start: 3}"),
        ("schedule: {start: 3}", "schedule.name=erm", ""),
        ("data: {factor: 10}", "data.name=cifar100", "data: {name: cifar100, factor: 10}"),
        ("data: {name: folder, size: 64}", "data.name=npz", "data: npz"),
        ("mix: {name: cmo, probability: 1}", "mix=none", ""),
        pytest.param(
            "model: {init: glorot, init_from: a}",
            "model.name=torchvision/resnet18",
            "model: {name: torchvision/resnet18, init_from: a}",
            marks=pytest.mark.slow,  # imports torchvision
        ),
    ],
)
def test_changing_name_drops_only_unsupported_options(load_config, text, override, expected_text):
    assert load_config(text, override) == load_config(expected_text)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("optim: {epoch: 3}", "", r"config.yaml: Unknown optim key 'epoch'. Did you mean 'epochs'\?\n.*batch_size"),
        ("optin: {epochs: 3}", "", "Did you mean 'optim'"),
        ("", "epochs=3", "Did you mean optim.epochs"),
        ("", "loss.name=ldma", "Did you mean 'ldam'"),
        pytest.param("", "model.name=resnet23", "Did you mean 'resnet", marks=pytest.mark.slow),  # imports timm
        ("", "data.augment=flip_crop", "Choose from: none, "),
        ("loss: ldam", "loss.name=ce loss.scale=3", "Unknown ce loss key 'scale'"),
        ("loss: {name: ldam, scael: 3}", "loss.name=hinge", "Did you mean 'scale'"),
        ("loss: focal", "loss.gamma=-1", "loss.gamma is -1, but it should be greater than or equal to 0"),
        ("optim.lr: 1\noptim: {LR: 2}", "", "Duplicate key optim.lr"),
        ("optim: 3", "", "should be a mapping of `key: value` pairs"),
        ("base: configs/cifar10/ldam-drw.yaml", "", "config.yaml: .*not exist.*mean 'configs/cifar10/ldam_drw"),
        ("base: .", "", "is a directory"),
        ("", "base=a.yaml", "only valid at the top level"),
        ("", "optim.lr", "should be key=value"),
        ("", "optim.lr=", "should be key=value"),
        ("mix: cmo", "mix=null", "mix=none"),
        ("", "optim.lr=0,1", "optim.lr is '0,1', but it should be a valid number"),
        ("", "optim.lr=nan", "finite"),
        ("", "optim.epochs=yes", "not a boolean setting"),
        ("", "optim.epochs=-1", "optim.epochs is -1"),
        ("", "optim.warmup=1.5", "an integer, or a fraction"),
        ("", "optim.milestones=160,180", r"as in \[160, 180\]"),
        ("", "data.mean=[125,123,114]", "where white is 1"),
        ("", "data.size=64", "images are not resized"),
        ("", "class_weights.beta=1", "less than 1"),
        ("", "runtime.device=gpu", "auto, cpu, cuda or cuda:N"),
        ("", "seed=-1", "seed is -1"),
        ("", "schedule.start=3", "only drw and drs"),
        ("schedule: {name: drw, start: 160}", "optim.epochs=160", "must be less than optim.epochs=160"),
        ("schedule: drw", "optim.milestones=[]", "Set schedule.start"),
    ],
)
def test_invalid_config_raises_error_of_at_most_two_lines(load_config, text, overrides, message):
    with pytest.raises(UserError, match=message) as error:
        load_config(text, *overrides.split())
    assert str(error.value).count("\n") <= 1


def test_options_are_keyword_only_parameters():
    def build_method(data, *, k: int, T: Annotated[float, Ge(0)] = 1.0, mode: Literal["a", "b"] = "a"):
        pass

    assert parse_options(build_method, {"k": 2.0, "t": 3, "mode": "B"}, "m") == {"k": 2, "T": 3.0, "mode": "b"}
    with pytest.raises(UserError, match=r"m\.k has no default"):
        parse_options(build_method, {}, "m")
    with pytest.raises(UserError, match="Choose from: k, T, mode"):
        parse_options(build_method, {"data": 1}, "m")


@pytest.mark.parametrize("text", ["", "# to do\n", "---\n"])
def test_empty_config_is_rejected(tmp_path, text):
    (tmp_path / "empty.yaml").write_text(text)
    with pytest.raises(UserError, match="is empty"):
        load_grid_cells(tmp_path / "empty.yaml", ["seed=1"])


def test_docs_list_every_key_with_default_and_choices():
    table_rows = re.findall(r"^\| `([\w.]+)` \| `(.+?)` \| (.*?) \|", REFERENCE_PAGE, re.MULTILINE)
    defaults = {key: default for key, default, _ in table_rows}
    documented_values = {key: f"`{default}`, {values}" for key, default, values in table_rows}
    fields = {
        f"{section}.{key}": field
        for section, schema in FIXED_SECTIONS.items()
        for key, field in schema.model_fields.items()
    }
    model_keys = {"model.name", "model.init_from", "model.cosine_scale", "model.tune"}
    assert defaults.keys() == {"seed", "method.name", "loss.name", "mix.name", *model_keys, *fields}

    overrides = [f"{key}={default}" for key, default in defaults.items()]
    assert load_grid_cells(PACKAGE_ROOT / "configs/quickstart.yaml", overrides)[0].config == resolve_config({})
    for key, field in fields.items():
        choices = re.findall(r"'(\w+)'[],]", str(field.annotation))
        assert all(f"`{choice}`" in documented_values[key] for choice in choices), key


@pytest.mark.slow  # imports torchvision
def test_docs_list_the_options_of_each_component():
    table_rows = re.findall(r"^\| (model|method|loss|mix) \| (.+?) \|(.*?)\|", REFERENCE_PAGE, re.MULTILINE)
    assert len(table_rows) > 10
    for section, names, options in table_rows:
        documented_defaults = parse_yaml("{" + options.replace("`", "") + "}", "configuration.md")
        for name in re.findall(r"`(?!timm)([\w/]+)`", names.replace("NAME", "resnet18")):
            config = resolve_config({"model": {"init_from": "run"}} | {section: {"name": name}})
            assert getattr(config, section).options == documented_defaults, name


def test_yaml_examples_in_docs_load(tmp_path):
    pages = REFERENCE_PAGE + (PACKAGE_ROOT / "docs/grids.md").read_text(encoding="utf-8")
    run_counts = []
    for example in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL):
        (tmp_path / "example.yaml").write_text(example)
        run_counts.append(len(load_grid_cells(tmp_path / "example.yaml")))
    assert run_counts == [1, 18, 24, 12]
