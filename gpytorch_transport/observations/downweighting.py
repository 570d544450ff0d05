"""Down-weight extreme outliers, without removing their rows."""

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..solvers.noise import add_variance
from ..transports import Warp


def downweight_outliers(
    warp: Warp,
    is_clipped: Tensor,
    inlier_range: Tensor,
    log_derivative: Tensor,
    noise: LinearOperator | None,
    row_dim: int,
) -> tuple[Tensor, LinearOperator]:
    """Inflate the noise of the targets that were clipped to ``inlier_range``.

    Their noise gains a standard deviation of half the inliers' latent range. Their log derivative becomes the
    warp's average over that range, so that they do not affect the fitted warp.

    Args:
        warp: The warp of the targets.
        is_clipped: A mask with the targets' shape.
        inlier_range: The minimum and the maximum of the other targets, as two rows in the targets' dtype.
        log_derivative: The warp's log derivative at the clipped targets.
        noise: The latent noise covariance.
        row_dim: The dimension of the rows, counted from the end.

    Returns:
        The new ``log_derivative`` and ``noise``.
    """
    lower, upper = inlier_range.split(1, row_dim)
    is_outlier = is_clipped & (upper > lower)
    latent_range = warp.to_latent(upper) - warp.to_latent(lower)
    data_range = torch.where(is_outlier, upper - lower, 1.0)
    mean_derivative = torch.where(is_outlier, latent_range, 1.0) / data_range
    added_variance = torch.where(is_outlier, latent_range / 2, 0.0).square().flatten(row_dim)
    return torch.where(is_outlier, mean_derivative.log(), log_derivative), add_variance(noise, added_variance)
