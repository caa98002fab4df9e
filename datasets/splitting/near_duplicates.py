"""Finds near duplicates among thumbnails in O(n log n) time.

Three searches each propose a few neighbors per image and verify them. The first two use DCT coefficients, and find
small shifts, and flips or right-angle rotations. The third, in `alignment`, finds other rotations and crops.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..subsets import group_indices_by_class
from .alignment import compute_histograms, find_aligned_pairs, normalize
from .fingerprints import THUMBNAIL_SIZE

# Upper bounds for two shots of one scene, and for a copy. The distance of unrelated photos is about 1.
NEAR_DISTANCE, COPY_DISTANCE = 0.2, 0.03
ALIGNED_NEAR_DISTANCE, ALIGNED_COPY_DISTANCE = 0.15, 0.08  # the same for `find_aligned_pairs`
BLOCK_SIZE, ALIGNMENT_BLOCK_SIZE = 512, 4096  # all pairs are compared only within blocks
MIN_CLASS_SIZE = 10  # a smaller class may be a single burst
_MAX_ROUNDS = 6
# An edge between two images. `ratio` is their distance divided by its upper bound.
_EDGE_DTYPE = np.dtype([("pair", np.int64, 2), ("ratio", float), ("is_copy", bool)])


class _Search(NamedTuple):
    vectors: np.ndarray  # unit vectors, whose nearest neighbors are the candidates
    min_cosine: float
    compute_distances: Callable[[np.ndarray, np.ndarray], np.ndarray]
    max_distance: float


def find_near_duplicates(thumbnails: np.ndarray, labels: np.ndarray, aligns: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return index pairs (2, N) that connect near duplicates, and a mask of the pairs that are verified copies."""
    indices = np.flatnonzero(_has_contrast(thumbnails))
    if len(indices) < 2:
        return np.empty((2, 0), dtype=int), np.empty(0, dtype=bool)
    thumbnails, labels = thumbnails[indices], labels[indices]
    classes = [members for members in group_indices_by_class(labels, labels.max() + 1) if len(members) > 1]
    max_distances = _compute_max_distances(thumbnails, labels)
    edges, group_ids = np.empty(0, _EDGE_DTYPE), np.arange(len(labels))
    for search in _build_searches(thumbnails):
        within_classes = [block for members in classes for block in _build_blocks(search.vectors, members)]
        block_lists = within_classes, _build_blocks(search.vectors, np.arange(len(labels)))
        is_query = np.ones(len(labels), dtype=bool)
        for _ in range(_MAX_ROUNDS):  # each round joins every group that can still grow to its nearest neighbor
            pairs = np.hstack([_find_nearest(search, blocks, group_ids, is_query) for blocks in block_lists])
            pairs = np.array(np.divmod(np.unique(pairs.min(axis=0) * len(labels) + pairs.max(axis=0)), len(labels)))
            if not len(new_edges := _verify_pairs(search, thumbnails, pairs, max_distances[pairs].min(axis=0))):
                break
            edges = np.concatenate([edges, new_edges])
            group_ids = find_components(len(labels), edges["pair"].T)
            is_query = np.isin(group_ids, group_ids[new_edges["pair"]])
    edges = _prune_chains(edges, labels, keeps_copies=False)
    if aligns:
        edges = _prune_chains(
            _add_aligned_edges(edges, thumbnails, labels, max_distances, None), labels, keeps_copies=True
        )
    return indices[edges["pair"].T], edges["is_copy"]


