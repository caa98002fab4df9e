"""Look up and build models of torchvision, timm and the Hugging Face Hub. Each library is imported on first use."""

import json
import math
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..utils.errors import InputError
from ..utils.text import format_suggestion
from .classifier import InputSpec

Size = tuple[int, int]  # height, width

HUB_PREFIX = "hf-hub:"
# Maps a token of a Hub repository name to timm's spelling. An empty string drops the token.
_TIMM_TOKENS = {"registers": "reg", "with": ""}


class HeadlessNetwork(NamedTuple):
    """A library's network with its classifier removed."""

    network: nn.Module
    feature_size: int
    head_names: tuple[str, ...]  # the module names of the removed layers


class TorchvisionModel:
    """A torchvision architecture with an optional weights tag: `resnet50` or `resnet50.imagenet1k_v1`."""

    # These end in a convolution, or have auxiliary heads that torchvision adds and removes with the weights.
    UNSUPPORTED = ("googlenet", "inception_v3", "squeezenet1_0", "squeezenet1_1")
    has_old_name = False

    def __init__(self, name: str) -> None:
        from torchvision import models

        self.name, _, tag = name.partition(".")
        tag = tag or "default"
        if self.name in self.UNSUPPORTED:
            raise InputError(f"torchvision/{self.name} has no single linear head to replace. Use a timm model.")
        supported_names = [name for name in models.list_models(models) if name not in self.UNSUPPORTED]
        _validate_name(self.name, supported_names, "torchvision has no classifier")
        weights_by_tag = {key.lower(): value for key, value in models.get_model_weights(self.name).__members__.items()}
        _validate_name(tag, weights_by_tag, f"torchvision/{self.name} has no weights")
        self.weights = weights_by_tag[tag]

        transform = self.weights.transforms()
        crop_size = transform.crop_size[0]
        self.input_spec = InputSpec(
            crop_size,
            tuple(transform.mean),
            tuple(transform.std),
            crop_fraction=crop_size / transform.resize_size[0],
            interpolation=transform.interpolation.value,
        )
        self.is_vit = self.name.startswith("vit_")
        self.fixed_size = self.is_vit or self.name.startswith("maxvit_")

    def round_size(self, size: Size) -> Size:
        """Return the supported input size nearest to `size`. This applies only if `fixed_size` is true."""
        if not self.is_vit:
            return self.input_spec.size, self.input_spec.size
        patch_size = int(self.name.rpartition("_")[2])
        side = _round_up(max(size), patch_size)
        return side, side

    def build_network(self, pretrained: bool, download: bool, size: Size | None) -> HeadlessNetwork:
        """Build the network. In torchvision, only the input size depends on the weights, and it is set explicitly."""
        from torchvision import models

        weights = self.weights if pretrained and download else None
        if self.is_vit:
            # torchvision loads ViT weights only at their native size.
            network = models.get_model(self.name, image_size=size[0] if size else self.input_spec.size)
            if weights:
                network.load_state_dict(self.adapt_state_dict(weights.get_state_dict(check_hash=True), network))
        else:
            network = models.get_model(self.name, weights=weights)
        linear_layers = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
        head_name, head = linear_layers[-1]
        network.set_submodule(head_name, nn.Identity())
        return HeadlessNetwork(network, head.in_features, (head_name,))

    def adapt_state_dict(self, state: dict[str, Tensor], network: Any) -> dict[str, Tensor]:
        """Resize the position embeddings in `state` to the input size of `network`."""
        from torchvision.models.vision_transformer import interpolate_embeddings

        if not self.is_vit:
            return state
        return interpolate_embeddings(network.image_size, network.patch_size, OrderedDict(state))


