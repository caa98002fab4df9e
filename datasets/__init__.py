"""Data sources, imbalanced subsets, augmentation and batching. The entry point is `data.load_data`.

The registries are `sources.SOURCES`, `augment.AUGMENTATIONS` and `mixing.MIXES`. The subpackages, in pipeline order:

custom/      Finds the files, classes and groups in a user's directories and list files.
images/      Decodes image files.
splitting/   Assigns images to the training, validation and test splits.
loader/      Produces the batches of an epoch on the device.
transforms/  Implements the batched random transforms that augmentations are composed of.
"""

from .data import Data, load_data
from .images.decoding import find_images, read_image
from .images.image_files import ImageFiles
from .sources import SOURCES, Source
from .splits import Split, Splits

__all__ = ["SOURCES", "Data", "ImageFiles", "Source", "Split", "Splits", "find_images", "load_data", "read_image"]
