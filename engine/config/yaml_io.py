"""YAML input and output that avoids the pitfalls of YAML 1.1.

In YAML 1.1, as PyYAML implements it, `2e-4` is a string, `010` is 8, `1:30` is 90, and a duplicate key silently
replaces the earlier one.
"""

import copy
import functools
import re
from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import UserError

MAX_BYTES = 250_000
MAX_NODES = 200_000  # counted with aliases expanded
MAX_DEPTH = 20

_TAG_PREFIX = "tag:yaml.org,2002:"
_INHERITED_TAGS = {_TAG_PREFIX + name for name in ("bool", "null", "merge")}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_NUMBER_PATTERNS = {"int": _DIGITS, "float": rf"({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"}


class _Resolver(yaml.resolver.Resolver):
    """Infers only the `_INHERITED_TAGS` as PyYAML does. Decimal numbers are registered below."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag in _INHERITED_TAGS]
        for first_character, resolvers in yaml.resolver.Resolver.yaml_implicit_resolvers.items()
    }


class _Loader(yaml.SafeLoader, _Resolver):
    pass


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Quotes the strings that YAML 1.1 or 1.2 would parse as a number, a boolean or null."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _register_decimal_numbers() -> None:
    for type_name, pattern in _NUMBER_PATTERNS.items():
        signed_pattern = re.compile(rf"[-+]?{pattern}$")
        for resolver_class in (_Resolver, _Dumper):
            resolver_class.add_implicit_resolver(_TAG_PREFIX + type_name, signed_pattern, list("-+.0123456789"))
    _Loader.add_constructor(_TAG_PREFIX + "int", lambda loader, node: int(node.value))


_register_decimal_numbers()


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file that contains a YAML mapping. An empty file gives an empty dict."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} exceeds {MAX_BYTES:,} bytes, which is too large for a config.")
    document = copy.deepcopy(_parse_yaml_cached(content, str(path)))
    if not isinstance(document, dict | None):
        raise UserError(f"{path} should be a mapping of `key: value` lines, with a space after each colon.")
    return document or {}


def parse_yaml(text: str | bytes, location: str) -> Any:
    """Parse a YAML document. `location` identifies it in error messages."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _validate_nodes(root, location)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise UserError(_format_syntax_error(error, location)) from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{location} cannot be decoded as text ({error.reason}). Save it as UTF-8.") from error
    except RecursionError as error:
        raise UserError(f"{location} is nested more than {MAX_DEPTH} deep.") from error
    except ValueError as error:
        raise UserError(f"{location}: not valid YAML: {error}.") from error


_parse_yaml_cached = functools.lru_cache(parse_yaml)  # many rows of a grid have the same base file


def dump_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=False)


def _format_syntax_error(error: yaml.MarkedYAMLError, location: str) -> str:
    mark = error.problem_mark
    if mark:
        location += f", line {mark.line + 1}"
    problem = ", ".join(filter(None, [error.context, error.problem]))
    message = f"{location}: not valid YAML: {problem}."
    if mark and re.search("[\t\xa0]", mark.buffer or ""):
        message += "\nIt contains tabs or no-break spaces. Replace them with regular spaces."
    return message


def _validate_nodes(root: yaml.Node, location: str) -> None:
    """Validate all mapping keys, and enforce `MAX_DEPTH` and `MAX_NODES`, which aliases can exceed in a small file."""
    stack = [(root, 0)]
    for _ in range(MAX_NODES):
        if not stack:
            return
        node, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise UserError(f"{location} is nested more than {MAX_DEPTH} deep.")
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _normalize_keys(node, location)
            stack += [(value, depth + 1) for _, value in node.value]
        if len(stack) > MAX_NODES:
            break
    raise UserError(f"{location} contains more than {MAX_NODES:,} values, which is too many for a config.")


def _normalize_keys(mapping: yaml.MappingNode, location: str) -> None:
    """Tag every key as a string, since a row may be named `no` or `0.9`. Reject duplicate and non-scalar keys."""
    seen_keys = set()
    for key, _ in mapping.value:
        key_location = f"{location}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{key_location}: a key must be a string, not a {key.id}.")
        if key.tag == _TAG_PREFIX + "merge":
            continue
        if key.value in seen_keys:
            raise UserError(f"{key_location}: duplicate key {key.value!r}. Remove one of the two.")
        seen_keys.add(key.value)
        key.tag = _TAG_PREFIX + "str"
