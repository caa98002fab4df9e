"""A change to any attribute of a module is detected, and is then either saved or rejected."""

import dataclasses
import functools
import io
import itertools
import logging
import random
import threading
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from longtail.engine.training.attributes import AttributeTracker
from longtail.utils.errors import UserError

CPU = torch.device("cpu")


@dataclasses.dataclass(slots=True)
class Meter:
    count: int = 0

    def __call__(self):
        return update_count(self)


def update_count(owner):
    owner.count += 1
    return owner.count


def make_counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def make_optimizer():
    parameter = nn.Parameter(torch.zeros(()))
    parameter.grad = torch.ones(())
    return torch.optim.SGD([parameter], lr=1, momentum=0.5)


class UserModule(nn.Module):
    """A subclass, since the attributes of PyTorch's own layers are treated as caches."""


def create_tracked_module(value, module_class=UserModule):
    module = module_class()
    module.value = value
    return module, AttributeTracker({"method": module}, ())


# A factory for each value, and a function that modifies the value and returns a result that depends on its state.
PLAIN_DATA = {
    "list": (list, lambda items: items.append(1) or len(items)),
    "set": (set, lambda items: items.add(len(items)) or len(items)),
    "counter": (Counter, lambda counts: counts.update("a") or counts["a"]),
    "tensor": (lambda: torch.zeros(()), lambda tensor: tensor.add_(1).item()),
    "array": (lambda: np.zeros(1), lambda array: np.add(array, 1, out=array).item()),
    "tensor in a dict": (lambda: {np.int64(0): torch.zeros(())}, lambda tensors: tensors[0].add_(1).item()),
    "array in a list": (lambda: [np.zeros(1)], lambda arrays: np.add(arrays[0], 1, out=arrays[0]).item()),
}
OTHER_STATE = {
    "deque": (deque, lambda items: items.append(1)),
    "slots": (Meter, update_count),
    "bound method": (lambda: Meter().__call__, lambda function: function()),
    "partial": (lambda: functools.partial(update_count, Meter()), lambda function: function()),
    "closure": (make_counter, lambda function: function()),
    "namespace": (lambda: SimpleNamespace(count=0), update_count),
    "partly unpicklable": (lambda: SimpleNamespace(count=0, lock=threading.Lock()), update_count),
    "iterator": (itertools.count, next),
    "Python RNG": (lambda: random.Random(0), lambda rng: rng.random()),
    "NumPy Generator": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "NumPy RandomState": (lambda: np.random.RandomState(0), lambda rng: rng.rand()),
    "PyTorch Generator": (torch.Generator, lambda rng: torch.rand((), generator=rng)),
    "unregistered module": (lambda: [nn.BatchNorm1d(1)], lambda layers: layers[0].running_mean.add_(1)),
}


@pytest.mark.parametrize("name", PLAIN_DATA)
def test_plain_data_is_restored_and_loaded_into_the_same_object(name):
    make_value, advance = PLAIN_DATA[name]
    value, resumed_value = make_value(), make_value()
    module, tracker = create_tracked_module(value)
    assert tracker.serialize() == b""
    first_result = advance(value)
    tracker.restore(tracker.initial)
    assert module.value is value and tracker.find_changed(tracker.initial) == []
    assert advance(value) == first_result

    _, resumed_tracker = create_tracked_module(resumed_value)
    resumed_tracker.load(tracker.serialize(), CPU)
    assert advance(resumed_value) == advance(value) != first_result


def test_numpy_scalar_dtype_is_preserved():
    module, tracker = create_tracked_module(0.0)
    module.value = np.float32(0.1)
    resumed_module, resumed_tracker = create_tracked_module(0.0)
    resumed_tracker.load(tracker.serialize(), CPU)
    assert type(resumed_module.value) is np.float32 and resumed_module.value == module.value


