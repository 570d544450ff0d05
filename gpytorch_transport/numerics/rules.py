"""Fixed quadrature rules with error estimates, for a density of about unit width.

A rule consists of nodes and a matrix of weights, with a column for each node. The first row gives the
integral. The last row gives the contribution of the two outermost nodes, which estimates the truncation
error. The other rows estimate the discretization error: they give zero for any integrand that a rule with
half as many nodes integrates exactly.
"""

import math
from functools import cache

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

_STEP_SIZE = 0.35
_LEGENDRE_NODE_COUNT = 44
# The integration range on each side of 0. A normal density has decreased by a factor of 1e-13 there.
_INTEGRATION_RANGE = 7.7
# The integration range also extends at least this far beyond the outermost split point.
_RANGE_BEYOND_SPLIT = 4.5
#: A non-smooth point that is farther than this from 0 does not affect the integral.
MAX_SPLIT_DISTANCE = 5.5


def build_trapezoidal_rule(like: Tensor, scale_factor: float) -> tuple[Tensor, Tensor]:
    """Build the trapezoidal rule, for integrands that are smooth on the real line.

    Args:
        like: A tensor with the shape, dtype and device of the integrals.
        scale_factor: The integration range, relative to the range that a normal density needs.

    Returns:
        The ``k x 1 x ... x 1`` nodes and the ``3 x k`` weights.
    """
    step_count = round(_INTEGRATION_RANGE * scale_factor / _STEP_SIZE)
    nodes, weights = map(like.new_tensor, _compute_trapezoidal_arrays(step_count))
    return nodes.view(-1, *[1] * like.dim()), weights


def build_piecewise_rule(
    split_points: list[Tensor], like: Tensor, scale_factor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Build a Gauss-Legendre rule on each interval between the split points of each integral.

    Args:
        split_points: Tensors that broadcast to the shape of ``like``. If there are none, 0 is used.
        like: A tensor with the shape, dtype and device of the integrals.
        scale_factor: The integration range, relative to the range that a normal density needs.

    Returns:
        The ``k x like.shape`` nodes, the weights with ``k`` columns, and the width of the interval of each
        node. The caller multiplies the integrand by that width.
    """
    edges = torch.stack([point.expand(like.shape) for point in split_points] or [torch.zeros_like(like)])
    edges = torch.where(edges.abs() < MAX_SPLIT_DISTANCE * scale_factor, edges, 0.0)
    if len(edges) > 1:
        edges = edges.sort(0).values
    integration_range = _INTEGRATION_RANGE * scale_factor
    margin = _RANGE_BEYOND_SPLIT * scale_factor
    detached_edges = edges.detach()
    first_edge = (detached_edges[:1] - margin).clamp_max(-integration_range)
    last_edge = (detached_edges[-1:] + margin).clamp_min(integration_range)
    edges = torch.cat([first_edge, edges, last_edge])

    node_count = round(_LEGENDRE_NODE_COUNT * scale_factor)
    fractions, weights = map(like.new_tensor, _compute_legendre_arrays(node_count, len(edges) - 1))
    widths = edges.diff(dim=0).unsqueeze(1)
    nodes = torch.addcmul(edges[:-1].unsqueeze(1), widths, fractions.view(-1, *[1] * like.dim()))
    return nodes.flatten(0, 1), weights, widths.expand(nodes.shape).flatten(0, 1)


@cache
def _compute_trapezoidal_arrays(step_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the nodes and the weights for ``step_count`` steps on each side of 0."""
    steps = np.arange(-step_count, step_count + 1)
    alternating_signs = np.cos(math.pi * steps)
    is_outermost = abs(steps) == step_count
    return steps * _STEP_SIZE, _STEP_SIZE * np.stack([np.ones_like(steps), alternating_signs, is_outermost])


@cache
def _compute_legendre_arrays(node_count: int, interval_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute ``node_count`` nodes in [0, 1], and the weights for ``interval_count`` adjacent intervals.

    The last two Legendre coefficients of the integrand on each interval estimate its error.
    """
    nodes, weights = legendre.leggauss(node_count)
    last_polynomials = legendre.legvander(nodes, node_count - 1).T[-2:]
    coefficient_weights = last_polynomials * weights / 2 * math.sqrt(math.pi * node_count)
    integral_row = np.tile(weights / 2, interval_count)
    error_rows = np.kron(np.eye(interval_count), coefficient_weights)
    truncation_row = np.zeros(node_count * interval_count)
    truncation_row[[0, -1]] = _STEP_SIZE / _INTEGRATION_RANGE
    return (nodes + 1) / 2, np.vstack([integral_row, error_rows, truncation_row])
