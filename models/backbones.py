"""A torchvision or timm network with a new classification head."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .batch_norm import list_batch_norms, register_single_value_hooks
from .classifier import Classifier
from .heads import HEADS, HeadType
from .libraries import Size, find_library_model, summarize_error

# The buffer that stores the input size of a fixed-size network, if it differs from the native size. The size cannot
# always be inferred from the weights: a rotary position embedding has none.
SIZE_KEY = "built_for"


class Backbone(Classifier):
    """The network `LIBRARY/NAME` with a new head.

    `pretrained` selects the architecture and its weights. With `download=False`, the architecture is the same, but the
    weights stay randomly initialized. The keys and shapes of the state dict depend on neither.

    Most transformers have a fixed input size, and images are resized to it. It is `size`, rounded up to a multiple of
    the patch size, if the library supports that. Otherwise, or if `size` is None, it is the weights' native size.

    With `freeze_batch_norm`, the running statistics are not updated. The affine parameters still train.
    """

    def __init__(
        self,
        name: str,
        num_classes: int,
        head: HeadType = "linear",
        size: Size | None = None,
        download: bool = True,
        *,
        pretrained: bool = True,
        freeze_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.name = name
        library_model = find_library_model(name)
        native_size = library_model.input_spec.size, library_model.input_spec.size
        self.fixed_size: Size | None = None
        if library_model.fixed_size:
            self.fixed_size = library_model.round_size((size[0], size[1])) if size else native_size
        custom_size = None if self.fixed_size == native_size else self.fixed_size

        try:
            network = library_model.build_network(pretrained, download, custom_size)
        except Exception as error:  # The libraries and their HTTP clients have no common exception type.
            if not (pretrained and download):
                raise
            raise OSError(
                f"Could not download the pretrained weights of {name}: {summarize_error(error)}\n"
                "Check the connection, or set model.init_from=FILE if you have the weights. "
                "To train from scratch, set model.pretrained=false."
            ) from error
        self.body, feature_size, self.replaced_head_names = network
        self.linear = HEADS[head](feature_size, num_classes)
        if custom_size:
            self.register_buffer(SIZE_KEY, torch.tensor(custom_size))
        self.interpolation = "bilinear"
        self.freeze_batch_norm = freeze_batch_norm
        register_single_value_hooks(self)
        self.train()

    def features(self, images: Tensor) -> Tensor:
        if self.fixed_size:
            images = _resize_images(images, self.fixed_size, self.interpolation)
        return self.body(images)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_batch_norm:
            for layer in list_batch_norms(self):
                layer.eval()
        return self

    def convert_state_dict(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the state dict of a `Backbone` or of the library's network, saved at any input size."""
        if has_backbone_keys(state):
            backbone_state = _select_prefix("body.", state)
            head_state = {key: tensor for key, tensor in state.items() if key.startswith("linear.")}
            if not _matches_network(backbone_state, self.body):
                backbone_state = self._adapt_state_dict(backbone_state)
        else:
            backbone_state, head_state = self._split_library_state(state)
            if not _matches_network(backbone_state, self.body):
                backbone_state, head_state = self._split_library_state(self._adapt_state_dict(state))
        size_state = {key: tensor for key, tensor in self.named_buffers(recurse=False) if key == SIZE_KEY}
        return {f"body.{key}": tensor for key, tensor in backbone_state.items()} | head_state | size_state

    def _split_library_state(self, state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Split the state dict of the library's network into the backbone's tensors and those of `linear`."""
        backbone_keys = self.body.state_dict().keys()
        # A head may have more layers than the one that the library names, such as `head.bn` before `head.linear`.
        head_roots = {name.partition(".")[0] for name in self.replaced_head_names}
        head_state = {
            key: tensor
            for key, tensor in state.items()
            if key.partition(".")[0] in head_roots and key not in backbone_keys
        }
        backbone_state = {key: tensor for key, tensor in state.items() if key not in head_state}
        linear_state = _select_prefix(f"{self.replaced_head_names[0]}.", head_state) if self.replaced_head_names else {}
        # One linear layer cannot replace several layers, such as the two heads of a distilled DeiT.
        if len(linear_state) < len(head_state):
            return backbone_state, {}
        return backbone_state, {f"linear.{key}": tensor for key, tensor in linear_state.items()}

    def _adapt_state_dict(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        # The library raises arbitrary exceptions for the weights of another model. `load_weights` reports the mismatch.
        with suppress(Exception):
            return find_library_model(self.name).adapt_state_dict(dict(state), self.body)
        return state


def has_fixed_input_size(constructor: Callable[..., Classifier]) -> bool:
    """Return whether `constructor`, a result of `find_model`, builds a network that resizes all images to one size."""
    if not (isinstance(constructor, partial) and constructor.func is Backbone):
        return False
    return bool(find_library_model(constructor.args[0]).fixed_size)


def has_backbone_keys(keys: Iterable[str]) -> bool:
    """Return whether `keys` come from the state dict of a `Backbone` and not of the library's network."""
    roots = {key.partition(".")[0] for key in keys}
    return "body" in roots and roots <= {"body", "linear", SIZE_KEY}  # timm's TResNet also has a submodule `body`.


@torch.fx.wrap  # Batch norm folding traces the model with torch.fx, which cannot trace a branch on a shape.
def _resize_images(images: Tensor, size: Size, mode: str) -> Tensor:
    return images if images.shape[2:] == size else F.interpolate(images, size, mode=mode)


def _select_prefix(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _matches_network(state: dict[str, Tensor], network: nn.Module) -> bool:
    expected = network.state_dict()
    return all(key in expected and expected[key].shape == tensor.shape for key, tensor in state.items())
