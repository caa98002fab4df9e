import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from longtail.metrics.classification import group_classes_by_count, score_labels, sort_classes_by_count


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=30))
def test_score_labels_matches_scikit_learn(pairs):
    labels, predicted = np.array([(label, (label + 1) % 4) for label in range(4)] + pairs).T
    scores = score_labels(labels, predicted, [500, 100, 20, 19])
    precision, recall, f1, support = metrics.precision_recall_fscore_support(labels, predicted)
    assert scores["accuracy"] == pytest.approx(100 * metrics.accuracy_score(labels, predicted))
    assert scores["balanced_accuracy"] == pytest.approx(100 * metrics.balanced_accuracy_score(labels, predicted))
    np.testing.assert_allclose(
        [scores[key] for key in ("precision", "per_class", "f1")], 100 * np.array([precision, recall, f1])
    )
    assert scores["support"] == support.tolist()
    group_recalls = [100 * recall[0], 50 * (recall[1] + recall[2]), 100 * recall[3]]
    assert [scores["many"], scores["medium"], scores["few"]] == pytest.approx(group_recalls)
    matrix = metrics.confusion_matrix(labels, predicted)
    assert scores["confusion"] == [[row, column, matrix[row, column]] for row, column in np.argwhere(matrix)]


def test_class_without_support_is_none_and_excluded_from_means():
    scores = score_labels(np.array([0, 0, 2]), np.array([0, 1, 2]), [200, 50, 5])
    assert scores["per_class"] == [50, None, 100]
    assert (scores["balanced_accuracy"], scores["medium"], scores["f1"][1]) == (75, None, None)


def test_shot_group_boundaries():
    assert group_classes_by_count([19, 20, 100, 101]) == {"many": [3], "medium": [1, 2], "few": [0]}


def test_sort_classes_by_count_is_descending_and_stable():
    assert sort_classes_by_count([5, 9, 5, 7]) == [1, 3, 0, 2]
