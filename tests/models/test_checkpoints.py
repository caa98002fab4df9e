import argparse
import copy
import io
import pickle
import struct
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from longtail.models import CifarResNet, find_weights_file, load_weights
from longtail.models.state_files import read_state_dict
from longtail.utils.errors import InputError

# Before version 1.6, torch.save did not write a zip archive.
both_formats = pytest.mark.parametrize("zipped", [False, True], ids=["pre_zip", "zip"])


def save_pre_zip(checkpoint, path):
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ckpt.pth.tar"


@both_formats
def test_checkpoint_of_ldam_code_loads(file, zipped):
    source, model = CifarResNet(8, 10, "cosine"), CifarResNet(8, 10, "cosine")
    optimizer = torch.optim.SGD(source.parameters(), 0.1, momentum=0.9)
    source(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    state = {f"module.{name}": tensor for name, tensor in source.state_dict().items()}
    extras = {"epoch": 200, "arch": "resnet32", "best_acc1": torch.tensor(77.0), "optimizer": optimizer.state_dict()}
    torch.save({"state_dict": state, **extras}, file, _use_new_zipfile_serialization=zipped)
    assert load_weights(model, file) == []
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_run_directory_without_batch_counters_loads(tmp_path):
    source, model = CifarResNet(8, 10), CifarResNet(8, 10)
    state = {name: tensor for name, tensor in source.state_dict().items() if "num_batches" not in name}
    save_file(state, tmp_path / "model.safetensors")
    assert find_weights_file(tmp_path) == tmp_path / "model.safetensors"
    assert load_weights(model, tmp_path) == []
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved_head", "model_head"),
    [
        ((10, "linear"), (100, "linear")),
        ((10, "linear"), (10, "cosine")),
        ((64, "linear"), (64, "cosine")),  # The two weights have the same shape.
        ((64, "cosine"), (64, "linear")),
    ],
)
def test_mismatched_head_is_reinitialized(file, saved_head, model_head):
    source, model = CifarResNet(8, *saved_head), CifarResNet(8, *model_head)
    head = copy.deepcopy(model.linear.state_dict())
    torch.save(source.state_dict(), file)
    (message,) = load_weights(model, file)
    assert "Initializing a new head" in message
    assert torch.equal(model.layer3[0].conv2.weight, source.layer3[0].conv2.weight)
    torch.testing.assert_close(model.linear.state_dict(), head, rtol=0, atol=0)


@both_formats
@pytest.mark.parametrize(
    ("make_checkpoint", "message"),
    [
        (lambda state: CifarResNet(8, 10).state_dict(), r"missing key layer1\.1\.conv1\.weight and \d+ more"),
        (lambda state: CifarResNet(20, 10).state_dict(), r"unexpected key layer1\.2\.conv1\.weight"),
        (lambda state: state | {"bn1.bias": torch.zeros(8)}, r"bn1\.bias has shape \(8,\), expected \(16,\)"),
        (lambda state: state | {"bn1.bias": torch.full([16], torch.nan)}, "not finite"),
        (lambda state: {"epoch": 3}, "contains no weights"),
        (lambda state: [1, 2], "contains no weights"),
        (lambda state: {"student": state, "teacher": state}, "several state dicts: student, teacher"),
        (lambda state: {"model": CifarResNet(14, 10)}, "pickled code is never run"),
        (lambda state: CifarResNet(14, 10), "pickled code is never run"),
    ],
)
@pytest.mark.slow
def test_invalid_checkpoint_is_rejected_and_model_is_unchanged(file, make_checkpoint, message, zipped):
    model = CifarResNet(14, 10)
    before = copy.deepcopy(model.state_dict())
    torch.save(make_checkpoint(CifarResNet(14, 10).state_dict()), file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=message):
        load_weights(model, file)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.9999])
