"""Predictions from the nearest training rows."""

from typing import override

import torch
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..._core.chunks import get_chunk_sizes
from ..._core.modules import broadcast_shapes, concatenate_tensors
from ...kernels.point_kernel import PointKernel
from ..approximate import ApproximatePosterior
from ..base import Solver
from ..distributed import Shard
from ..exact.dispatch import build_solver_operator
from ..noise import get_noise_variances
from . import small_matrices
from .search import BatchedSpatialIndex, gather_rows
from .sequential import SequentialCovariance, SequentialRoot

# Relative to the prior variance. Without noise, the neighbors of a point may determine it up to rounding.
_RELATIVE_JITTER = 1e-10
# Keeps a variance positive where the prior variance is zero.
_MIN_VARIANCE = 1e-30


class NeighborPosterior(ApproximatePosterior):
    """Predicts each marginal from nearby training rows, independently of the other test points.

    For the joint distribution, the prediction error of each test point is regressed on the errors of its
    nearest earlier test points.

    Args:
        solver: The solver of the training rows.
        kernel: The prior covariance function.
        points: The ``... x n x D`` training points.
        row_values: The ``batch x n x 2`` residuals and noise variances.
        neighbor_count: The number of neighbors at the finest resolution.
    """

    def __init__(
        self, solver: Solver, kernel: PointKernel, points: Tensor, row_values: Tensor, neighbor_count: int
    ) -> None:
        self._solver = solver
        self._neighbor_count = neighbor_count
        self._train_points = points
        self._row_values = row_values
        self._inverse_lengthscales = kernel.compute_inverse_lengthscales(points)
        self._spatial_index = BatchedSpatialIndex(points * self._inverse_lengthscales)
        # The number of training rows for each test point, over all resolutions.
        self._train_neighbor_count = self._find_train_neighbors(points[..., :1, :]).shape[-1]

    @override
    def plan_chunks(self, kernel: PointKernel, points: Tensor) -> tuple[int, bool]:
        batch_shape = self._get_batch_shape(kernel, points)
        chunk_size = small_matrices.get_chunk_size(self._train_neighbor_count // 2 + 1, batch_shape, points)
        return chunk_size, small_matrices.uses_numpy(kernel, points) and not torch.is_grad_enabled()

    @override
    def compute_marginals(self, kernel: PointKernel, points: Tensor) -> Tensor:
        # The prior variance of the test point is added as noise, so that its matrix is positive definite. It
        # is subtracted from the result.
        added_variance = kernel.compute_variances(points).unsqueeze(-1) + _MIN_VARIANCE
        factor, residual = self._factorize_groups(kernel, points, points.unsqueeze(-2), added_variance)
        whitened = torch.linalg.solve_triangular(factor[..., :-1, :-1], residual.unsqueeze(-1), upper=False)
        mean = (factor[..., -1:, :-1] @ whitened)[..., 0, 0]
        variance = factor[..., -1, -1].square() - added_variance[..., 0]
        return torch.stack([mean, variance.clamp_min(0)])

    @override
    def compute_covariance(
        self, kernel: PointKernel, points: Tensor, variance: Tensor, noise: LinearOperator | None
    ) -> LinearOperator:
        point_count = points.shape[-2]
        if not point_count:
            return build_solver_operator(to_linear_operator(variance.unsqueeze(-1)[..., :0]), noise)
        # The regression only approximates the marginal variances, so both branches rescale the root to them.
        if point_count > get_chunk_sizes().max_dense_neighbor_points:
            noise_variances = get_noise_variances(noise, variance)
            root = self._build_root(kernel, points, noise_variances, variance)
            is_exact = point_count <= self._neighbor_count + 1
            return SequentialCovariance(root if is_exact else root.match_variance(variance + noise_variances))
        dense_root = self._build_root(
            kernel, points, get_noise_variances(None, variance), variance
        ).to_dense()
        row_scale = variance.clamp_min(_MIN_VARIANCE).sqrt() / dense_root.norm(dim=-1)
        dense_root = dense_root * row_scale.unsqueeze(-1)
        return build_solver_operator(to_linear_operator(dense_root @ dense_root.mT), noise)

    @override
    def compute_quadratic(self) -> Tensor:
        noise = DiagLinearOperator(self._row_values[..., 1])
        return self._solver.compute_quadratic_and_logdet(noise, self._row_values[..., 0])[0]

    def _build_root(
        self, kernel: PointKernel, points: Tensor, noise_variances: Tensor, like: Tensor
    ) -> SequentialRoot:
        """Build a root of the joint covariance, with the ``... x t`` shape and the dtype of ``like``."""
        test_index = BatchedSpatialIndex(points * self._inverse_lengthscales)
        order = torch.from_numpy(test_index.first_order).to(points.device)
        groups = test_index.find_earlier_neighbors(self._neighbor_count, Shard(), test_index.first_order)
        groups = groups[..., order, :]
        jitter = _RELATIVE_JITTER * kernel.compute_variances(points)
        noise_column = (noise_variances + jitter + _MIN_VARIANCE).unsqueeze(-1)

        def compute_regression(chunk: slice) -> Tensor:
            """Compute the weights of the earlier neighbors, followed by the residual standard deviation."""
            chunk_groups = groups[..., chunk, :]
            group_noise = gather_rows(noise_column, chunk_groups)[..., 0].masked_fill(
                small_matrices.is_padding(chunk_groups), small_matrices.PADDING_VARIANCE
            )
            factor, _ = self._factorize_groups(
                kernel, points[..., order[chunk], :], gather_rows(points, chunk_groups), group_noise
            )
            # This block is the factor of the test points, conditioned on the training rows.
            test_factor = factor[..., self._train_neighbor_count :, self._train_neighbor_count :]
            weights = torch.linalg.solve_triangular(
                test_factor[..., :-1, :-1].mT, test_factor[..., -1, :-1, None], upper=True
            )
            return torch.cat([weights.squeeze(-1), test_factor[..., -1, -1:]], -1)

        regression = self.map_point_chunks(compute_regression, kernel, points, dim=-2)
        regression = regression.to(like.dtype).expand(*like.shape, -1)
        neighbor_positions = order.argsort()[groups[..., :-1]]
        return SequentialRoot(regression[..., :-1], neighbor_positions, regression[..., -1], order)

    def _factorize_groups(
        self, kernel: PointKernel, points: Tensor, test_groups: Tensor, test_noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For each point, factorize the covariance of its training neighbors followed by a test group.

        Args:
            kernel: The prior covariance function.
            points: The ``... x t x D`` points whose training neighbors are used.
            test_groups: The ``... x t x k x D`` test points that follow those neighbors.
            test_noise: Their ``... x t x k`` noise variances.

        Returns:
            The Cholesky factors, and the residuals of the training neighbors.
        """
        neighbors = self._find_train_neighbors(points)
        residual, train_noise = gather_rows(self._row_values, neighbors).unbind(-1)
        noise = concatenate_tensors(train_noise, test_noise, dim=-1)
        batch_shape = broadcast_shapes(self._get_batch_shape(kernel, points), noise.shape[:-2])
        group_points = concatenate_tensors(gather_rows(self._train_points, neighbors), test_groups, dim=-2)
        group_points = group_points.expand(*batch_shape, -1, -1, -1)
        noise = noise.expand(group_points.shape[:-1]).movedim(-2, 0)
        factor = small_matrices.factorize_groups(kernel, group_points.movedim(-3, 0), noise)
        return factor.movedim(0, -3), residual

    def _find_train_neighbors(self, points: Tensor) -> Tensor:
        scaled_points = points * self._inverse_lengthscales
        return self._spatial_index.find_multiscale_neighbors(scaled_points, self._neighbor_count)

    def _get_batch_shape(self, kernel: PointKernel, points: Tensor) -> torch.Size:
        shapes = (tensor.shape[:-2] for tensor in (points, self._train_points, self._row_values))
        return broadcast_shapes(kernel.batch_shape, *shapes)
