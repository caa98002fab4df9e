import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF

from longtail.benchmarks import __main__ as command
from longtail.benchmarks import baseline, comparisons, compiled_baseline, records, timing
from longtail.benchmarks.timing import Benchmark, Timing
from longtail.engine.config import grid
from longtail.models import find_model
from longtail.utils.errors import TrainingError, UserError


@pytest.mark.slow
def test_baseline_network_matches_longtail_resnet():
    torch.manual_seed(0)
    reference, model = baseline.CosineResNet(32, 10), find_model("resnet32")(10, "cosine")
    assert sum(parameter.numel() for parameter in reference.parameters()) == 464_144
    with torch.no_grad():
        for target, source in zip([*reference.body.parameters(), reference.head], model.parameters(), strict=True):
            target.copy_(source)
        images = torch.randn(4, 3, 32, 32)
        torch.testing.assert_close(reference(images), model(images))


def test_baseline_loss_matches_known_values():
    cosines, labels = torch.tensor([[0.5, 0.1, -0.2], [0.2, 0.3, 0.1]]), torch.tensor([0, 2])
    margins, weights = 0.5 * torch.tensor([100, 10, 1]) ** -0.25, torch.tensor([0.027159, 0.270369, 2.702472])
    losses = [
        baseline.compute_ldam_loss(cosines, labels, margins, class_weights).item() for class_weights in (None, weights)
    ]
    assert losses == pytest.approx([10.52465, 20.83917], abs=1e-4)


