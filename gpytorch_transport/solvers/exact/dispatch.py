"""Choose the linear operator that solves a covariance: dense Cholesky, a structured solver, or CG."""

import torch
from linear_operator import LinearOperator, operators, settings
from torch import Tensor

from ..._core.memory import require_memory
from ..._core.upstream import get_operands
from ...kernels.tiles import get_blockwise_call, get_summands, is_dense, is_tileable
from ...settings import get_solver_name
from ..conjugate_gradients import ConvergedOperator
from .deferred import DeferredCovariance
from .operator import ExactCholeskyOperator

#: A structured operator without a direct solver may be converted to a dense matrix up to this row count.
MAX_DENSIFIED_ROWS = 10_000

_MATRIX_FREE_TYPES = (
    operators.InterpolatedLinearOperator,
    operators.KeOpsLinearOperator,
    operators.KernelLinearOperator,
    operators.ToeplitzLinearOperator,
)
# The diagonals whose sum with a Kronecker product LinearOperator solves by an eigendecomposition.
_KRONECKER_DIAGONAL_TYPES = (
    operators.ConstantDiagLinearOperator,
    operators.KroneckerProductDiagLinearOperator,
)


def build_solver_operator(covariance: LinearOperator, noise: LinearOperator | None = None) -> LinearOperator:
    """Build ``covariance + noise`` as an operator that solves by the method of ``settings.solver``."""
    if isinstance(covariance, DeferredCovariance):
        return covariance.with_noise(noise)
    terms = [covariance] if noise is None else [covariance, noise]
    solver_name = get_solver_name()
    if solver_name == "cg":
        return _build_structured_sum(terms)
    dense_sum = ExactCholeskyOperator.from_sum(covariance, noise)
    if solver_name == "cholesky" or dense_sum.is_tiled:
        return dense_sum
    if any(get_blockwise_call(term) or is_dense(term.evaluate_kernel()) for term in get_summands(covariance)):
        return dense_sum
    structured_sum = _build_structured_sum(terms)
    row_count = structured_sum.shape[-1]
    if not isinstance(structured_sum, ConvergedOperator) or row_count > MAX_DENSIFIED_ROWS:
        return structured_sum
    # In this range CG would run without a preconditioner, and a factorization is both faster and exact.
    if settings.max_cholesky_size.value() < row_count < settings.min_preconditioning_size.value():
        return dense_sum
    return structured_sum if _is_matrix_free(structured_sum.linear_ops[0]) else dense_sum


def check_memory(covariance: LinearOperator) -> None:
    """Raise ``MemoryError`` if ``covariance`` is known to be dense, and exceeds the available memory."""
    if get_solver_name() != "cg" and any(map(is_tileable, get_summands(covariance))):
        require_memory(covariance.shape, covariance.dtype, covariance.device)


def compute_quadratic_and_logdet(matrix: LinearOperator, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Compute ``r' A^-1 r`` and ``log det A``.

    Args:
        matrix: The ``batch x n x n`` operator ``A``, from :func:`build_solver_operator`.
        residual: The ``... x n`` residuals ``r``, broadcastable with the batch. Leading dimensions that
            ``matrix`` lacks share one factorization.
    """
    if residual.shape == matrix.shape[:-1]:
        return matrix.inv_quad_logdet(residual.unsqueeze(-1), logdet=True)
    residual = residual.expand(torch.broadcast_shapes(residual.shape, matrix.shape[:-1]))
    diagonal_shape = residual.shape[residual.dim() - matrix.dim() + 1 :]
    if diagonal_shape != matrix.shape[:-1]:
        matrix = matrix.expand(*diagonal_shape, diagonal_shape[-1])
    columns = residual.reshape(-1, *diagonal_shape).movedim(0, -1)
    quadratic, logdet = matrix.inv_quad_logdet(columns, logdet=True, reduce_inv_quad=False)
    return quadratic.movedim(-1, 0).reshape(residual.shape[:-1]), logdet


def _build_structured_sum(terms: list[LinearOperator]) -> LinearOperator:
    """Add the evaluated ``terms``, so that LinearOperator selects a Woodbury or Kronecker solver."""
    total, *summands = (summand.evaluate_kernel() for term in terms for summand in get_summands(term))
    for summand in summands:
        total = total + summand
    return total if _has_direct_solver(total) else ConvergedOperator(total)


def _has_direct_solver(operator: LinearOperator) -> bool:
    if isinstance(operator, operators.KroneckerProductAddedDiagLinearOperator):
        return isinstance(operator.diag_tensor, _KRONECKER_DIAGONAL_TYPES)
    return type(operator).inv_quad_logdet is not LinearOperator.inv_quad_logdet


def _is_matrix_free(operator: LinearOperator) -> bool:
    """Whether products with ``operator`` avoid its dense form. A user-defined class is assumed to do so."""
    is_user_defined = not type(operator).__module__.startswith(("linear_operator", "gpytorch"))
    if isinstance(operator, _MATRIX_FREE_TYPES) or is_user_defined:
        return True
    operands = [op for op in get_operands(operator) if not isinstance(op, operators.DiagLinearOperator)]
    if isinstance(operator, operators.SumLinearOperator):
        return all(map(_is_matrix_free, operands))
    return any(map(_is_matrix_free, operands))
