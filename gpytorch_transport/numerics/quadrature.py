"""Double-exponential quadrature, for a batch of integrands.

The trapezoidal rule converges geometrically for a smooth integrand that decays double-exponentially on the
real line. The ``map_nodes_*`` functions are the substitutions that give other integrals that form. Each
returns the substituted nodes and the derivative of the substitution.
"""

from collections.abc import Callable
from functools import partial

import torch
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from .._core.validation import warn_at_caller

# The error of the trapezoidal rule decreases geometrically with the node count, so the change in the last
# refinement overestimates it, typically by several digits.
_RELATIVE_TOLERANCE = 5e-7
# A node is significant if it contributes more than this fraction of the sum of the absolute values.
_NEGLIGIBLE_FRACTION = 1e-10
_MAX_ABS_NODE = 30
_MAX_REFINEMENTS = 8
_CHUNK_ENTRIES = 2**17
# With more integrands than this, the backward pass recomputes their graph, to save memory.
_MAX_INTEGRANDS_WITHOUT_CHECKPOINT = 2**13


def integrate_real_line(
    integrand: Callable[[Tensor], Tensor], like: Tensor, half_width: int, atol: Tensor | float = 0.0
) -> Tensor:
    """Integrate over the real line by the trapezoidal rule, with an adaptive range and step size.

    Args:
        integrand: Maps nodes of shape ``k x 1 x ... x 1`` to values of shape ``k x like.shape``. It should
            decay double-exponentially and vary on a scale near 1.
        like: A tensor with the shape, dtype and device of the result.
        half_width: The initial nodes are the integers whose absolute value is at most this.
        atol: Changes of the result below this value are treated as rounding error.

    Returns:
        The integrals, with the shape of ``like``.

    Warns:
        NumericalWarning: If an integral has not converged at the smallest step size.
    """
    if torch.is_grad_enabled() and like.numel() > _MAX_INTEGRANDS_WITHOUT_CHECKPOINT:
        integrand = partial(checkpoint, integrand, use_reentrant=False, preserve_rng_state=False)
    chunk_size = max(_CHUNK_ENTRIES // max(like.numel(), 1), 1)

    def create_node_chunks(start: float, stop: float, step: float) -> tuple[Tensor, ...]:
        nodes = torch.arange(start, stop, step, dtype=like.dtype, device=like.device)
        return nodes.view(-1, *[1] * like.dim()).split(chunk_size)

    def evaluate_at_integers(start: int, stop: int) -> Tensor:
        return torch.cat([integrand(nodes) for nodes in create_node_chunks(start, stop, 1)])

    # Extend the range until the outermost node on each side is negligible for every integrand.
    first_node = -half_width
    values = evaluate_at_integers(-half_width, half_width + 1)
    while True:
        abs_values = values.detach().abs()
        magnitude = abs_values.sum(0)
        exceeds_threshold = abs_values > _NEGLIGIBLE_FRACTION * magnitude
        is_significant = exceeds_threshold.reshape(len(values), -1).any(1).tolist()
        next_node = first_node + len(values)
        if is_significant[0] and first_node > -_MAX_ABS_NODE:
            values = torch.cat([evaluate_at_integers(first_node - 2, first_node), values])
            first_node -= 2
        elif is_significant[-1] and next_node <= _MAX_ABS_NODE:
            values = torch.cat([values, evaluate_at_integers(next_node, next_node + 2)])
        else:
            break
    total = values.sum(0)
    significant_nodes = [first_node + index for index, flag in enumerate(is_significant) if flag]
    if not significant_nodes:
        return total

    # Halve the step size until the result converges. Only the midpoints are new nodes.
    step = 1.0
    for _ in range(_MAX_REFINEMENTS):
        midpoint_chunks = create_node_chunks(
            significant_nodes[0] - 1 + step / 2, significant_nodes[-1] + 1, step
        )
        midpoint_sum = sum(integrand(nodes).sum(0) for nodes in midpoint_chunks)
        step /= 2
        previous_total = total
        total = total / 2 + step * midpoint_sum
        if not ((total - previous_total).abs() > _RELATIVE_TOLERANCE * magnitude + atol).any():
            return total
    warn_at_caller(
        f"An integral did not converge at a step size of {step:g}, so a moment may be inexact.",
        NumericalWarning,
    )
    return total


def map_nodes_to_half_line(t: Tensor) -> tuple[Tensor, Tensor]:
    """Compute ``exp(t - exp(-t))`` and its derivative.

    This substitution is for an integral over the positive numbers whose integrand decays exponentially.
    """
    decay = torch.exp(-t)
    nodes = torch.exp(t - decay)
    return nodes, nodes * (1 + decay)


def map_nodes_to_exponent(t: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """Compute ``rate * sinh(t)`` and its derivative.

    The exponential of the result is the exp-sinh substitution, for an integrand on the positive numbers that
    decays like a power. Its sigmoid is the tanh-sinh substitution, for a finite interval. The exponent is
    returned so that the caller can compute weights that would overflow as logarithms.
    """
    return rate * t.sinh(), rate * t.cosh()


def map_nodes_to_interval(t: Tensor, lower: Tensor | None, upper: Tensor | None) -> tuple[Tensor, Tensor]:
    """Map the real line onto an interval, for a density of unit width that is centered on 0.

    The nodes are evenly spaced where the density is significant. Their distance to a finite end decreases
    double-exponentially, so a non-smooth point or a high curvature there does not slow the convergence.

    Args:
        t: Points on the real line.
        lower: The lower end, or None for minus infinity.
        upper: The upper end, or None for infinity.

    Returns:
        The nodes in the interval, and their derivative with respect to ``t``.
    """
    t = 0.8 * t  # With this factor, a step size of 1 integrates a normal density to ten digits.
    # This is nearly linear for |t| < 7, and exponential beyond that.
    unbounded = t + 1e-3 * torch.sinh(t)
    derivative = 0.8 + 0.8e-3 * torch.cosh(t)
    if lower is not None:
        unbounded = unbounded + lower.detach().clamp_min(0)
    if upper is not None:
        unbounded = unbounded + upper.detach().clamp_max(0)
    nodes = unbounded
    if lower is not None:
        nodes = lower + softplus(unbounded - lower, threshold=40)
        derivative = derivative * torch.sigmoid(unbounded - lower)
    if upper is not None:
        nodes = nodes - softplus(unbounded - upper, threshold=40)
        derivative = derivative * torch.sigmoid(upper - unbounded)
    if lower is not None and upper is not None:
        derivative = derivative * -torch.expm1(lower - upper)
    return nodes, derivative