def match_references(
    thumbnails: np.ndarray, labels: np.ndarray, references: np.ndarray, aligns: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the `thumbnails` with a verified copy, and with any near duplicate, among `references`."""
    is_copy, is_near = np.zeros((2, len(labels)), dtype=bool)
    references = references[_has_contrast(references)]
    if not (len(references) and len(indices := np.flatnonzero(_has_contrast(thumbnails)))):
        return is_copy, is_near
    images, labels = np.concatenate([thumbnails[indices], references]), labels[indices]
    is_query = np.arange(len(images)) < len(indices)
    max_distances = np.r_[_compute_max_distances(images[is_query], labels), [NEAR_DISTANCE] * len(references)]
    edges = np.empty(0, _EDGE_DTYPE)
    for search in _build_searches(images):
        pairs = _find_nearest(search, _build_blocks(search.vectors, np.arange(len(images))), is_query, is_query)
        edges = np.concatenate([edges, _verify_pairs(search, images, pairs, max_distances[pairs[0]])])
    is_near[indices[edges["pair"][:, 0]]] = True
    if aligns:
        labels = np.r_[labels, [labels.max() + 1] * len(references)]
        edges = _add_aligned_edges(edges, images, labels, max_distances, is_query)
    is_copy[indices[edges["pair"][edges["is_copy"]].min(axis=1)]] = True
    return is_copy, is_near | is_copy


def find_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the smallest node of each node's connected component, for `count` nodes and the edges `pairs` (2, N)."""
    if np.array_equal(*pairs):  # saves the import
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(pairs.shape[1], dtype=bool), tuple(pairs)), shape=(count, count))
    _, components = csgraph.connected_components(graph, directed=False)
    return np.unique(components, return_index=True)[1][components]


def _add_aligned_edges(
    edges: np.ndarray,
    thumbnails: np.ndarray,
    labels: np.ndarray,
    max_distances: np.ndarray,
    is_query: np.ndarray | None,
) -> np.ndarray:
    """Add the edges that `find_aligned_pairs` finds. With `is_query`, each joins a query and another image."""
    is_small, sizes, start = len(labels) <= ALIGNMENT_BLOCK_SIZE, np.bincount(labels), len(edges)
    # A large dataset is searched by class. Small classes are pooled, since a baseline needs unrelated candidates.
    pool_ids = (sizes.cumsum() - sizes)[labels] // 256 * (not is_small and is_query is None)
    pools = [members for members in group_indices_by_class(pool_ids, pool_ids.max() + 1) if len(members)]
    max_baselines = np.minimum(8 * max_distances, 0.6)
    for round_index in range(_MAX_ROUNDS):
        candidate_count = 16 if round_index else 32 if is_small else 8
        copy_ids, next_pools, edge_lists = _get_copy_ids(edges, len(labels)), [], [edges]
        group_ids = copy_ids if is_query is None else is_query
        for members in pools:
            new_copy_count = 0
            for block, histograms in _iter_histogram_blocks(thumbnails, members, round_index):
                arrays = thumbnails[block], histograms, group_ids[block], max_baselines[block]
                pairs, distances = find_aligned_pairs(*arrays, candidate_count)
                is_copy = distances < ALIGNED_COPY_DISTANCE
                edge_lists.append(_build_edges(thumbnails, block[pairs], distances / ALIGNED_NEAR_DISTANCE, is_copy))
                new_copy_count += np.not_equal(*copy_ids[block[pairs[:, is_copy]]]).sum()
            # A pool that yields many copies is searched again, with other histograms and blocks.
            min_yield = 0.005 if round_index or is_small else 0.2 if len(members) <= ALIGNMENT_BLOCK_SIZE else 0.05
            if new_copy_count > min_yield * len(members):
                next_pools.append(members)
        edges, pools = np.concatenate(edge_lists), next_pools

    # Copies are far closer than any other pair. A class without that gap, such as drawn shapes, is merely homogeneous.
    pairs = edges["pair"][start:]
    ambiguous = np.unique(pairs[np.not_equal(*_get_copy_ids(edges, len(labels))[pairs.T])])
    has_gap = np.bincount(labels[ambiguous], minlength=len(sizes)) <= sizes / 10 + 2
    edges["is_copy"][start:] &= has_gap[labels[pairs]].all(axis=1)
    return edges


def _get_copy_ids(edges: np.ndarray, count: int) -> np.ndarray:
    return find_components(count, edges["pair"][edges["is_copy"]].T)


def _verify_pairs(search: _Search, thumbnails: np.ndarray, pairs: np.ndarray, max_distances: np.ndarray) -> np.ndarray:
    distances = _compute_pair_distances(search.compute_distances, thumbnails, pairs)
    is_copy = distances < max_distances * COPY_DISTANCE / NEAR_DISTANCE
    return _build_edges(thumbnails, pairs, distances / max_distances.clip(max=search.max_distance), is_copy)


