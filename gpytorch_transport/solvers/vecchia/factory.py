"""Create nearest-neighbor solvers, and reuse their neighbor sets between training steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self, override

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor

from ...kernels.point_kernel import PointKernel
from ..approximate import ApproximateSolverFactory
from ..base import Solver
from ..distributed import Shard
from .search import BatchedSpatialIndex, SpatialIndex
from .solver import NeighborSolver

# The search is repeated once the pairwise distances of this many rows have been rescaled by factors that
# differ by more than this ratio.
_PROBE_ROW_COUNT = 48
_MAX_DISTORTION = 1.5
# The row subsets of a fit consist of patches of this many adjacent rows, to include short distances.
_PATCH_ROW_COUNT = 64


class NeighborSets(NamedTuple):
    """The result of one search, and what is needed to tell whether it is still valid.

    Attributes:
        earlier: ``... x n x (k + 1)`` indices of each row's nearest earlier rows, and then of itself.
        probe_inputs: A few of the training inputs.
        probe_distances: Their pairwise distances, in lengthscales.
        scaled_points: All the points, in lengthscales.
        surrounding: The indices of the rows around each row at every scale, or None until they are needed.
    """

    earlier: Tensor
    probe_inputs: Tensor
    probe_distances: Tensor
    scaled_points: Tensor
    surrounding: Tensor | None = None


@dataclass(eq=False)
class NeighborSolverFactory(ApproximateSolverFactory):
    """Creates a :class:`NeighborSolver`.

    Attributes:
        neighbor_count: The number of earlier rows on which each row is conditioned.
        neighbor_sets: The result of the last search, or None.
    """

    neighbor_count: int
    neighbor_sets: NeighborSets | None = None

    has_cache = True

    @override
    def order_rows(self, x: Tensor, generator: torch.Generator, scattered_count: int) -> Tensor:
        order = super().order_rows(x, generator, scattered_count)
        index = SpatialIndex.from_standardized_inputs(x.flatten(0, -2)[: len(order)])
        leaf_positions = torch.from_numpy(index.leaf_order).argsort()
        patch_ranks = order[leaf_positions // _PATCH_ROW_COUNT]
        return patch_ranks.index_fill(0, order[:scattered_count], -1).argsort(stable=True)

    @override
    def copy_without_cache(self) -> Self:
        return replace(self, neighbor_sets=None)

    def _create_approximate_solver(
        self, model: ExactGP, prior: MultivariateNormal, inputs: Sequence[Tensor], kwargs: dict, shard: Shard
    ) -> Solver:
        find_earlier = partial(self._find_earlier, model.train_inputs[0], shard)
        find_surrounding = partial(self._find_surrounding, model.train_inputs[0], shard)
        covariance = prior.lazy_covariance_matrix
        return NeighborSolver(covariance, find_earlier, find_surrounding, self.neighbor_count, shard)

    def _find_earlier(self, x: Tensor, shard: Shard, kernel: PointKernel, points: Tensor) -> Tensor:
        return self._update_neighbor_sets(x, shard, kernel, points).earlier

    def _find_surrounding(self, x: Tensor, shard: Shard, kernel: PointKernel, points: Tensor) -> Tensor:
        sets = self._update_neighbor_sets(x, shard, kernel, points)
        if sets.surrounding is not None:
            return sets.surrounding
        index = BatchedSpatialIndex(sets.scaled_points)
        surrounding = index.find_multiscale_neighbors(
            sets.scaled_points, self.neighbor_count // 2 + 1, coarse_fraction=1 / 3
        )
        self.neighbor_sets = sets._replace(surrounding=surrounding)
        return surrounding

    @torch.no_grad()
    def _update_neighbor_sets(
        self, x: Tensor, shard: Shard, kernel: PointKernel, points: Tensor
    ) -> NeighborSets:
        """Search again if needed. A fit ignores distorted distances, so that its objective is smooth."""
        probe_rows = slice(None, None, x.shape[-2] // _PROBE_ROW_COUNT + 1)
        inverse_lengthscales = kernel.compute_inverse_lengthscales(points)
        probe_inputs = x[..., probe_rows, :]
        probe_points = points[..., probe_rows, :] * inverse_lengthscales
        distances = (probe_points.unsqueeze(-2) - probe_points.unsqueeze(-3)).norm(dim=-1).flatten(-2)
        sets = self.neighbor_sets
        if (
            sets is None
            or (sets.earlier.shape[-2], sets.probe_inputs.device) != (x.shape[-2], x.device)
            or not torch.equal(sets.probe_inputs, probe_inputs)
            or (self.fit_row_count is None and _is_distorted(sets.probe_distances, distances))
        ):
            scaled_points = points * inverse_lengthscales
            earlier = BatchedSpatialIndex(scaled_points).find_earlier_neighbors(self.neighbor_count, shard)
            sets = NeighborSets(earlier, probe_inputs.clone(), distances, scaled_points)
            self.neighbor_sets = sets
        return sets


def _is_distorted(old_distances: Tensor, new_distances: Tensor) -> bool:
    if old_distances.shape != new_distances.shape:
        return True
    levels = new_distances.new_tensor([0.05, 0.95])
    low_ratio, high_ratio = (new_distances / old_distances).nanquantile(levels, dim=-1)
    return bool((high_ratio > _MAX_DISTORTION * low_ratio).any())