def test_baseline_subset_has_published_class_counts():
    labels = np.arange(50_000) % 10
    indices, counts = baseline.select_long_tailed_subset(labels.tolist())
    assert (
        np.bincount(labels[indices]).tolist() == counts.tolist() == [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
    )


def test_short_run_is_extrapolated_and_marked_as_scaled():
    record = Timing(30.0, 1, {"epoch_seconds": [16.0, 3.0, 5.0], "environment": {}}).to_record()
    assert (record["startup_seconds"], record["epoch_seconds"]) == (6 + 12, 4)
    assert (record["seconds"], record["seconds_are"]) == (18 + 200 * 4, "scaled from 3 epochs")


def test_full_run_reports_wall_time():
    record = Timing(27.3, 1, {"epoch_seconds": [2.0] + [0.1] * 199, "environment": {}}).to_record()
    assert (record["seconds"], record["seconds_are"]) == (27.3, "measured")


def test_time_subprocess_reads_result_and_reports_failed_command(tmp_path):
    result = tmp_path / "result.json"
    script = "import os, sys; open(sys.argv[1], 'w').write(os.environ['RESULT'])"
    assert timing.time_subprocess(["-c", script, str(result)], result, RESULT='{"epoch_seconds": [0, 0]}').epochs == 2
    with pytest.raises(TrainingError, match="exit"):
        timing.time_subprocess(["-c", "exit(3)"], result)


@pytest.mark.slow
def test_longtail_is_timed_in_process_without_output(tmp_path, capsys):
    benchmark = Benchmark("cpu", "cifar10", tmp_path)
    measured = benchmark.time_longtail_in_process(2, "data.name=digits", "model.name=resnet20")
    assert (measured.epochs, comparisons.describe_environment(benchmark, measured)["acceleration"]) == (2, [])
    assert 0 < 2 * measured.epoch_seconds < measured.full_run_seconds
    assert capsys.readouterr().out == ""


@pytest.fixture
def commands(monkeypatch):
    """Mock the time_subprocess subprocesses, validate longtail's arguments, and return the list of commands.

    An epoch takes 10 s for the baseline, 3 s for the compiled baseline and 2 s for longtail. Depth 110 adds 3 s per
    epoch, and compilation on a GPU adds 40 s.
    """
    commands = []

    def time_subprocess(argv, result, **environment_variables):
        commands.append(argv)
        startup, environment = 5, dict.fromkeys(["hardware", "acceleration", "versions", "commit"], "some")
        if "longtail.benchmarks.compiled_baseline" in argv:
            epochs, epoch_seconds = baseline.build_parser("").parse_known_args(argv[3:])[0].epochs, 3
        elif argv[0].endswith("baseline.py"):
            [epochs] = (
                int(argument.removeprefix("--epochs=")) for argument in argv if argument.startswith("--epochs=")
            )
            epoch_seconds = 10 + 3 * ("--depth=110" in argv)
        else:
            [cell] = grid.load_grid_cells(Path(argv[1]), argv[2:-1])
            epochs, epoch_seconds = cell.config.optim.epochs, 2 + 3 * (cell.config.model.name == "resnet110")
            environment["precision"] = cell.config.runtime.precision.replace("auto", "bfloat16")
            cache = Path(environment_variables.get("TRITON_CACHE_DIR", "."))
            if environment_variables and cell.config.runtime.device == "cuda" and not cache.exists():
                cache.touch()
                startup += 40
        content = {"epoch_seconds": [epoch_seconds] * epochs, "environment": environment, "test": {"accuracy": 1.0}}
        return Timing(startup + epoch_seconds * epochs, 10**9, content)

    monkeypatch.setattr(timing, "time_subprocess", time_subprocess)
    monkeypatch.setattr(Benchmark, "time_longtail_in_process", Benchmark.time_longtail)
    return commands


def test_gpu_benchmark_times_cold_start_and_full_run(commands, tmp_path):
    [record] = comparisons.compare_with_baselines(
        Benchmark("cuda", "cifar100", tmp_path), ["auto"], None, cold_start=True
    )
    assert (record["cold_startup_seconds"], record["startup_seconds"]) == (45, 5)
    assert (record["seconds"], record["seconds_are"]) == (405, "measured")
    assert (record["baseline_seconds"], record["baseline_seconds_are"]) == (2005, "scaled from 4 epochs")


def test_cpu_benchmark_times_both_precisions_and_preserves_other_records(commands, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "prepare_machine", lambda *_: False)
    other = {"device": "cuda", "hardware": "some", "dataset": "cifar10", "precision": "bfloat16", "seconds": 1}
    (tmp_path / "speed.json").write_text(json.dumps([other, other | {"device": "cpu"}]))
    command.run_benchmarks(command.parse_args(["--dataset", "cifar10", "--out", str(tmp_path)]))
    saved = records.read_records(tmp_path / "speed.json")
    summary = [(record["device"], record["precision"], record["seconds"]) for record in saved]
    assert summary == [("cuda", "bfloat16", 1), ("cpu", "bfloat16", 405), ("cpu", "float32", 405)]
    assert len(commands) == 3  # Nothing was compiled, so the cold run also serves as the warm run.
    assert capsys.readouterr().out.count("4.95x") == 2


@pytest.mark.slow
def test_variants_are_valid_configs_and_each_depth_has_a_baseline(commands, tmp_path):
    measured = comparisons.compare_variants(
        Benchmark("cuda", "cifar10", tmp_path), "auto", None, list(comparisons.VARIANTS)
    )
    speedups = {record["variant"]: (record["speedup"], record["relative_speedup"]) for record in measured}
    assert speedups.pop("resnet110") == (2.6, 0.52)
    assert set(speedups.values()) == {(5, 1)}


def test_corrupt_record_file_is_not_overwritten(tmp_path):
    (path := tmp_path / "speed.json").write_text("[{")
    with pytest.raises(UserError, match=r"speed\.json"):
        records.save_record({"device": "cpu"}, path)
    assert path.read_text() == "[{"


def test_compiled_baseline_network_matches_eager_baseline():
    model = baseline.CosineResNet(20, 10).eval()
    images = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    inputs = [TF.normalize(TF.to_tensor(image.numpy()), baseline.MEAN, baseline.STD) for image in images]
    torch.testing.assert_close(compiled_baseline.Network(model, torch.float32)(images), model(torch.stack(inputs)))


def test_compiled_baseline_samples_exactly_the_valid_crops_and_flips():
    torch.manual_seed(0)
    image = torch.arange(1, 109, dtype=torch.uint8).view(6, 6, 3)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    crops = [padded[top : top + 6, left : left + 6] for top in range(9) for left in range(9)]
    outputs = compiled_baseline.crop_and_flip(image.expand(3000, -1, -1, -1)).numpy()
    assert {output.tobytes() for output in outputs} == {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}


def test_gpu_benchmark_includes_compiled_baseline(commands, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "prepare_machine", lambda *_: True)
    command.run_benchmarks(command.parse_args(["--dataset", "cifar10", "--out", str(tmp_path)]))
    [record] = records.read_records(tmp_path / "speed.json")
    assert (record["compiled_seconds"], record["compiled_seconds_are"]) == (605, "measured")
    assert "1.49x" in capsys.readouterr().out  # 605 s against 405 s
