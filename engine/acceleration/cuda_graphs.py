"""Captures a function of tensors as a CUDA graph, and verifies that a replay is equivalent to an eager call."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..training import rng
from ..training.attributes import AttributeTracker

TensorFunction = Callable[..., Tensor]
Inputs = Sequence[Tensor | None]

# GPU reductions have no fixed order, which changes bfloat16 rounding, and a deep backward pass amplifies that.
# The relative tolerances can be wide: after a missing update or a stale input, the error is as large as the value.
OUTPUT_TOLERANCE = 0.02
UPDATE_TOLERANCE = 0.5
ABSOLUTE_TOLERANCE = 1e-4


class CaptureError(Exception):
    """The function cannot be captured, or its replay differs from an eager call."""


class DryRunner:
    """Calls a function, and then restores `state_tensors`, `attributes` and the random generators."""

    def __init__(self, state_tensors: Sequence[Tensor], attributes: AttributeTracker) -> None:
        self.state_tensors = list(state_tensors)
        self.attributes = attributes
        self.saved_tensors = [tensor.clone() for tensor in state_tensors]
        self.saved_attributes = attributes.copy()
        self.host_side_effect: str | None = None  # describes an observed effect that a graph would not replay

    def run(self, function: TensorFunction, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the output of `function(*inputs)`, and its update of the state tensors as a flat vector."""
        device = next(tensor.device for tensor in inputs if tensor is not None)
        rng_state = rng.get_state(device)
        try:
            output = function(*inputs).clone()
            updates = [update.flatten().float() for update in self._compute_updates()]
            return output, torch.cat([output.new_zeros(1), *updates])  # torch.cat rejects an empty list
        finally:
            if device.type == "cuda" and rng.get_state().on_host != rng_state.on_host:
                self.host_side_effect = "the step draws random numbers on the host; use torch with device=images.device"
            if changed_attributes := self.attributes.find_changed(self.saved_attributes):
                name = ".".join(changed_attributes[0])
                self.host_side_effect = f"the step modifies the Python attribute {name}; store it in a buffer"
            for tensor, saved_tensor in zip(self.state_tensors, self.saved_tensors, strict=True):
                tensor.copy_(saved_tensor)
            self.attributes.restore(self.saved_attributes)
            rng.set_state(rng_state, device)

    def _compute_updates(self) -> Sequence[Tensor]:
        if not self.state_tensors:
            return []
        return torch._foreach_sub(_cast_bool_to_float(self.state_tensors), _cast_bool_to_float(self.saved_tensors))


class Graph:
    """Replaces `function` for inputs with the shapes of `inputs`. Each call overwrites the previous output."""

    def __init__(self, function: TensorFunction, inputs: Inputs) -> None:
        self.function = function
        self.static_inputs = [None if tensor is None else tensor.clone() for tensor in inputs]
        self.graph = torch.cuda.CUDAGraph()

    def capture(self) -> None:
        # `torch.cuda.graph` would synchronize the device and empty the cache, which stalls the other runs on the GPU.
        with _disable_garbage_collection():
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.static_output = self.function(*self.static_inputs)
            finally:
                self.graph.capture_end()

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        for static_input, tensor in zip(self.static_inputs, inputs, strict=True):
            if static_input is not None and tensor is not None:
                static_input.copy_(tensor)
        self.graph.replay()
        return self.static_output


def capture_graph(function: TensorFunction, inputs: Inputs, dry_runner: DryRunner, graphs: list[Graph]) -> Graph:
    """Return a verified graph of `function`, or raise CaptureError.

    `function` must be warmed up, and the current stream must not be the default stream.

    The graph is appended to `graphs` even if it fails. Destroying it would free the cuBLAS workspace of its stream,
    which the other graphs of the run still use.
    """

    def call_without_sync(*inputs: Tensor | None) -> Tensor:
        with _forbid_synchronization():
            return function(*inputs)

    try:
        # A failed capture can leave CUDA unusable, so its most common cause, a synchronization, is detected beforehand.
        eager_output, eager_update = dry_runner.run(call_without_sync, inputs)
        if dry_runner.host_side_effect:
            raise CaptureError(dry_runner.host_side_effect)
        graph = Graph(function, inputs)
        graphs.append(graph)
        graph.capture()
        replayed_output, replayed_update = dry_runner.run(graph, inputs)
    except RuntimeError as error:
        raise CaptureError(str(error)) from error
    _verify_replay("output", replayed_output, eager_output, OUTPUT_TOLERANCE)
    _verify_replay("update", replayed_update, eager_update, UPDATE_TOLERANCE)
    return graph


def _verify_replay(name: str, replayed: Tensor, eager: Tensor, relative_tolerance: float) -> None:
    error_norm, eager_norm = (replayed - eager).norm().item(), eager.norm().item()
    if not error_norm <= relative_tolerance * eager_norm + ABSOLUTE_TOLERANCE:  # also true for NaN
        raise CaptureError(
            f"the replayed {name} differs by {error_norm:.3g} from the eager {name}, whose norm is {eager_norm:.3g}"
        )


def _cast_bool_to_float(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.float() if tensor.dtype == torch.bool else tensor for tensor in tensors]


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, because freeing the graph of a finished run would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
