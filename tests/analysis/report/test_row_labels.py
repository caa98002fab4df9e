import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_runs import DIGITS, LDAM_DRW, run_report, write_synthetic_run

from longtail.analysis.report.row_labels import format_differences
from longtail.engine.config.experiment_id import get_canonical_settings
from longtail.engine.config.loading import nest_dotted_keys
from longtail.engine.config.resolver import resolve_config

pytestmark = pytest.mark.usefixtures("figure_specs")

RAW_CONFIGS = st.fixed_dictionaries(
    {
        "loss": st.sampled_from(["ce", "cb", "ldam", {"name": "ldam", "scale": 10}, "focal"]),
        "schedule.name": st.sampled_from(["erm", "drw", "reweight"]),
        "class_weights.rule": st.sampled_from(["effective", "inverse"]),
        "class_weights.beta": st.sampled_from([0.9, 0.9999]),
        "optim.curve": st.sampled_from(["steps", "cosine"]),
        "optim.epochs": st.sampled_from([10, 200]),
        "optim.milestones": st.sampled_from([[0.8, 0.9], [8, 9]]),
        "class_weights.normalize": st.sampled_from(["auto", "weight_sum"]),
    }
)


def test_unnamed_rows_are_labelled_by_differing_keys(tmp_path):
    for factor in (10, 100):
        write_synthetic_run(tmp_path, DIGITS | {"data.factor": factor, "optim.lr": 0.05}, (90, 30))
        write_synthetic_run(tmp_path, DIGITS | {"data.factor": factor}, (80, 60))
    text = run_report(tmp_path)
    assert "| optim.lr=0.05 | 40.00 (1) | 40.00 (1) |" in text
    assert "|  | Seeds | Accuracy | Many | Few |" in text
    assert "| optim.lr=0.1 | 1 | 70.00 | 80.00 | 60.00 |" in text
    assert re.search("All have .*optim.epochs=5", text)


@pytest.mark.slow
def test_recipe_name_takes_precedence_over_differing_keys(tmp_path):
    write_synthetic_run(tmp_path, {}, (70, 70))
    write_synthetic_run(tmp_path, {"optim.lr": 0.05}, (60, 60))
    text = run_report(tmp_path)
    assert "| ERM | 1 | 70.00 |" in text and "| optim.lr=0.05 | 1 | 60.00 |" in text


def test_labels_omit_derived_defaults(tmp_path):
    write_synthetic_run(tmp_path, DIGITS | LDAM_DRW)
    write_synthetic_run(tmp_path, DIGITS | LDAM_DRW | {"optim.epochs": 10})
    assert "| optim.epochs=10 | 1 |" in run_report(tmp_path)
    write_synthetic_run(tmp_path, DIGITS | LDAM_DRW | {"schedule.start": 2})
    assert "| schedule.start=2 optim.epochs=5 | 1 |" in run_report(tmp_path)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(RAW_CONFIGS, max_size=6))
def test_different_settings_get_different_labels(raw_configs):
    all_settings = [get_canonical_settings(resolve_config(nest_dotted_keys(raw_config))) for raw_config in raw_configs]
    unique_settings = list({str(values): values for values in all_settings}.values())
    assert len(set(format_differences(unique_settings))) == len(unique_settings)
