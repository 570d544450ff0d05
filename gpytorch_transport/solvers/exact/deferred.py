"""A predictive covariance that stores its diagonal, and computes the full matrix on demand."""

from collections.abc import Callable
from functools import cached_property, partial
from operator import itemgetter, methodcaller
from typing import Any, override

import torch
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..._core import upstream
from ..._core.memory import require_memory
from .operator import ExactCholeskyOperator

#: A posterior covariance is computed eagerly for at most this many points, and otherwise deferred.
MAX_EAGER_POINTS = 128

#: Maps the indices of some points, their noise-free variances and an optional noise covariance to the joint
#: covariance of those points, including that noise. It must not be a closure, so that it can be pickled.
JointCovarianceFunction = Callable[[Tensor, Tensor, LinearOperator | None], LinearOperator]
TensorFunction = Callable[[Tensor], Tensor]


class DeferredCovariance(LinearOperator):
    """A covariance whose off-diagonal entries are computed only for joint samples and joint densities.

    Args:
        variance: The ``... x t`` variances, without the noise.
        point_indices: The ``t`` indices that identify the points to ``compute_joint``.
        compute_joint: Computes the full matrix.
        noise: A noise covariance to add, or None.
    """

    def __init__(
        self,
        variance: Tensor,
        point_indices: Tensor,
        *,
        compute_joint: JointCovarianceFunction,
        noise: LinearOperator | None = None,
    ) -> None:
        super().__init__(variance, point_indices, compute_joint=compute_joint, noise=noise)
        self._variance = variance
        self._point_indices = point_indices
        self._compute_joint = compute_joint
        self._noise = noise
        # The full matrix is computed later, but in the gradient mode in which the prediction was made.
        self._is_grad_enabled = torch.is_grad_enabled()

    def with_noise(self, noise: LinearOperator | None) -> LinearOperator:
        """Return this covariance plus ``noise``, still deferred."""
        if noise is None:
            return self
        total_noise = noise if self._noise is None else self._noise + noise
        variance, _ = torch.broadcast_tensors(self._variance, total_noise.diagonal())
        return DeferredCovariance(
            variance, self._point_indices, compute_joint=self._compute_joint, noise=total_noise
        )

    def copy_without_caches(self) -> DeferredCovariance:
        """Return a copy that has not yet computed the full matrix."""
        with torch.set_grad_enabled(self._is_grad_enabled):
            return DeferredCovariance(
                self._variance, self._point_indices, compute_joint=self._compute_joint, noise=self._noise
            )

    def select_points(self, index: slice | Tensor) -> DeferredCovariance:
        """Return the covariance of the points at ``index``. Repeats of a point share one noise variable."""
        point_indices = self._point_indices[index]
        noise = None
        if self._noise is not None:
            if isinstance(index, Tensor) and len(point_indices.unique()) < len(point_indices):
                # This makes the noise part of the matrix, so that it is repeated off the diagonal too.
                return self.map_batch(torch.clone).select_points(index)
            noise = DiagLinearOperator(self._noise.diagonal()[..., index])
        return DeferredCovariance(
            self._variance[..., index], point_indices, compute_joint=self._compute_joint, noise=noise
        )

    def map_batch(self, function: TensorFunction) -> DeferredCovariance:
        """Change the batch dimensions or the dtype.

        Args:
            function: Is applied to the ``... x t`` diagonal now, and to the flattened ``... x t^2`` matrix
                when that is computed.
        """
        point_indices = torch.arange(len(self._point_indices), device=self.device)
        compute_joint = partial(self._compute_mapped_joint, function)
        return DeferredCovariance(function(self._diagonal()), point_indices, compute_joint=compute_joint)

    @override
    def to_dense(self) -> Tensor:
        require_memory(self.shape, self.dtype, self.device)
        return self._full_operator.to_dense()

    @override
    def inv_quad_logdet(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, Tensor | None]:
        return self._full_operator.inv_quad_logdet(*args, **kwargs)

    @override
    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return self._full_operator.root_decomposition(method)

    @override
    def evaluate_kernel(self) -> LinearOperator:
        return self._full_operator

    @override
    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        return self._full_operator @ other

    @override
    def type(self, dtype: torch.dtype) -> LinearOperator:
        return self.map_batch(methodcaller("to", dtype))

    @cached_property
    def _full_operator(self) -> LinearOperator:
        with torch.set_grad_enabled(self._is_grad_enabled):
            return self._compute_joint(self._point_indices, self._variance, self._noise)

    def _compute_mapped_joint(
        self, function: TensorFunction, indices: Tensor, _variance: Tensor, noise: LinearOperator | None
    ) -> LinearOperator:
        unique_indices, positions = indices.unique(return_inverse=True)
        unique_matrix = self.select_points(unique_indices).to_dense()
        flat_matrix = unique_matrix[..., positions.unsqueeze(-1), positions].flatten(-2)
        matrix = function(flat_matrix).unflatten(-1, (len(indices), len(indices)))
        return ExactCholeskyOperator.from_sum(to_linear_operator(matrix), noise)

    def _diagonal(self) -> Tensor:
        return self._variance if self._noise is None else self._variance + self._noise.diagonal()

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        if batch_shape == self.batch_shape:
            return self
        return self.map_batch(methodcaller("expand", *batch_shape, -1))

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self.map_batch(methodcaller("unsqueeze", dim))

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self.map_batch(methodcaller("permute", *dims, -1))

    def _getitem(self, rows: Any, columns: Any, *batch_indices: Any) -> LinearOperator:
        is_diagonal_block = isinstance(rows, slice) and isinstance(columns, slice) and rows == columns
        if not is_diagonal_block:
            return upstream.index_operator(to_linear_operator(self.to_dense()), rows, columns, *batch_indices)
        block = self.select_points(rows)
        if all(isinstance(index, slice) and index == slice(None) for index in batch_indices):
            return block
        return block.map_batch(itemgetter(batch_indices))

    def _get_indices(self, rows: Tensor, columns: Tensor, *batch_indices: Tensor) -> Tensor:
        return self.to_dense()[(*batch_indices, rows, columns)]

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._full_operator @ rhs

    def _size(self) -> torch.Size:
        return self._variance.shape + self._variance.shape[-1:]

    def _transpose_nonbatch(self) -> LinearOperator:
        return self
