"""Parsing and serialization of YAML."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from longtail.engine.config.yaml_io import MAX_BYTES, dump_yaml, parse_yaml, read_yaml
from longtail.utils.errors import UserError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2e-4", 0.0002),
        ("1E3", 1000.0),
        (".5", 0.5),
        ("010", 10),
        ("10_000", 10000),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("'2e-4'", "2e-4"),
        ("off", False),
        ("{no: 1, 0.9: 2}", {"no": 1, "0.9": 2}),
        ("{a: &a {x: 1, y: 2}, b: {<<: *a, y: 3}}", {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}),
    ],
)
def test_scalars_are_parsed_without_yaml_1_1_pitfalls(text, expected):
    actual = parse_yaml(text, "test")
    assert (actual, type(actual)) == (expected, type(expected))


AMBIGUOUS_STRINGS = st.sampled_from(
    ["2e-4", "0819", "0b11", "1234e5678", "1:30", "2024-01-02", "no", "null", "=", "猫"]
)


@pytest.mark.slow
@given(st.lists(AMBIGUOUS_STRINGS | st.text("0123456789e._-+x:") | st.integers() | st.floats(-1e30, 1e30) | st.none()))
def test_dump_round_trips_through_parse_yaml_and_safe_load(values):
    text = dump_yaml({"values": values})
    assert parse_yaml(text, "test") == yaml.safe_load(text) == {"values": values}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_encodings_and_line_endings(tmp_path, encoding, line_end):
    (tmp_path / "a.yaml").write_bytes(line_end.join(["seed: 1", "data:", "  root: β", ""]).encode(encoding))
    assert read_yaml(tmp_path / "a.yaml") == {"seed": 1, "data": {"root": "β"}}


def test_cache_returns_copies_and_detects_file_changes(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("a: [1]")
    read_yaml(path)["a"].append(2)
    assert read_yaml(path) == {"a": [1]}
    path.write_text("# nothing")
    assert read_yaml(path) == {}


def build_nested_aliases(template):
    """Build YAML of exponential expanded size. Each level is `template`, where `aN` is the previous level's anchor."""
    levels = [f"a{level + 1}: &a{level + 1} " + template.replace("N", str(level)) for level in range(15)]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


INVALID_CONTENT_BY_MESSAGE = {
    r"line 3: duplicate key 'lr'": "optim:\n  lr: 1\n  lr: 2",
    "line 2: not valid YAML": "optim:\n\tlr: 1",
    r"\nIt contains tabs or no-break": "seed:\xa01\noptim: {}",
    "expected a single document": "seed: 1\n---\nseed: 2",
    "a space after each colon": "seed:1",
    "Save it as UTF-8": "# café".encode("cp1252") + b"\nseed: 1",
    "python/object": "a: !!python/object/apply:os.getcwd []",
    "too many for a config": build_nested_aliases("[*aN, *aN, *aN, *aN]"),
    "too many|deep": build_nested_aliases("{<<: [*aN, *aN, *aN, *aN]}"),
    "more than 20 deep": "a: &a [*a]",
    "nested more than": "a: " + "[" * 600,
    "too large for a config": "#" * (MAX_BYTES + 1),
}


@pytest.mark.parametrize("message", INVALID_CONTENT_BY_MESSAGE)
def test_error_names_file_and_cause(tmp_path, message):
    content = INVALID_CONTENT_BY_MESSAGE[message]
    (tmp_path / "bad.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=rf"bad\.yaml.*({message})"):
        read_yaml(tmp_path / "bad.yaml")
