"""Quadrature nodes for a unimodal integrand on the real line, centered on its mode."""

from collections.abc import Callable

import torch
from torch import Tensor

# The integrand is evaluated only at points whose absolute value is at most this, so exp(point) is finite.
_MAX_ABS_NODE = 700.0
# The integration range ends where the log integrand is this far below its maximum.
_MAX_LOG_DECREASE = 40.0
_SEARCH_NODE_COUNT = 49
_MAX_REFINEMENTS = 12


@torch.no_grad()
def find_peak_nodes(
    log_integrand: Callable[[Tensor], Tensor], initial_mode: Tensor, node_count: int
) -> tuple[Tensor, Tensor]:
    """Find quadrature nodes for the integrals of ``exp(log_integrand)``, for a batch of integrands.

    Successively finer grids locate the range in which the log integrand is within 40 of its maximum. A few
    calls on many nodes are much faster than the many calls on one node that bisection needs.

    Args:
        log_integrand: Maps ``k x batch`` points to ``k x batch`` values, none of which is NaN.
        initial_mode: An estimate of each mode, of shape ``batch``.
        node_count: The number of nodes for each integrand.

    Returns:
        The nodes and their log weights, both of shape ``node_count x batch``.
    """
    lower, mode, upper = _bracket_mode(log_integrand, initial_mode)
    scale = (torch.minimum(mode - lower, upper - mode) / 3).clamp(1e-12, 3.0)
    scale = scale.maximum((upper - lower) * 1e-3)

    # This is the trapezoidal rule in t = asinh((node - mode) / scale).
    start = ((lower - mode) / scale).asinh()
    stop = ((upper - mode) / scale).asinh()
    fractions = torch.linspace(0, 1, node_count, dtype=initial_mode.dtype, device=initial_mode.device)
    t = torch.lerp(start, stop, fractions.view(-1, *[1] * initial_mode.dim()))
    nodes = mode + scale * t.sinh()
    log_weights = torch.log(t.cosh() * (scale * (stop - start) / (node_count - 1)))
    return nodes, log_weights


def _bracket_mode(
    log_integrand: Callable[[Tensor], Tensor], initial_mode: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lower end of the integration range, the mode and the upper end."""
    max_index = _SEARCH_NODE_COUNT - 1
    steps = torch.linspace(-1, 1, _SEARCH_NODE_COUNT, dtype=initial_mode.dtype, device=initial_mode.device)
    steps = steps.view(-1, *[1] * initial_mode.dim())
    grid = (initial_mode + 0.1 * torch.sinh(10.3 * steps)).clamp(-_MAX_ABS_NODE, _MAX_ABS_NODE)
    for _ in range(_MAX_REFINEMENTS):
        values = log_integrand(grid)
        max_value, mode_index = values.max(0, keepdim=True)
        is_significant = (values >= max_value - _MAX_LOG_DECREASE).to(torch.uint8)
        first_index = is_significant.argmax(0, keepdim=True)
        last_index = max_index - is_significant.flip(0).argmax(0, keepdim=True)
        indices = torch.cat([first_index - 1, mode_index, last_index + 1]).clamp(0, max_index)
        lower, mode, upper = grid.gather(0, indices)
        # A side of the mode is resolved once it has two significant nodes or extends to the end of the grid.
        is_lower_resolved = (mode_index - first_index >= 2) | (first_index == 0)
        is_upper_resolved = (last_index - mode_index >= 2) | (last_index == max_index)
        if (is_lower_resolved & is_upper_resolved).all():
            break
        grid = mode + steps * torch.where(steps < 0, mode - lower, upper - mode)
    return lower, mode, upper
