"""Runs of format 1 whose library model gets another input in a new run."""

import json
from dataclasses import replace

import pytest
import torch
from image_helpers import write_noise_images
from run_helpers import interrupt_run, load_metric_rows, load_result
from safetensors.torch import load_file, save_file

from longtail.engine.config.grid import load_grid_cells
from longtail.engine.config.yaml_io import dump_yaml
from longtail.engine.training.data_setup import get_normalization, is_input_adapted, load_run_data
from longtail.storage.checkpoint_header import read_header
from longtail.storage.run_directory import TRAINED_IMAGES_FILE

pytestmark = pytest.mark.slow


def test_transformer_resumes_at_its_native_size_with_the_data_statistics(tiny, cli, tmp_path):
    timm = pytest.importorskip("timm")
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    overrides = ["model.name=test_vit", "model.pretrained=false", "model.init_from=vit.safetensors", "data.size=32"]
    overrides += ["optim.epochs=3", "runtime.checkpoint_seconds=0"]
    config = load_grid_cells(tiny, overrides)[0].config
    mean, std = map(list, load_run_data(config).compute_statistics())
    # The input that format 1 derived from those overrides.
    format1_arguments = [tiny, *overrides, "data.size=auto", f"data.mean={mean}", f"data.std={std}"]
    cli(*format1_arguments, "--out", "unbroken")
    interrupt_run(cli, *format1_arguments, "--out", "run", after=1)
    file = tmp_path / "run/checkpoint.safetensors"
    header = read_header(file) | {"format": 1, "config": config.to_dict()}
    save_file(load_file(file), tmp_path / "copy", {"longtail": json.dumps(header)})
    (tmp_path / "copy").replace(file)
    (tmp_path / "run/config.yaml").write_text(dump_yaml(config.to_dict()))
    (tmp_path / "run" / TRAINED_IMAGES_FILE).unlink()

    interrupt_run(cli, tiny, *overrides, "--out", "run", after=2)  # its checkpoint now has format 2
    cli(tiny, *overrides, "--out", "run")
    assert (
        load_metric_rows("run") == load_metric_rows("unbroken")
        and load_result("run")["input"] == load_result("unbroken")["input"]
    )
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in ("run", "unbroken")), rtol=0, atol=0)
    cli("evaluate", "run")


def test_deprecated_timm_name_keeps_its_input(tiny, tmp_path):
    pytest.importorskip("timm")
    write_noise_images(tmp_path / "photos", a=3, b=3)
    overrides = ["model.name=xception", "data.name=folder", "data.root=photos", "data.imbalance=none"]
    config = load_grid_cells(tiny, overrides)[0].config
    (tmp_path / "run").mkdir()
    (tmp_path / "run/result.json").write_text('{"format": 1}')
    old, new = load_run_data(config, tmp_path / "run"), load_run_data(config)
    assert (old.train.images.shape[1], new.train.images.shape[1]) == (224, 299)
    assert get_normalization(config, old, adapts_input=False) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert get_normalization(config, new) == ((0.5,) * 3, (0.5,) * 3)
    # Only under the deprecated name are new seeds reported separately from those of format 1.
    renamed = replace(config, model=replace(config.model, name="legacy_xception"))
    assert is_input_adapted(config) and not is_input_adapted(renamed)
