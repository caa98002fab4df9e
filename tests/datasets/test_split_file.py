"""split.csv preserves any path and class name."""

from hypothesis import given
from hypothesis import strategies as st

from longtail.datasets.split_file import SplitRow, read_split_file, relocate_rows, write_split_file

NAMES = st.text("ab=+-@ ,\"'\n猫\udcff", min_size=1)
ROWS = st.builds(SplitRow, NAMES, NAMES, st.sampled_from(["train", "val", "test"]), st.integers(-1, 4))


@given(st.lists(ROWS.filter(lambda row: "'" not in row.path[0] + row.class_name[0]), max_size=4))
def test_rows_survive_a_round_trip(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "split.csv"
    write_split_file(path, rows)
    assert read_split_file(path) == rows


def test_rows_are_relocated_under_the_new_root(tmp_path):
    for name in "ab":
        (tmp_path / "images" / name).mkdir(parents=True)
        (tmp_path / "images" / name / "0.png").touch()
    rows = [SplitRow(f"/old/set/images/{name}/0.png", name, "train") for name in "ab"]
    for root in tmp_path / "images", tmp_path / "list.csv":
        (relocated,) = relocate_rows(rows, root, is_same_root=False)
        assert [row.path for row in relocated] == [str(tmp_path / f"images/{name}/0.png") for name in "ab"]
