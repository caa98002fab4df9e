"""Tests that weights which need QuickGELU get it in a new run, and that a stored run keeps its activation."""

from dataclasses import replace

import pytest
import torch

from longtail.analysis.trained import load_run
from longtail.engine.config.experiment_id import build_experiment_name
from longtail.engine.config.grid import load_grid_cells
from longtail.models import libraries, select_model_variant

pytestmark = pytest.mark.slow

timm = pytest.importorskip("timm")

GELU_NAME, QUICK_GELU_NAME = "vit_base_patch16_clip_224.openai", "vit_base_patch16_clip_quickgelu_224.openai"


def test_variant_is_selected_exactly_for_the_weights_that_timm_annotates():
    variant_count = 0
    for name in timm.list_pretrained("vit_*clip*"):
        config, selected_name = timm.get_pretrained_cfg(name), select_model_variant(name)
        if "QuickGELU" in str(config.notes):
            assert "quickgelu" in selected_name
            assert timm.get_pretrained_cfg(selected_name).hf_hub_id == config.hf_hub_id
            variant_count += selected_name != name
        else:
            assert selected_name == name
    assert variant_count >= 10


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (f"timm/{GELU_NAME}", f"timm/{QUICK_GELU_NAME}"),
        (f"hf-hub:timm/{GELU_NAME}", QUICK_GELU_NAME),
        ("vit_huge_patch14_clip_378", "vit_huge_patch14_clip_quickgelu_378.dfn5b"),
        ("vit_base_patch16_clip_224", "vit_base_patch16_clip_224"),
        ("resnet32", "resnet32"),
    ],
)
def test_each_spelling_resolves_to_the_variant(tiny, name, expected):
    assert load_grid_cells(tiny, [f"model.name={name}"])[0].config.model.name == expected


def test_pinned_revision_is_rejected_with_the_name_of_the_variant(monkeypatch):
    monkeypatch.setattr(libraries, "_load_hub_config", lambda _: {"architecture": "vit_base_patch16_clip_224"})
    with pytest.raises(ValueError, match=QUICK_GELU_NAME):
        select_model_variant(f"hf-hub:timm/{GELU_NAME}@main")
    assert select_model_variant("hf-hub:lab/fine_tuned_clip") == "hf-hub:lab/fine_tuned_clip"


def test_stored_run_and_child_runs_use_gelu(tiny, cli, monkeypatch):
    create_model = timm.create_model
    small_dimensions = {"depth": 1, "embed_dim": 12}
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: create_model(*args, **kwargs, **small_dimensions))
    overrides = [f"model.name={GELU_NAME}", "model.pretrained=false", "data.size=16", "optim.epochs=0"]
    with monkeypatch.context() as patch:
        patch.setattr("longtail.models.select_model_variant", lambda name, parent_name: name)
        cli(tiny, *overrides, "--out", "stored")
    (tiny.parent / "stored/reference.safetensors").unlink()
    cli(tiny, *overrides, "--out", "new")

    stored, new = load_run("stored"), load_run("new")
    values = torch.linspace(-3, 3, 7)
    torch.testing.assert_close(stored.network.model.body.blocks[0].mlp.act(values), torch.nn.functional.gelu(values))
    torch.testing.assert_close(new.network.model.body.blocks[0].mlp.act(values), values * (1.702 * values).sigmoid())
    assert build_experiment_name(stored.config) != build_experiment_name(replace(stored.config, model=new.config.model))
    names_by_parent = {"stored": GELU_NAME, "stored/model.safetensors": GELU_NAME, "new": QUICK_GELU_NAME}
    for parent, expected in names_by_parent.items():
        assert load_grid_cells(tiny, [*overrides, f"model.init_from={parent}"])[0].config.model.name == expected
