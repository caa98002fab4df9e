"""The base class of all methods, and the types that a method takes and returns."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from ..datasets.views import Batch, View
from ..losses import Loss
from ..models import Classifier


class Network(Protocol):
    """A method's interface to the model. Images are (N, H, W, 3), uint8 or float, with values from 0 to 255."""

    model: Classifier

    @property
    def feature_size(self) -> int:
        """The feature dimension D."""

    def features(self, images: Tensor) -> Tensor:
        """Map images to float32 features (N, D)."""

    def head(self, features: Tensor) -> Tensor:
        """Map features to the outputs (N, C) that the loss takes."""

    def class_vectors(self) -> Tensor:
        """Return the head's weight as (C, D)."""

    def __call__(self, images: Tensor) -> Tensor:
        """Return `head(features(images))`."""


class Output(NamedTuple):
    logits: Tensor  # (N, C) for the first view; used for the training accuracy
    terms: dict[str, Tensor]  # scalars; their sum is minimized, and each is logged separately


class ParameterGroup(NamedTuple):
    parameters: Iterable[nn.Parameter]
    lr_factor: float = 1.0  # multiplies the schedule's learning rate
    weight_decay: float | None = None  # None means optim.weight_decay


class Method(nn.Module):
    """The base class of training methods. A subclass implements `forward`, and may override the other methods.

    The keyword-only parameters of its constructor are its options in a config. Its submodules, parameters and buffers
    are seeded, moved to the device, trained, checkpointed and saved. Only the model is evaluated and exported. A method
    receives the full batch, also under torchrun.
    """

    needs_trained_model: ClassVar[bool] = False  # True for a second stage, which requires model.init_from

    def __init__(self, network: Network, loss: Loss) -> None:
        super().__init__()
        self.network = network
        self.loss = loss  # The schedule updates its class weights before each epoch.

    def views(self, default_view: View) -> list[View]:
        """Return the views to load for each step. `default_view` has the configured augmentation and mix."""
        return [default_view]

    def parameter_groups(self) -> list[ParameterGroup]:
        """Return the parameter groups. A parameter uses the last group that contains it, and is frozen if none does."""
        return [ParameterGroup([parameter for parameter in self.parameters() if parameter.requires_grad])]

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        """Update per-epoch state, such as a ramped weight. `epoch` is 0-based, and all modules are in training mode."""

    def mix(self, *views: Batch) -> Sequence[Batch]:
        """Apply random on-device transforms once per step, so that both SAM passes and a teacher share the images."""
        return views

    # Computes the loss terms of a step. It takes one `Batch` argument for each view that `mix` returns.
    forward: Callable[..., Output]


# In a config, an option of this type is a run directory or another config. The method receives that run's frozen
# network, which returns logits without any margin or class prior.
Teacher = Annotated[Network, "teacher"]
# In a config, an option of this type is another method, such as `{name: bcl}`. It shares the network and the loss.
Student = Annotated[Method, "student"]
