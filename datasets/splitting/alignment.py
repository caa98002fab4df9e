"""Finds rotated, cropped and flipped copies among thumbnails.

Histograms propose candidates. A grid search over poses selects the best ones, and an affine alignment verifies them.
"""

import functools
from typing import NamedTuple

import numpy as np
from PIL import Image

from .fingerprints import THUMBNAIL_SIZE, get_resize_matrix

_RADIUS = 7.3  # in thumbnail pixels. Only this disk is compared, since a rotation fills the corners with a constant.
_MIN_SHARED_PIXELS = 60
_UPSAMPLING = 7  # a nearest-neighbor lookup in an upsampled thumbnail approximates Lanczos interpolation
# A [1, 2, 1] filter, which suppresses the aliasing of copies that were resampled at a low resolution.
_BLUR = (2 - np.abs(np.subtract.outer(range(THUMBNAIL_SIZE), range(THUMBNAIL_SIZE)))).clip(0).astype(np.float32)
_BLUR /= _BLUR.sum(axis=1, keepdims=True)
_CHUNK_SIZE = 64  # keeps the temporary arrays in the CPU cache


class _PoseGrid(NamedTuple):
    shift_weights: np.ndarray  # (pixels, 2 × shifts, features): the central patch of a thumbnail, also flipped
    rotation_weights: np.ndarray  # (pixels, rotations × scales, features)
    poses: np.ndarray  # (rotations × scales, 2 × shifts, 3, 3): maps the first image's coordinates to the second's


