"""Special functions that torch lacks, or computes with insufficient precision."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import scipy
import torch
from torch import Tensor

from .logs import log1m_exp
from .quadrature import integrate_real_line, map_nodes_to_half_line

# Below this value of |rate * x|, the closed forms have an accurate value but an inaccurate gradient, and
# seven terms of the Taylor series have a relative error of 1e-14.
_SERIES_LIMIT = 1e-2
_EXPM1_SERIES = [1 / math.factorial(k + 1) for k in range(7)]
_LOG1P_SERIES = [(-1) ** k / (k + 1) for k in range(7)]

_MIN_STIRLING_ARGUMENT = 100


def expm1_over(rate: Tensor, x: Tensor) -> Tensor:
    """Compute ``expm1(rate * x) / rate`` for ``rate >= 0``. At ``rate = 0`` the result is ``x``."""
    return _evaluate_quotient(torch.expm1, _EXPM1_SERIES, rate, x)


def log1p_over(rate: Tensor, x: Tensor) -> Tensor:
    """Compute ``log1p(rate * x) / rate`` for ``rate >= 0``. At ``rate = 0`` the result is ``x``."""
    return _evaluate_quotient(torch.log1p, _LOG1P_SERIES, rate, x)


def _evaluate_quotient(
    function: Callable[[Tensor], Tensor], series: Sequence[float], rate: Tensor, x: Tensor
) -> Tensor:
    """Compute ``function(rate * x) / rate``, given the Taylor coefficients of ``function(u) / u``."""
    product = rate * x
    if rate.min().item() > _SERIES_LIMIT:
        return function(product) / rate
    is_small = product.abs() < _SERIES_LIMIT
    series_value = x * _evaluate_polynomial(series, torch.where(is_small, product, 0.0))
    direct_value = function(product) / torch.where(is_small, 1.0, rate)
    return torch.where(is_small, series_value, direct_value)


def _evaluate_polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """Evaluate a polynomial by Horner's method. ``coefficients`` starts with the constant term."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def log_cosh(x: Tensor) -> Tensor:
    """Compute ``log(cosh(x))`` without overflow."""
    return torch.logaddexp(x, -x) - math.log(2)


def log_gamma_ratio(a: Tensor, step: float) -> Tensor:
    """Compute ``lgamma(a + step) - lgamma(a)``, accurately even for a very large ``a``. Use float64."""
    direct_value = torch.lgamma(a + step) - torch.lgamma(a)
    if a.max().item() <= _MIN_STIRLING_ARGUMENT:
        return direct_value
    # The difference of two large lgamma values cancels, so their Stirling series are subtracted instead.
    large_a = a.clamp_min(_MIN_STIRLING_ARGUMENT)
    leading_terms = (large_a + step - 0.5) * torch.log1p(step / large_a) + step * (large_a.log() - 1)
    series_value = (
        leading_terms + _compute_stirling_remainder(large_a + step) - _compute_stirling_remainder(large_a)
    )
    return torch.where(a <= _MIN_STIRLING_ARGUMENT, direct_value, series_value)


def _compute_stirling_remainder(a: Tensor) -> Tensor:
    return _evaluate_polynomial([1 / 12, -1 / 360, 1 / 1260], a**-2) / a


def normal_cdf(z: Tensor) -> Tensor:
    """Compute the standard normal cdf, also in the lower tail. ``torch.special.ndtr`` returns 0 at -9."""
    return torch.erfc(z * -math.sqrt(0.5)) / 2


def normal_log_survival(z: Tensor) -> Tensor:
    """Compute ``log P(Z > z)`` for a standard normal ``Z``.

    For a large ``z``, the gradient of ``torch.special.log_ndtr`` suffers cancellation and then overflows, so
    an asymptotic series is used there.
    """
    is_large = z > 1e3
    large_z = torch.where(is_large, z, 1e3)
    series_value = -large_z * large_z / 2 - torch.log(math.sqrt(2 * math.pi) * large_z) - large_z**-2
    return torch.where(is_large, series_value, torch.special.log_ndtr(-torch.where(is_large, 0.0, z)))


def invert_normal_log_survival(log_survival: Tensor) -> Tensor:
    """Compute the inverse of :func:`normal_log_survival`, for results ``z >= 0``. Use float64.

    Unlike ``scipy.special.ndtri_exp``, this is differentiable and runs on any device.
    """
    with torch.no_grad():
        z = torch.where(
            log_survival > -700, -torch.special.ndtri(log_survival.exp()), (-2 * log_survival).sqrt()
        )
    # The derivative in Newton's method is minus the hazard rate. The last step also supplies the gradient.
    for _ in range(4):
        z = z.detach()
        inverse_hazard = math.sqrt(math.pi / 2) * torch.special.erfcx(z * math.sqrt(0.5))
        z = z + (normal_log_survival(z) - log_survival) * inverse_hazard
    return z


def invert_normal_log_cdf(log_p: Tensor) -> Tensor:
    """Compute the standard normal quantile at ``exp(log_p)``, accurately in both tails. Use float64."""
    is_negative = log_p < -math.log(2)
    abs_z = invert_normal_log_survival(torch.where(is_negative, log_p, log1m_exp(log_p)))
    return torch.where(is_negative, -abs_z, abs_z)


def transform_normal_to_gamma(shape: Tensor, z: Tensor) -> Tensor:
    """Compute the quantile of ``Gamma(shape, 1)`` at the standard normal cdf of ``z``, in float64.

    The result has a first derivative with respect to ``shape``, and none with respect to ``z``.
    """
    return _NormalToGamma.apply(*torch.broadcast_tensors(shape.double(), z.detach().double()))


class _NormalToGamma(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Tensor, z: Tensor) -> Tensor:
        shape_array = shape.detach().cpu().numpy()
        tail_probability = normal_cdf(-z.abs()).cpu().numpy()
        lower_quantile = z.new_tensor(scipy.special.gammaincinv(shape_array, tail_probability))
        upper_quantile = z.new_tensor(scipy.special.gammainccinv(shape_array, tail_probability))
        x = torch.where(z < 0, lower_quantile, upper_quantile).clamp_min(torch.finfo(z.dtype).tiny)
        ctx.save_for_backward(shape, x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "Samples from base_samples have no second derivative with respect to df. Keep df fixed."
            )
        # d log(x) / d shape is the integral of |log(u) - digamma(shape)| pdf(u) / (x pdf(x)) over one side
        # of x. On the side where log(u) - digamma(shape) does not change sign, no terms cancel.
        shape, x = ctx.saved_tensors
        centered_log_x = x.log() - torch.digamma(shape)
        direction = torch.where(centered_log_x < 0, -1.0, 1.0)
        scale = shape.rsqrt()

        def evaluate_integrand(t: Tensor) -> Tensor:
            nodes, derivative = map_nodes_to_half_line(t)
            distance = scale * nodes
            log_ratio = direction * distance  # This is log(u / x).
            density_ratio = torch.exp(shape * log_ratio - x * torch.expm1(log_ratio))
            return (centered_log_x.abs() + distance) * density_ratio * scale * derivative

        return grad * x * integrate_real_line(evaluate_integrand, x, 4), None
