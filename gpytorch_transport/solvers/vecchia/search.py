"""Order points from coarse to fine, and find their nearest neighbors, with SciPy's ``KDTree`` on the CPU."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from ..._core.errors import NumericalError
from ..._core.modules import broadcast_shapes
from ..distributed import Shard

# Relative to the largest standard deviation of a column. Without jitter, rounding errors would break ties
# between distances, and a tree could not split duplicate points.
_RELATIVE_JITTER = 1e-7
# The earlier neighbors are searched in trees of growing prefixes of the order. This is their size ratio.
_TREE_GROWTH = 4 / 3
_QUERY_CHUNK_SIZE = 2**16
_MAX_SINGLE_THREADED_QUERIES = 1000
# A prediction takes its neighbors from several resolution levels. This is the ratio of their row counts.
_LEVEL_RATIO = 4
# In more dimensions an exact search is slow, so a neighbor may be up to twice as far as the true one. Only
# the columns whose standard deviation exceeds this fraction of the largest one are counted.
_MAX_EXACT_DIMENSIONS = 4
_MIN_RELATIVE_STD = 0.05


class _ResolutionLevel(NamedTuple):
    """The rows of one resolution, their tree, and the number of neighbors that a query takes from them."""

    rows: np.ndarray
    tree: scipy.spatial.KDTree
    neighbor_count: int


class SpatialIndex:
    """Finds nearest neighbors by Euclidean distance.

    Args:
        points: The ``n x d`` points.

    Raises:
        NumericalError: If a point is not finite.
    """

    @np.errstate(all="ignore")
    def __init__(self, points: np.ndarray) -> None:
        if not np.isfinite(points).all():
            raise NumericalError("The kernel's inputs, divided by its lengthscales, are not all finite.")
        self._center = points.mean(0)
        stds = points.std(0)
        relative_jitter = np.random.default_rng(0).uniform(-_RELATIVE_JITTER, _RELATIVE_JITTER, points.shape)
        self._points = points - self._center + relative_jitter * (stds.max() or 1.0)
        dimension_count = (stds > _MIN_RELATIVE_STD * stds.max()).sum()
        self._distance_tolerance = 1.0 if dimension_count > _MAX_EXACT_DIMENSIONS else 0.0
        self._level_cache: dict[tuple[int, float], list[_ResolutionLevel]] = {}

    @classmethod
    @np.errstate(all="ignore")
    def from_standardized_inputs(cls, x: Tensor) -> SpatialIndex:
        """Build the index of ``n x d`` inputs, with each column divided by its standard deviation."""
        points = x.detach().double().cpu().numpy()
        stds = points.std(0)
        return cls(points / np.where(stds > 0, stds, 1.0))

    @cached_property
    def leaf_order(self) -> np.ndarray:
        """The row indices in the order of a tree's leaves, in which consecutive points are close."""
        return scipy.spatial.KDTree(self._points, leafsize=4, compact_nodes=False).indices.copy()

    @cached_property
    def order(self) -> np.ndarray:
        """The row indices from coarse to fine, so that every prefix covers the points evenly.

        This is the bit-reversal permutation of :attr:`leaf_order`: its middle, its quartiles, and so on.
        """
        row_count = len(self.leaf_order)
        positions = np.arange(1, row_count + 1)
        reversed_bits = np.zeros(row_count, np.int64)
        for bit in range(row_count.bit_length()):
            reversed_bits = (reversed_bits << 1) | ((positions >> bit) & 1)
        return self.leaf_order[reversed_bits.argsort()]

    def find_earlier_neighbors(self, neighbor_count: int, order: np.ndarray, shard: Shard) -> np.ndarray:
        """Find the nearest neighbors of each row among the rows that precede it in ``order``.

        Returns:
            ``n x (neighbor_count + 1)`` indices: the neighbors of each row, and then the row itself. A row
            with too few predecessors is padded with its own index. The rows of other shards are zero.
        """
        row_count = len(order)
        points = self._points[order]
        groups = np.zeros((row_count, neighbor_count + 1), np.int64)
        # A rank is a position in `order`. Queries in leaf order visit the same nodes consecutively.
        ranks = order.argsort()[self.leaf_order[shard.get_row_slice(row_count)]]
        first_ranks = ranks[ranks <= neighbor_count, None]
        groups[order[first_ranks[:, 0]]] = order[np.minimum(np.arange(neighbor_count + 1), first_ranks)]

        start = neighbor_count + 1
        while start < row_count:
            stop = min(math.ceil(start * _TREE_GROWTH) + 4 * neighbor_count, row_count)
            tree = _build_tree(points[:stop])
            new_ranks = ranks[(ranks >= start) & (ranks < stop)]
            for pending in np.split(new_ranks, range(_QUERY_CHUNK_SIZE, len(new_ranks), _QUERY_CHUNK_SIZE)):
                groups[order[pending], -1] = order[pending]
                # The tree also contains later rows, so request more candidates until enough are earlier.
                candidate_count = math.ceil(neighbor_count * _TREE_GROWTH) + 2
                while len(pending):
                    candidates = self._query_tree(tree, points[pending], min(candidate_count, stop))
                    is_earlier = candidates < pending[:, None]
                    earlier_counts = is_earlier.cumsum(1)
                    is_complete = earlier_counts[:, -1] >= neighbor_count
                    keep_mask = is_earlier & (earlier_counts <= neighbor_count) & is_complete[:, None]
                    neighbors = order[candidates[keep_mask]].reshape(-1, neighbor_count)
                    groups[order[pending[is_complete]], :-1] = neighbors
                    pending = pending[~is_complete]
                    candidate_count *= 2
            start = stop
        return groups

    def find_multiscale_neighbors(
        self, points: np.ndarray, neighbor_count: int, coarse_fraction: float
    ) -> np.ndarray:
        """Find the nearest rows to each point at every resolution. The coarse ones span gaps in the data.

        Args:
            points: The ``t x d`` query points.
            neighbor_count: The number of neighbors from the finest level.
            coarse_fraction: The number from each coarser level, as a fraction of ``neighbor_count``.

        Returns:
            ``t x k`` row indices.
        """
        key = (neighbor_count, coarse_fraction)
        if key not in self._level_cache:
            self._level_cache[key] = self._build_levels(neighbor_count, coarse_fraction)
        points = points - self._center
        neighbors = [
            level.rows[self._query_tree(level.tree, points, level.neighbor_count)]
            for level in self._level_cache[key]
        ]
        return np.hstack(neighbors)

    def _build_levels(self, neighbor_count: int, coarse_fraction: float) -> list[_ResolutionLevel]:
        """Partition the rows into resolution levels, starting with the finest."""
        stops = [len(self.order)]
        while stops[-1] > 2 * neighbor_count:
            stops.append(stops[-1] // _LEVEL_RATIO)
        level_rows = [self.order[start:stop] for stop, start in pairwise([*stops, 0]) if stop]
        if len(level_rows) == 1:
            counts = [2 * neighbor_count]
        else:
            coarse_count = math.ceil(coarse_fraction * neighbor_count)
            counts = [neighbor_count, *[coarse_count] * (len(level_rows) - 1)]
        return [
            _ResolutionLevel(rows, _build_tree(self._points[rows]), min(count, len(rows)))
            for rows, count in zip(level_rows, counts, strict=False)
        ]

    def _query_tree(self, tree: scipy.spatial.KDTree, points: np.ndarray, neighbor_count: int) -> np.ndarray:
        workers = torch.get_num_threads() if len(points) > _MAX_SINGLE_THREADED_QUERIES else 1
        _, indices = tree.query(points, neighbor_count, eps=self._distance_tolerance, workers=workers)
        return indices.reshape(-1, neighbor_count)


class BatchedSpatialIndex:
    """One :class:`SpatialIndex` for each batch element, with tensors as arguments and results.

    Args:
        points: The ``... x n x d`` points.
    """

    def __init__(self, points: Tensor) -> None:
        self._device = points.device
        self._row_count = points.shape[-2]
        array = points.detach().cpu().numpy()
        self._indexes = np.empty(points.shape[:-2], object)
        for batch_index in np.ndindex(self._indexes.shape):
            self._indexes[batch_index] = SpatialIndex(array[batch_index])

    @property
    def first_order(self) -> np.ndarray:
        """The coarse-to-fine order of the first batch element."""
        return self._indexes.flat[0].order

    def find_earlier_neighbors(
        self, neighbor_count: int, shard: Shard, order: np.ndarray | None = None
    ) -> Tensor:
        """Apply :meth:`SpatialIndex.find_earlier_neighbors`, and combine the results of all shards.

        Args:
            neighbor_count: The number of neighbors ``k``, which is limited to ``n - 1``.
            shard: The rows that this process searches for.
            order: An order for all batch elements. By default each has its own coarse-to-fine order.

        Returns:
            ``... x n x (k + 1)`` indices.
        """
        neighbor_count = min(neighbor_count, self._row_count - 1)

        def find_neighbors(batch_index: tuple[int, ...]) -> np.ndarray:
            index = self._indexes[batch_index]
            return index.find_earlier_neighbors(
                neighbor_count, index.order if order is None else order, shard
            )

        groups = self._map_batch(find_neighbors, self._indexes.shape)
        shard.all_reduce(groups)
        return groups

    def find_multiscale_neighbors(
        self, points: Tensor, neighbor_count: int, coarse_fraction: float = 2 / 3
    ) -> Tensor:
        """Apply :meth:`SpatialIndex.find_multiscale_neighbors` to ``... x t x d`` points."""
        batch_shape = broadcast_shapes(self._indexes.shape, points.shape[:-2])
        indexes = np.broadcast_to(self._indexes, batch_shape)
        array = points.detach().expand(*batch_shape, -1, -1).cpu().numpy()

        def find_neighbors(batch_index: tuple[int, ...]) -> np.ndarray:
            index = indexes[batch_index]
            return index.find_multiscale_neighbors(array[batch_index], neighbor_count, coarse_fraction)

        return self._map_batch(find_neighbors, batch_shape)

    def _map_batch(
        self, function: Callable[[tuple[int, ...]], np.ndarray], batch_shape: tuple[int, ...]
    ) -> Tensor:
        results = [torch.from_numpy(function(batch_index)) for batch_index in np.ndindex(*batch_shape)]
        stacked = torch.stack(results).unflatten(0, batch_shape) if batch_shape else results[0]
        return stacked.to(self._device)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Gather the rows of ``... x n x d`` values at a ``... x b x k`` index, as ``... x b x k x d``."""
    if index.dim() == 2 or values.dim() == 2:
        return values[..., index, :]
    batch_shape = broadcast_shapes(values.shape[:-2], index.shape[:-2])
    grids = torch.meshgrid([torch.arange(size, device=index.device) for size in batch_shape], indexing="ij")
    batch_indices = [grid[..., None, None] for grid in grids]
    return values.expand(*batch_shape, -1, -1)[(*batch_indices, index)]


def _build_tree(points: np.ndarray) -> scipy.spatial.KDTree:
    return scipy.spatial.KDTree(points, balanced_tree=False, compact_nodes=False)