def find_aligned_pairs(
    thumbnails: np.ndarray,
    histograms: np.ndarray,
    group_ids: np.ndarray,
    max_baselines: np.ndarray,
    candidate_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return index pairs (2, N) of thumbnails with different `group_ids`, and their relative distances after alignment.

    A distance is divided by a baseline: the median distance of the image's candidates, up to `max_baselines`. Images
    that resemble many others, such as digits or objects on a plain background, must therefore match more closely.
    """
    grid, candidate_count = _build_pose_grid(), min(candidate_count, len(thumbnails))
    pixels = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    rotated = normalize(np.tensordot(pixels, grid.rotation_weights, 1))
    upright, chunks = rotated[:, rotated.shape[1] // 2].copy(), []
    for rows in np.array_split(np.arange(len(pixels)), len(pixels) * candidate_count // (16 * _CHUNK_SIZE) + 1):
        is_same_group, similarities = group_ids[rows, None] == group_ids, histograms[rows] @ histograms.T
        # Resizing changes the histogram of a fine texture, so the nearest unaligned patch is a candidate too.
        similarities[np.arange(len(rows)), np.where(is_same_group, -1, upright[rows] @ upright.T).argmax(axis=1)] = 1
        similarities[is_same_group] = -1
        candidates = np.argpartition(similarities, -candidate_count)[:, -candidate_count:]
        shifted = normalize(np.tensordot(pixels[rows], grid.shift_weights, 1))
        scores = rotated[candidates].reshape(len(rows), -1, shifted.shape[2]) @ shifted.transpose(0, 2, 1)
        scores = scores.reshape(*candidates.shape, -1)
        pose_indices = scores.argmax(axis=2, keepdims=True)
        chunks.append((candidates, pose_indices[..., 0], 1 - np.take_along_axis(scores, pose_indices, 2)[..., 0]))
    candidates, pose_indices, distances = map(np.concatenate, zip(*chunks, strict=True))

    distances[group_ids[:, None] == group_ids[candidates]] = 1
    baselines = np.minimum(np.median(distances, axis=1), max_baselines)
    ranks = distances.argsort(axis=1).argsort(axis=1)
    first, columns = np.nonzero((ranks <= candidate_count // 16) & (distances < 0.6 * baselines[:, None]))
    second, poses = candidates[first, columns], grid.poses.reshape(-1, 3, 3)[pose_indices[first, columns]]
    residuals = np.empty(len(first))
    for start in range(0, len(first), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        residuals[chunk] = _compute_residuals(thumbnails[first[chunk]], thumbnails[second[chunk]], poses[chunk])
    return np.stack([first, second]), residuals / np.minimum(baselines[first], baselines[second]).clip(1e-6)


def compute_histograms(thumbnails: np.ndarray, is_relative: bool) -> np.ndarray:
    """Return square-rooted joint histograms of intensity and gradient in the central 75%, as unit vectors.

    They are invariant to horizontal flips and, with `is_relative`, to brightness.
    """
    histograms = []
    for chunk in np.array_split(thumbnails, len(thumbnails) // _CHUNK_SIZE + 1):
        images = chunk.astype(np.float32)
        values, dy, dx = (a[:, 2:-2, 2:-2].reshape(len(a), -1) for a in (images, *np.gradient(images, axis=(1, 2))))
        mean = values.mean(axis=1, keepdims=True) + 10
        norm = np.sqrt(dx * dx + dy * dy) + mean / 10
        gradient_bins = _bin_softly(np.abs(dx) / norm, 3)[:, :, None] * _bin_softly((dy / norm + 1) / 2, 5)[:, None]
        intensity_bins = _bin_softly(values / (2 * mean if is_relative else 255), 12).transpose(0, 2, 1)
        histograms.append(gradient_bins.reshape(len(chunk), 15, -1) @ intensity_bins)
    return normalize(np.sqrt(np.concatenate(histograms).reshape(len(thumbnails), -1)))


def normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(np.einsum("...i,...i", vectors, vectors)), 1e-6)[..., None]


def _bin_softly(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the weights (N, bin_count, M) that interpolate `values` (N, M) in [0, 1] between adjacent bins."""
    positions = np.minimum(values, 1)[:, None] * (bin_count - 1)
    return np.maximum(1 - np.abs(positions - np.arange(bin_count, dtype=np.float32)[:, None]), 0)


def _compute_residuals(first: np.ndarray, second: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Refine `poses` (inverse compositional Lucas-Kanade), and return 1 - the correlation of the aligned gradients."""
    first, upsampled = _BLUR @ first @ _BLUR.T, _upsample_thumbnails(_BLUR @ second @ _BLUR.T)
    points = _get_points(THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    values, dy, dx = (array.reshape(len(first), 1, -1) for array in (first, *np.gradient(first, axis=(1, 2))))
    blurred = (_BLUR @ first @ _BLUR.T).reshape(values.shape)
    # The first six parameters are affine. The others model gain, blur and bias.
    jacobian = np.concatenate([dx * points, dy * points, values, blurred - values, np.ones_like(values)], axis=1)
    for _ in range(4):
        positions = poses[:, :2] @ points
        is_shared = (np.square(positions).sum(axis=1) < _RADIUS**2) & (np.hypot(*points[:2]) < _RADIUS)
        warped, masked = _sample_pixels(upsampled, positions), jacobian * is_shared[:, None]
        step = np.linalg.solve(masked @ jacobian.transpose(0, 2, 1) + np.eye(9), masked @ warped[..., None])
        step = (step / step[:, 6:7].clip(min=0.2)).clip(-2, 2).astype(np.float32)
        poses = poses - poses[:, :, :2] @ step[:, :6].reshape(-1, 2, 3)
    first = (values + step[:, 7:8] * (blurred - values)).reshape(first.shape)

    is_shared = is_shared.reshape(first.shape)
    mask = (is_shared[:, 1:, 1:] & is_shared[:, :-1, :-1] & is_shared[:, 1:, :-1] & is_shared[:, :-1, 1:])[:, None]
    gradients = []
    for images in first, warped.reshape(first.shape):
        diagonals = np.stack([images[:, 1:, 1:] - images[:, :-1, :-1], images[:, 1:, :-1] - images[:, :-1, 1:]], 1)
        # Compressing the magnitudes makes texture count, so that a shared outline or horizon does not suffice.
        magnitudes = np.linalg.norm(diagonals, axis=1, keepdims=True) * mask
        compressed = diagonals * mask / (magnitudes + 2 * magnitudes.mean(axis=(2, 3), keepdims=True) + 1e-3)
        gradients.append(normalize(compressed.reshape(len(first), -1)))
    return np.where(mask.sum(axis=(1, 2, 3)) < _MIN_SHARED_PIXELS, 1, 1 - (gradients[0] * gradients[1]).sum(axis=1))


@functools.cache
def _build_pose_grid() -> _PoseGrid:
    """Cover relative rotations of ±42°, scales of 0.78 to 1.28, and shifts of ±19% of the side."""

    def build_pose(degrees: float = 0, scale: float = 1, x: float = 0, y: float = 0, flip: int = 1) -> np.ndarray:
        cos, sin = scale * np.cos(np.radians(degrees)), scale * np.sin(np.radians(degrees))
        return np.array([[cos * flip, -sin, x], [sin * flip, cos, y], [0, 0, 1]], dtype=np.float32)

    offsets = [(1.2 * x, 1.2 * y) for x in range(-2, 3) for y in range(-2, 3) if abs(x * y) < 4]
    shifts = np.array([build_pose(x=x, y=y, flip=flip) for flip in (1, -1) for x, y in offsets])
    rotations = np.array([build_pose(degrees, scale) for scale in (0.85, 1, 1.18) for degrees in range(-36, 37, 12)])

    # The features are the low DCT coefficients of a windowed 12 × 12 patch, weighted by their frequency.
    points = _get_points(12, 11.2)
    window = np.clip(1.2 - np.square(points[:2] / 5.6).sum(axis=0), 0, 1)
    cosines = np.cos(np.pi * np.arange(7)[:, None] * (np.arange(12) + 0.5) / 12)
    frequencies = np.hypot(*np.mgrid[:7, :7]).ravel()
    basis = (normalize(np.kron(cosines, cosines)) * frequencies[:, None])[(frequencies > 0) & (frequencies < 5.9)]
    basis = (basis - np.average(basis, axis=1, weights=window)[:, None]) * window
    impulses = _upsample_thumbnails(np.eye(THUMBNAIL_SIZE**2).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    shift_weights, rotation_weights = (
        np.stack([_sample_pixels(impulses, pose[None, :2] @ points) @ basis.T for pose in poses], 1, dtype=np.float32)
        for poses in (shifts, rotations)
    )
    return _PoseGrid(shift_weights, rotation_weights, rotations[:, None] @ np.linalg.inv(shifts))


def _get_points(count: int, side: float) -> np.ndarray:
    """Return the homogeneous coordinates (3, count²) of a grid's cell centers. The origin is the image's center."""
    y, x = (np.mgrid[:count, :count].reshape(2, -1) - (count - 1) / 2) * side / count
    return np.stack([x, y, np.ones_like(x)]).astype(np.float32)


def _upsample_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    matrix = get_resize_matrix(THUMBNAIL_SIZE, THUMBNAIL_SIZE * _UPSAMPLING, Image.Resampling.LANCZOS)
    return matrix @ thumbnails.astype(np.float32) @ matrix.T


def _sample_pixels(upsampled: np.ndarray, positions: np.ndarray) -> np.ndarray:
    side = upsampled.shape[1]
    x, y = (positions * _UPSAMPLING + side / 2).clip(0, side - 1).astype(np.int32).transpose(1, 0, 2)
    return upsampled.take((np.arange(len(upsampled))[:, None] * side + y) * side + x)
