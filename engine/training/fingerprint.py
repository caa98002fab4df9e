"""Detects changes to arbitrary Python objects, so that state which a checkpoint cannot hold is rejected, not lost."""

import hashlib
import inspect
import io
import pickle
import random
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...losses import Loss
from ...methods import Method
from ...models import Classifier
from ...utils.errors import UserError

_CONSTANT_TYPES = frozenset({bool, int, float, str, bytes, type(None)})
# What the layers and functions of these packages store in themselves is only a cache.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"torch", "torchvision", "timm", "numpy", "cachetools", "joblib"}
# Instances of these packages' classes change only by caching or by writing output.
_STATELESS_PACKAGES = (
    "IPython.",
    "ipykernel.",
    "logging.",
    "loguru.",
    "mlflow.",
    "rich.",
    "torch.distributions.",
    "torch.utils.tensorboard.",
    "tqdm.",
    "wandb.",
)
# The global generators are seeded in every epoch. A function such as `random.shuffle` is a bound method of one.
_GLOBAL_GENERATOR_IDS = frozenset(map(id, (random.seed.__self__, np.random.rand.__self__, torch.default_generator)))  # type: ignore[attr-defined]


class StateFingerprint:
    """A hash of the pickled state of `value`. Digests are comparable only within one process.

    Classes, files, loggers, unpicklable objects and the objects in `ignored_ids` contribute only their identity.
    """

    def __init__(self, value: Any, ignored_ids: Collection[int]) -> None:
        self.tensors: list[Tensor] = []  # all tensors in `value`
        self.addresses: list[int] = []  # their memory addresses, which are not part of `digest`
        self.is_incomplete = False  # whether `value` has state that cannot be read, as a Python generator does
        self._ignored_ids = ignored_ids
        self._references: list[Any] = []  # keeps the hashed ids from being reused
        self.digest: Any = (type(value), value) if _is_constant(value) else self._hash(value)

    def _hash(self, value: Any) -> bytes:
        hasher = hashlib.sha256()
        pickler = _Pickler(SimpleNamespace(write=hasher.update), protocol=4)
        pickler.reducer_override = self._reduce  # type: ignore[method-assign, assignment]
        try:
            pickler.dump(value)
        except (pickle.PicklingError, RecursionError):
            self.is_incomplete = True
        return hasher.digest()

    def _reduce(self, value: Any) -> Any:
        """Return pickle's (constructor, arguments, state) for `value`. `str` is a placeholder: nothing is unpickled."""
        if value is str:
            return NotImplemented
        state: Any = None
        if id(value) in self._ignored_ids or _is_stateless(value):
            pass
        elif isinstance(value, Tensor):
            return str, (self._hash_tensor(value),)
        elif isinstance(value, torch.Generator):
            state = value.get_state().numpy()  # its own `__reduce__` creates a tensor, at a new address in every call
        elif isinstance(value, FunctionType):
            if not is_library_module(value.__globals__.get("__name__", "")):
                state = _get_closure_values(value), value.__defaults__, value.__kwdefaults__, vars(value)
        else:
            with suppress(Exception):  # unpicklable objects raise many exception types
                reduced = value.__reduce_ex__(4)
                if isinstance(reduced, tuple):
                    return reduced
            self.is_incomplete |= isinstance(value, Iterator)
            state = getattr(value, "__dict__", None)
        self._references.append(value)
        return str, (id(value),), state

    def _hash_tensor(self, tensor: Tensor) -> str:
        self.tensors.append(tensor)
        if tensor.layout != torch.strided or tensor.is_meta:
            return str(id(tensor))
        self.addresses.append(tensor.data_ptr())
        values = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        content = values.flatten().view(torch.uint8).numpy()  # unlike floats, bytes compare equal for NaN
        return f"{tensor.shape}{tensor.dtype}{hashlib.sha256(content.data).hexdigest()}"


class _Pickler(pickle.Pickler):
    """A subclass, because `reducer_override` cannot be assigned on `pickle.Pickler` itself."""


