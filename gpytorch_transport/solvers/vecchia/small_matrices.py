"""Gather and factorize the small covariance matrices of groups. A group is a row and its neighbors."""

import numpy as np
import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ..._core.chunks import get_chunk_sizes
from ...kernels.blocks import Tape
from ...kernels.evaluation import ALL_INDICES
from ...kernels.point_kernel import PointKernel
from .search import gather_rows

#: The noise variance of a padding entry in a group, which is so large that the entry has no effect.
PADDING_VARIANCE = 1e40


def get_chunk_size(group_size: int, batch_shape: torch.Size, like: Tensor) -> int:
    """Return the number of groups in a chunk, on the device of ``like``."""
    sizes = get_chunk_sizes()
    entry_count = sizes.neighbor_entries if like.is_cpu else sizes.gpu_tile_entries
    return max(entry_count // (group_size * group_size * batch_shape.numel()), 1)


def uses_numpy(kernel: PointKernel, like: Tensor) -> bool:
    """Whether NumPy evaluates ``kernel`` on the device of ``like``.

    A chunk then uses one thread and no shared state, so that several chunks can run concurrently.
    """
    return like.is_cpu and kernel.has_closed_form


def factorize_groups(kernel: PointKernel, points: Tensor, noise: Tensor) -> Tensor:
    """Compute the Cholesky factors of ``b`` groups of ``k`` points.

    Args:
        kernel: The prior covariance function.
        points: The ``b x batch x k x D`` points.
        noise: Their ``b x batch x k`` noise variances.
    """
    if torch.is_grad_enabled():
        return psd_safe_cholesky(kernel.evaluate_dense(points, points) + torch.diag_embed(noise))
    tape = Tape(points.shape[:-2], uses_numpy(kernel, points))
    with np.errstate(all="ignore"):  # The factorization raises on NaN.
        block = kernel.build_block_function(tape, points)(ALL_INDICES, ALL_INDICES)[0]
    matrix = torch.as_tensor(block, device=points.device).expand(*noise.shape, -1).contiguous()
    matrix.diagonal(dim1=-2, dim2=-1).add_(noise)
    return psd_safe_cholesky(matrix.mT)


def gather_groups(values: Tensor, index: Tensor, batch_shape: torch.Size) -> Tensor:
    """Apply :func:`gather_rows`, and return ``b x batch x k x d``.

    The groups are in the first dimension, so that the batch dimensions broadcast with those of a kernel.
    """
    return gather_rows(values, index).expand(*batch_shape, -1, -1, -1).movedim(-3, 0)


def is_padding(groups: Tensor) -> Tensor:
    """Return the mask of the entries of ``groups`` at which a row's own index replaces a missing neighbor."""
    return torch.nn.functional.pad(groups[..., :-1] == groups[..., -1:], (0, 1))
