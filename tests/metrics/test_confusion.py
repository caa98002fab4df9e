import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from longtail.metrics import confusion

DARKEST_BLUE = (8, 48, 107)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_binned_confusion_matches_scikit_learn(pairs):
    bin_by_label = np.array([2, 0, 1, 0, 1])
    class_bins = [np.flatnonzero(bin_by_label == index) for index in range(3)]
    actual = confusion.compute_binned_confusion([[*pair, 1] for pair in pairs], class_bins)
    expected = confusion_matrix(*bin_by_label[np.array(pairs).T], labels=range(3), normalize="true")
    np.testing.assert_allclose(actual, expected)


@pytest.mark.slow
def test_rows_are_true_classes_in_order_of_descending_count():
    def locate_darkest_cell(true, predicted):
        pixels = np.array(confusion.render_confusion_image([[true, predicted, 7]], ["rare", "common"], [1, 9]))
        return np.median(np.argwhere((pixels == DARKEST_BLUE).all(-1)), axis=0)

    y_offset, x_offset = locate_darkest_cell(0, 1) - locate_darkest_cell(1, 1)
    assert y_offset > 50 and abs(x_offset) < 10


@pytest.mark.slow
def test_characters_without_a_font_are_escaped():
    raw_image, escaped_image = (
        confusion.render_confusion_image([], [name, "b"], [1, 1]) for name in ("\U0003fff0", r"\U0003fff0")
    )
    assert raw_image.tobytes() == escaped_image.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("names", [["a", "b"], ["Dermatofibrosarcoma protuberans", "b"], list(map(str, range(8000)))])
def test_labels_fit_inside_the_image(names):
    pixels = np.array(confusion.render_confusion_image([[0, 0, 1]], names, [5000] * len(names)))
    assert all((edge == 255).all() for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]))
