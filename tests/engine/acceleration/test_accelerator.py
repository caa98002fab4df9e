"""The parts of the accelerated path that run on a CPU. Stubs replace the CUDA graphs and the Triton kernels."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from training_helpers import (
    build_trainer,
    get_first_views,
    predict_labels,
    step_with_fake_tensors,
    train_epochs,
    write_patterns,
)

from longtail.engine.acceleration import accelerator, cuda_graphs, kernels
from longtail.engine.acceleration.accelerator import COMPILE, GRAPHS, KERNELS
from longtail.engine.acceleration.cuda_graphs import DryRunner
from longtail.engine.acceleration.folding import fold_batch_norm
from longtail.engine.acceleration.kernels.reference import compute_reference_features
from longtail.losses import LOSSES, CrossEntropyLoss
from longtail.methods import METHODS, Output
from longtail.methods.plain import Plain
from longtail.models import CifarResNet

STEP_SETTINGS = [*({"loss.name": name} for name in LOSSES), {"mix.name": "mixup"}, {"optim.sam": 0.1}]


@pytest.fixture
def npz(tmp_path):
    return write_patterns(tmp_path / "data.npz")


@pytest.mark.slow
@pytest.mark.parametrize("settings", STEP_SETTINGS, ids=str)
def test_step_never_reads_tensor_values(npz, settings):
    assert step_with_fake_tensors(build_trainer(npz, settings)).shape == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "has_hook", "expected"),
    [
        ({}, False, [KERNELS, GRAPHS]),
        ({}, True, [GRAPHS]),
        ({"optim.epochs": accelerator.MIN_STEPS_TO_COMPILE}, True, [COMPILE, GRAPHS]),
        ({"runtime.precision": "float32"}, False, [GRAPHS]),
        ({"runtime.compile": False}, False, []),
    ],
)
def test_techniques_selected_for_gpu(tmp_path, monkeypatch, capsys, settings, has_hook, expected):
    pytest.importorskip("triton")
    npz = write_patterns(tmp_path / "data.npz", side=32)
    trainer = build_trainer(npz, {"runtime.precision": "bfloat16"} | settings)
    if has_hook:
        trainer.model.bn1.register_forward_hook(lambda *_: None)
    monkeypatch.setattr(trainer, "device", torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert accelerator.select_techniques(trainer) == expected
    assert ("Running without Triton kernels" in capsys.readouterr().err) == has_hook


# torch.compile


@pytest.mark.slow
@pytest.mark.parametrize("shortcut", ["subsample", "average"])
def test_backbone_compiles_without_graph_break(npz, shortcut):
    model = build_trainer(npz, {"model.shortcut": shortcut}).model
    images = torch.randn(4, 3, 8, 8)
    compiled_features = torch.compile(model.features, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled_features(images), model.features(images))


def raise_compiler_error(images):
    raise RuntimeError("no C++ compiler\nand a long traceback")


class DoubledGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fake_compile", "reason"),
    [
        (lambda eager: eager, None),
        (lambda eager: raise_compiler_error, "no C++ compiler"),
        (lambda eager: lambda x: 1.1 * eager(x), "the outputs differ from those of the eager model by 10.00%"),
        (
            lambda eager: lambda x: DoubledGradient.apply(eager(x)),
            "the parameter gradients differ from those of the eager model by 100.00%",
        ),
    ],
)
def test_compiled_backbone_is_used_only_if_equivalent(npz, monkeypatch, capsys, fake_compile, reason):
    monkeypatch.setattr(torch, "compile", lambda function, **options: fake_compile(function))
    trainer = build_trainer(npz, {"runtime.compile": True})
    assert trainer.techniques == [COMPILE]
    assert train_epochs(trainer) == train_epochs(build_trainer(npz))
    assert trainer.techniques == ([] if reason else [COMPILE])
    assert capsys.readouterr().err == (f"Running without torch.compile: {reason}\n" if reason else "")


# Triton kernels


def mock_kernels(monkeypatch):
    """Replace the kernels with their reference. Return a list that receives the model of each call."""
    models = []

    def compute_and_record(model, images):
        models.append(model)
        return compute_reference_features(model, images)

    monkeypatch.setattr(kernels, "compute_fused_features", compute_and_record)
    return models


@pytest.mark.slow
def test_edit_in_later_epoch_disables_kernels_for_network_and_ema(npz, monkeypatch, capsys):
    class NormFreezingMethod(Plain):
        def begin_epoch(self, epoch, epochs):
            self.network.model.bn1.train(epoch < 2)

    monkeypatch.setitem(METHODS, "plain", NormFreezingMethod)
    kernel_calls = mock_kernels(monkeypatch)
    trainer = build_trainer(npz, {"optim.ema": 0.5}, [KERNELS])
    losses = train_epochs(trainer, [0, 1])
    assert kernel_calls and trainer.techniques == [KERNELS]
    kernel_calls.clear()
    losses += train_epochs(trainer, [2, 3])
    trainer.eval_network.eval()(get_first_views(trainer)[0].images)
    assert not kernel_calls and "Running without Triton kernels" in capsys.readouterr().err
    assert losses == pytest.approx(train_epochs(build_trainer(npz, {"optim.ema": 0.5})), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "is_supported"), [(1, True), (2, False)])
def test_teacher_uses_kernels_only_if_supported(tiny, cli, monkeypatch, width, is_supported):
    npz = write_patterns(tiny.parent / "large.npz", counts=(4, 2), side=32, tests=1)
    cli(tiny, f"data.root={npz}", f"model.width={width}", "optim.epochs=1", "--out", "teacher")
    accelerated_models = mock_kernels(monkeypatch)
    settings = {"method": {"name": "distill", "teacher": "teacher"}}
    trainer = build_trainer(npz, settings, [KERNELS])
    assert train_epochs(trainer, [0]) == pytest.approx(train_epochs(build_trainer(npz, settings), [0]), rel=1e-3)
    assert trainer.techniques == [KERNELS]
    assert (trainer.method.teacher.model in accelerated_models) == is_supported


def compute_features_with_kernel_limits(model, images):
    """Imitate the kernels, which ignore hooks, compute no input gradient, and allow only one backward pass."""
    features = compute_reference_features(model, images.detach())
    backward_passes = []

    def reject_second_backward(gradient):
        if backward_passes:
            raise RuntimeError("only one backward pass")
        backward_passes.append(1)

    features.register_hook(reject_second_backward)
    return features


def forward_with_input_gradient(network, images):
    images = images.float().requires_grad_()
    (gradient,) = torch.autograd.grad(network(images).square().mean(), images)
    return network(images.detach() + gradient.sign())


def forward_with_extra_backward(network, images):
    logits = network(images)
    (gradient,) = torch.autograd.grad(logits.mean(), network.model.conv1.weight, retain_graph=True)
    return logits / (1 + gradient.norm())


def forward_with_hook_in_second_pass(network, images):
    first_logits = network(images)
    with network.model.layer1.register_forward_hook(lambda layer, inputs, output: output.flip(0)):
        return first_logits + network(images)


def forward_with_frozen_norm_in_second_pass(network, images):
    first_logits = network(images)
    network.model.bn1.eval()
    second_logits = network(images)
    network.model.bn1.train()
    return first_logits + second_logits


@pytest.mark.slow
@pytest.mark.parametrize(
    "compute_logits",
    [
        forward_with_input_gradient,
        forward_with_extra_backward,
        forward_with_hook_in_second_pass,
        forward_with_frozen_norm_in_second_pass,
    ],
)
def test_unsupported_step_trains_without_kernels(npz, monkeypatch, capsys, compute_logits):
    class UnsupportedMethod(Plain):
        def forward(self, batch):
            logits = compute_logits(self.network, batch.images)
            return Output(logits, {"classification": self.loss(logits, batch.labels)})

    monkeypatch.setitem(METHODS, "plain", UnsupportedMethod)
    monkeypatch.setattr(kernels, "compute_fused_features", compute_features_with_kernel_limits)
    trainer = build_trainer(npz, {}, [KERNELS])
    assert train_epochs(trainer, [0]) == train_epochs(build_trainer(npz), [0])
    assert trainer.techniques == [] and "Running without Triton kernels" in capsys.readouterr().err


@pytest.mark.slow
def test_model_attribute_set_within_step_disables_kernels(npz, monkeypatch):
    class ScalingMethod(Plain):
        def forward(self, batch):
            self.network(batch.images)
            self.network.model.scale = 2
            output = super().forward(batch)
            self.network.model.scale = 1
            return output

    unscaled_features = CifarResNet.features
    monkeypatch.setattr(CifarResNet, "features", lambda self, x: getattr(self, "scale", 1) * unscaled_features(self, x))
    monkeypatch.setitem(METHODS, "plain", ScalingMethod)
    mock_kernels(monkeypatch)
    trainer = build_trainer(npz, {}, [KERNELS])
    assert train_epochs(trainer, [0]) == pytest.approx(train_epochs(build_trainer(npz), [0]), rel=1e-3)
    assert trainer.techniques == []


# CUDA graphs


def create_dry_runner(trainer):
    return DryRunner(list(trainer.state.tensors.values()), trainer.state.attributes)


def test_dry_run_restores_state(npz):
    trainer, unused_trainer = (build_trainer(npz, {"optim.ema": 0.9}) for _ in range(2))
    trainer.optimizer.set_lr(0.1)
    (batch,) = get_first_views(trainer)
    dry_runner = create_dry_runner(trainer)
    _, update = dry_runner.run(lambda *_: trainer.step(batch), batch)
    assert update.norm() > 0.1 and dry_runner.host_side_effect is None
    torch.testing.assert_close(trainer.state.tensors, unused_trainer.state.tensors, rtol=0, atol=0)


def test_dry_run_detects_and_restores_python_counter(npz, monkeypatch):
    class CountingLoss(CrossEntropyLoss):
        steps = 0

        def per_image(self, outputs, labels):
            self.steps += 1
            return super().per_image(outputs, labels)

    monkeypatch.setitem(LOSSES, "ce", CountingLoss)
    trainer = build_trainer(npz)
    (batch,) = get_first_views(trainer)
    dry_runner = create_dry_runner(trainer)
    dry_runner.run(lambda *_: trainer.step(batch), batch)
    assert "loss.steps" in dry_runner.host_side_effect and trainer.loss.steps == 0


def mock_graphs(monkeypatch, capture):
    """Replace `Graph` with a stub that replays `capture(function)`."""

    class FakeGraph:
        def __init__(self, function, inputs):
            self.function = function

        def capture(self):
            self.replay = capture(self.function)

        def __call__(self, *inputs):
            return self.replay(*inputs)

    monkeypatch.setattr(cuda_graphs, "Graph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)


def count_graphs(trainer):
    return len(trainer.get_step_function.__self__.graphs)


def capture_correctly(function):
    return function


def capture_with_error(function):
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_with_stale_input(function):
    return lambda images, *other_inputs: function(torch.zeros_like(images), *other_inputs)


def capture_without_update(function):
    return lambda *inputs: create_dry_runner(function.__self__.trainer).run(function, inputs)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capture", "reason"),
    [
        (capture_correctly, None),
        (capture_with_error, "operation not permitted"),
        (capture_with_stale_input, "the replayed output differs"),
        (capture_without_update, "the replayed update differs"),
    ],
)
def test_only_verified_graph_is_used_and_failed_graph_is_retained(npz, monkeypatch, capsys, capture, reason):
    mock_graphs(monkeypatch, capture)
    trainer = build_trainer(npz, {"optim.lr": 0.1}, [GRAPHS])
    assert train_epochs(trainer) == train_epochs(build_trainer(npz, {"optim.lr": 0.1}))
    stderr = capsys.readouterr().err
    if reason:
        assert trainer.techniques == [] and count_graphs(trainer) == 1
        assert stderr.startswith(f"Running without CUDA graphs: {reason}")
    else:
        assert trainer.techniques == [GRAPHS] and count_graphs(trainer) == 2  # the full batch and the partial batch
        assert stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(("epochs_per_change", "expected_techniques"), [(3, [GRAPHS]), (1, [])])
def test_python_value_set_in_begin_epoch_is_never_stale(npz, monkeypatch, epochs_per_change, expected_techniques):
    class RampMethod(Plain):
        def begin_epoch(self, epoch, epochs):
            self.weight = 1 + epoch // epochs_per_change / 10

        def forward(self, batch):
            logits, terms = super().forward(batch)
            return Output(logits, {"weighted": self.weight * terms["classification"]})

    def capture_with_constant_weight(function):
        method = function.__self__.trainer.method
        captured_weight = method.weight

        def run_replay(*inputs):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(method, "weight", captured_weight)
                return function(*inputs)

        return run_replay

    mock_graphs(monkeypatch, capture_with_constant_weight)
    monkeypatch.setitem(METHODS, "plain", RampMethod)
    settings = {"optim.epochs": accelerator.MAX_RECAPTURES + 2}
    trainer = build_trainer(npz, settings, [GRAPHS])
    assert train_epochs(trainer) == train_epochs(build_trainer(npz, settings))
    assert trainer.techniques == expected_techniques


@pytest.mark.slow
def test_tensor_reallocated_in_begin_epoch_triggers_recapture(npz, monkeypatch):
    """The values are equal, but the old graph would read the memory of the old tensor."""

    class ReallocatingMethod(Plain):
        def begin_epoch(self, epoch, epochs):
            self.weights = torch.ones(3)

    mock_graphs(monkeypatch, capture_correctly)
    monkeypatch.setitem(METHODS, "plain", ReallocatingMethod)
    trainer = build_trainer(npz, {}, [GRAPHS])
    train_epochs(trainer, [0, 1])
    assert count_graphs(trainer) == 4  # two batch sizes in each of two epochs


@pytest.mark.slow
def test_failed_capture_disables_existing_graphs(npz, monkeypatch):
    class BatchSizeTrackingMethod(Plain):
        batch_size = 16

        def forward(self, batch):
            if len(batch.images) != self.batch_size:
                self.batch_size = len(batch.images)
            return super().forward(batch)

    replays = []
    mock_graphs(monkeypatch, lambda function: lambda *inputs: replays.append(1) or function(*inputs))
    monkeypatch.setitem(METHODS, "plain", BatchSizeTrackingMethod)
    trainer = build_trainer(npz, {}, [GRAPHS])
    train_epochs(trainer, [0])
    first_epoch_replay_count = len(replays)
    train_epochs(trainer, [1])
    assert len(replays) == first_epoch_replay_count > 0 and trainer.techniques == []


# Batch norm folding


@pytest.mark.slow
def test_folding_preserves_outputs_and_original_network(npz):
    trainer = build_trainer(npz)
    train_epochs(trainer)
    saved_tensors = [tensor.clone() for tensor in tree_leaves(trainer.state.tensors)]
    images = get_first_views(trainer)[0].images
    folded_network = fold_batch_norm(trainer.network, (8, 8))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded_network.body.modules())
    torch.testing.assert_close(folded_network(images), trainer.network.eval()(images), rtol=1e-4, atol=1e-4)
    predict_labels(trainer, 4)
    torch.testing.assert_close(tree_leaves(trainer.state.tensors), saved_tensors, rtol=0, atol=0)


def test_folding_preserves_hooks(npz):
    trainer = build_trainer(npz)
    trainer.model.bn1.register_forward_hook(lambda layer, inputs, output: 2 * output + 1)
    images = get_first_views(trainer)[0].images
    torch.testing.assert_close(fold_batch_norm(trainer.network, (8, 8))(images), trainer.network.eval()(images))
