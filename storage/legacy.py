"""Everything that is specific to runs stored by earlier releases. No other module distinguishes formats.

Format 1 was written by release 0.1.0, and format 2 since 0.2.0. Both releases hashed their code in ways of their own.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from .run_directory import CHECKPOINT_FILE, RESULT_FILE, TRAINED_IMAGES_FILE, has_saved_weights

# The size, mean and std that format 1 used for every deprecated timm name, such as `xception`.
DEPRECATED_NAME_INPUT = (224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

# The fields of `SplitRules` in release 0.2.0, whose split.csv has no `group` column.
FORMAT2_SPLIT_RULES = {"verifies_copies": False, "skips_single_group_classes": False, "detects_data_in_alpha": False}

# The list columns that release 0.2.0 took for groups, in lowercase and without punctuation.
_ID_SUFFIX = "(id|uid|uuid|instanceuid|no|nr|num|nbr|number|code|key|hash)"
_FORMAT2_GROUP_COLUMN = (
    f"(id)?(patient|subject|subj|participant|lesion|case|burst|group)(s|name|{_ID_SUFFIX})?|pid|(.*(patient|subject|"
    f"lesion)|person|individual|animal|donor|user|study|exam|scan|series|slide|specimen|video|sequence|seq){_ID_SUFFIX}"
)

# The current code digest of the unedited code of both releases.
_UNEDITED_CODE_DIGEST = "v1"

# Format 1's digests of its unedited code: one for each combination of loss and model type.
_FORMAT1_DIGESTS = frozenset(
    """
    7fccc0a2522772a8 62b0932fe8057c61 47f76a89fd94972e 2b6c0ab6b49d9c68 3883f7e6f7f3bb63 9de623ed3c977c29
    991b310c686c2b94 bbe0cf46f966c3d4 e69311f6af9bcfb5 d344e46fe1e021fa 864e5763482bae10 bee0e91091d78c2b
    ea192c12a67813a1 c6e1f16b1997ebdc 2d71dc84644eb0ac eed882e3a23be5e8 1fe5df63c21df044 5ce7ec751f72f748
    1b37aa4384877da2 c6de3b6347cd19d6 9cfb8f2e4611528a 767f64d7c290f897 4b645ec27af83738 8bfd8ee6e67a67bb
    """.split()  # noqa: SIM905
)

# Release 0.2.0 hashed the digests of the components that format 1 lacked, and a tag for each input rule that applied.
_COMPONENT_DIGESTS = {
    ("model", "resnet32_experts"): "ee126ac7747d79d8",
    ("augment", "flip"): "290625e5861edb4f",
    ("augment", "crop_flip_rotate"): "0b9274a6015d0432",
    ("augment", "resized_crop_flip"): "aa7d90de4498e4a6",
    ("augment", "simclr"): "1bc00ee415ecdd9e",
    ("method", "bcl"): "1c6097cdfd0a75ef",
    ("method", "proco"): "a4caefbca4c7da97",
    ("method", "glmc"): "d385a32e1b988752",
    ("method", "ride"): "93982a10cb2dac22",
    ("method", "mislas"): "84a80e61ed9755e3",
    ("method", "distill"): "78aa292cf0491f57",
}
_INPUT_RULE_TAGS = (
    "a transformer runs at data.size",
    "initial weights bring their mean and std",
    "an old name of timm's gets its weights' own input",
)


class Compatibility(NamedTuple):
    """The rules under which a stored run started, and must continue. The defaults are those of a new run."""

    # False: accept every list and directory layout that can be read, and split by position instead of by content.
    strict_data: bool = True
    # False: build a library model for its native input, regardless of `data.size` and `model.init_from`.
    adapts_input: bool = True


def get_compatibility(directory: Path | None) -> Compatibility:
    if directory is not None and _is_format1_run(directory):
        return Compatibility(strict_data=False, adapts_input=False)
    return Compatibility()


def build_compatibility_metadata(directory: Path) -> dict[str, str]:
    """Return the metadata of trained_images.safetensors, which preserves the format that a resumed run started in."""
    return {"longtail": json.dumps({"format1": _is_format1_run(directory)})}


def select_format2_group_columns(group_sources: Iterable[str]) -> tuple[str, ...] | str:
    """Return the `data.group_column` that names those of `group_sources` that release 0.2.0 also detected."""
    names = [name for name in group_sources if re.fullmatch(_FORMAT2_GROUP_COLUMN, re.sub(r"[\W_]", "", name.lower()))]
    return tuple(names) or "none"


def upgrade_digests(digests: Mapping[str, str], config: Mapping[str, Any]) -> dict[str, str]:
    """Return `digests` with the current code digest, if an earlier release's unedited code trained `config`."""
    code_digest = digests.get("code", "")
    is_unedited = not code_digest.startswith("v") and (
        code_digest in _FORMAT1_DIGESTS or code_digest in _list_format2_digests(config)
    )
    return {**digests, "code": _UNEDITED_CODE_DIGEST if is_unedited else code_digest}


def _is_format1_run(directory: Path) -> bool:
    try:
        if (directory / TRAINED_IMAGES_FILE).exists() and has_saved_weights(directory):
            return _read_metadata(directory / TRAINED_IMAGES_FILE)["format1"]
        if (directory / RESULT_FILE).exists():
            return json.loads((directory / RESULT_FILE).read_bytes())["format"] == 1
        return _read_metadata(directory / CHECKPOINT_FILE)["format"] == 1
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, RecursionError):
        return False  # The run is new, or a file is corrupt, which its own reader reports.


def _read_metadata(path: Path) -> dict[str, Any]:
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["longtail"])


def _list_format2_digests(config: Mapping[str, Any]) -> set[str]:
    """Return the code digests that the unedited release 0.2.0 could have given `config`, for any input rules."""
    model = config.get("model", {})
    components = [("model", model.get("name")), ("augment", config.get("data", {}).get("augment"))]
    parents = [model["init_from"]] if isinstance(model.get("init_from"), dict) else []
    for option in _iter_nested_dicts(config.get("method", {})):
        if "data" in option:
            parents.append(option)
        else:
            components.append(("method", option.get("name")))
    component_digests = {digest for component, digest in _COMPONENT_DIGESTS.items() if component in components}
    tag_sets = [tags for count in range(4) for tags in itertools.combinations(_INPUT_RULE_TAGS, count)]
    if model.get("pretrained") is None:  # only library models have this option, and input rules
        tag_sets = [()]
    return {
        _hash_strings({*component_digests, *parent_digests, *tags} - {_hash_strings([])})
        for parent_digests in itertools.product(*map(_list_format2_digests, parents))
        for tags in tag_sets
    }


def _iter_nested_dicts(method: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield `method`, the methods that it wraps, and the configs of their teachers."""
    yield method
    if "data" not in method:
        for option in method.values():
            if isinstance(option, dict):
                yield from _iter_nested_dicts(option)


def _hash_strings(strings: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(strings)).encode()).hexdigest()[:16]
