"""The quadratic form and the log determinant of a dense matrix ``A``, with closed-form gradients.

Three arguments describe ``A`` throughout this module:

- ``tiles`` is the kernel matrix if that is evaluated in tiles, and otherwise None.
- ``tensors`` are the tensors on which ``tiles`` depends. Without tiles, it holds only the dense matrix.
- ``diagonal`` has shape ``batch x n``, and is added to the diagonal of that matrix.
"""

from collections.abc import Sequence
from typing import Any, override

import gpytorch
import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ..._core import upstream
from ...kernels.tiles import TiledMatrix
from . import cholesky


def compute_factor(
    tiles: TiledMatrix | None, tensors: Sequence[Tensor], diagonal: Tensor, use_scipy: bool
) -> Tensor:
    """Compute the column-major lower Cholesky factor of ``A``. Gradients must be disabled."""

    def build_matrix() -> Tensor:
        shape = diagonal.shape + diagonal.shape[-1:]
        matrix = cholesky.allocate_matrix(shape, diagonal.dtype, diagonal.device)
        if tiles is None:
            matrix.mT.copy_(tensors[0])
        else:
            tiles.fill_upper_triangle(matrix.mT)
        matrix.diagonal(dim1=-2, dim2=-1).add_(diagonal)
        return matrix

    return cholesky.factorize_matrix(build_matrix, use_scipy)


def compute_differentiable_factor(
    tiles: TiledMatrix | None, tensors: Sequence[Tensor], diagonal: Tensor
) -> Tensor:
    """Compute the lower Cholesky factor of ``A`` with an autograd graph."""
    with gpytorch.settings.trace_mode(True):  # Otherwise RBF and Matern kernels have only a first derivative.
        matrix = tensors[0] if tiles is None else tiles.evaluate_dense(tensors[: len(tiles.sources)])
    return psd_safe_cholesky(matrix + torch.diag_embed(diagonal))


class QuadraticAndLogdet(torch.autograd.Function):
    """Computes ``r' A^-1 r`` for each column ``r`` of ``columns``, and ``log det A``.

    With ``alpha = A^-1 r``, their gradients with respect to ``A`` are ``-alpha alpha'`` and ``A^-1``.
    """

    @staticmethod
    @override
    def forward(
        ctx: Any, tiles: TiledMatrix | None, columns: Tensor, diagonal: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        torch_is_idle = tiles is not None and tiles.keeps_torch_idle
        ctx.use_scipy = cholesky.prefers_scipy(diagonal, torch_is_idle)
        factor = compute_factor(tiles, tensors, diagonal, ctx.use_scipy)
        whitened = cholesky.whiten(factor, columns)
        ctx.alpha = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        ctx.tiles = tiles
        ctx.is_first_pass = True
        # Autograd frees saved tensors after the backward pass. Attributes of `ctx` would stay in memory for
        # as long as the user keeps the loss.
        ctx.save_for_backward(factor, columns, diagonal, *tensors)
        return _compute_outputs(factor, whitened)

    @staticmethod
    @override
    def backward(ctx: Any, quadratic_grad: Tensor, logdet_grad: Tensor) -> tuple[Tensor | None, ...]:
        factor, *inputs = ctx.saved_tensors
        tiles = ctx.tiles
        needs_grad = ctx.needs_input_grad[1:]
        output_grads = (quadratic_grad, logdet_grad)
        if torch.is_grad_enabled():
            return None, *_compute_differentiable_gradients(tiles, inputs, needs_grad, output_grads)

        # The factor is inverted in place. Writing through `.data` bypasses autograd's version check, which
        # allows a second backward pass. That pass receives either the inverse or, from a saved-tensor hook,
        # a new copy of the factor. To tell them apart, the first entry of the inverse is left negated.
        inverse = factor.data.mT.contiguous().mT
        first_entry = inverse[..., :1, :1]
        if ctx.is_first_pass or not (first_entry < 0).any():
            symmetric_blocks = [slice(None)] if tiles is None else tiles.diagonal_slices
            cholesky.invert_in_place(inverse, ctx.use_scipy, symmetric_blocks)
        ctx.is_first_pass = False
        first_entry.abs_()
        try:
            return None, *_compute_gradients(tiles, inverse, ctx.alpha, needs_grad, output_grads)
        finally:
            first_entry.neg_()


def _compute_outputs(factor: Tensor, whitened: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the quadratic forms and the log determinant from ``factor`` and ``factor^-1 @ columns``."""
    return whitened.square().sum(-2), 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def _compute_gradients(
    tiles: TiledMatrix | None,
    inverse: Tensor,
    alpha: Tensor,
    needs_grad: Sequence[bool],
    output_grads: tuple[Tensor, Tensor],
) -> list[Tensor | None]:
    """Compute the gradients with respect to ``columns``, ``diagonal`` and each of ``tensors``."""
    quadratic_grad, logdet_grad = output_grads
    # The gradient with respect to A is `weighted_alpha @ alpha' + logdet_weight * inverse`.
    weighted_alpha = alpha * -quadratic_grad.unsqueeze(-2)
    logdet_weight = logdet_grad[..., None, None]
    columns_grad = -2 * weighted_alpha
    if tiles is None:
        matrix_grad = (weighted_alpha @ alpha.mT).addcmul_(inverse.mT, logdet_weight)
        return [columns_grad, matrix_grad.diagonal(dim1=-2, dim2=-1).clone(), matrix_grad]

    inverse_diagonal = inverse.diagonal(dim1=-2, dim2=-1)
    diagonal_grad = inverse_diagonal * logdet_weight[..., 0] + (weighted_alpha * alpha).sum(-1)
    tensors_need_grad = needs_grad[2:]
    if not any(tensors_need_grad):
        return [columns_grad, diagonal_grad, *[None] * len(tensors_need_grad)]
    return [
        columns_grad,
        diagonal_grad,
        *tiles.compute_gradients(inverse.mT, logdet_weight, weighted_alpha, alpha),
    ]


def _compute_differentiable_gradients(
    tiles: TiledMatrix | None,
    inputs: Sequence[Tensor],
    needs_grad: Sequence[bool],
    output_grads: tuple[Tensor, Tensor],
) -> list[Tensor | None]:
    """Compute the same gradients by autograd through the dense matrix, which allows second derivatives."""
    if tiles is None and upstream.has_first_derivative_only(inputs[-1]):
        raise NotImplementedError(
            "GPyTorch's RBF and Matern kernels with one lengthscale give incorrect second derivatives. "
            "Compute the loss within gpytorch.settings.trace_mode(True)."
        )
    # Differentiating with respect to views gives partial derivatives, even if one input depends on another.
    views = [tensor.view_as(tensor) for tensor in inputs]
    columns, diagonal, *tensors = views
    factor = compute_differentiable_factor(tiles, tensors, diagonal)
    outputs = _compute_outputs(factor, cholesky.whiten(factor, columns))
    used_indices = [index for index, output in enumerate(outputs) if output.requires_grad]
    gradients = torch.autograd.grad(
        [outputs[index] for index in used_indices],
        [view for view, is_needed in zip(views, needs_grad, strict=True) if is_needed],
        [output_grads[index] for index in used_indices],
        create_graph=True,
        allow_unused=True,
    )
    remaining_gradients = iter(gradients)
    return [next(remaining_gradients) if is_needed else None for is_needed in needs_grad]
