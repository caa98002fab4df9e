"""trained_images.safetensors: the fingerprints of the images that a run and its parents were trained on."""

from pathlib import Path
from typing import NamedTuple

import safetensors.numpy

from ...datasets.splitting.seen import SeenImages
from ...storage.legacy import build_compatibility_metadata
from ...storage.run_directory import TRAINED_IMAGES_FILE, convert_read_errors, has_saved_weights
from ...utils.files import write_atomically

_KEY_PREFIXES = ("own", "inherited")  # of the stored tensors, in the order of the fields of TrainedImages
_ARRAY_NAMES = ("keys", "thumbnail_keys", "thumbnails")


class TrainedImages(NamedTuple):
    own: SeenImages
    inherited: SeenImages  # stored separately, since they determine the run's split even after its parents are deleted

    def save(self, directory: Path) -> None:
        arrays = {
            f"{prefix}.{name}": getattr(images, name)
            for prefix, images in zip(_KEY_PREFIXES, self, strict=True)
            for name in _ARRAY_NAMES
        }
        content = safetensors.numpy.save(arrays, build_compatibility_metadata(directory))
        write_atomically(directory / TRAINED_IMAGES_FILE, content)


def read_trained_images(directory: Path) -> TrainedImages | None:
    """Return None if `directory` has no such file, or no weights yet."""
    path = directory / TRAINED_IMAGES_FILE
    if not (path.exists() and has_saved_weights(directory)):
        return None
    with convert_read_errors(path, "Copy it again, or delete it to have it recomputed from the run's data."):
        arrays = safetensors.numpy.load_file(path)
        return TrainedImages(
            *(SeenImages(*(arrays[f"{prefix}.{name}"] for name in _ARRAY_NAMES)) for prefix in _KEY_PREFIXES)
        )
