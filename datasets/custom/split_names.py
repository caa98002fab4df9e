"""Recognizes the names of splits in directory names, file names and cells."""

import re

SPLIT_PATTERNS = {"train": "training|train", "val": "validation|valid|val", "test": "testing|test"}
SPLIT_BY_ALIAS = {alias: split for split, pattern in SPLIT_PATTERNS.items() for alias in pattern.split("|")}

_PREFIX = "(.*([^a-z]|(?-i:[a-z](?=[A-Z]))))?"
_SUFFIX = "(([^a-z]|(?-i:[A-Z][a-z])|set|data|images).*)?"
_AFFIXED_NAMES = {split: re.compile(f"(?i){_PREFIX}({pattern}){_SUFFIX}") for split, pattern in SPLIT_PATTERNS.items()}
# These two select candidates for an error or a note, never a split, so they may match too much.
_TRAINING_HINT = re.compile(r"(?<!s)train|\btrn\b")
_EVALUATION_HINT = re.compile(r"(?<!la)(?<!in)test|h[eo]ld ?out|\b(eval|valid)|\b(tst|val|dev|pred)(set|list|data)?\b")


def parse_split_name(name: str) -> str | None:
    """Return the split of a name such as `valid`, `seg_train`, `train2017` or `TestSet`."""
    return next((split for split, pattern in _AFFIXED_NAMES.items() if pattern.fullmatch(name)), None)


def has_training_hint(name: str) -> bool:
    """Return whether a name such as `mytrain` or `trn` may denote the training split."""
    return bool(_TRAINING_HINT.search(_normalize_separators(name)))


def has_evaluation_hint(name: str) -> bool:
    """Return whether a name such as `PublicTest`, `eval_data` or `held-out` may denote a test or validation split."""
    return bool(_EVALUATION_HINT.search(_normalize_separators(name)))


def _normalize_separators(name: str) -> str:
    return re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
