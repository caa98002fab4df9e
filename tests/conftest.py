import pytest
import torch
from hypothesis import settings
from training_helpers import write_patterns

from longtail.engine.config.yaml_io import dump_yaml
from longtail.train import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def isolated_cache(tmp_path_factory):
    """Keep the tests out of the user's feature cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGTAIL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Write a config that trains on the CPU in about 0.1 s, change into its directory, and return its path."""
    monkeypatch.chdir(tmp_path)
    config = {
        "data": {"name": "npz", "root": str(write_patterns(tmp_path / "patterns.npz"))},
        "model": {"name": "resnet20"},
        "optim": {"epochs": 4, "batch_size": 16, "lr": 0.02, "warmup": 1, "milestones": [0.5]},
        "runtime": {"device": "cpu", "precision": "float32"},
    }
    config_path = tmp_path / "tiny.yaml"
    config_path.write_text(dump_yaml(config))
    return config_path


@pytest.fixture
def cli(capsys):
    """Return a function that runs train.py in this process, asserts its exit `status`, and returns the output."""

    def run_command(*argv, status=0):
        actual_status = main([str(argument) for argument in argv])
        output = capsys.readouterr()
        assert actual_status == status, output.err
        return output

    return run_command
