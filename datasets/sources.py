"""The registry of data sources (`data.name`). To add one, write a function that returns `Splits` and register it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .cifar import CIFAR10, CIFAR100, CIFAR_MEAN, CIFAR_STD
from .custom.reader import read_directories, read_lists
from .digits import read_digits
from .npz import read_npz
from .options import DataOptions
from .splits import Splits

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # per-channel mean and standard deviation


@dataclass(frozen=True)
class Source:
    """The reader of a dataset, and the config defaults for it."""

    read: Callable[..., Splits]  # called as read(root[, size][, options])
    augment: str = "crop_flip"
    imbalance: str = "none"
    public: bool = False  # The content does not depend on the root, and the published splits are used unchanged.
    resizes: bool = False  # `read` takes the image size.
    statistics: Statistics | None = None  # conventional values, used instead of those of the training images
    has_options: bool = False  # `read` takes `DataOptions`.

    def read_splits(self, root: Path, size: int | None, options: DataOptions) -> Splits:
        """Call `read` with the arguments that it accepts."""
        arguments: list[object] = [root]
        if self.resizes:
            arguments.append(size)
        if self.has_options:
            arguments.append(options)
        return self.read(*arguments)


SOURCES = {
    "cifar10": Source(CIFAR10.read, imbalance="exp", public=True, statistics=(CIFAR_MEAN, CIFAR_STD)),
    "cifar100": Source(CIFAR100.read, imbalance="exp", public=True, statistics=(CIFAR_MEAN, CIFAR_STD)),
    "digits": Source(read_digits, augment="none", imbalance="exp", public=True),
    "npz": Source(read_npz),
    "folder": Source(read_directories, resizes=True, has_options=True),
    "list": Source(read_lists, resizes=True, has_options=True),
}