class GlobalVariableGuard:
    """Rejects changes to the module-level and class-level variables of the Python files that define `modules`.

    Checkpointing them would not be enough: the runs of a grid share one process, and with it these variables.
    """

    def __init__(self, modules: Iterable[nn.Module], ignored_ids: Collection[int]) -> None:
        self._ignored_ids = ignored_ids
        all_classes = dict.fromkeys(cls for module in modules for cls in type(module).__mro__)
        self._classes = [cls for cls in all_classes if not is_library_module(cls.__module__)]

        self._namespaces: dict[str, Mapping[str, Any]] = {}
        for cls in self._classes:
            namespace = _find_globals(cls)
            is_installed = "site-packages" in str(namespace.get("__file__"))
            is_third_party_layer = is_installed and not issubclass(cls, Method | Loss | Classifier)
            if namespace and not is_third_party_layer:
                self._namespaces.setdefault(cls.__module__, namespace)
        for module_name, namespace in self._namespaces.items():
            self._add_classes(namespace, module_name)

        # A script or notebook has many unrelated and large variables, so only those that its functions name count.
        main_namespaces = [vars(cls) for cls in self._classes if cls.__module__ == "__main__"]
        self._names_used_in_main = {
            name
            for namespace in (self._namespaces.get("__main__", {}), *main_namespaces)
            for function in _iter_functions(namespace, "__main__")
            for name in _iter_used_names(function.__code__)
        }
        self._initial = {name: StateFingerprint(value, ignored_ids) for name, value in self._get_variables().items()}

    def validate(self) -> None:
        """Raise `UserError` if a variable was added or modified since this guard was created."""
        for name, value in self._get_variables().items():
            current = StateFingerprint(value, self._ignored_ids)
            if name not in self._initial or current.digest != self._initial[name].digest or current.is_incomplete:
                raise UserError(
                    f"Training changes {name}, a module-level or class-level variable. A checkpoint cannot hold it, "
                    f"and all runs of a grid would share it. Set self.{name.rpartition('.')[2]} in __init__ instead. "
                    "For a cache, use functools.lru_cache."
                )

    def _add_classes(self, namespace: Mapping[str, Any], module_name: str) -> None:
        """Add the classes in `namespace` that `module_name` defines, and their nested classes."""
        for value in namespace.values():
            if isinstance(value, type) and value.__module__ == module_name and value not in self._classes:
                self._classes.append(value)
                self._add_classes(vars(value), module_name)

    def _get_variables(self) -> dict[str, Any]:
        variables = {}
        for module_name, namespace in self._namespaces.items():
            for name, value in namespace.items():
                is_used = module_name != "__main__" or name in self._names_used_in_main
                if is_used and not _is_dunder(name) and not isinstance(value, type | ModuleType):
                    variables[f"{module_name}.{name}"] = value
        for cls in self._classes:
            for name, value in vars(cls).items():
                if not _is_dunder(name) and not hasattr(type(value), "__get__"):  # skips methods and properties
                    variables[f"{cls.__module__}.{cls.__qualname__}.{name}"] = value
        return variables


def is_library_module(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARY_PACKAGES


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANT_TYPES or (type(value) is tuple and all(map(_is_constant, value)))


def _is_stateless(value: Any) -> bool:
    if isinstance(value, type | ModuleType | io.IOBase) or id(value) in _GLOBAL_GENERATOR_IDS:
        return True
    return any(f"{cls.__module__}.".startswith(_STATELESS_PACKAGES) for cls in type(value).__mro__)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _get_closure_values(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is unassigned
            values.append(cell.cell_contents)
    return values


def _find_globals(cls: type) -> Mapping[str, Any]:
    """Return the globals of the file that defines `cls`. A file that was loaded by path is not in `sys.modules`."""
    for function in _iter_functions(vars(cls), cls.__module__):
        return function.__globals__
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def _iter_functions(namespace: Mapping[str, Any], module_name: str) -> Iterator[FunctionType]:
    """Yield the functions in `namespace` that `module_name` defines, without their decorators."""
    for value in namespace.values():
        if isinstance(value, property):
            value = value.fget
        if isinstance(value, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(value)  # type: ignore[arg-type]
            if isinstance(function, FunctionType) and function.__globals__.get("__name__") == module_name:
                yield function


def _iter_used_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_used_names(constant)
