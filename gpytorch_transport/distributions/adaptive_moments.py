"""The mean and the variance by adaptive quadrature, which handles heavy tails and infinite moments."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from ..numerics.quadrature import integrate_real_line, map_nodes_to_interval
from ..transports import Mixing, Warp
from .tails import MAX_VALUE, find_divergent_tails, mark_divergent

# The largest standardized latent value that is computed.
_MAX_Z = 1e140


def integrate_adaptively(loc: Tensor, scale: Tensor, warp: Warp, mixing: Mixing) -> Tensor:
    """Compute the stacked mean and variance of ``warp.to_data(loc + scale * z)``, from float64 tensors.

    The integral is split at the warp's breakpoints. Beyond the range that float64 can represent, the tails
    are extrapolated as power laws.
    """
    median = warp.to_observed(loc)
    rate = mixing.get_quadrature_rate(loc)
    tail_index = mixing.tail_index(loc)
    growth = warp.growth(loc)
    lower_limit, lower_overflows = _find_integration_limit(loc, scale, warp, mixing, -1, growth[0].power)
    upper_limit, upper_overflows = _find_integration_limit(loc, scale, warp, mixing, 1, growth[1].power)

    # These dictionaries have the order of the moment as their key.
    divergent_tails = {}
    is_divergent = {}
    log_masks = {}
    for order in (1, 2):
        lower_diverges, upper_diverges = find_divergent_tails(growth, mixing, order)
        lower_diverges = lower_diverges | lower_overflows[order]
        upper_diverges = upper_diverges | upper_overflows[order]
        divergent_tails[order] = (lower_diverges, upper_diverges)
        is_divergent[order] = lower_diverges | upper_diverges
        if is_divergent[order].any():
            log_masks[order] = torch.where(is_divergent[order], -math.inf, 0.0)
    lower_power = growth[0].power.nan_to_num(posinf=0.0)
    upper_power = growth[1].power.nan_to_num(posinf=0.0)

    def compute_weight(log_density: Tensor, overshoot: Tensor | None, order: int) -> Tensor:
        """Compute ``density ** (1 / order)``, or zero for a divergent moment.

        At a distance ``overshoot`` beyond the limits, the warp and the density continue as powers of ``z``.
        """
        log_weight = log_density / order if order > 1 else log_density
        if overshoot is not None:
            power = torch.where(overshoot < 0, lower_power, upper_power)
            decay = tail_index.nan_to_num(posinf=0.0) / order - power
            log_weight = log_weight - decay.clamp_min(0) * rate * overshoot.abs()
        if order in log_masks:
            log_weight = log_weight + log_masks[order]
        return log_weight.exp()

    def evaluate_interval(t: Tensor, lower: Tensor | None, upper: Tensor | None) -> Tensor:
        coordinate, derivative = map_nodes_to_interval(t, lower, upper)
        clipped = coordinate.clamp(lower_limit, upper_limit)
        overshoot = None if torch.equal(clipped, coordinate) else coordinate - clipped
        z, log_density = mixing.from_quadrature_coordinate(clipped)
        if overshoot is not None:
            log_density = torch.where((overshoot != 0) & (rate == 0), -math.inf, log_density)
        residuals = warp.to_observed(torch.addcmul(loc, scale, z)) - median
        first_terms = residuals * compute_weight(log_density, overshoot, 1)
        # The square of an unweighted residual can overflow, so the weight is applied first.
        second_terms = (residuals * compute_weight(log_density, overshoot, 2)).square()
        return torch.stack([first_terms, second_terms], dim=1) * derivative.unsqueeze(1)

    breakpoints = [
        mixing.to_quadrature_coordinate((joint - loc) / scale).clamp(lower_limit, upper_limit)
        for joint in warp.joints(loc)
    ]
    if len(breakpoints) > 1:
        breakpoints = list(torch.stack(breakpoints).sort(dim=0).values)
    split_points = [None, *breakpoints, None]

    def evaluate_integrand(t: Tensor) -> Tensor:
        first, *others = (evaluate_interval(t[:, 0], lower, upper) for lower, upper in pairwise(split_points))
        return sum(others, first)

    with torch.no_grad():  # The residuals include the rounding errors of the median and of loc.
        data_scale = (warp.to_data(loc + scale) - warp.to_data(loc - scale)).nan_to_num(posinf=0.0)
        rounding_error = 1e-14 * (median.abs() + data_scale * (loc / scale).abs())
        atol = torch.stack([rounding_error, rounding_error * data_scale]) + 1e-300
    first_moment, second_moment = integrate_real_line(evaluate_integrand, atol, half_width=13, atol=atol)
    mean = mark_divergent(median + first_moment, *divergent_tails[1])
    divergent_variance = torch.where(mean.isnan(), math.nan, math.inf)
    variance = torch.where(is_divergent[2], divergent_variance, second_moment - first_moment.square())
    return torch.stack([mean, variance.clamp_min(0)])


@torch.no_grad()
def _find_integration_limit(
    loc: Tensor, scale: Tensor, warp: Warp, mixing: Mixing, sign: int, power: Tensor
) -> tuple[Tensor, dict[int, Tensor]]:
    """Find how far the tail on the side ``sign``, whose growth rate is ``power``, can be evaluated.

    Returns:
        The quadrature coordinate of the limit, and for orders 1 and 2 a mask of the points whose moment
        overflows.
    """
    latent_limit = warp.to_latent(torch.full_like(loc, sign * MAX_VALUE)).nan_to_num(nan=sign * MAX_VALUE)
    z = (latent_limit.clamp(-MAX_VALUE, MAX_VALUE) - loc) / scale
    z = torch.where(power > 0, z, sign * 1e90).clamp(-_MAX_Z, _MAX_Z)
    coordinate = mixing.to_quadrature_coordinate(z)
    _, log_density = mixing.from_quadrature_coordinate(coordinate)
    log_value = warp.to_data(loc + scale * z).abs().log()
    # A power law can be extrapolated only from far in the tail. If the limit is closer than that, and the
    # integrand there is not negligible, the moment has overflowed.
    is_truncated = (power > 0) & (sign * coordinate * mixing.get_quadrature_rate(loc) < 5)
    overflows = {
        order: is_truncated & ((order * log_value + log_density > -50) | (sign * z < 0)) for order in (1, 2)
    }
    return coordinate, overflows
