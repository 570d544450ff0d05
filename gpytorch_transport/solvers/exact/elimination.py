"""Leave-one-out solves for a subset of rows, repeated while the values and noise of that subset change."""

from collections.abc import Callable

import torch
from linear_operator import LinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ...kernels.tiles import get_summands
from ..base import RepeatedSolve
from .cholesky import whiten
from .operator import evaluate_dense_sum


def eliminate_other_rows(
    covariance: LinearOperator, noise: LinearOperator | None, residual: Tensor, rows: Tensor
) -> RepeatedSolve:
    """Condition once on the rows that are not in ``rows``, so that each solve factorizes a smaller matrix.

    Args:
        covariance: The ``... x n x n`` prior covariance.
        noise: The noise covariance, or None.
        residual: The ``... x n`` residuals.
        rows: The indices of the rows whose values and noise change between the solves.
    """
    other_rows = rows.new_ones(residual.shape[-1]).index_fill(0, rows, 0).nonzero()[:, 0]
    terms = get_summands(covariance) + ([] if noise is None else [noise])
    matrix = evaluate_dense_sum(terms, covariance.batch_shape.numel())
    matrix = matrix.to(torch.promote_types(matrix.dtype, residual.dtype))
    selected_block = matrix.index_select(-2, rows)
    other_block = matrix.index_select(-2, other_rows)

    factor = psd_safe_cholesky(other_block[..., other_rows])
    whitened_cross = whiten(factor, other_block[..., rows])
    whitened_residual = whiten(factor, residual[..., other_rows, None].to(matrix.dtype))
    schur_complement = selected_block[..., rows] - whitened_cross.mT @ whitened_cross
    conditional_residual = residual[..., rows] - (whitened_cross.mT @ whitened_residual).squeeze(-1)
    other_quadratic = whitened_residual.square().sum((-2, -1))

    def solve_rows(offset: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Callable[[], Tensor]]:
        shifted_residual = conditional_residual + offset.to(conditional_residual.dtype)
        noisy_complement = schur_complement + variance.to(conditional_residual.dtype).diag_embed()
        inverse = torch.cholesky_inverse(psd_safe_cholesky(noisy_complement))
        alpha = (inverse @ shifted_residual.unsqueeze(-1)).squeeze(-1)
        precision = inverse.diagonal(dim1=-2, dim2=-1)
        return alpha, precision, lambda: other_quadratic + (shifted_residual * alpha).sum(-1)

    return solve_rows
