"""Extract the model's state dict from a checkpoint file of any training script, without executing pickled code."""

import io
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..utils.errors import InputError
from ..utils.text import format_list

# The keys under which training scripts store the model's state dict, in order of priority.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network")
_ZIP_SIGNATURE = b"PK\x03\x04"


class _Placeholder:
    """Replaces a pickled object, such as the `args` in timm's checkpoints, and discards its arguments and state."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:  # called for subclasses of dict
        pass

    def extend(self, items: object) -> None:  # called for subclasses of list
        pass


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """Read the model's state dict from a safetensors or `torch.save` file, and strip the prefixes of wrappers."""
    state = _find_state_dict(_load_checkpoint(file), file)
    for key, tensor in state.items():
        if not tensor.isfinite().all():
            raise InputError(f"{key} in {file} is not finite: the training that saved it had diverged.")
    # DataParallel prepends `module.`, and torch.compile inserts `_orig_mod.` after the module that it compiled.
    state = {re.sub(r"^(module\.)+", "", str(key).replace("_orig_mod.", "")): tensor for key, tensor in state.items()}
    # A Lightning module typically stores its network in one of these attributes.
    for prefix in ("model.", "net."):
        if all(key.startswith(prefix) for key in state):
            return {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    return state


def _load_checkpoint(file: Path) -> object:
    try:
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        with file.open("rb") as stream:
            is_zip = stream.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
            stream.seek(0)
            return _load_zip_checkpoint(file) if is_zip else _load_pre_zip_checkpoint(stream)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # The exception type depends on which part of the file is corrupt.
        raise InputError(f"{file} is corrupt or is not a checkpoint. Copy or download it again.") from error


def _load_zip_checkpoint(file: Path) -> object:
    try:
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        placeholders: list[Any] = [(_Placeholder, name) for name in unsafe_names]
        with torch.serialization.safe_globals(placeholders):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _create_pickled_model_error(file) from error


def _find_state_dict(checkpoint: Any, file: Path) -> dict[str, Tensor]:
    if _is_state_dict(checkpoint):
        return checkpoint
    entries = checkpoint if isinstance(checkpoint, dict) else {}
    candidate_keys = [key for key, value in entries.items() if _is_state_dict(value)]
    for key in _STATE_DICT_KEYS:
        if key in candidate_keys:
            return entries[key]
    if any(isinstance(value, _Placeholder) for value in [checkpoint, *map(entries.get, _STATE_DICT_KEYS)]):
        raise _create_pickled_model_error(file)
    if len(candidate_keys) > 1:
        raise InputError(
            f"{file} contains several state dicts: {format_list(candidate_keys)}. Save one of them in a separate file."
        )
    if not candidate_keys:
        raise InputError(f"{file} contains no weights. Expected a state dict, or a dict with one under 'state_dict'.")
    return entries[candidate_keys[0]]


def _is_state_dict(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(item, Tensor) for item in value.values())


def _create_pickled_model_error(file: Path) -> InputError:
    return InputError(
        f"{file} contains pickled objects instead of a state dict, and pickled code is never run. "
        "Save only the weights: torch.save(model.state_dict(), FILE)."
    )


# The format of `torch.save` before PyTorch 1.6, which `torch.load(weights_only=True)` rejects since PyTorch 2.16.
# A file has five pickles: the magic number, the format version, system information, the saved object, and the list of
# storage keys. Each storage follows, in that order, as a little-endian int64 element count and the raw elements.

_PRE_ZIP_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}
# The callables that construct a tensor or a parameter, depending on the version of PyTorch that saved it.
_TENSOR_CONSTRUCTOR = re.compile(
    r"torch\._utils\._rebuild_(tensor|tensor_v2|parameter)|torch\.(cuda\.)?\w+Tensor|torch\.nn\.parameter\.Parameter"
)


class _StorageReference(NamedTuple):
    key: str
    offset: int  # in elements; nonzero only for the storage views of PyTorch 0.4 and earlier


class _TensorRecord:
    """The arguments of a pickled tensor, (storage, offset, size, stride, ...), or of a parameter, (tensor, ...)."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.args = state

    def build_tensor(self, storages: dict[str, Tensor]) -> Tensor:
        if isinstance(self.args[0], _TensorRecord):
            return self.args[0].build_tensor(storages)
        storage, offset, size, stride = self.args[:4]
        return storages[storage.key].as_strided(size, stride, storage.offset + offset)  # This checks the bounds.


class _RestrictedUnpickler(pickle.Unpickler):
    """Unpickles containers, and replaces all other objects with inert records. It never imports a pickled name."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="latin1")  # Python 2 strings may contain arbitrary bytes.
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if qualified_name == "collections.OrderedDict":
            return OrderedDict
        if qualified_name == "torch.Size":
            return tuple
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        return _TensorRecord if _TENSOR_CONSTRUCTOR.fullmatch(qualified_name) else _Placeholder

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] != "storage":  # the class of a pickled module
            return _Placeholder
        _, dtype, key, _device, _element_count, view = persistent_id
        self.storage_dtypes[key] = dtype
        return _StorageReference(key, offset=view[1] if view else 0)


def _load_pre_zip_checkpoint(stream: BinaryIO) -> object:
    file_size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    if _RestrictedUnpickler(stream).load() != _PRE_ZIP_MAGIC_NUMBER:
        raise ValueError("Invalid magic number.")
    for _ in range(2):  # Skip the format version and the system information.
        _RestrictedUnpickler(stream).load()
    unpickler = _RestrictedUnpickler(stream)
    checkpoint = unpickler.load()

    storages = {}
    for key in _RestrictedUnpickler(stream).load():
        dtype = unpickler.storage_dtypes[key]
        byte_count = int.from_bytes(stream.read(8), "little") * dtype.itemsize
        if stream.tell() + byte_count > file_size:
            raise EOFError(f"The storage {key} is truncated.")
        content = bytearray(stream.read(byte_count))
        storages[key] = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    # `_find_state_dict` accepts a state dict at the top level or one level below it.
    return _build_tensors(checkpoint, storages, max_depth=2)


def _build_tensors(value: object, storages: dict[str, Tensor], max_depth: int) -> object:
    """Replace each `_TensorRecord` in nested dicts with its tensor, down to `max_depth` levels."""
    if isinstance(value, _TensorRecord):
        return value.build_tensor(storages)
    if isinstance(value, dict) and max_depth > 0:
        return {key: _build_tensors(item, storages, max_depth - 1) for key, item in value.items()}
    return value
