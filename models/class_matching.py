"""Transfers the rows of a saved head to a head with other classes, by class name."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

from ..utils.text import format_list
from .heads import CosineHead


def match_classes(saved_names: Sequence[str], class_names: Sequence[str]) -> dict[int, int]:
    """Map each label of `class_names` to the label of the same class in `saved_names`, if it has one.

    A name without an exact match may differ in case and Unicode normalization, provided that this is unambiguous.
    """
    exact_labels = {name: label for label, name in enumerate(saved_names)}
    matches = {label: exact_labels[name] for label, name in enumerate(class_names) if name in exact_labels}
    saved_labels = _index_unique_names(saved_names)
    for name, label in _index_unique_names(class_names).items():
        if name in saved_labels:
            matches.setdefault(label, saved_labels[name])
    return matches


def copy_class_rows(
    head: nn.Linear | CosineHead, saved_state: dict[str, Tensor], saved_class_count: int, matches: dict[int, int]
) -> dict[str, Tensor] | None:
    """Return a copy of the tensors of `head`, with the rows of `matches` taken from `saved_state`.

    `head` must have every key of `saved_state`. Return None if the shapes differ in more than the class count.
    """
    state = {key: tensor.clone() for key, tensor in head.state_dict().items() if key in saved_state}
    for key, tensor in state.items():
        saved = saved_state[key].to(tensor.dtype)
        # Only the weight of an nn.Linear has its classes first. An expert head's bias is (experts, 1, classes).
        axis = 0 if key == "weight" and not isinstance(head, CosineHead) else -1
        has_class_axis = saved.ndim == tensor.ndim > 0 and (
            (saved.shape[axis], tensor.shape[axis]) == (saved_class_count, head.out_features)
        )
        if has_class_axis and saved.select(axis, 0).shape == tensor.select(axis, 0).shape:
            tensor.movedim(axis, 0)[list(matches)] = saved.movedim(axis, 0)[list(matches.values())]
        elif key != "weight" and saved.shape == tensor.shape:  # shared by all classes, such as a temperature
            tensor.copy_(saved)
        else:
            return None
    return state


def describe_matches(saved_names: Sequence[str], class_names: Sequence[str], matches: dict[int, int]) -> str:
    """Return sentences that count the matched classes, and name the new and the removed ones."""
    matched_saved_labels = set(matches.values())
    new_names = [name for label, name in enumerate(class_names) if label not in matches]
    removed_names = [name for label, name in enumerate(saved_names) if label not in matched_saved_labels]
    sentences = [f"Head rows were matched by class name for {len(matches):,} of {len(class_names):,} classes."]
    if new_names:
        sentences.append(f"Initializing new rows for: {format_list(new_names, 10)}.")
    if removed_names:
        sentences.append(f"Dropping the rows of: {format_list(removed_names, 10)}.")
    return " ".join(sentences)


def _index_unique_names(names: Sequence[str]) -> dict[str, int]:
    """Map each normalized name that occurs once to its index."""
    normalized_names = [unicodedata.normalize("NFC", name).casefold() for name in names]
    counts = Counter(normalized_names)
    return {name: index for index, name in enumerate(normalized_names) if counts[name] == 1}
