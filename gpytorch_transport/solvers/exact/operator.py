"""The linear operator that is solved by a dense Cholesky factorization at any size."""

from collections.abc import Sequence
from functools import cached_property, reduce
from operator import add
from typing import override

import torch
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import (
    AddedDiagLinearOperator,
    ConstantDiagLinearOperator,
    DiagLinearOperator,
    SumLinearOperator,
    TriangularLinearOperator,
)
from linear_operator.utils.memoize import cached
from torch import Tensor

from ..._core.memory import require_memory
from ...kernels.tiles import TiledMatrix, get_blockwise_call, get_summands, is_tileable
from . import cholesky
from .gradients import QuadraticAndLogdet, compute_differentiable_factor, compute_factor


class ExactCholeskyOperator(AddedDiagLinearOperator):
    """A matrix plus a diagonal, usually a kernel matrix plus noise, that is always solved by Cholesky.

    ``inv_quad_logdet`` keeps one matrix in memory. It fills one triangle tile by tile, factorizes and inverts
    it in place, and evaluates each tile again to backpropagate through the kernel.
    """

    @classmethod
    def from_sum(
        cls, covariance: LinearOperator, noise: LinearOperator | None = None
    ) -> ExactCholeskyOperator:
        """Build ``covariance + noise`` from operators of any type."""
        terms = get_summands(covariance) + ([] if noise is None else get_summands(noise))
        diagonal_terms = [term for term in terms if isinstance(term, DiagLinearOperator)]
        full_terms = [term for term in terms if not isinstance(term, DiagLinearOperator)]
        # The parent class requires exactly one diagonal and one non-diagonal operator.
        if not full_terms:
            full_terms = [to_linear_operator(diagonal_terms.pop().to_dense())]
        if not diagonal_terms:
            zero = torch.zeros(1, dtype=full_terms[0].dtype, device=full_terms[0].device)
            diagonal_terms = [ConstantDiagLinearOperator(zero, covariance.shape[-1])]
        full_sum = SumLinearOperator(*full_terms) if len(full_terms) > 1 else full_terms[0]
        return cls(full_sum, reduce(add, diagonal_terms))

    @cached_property
    def is_tiled(self) -> bool:
        """Whether the matrix is evaluated in tiles, and not in one kernel call."""
        return all(is_tileable(term) for term in get_summands(self._linear_op))

    @override
    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        tiles, tensors, diagonal = self._prepare_operands()
        columns = diagonal.new_zeros(*diagonal.shape, 1) if inv_quad_rhs is None else inv_quad_rhs
        if columns.dim() == 1:
            columns = columns.unsqueeze(-1)
        if columns.shape[:-1] != diagonal.shape:
            raise RuntimeError(
                f"inv_quad_rhs has shape {tuple(columns.shape)}, but its batch shape and row count must "
                f"match those of the operator, which has shape {tuple(self.shape)}."
            )
        if columns.dtype != diagonal.dtype:
            dtype = torch.promote_types(diagonal.dtype, columns.dtype)
            columns = columns.to(dtype)
            diagonal = diagonal.to(dtype)
        quadratic, log_determinant = QuadraticAndLogdet.apply(tiles, columns, diagonal, *tensors)
        if reduce_inv_quad:
            quadratic = quadratic.sum(-1)
        return (None if inv_quad_rhs is None else quadratic), (log_determinant if logdet else None)

    @override
    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor | None:
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    @override
    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        is_vector = right_tensor.dim() == 1
        columns = right_tensor.unsqueeze(-1) if is_vector else right_tensor
        solution = torch.cholesky_solve(columns, self.cholesky().to_dense())
        if left_tensor is not None:
            solution = left_tensor @ solution
        return solution.squeeze(-1) if is_vector else solution

    @override
    def evaluate_kernel(self) -> LinearOperator:
        return self

    def _cholesky(self, upper: bool = False) -> LinearOperator:
        factor = self._compute_lower_factor(torch.is_grad_enabled())
        return TriangularLinearOperator(factor.mT if upper else factor, upper=upper)

    def _choose_root_method(self) -> str:
        return "cholesky"

    def _size(self) -> torch.Size:
        return self.linear_ops[0].shape  # The parent class has already broadcast the terms.

    @cached
    def _compute_lower_factor(self, is_differentiable: bool) -> Tensor:
        tiles, tensors, diagonal = self._prepare_operands()
        if is_differentiable:
            return compute_differentiable_factor(tiles, tensors, diagonal)
        return compute_factor(tiles, tensors, diagonal, cholesky.prefers_scipy(diagonal))

    def _prepare_operands(self) -> tuple[TiledMatrix | None, list[Tensor], Tensor]:
        """Return ``tiles``, ``tensors`` and ``diagonal``, as the module ``gradients`` describes them."""
        terms = get_summands(self._linear_op)
        diagonal = self._diag_tensor.diagonal()
        require_memory(self.shape, diagonal.dtype, diagonal.device)
        if diagonal.shape != self.shape[:-1]:
            diagonal = diagonal.expand(self.shape[:-1])
        if self.is_tiled:
            tiles = TiledMatrix(terms, self.batch_shape)
            tensors = tiles.sources + tiles.features
            dtype = tiles.dtype
        else:
            tiles = None
            tensors = [evaluate_dense_sum(terms, diagonal.shape[:-1].numel())]
            dtype = tensors[0].dtype
        if dtype != diagonal.dtype:
            diagonal = diagonal.to(torch.promote_types(dtype, diagonal.dtype))
        return tiles, tensors, diagonal


def evaluate_dense_sum(terms: Sequence[LinearOperator], batch_size: int) -> Tensor:
    """Evaluate the sum of ``terms``, a batch of ``batch_size`` matrices, by the fastest method for each."""
    return reduce(add, (_evaluate_term(term, batch_size) for term in terms))


def _evaluate_term(term: LinearOperator, batch_size: int) -> Tensor:
    call = get_blockwise_call(term)
    return term.to_dense() if call is None else call.evaluate_batch(batch_size)