@pytest.mark.parametrize(
    ("name", "save"), [("a.pth", torch.save), ("a.th", save_pre_zip), ("a.safetensors", save_file)]
)
def test_truncated_file_is_reported_as_corrupt(tmp_path, name, save, fraction):
    model, file = CifarResNet(8, 10), tmp_path / name
    save(model.state_dict(), file)
    file.write_bytes(file.read_bytes()[: int(fraction * file.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        load_weights(model, file)


class ResNetWithExtraState(CifarResNet):
    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


@pytest.mark.parametrize("saved_extra_state", [{}, {"_extra_state": torch.ones(2)}])
def test_extra_state_is_optional_in_file(file, saved_extra_state):
    source, model = CifarResNet(8, 10), ResNetWithExtraState(8, 10)
    model.history = {"steps": 3}
    torch.save(source.state_dict() | saved_extra_state, file)
    assert load_weights(model, file) == []
    assert torch.equal(model.conv1.weight, source.conv1.weight)
    torch.testing.assert_close(model.history, saved_extra_state.get("_extra_state", {"steps": 3}))


def test_unfinished_run_has_no_weights(tmp_path):
    with pytest.raises(FileNotFoundError, match="finished run"):
        find_weights_file(tmp_path)


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@both_formats
@pytest.mark.parametrize(
    "make_checkpoint",
    [
        lambda state: {"model_state_dict": state, "optimizer_state_dict": {"state": {}}, "loss": torch.tensor(0.5)},
        lambda state: {"state_dict": state, "args": argparse.Namespace(lr=0.1), "version": 2, "metric": 75.0},
        lambda state: {"model": state, "model_ema": {name: tensor * 0 for name, tensor in state.items()}},
        lambda state: {"my_weights": state, "epoch": 3},
        lambda state: {"net": state, "best": np.float64(0.9)},
        lambda state: add_prefix("_orig_mod.", state),
        lambda state: add_prefix("module._orig_mod.", state),
        lambda state: {name.replace("layer2.", "layer2._orig_mod."): tensor for name, tensor in state.items()},
        lambda state: {"state_dict": add_prefix("model.", state)},
    ],
)
@pytest.mark.slow
def test_common_checkpoint_layouts_load(file, make_checkpoint, zipped):
    source, model = CifarResNet(8, 10), CifarResNet(8, 10)
    torch.save(make_checkpoint(source.state_dict()), file, _use_new_zipfile_serialization=zipped)
    assert load_weights(model, file) == []
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return io.FileIO, (str(self.path), "w")


@both_formats
def test_pickled_objects_are_skipped_and_not_executed(file, tmp_path, zipped):
    source, model = CifarResNet(8, 10), CifarResNet(8, 10)
    checkpoint = {"state_dict": source.state_dict(), "extra": CreatesFileWhenUnpickled(tmp_path / "created")}
    torch.save(checkpoint, file, _use_new_zipfile_serialization=zipped)
    assert load_weights(model, file) == []
    assert torch.equal(model.conv1.weight, source.conv1.weight)
    assert not (tmp_path / "created").exists()


def test_pre_zip_file_preserves_dtypes_strides_and_shared_storage(file):
    matrix = torch.randn(4, 6)
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool]
    state = {str(dtype): torch.arange(5).to(dtype) for dtype in dtypes}
    state |= {"matrix": matrix, "view": matrix[1:, ::2].T, "scalar": torch.tensor(3), "empty": torch.empty(0, 2)}
    state["parameter"] = torch.nn.Parameter(torch.randn(3))
    save_pre_zip({"state_dict": state, "history": defaultdict(list, loss=[0.5]), "array": np.ones(3)}, file)
    torch.testing.assert_close(read_state_dict(file), state, rtol=0, atol=0)


def write_torch_0_3_checkpoint(path, size):
    """Write a CUDA tensor of `size` at offset 1 of a view at offset 2 of the storage [0, ..., 7]."""
    storage = object()

    class CudaTensor:
        def __reduce__(self):
            return torch._utils._rebuild_tensor, (storage, 1, size, (1,))

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "1", "cuda:0", 8, ("2", 2, 6)) if value is storage else None

    with path.open("wb") as stream:
        checkpoint = {"best_prec1": 92.63, "state_dict": OrderedDict({"module.weight": CudaTensor()})}
        for value in (torch.serialization.MAGIC_NUMBER, 1001, {"little_endian": True}, checkpoint, ["1"]):
            Pickler(stream, protocol=2).dump(value)
        stream.write(struct.pack("<q8f", 8, *range(8)))


def test_cuda_checkpoint_of_torch_0_3_loads_on_cpu(file):
    write_torch_0_3_checkpoint(file, size=(3,))
    torch.testing.assert_close(read_state_dict(file), {"weight": torch.tensor([3.0, 4, 5])})


def test_tensor_exceeding_storage_bounds_is_rejected(file):
    write_torch_0_3_checkpoint(file, size=(6,))
    with pytest.raises(InputError, match="is corrupt"):
        read_state_dict(file)
