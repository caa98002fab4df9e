"""Lookup of models, methods, losses and mixes by the names that configs use."""

from collections.abc import Callable, Mapping
from typing import Any

from ...utils.errors import convert_to_user_error
from .options import get_options_schema, match_choice
from .schema import DEFERRED_SCHEDULES, get_source_keys

LOSS_ALIASES = {"logit_adjustment": "balanced_softmax"}


def find_component(section: str, name: object) -> tuple[str, Callable[..., Any]]:
    """Return the canonical name of a component and its class or function, or raise UserError."""
    # The registries import torch, which errors in the fixed sections should not have to wait for.
    from ...datasets.mixing import MIXES
    from ...losses import LOSSES
    from ...methods import METHODS
    from ...models import find_model, normalize_model_name

    if section == "model":
        with convert_to_user_error():
            return normalize_model_name(str(name)), find_model(str(name))
    registries: dict[str, Mapping[str, Callable[..., Any]]] = {
        "method": METHODS,
        "loss": LOSSES,
        "mix": {"none": _skip_mixing, **MIXES},
    }
    if section == "loss":
        name = LOSS_ALIASES.get(str(name).lower(), name)
    canonical_name = match_choice(name, registries[section], f"{section}.name")
    return canonical_name, registries[section][canonical_name]


def get_option_keys(section: str, name: object) -> list[str]:
    """Return the name-specific keys that `section` accepts when its `name` has this value, in lower case."""
    if section == "data":
        return get_source_keys(name)
    if section == "schedule":
        return ["start"] if str(name).lower() in DEFERRED_SCHEDULES else []
    _, component = find_component(section, name)
    return [key.lower() for key in get_options_schema(component).model_fields]


def _skip_mixing() -> None:
    """Represent `mix: none` as a component without options."""
