"""Any state in a loss or a method is seeded, saved and resumed exactly, or else rejected by name."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from run_helpers import interrupt_run, load_curves, load_metric_rows, snapshot_run
from safetensors.torch import load_file
from torch import nn
from training_helpers import build_trainer, train_epochs, write_patterns

from longtail.analysis.trained import load_run
from longtail.losses import LOSSES, CrossEntropyLoss
from longtail.methods import METHODS, Output, ParameterGroup
from longtail.methods.plain import Plain
from longtail.models import MODELS, CifarResNet
from longtail.utils.errors import InputError

pytestmark = pytest.mark.slow

CHECKPOINT_EVERY_EPOCH = "runtime.checkpoint_seconds=0"


def train_with_and_without_interruption(cli, *argv):
    """Train into the directories "uninterrupted" and "resumed". The latter is interrupted after epoch 2."""
    cli(*argv, CHECKPOINT_EVERY_EPOCH, "--out", "uninterrupted")
    interrupt_run(cli, *argv, CHECKPOINT_EVERY_EPOCH, "--out", "resumed", after=2)
    assert "resuming" in cli(*argv, CHECKPOINT_EVERY_EPOCH, "--out", "resumed").err


def read_run_without_attributes(run_directory):
    """Omit the serialized attributes, whose bytes depend on dict order and on object identity."""
    method_state = load_file(f"{run_directory}/method.safetensors")
    del method_state["attributes"]
    return snapshot_run(run_directory) | {"method.safetensors": {name: t.tolist() for name, t in method_state.items()}}


class StatefulMethod(Plain):
    """Keeps running values in every supported way, and makes the loss depend on each."""

    steps = 0

    def __init__(self, network, loss):
        super().__init__(network, loss)
        self.assigned = nn.Buffer(torch.zeros(()))
        self.swapped = nn.Buffer(torch.ones(()))
        self.data_assigned = nn.Parameter(torch.randn(()))
        self.non_persistent = nn.Buffer(torch.zeros(()), persistent=False)
        self.tensor = torch.zeros(())
        self.array = np.zeros(1)
        self.queue = []
        self.is_late = False

    def begin_epoch(self, epoch, epochs):
        self.assigned, self.swapped = self.swapped, self.assigned
        self.cosine = np.cos(epoch)
        if epoch == 1:
            self.is_late = True
            self.network.model.conv1.requires_grad_(False)

    def forward(self, batch):
        logits, terms = super().forward(batch)
        loss = terms["classification"].detach()
        self.steps += 1
        self.assigned = 0.9 * self.assigned + 0.1 * loss
        self.data_assigned.data = 0.9 * self.data_assigned.data
        self.non_persistent += 0.1
        self.tensor = self.tensor + 0.1 * loss
        self.array += np.random.rand() + random.random()
        self.queue = [*self.queue[-2:], loss]
        tensor_sum = self.assigned + self.data_assigned + self.non_persistent + self.tensor + sum(self.queue)
        if self.is_late:
            terms["late"] = 1e-3 * (tensor_sum + self.array[0] + self.steps) * self.cosine * logits.square().mean()
        return Output(logits, terms)


@pytest.mark.parametrize("overrides", [[], ["optim.sam=0.1", "optim=adamw", "optim.ema=0.5"]], ids=["sgd", "sam"])
def test_all_supported_state_resumes_exactly(tiny, cli, monkeypatch, overrides):
    monkeypatch.setitem(METHODS, "stateful", StatefulMethod)
    train_with_and_without_interruption(cli, tiny, "method=stateful", *overrides)
    assert read_run_without_attributes("resumed") == read_run_without_attributes("uninterrupted")
    assert [bool(row["train_loss_late"]) for row in load_metric_rows("resumed")] == [False, True, True, True]
    assert [epoch for epoch, _ in load_curves("resumed")["loss_terms/late"]] == [2, 3, 4]


class NoisyLoss(CrossEntropyLoss):
    """Has its own generator, which it saves as extra state."""

    def __init__(self, class_counts, weights=None, normalize="auto"):
        super().__init__(class_counts, weights, normalize)
        self.generator = torch.Generator().manual_seed(0)

    def per_image(self, outputs, labels):
        return super().per_image(outputs + torch.randn(outputs.shape, generator=self.generator), labels)

    def get_extra_state(self):
        return {"generator": self.generator.get_state()}

    def set_extra_state(self, state):
        self.generator.set_state(state["generator"])


def test_extra_state_resumes_exactly_and_is_saved_with_the_run(tiny, cli, monkeypatch):
    monkeypatch.setitem(LOSSES, "ce", NoisyLoss)
    train_with_and_without_interruption(cli, tiny)
    assert snapshot_run("resumed") == snapshot_run("uninterrupted")

    loaded_states = []
    monkeypatch.setattr(NoisyLoss, "set_extra_state", lambda loss, state: loaded_states.append(state["generator"]))
    load_run("resumed")
    expected_generator = torch.Generator().manual_seed(0)
    for batch_size in [16, 8] * 4:
        torch.randn(batch_size, 3, generator=expected_generator)
    assert torch.equal(loaded_states[-1], expected_generator.get_state())


def test_warm_up_step_restores_extra_state(tmp_path, monkeypatch):
    monkeypatch.setitem(LOSSES, "ce", NoisyLoss)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    npz_path = write_patterns(tmp_path / "data.npz")
    trainer = build_trainer(npz_path, {"runtime.compile": True})
    assert train_epochs(trainer, [0]) == train_epochs(build_trainer(npz_path), [0])
    assert trainer.techniques == ["torch.compile"]


class ScaledResNet(CifarResNet):
    """Scales its features by a number that grows in every step, and saves that number as extra state."""

    def __init__(self, num_classes, head):
        super().__init__(8, num_classes, head)
        self.meter = SimpleNamespace(scale=1.0)

    def features(self, images):
        self.meter.scale += 0.1 * self.training
        return self.meter.scale * super().features(images)

    def get_extra_state(self):
        return {"scale": self.meter.scale}

    def set_extra_state(self, state):
        self.meter.scale = state["scale"]


@pytest.mark.parametrize("ema", [0, 0.5])
def test_model_with_extra_state_resumes_and_reloads(tiny, cli, monkeypatch, ema):
    monkeypatch.setitem(MODELS, "scaled", ScaledResNet)
    train_with_and_without_interruption(cli, tiny, "model=scaled", f"optim.ema={ema}")
    assert snapshot_run("resumed") == snapshot_run("uninterrupted")
    assert load_run("resumed").network.model.meter.scale == pytest.approx(1.8)


def test_functions_and_hooks_from_a_previous_epoch_are_reassigned_on_resume(tiny, cli, monkeypatch):
    class RestructuringMethod(Plain):
        def __init__(self, network, loss):
            super().__init__(network, loss)
            self.function, self.layer, self.is_first_step = torch.clone, nn.Identity(), False

        def begin_epoch(self, epoch, epochs):
            if epoch == 1:
                self.function, self.layer, self.is_first_step = torch.tanh, nn.Softsign(), True
                self.network.model.layer1.register_forward_hook(lambda layer, inputs, output: output.flip(1))

        def forward(self, batch):
            logits = self.layer(self.function(self.network(batch.images))) * (1 + self.is_first_step)
            self.is_first_step = False
            return Output(logits, {"classification": self.loss(logits, batch.labels)})

    monkeypatch.setitem(METHODS, "plain", RestructuringMethod)
    train_with_and_without_interruption(cli, tiny)
    assert load_metric_rows("resumed") == load_metric_rows("uninterrupted")


class Meter:
    total = 0


def update_custom_object(method):
    method.meter = vars(method).get("meter") or Meter()
    method.meter.total += 1


def resize_buffer(method):
    method.queue = torch.cat([method.queue, torch.ones(1)])


def add_parameter(method):
    method.late = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("modify", "name"),
    [(update_custom_object, "method.meter"), (resize_buffer, "method.queue"), (add_parameter, "method.late")],
)
def test_unsupported_state_is_rejected_by_name(tiny, cli, monkeypatch, modify, name):
    class ModifyingMethod(Plain):
        def __init__(self, network, loss):
            super().__init__(network, loss)
            self.queue = nn.Buffer(torch.zeros(1))

        def forward(self, batch):
            modify(self)
            return super().forward(batch)

    monkeypatch.setitem(METHODS, "plain", ModifyingMethod)
    assert name in cli(tiny, status=2).err


class AffineLoss(CrossEntropyLoss):
    def __init__(self, class_counts, weights=None, normalize="auto"):
        super().__init__(class_counts, weights, normalize)
        self.affine = nn.Parameter(torch.randn(2))

    def per_image(self, outputs, labels):
        return super().per_image(self.logits(outputs), labels)

    def logits(self, outputs):
        return outputs * self.affine[0].exp() + self.affine[1]


def test_loss_parameters_are_seeded_saved_and_loaded(tiny, cli, monkeypatch):
    def train_affine(output_directory, seed, epochs):
        cli(tiny, f"seed={seed}", f"optim.epochs={epochs}", "--out", output_directory)
        return load_file(f"{output_directory}/method.safetensors")["loss.affine"]

    monkeypatch.setitem(LOSSES, "ce", AffineLoss)
    affine = train_affine("run", seed=0, epochs=1)
    assert not torch.equal(affine, train_affine("other_seed", seed=1, epochs=1))
    assert torch.equal(affine, train_affine("same_seed", seed=0, epochs=1))
    assert affine[0] != train_affine("untrained", seed=0, epochs=0)[0]

    run, images = load_run("run"), np.load("patterns.npz")["test_images"]
    outputs = run.network(torch.from_numpy(images))
    np.testing.assert_allclose(run.probabilities(images), (outputs * affine[0].exp()).softmax(1), atol=1e-5)


def test_frozen_parameters_are_unchanged_and_not_checkpointed(tiny, cli, monkeypatch):
    class HeadOnly(Plain):
        def parameter_groups(self):
            return [ParameterGroup(self.network.model.linear.parameters())]

    monkeypatch.setitem(METHODS, "plain", HeadOnly)
    cli(tiny, "optim.epochs=0", "--out", "untrained")
    cli(tiny, CHECKPOINT_EVERY_EPOCH, "--out", "uninterrupted")
    interrupt_run(cli, tiny, CHECKPOINT_EVERY_EPOCH, "--out", "run", after=2)
    assert not any("conv" in name for name in load_file("run/checkpoint.safetensors"))
    cli(tiny, CHECKPOINT_EVERY_EPOCH, "--out", "run")
    assert snapshot_run("run") == snapshot_run("uninterrupted")

    initial, final = load_file("untrained/model.safetensors"), load_file("run/model.safetensors")
    parameter_names = [name for name in initial if name.endswith(("weight", "bias"))]
    changed_names = {name for name in parameter_names if not torch.equal(initial[name], final[name])}
    assert changed_names == {"linear.weight", "linear.bias"}


def test_model_that_overrides_forward_is_rejected_by_name(tiny, cli, monkeypatch):
    class Doubled(CifarResNet):
        def forward(self, images):
            return 2 * super().forward(images)

    monkeypatch.setitem(MODELS, "doubled", lambda num_classes, head: Doubled(8, num_classes, head))
    assert "Doubled overrides" in cli(tiny, "model=doubled", status=2).err
    assert not Path("runs").exists()


def test_constructor_value_error_is_a_user_error_and_other_errors_keep_their_traceback(tiny, cli, monkeypatch):
    class FailingLoss(CrossEntropyLoss):
        def __init__(self, class_counts, normalize, *, error: str = "input"):
            error_type = {"input": InputError, "value": ValueError, "key": KeyError}[error]
            raise error_type("Two classes are required.")

    monkeypatch.setitem(LOSSES, "ce", FailingLoss)
    assert cli(tiny, status=2).err == "error: Two classes are required.\n"
    assert "test_state.py, line" in cli(tiny, "loss.error=value", status=2).err
    with pytest.raises(KeyError) as exception_info:
        cli(tiny, "loss.error=key")
    assert "raise error_type" in str(exception_info.traceback[-1].statement)


def test_load_run_changes_no_global_setting(tiny, cli, monkeypatch):
    cli(tiny, "optim.epochs=1", "--out", "run")
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("load_run loaded the C library."))
    monkeypatch.setattr(
        "longtail.engine.training.device.configure_allocator", lambda **_: pytest.fail("load_run configured malloc.")
    )
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda _: pytest.fail("load_run changed determinism."))
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    load_run("run").probabilities(np.load("patterns.npz")["test_images"])
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert (np.random.get_state()[1].tolist(), random.getstate()) == (numpy_state, python_state)
