"""Accelerates a trainer with a faster backbone, and with CUDA graphs of its training step and its evaluation.

Each technique is verified against eager PyTorch before use. If one fails, the run logs why and continues without it.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from ...methods import Batch
from ...models import Classifier
from ...utils import console
from ..training.builders import has_epoch_hook
from ..training.network import FrozenNetwork, Network
from ..training.trainer import Trainer
from . import kernels
from .cuda_graphs import CaptureError, DryRunner, Graph, Inputs, TensorFunction, capture_graph
from .equivalence import BackboneFunction, EquivalenceError, verify_equivalence
from .folding import fold_batch_norm
from .kernels.reference import validate_layers, verify_matches_reference

# The techniques. These names are stored in result.json and in checkpoints.
KERNELS, COMPILE, GRAPHS = "Triton kernels", "torch.compile", "CUDA graphs"

# Compilation takes about a minute. On a GPU, a run of this many steps saves more than that. On a CPU, no run does.
MIN_STEPS_TO_COMPILE = 5000
# If `begin_epoch` changes a Python value, the step is captured again. The old graphs keep their memory, hence a limit.
MAX_RECAPTURES = 3
# Verifying an accelerated backbone takes three passes, which must not happen in every step.
MAX_VERIFICATIONS = 100


def accelerate(trainer: Trainer) -> list[str]:
    """Accelerate `trainer` in place, and return its techniques. One that fails later is removed from that list."""
    return Accelerator(trainer, select_techniques(trainer)).active_techniques


def select_techniques(trainer: Trainer) -> list[str]:
    runtime, device = trainer.config.runtime, trainer.device
    # Distributed runs use no graphs: if a capture failed on one rank, the other ranks would deadlock.
    if runtime.compile is False or device.type != "cuda" or trainer.world.size > 1:
        return [COMPILE] if runtime.compile is True else []
    uses_bfloat16 = trainer.network.dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)
    # The kernels use atomic additions, so they are not deterministic.
    allows_kernels = runtime.compile == "auto" and uses_bfloat16 and not runtime.deterministic
    if allows_kernels and kernels.supports_model(trainer.model, trainer.loader.size):
        try:
            for is_training in (True, False):
                verify_matches_reference(copy.deepcopy(trainer.model).train(is_training))
            return [KERNELS, GRAPHS]
        except Exception as error:  # an edited model can raise any exception
            _log_fallback(KERNELS, _summarize_error(error))
    step_count = trainer.config.optim.epochs * trainer.steps_per_epoch
    return [COMPILE, GRAPHS] if runtime.compile is True or step_count >= MIN_STEPS_TO_COMPILE else [GRAPHS]


class Accelerator:
    """Installs `techniques` in a trainer, and owns its CUDA graphs until the run ends."""

    def __init__(self, trainer: Trainer, techniques: list[str]) -> None:
        self.trainer = trainer
        self.active_techniques = techniques  # shared with the backbones and the caller
        self.graphs: list[Graph] = []
        self.prepared_functions: dict[tuple, TensorFunction] = {}  # by function and input shapes
        self.backbones: list[AcceleratedBackbone] = []
        self.recapture_count = 0
        self.saved_attributes = trainer.state.attributes.copy()
        self.saved_module_flags = trainer.state.get_module_flags()

        if technique := self._get_backbone_technique():
            teachers = _find_supported_teachers(trainer) if technique == KERNELS else []
            local_batch_size = trainer.config.optim.batch_size // trainer.world.size
            for network in {trainer.network, trainer.eval_network, *teachers}:
                backbone = AcceleratedBackbone(network.model, technique, techniques, local_batch_size)
                network.body = backbone
                self.backbones.append(backbone)
        if techniques:
            trainer.get_step_function = self._prepare_epoch
            trainer.evaluator.prepare = lambda: functools.partial(self._call_prepared, trainer.eval_network, ())
        if trainer.device.type == "cpu":
            trainer.evaluator.prepare = lambda: fold_batch_norm(trainer.eval_network, trainer.loader.size)

    def _get_backbone_technique(self) -> str | None:
        """Return KERNELS or COMPILE, whichever is active."""
        return next((technique for technique in self.active_techniques if technique != GRAPHS), None)

    def _prepare_epoch(self) -> Callable[..., Tensor]:
        """Return the replacement for `trainer.step` in the next epoch."""
        if has_epoch_hook(self.trainer.method):
            self._reset_if_changed()
        state_tensors = [*self.trainer.state.tensors.values(), *self.trainer.accumulator.tensors]

        def step(*views: Batch) -> Tensor:
            inputs = [tensor for view in views for tensor in view]
            return self._call_prepared(self._step_on_tensors, state_tensors, *inputs)

        return step

    def _step_on_tensors(self, *tensors: Tensor) -> Tensor:
        """Call `trainer.step` on flattened views, because the inputs of a graph are a flat list of tensors."""
        field_count = len(Batch._fields)
        views = [Batch(*tensors[start : start + field_count]) for start in range(0, len(tensors), field_count)]
        return self.trainer.step(*views)

    def _reset_if_changed(self) -> None:
        """Discard the verifications and graphs if `begin_epoch` has changed more than the values of tensors."""
        state = self.trainer.state
        changed_attributes = state.attributes.find_changed(self.saved_attributes)
        module_flags = state.get_module_flags()
        has_changed_flags = module_flags != self.saved_module_flags
        if not (changed_attributes or has_changed_flags):
            return
        self.saved_attributes, self.saved_module_flags = state.attributes.copy(), module_flags
        if has_changed_flags or any(owner.startswith("model") for owner, _ in changed_attributes):
            for backbone in self.backbones:
                backbone.verified_keys.clear()
            if KERNELS in self.active_techniques:
                with _disable_on_error(KERNELS, self.active_techniques):
                    verify_matches_reference(self.trainer.model)
        if self.prepared_functions:
            self.recapture_count += 1
        if self.recapture_count > MAX_RECAPTURES:
            reason = f"begin_epoch changed a Python value in more than {MAX_RECAPTURES} epochs; store it in a buffer"
            _disable_technique(GRAPHS, self.active_techniques, reason)
        self.prepared_functions.clear()

    def _call_prepared(
        self, function: TensorFunction, state_tensors: Sequence[Tensor], *inputs: Tensor | None
    ) -> Tensor:
        """Call `function`, which may modify `state_tensors`. It is prepared on the first call with each input shape."""
        # Each shape needs a separate graph, because padding a partial batch would change the batch norm statistics.
        key = (function, *(None if tensor is None else tensor.shape for tensor in inputs))
        if key not in self.prepared_functions:
            technique_count = len(self.active_techniques)
            prepared_function = self._prepare_function(function, state_tensors, inputs)
            if (
                len(self.active_techniques) < technique_count
            ):  # the existing graphs would still use the failed technique
                self.prepared_functions.clear()
            self.prepared_functions[key] = prepared_function
        return self.prepared_functions[key](*inputs)

    def _prepare_function(
        self, function: TensorFunction, state_tensors: Sequence[Tensor], inputs: Inputs
    ) -> TensorFunction:
        """Warm up `function`, and return a graph of it if possible, otherwise `function` itself."""
        # A distributed step contains collective operations, so a single rank cannot dry-run it.
        if not self.active_techniques or self.trainer.world.size > 1:
            return function
        dry_runner = DryRunner(state_tensors, self.trainer.state.attributes)
        self._warm_up(function, inputs, dry_runner)
        if GRAPHS in self.active_techniques:
            try:
                return capture_graph(function, inputs, dry_runner, self.graphs)
            except CaptureError as error:
                _disable_technique(GRAPHS, self.active_techniques, _summarize_error(error))
        return function

    def _warm_up(self, function: TensorFunction, inputs: Inputs, dry_runner: DryRunner) -> None:
        """Dry-run `function`, which compiles and verifies the backbone. Neither is possible during a capture.

        A verified backbone can still fail here, for example in a second backward pass. It is then disabled.
        """
        try:
            dry_runner.run(function, inputs)
            return
        except Exception as error:
            technique, reason = self._get_backbone_technique(), _summarize_error(error)
            if technique is None:
                raise
        self.active_techniques.remove(technique)
        dry_runner.run(function, inputs)  # if this raises too, the accelerated backbone was not the cause
        _log_fallback(technique, reason)


class AcceleratedBackbone:
    """Replaces `model.features`, and is verified against it for each input shape and mode.

    It falls back to `model.features` once `technique` has been removed from `active_techniques`.
    """

    def __init__(self, model: Classifier, technique: str, active_techniques: list[str], batch_size: int) -> None:
        self.model = model
        self.technique = technique
        self.active_techniques = active_techniques
        self.verified_keys: set[tuple] = set()
        self.accelerated_features: BackboneFunction
        if technique == COMPILE:
            # With `fallback_random`, dropout draws the same numbers as in eager mode, which the verification requires.
            self.accelerated_features = torch.compile(model.features, dynamic=False, options={"fallback_random": True})
            self.min_batch_size = batch_size  # recompiling for the partial last batch would cost more than it saves
        else:
            self.accelerated_features = functools.partial(kernels.compute_fused_features, model)
            self.min_batch_size = 0

    @property
    def is_active(self) -> bool:
        return self.technique in self.active_techniques

    def __call__(self, images: Tensor) -> Tensor:
        if len(images) < self.min_batch_size:
            return self.model.features(images)
        if self.is_active:
            self._verify_once(images)  # may disable the technique
        return self.accelerated_features(images) if self.is_active else self.model.features(images)

    def __deepcopy__(self, memo: dict) -> BackboneFunction:
        """Return the eager `features` of the copied model, so that a copy of the network is not accelerated."""
        return copy.deepcopy(self.model, memo).features

    def _verify_once(self, images: Tensor) -> None:
        key = self._build_verification_key(images)
        if key in self.verified_keys:
            return
        self.verified_keys.add(key)
        # cuDNN's autotuning takes seconds, which only torch.compile benefits from: the kernels do not use cuDNN.
        with (
            _disable_on_error(self.technique, self.active_techniques),
            _allow_cudnn_benchmark(self.technique == COMPILE),
        ):
            if self.technique == KERNELS:
                validate_layers(self.model)
            if len(self.verified_keys) > MAX_VERIFICATIONS:
                raise EquivalenceError(f"the model or its input shape changed more than {MAX_VERIFICATIONS} times")
            verify_equivalence(self.accelerated_features, self.model.features, self.model, images)

    def _build_verification_key(self, images: Tensor) -> tuple:
        # A method may change the mode, hooks or attributes of a layer for a single pass. The kernels would ignore that.
        layers = self.model.modules() if self.technique == KERNELS else [self.model]
        return images.shape, images.requires_grad, torch.is_grad_enabled(), *map(_get_layer_settings, layers)


def _find_supported_teachers(trainer: Trainer) -> list[Network]:
    """Return the teacher networks that the kernels support. The others run eagerly."""
    teachers: list[Network] = []
    for module in trainer.method.modules():
        if isinstance(module, FrozenNetwork) and kernels.supports_model(module.model, trainer.loader.size):
            with suppress(Exception):  # an edited model can raise any exception
                verify_matches_reference(module.model)
                teachers.append(module)
    return teachers


def _get_layer_settings(layer: nn.Module) -> tuple:
    """Return the hook counts and the scalar attributes of `layer`, including `training`."""
    scalars = (value for value in vars(layer).values() if isinstance(value, int | float | None))
    return len(layer._forward_pre_hooks), len(layer._forward_hooks), *scalars


@contextmanager
def _disable_on_error(technique: str, active_techniques: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # compilers raise many exception types
        _disable_technique(technique, active_techniques, _summarize_error(error))


def _disable_technique(technique: str, active_techniques: list[str], reason: str) -> None:
    if technique in active_techniques:
        active_techniques.remove(technique)
        _log_fallback(technique, reason)


def _log_fallback(technique: str, reason: str) -> None:
    console.log(f"Running without {technique}: {reason}")


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _allow_cudnn_benchmark(is_allowed: bool) -> Iterator[None]:
    """Temporarily disable `torch.backends.cudnn.benchmark`, unless `is_allowed`."""
    was_enabled = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = was_enabled and is_allowed
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled
