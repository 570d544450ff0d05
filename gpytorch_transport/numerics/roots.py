"""Quantiles of distributions for which only the cdf and the density are available."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.errors import NumericalError

_MAX_STEPS = 200


def invert_cdf(
    cdf: Callable[[Tensor], Tensor],
    log_density: Callable[[Tensor], Tensor],
    p: Tensor,
    lower: Tensor,
    upper: Tensor,
    start: Tensor,
) -> Tensor:
    """Find the smallest ``y`` with ``cdf(y) >= p``, by Newton's method with bisection as a fallback.

    Args:
        cdf: The cdf. It may be discontinuous at ``lower`` and ``upper``.
        log_density: The logarithm of the derivative of ``cdf``.
        p: The probabilities.
        lower: A lower bound of the result. If ``cdf`` has parameters that need gradients, then ``lower`` or
            ``p`` must require a gradient.
        upper: An upper bound of the result.
        start: The initial iterate.

    Returns:
        The quantiles, with first derivatives by implicit differentiation.

    Raises:
        NumericalError: If the iteration does not converge.
    """
    float_info = torch.finfo(start.dtype)
    with torch.no_grad():
        max_abs_value = float_info.max**0.5
        bracket_lower = lower.clamp(-max_abs_value, max_abs_value)
        bracket_upper = upper.clamp(-max_abs_value, max_abs_value)
        is_at_lower = cdf(bracket_lower) >= p
        is_at_upper = cdf(torch.nextafter(bracket_upper, bracket_lower)) < p
        y = start.clamp(bracket_lower, bracket_upper)
        is_converged = is_at_lower | is_at_upper
        target_z = torch.special.ndtri(p)
        tolerance = (float_info.eps**0.5 * torch.minimum(p, 1 - p)).clamp_min(4 * float_info.eps * p)
        last_step_size = bracket_upper - bracket_lower
        for _ in range(_MAX_STEPS):
            level = cdf(y)
            density = log_density(y).exp()
            is_below_root = level < p
            bracket_lower = torch.where(is_below_root, y, bracket_lower)
            bracket_upper = torch.where(is_below_root, bracket_upper, y)
            # The normal quantile of a cdf is nearly affine, so Newton's method on it also works in the tails.
            z = torch.special.ndtri(level)
            step = (target_z - z) * torch.exp(-z * z / 2) * (2 * torch.pi) ** -0.5 / density
            newton_y = y + step
            is_in_bracket = (newton_y >= bracket_lower) & (newton_y <= bracket_upper)
            is_accepted = is_in_bracket & (step.abs() <= last_step_size)
            is_within_tolerance = (level - p).abs() <= tolerance
            fallback_y = torch.where(is_within_tolerance, y, _compute_midpoint(bracket_lower, bracket_upper))
            next_y = torch.where(is_accepted, newton_y, fallback_y)
            last_step_size = (next_y - y).abs()
            y = torch.where(is_converged, y, next_y)
            is_converged = is_converged | is_within_tolerance | (last_step_size <= float_info.eps * y.abs())
            if is_converged.all():
                break
        else:
            raise NumericalError(
                f"The search for a quantile did not converge in {_MAX_STEPS} steps. Check the prediction "
                "for NaN."
            )
    if torch.is_grad_enabled() and (lower.requires_grad or p.requires_grad):
        # This term is zero, and its gradient is that of the implicit function theorem.
        residual = cdf(y) - p
        y = y - (residual - residual.detach()) / log_density(y).exp().detach().clamp_min(float_info.tiny)
    return torch.where(is_at_lower, lower, torch.where(is_at_upper, upper, y))


def _compute_midpoint(lower: Tensor, upper: Tensor) -> Tensor:
    """Compute the geometric mean where both ends have the same sign, and otherwise the arithmetic mean."""
    has_same_sign = lower.sign() * upper.sign() > 0
    return torch.where(has_same_sign, upper * (lower / upper).sqrt(), lower / 2 + upper / 2)