def test_attributes_stored_by_format_2_load():
    entries = {
        ("method", "value"): (True, True, torch.tensor([1.0, 2.0], dtype=torch.float64)),
        ("method", "steps"): (False, False, 7),
        ("method", "queue"): (False, False, [torch.ones(()), {1, 2}]),
    }
    buffer = io.BytesIO()
    torch.save(entries, buffer)
    array = np.zeros(2)
    module, tracker = create_tracked_module(array)
    tracker.load(buffer.getvalue(), CPU)
    assert (array.tolist(), module.steps, module.queue) == ([1, 2], 7, [torch.ones(()), {1, 2}])


@pytest.mark.parametrize("name", OTHER_STATE)
def test_other_state_is_rejected_once_it_changes(name):
    make_value, advance = OTHER_STATE[name]
    module, tracker = create_tracked_module(make_value())
    assert tracker.serialize() == b""
    advance(module.value)
    with pytest.raises(UserError, match=r"changes method\.value"):
        tracker.serialize()


@pytest.mark.slow
def test_optimizer_is_rejected_after_a_step():
    module, tracker = create_tracked_module(make_optimizer())
    module.value.step()
    with pytest.raises(UserError, match=r"method\.value.* this SGD"):
        tracker.serialize()


def test_python_generator_is_rejected_as_unreadable():
    _, tracker = create_tracked_module(index for index in range(9))
    with pytest.raises(UserError, match="this generator"):
        tracker.serialize()


def test_stateful_callable_assigned_during_training_is_rejected():
    module, tracker = create_tracked_module(None)
    module.value = make_counter()
    assert tracker.serialize() == b""
    module.value()
    with pytest.raises(UserError, match=r"changes method\.value"):
        tracker.serialize()


@pytest.mark.parametrize(
    ("value", "use"),
    [
        (logging.getLogger("method"), lambda logger: logger.debug("step")),
        (functools.lru_cache(lambda size: [size]), lambda function: function(3)),
        (torch.distributions.Categorical(torch.ones(2)), lambda distribution: distribution.logits),
        (io.StringIO(), lambda file: file.write("step")),
        (random.random, lambda function: function()),
        (np.random.rand, lambda function: function()),
    ],
    ids=["logger", "lru_cache", "distribution", "file", "global Python RNG", "global NumPy RNG"],
)
def test_caches_and_loggers_are_not_state(value, use):
    _, tracker = create_tracked_module(value)
    use(value)
    assert tracker.find_changed(tracker.initial) == []


def test_layer_in_a_plain_list_is_rejected_as_untrained():
    module, tracker = create_tracked_module([nn.Linear(1, 1)])
    module.value[0](torch.ones(1)).backward()
    with pytest.raises(UserError, match="would never train"):
        tracker.serialize()


class SavesGenerator(nn.Module):
    def get_extra_state(self):
        return self.value.bit_generator.state

    def set_extra_state(self, state):
        self.value.bit_generator.state = state


def test_extra_state_is_restored_and_loaded():
    module, tracker = create_tracked_module(np.random.default_rng(0), SavesGenerator)
    first_draw = module.value.random()
    tracker.restore(tracker.initial)
    assert module.value.random() == first_draw

    resumed_module, resumed_tracker = create_tracked_module(np.random.default_rng(0), SavesGenerator)
    resumed_tracker.load(tracker.serialize(), CPU)
    assert resumed_module.value.random() == module.value.random() != first_draw


def test_attribute_that_extra_state_omits_is_rejected():
    module, tracker = create_tracked_module(np.random.default_rng(0), SavesGenerator)
    module.value.random()
    module.history = deque([1])
    with pytest.raises(UserError, match=r"changes method\.history"):
        tracker.serialize()


def test_extra_state_must_be_plain_data():
    class ReturnsObject(SavesGenerator):
        def get_extra_state(self):
            return self.value

    with pytest.raises(UserError, match=r"method\.get_extra_state\(\) must return"):
        create_tracked_module(Meter(), ReturnsObject)
