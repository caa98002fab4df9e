"""The golden losses that guard NUMERICS_VERSION. They were computed by commit 6d27402.

If one fails after an intended change, increment NUMERICS_VERSION and replace golden_losses.json.
"""

import json
from pathlib import Path

import pytest
from run_helpers import CHECKOUT, load_metric_rows
from training_helpers import write_patterns

from longtail.engine.runs.code_identity import NUMERICS_VERSION

GOLDEN = json.loads(Path(__file__).with_name("golden_losses.json").read_text())
OVERRIDES = [
    *("data.name=npz", "data.root=patterns.npz", "runtime.device=cpu", "runtime.precision=float32"),
    *("optim.epochs=2", "optim.batch_size=12", "optim.lr=0.0002", "optim.warmup=0", "optim.milestones=[1]"),
]


def test_golden_losses_belong_to_this_version_and_cover_every_recipe():
    assert GOLDEN["numerics_version"] == NUMERICS_VERSION
    assert set(GOLDEN["recipes"]) == {path.stem for path in CHECKOUT.glob("configs/methods/*.yaml")}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", GOLDEN["recipes"])
def test_recipe_has_its_golden_directory_and_losses(recipe, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_patterns("patterns.npz", side=16)
    cli(CHECKOUT / f"configs/methods/{recipe}.yaml", *OVERRIDES)
    expected = GOLDEN["recipes"][recipe]
    losses = [float(row["train_loss"]) for row in load_metric_rows(Path("runs", expected["experiment"], "seed0"))]
    assert losses == pytest.approx(expected["losses"], rel=2e-3)
