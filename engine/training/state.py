"""The training state: everything that a step changes and a later step reads. A checkpoint holds exactly this."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...methods import Method
from ...utils.errors import UserError
from .attributes import AttributeTracker, convert_bytes_to_tensor
from .fingerprint import GlobalVariableGuard
from .network import FrozenNetwork, Network

# Keys in a checkpoint, in addition to the names of the tensors.
ATTRIBUTES_KEY = "attributes"  # the output of `AttributeTracker.serialize`
NO_GRAD_PREFIX = "paused."  # marks a trainable parameter whose `requires_grad` is currently False
STRUCTURE_CHANGES_KEY = "rewired_at"  # see `TrainingState.record_structure_change`


class _TensorSlot(NamedTuple):
    """A parameter or buffer as it was registered when training started."""

    name: str
    registry: dict  # the module's `_parameters` or `_buffers`
    key: str
    tensor: Tensor
    memory: Tensor  # an alias of the original storage, which survives `tensor.data = ...`


class TrainingState:
    """The state of a method, including its model and loss, and of the optimizer.

    `tensors` has the parameters, buffers and optimizer state. Their addresses never change, as a CUDA graph requires.
    `attributes` tracks all other attributes of the modules.
    """

    def __init__(self, method: Method, tensor_groups: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Collect the state. `tensor_groups` has the tensors that belong to no module, such as the momentum."""
        self._modules = get_named_modules(method)
        self._slots = [
            _TensorSlot(f"{module_name}.{key}", registry, key, tensor, tensor.detach())
            for module_name, module in self._modules.items()
            for registry in (module._parameters, module._buffers)
            for key, tensor in registry.items()
            if tensor is not None and key not in module._non_persistent_buffers_set
        ]
        self._trainable = {slot.name: slot.tensor for slot in self._slots if slot.tensor.requires_grad}
        # The model's frozen parameters are rebuilt at every start, so they are not saved; their version counters reveal
        # any modification. A method's frozen parameters are saved, since they may be an average that it updates itself.
        self._frozen = {
            slot.name: (slot.tensor, slot.tensor._version)
            for slot in self._slots
            if slot.name.startswith("model.")
            and isinstance(slot.tensor, nn.Parameter)
            and not slot.tensor.requires_grad
        }

        self.tensors = {slot.name: slot.memory for slot in self._slots if slot.name not in self._frozen}
        for group_name, tensors in tensor_groups.items():
            self.tensors |= {f"{group_name}.{name}": tensor for name, tensor in tensors.items()}
        self.method_buffers = [
            slot.memory
            for slot in self._slots
            if not slot.name.startswith("model.") and slot.name not in self._trainable
        ]

        components = {name: module for name, module in self._modules.items() if not isinstance(module, Network)}
        self.attributes = AttributeTracker(components, {id(slot.tensor) for slot in self._slots})
        self._global_variables = GlobalVariableGuard(components.values(), self.attributes.ignored_ids)
        self._structure_change_epochs: list[int] = []
        self._has_changed_attributes = False  # as of the last call of `validate`

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state by name. The tensors are not copies, so save them before training continues."""
        self._global_variables.validate()
        state = dict(self.tensors)
        for name, parameter in self._trainable.items():
            if not parameter.requires_grad:
                state[NO_GRAD_PREFIX + name] = torch.ones(1)
        if self._structure_change_epochs:
            state[STRUCTURE_CHANGES_KEY] = torch.tensor(self._structure_change_epochs)
        if serialized := self.attributes.serialize():
            state[ATTRIBUTES_KEY] = convert_bytes_to_tensor(serialized)
        return state

    def get_auxiliary_state(self) -> dict[str, Tensor]:
        """Return the content of method.safetensors: the tensors of the loss and the method, and the attributes."""
        prefixes = ("loss.", "method.", ATTRIBUTES_KEY)
        return {name: tensor for name, tensor in self.state_dict().items() if name.startswith(prefixes)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Copy a state dict into the existing tensors, which keep their device, memory format and address."""
        # `state` has only the attributes that differed from their initial values, and no callables.
        self.attributes.restore(self.attributes.initial, excluded_keys=self.attributes.get_callables())
        for name, tensor in self.tensors.items():
            if name not in state or state[name].shape != tensor.shape:
                raise UserError(
                    f"The checkpoint has no {name} of shape {tuple(tensor.shape)}. Pass --fresh to start again."
                )
            tensor.copy_(state[name])
        for name, parameter in self._trainable.items():
            parameter.requires_grad_(NO_GRAD_PREFIX + name not in state)
        if ATTRIBUTES_KEY in state:
            self.attributes.load(state[ATTRIBUTES_KEY].numpy().tobytes(), self._slots[0].memory.device)

    def write_back_assignments(self) -> None:
        """Convert assignments such as `self.centres = new` and `self.centres.data = new` to in-place updates."""
        updates = []
        for slot in self._slots:
            current = slot.registry.get(slot.key)
            if current is slot.tensor and current.data_ptr() == slot.memory.data_ptr():
                continue
            if current is None or (current.shape, current.dtype) != (slot.memory.shape, slot.memory.dtype):
                raise UserError(
                    f"{slot.name} must keep the shape {tuple(slot.memory.shape)} and the dtype {slot.memory.dtype} "
                    "that it has after __init__, but was assigned a different value."
                )
            if isinstance(current, nn.Parameter) and current is not slot.tensor:
                raise UserError(f"{slot.name} was replaced by a new nn.Parameter. Update it in place instead.")
            # All values are cloned before any is written, since two buffers may have been swapped.
            updates.append((slot, current.detach().clone()))

        for slot, value in updates:
            slot.memory.copy_(value)
            if slot.tensor.data_ptr() != slot.memory.data_ptr():
                slot.tensor.data = slot.memory
            elif slot.tensor.grad_fn is not None:
                slot.tensor.detach_()
            slot.registry[slot.key] = slot.tensor

    def validate(self, method: Method) -> None:
        """Raise `UserError` if a parameter is missing from the optimizer, or a checkpoint would miss some state."""
        trainable_ids = {id(parameter) for parameter in self._trainable.values()}
        for name, parameter in iter_named_parameters(method):
            if parameter.requires_grad and id(parameter) not in trainable_ids:
                raise UserError(
                    f"{name} was created or unfrozen after the optimizer was built, so it would never train. "
                    "Create it in __init__. To train it only in later epochs, freeze it in begin_epoch until then."
                )
        for name, (parameter, initial_version) in self._frozen.items():
            if parameter._version != initial_version:
                raise UserError(f"{name} is frozen but was modified. Make it trainable, or make it an nn.Buffer.")
        self._global_variables.validate()
        self._has_changed_attributes = bool(self.attributes.serialize())

    def copy_attributes_to(self, model: nn.Module) -> None:
        """Copy the model's changed attributes and extra state into `model`, a copy of it."""
        if self._has_changed_attributes and (serialized := self.attributes.serialize()):
            tensor_ids = {id(buffer) for buffer in model.buffers()}
            tracker = AttributeTracker(dict(model.named_modules(prefix="model")), tensor_ids)
            tracker.load(serialized, self._slots[0].memory.device)

    @contextmanager
    def record_structure_change(self, epoch: int) -> Iterator[None]:
        """Record `epoch` if the block changes the modules' callables, hooks or submodules, which cannot be saved."""
        previous_structure = self._get_structure()
        yield
        if self._get_structure() != previous_structure:
            self._structure_change_epochs.append(epoch)

    def _get_structure(self) -> list[object]:
        return [self.attributes.get_callables(), *map(_get_hooks_and_children, self._modules.values())]

    def get_module_flags(self) -> list[object]:
        """Return the PyTorch settings that affect a step: `requires_grad`, `training`, hooks and submodules."""
        return [
            *(slot.tensor.requires_grad for slot in self._slots),
            *((module.training, *_get_hooks_and_children(module)) for module in self._modules.values()),
        ]