class TimmModel:
    """A timm architecture with an optional weights tag (`resnet18.a1_in1k`), or `hf-hub:OWNER/NAME`."""

    # The fixed-size families whose weights timm can resize, by module name. The input height and width must be
    # multiples of the value. None means the model's patch size.
    SIZE_MULTIPLES: ClassVar[dict[str, int | None]] = {
        "beit": None,
        "deit": None,
        "eva": None,
        "maxxvit": 32,
        "mvitv2": 32,
        "pit": 16,
        "swin_transformer": 4,
        "swin_transformer_v2": 32,
        "swin_transformer_v2_cr": 32,
        "twins": 32,
        "vision_transformer": None,
        "vision_transformer_hybrid": None,
        "vision_transformer_relpos": None,
        "xcit": 16,
    }

    def __init__(self, name: str) -> None:
        try:
            import timm
        except ModuleNotFoundError as error:
            raise ImportError(f"The model {name!r} requires timm. Install it with: pip install timm") from error

        deprecated_names = timm.models.get_deprecated_models()
        self.has_old_name = name in deprecated_names
        # timm builds a model under a deprecated name, but registers its config only under the current name.
        self.name = deprecated_names.get(name) or name
        self.model_args: dict[str, Any] = {}
        self.config: Any
        if (repository := parse_hub_repository(name)) is not None:
            hub_config = _load_hub_config(repository)
            self.architecture = hub_config["architecture"]
            _validate_name(self.architecture, timm.list_models(), f"{name} requires a newer timm, with the model")
            self.model_args = hub_config.get("model_args") or {}
            values = hub_config.get("pretrained_cfg", hub_config)
            keys = ("input_size", "mean", "std", "crop_pct", "interpolation", "fixed_input_size", "classifier")
            self.config = timm.models.PretrainedCfg(**{key: values[key] for key in keys if key in values})
        else:
            self.architecture, _, tag = self.name.partition(".")
            if not timm.is_model(self.architecture):
                _validate_name(self.architecture, timm.list_models(), "timm has no model")
            if tag:
                _validate_name(
                    self.name, timm.models.get_arch_pretrained_cfgs(self.architecture), "timm has no weights"
                )
            self.config = timm.get_pretrained_cfg(self.name) or timm.models.PretrainedCfg()

        self.input_spec = InputSpec(
            self.config.input_size[-1],
            tuple(self.config.mean),
            tuple(self.config.std),
            crop_fraction=min(self.config.crop_pct or 1.0, 1.0),
            interpolation=self.config.interpolation,
        )
        self.fixed_size = self.config.fixed_input_size
        self.module_name = timm.models.model_entrypoint(self.architecture).__module__

    def round_size(self, size: Size) -> Size:
        """Return the supported input size nearest to `size`. This applies only if `fixed_size` is true."""
        family = self.module_name.rpartition(".")[2]
        native_size = self.input_spec.size, self.input_spec.size
        if size == native_size or family not in self.SIZE_MULTIPLES:
            return native_size
        if multiple := self.SIZE_MULTIPLES[family]:
            min_side = 64 if multiple == 32 else 32  # These families downsample by a factor of 32.
            side = max(_round_up(max(size), multiple), min_side)
            return side, side
        with torch.device("meta"):  # Build the layers without allocating their weights.
            network = self._create_network(pretrained=False, download=False, size=None)
        patch_size = self.input_spec.size // network.patch_embed.grid_size[0]
        return _round_up(size[0], patch_size), _round_up(size[1], patch_size)

    def build_network(self, pretrained: bool, download: bool, size: Size | None) -> HeadlessNetwork:
        """Build the architecture that `pretrained` selects. Load the pretrained weights only if `download` is true."""
        network = self._create_network(pretrained, download, size)
        feature_size = getattr(network, "head_hidden_size", None) or network.num_features
        classifier = self.config.classifier or ()
        head_names = (classifier,) if isinstance(classifier, str) else tuple(classifier)
        return HeadlessNetwork(network, feature_size, head_names)

    def adapt_state_dict(self, state: dict[str, Tensor], network: Any) -> dict[str, Tensor]:
        """Rename and resize the tensors in `state` as timm does when it loads pretrained weights into `network`."""
        filter_function = getattr(sys.modules[self.module_name], "checkpoint_filter_fn", None)
        if filter_function is None:
            return state
        # timm resizes the position embeddings of FlexiViT and RADIO with other settings.
        if self.module_name.endswith(".vision_transformer") and ("flexi" in self.name or "radio" in self.name):
            return filter_function(state, network, interpolation="bilinear", antialias=False)
        return filter_function(state, network)

    def _create_network(self, pretrained: bool, download: bool, size: Size | None) -> Any:
        import timm

        name = self.name
        arguments: dict[str, Any] = {"num_classes": 0}
        if size:
            arguments["img_size"] = size[0] if size[0] == size[1] else size
        if parse_hub_repository(name) is not None and not (pretrained and download):
            # Given a Hub name, timm would request config.json again.
            name = self.architecture
            arguments = self.model_args | arguments | {"pretrained_cfg": self.config}
        with _skip_timm_weights() if pretrained and not download else nullcontext():
            return timm.create_model(name, pretrained=pretrained, **arguments)


LIBRARIES: dict[str, type[TorchvisionModel | TimmModel]] = {"torchvision": TorchvisionModel, "timm": TimmModel}


def find_library_model(name: str) -> TorchvisionModel | TimmModel:
    """Look up `LIBRARY/NAME` or `hf-hub:OWNER/NAME` without building the network or downloading its weights."""
    if (repository := parse_hub_repository(name)) is not None:
        # timm's registry describes the repositories of the `timm` account, so these need no request to the Hub.
        if not repository.lower().startswith("timm/") or "@" in repository:
            return TimmModel(HUB_PREFIX + repository)
        name = repository
    library, _, model_name = name.lower().partition("/")
    if library not in LIBRARIES:
        hint = format_suggestion(library, LIBRARIES) or _format_timm_suggestion(name)
        raise InputError(
            f"Unknown model library {library!r}.{hint}\n"
            f"Use timm/NAME, torchvision/NAME, or {HUB_PREFIX}OWNER/NAME for a timm model on the Hugging Face Hub."
        )
    return LIBRARIES[library](model_name)


