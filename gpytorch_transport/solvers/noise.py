"""Operations on the noise covariance of the training rows."""

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator, SumLinearOperator
from torch import Tensor


def get_noise_variances(noise: LinearOperator | None, like: Tensor) -> Tensor:
    """Return the diagonal of ``noise`` in float64, or zeros with the shape of ``like`` if it is None."""
    return (torch.zeros_like(like) if noise is None else noise.diagonal()).double()


def scatter_rows(values: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    """Return ``values`` at the indices ``rows`` and zero elsewhere, with the length and dtype of ``like``."""
    zeros = like.new_zeros(*values.shape[:-1], like.shape[-1])
    return zeros.index_copy(-1, rows, values.to(like.dtype))


def add_variance(noise: LinearOperator | None, variance: Tensor) -> LinearOperator:
    """Return ``noise`` with the ``... x n`` tensor ``variance`` added to its diagonal."""
    if isinstance(noise, DiagLinearOperator):
        return DiagLinearOperator(noise.diagonal() + variance)
    diagonal = DiagLinearOperator(variance)
    return diagonal if noise is None else SumLinearOperator(noise, diagonal)
