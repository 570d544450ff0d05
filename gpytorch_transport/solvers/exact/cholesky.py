"""Factorize and invert symmetric matrices in place, with torch or with SciPy's LAPACK.

The matrices are column-major, as LAPACK requires, and only their lower triangle is read.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import scipy
import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

# SciPy's LAPACK is up to twice as fast as torch's, but its threads busy-wait for about 100 ms after a call,
# which stalls torch's threads. So SciPy is used from a smaller size if no other step needs torch's threads.
SCIPY_MIN_ROWS_IF_TORCH_IS_IDLE = 1600
SCIPY_MIN_ROWS = 2800
# Below this row count OpenBLAS factorizes and multiplies on the calling thread, so SciPy is faster there too.
OPENBLAS_MIN_THREADED_ROWS = 64

# The blocked inverse computes one panel of columns in each step. Small matrices are faster in a single step.
MAX_UNBLOCKED_INVERSE_ROWS = 256
CPU_PANEL_WIDTH = 96
GPU_PANEL_WIDTH = 1024


def prefers_scipy(diagonal: Tensor, torch_is_idle: bool = False) -> bool:
    """Whether SciPy is faster than torch for the matrices with this ``batch x n`` diagonal.

    Args:
        diagonal: Gives the batch shape, the row count and the device.
        torch_is_idle: Whether the matrices are evaluated without torch's threads.
    """
    min_row_count = SCIPY_MIN_ROWS_IF_TORCH_IS_IDLE if torch_is_idle else SCIPY_MIN_ROWS
    is_large = diagonal.shape[-1] >= min_row_count
    is_single_threaded = diagonal.dim() == 1 and len(diagonal) < OPENBLAS_MIN_THREADED_ROWS
    return diagonal.is_cpu and (is_large or is_single_threaded)


def allocate_matrix(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate column-major square matrices of zeros."""
    if device.type == "cpu":
        # NumPy requests huge pages, which makes the page faults of the first write several times cheaper.
        return torch.from_numpy(np.zeros(shape, np.float64 if dtype == torch.float64 else np.float32)).mT
    return torch.zeros(shape, dtype=dtype, device=device).mT


@np.errstate(all="ignore")
def factorize_matrix(build_matrix: Callable[[], Tensor], use_scipy: bool) -> Tensor:
    """Compute a column-major lower Cholesky factor, in place on a CPU.

    Args:
        build_matrix: Fills and returns a new matrix from :func:`allocate_matrix`. It may be called twice.
        use_scipy: Whether to use SciPy's LAPACK on a CPU.
    """
    matrix = build_matrix()
    if matrix.device.type == "cpu":
        if use_scipy:
            has_failed = _run_lapack_in_place("potrf", matrix, overwrite_a=True)
        else:
            info = matrix.new_empty(matrix.shape[:-2], dtype=torch.int32)
            has_failed = bool(torch.linalg.cholesky_ex(matrix, out=(matrix, info)).info.any())
        if not has_failed and math.isfinite(matrix.numpy().trace(axis1=-2, axis2=-1).sum()):
            return matrix
        # The failed attempt overwrote the matrix. `psd_safe_cholesky` adds jitter, or raises with the cause.
        matrix = build_matrix()
    return psd_safe_cholesky(matrix).mT.contiguous().mT


@np.errstate(all="ignore")
def invert_in_place(factor: Tensor, use_scipy: bool, symmetric_blocks: Sequence[slice]) -> None:
    """Overwrite the Cholesky factor of a matrix with the lower triangle of the inverse of that matrix.

    Args:
        factor: The column-major lower factor.
        use_scipy: Whether to use SciPy's LAPACK.
        symmetric_blocks: The diagonal blocks whose upper triangle must be filled too.
    """
    if not use_scipy:
        _invert_with_torch(factor)
    elif factor.shape[-1] < OPENBLAS_MIN_THREADED_ROWS:  # `potri` would start OpenBLAS's threads at any size.
        _run_lapack_in_place("trtri", factor, overwrite_c=True)
        array = factor.numpy()
        array[...] = array.T @ array
    else:
        _run_lapack_in_place("potri", factor, overwrite_c=True)
        for rows in symmetric_blocks:
            block = factor[..., rows, rows].numpy()  # NumPy does not start torch's threads.
            block += np.tril(block, -1).mT


