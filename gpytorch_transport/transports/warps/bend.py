"""A two-sided Box-Cox warp, for data with any offset, scale and skewness."""

import math
from collections.abc import Sequence
from typing import override

import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..._core.default_prior import DefaultPrior
from ..._core.hyperparameters import Hyperparameter, Value
from ..._core.modules import cache_in_snapshot
from ...numerics.special import expm1_over, log1p_over
from .support import Growth
from .warp import Warp

# The latent value of the largest training target. That of the smallest is its negative.
_LATENT_BOUND = 2.0

# The scale is at least this fraction of the distance between the steep end and the next distinct target.
# Otherwise, ties at that end would increase the likelihood without limit.
_MIN_SCALE_FRACTION = 0.1

# The buffers that initialize_from_data sets. The first two are the range of the targets. The others define
#     asymmetry = least + width * sigmoid(centre + rate * bend),
# whose absolute value is log(1 + range / scale), and which is positive if the upper end is the steep one.
_INITIAL_BUFFERS = {
    "lower": -_LATENT_BOUND,
    "upper": _LATENT_BOUND,
    "least": -4.0,
    "width": 8.0,
    "centre": 0.0,
    "rate": 0.5,
}


class Bend(Warp):
    """A Box-Cox warp of the distance from one end of the targets' range, and affine outside that range.

    The Box-Cox function is applied to ``1 + distance / scale``. It expands the values near that end and
    compresses a long tail at the other. The smallest and largest training targets map to -2 and 2, whatever
    their offset and scale. Since the warp is affine outside them, it accepts any real value, and predictions
    have every moment that the copula has.

    Args:
        bend: The initial asymmetry parameter, which is learned. It determines both the end and the scale: as
            it increases, the steep part moves from the lower end to the upper end, and the warp is affine in
            between. At the default of 0, the end is the one nearer to the median of the distinct targets, and
            the scale is about the distance between that end and the median.
        power: The initial Box-Cox exponent, which is non-negative and learned. At 0 the warp is logarithmic,
            and at 1 it is affine. The default is 0.3.
        bend_prior: A prior on ``bend``.
        bend_constraint: A constraint on ``bend``. By default there is none.
        power_prior: A prior on ``power``.
        power_constraint: A constraint on ``power``. The default is ``Positive()``.
        batch_shape: The batch shape of the hyperparameters. An initial value is a number or has this shape.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Bend
        >>> warp = Bend()
        >>> warp.initialize_from_data(torch.tensor([100.0, 101.0, 103.0, 150.0]))
        >>> [round(x, 3) for x in warp.to_latent(torch.tensor([100.0, 150.0])).tolist()]
        [-2.0, 2.0]
    """

    bend = Hyperparameter(0.0, default_prior=DefaultPrior(0.0, 2.0, is_positive=False))
    power = Hyperparameter(0.3, at_least=0, default_prior=DefaultPrior(-1.2, 1.0))
    lower: Tensor
    upper: Tensor

    def __init__(
        self,
        bend: Value | None = None,
        power: Value | None = None,
        *,
        bend_prior: Prior | None = None,
        bend_constraint: Interval | None = None,
        power_prior: Prior | None = None,
        power_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        self.register_hyperparameter("bend", bend, bend_prior, bend_constraint)
        self.register_hyperparameter("power", power, power_prior, power_constraint)
        for name, value in _INITIAL_BUFFERS.items():
            self.register_buffer(name, torch.full_like(self.bend, value, dtype=torch.float64))

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y, power = self.cast(y, "power")
        end, signed_range, max_distance, latent_end, max_box_cox = self._compute_coefficients(y)
        distance = (end - y) / signed_range * max_distance
        clamped = distance.clamp(torch.zeros_like(max_distance), max_distance)
        log_base = clamped.log1p()
        log_derivative = (power - 1) * log_base
        # The second term is the affine continuation outside the range of the targets.
        box_cox = torch.addcmul(expm1_over(power, log_base), distance - clamped, log_derivative.exp())
        factor = 2 * latent_end / max_box_cox
        latent = latent_end - factor * box_cox
        return latent, log_derivative + ((factor * max_distance).abs().log() - signed_range.abs().log())

    @override
    def to_data(self, x: Tensor) -> Tensor:
        x, power = self.cast(x, "power")
        end, signed_range, max_distance, latent_end, max_box_cox = self._compute_coefficients(x)
        box_cox = (latent_end - x) * (max_box_cox / (2 * latent_end))
        clamped = box_cox.clamp(torch.zeros_like(max_box_cox), max_box_cox)
        log_base = log1p_over(power, clamped)
        distance = torch.addcmul(log_base.expm1(), box_cox - clamped, torch.exp((1 - power) * log_base))
        return end - signed_range / max_distance * distance

    @override
    @cache_in_snapshot
    def joints(self, like: Tensor) -> list[Tensor]:
        return [like.new_full((), -_LATENT_BOUND), like.new_full((), _LATENT_BOUND)]

    @override
    @cache_in_snapshot
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, 1), Growth.polynomial(like, 1)

    @override
    def is_affine_beyond(self, y: Tensor, upward: bool) -> bool:
        end = (self.upper if upward else self.lower).to(y.dtype)
        is_outside_range = y >= end if upward else y <= end
        if is_outside_range.all():
            return True
        # BoTorch stores a Python float in float32, which can move the best target just inside the range.
        return bool(((self.log_derivative(y) - self.log_derivative(end)).abs() < 1e-7).all())

    @override
    @torch.no_grad()
    def initialize_from_data(self, y: Tensor) -> None:
        targets = self.group_values(y, self.lower).sort(-1).values.double()
        median = _compute_distinct_median(targets)
        lower = targets[..., :1]
        upper = targets[..., -1:]
        # Constant targets get a range of 1, or a larger one if 1 would be lost in rounding.
        margin = torch.where(lower == upper, (1e-3 * lower.abs()).clamp_min(0.5), 0.0)
        lower = lower - margin
        upper = upper + margin

        lower_limit = _compute_max_asymmetry(targets - lower, upper - lower, y.dtype)
        upper_limit = _compute_max_asymmetry(upper - targets, upper - lower, y.dtype)
        min_asymmetry = -lower_limit
        width = lower_limit + upper_limit
        initial_asymmetry = (median - lower).log() - (upper - median).log()
        fraction = (initial_asymmetry - min_asymmetry).clamp(torch.full_like(width, 0.5), width - 0.5) / width
        buffers = {
            "lower": lower,
            "upper": upper,
            "least": min_asymmetry,
            "width": width,
            "centre": fraction.logit(),
            # At bend = 0, this gives the asymmetry a derivative of 1 with respect to bend.
            "rate": 1 / (width * fraction * (1 - fraction)),
        }
        for name, value in buffers.items():
            getattr(self, name).copy_(value.squeeze(-1))

    @property
    def needs_initialization(self) -> bool:  # type: ignore[override]
        """Whether all the data-dependent buffers still have their initial values."""
        return all((self.get_buffer(name) == value).all() for name, value in _INITIAL_BUFFERS.items())

    @cache_in_snapshot
    def _compute_coefficients(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Compute the ``batch x 1`` coefficients that both directions of the warp use.

        Returns:
            The steep end in data units; that end minus the other end; the range divided by the scale; the
            latent value of the steep end; and the Box-Cox function at the other end.
        """
        _, bend, power, lower, upper, min_asymmetry, width, center, rate = self.cast(
            like, "bend", "power", *_INITIAL_BUFFERS
        )
        asymmetry = torch.addcmul(min_asymmetry, width, torch.addcmul(center, rate, bend).sigmoid())
        is_upper_end = asymmetry > 0
        # The warp becomes affine as max_distance approaches 0. The offset avoids cancellation in gradients.
        max_distance = asymmetry.abs().expm1() + 1e-6
        sign = is_upper_end.to(like.dtype) * 2 - 1
        end = torch.where(is_upper_end, upper, lower)
        max_box_cox = expm1_over(power, max_distance.log1p())
        return end, (upper - lower) * sign, max_distance, sign * _LATENT_BOUND, max_box_cox


def _compute_distinct_median(sorted_targets: Tensor) -> Tensor:
    """Compute the median of the distinct values along the last dimension, which is kept with size 1."""
    is_first_occurrence = sorted_targets.diff(dim=-1, prepend=sorted_targets[..., :1] - math.inf) > 0
    distinct = torch.where(is_first_occurrence, sorted_targets, math.nan)
    lower_median = distinct.nanmedian(-1, keepdim=True).values
    upper_median = -(-distinct).nanmedian(-1, keepdim=True).values
    return (lower_median + upper_median) / 2


def _compute_max_asymmetry(distances: Tensor, target_range: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute the maximum of ``log(1 + range / scale)``, given the targets' distances from the steep end."""
    min_distance = torch.where(distances > 0, distances, math.inf).amin(-1, keepdim=True)
    limit = torch.log1p(target_range / (_MIN_SCALE_FRACTION * min_distance))
    return limit.clamp_max(math.log(torch.finfo(dtype).max) / 2)
