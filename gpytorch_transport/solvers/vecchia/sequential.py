"""A covariance in which each point is a linear regression on a few earlier points, plus independent noise."""

from typing import override

import torch
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import RootLinearOperator
from torch import Tensor

from ..._core.chunks import get_chunk_sizes
from ..._core.modules import broadcast_shapes
from .search import gather_rows

# The 512 random probe vectors estimate a standard deviation to about 3%.
_PROBE_BATCH_SIZE = 64
_PROBE_BATCH_COUNT = 8


class SequentialRoot(LinearOperator):
    """``(I - B)^-1 S`` for a sparse triangular ``B`` and a diagonal ``S``.

    A product costs ``O(t k)`` for each column. The rows of ``weights``, ``index`` and ``scale`` are in the
    sequence order, while the operator itself is in the original order of the points.

    Args:
        weights: The ``... x t x k`` nonzero entries of ``B``.
        index: Their ``... x t x k`` column indices. Each precedes its row, or has zero weight.
        scale: The ``... x t`` diagonal of ``S``.
        order: The index of the point at each position of the sequence.
    """

    def __init__(self, weights: Tensor, index: Tensor, scale: Tensor, order: Tensor) -> None:
        super().__init__(weights, index, scale, order)
        self.weights = weights
        self.index = index
        self.scale = scale
        self.order = order

    @override
    def matmul(self, other: Tensor) -> Tensor:
        innovations = self.scale.unsqueeze(-1) * other[..., self.order, :]
        batch_shape = broadcast_shapes(innovations.shape[:-2], self.batch_shape)
        result = innovations.new_zeros(*batch_shape, *innovations.shape[-2:])
        chunk_size = get_chunk_sizes().sequential_rows
        for start in range(0, self.shape[-1], chunk_size):
            chunk = slice(start, start + chunk_size)
            weights = self.weights[..., chunk, :]
            index = self.index[..., chunk, :]
            # The rows of this chunk are still zero in `result`, so only earlier chunks contribute here. The
            # triangular solve then adds the dependencies within the chunk.
            rhs = innovations[..., chunk, :] + (weights.unsqueeze(-2) @ gather_rows(result, index)).squeeze(
                -2
            )
            local_index = (index - start).clamp_min(0).expand_as(weights)
            zeros = weights.new_zeros(*weights.shape[:-1], weights.shape[-2])
            diagonal_block = zeros.scatter_add(-1, local_index, weights * (index >= start))
            result[..., chunk, :] = torch.linalg.solve_triangular(
                -diagonal_block, rhs, upper=False, unitriangular=True
            )
        return result[..., self.order.argsort(), :]

    def match_variance(self, variance: Tensor) -> SequentialRoot:
        """Return a copy in which each point is rescaled to approximately the ``... x t`` ``variance``.

        The current variances are estimated from random signs with a fixed seed.
        """
        with torch.no_grad():
            generator = torch.Generator(self.device).manual_seed(0)
            current_variance = torch.zeros_like(self.scale)
            for _ in range(_PROBE_BATCH_COUNT):
                probes = current_variance.new_empty(self.shape[-1], _PROBE_BATCH_SIZE)
                signs = probes.bernoulli_(generator=generator) * 2 - 1
                current_variance += self.matmul(signs).square().mean(-1) / _PROBE_BATCH_COUNT
            ratio = (variance.clamp_min(1e-30) / current_variance).sqrt().to(self.dtype)[..., self.order]
        neighbor_ratio = gather_rows(ratio.unsqueeze(-1), self.index).squeeze(-1)
        weights = self.weights * ratio.unsqueeze(-1) / neighbor_ratio
        return SequentialRoot(weights, self.index, self.scale * ratio, self.order)

    def whiten(self, columns: Tensor) -> Tensor:
        """Invert :meth:`matmul`. The rows of the result are in the sequence order."""
        columns = columns[..., self.order, :]
        conditional_mean = (self.weights.unsqueeze(-2) @ gather_rows(columns, self.index)).squeeze(-2)
        return (columns - conditional_mean) / self.scale.unsqueeze(-1)

    @override
    def to_dense(self) -> Tensor:
        return self.matmul(torch.eye(self.shape[-1], dtype=self.dtype, device=self.device))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.matmul(rhs)

    def _size(self) -> torch.Size:
        return self.scale.shape + self.scale.shape[-1:]

    def _transpose_nonbatch(self) -> LinearOperator:
        return to_linear_operator(self.to_dense().mT)


class SequentialCovariance(RootLinearOperator):
    """``R R'`` for a :class:`SequentialRoot` ``R``."""

    @override
    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor, Tensor]:
        quadratic = self.root.whiten(inv_quad_rhs).square().sum(-2)
        if reduce_inv_quad:
            quadratic = quadratic.sum(-1)
        return quadratic, 2 * self.root.scale.log().sum(-1)
