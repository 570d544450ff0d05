"""Expected improvement, as the integral of the inverse warp's derivative times the survival function."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..numerics.quadrature import map_nodes_to_exponent
from ..transports import Mixing, Warp
from .tails import MAX_VALUE, find_divergent_tails

# The grid of a double-exponential rule, whose nodes cluster at the ends of an interval of any length.
_FIRST_NODE = -3.75
_LAST_NODE = 5.0
_NODES_PER_UNIT = 24
# A finite interval has no tail, so a symmetric range with twice the step is accurate enough.
_FINITE_INTERVAL_NODES = slice(12, 169, 2)


def compute_log_expected_excess(
    loc: Tensor, scale: Tensor, warp: Warp, mixing: Mixing, best: Tensor
) -> Tensor:
    """Compute ``log E[max(y - best, 0)]`` for ``y = warp.to_data(loc + scale * z)``, from float64 tensors."""
    y_start = warp.clamp(best)
    y_end = warp.clamp(torch.full_like(loc, MAX_VALUE))
    z_start = (warp.to_latent(y_start) - loc) / scale
    z_end = (warp.to_latent(y_end) - loc) / scale
    z_start, z_end = torch.broadcast_tensors(z_start, z_end.nan_to_num(nan=MAX_VALUE).clamp_max(MAX_VALUE))
    breakpoints = [torch.zeros_like(z_start), *((joint - loc) / scale for joint in warp.joints(loc))]
    clipped_breakpoints = [torch.where(point > z_start, point, z_start) for point in breakpoints]
    split_points = torch.stack([z_start, *clipped_breakpoints]).sort(0).values
    z, log_weights = _build_quadrature_rule(split_points, loc, mixing)

    # The integrand is zero beyond a closed upper bound, and negligible beyond MAX_VALUE.
    is_included = (z < z_end) & log_weights.isfinite()
    z = torch.where(is_included, z, z_start)
    log_derivative = scale.log() - warp.log_derivative(warp.to_observed(loc + scale * z))
    log_terms = torch.where(is_included, log_derivative + mixing.log_survival(z) + log_weights, -MAX_VALUE)

    # If best is below the support, every value exceeds it by at least the distance to the lower bound.
    is_below_support = y_start > best
    distance = torch.where(is_below_support, y_start - best, 1.0)
    log_distance = torch.where(is_below_support, distance.log(), -MAX_VALUE)
    log_excess = torch.logaddexp(log_terms.logsumexp(0), log_distance)
    log_excess = log_excess.masked_fill(best >= warp.support(loc).upper, -math.inf)
    _, upper_diverges = find_divergent_tails(warp.growth(loc), mixing, 1)
    return log_excess.masked_fill(upper_diverges, math.inf)


def _build_quadrature_rule(split_points: Tensor, like: Tensor, mixing: Mixing) -> tuple[Tensor, Tensor]:
    """Return nodes and log weights from the first of the sorted ``split_points`` to infinity."""
    node_count = round((_LAST_NODE - _FIRST_NODE) * _NODES_PER_UNIT) + 1
    t = torch.linspace(_FIRST_NODE, _LAST_NODE, node_count, dtype=like.dtype, device=like.device)
    t = t.view(-1, *[1] * (split_points.dim() - 1))
    exponents, derivatives = map_nodes_to_exponent(t, math.pi / 2)
    log_steps = torch.log(derivatives / _NODES_PER_UNIT)
    finite_exponents = exponents[_FINITE_INTERVAL_NODES]
    finite_log_steps = log_steps[_FINITE_INTERVAL_NODES] + math.log(2)
    interval_rules = [
        _map_to_finite_interval(finite_exponents, finite_log_steps, lower, upper)
        for lower, upper in pairwise(split_points)
        if (upper > lower).any()
    ]
    interval_rules.append(_map_to_upper_tail(exponents, log_steps, split_points[-1], mixing))
    nodes, log_weights = zip(*interval_rules, strict=True)
    return torch.cat(nodes), torch.cat(log_weights)


def _map_to_finite_interval(
    exponents: Tensor, log_steps: Tensor, lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor]:
    """Return nodes and log weights from ``lower`` to ``upper``, spaced logarithmically far from zero."""
    width = upper.asinh() - lower.asinh()
    coordinate = lower.asinh() + width * torch.sigmoid(2 * exponents)
    is_nonempty = width > 0
    log_width = torch.where(is_nonempty, torch.where(is_nonempty, 2 * width, 1.0).log(), -math.inf)
    log_unit_weights = logsigmoid(2 * exponents) + logsigmoid(-2 * exponents) + log_steps
    return coordinate.sinh(), log_width + coordinate.cosh().log() + log_unit_weights


def _map_to_upper_tail(
    exponents: Tensor, log_steps: Tensor, lower: Tensor, mixing: Mixing
) -> tuple[Tensor, Tensor]:
    """Return nodes and log weights beyond ``lower >= 0``, scaled by the tail's decay length there."""
    z = lower.detach()
    decay_length = (1 + z * z / mixing.tail_index(z).detach()) / (1 + z)
    return lower + decay_length * exponents.exp(), decay_length.log() + (exponents + log_steps)