def find_quick_gelu_variant(model: TimmModel) -> str | None:
    """Return timm's name for the weights of `model` with QuickGELU, if they need it and `model` is built with GELU.

    timm registers such weights twice, with one Hub repository: under the GELU architecture and under its variant.
    """
    import timm

    hub_repository = (parse_hub_repository(model.name) or "").partition("@")[0] or model.config.hf_hub_id
    if not hub_repository or "quickgelu" in model.architecture:
        return None
    names = timm.list_pretrained("*quickgelu*")
    return next((name for name in names if timm.get_pretrained_cfg_value(name, "hf_hub_id") == hub_repository), None)


def parse_hub_repository(name: str) -> str | None:
    """Return `OWNER/NAME` from `hf-hub:OWNER/NAME`, preserving its case. Return None for other names."""
    match = re.fullmatch(r"(?:timm/)?hf[-_]hub:(.*)", name, re.IGNORECASE)
    return match[1] if match else None


def summarize_error(error: Exception) -> str:
    """Return the first line of the message, or the exception's type if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _skip_timm_weights() -> Iterator[None]:
    """Make `timm.create_model(pretrained=True)` build the architecture without downloading or loading its weights.

    `pretrained=False` is not equivalent: `fbnetc_100`, for example, then gets a different batch norm epsilon. timm has
    no option for this, so the loader that its builder calls is replaced temporarily.
    """
    import timm

    builder: Any = sys.modules[timm.models.build_model_with_cfg.__module__]
    load_pretrained = builder.load_pretrained
    builder.load_pretrained = lambda *args, **kwargs: None
    try:
        yield
    finally:
        builder.load_pretrained = load_pretrained


def _load_hub_config(repository: str) -> dict[str, Any]:
    """Load the repository's `config.json`. Prefer the cached copy, so that a finished run loads offline."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository_id, _, revision = repository.partition("@")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository_id):
        raise InputError(f"{HUB_PREFIX}{repository} is not a valid Hugging Face Hub name. Use {HUB_PREFIX}OWNER/NAME.")
    try:
        path = try_to_load_from_cache(repository_id, "config.json", revision=revision or None)
        if not isinstance(path, str):
            path = hf_hub_download(repository_id, "config.json", revision=revision or None)
        config = json.loads(Path(path).read_bytes())
    except Exception as error:  # huggingface_hub and its HTTP client have no common exception type.
        raise InputError(
            f"Could not download config.json of {HUB_PREFIX}{repository}: {summarize_error(error)}\n"
            f"Check the name and the connection.{_format_timm_suggestion(repository_id)}"
        ) from error
    if not isinstance(config, dict) or "architecture" not in config:
        raise InputError(f"{HUB_PREFIX}{repository} is not a timm model.{_format_timm_suggestion(repository_id)}")
    return config


def _format_timm_suggestion(repository: str) -> str:
    """Return a sentence, with a leading space, that names timm's equivalent of `repository`, or an empty string."""
    try:
        import timm
    except ModuleNotFoundError:
        return " Most models on the Hugging Face Hub have an equivalent in timm: pip install timm"

    owner, _, model_name = repository.lower().partition("/")
    query = {_TIMM_TOKENS.get(token, token) for token in _split_tokens(model_name)} - {""}
    tokens_by_name = {name: set(_split_tokens(name)) for name in timm.list_pretrained()}
    matches = [name for name, tokens in tokens_by_name.items() if query and query <= tokens]
    # timm omits the default image size from the names of convolutional networks.
    if not matches and len(query) > 2:
        matches = [name for name, tokens in tokens_by_name.items() if query - {"224"} <= tokens]
    if not matches:
        return ""

    def rank_match(name: str) -> tuple[int, bool, bool]:
        """Prefer the architecture with the fewest tokens, then the owner's weights, then timm's default weights."""
        architecture, _, tag = name.partition(".")
        default_config: Any = timm.get_pretrained_cfg(architecture)
        return len(_split_tokens(architecture)), tag != owner, tag != default_config.tag

    return f" The closest timm model is {min(matches, key=rank_match)}. Use it as model.name."


def _split_tokens(name: str) -> list[str]:
    """Split `name` into runs of letters and of digits, so that `resnet-50` and `resnet50` have the same tokens."""
    return re.findall(r"[a-z]+|\d+", name)


def _validate_name(name: str, choices: Iterable[str], message_prefix: str) -> None:
    if name not in choices:
        raise InputError(f"{message_prefix} {name!r}.{format_suggestion(name, choices, always=True)}")


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