def get_structure_change_epochs(state: Mapping[str, Tensor]) -> list[int]:
    """Return the epochs that `TrainingState.record_structure_change` recorded in `state`."""
    return state[STRUCTURE_CHANGES_KEY].tolist() if STRUCTURE_CHANGES_KEY in state else []


def select_tensors(state_dict: Mapping[str, object]) -> dict[str, Tensor]:
    """Drop the extra state from `state_dict` unless it is a tensor. `AttributeTracker` saves it."""
    return {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}


def get_named_modules(method: Method) -> dict[str, nn.Module]:
    """Return each module of the model, the loss and the method once. Teachers never change and are excluded."""
    teachers = (module for module in method.modules() if isinstance(module, FrozenNetwork))
    visited: set[nn.Module] = {module for teacher in teachers for module in teacher.modules()}
    roots = {"model": method.network.model, "loss": method.loss, "method": method}
    return {name: module for prefix, root in roots.items() for name, module in root.named_modules(visited, prefix)}


def iter_named_parameters(method: Method) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the parameters of `get_named_modules(method)` with their names in a checkpoint."""
    for module_name, module in get_named_modules(method).items():
        yield from module.named_parameters(module_name, recurse=False)


def _get_hooks_and_children(module: nn.Module) -> tuple:
    return *module._forward_pre_hooks, *module._forward_hooks, *module._backward_hooks, *module._modules.values()