def whiten(factor: Tensor, columns: Tensor) -> Tensor:
    """Compute ``factor^-1 @ columns`` for a lower triangular ``factor``.

    Leading dimensions of ``columns`` that ``factor`` lacks are solved as further columns, because
    broadcasting would copy the factor.
    """
    extra_dim_count = columns.dim() - factor.dim()
    if extra_dim_count <= 0:
        return torch.linalg.solve_triangular(factor, columns, upper=False)
    rows = columns.mT.flatten(0, extra_dim_count - 1).movedim(0, -3)
    whitened_columns = whiten(factor, rows.flatten(-3, -2).mT)
    whitened_rows = whitened_columns.mT.unflatten(-2, rows.shape[-3:-1])
    return whitened_rows.movedim(-3, 0).unflatten(0, columns.shape[:extra_dim_count]).mT


def extend_factor(factor: Tensor, rows: Tensor) -> Tensor:
    """Extend the ``... x n x n`` Cholesky factor of a matrix by its new ``... x m x (n + m)`` ``rows``."""
    old_row_count = factor.shape[-1]
    lower_left = whiten(factor, rows[..., :old_row_count].mT).mT
    lower_right = psd_safe_cholesky(rows[..., old_row_count:] - lower_left @ lower_left.mT)
    new_rows = torch.cat([lower_left, lower_right], dim=-1)
    extended = allocate_matrix(new_rows.shape[:-2] + new_rows.shape[-1:] * 2, new_rows.dtype, new_rows.device)
    extended[..., :old_row_count, :old_row_count] = factor
    extended[..., old_row_count:, :] = new_rows
    return extended


def _invert_with_torch(factor: Tensor) -> None:
    """Overwrite ``factor`` with the full inverse of its matrix, by Takahashi's recursion.

    The recursion extends the inverse from the lower right corner. It consists almost entirely of matrix
    products, so it is faster than ``torch.cholesky_inverse``, and it needs no second matrix.
    """
    row_count = factor.shape[-1]
    width = CPU_PANEL_WIDTH if factor.device.type == "cpu" else GPU_PANEL_WIDTH
    if row_count <= max(width, MAX_UNBLOCKED_INVERSE_ROWS):
        factor.copy_(torch.cholesky_inverse(factor))
        return
    for start in reversed(range(0, row_count, width)):
        panel = slice(start, start + width)
        inverted = slice(start + width, None)
        pivot = factor[..., panel, panel]
        pivot_inverse = whiten(pivot, torch.eye(pivot.shape[-1], dtype=pivot.dtype, device=pivot.device))
        diagonal_block = pivot_inverse.mT @ pivot_inverse
        if start + width < row_count:
            multiplier = (factor[..., inverted, panel] @ pivot_inverse).mT.neg_()
            upper_block = multiplier @ factor[..., inverted, inverted]
            diagonal_block += upper_block @ multiplier.mT
            factor[..., panel, inverted] = upper_block
            factor[..., inverted, panel] = upper_block.mT
        pivot.copy_(diagonal_block)


def _run_lapack_in_place(routine_name: str, matrices: Tensor, **options: bool) -> bool:
    """Apply a LAPACK routine to each matrix of a batch, and return whether it failed on one."""
    array = matrices.detach().numpy()
    routine = scipy.linalg.get_lapack_funcs(routine_name, dtype=array.dtype)
    batch_indices = product(*map(range, array.shape[:-2]))
    return any(routine(array[index], lower=True, **options)[1] for index in batch_indices)