def _build_edges(thumbnails: np.ndarray, pairs: np.ndarray, ratios: np.ndarray, is_copy: np.ndarray) -> np.ndarray:
    is_verifiable = np.ptp(thumbnails[pairs], axis=(2, 3)).min(axis=0) > 8  # else rounding dominates the distance
    edges = np.empty(len(ratios), _EDGE_DTYPE)
    edges["pair"], edges["ratio"], edges["is_copy"] = pairs.T, ratios, is_copy & is_verifiable
    return edges[ratios < 1]


def _prune_chains(edges: np.ndarray, labels: np.ndarray, keeps_copies: bool) -> np.ndarray:
    """Remove the weakest edges of each component that contains more than half of a class, until none does.

    With `keeps_copies`, up to half of the classes may consist of copies, as rare classes do after augmentation.
    """
    class_sizes, max_ratio = np.bincount(labels), 1.0
    while True:
        group_ids = find_components(len(labels), edges["pair"].T)
        _, cells, sizes = np.unique(group_ids * len(class_sizes) + labels, return_inverse=True, return_counts=True)
        is_oversized = (sizes[cells] >= MIN_CLASS_SIZE) & (sizes[cells] > class_sizes[labels] / 2)
        keeps_copies &= len(np.unique(labels[is_oversized])) <= len(class_sizes) / 2
        is_in_chain = np.isin(group_ids[edges["pair"][:, 0]], group_ids[is_oversized])
        is_in_chain &= ~(edges["is_copy"] & keeps_copies)
        if not is_in_chain.any():
            return edges
        max_ratio = max_ratio / 2 if max_ratio > 0.001 else -np.inf
        edges["is_copy"] &= ~is_in_chain
        edges = edges[~is_in_chain | (edges["ratio"] < max_ratio)]


