"""An invalid or outdated run rejects the entire grid before anything is trained."""

import pytest
import torch
from run_helpers import count_trained_epochs, read_files

from longtail.models import CifarResNet


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("model.init_from=[null,missing.pt]", "no weights at missing.pt"),
        ("model.init_from=[null,patterns.npz]", "patterns.npz is"),
        ("data.root=[patterns.npz,missing.npz]", "missing.npz"),
        ("data.holdout=[0,3]", "no training images"),
        ("mix.plain_first=[0,9]", "never mix"),
    ],
)
def test_invalid_last_run_is_rejected_before_training(tiny, cli, axis, message):
    output = cli(tiny, "mix=cmo", f"grid.{axis}", status=2)
    assert message in output.err
    assert not output.out
    assert not read_files("runs")


def test_model_that_fails_on_image_size_is_rejected(tiny, cli, monkeypatch):
    monkeypatch.setattr(CifarResNet, "features", lambda model, images: torch.max_pool2d(images, 16))
    assert "does not support images of 8x8" in cli(tiny, "grid.schedule.name=[drw,drs,erm]", status=2).err
    assert not read_files("runs")


@pytest.mark.slow
def test_outdated_run_is_named_and_can_be_retrained_separately(tiny, cli, edit_loss_code):
    argv = tiny, "optim.epochs=1", "grid.loss.name=[ce,ldam]"
    cli(*argv)
    edit_loss_code("ldam")
    error = cli(*argv, status=2).err
    assert "-ldam-" in error
    assert "the other 1 from --fresh" in error
    assert count_trained_epochs(cli(*argv, "loss.name=ldam", "--fresh")) == 1
    assert count_trained_epochs(cli(*argv)) == 0
