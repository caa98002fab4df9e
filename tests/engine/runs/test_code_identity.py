"""Which edits change a run's code identity. The edits are made to a copy of the source files."""

import importlib
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from run_helpers import CHECKOUT

from longtail.datasets.augment import AUGMENTATIONS
from longtail.engine.config.resolver import resolve_config
from longtail.engine.runs import code_identity, source_files
from longtail.engine.runs.code_identity import Fingerprint, compute_code_digest, find_code_edits
from longtail.losses import LOSSES, FocalLoss, LDAMLoss
from longtail.models import CifarResNet

CONFIG = resolve_config({"loss": {"name": "hinge"}, "mix": {"name": "mixup"}})
CUSTOM_LOSS = """
from longtail.losses import LDAMLoss
class Custom(LDAMLoss):
    def per_image(self, outputs, labels):
        return 2 * super().per_image(outputs, labels)
"""


@pytest.fixture
def append_to_files(tmp_path, monkeypatch):
    """Return a function that appends text to files of the copy, and returns the edits that CONFIG depends on."""
    for package in "datasets", "engine", "losses", "methods", "metrics", "models", "utils":
        shutil.copytree(CHECKOUT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in source_files, code_identity:
        monkeypatch.setattr(module, "PACKAGE_ROOT", tmp_path)

    def append(texts):
        for name, text in texts.items():
            with (tmp_path / name).open("a") as file:
                file.write(f"\n{text}\n")
        monkeypatch.setattr(source_files, "_loaded_sources", {})  # as in a new process
        return find_code_edits(CONFIG)

    return append


@pytest.fixture
def register_loss(tmp_path, monkeypatch):
    """Return a function that writes and imports a module, registers its loss, and returns the config that uses it."""
    monkeypatch.syspath_prepend(tmp_path)
    name = f"loss_{tmp_path.name}"

    def register(source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        monkeypatch.setitem(LOSSES, "custom", importlib.import_module(name).Custom)
        return resolve_config({"loss": {"name": "custom"}})

    return register


@pytest.mark.slow
def test_manifest_matches_the_source():
    stored, current = json.loads(code_identity.MANIFEST_PATH.read_text()), code_identity.build_manifest()
    stored_hashes, current_hashes = ({name: m[1] for name, m in one["modules"].items()} for one in (stored, current))
    hint = "Run `python -m scripts.update_code_manifest`; see CONTRIBUTING.md."
    assert stored_hashes == current_hashes and stored["entries"] == current["entries"], hint


def test_unedited_code_is_version_1():
    assert compute_code_digest(CONFIG) == "v1"


@pytest.mark.slow
def test_other_components_and_comments_are_no_edit(append_to_files):
    texts = {
        "datasets/augment.py": 'from .blur import Blur\nAUGMENTATIONS["blur"] = Augmentation(Blur())',
        "losses/focal.py": "FocalLoss.per_image = None",
        "losses/custom.py": "class Custom: ...",
        "losses/__init__.py": 'from .custom import Custom\nLOSSES["custom"] = Custom',
        "methods/__init__.py": 'METHODS["other"] = Plain',
        "methods/proco.py": "ProCo.forward = None",
        "engine/training/trainer.py": '# A comment.\n"""A docstring."""',
    }
    assert append_to_files(texts) == {}


@pytest.mark.slow
def test_each_edited_dependency_is_named(append_to_files):
    names = [
        "datasets/augment.py",
        "datasets/cifar.py",  # its mean and std
        "datasets/mixing.py",
        "engine/acceleration/kernels/convolution.py",
        "engine/config/rebalancing.py",
        "engine/runs/runner.py",
        "engine/training/device.py",  # TF32
        "losses/ldam.py",  # the base class of the hinge loss
        "losses/weights.py",
        "metrics/classification.py",
        "models/resnet.py",
    ]
    assert list(append_to_files(dict.fromkeys(names, "EDITED = True"))) == names


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    ["from .new import x", "from . import new", "import longtail.engine.training.new", "from .new import *"],
)
def test_new_module_imported_by_the_trainer_is_a_dependency(append_to_files, statement):
    before = append_to_files({"engine/training/new.py": "x = 1", "engine/training/trainer.py": statement})
    after = append_to_files({"engine/training/new.py": "x = 2"})
    assert before["engine/training/new.py"] != after["engine/training/new.py"]


def test_custom_loss_is_hashed_without_comments_and_annotations(register_loss):
    commented = CUSTOM_LOSS.replace("labels):\n", 'labels: "Tensor"):  # why\n        """What."""\n\n')
    sources = CUSTOM_LOSS, commented, CUSTOM_LOSS.replace("2 *", "3 *")
    digests = [compute_code_digest(register_loss(source)) for source in sources]
    assert digests[0] == digests[1] != digests[2]


def test_lazily_imported_module_is_a_dependency(register_loss, tmp_path):
    (tmp_path / "lazy_helper.py").write_text("SCALE = 1")
    config = register_loss(CUSTOM_LOSS + "        from lazy_helper import SCALE\n")
    before = find_code_edits(config)
    (tmp_path / "lazy_helper.py").write_text("SCALE = 2")
    assert find_code_edits(config)["lazy_helper.py"] != before["lazy_helper.py"]


def test_edit_to_a_loaded_module_counts_only_after_a_reload(register_loss):
    config = register_loss(CUSTOM_LOSS)
    digest, module = compute_code_digest(config), sys.modules[LOSSES["custom"].__module__]
    Path(module.__file__).write_text(CUSTOM_LOSS.replace("2 *", "30 *"))
    assert compute_code_digest(config) == digest
    importlib.reload(module)
    assert compute_code_digest(config) != digest


def test_library_installed_with_pip_target_is_not_followed(register_loss, tmp_path):
    (tmp_path / "target_library").mkdir()
    (tmp_path / "target_library/__init__.py").write_text("x = " + "1 + " * 5000 + "1")  # too deep for the parser
    (tmp_path / "target_library-1.0.dist-info").mkdir()
    (tmp_path / "target_library-1.0.dist-info/RECORD").write_text("target_library/__init__.py,,\n")
    config = register_loss(CUSTOM_LOSS + "        import target_library\n")
    assert list(find_code_edits(config)) == ["LOSSES[custom]", f"{LOSSES['custom'].__module__}.py"]


@pytest.mark.parametrize("redefinition", [CUSTOM_LOSS.replace("2 *", "3 * SCALE *"), "SCALE = 5"])
def test_loss_redefined_in_a_notebook_is_an_edit(monkeypatch, redefinition):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    original = "SCALE = 1" + CUSTOM_LOSS.replace("2 *", "2 * SCALE *")
    digests = []
    for cell in original, original, redefinition:
        exec(cell, vars(notebook))
        monkeypatch.setitem(LOSSES, "custom", notebook.Custom)
        digests.append(compute_code_digest(resolve_config({"loss": {"name": "custom"}})))
    assert digests[0] == digests[1] != digests[2]


def test_replaced_registry_entry_is_named(monkeypatch):
    monkeypatch.setitem(LOSSES, "hinge", FocalLoss)
    assert list(find_code_edits(CONFIG)) == ["LOSSES[hinge]"]


def make_scaled_loss(scale):
    class ScaledLoss(LDAMLoss):
        def per_image(self, outputs, labels):
            return scale * super().per_image(outputs, labels)

    return ScaledLoss


@pytest.mark.parametrize(
    ("make_entry", "first", "second"),
    [
        (lambda depth: partial(CifarResNet, depth), 8, 14),
        (lambda activation: partial(CifarResNet, 8, activation=activation), torch.nn.ReLU, torch.nn.GELU),
        (lambda activation: partial(CifarResNet, 8, activation=activation), torch.relu, torch.tanh),
        (lambda margin: partial(LDAMLoss, margins=np.array([margin])), 1, 2),
        (lambda margin: partial(LDAMLoss, margins=torch.tensor([margin])), 1, 2),
        (make_scaled_loss, 1, 2),
    ],
)
def test_fingerprint_covers_the_arguments_of_an_entry(make_entry, first, second):
    hashes = [Fingerprint(make_entry(value)).hash for value in (first, first, second)]
    assert hashes[0] == hashes[1] != hashes[2]


def test_augmentation_is_a_dependency_only_of_runs_that_may_use_it(monkeypatch):
    monkeypatch.setitem(AUGMENTATIONS, "simclr", AUGMENTATIONS["crop"])
    assert find_code_edits(CONFIG) == {}
    assert list(find_code_edits(resolve_config({"method": {"name": "bcl"}}))) == ["AUGMENTATIONS[simclr]"]
