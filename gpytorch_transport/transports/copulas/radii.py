"""Radial maps, which match the cdf of one radius to that of another. Each cdf is computed by quadrature."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...numerics.logs import log1m_exp
from ...numerics.quadrature import integrate_real_line, map_nodes_to_half_line
from ...numerics.roots import invert_cdf
from ...numerics.special import normal_cdf

#: Computes the log density of the logarithm of a radius.
LogDensity = Callable[[Tensor], Tensor]

_MAX_WHITE_NOISE_LOG_RADIUS = 15.0


class RadiusDensities(NamedTuple):
    """The distribution of the log radius of a series before and after a radial map.

    Attributes:
        white_noise: The log density for white noise.
        copula: The log density for latent values with the copula.
        max_log_radius: The bound on the absolute value of the log radius in the root search.
    """

    white_noise: LogDensity
    copula: LogDensity
    max_log_radius: float


class HasRadiusDensities(Protocol):
    """The part of a copula that :func:`match_radius` uses."""

    def get_radius_densities(self, count: int) -> RadiusDensities:
        """Return the densities for a series of ``count`` values."""


def match_radius(copula: HasRadiusDensities, log_radius: Tensor, count: int, to_data: bool) -> Tensor:
    """Map a radius to the one with the same cdf value. The paper calls this function ``alpha``.

    Args:
        copula: The copula.
        log_radius: The logarithm of the radius of each series.
        count: The number of values in a series.
        to_data: Whether to map from white noise to the copula. Otherwise the inverse is computed.

    Returns:
        The logarithm of the mapped radius.
    """
    densities = copula.get_radius_densities(count)
    max_log_radius = densities.max_log_radius
    source = densities.white_noise if to_data else densities.copula
    target = densities.copula if to_data else densities.white_noise
    log_radius, copula_log_density = torch.broadcast_tensors(log_radius, densities.copula(log_radius))

    # The root search uses an increasing function of the cdf's logit in place of the cdf, so that tail
    # probabilities far below 1e-16 remain distinguishable.
    def compute_level(log_density: LogDensity, t: Tensor) -> Tensor:
        return normal_cdf(_compute_cdf_logit(log_density, t, max_log_radius).asinh() / 4)

    def compute_log_level_derivative(t: Tensor) -> Tensor:
        logit = _compute_cdf_logit(target, t, max_log_radius)
        # The first term is the log derivative of the level in the logit. The others are that of the logit.
        log_denominator = torch.log(4 * (2 * math.pi * (1 + logit * logit)).sqrt())
        outer_term = -(logit.asinh() / 4).square() / 2 - log_denominator
        return outer_term + target(t) + logit.abs() + 2 * torch.log1p(torch.exp(-logit.abs()))

    level = compute_level(source, log_radius)
    limit = torch.full_like(log_radius, max_log_radius)
    # The zero term makes lower require a gradient if the copula does, so invert_cdf differentiates the root.
    lower = 0 * copula_log_density - limit
    upper = limit if to_data else limit.clamp_max(_MAX_WHITE_NOISE_LOG_RADIUS)
    start = log_radius.detach().clamp_max(3)
    return invert_cdf(
        lambda t: compute_level(target, t), compute_log_level_derivative, level, lower, upper, start
    )


def _compute_cdf_logit(log_density: LogDensity, t: Tensor, max_log_radius: float) -> Tensor:
    """Compute the logit of the cdf at ``t``, by integrating over the side on which the density decreases."""
    with torch.no_grad():
        slope = (log_density(t + 1e-5) - log_density(t - 1e-5)) / 2e-5
    direction = torch.where(slope > 0, -1.0, 1.0)
    scale = 1 / (1 + slope.abs())
    log_density_at_t = log_density(t)

    def evaluate_integrand(nodes: Tensor) -> Tensor:
        distance, derivative = map_nodes_to_half_line(nodes)
        point = t + direction * (scale * distance)
        is_in_range = point.abs() < 1.1 * max_log_radius
        density_ratio = (log_density(torch.where(is_in_range, point, t)) - log_density_at_t).exp()
        return density_ratio * (is_in_range * scale * derivative)

    # In the far tails the log density has a large magnitude, and refinement would only resolve its rounding.
    atol = 1e-13 * scale * log_density_at_t.detach().abs()
    log_tail = log_density_at_t + integrate_real_line(evaluate_integrand, t, 4, atol=atol).log()
    return direction * (log1m_exp(log_tail) - log_tail)
