"""Test helpers that write small image files and list files, and inspect the resulting splits."""

import zlib

import numpy as np
from PIL import Image, ImageEnhance


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.ascontiguousarray(pixels))
    image.save(path, **options)
    return path


def write_noise_images(directory, side=8, **counts):
    """Write random images as directory/<class>/<k>.png, each seeded by the last three components of its path."""
    paths = [directory / name / f"{k}.png" for name, count in counts.items() for k in range(count)]
    for path in paths:
        rng = np.random.RandomState(zlib.crc32("/".join(path.parts[-3:]).encode()))
        save_image(path, rng.randint(0, 256, (side, side, 3), np.uint8))
    return paths


def generate_burst(scene, count, side=64):
    """Yield `count` near-duplicates of a smooth image seeded by `scene`, with random shifts and brightness."""
    rng = np.random.RandomState(scene)
    canvas = Image.fromarray(rng.randint(0, 256, (6, 6, 3), np.uint8)).resize((side + 4,) * 2, Image.BICUBIC)
    for left, top in rng.randint(0, 5, (count, 2)).tolist():
        frame = canvas.crop((left, top, left + side, top + side))
        yield ImageEnhance.Brightness(frame).enhance(rng.uniform(0.9, 1.1))


def generate_variants(scene, count, size=(48, 48), seed=0):
    """Yield `count` copies of a smooth image seeded by `scene`, each rotated by up to 15° and cropped to 80 to 100%."""
    source = Image.fromarray(np.random.RandomState(scene).randint(0, 256, (8, 8, 3), np.uint8)).resize(size)
    rng = np.random.RandomState([scene, seed])
    for _ in range(count):
        side = rng.uniform(0.8, 1)
        corner = rng.uniform(0, 1 - side, 2)
        box = tuple(np.r_[corner * size, (corner + side) * size])
        yield source.rotate(rng.uniform(-15, 15), Image.BILINEAR).resize(size, box=box)


def write_table(file, header, rows):
    file.write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
    return file


def get_list_row(image):
    """Return "path,label" for an image from `write_noise_images`, relative to the parent of its `directory`."""
    return f"{'/'.join(image.parts[-3:])},{image.parent.name}"


def get_split_by_path(data):
    """Return the name of the split of each image path."""
    splits = {"train": data.train, "val": data.val, "test": data.test}
    return {path: name for name, split in splits.items() if split is not None for path in split.paths}


def are_groups_intact(data, get_group):
    """Return True if all paths with the same `get_group(path)` are in the same split."""
    pairs = {(get_group(path), split) for path, split in get_split_by_path(data).items()}
    return len(pairs) == len(dict(pairs))
