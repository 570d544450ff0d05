"""Elementary functions of numbers that are stored as logarithms, with finite gradients at any magnitude."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

# Below this value of x, 1 + exp(x) rounds to 1 in float64.
_LOG_EPSILON = -36.0


def log1m_exp(x: Tensor) -> Tensor:
    """Compute ``log(1 - exp(x))`` for negative ``x``."""
    is_near_zero = x > -math.log(2)
    return torch.where(
        is_near_zero,
        torch.log(-torch.expm1(torch.where(is_near_zero, x, -1.0))),
        torch.log1p(-torch.where(is_near_zero, -1.0, x).exp()),
    )


def log1p_exp(x: Tensor) -> Tensor:
    """Compute ``log(1 + exp(x))``."""
    return softplus(x, threshold=-_LOG_EPSILON)


def log_log1p_exp(x: Tensor) -> Tensor:
    """Compute ``log(log(1 + exp(x)))``."""
    return torch.where(x < _LOG_EPSILON, x, log1p_exp(x.clamp_min(_LOG_EPSILON)).log())


def log_exponential_cdf(log_s: Tensor) -> Tensor:
    """Compute ``log(1 - exp(-s))`` from ``log(s)``."""
    return torch.where(log_s < _LOG_EPSILON, log_s, log1m_exp(-log_s.clamp(_LOG_EPSILON, 700).exp()))


def log_exponential_quantile(log_p: Tensor) -> Tensor:
    """Compute ``log(-log(1 - p))`` from ``log(p)``. This is the inverse of :func:`log_exponential_cdf`."""
    return torch.where(log_p < _LOG_EPSILON, log_p, torch.log(-log1m_exp(log_p.clamp_min(_LOG_EPSILON))))


def sample_log_gamma(shape: Tensor) -> Tensor:
    """Sample the logarithm of ``Gamma(shape, 1)``. For a small ``shape``, the sample itself underflows."""
    # If G is Gamma(shape + 1, 1) and E is standard exponential, then G exp(-E / shape) is Gamma(shape, 1).
    gamma_sample = torch.distributions.Gamma(shape + 1, 1.0).sample()
    return gamma_sample.log() - torch.empty_like(gamma_sample).exponential_() / shape
