"""Saves and restores the attributes of modules that are neither parameters nor buffers.

Neither a state dict nor a CUDA graph sees such attributes. Plain data (numbers, arrays, tensors, and containers of
those) is checkpointed automatically. Any other attribute that training changes is rejected, unless `get_extra_state`
saves it.
"""

import io
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...utils.errors import UserError
from .fingerprint import StateFingerprint, is_library_module

AttributeKey = tuple[str, str]  # the name of a module and the name of its attribute

EXTRA_STATE = "_extra_state"  # the pseudo-attribute whose value is the serialized result of `get_extra_state()`

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# `torch.load(weights_only=True)` rejects NumPy types, so they are stored as {tag: tensor}.
_ARRAY_TAG = "__numpy_array__"
_SCALAR_TAG = "__numpy_scalar__"


class ValueSnapshot:
    """Detects any change to `value`, and undoes changes to its plain data. Objects in `ignored_ids` are skipped."""

    def __init__(self, value: Any, ignored_ids: Collection[int]) -> None:
        self.value = value
        self.fingerprint = StateFingerprint(value, ignored_ids)
        self._ignored_ids = ignored_ids
        self._copies: dict[int, tuple[Any, Any]] = {}  # each mutable object and a shallow copy of it, by id
        self._copy_plain_data(value)

    def matches(self, value: Any) -> bool:
        """Compare contents and addresses. An equal new tensor differs, since a graph would still read the old one."""
        current = StateFingerprint(value, self._ignored_ids)
        return current.digest == self.fingerprint.digest and current.addresses == self.fingerprint.addresses

    def restore(self) -> Any:
        """Restore the plain data in place, since a hook or a CUDA graph may refer to it, and return the value."""
        for original, copy in self._copies.values():
            if isinstance(original, Tensor):
                memory, values = copy
                original.data = memory if torch.equal(memory, values) else memory.copy_(values)
            else:
                _copy_contents(original, copy)
        return self.value

    def _copy_plain_data(self, value: Any) -> None:
        if id(value) in self._ignored_ids or id(value) in self._copies:
            return
        if isinstance(value, Tensor) and value.layout == torch.strided:
            memory = value.detach()  # survives `value.data = ...`
            self._copies[id(value)] = value, (memory, memory.clone())
        elif isinstance(value, np.ndarray | list | dict | set):
            self._copies[id(value)] = value, value.copy()
        if isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                self._copy_plain_data(item)