def _compute_max_distances(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's `NEAR_DISTANCE`, reduced in a class whose images are all similar, such as digits."""
    classes = group_indices_by_class(labels, labels.max() + 1)
    samples = [members[:32] for members in classes if len(members) > 1]
    typical_distances = np.ones(len(classes))
    if samples:
        pairs = np.hstack([[members, np.roll(members, len(members) // 2)] for members in samples])
        distances = _compute_pair_distances(_compute_distances, thumbnails, pairs)
        typical_distances[:] = np.quantile(distances, 0.75)  # for classes that are too small to estimate their own
        for members, values in zip(samples, np.split(distances, np.cumsum(list(map(len, samples)))), strict=False):
            if len(members) >= MIN_CLASS_SIZE:
                typical_distances[labels[members[0]]] = np.sort(values)[len(values) * 3 // 4]
    return (NEAR_DISTANCE * typical_distances.clip(1e-6, 1) ** 2)[labels]


def _compute_pair_distances(
    compute_distances: Callable[[np.ndarray, np.ndarray], np.ndarray], thumbnails: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    chunks = (thumbnails[pairs[:, start : start + 128]] for start in range(0, pairs.shape[1], 128))
    return np.concatenate([np.empty(0, np.float32), *(compute_distances(*chunk) for chunk in chunks)])


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the relative gradient energy of each pair's difference, after one Lucas-Kanade step of a similarity."""
    rows = (images.reshape(len(images), -1).astype(np.float32) for images in (first, second))
    first, second = (normalize(row - row.mean(axis=1, keepdims=True)).reshape(second.shape) for row in rows)
    x = np.linspace(-1, 1, THUMBNAIL_SIZE, dtype=np.float32)
    y = x[:, None]
    dy, dx = np.gradient((first + second) / 2, axis=(1, 2))
    jacobian = np.stack([dx, dy, dx * x + dy * y, dx * y - dy * x], axis=1).reshape(len(first), 4, -1)
    difference = (first - second).reshape(len(first), -1, 1)
    hessian = jacobian @ jacobian.transpose(0, 2, 1) + np.eye(4, dtype=np.float32) / 10_000
    step = np.linalg.solve(hessian, jacobian @ difference).clip(-1.5, 1.5)  # in thumbnail pixels
    residual = (difference - jacobian.transpose(0, 2, 1) @ step).reshape(first.shape)
    residual_energy, first_energy, second_energy = (
        sum(np.einsum("nij,nij->n", gradient, gradient) for gradient in (np.diff(images, axis=1), np.diff(images)))
        for images in (residual, first, second)
    )
    return np.asarray(residual_energy / (first_energy + second_energy))


def _compute_dihedral_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Apply `_compute_distances` to the flip or right-angle rotation of `second` that correlates best with `first`."""
    variants = np.array([np.rot90(images, k, (1, 2)) for images in (second, second.swapaxes(1, 2)) for k in range(4)])
    best_indices = np.einsum("nij,vnij->vn", first, variants, dtype=np.int64).argmax(axis=0)
    return _compute_distances(first, variants[best_indices, np.arange(len(first))])


def _build_searches(thumbnails: np.ndarray) -> tuple[_Search, _Search]:
    """Use the 8 × 8 lowest DCT coefficients. The lowest of those get less weight, since most photos share them."""
    frequencies = np.arange(8)
    basis = normalize(np.cos(np.pi * frequencies[:, None] * (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE))
    weights = np.kron(basis, basis) * np.hypot(frequencies[:, None], frequencies).reshape(-1, 1) ** 0.75
    vectors = normalize(thumbnails.reshape(len(thumbnails), -1) @ weights.T.astype(np.float32))
    # A flip changes only the signs of the coefficients, and a right-angle rotation also transposes them.
    magnitudes = np.abs(vectors).reshape(-1, 8, 8)
    invariants = normalize((magnitudes + magnitudes.transpose(0, 2, 1))[:, *np.triu_indices(8)])
    upright_search = _Search(vectors, 0.6, _compute_distances, NEAR_DISTANCE)
    return upright_search, _Search(invariants, 0.99, _compute_dihedral_distances, COPY_DISTANCE)


def _find_nearest(search: _Search, blocks: list[np.ndarray], group_ids: np.ndarray, is_query: np.ndarray) -> np.ndarray:
    """Return index pairs (2, N) of each query and its nearest neighbor from another group, in any of its blocks."""
    best_cosines, neighbors = np.full(len(is_query), search.min_cosine, np.float32), np.full(len(is_query), -1)
    for block in blocks:
        if len(rows := block[is_query[block]]):
            cosines = search.vectors[rows] @ search.vectors[block].T
            cosines[group_ids[rows, None] == group_ids[block]] = -1
            columns = cosines.argmax(axis=1)
            max_cosines = cosines[np.arange(len(rows)), columns]
            is_better = max_cosines > best_cosines[rows]
            best_cosines[rows[is_better]], neighbors[rows[is_better]] = (
                max_cosines[is_better],
                block[columns[is_better]],
            )
    return np.stack([np.arange(len(neighbors)), neighbors])[:, neighbors >= 0]


def _build_blocks(vectors: np.ndarray, members: np.ndarray) -> list[np.ndarray]:
    """Return blocks of `members` that tend to contain similar vectors: the leaves of four random projection trees."""
    if len(members) <= 4 * BLOCK_SIZE:
        return [members]
    directions = np.random.RandomState(0).randn(4, 32, vectors.shape[1]).astype(np.float32)
    trees = directions[:, : (len(members) // BLOCK_SIZE).bit_length() + 1] @ vectors[members].T
    return [members[leaf] for tree in trees for leaf in _iter_leaves(np.arange(len(members)), tree, BLOCK_SIZE)]


def _iter_histogram_blocks(thumbnails: np.ndarray, members: np.ndarray, seed: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the indices and histograms of each leaf of a random projection tree."""
    histograms = compute_histograms(thumbnails[members], is_relative=seed % 2 == 0)
    directions = np.random.RandomState(seed).randn(32, histograms.shape[1]).astype(np.float32)
    centered = histograms - histograms.mean(axis=0)
    projections = directions @ centered.T @ centered @ centered.T  # favors directions of high variance
    for leaf in _iter_leaves(np.arange(len(members)), projections, ALIGNMENT_BLOCK_SIZE):
        yield members[leaf], histograms[leaf]


def _iter_leaves(indices: np.ndarray, projections: np.ndarray, max_size: int) -> Iterator[np.ndarray]:
    if len(indices) <= max_size:
        yield indices
    else:
        for half in np.array_split(indices[np.argsort(projections[0, indices], kind="stable")], 2):
            yield from _iter_leaves(half, projections[1:], max_size)


def _has_contrast(thumbnails: np.ndarray) -> np.ndarray:
    return np.ptp(thumbnails, axis=(1, 2)) > 2
