"""The cdf and the quantile function of the standard Student-t distribution.

They run on any device and are differentiable in both arguments. Use float64.
"""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

from .quadrature import map_nodes_to_half_line
from .special import log_gamma_ratio

_MAX_NEWTON_STEPS = 6
# SciPy's quantile is the initial iterate only where the log tail probability is above this value.
_MIN_LOG_TAIL_FOR_SCIPY = -30.0


def cdf(t: Tensor, df: Tensor) -> Tensor:
    """Compute ``P(T <= t)`` for finite ``t``."""
    is_negative = t < 0
    tail = _compute_log_tail(torch.where(is_negative, -t, t), df, log_density_at_zero(df))[0].exp()
    return torch.where(is_negative, tail, 1 - tail)


def log_survival(t: Tensor, df: Tensor) -> Tensor:
    """Compute ``log P(T > t)`` for finite ``t``."""
    is_negative = t < 0
    log_tail = _compute_log_tail(torch.where(is_negative, -t, t), df, log_density_at_zero(df))[0]
    return torch.where(is_negative, torch.log1p(-log_tail.exp()), log_tail)


def quantile(p: Tensor, df: Tensor) -> Tensor:
    """Compute the ``t`` with ``P(T <= t) = p``, for ``0 < p < 1``."""
    is_negative = p < 0.5
    target_log_tail = torch.where(is_negative, p, 1 - p).log()
    log_constant = log_density_at_zero(df)
    sqrt_df = df.sqrt()

    # The log survival function is concave in s = asinh(t / sqrt(df)), so Newton's method converges
    # monotonically from the right of the root.
    def take_newton_step(s: Tensor) -> Tensor:
        log_tail, log_base = _compute_log_tail(sqrt_df * s.sinh(), df, log_constant)
        residual = log_tail - target_log_tail
        return s + residual * torch.exp(log_tail - log_constant + df / 2 * log_base) / sqrt_df

    with torch.no_grad():
        log_cosh = -(target_log_tail + math.log(2)).clamp_max(0) / df
        s = (log_cosh + torch.log1p((-torch.expm1(-2 * log_cosh)).sqrt())).clamp_max(700)
        # SciPy's quantile is not differentiable and not always accurate, but it saves most of the steps.
        scipy_t = s.new_tensor(scipy.special.stdtrit(df.cpu().numpy(), target_log_tail.exp().cpu().numpy()))
        scipy_s = (scipy_t.abs() / sqrt_df).asinh()
        s = torch.where(target_log_tail > _MIN_LOG_TAIL_FOR_SCIPY, torch.fmin(s, scipy_s), s)
        for _ in range(_MAX_NEWTON_STEPS):
            previous_s = s
            s = take_newton_step(s).clamp(0, 700)
            # The convergence is quadratic, so the remaining relative error is about 1e-16.
            if ((s - previous_s).abs() <= 1e-8 * s).all():
                break
    if target_log_tail.requires_grad or sqrt_df.requires_grad:
        # Two steps that start at the root have its exact first and second derivatives.
        s = take_newton_step(take_newton_step(s))
    return sqrt_df * torch.where(is_negative, -s, s).sinh()


def log_density_at_zero(df: Tensor) -> Tensor:
    """Compute the log density at ``t = 0``, which is the logarithm of the normalizing constant."""
    return log_gamma_ratio(df / 2, 0.5) - torch.log(math.pi * df) / 2


def _compute_log_tail(t: Tensor, df: Tensor, log_constant: Tensor) -> tuple[Tensor, Tensor]:
    """Compute ``log P(T > t)`` and ``log1p(t^2 / df)`` for ``t >= 0``, given the log density at zero."""
    legendre_nodes, legendre_weights, tail_nodes, tail_weights = map(t.new_tensor, _QUADRATURE_ARRAYS)
    is_central = t <= 1
    central_t = torch.where(is_central, t, 0.0)
    tail_t = torch.where(is_central, 1.0, t)
    half_df = df / 2

    # For t <= 1, subtract the integral of the density from 0 to t from 1/2.
    ratio = central_t * central_t / df
    density = torch.exp(torch.log1p(ratio[..., None] * legendre_nodes**2) * -(half_df[..., None] + 0.5))
    central_value = torch.log(0.5 - central_t * log_constant.exp() * (density @ legendre_weights))

    # For t > 1, the substitution w = (df / 2) (log1p(u^2 / df) - log_base) in the integral over u > t leaves
    # a smooth factor times exp(-w).
    log_ratio = 2 * tail_t.log() - df.log()  # Computing t^2 directly can overflow.
    log_base = torch.logaddexp(log_ratio, torch.zeros_like(log_ratio))
    smooth_factor = (-torch.expm1(-log_base[..., None] - tail_nodes / half_df[..., None])).rsqrt()
    tail_value = log_constant - df.log() / 2 - half_df * log_base + (smooth_factor @ tail_weights).log()
    return (
        torch.where(is_central, central_value, tail_value),
        torch.where(is_central, torch.log1p(ratio), log_base),
    )


def _compute_quadrature_arrays() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Compute the nodes and weights of two rules.

    The first is Gauss-Legendre on [0, 1]. The second is a double-exponential rule for the weight function
    ``exp(-w)`` on ``w > 0``.
    """
    legendre_nodes, legendre_weights = np.polynomial.legendre.leggauss(20)
    steps_per_unit = 6
    tail_nodes, derivative = map_nodes_to_half_line(torch.from_numpy(np.arange(-22, 24) / steps_per_unit))
    tail_weights = derivative / steps_per_unit * torch.exp(-tail_nodes)
    return (legendre_nodes + 1) / 2, legendre_weights / 2, tail_nodes.numpy(), tail_weights.numpy()


_QUADRATURE_ARRAYS = _compute_quadrature_arrays()