class AttributeTracker:
    """Detects, undoes, saves and loads changes to the attributes of `modules`.

    `managed_tensor_ids` has the ids of the parameters and buffers, which the caller saves.
    """

    def __init__(self, modules: Mapping[str, nn.Module], managed_tensor_ids: Collection[int]) -> None:
        self._modules = modules
        self._managed_tensor_ids = managed_tensor_ids
        self._modules_with_extra_state = {
            name: module
            for name, module in modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        submodules = (submodule for module in modules.values() for submodule in module.modules())
        self.ignored_ids = {*managed_tensor_ids, *map(id, submodules)}
        self._assigned_callables: dict[AttributeKey, ValueSnapshot] = {}
        self.initial = self.copy()

    def copy(self) -> dict[AttributeKey, ValueSnapshot]:
        """Take a snapshot of all attributes, for `find_changed` and `restore`."""
        return {key: ValueSnapshot(value, self.ignored_ids) for key, value in self._get_values().items()}

    def find_changed(self, snapshot: Mapping[AttributeKey, ValueSnapshot]) -> list[AttributeKey]:
        """Return the attributes that were added, deleted or modified since `snapshot`."""
        values = self._get_values()
        changed_keys = [key for key in snapshot if key not in values or not snapshot[key].matches(values[key])]
        return changed_keys + [key for key in values if key not in snapshot]

    def restore(
        self, snapshot: Mapping[AttributeKey, ValueSnapshot], excluded_keys: Collection[AttributeKey] = ()
    ) -> None:
        """Undo the changes to plain data and extra state since `snapshot`. `serialize` rejects any other change."""
        changed_keys = [key for key in self.find_changed(snapshot) if key not in excluded_keys]
        for key in sorted(changed_keys, key=lambda key: key[1] == EXTRA_STATE):  # `set_extra_state` runs last
            module_name, name = key
            module = self._modules[module_name]
            if key not in snapshot:
                delattr(module, name)
            elif name == EXTRA_STATE:
                module.set_extra_state(_deserialize(snapshot[key].value, map_location=None))
            else:
                setattr(module, name, snapshot[key].restore())

    def get_callables(self) -> dict[AttributeKey, Any]:
        return {key: value for key, value in self._get_attributes().items() if callable(value)}

    def serialize(self) -> bytes:
        """Serialize the extra state and the attributes that differ from `initial`. Return b"" if there are none.

        Raise `UserError` for an attribute whose state would be lost.
        """
        changed_keys = set(self.find_changed(self.initial))
        entries = {}
        for key, value in self._get_values().items():
            is_initial_object = key in self.initial and self.initial[key].value is value
            if key[1] == EXTRA_STATE:
                entries[key] = (False, False, convert_bytes_to_tensor(value))
            elif key not in changed_keys:
                self._validate_unchanged(key)
            elif callable(value) and not is_initial_object:
                self._validate_assigned_callable(key, value)
            elif not _is_plain_data(value):
                self._require_extra_state(key, value)
            elif isinstance(value, np.ndarray):
                entries[key] = (True, is_initial_object, torch.from_numpy(value.copy()))
            else:
                entries[key] = (False, is_initial_object, value)
        return _serialize(entries) if entries else b""

    def load(self, serialized: bytes, device: torch.device) -> None:
        """Load the output of `serialize`, skipping the entries of modules that this tracker lacks.

        An object that training modified in place is modified in place again, since a hook or a view may refer to it.
        """

        def move_gpu_storage(storage: Any, location: str) -> Any:
            # CPU tensors in extra state stay on the CPU, as `torch.Generator.set_state` requires.
            return storage if location == "cpu" else storage.to(device=device)

        attributes = self._get_attributes()
        for key, (is_array, is_initial_object, value) in _deserialize(serialized, device).items():
            module_name, name = key
            if module_name not in self._modules:
                continue
            if is_array:
                value = value.cpu().numpy()
            current = attributes.get(key)
            has_same_shape = getattr(current, "shape", None) == getattr(value, "shape", None)
            if name == EXTRA_STATE:
                extra_state = _deserialize(value.cpu().numpy().tobytes(), move_gpu_storage)
                self._modules[module_name].set_extra_state(extra_state)
            elif is_initial_object and has_same_shape and isinstance(current, Tensor | np.ndarray | list | dict | set):
                _copy_contents(current, value)
            else:
                setattr(self._modules[module_name], name, value)

    def _get_values(self) -> dict[AttributeKey, Any]:
        return self._get_attributes() | self._get_extra_states()

    def _get_attributes(self) -> dict[AttributeKey, Any]:
        return {
            (module_name, name): value
            for module_name, module in self._modules.items()
            for name, value in (vars(module) | module._buffers).items()  # non-persistent buffers are not managed
            if name not in _MODULE_INTERNALS and id(value) not in self._managed_tensor_ids
        }

    def _get_extra_states(self) -> dict[AttributeKey, bytes]:
        extra_states = {}
        for module_name, module in self._modules_with_extra_state.items():
            extra_state = module.get_extra_state()
            if not _is_plain_data(extra_state):
                raise UserError(
                    f"{module_name}.get_extra_state() must return numbers, strings, arrays, tensors, or lists and "
                    "dicts of those, such as optimizer.state_dict() or generator.get_state()."
                )
            extra_states[module_name, EXTRA_STATE] = _serialize(extra_state)
        return extra_states

    def _validate_unchanged(self, key: AttributeKey) -> None:
        """Reject an attribute that only appears unchanged, because its state is unreadable or it is not trained."""
        fingerprint = self.initial[key].fingerprint
        if fingerprint.is_incomplete:
            self._require_extra_state(key, self.initial[key].value)
        if any(tensor.is_leaf and tensor.grad is not None for tensor in fingerprint.tensors):
            raise UserError(
                f"{'.'.join(key)} receives gradients but would never train, since it is not a registered parameter. "
                "Make it an nn.Parameter, an nn.ModuleList or an nn.ParameterList."
            )

    def _validate_assigned_callable(self, key: AttributeKey, value: Any) -> None:
        """Reject a callable with state. Resuming repeats the `begin_epoch` call that assigned it, but not its calls."""
        previous = self._assigned_callables.get(key)
        if previous is None or previous.value is not value:
            self._assigned_callables[key] = ValueSnapshot(value, self.ignored_ids)
        elif not previous.matches(value):
            self._require_extra_state(key, value)

    def _require_extra_state(self, key: AttributeKey, value: Any) -> None:
        """Raise `UserError` unless some `get_extra_state` reads the attribute, which is tested by hiding it."""
        module_name, name = key
        module = self._modules[module_name]
        if is_library_module(type(module).__module__):
            return
        extra_states = self._get_extra_states()
        setattr(module, name, None)
        try:
            is_saved = self._get_extra_states() != extra_states
        except Exception:  # typically an AttributeError on None
            is_saved = True
        finally:
            setattr(module, name, value)
        if not is_saved:
            raise UserError(
                f"Training changes {'.'.join(key)}, but a checkpoint cannot hold this {type(value).__name__}. Use an "
                "nn.Buffer, or a list or dict of numbers and tensors, or define get_extra_state and set_extra_state."
            )


def convert_bytes_to_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _copy_contents(target: Any, source: Any) -> None:
    if isinstance(target, Tensor):
        target.detach().copy_(source)
    elif isinstance(target, np.ndarray):
        if target.flags.writeable:
            target[...] = source
    elif isinstance(target, list):
        target[:] = source
    else:
        target.clear()
        target.update(source)


def _is_plain_data(value: Any) -> bool:
    """Return whether `value` can be saved and loaded without running pickled code."""
    try:
        _deserialize(_serialize(value), "cpu")
    except Exception:  # pickling raises many exception types
        return False
    return True


def _serialize(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(_encode(value), buffer)
    return buffer.getvalue()


def _deserialize(serialized: bytes, map_location: Any) -> Any:
    return _decode(torch.load(io.BytesIO(serialized), map_location, weights_only=True))


def _encode(value: Any) -> Any:
    """Detach the tensors in `value`, and replace NumPy values with tagged tensors."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return {_ARRAY_TAG: torch.from_numpy(value.copy())}
    if isinstance(value, np.number | np.bool_):
        return {_SCALAR_TAG: torch.from_numpy(np.array(value))}
    if type(value) in (list, tuple):
        return type(value)(map(_encode, value))
    if type(value) is dict:
        return {_encode_key(key): _encode(item) for key, item in value.items()}
    return _encode_key(value)


def _encode_key(key: Any) -> Any:
    """Convert NumPy scalars to Python scalars, which stay hashable."""
    if type(key) in (tuple, set):
        return type(key)(map(_encode_key, key))
    return key.item() if isinstance(key, np.generic) else key


def _decode(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_decode, value))
    if type(value) is not dict:
        return value
    if _ARRAY_TAG in value:
        return value[_ARRAY_TAG].cpu().numpy()
    if _SCALAR_TAG in value:
        return value[_SCALAR_TAG].cpu().numpy()[()]
    return {key: _decode(item) for key, item in value.items()}
