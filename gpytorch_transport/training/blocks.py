"""The map from unconstrained real numbers to the values that one parameter's constraint allows.

The unconstrained value is the quantity that a ``DefaultPrior`` describes. For a parameter without bounds, it
is the value minus an offset, divided by a scale. For a parameter with a bound, it is the logarithm of the
distance from that bound, divided by the scale. A second bound compresses that distance into the interval.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from gpytorch.constraints import Interval
from torch import Tensor, nn
from torch.distributions.constraints import Constraint

from .._core.default_prior import DefaultPrior

# The log distance from a bound is clamped to this magnitude, so that its exponential is finite in float32.
_MAX_LOG_DISTANCE = 80.0
# The scale of a weight's coordinate, relative to the root mean square of the weights if that exceeds 1.
_RELATIVE_WEIGHT_SCALE = 0.05

#: The placeholder for a parameter that has no default prior. It is compared by identity.
UNKNOWN_PRIOR = DefaultPrior(0.0, 1.0)


class LatentStatistics(NamedTuple):
    """The mean and log standard deviation of the latent targets, each ``point_count x element_count x 1``."""

    mean: Tensor
    log_std: Tensor


@dataclass
class ParameterBlock:
    """The coordinates of one parameter.

    Attributes:
        name: The name of the parameter in the model.
        parameter: The raw parameter.
        constraint: Its GPyTorch constraint, or None.
        default_prior: The prior that defines the center and the scale of the coordinates.
        coordinates: The indices of the coordinates in the last dimension of a point.
        element_count: The number of independent batch elements.
        is_in_warp: Whether the parameter belongs to the warp.
        is_weight: Whether it holds network weights or inducing points, which have no prior and are not
            sampled.
        has_user_prior: Whether a registered prior depends on it. That prior replaces the default prior.
        prior_supports: The supports of such priors, which may be narrower than ``constraint``.
    """

    name: str
    parameter: nn.Parameter
    constraint: Interval | None
    default_prior: DefaultPrior
    coordinates: slice
    element_count: int
    is_in_warp: bool
    is_weight: bool
    has_user_prior: bool
    prior_supports: list[Constraint]

    def __post_init__(self) -> None:
        self._lower = self._stack_bounds("lower_bound", -math.inf).amax(0)
        self._upper = self._stack_bounds("upper_bound", math.inf).amin(0)
        has_lower = bool(self._lower.isfinite().all())
        has_upper = bool(self._upper.isfinite().all())
        self._is_bounded = has_lower or has_upper
        self._is_interval = has_lower and has_upper
        # The bound from which distances are measured, and the direction of the allowed values from there.
        self._bound = self._lower if has_lower else self._upper
        self._direction = 1 if has_lower else -1
        # These two margins keep the value strictly inside the bounds, so that the raw value is finite.
        self._min_distance = 1e-12 * self._bound.abs()
        self._width = (self._upper - self._lower) * (1 - 8 * torch.finfo(self.parameter.dtype).eps)

    def compute_raw_value(
        self, unconstrained: Tensor, statistics: LatentStatistics
    ) -> tuple[Tensor, Tensor | None]:
        """Map unconstrained values to values of the raw parameter.

        Args:
            unconstrained: ``point_count x element_count x -1`` values.
            statistics: The statistics of the latent targets at the same points.

        Returns:
            The raw values, with a first dimension for the points, and the log derivative of the constrained
            value with respect to ``unconstrained``. That is None unless a prior of the user's needs it.
        """
        log_scale = self._compute_log_scale(statistics.log_std)
        log_derivative = None
        if self._is_bounded:
            value, log_derivative = self._compute_bounded_value(unconstrained, log_scale)
        else:
            value = unconstrained if log_scale is None else unconstrained * log_scale.exp()
            value = value + self._compute_offset(statistics.mean)
            if self.has_user_prior and log_scale is not None:
                log_derivative = log_scale.expand_as(unconstrained)
        value = value.reshape(-1, *self.parameter.shape)
        raw = value if self.constraint is None else self.constraint.inverse_transform(value)
        return raw.to(self.parameter.dtype), log_derivative

    def read_unconstrained_value(self, statistics: LatentStatistics) -> Tensor:
        """Return the ``1 x element_count x -1`` unconstrained value of the parameter's current value."""
        raw = self.parameter.detach().double()
        value = self._group_by_element(raw if self.constraint is None else self.constraint.transform(raw))
        log_scale = self._compute_log_scale(statistics.log_std)
        scale = torch.ones_like(statistics.log_std) if log_scale is None else log_scale.exp()
        if not self._is_bounded:
            return (value - self._compute_offset(statistics.mean)) / scale
        distance = self._direction * (value - self._bound)
        distance = distance / (1 - distance / self._width).clamp_min(1e-12)
        minimum = self.default_prior.minimum
        excess = (distance.clamp_min(self._min_distance) / scale - minimum).clamp_min(minimum / 100)
        return excess.log().clamp_min(-_MAX_LOG_DISTANCE)

    def resolve_default_prior(self, statistics: LatentStatistics) -> None:
        """Adjust ``default_prior`` to the bounds, or replace it if it is unknown or they exclude it."""
        prior = None
        if self.default_prior is not UNKNOWN_PRIOR:
            prior = self._convert_prior_to_bounds(statistics.log_std[0])
        if prior is None:
            self.default_prior = UNKNOWN_PRIOR  # The current value is read without a scale or an offset.
            self.default_prior = self._build_fallback_prior(statistics)
            return
        if prior.maximum is not None and (
            self.has_user_prior or (self.read_unconstrained_value(statistics).exp() > prior.maximum).any()
        ):
            prior = replace(prior, maximum=None)  # The user's prior or initial value takes precedence.
        self.default_prior = prior

    def expand_prior_field(self, field: Tensor | float) -> Tensor:
        """Repeat a scalar or per-column field of a default prior to ``element_count x -1`` coordinates."""
        values = torch.atleast_2d(torch.as_tensor(field, dtype=torch.float64, device=self._lower.device))
        coordinate_count = self._lower.shape[-1]
        if coordinate_count % values.shape[-1] != 0:
            values = values.mean(-1, keepdim=True)
        return values.repeat(1, coordinate_count // values.shape[-1]).expand_as(self._lower)

    def _compute_bounded_value(
        self, log_distance: Tensor, log_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the constrained value, and its log derivative if the parameter has a prior of the user's."""
        prior = self.default_prior
        distance = log_distance.clamp(-_MAX_LOG_DISTANCE, _MAX_LOG_DISTANCE).exp()
        if prior.minimum:
            distance = distance + prior.minimum
        if log_scale is not None:
            distance = distance * log_scale.exp()
        distance = distance.clamp_min(self._min_distance)
        if prior.maximum is not None:
            distance = distance.clamp_max(prior.maximum)
        compression = None
        if self._is_interval:
            compression = 1 + distance / self._width
            distance = distance / compression
        value = torch.add(self._bound, distance, alpha=self._direction)
        if not self.has_user_prior:
            return value, None
        log_derivative = log_distance if log_scale is None else log_distance + log_scale
        if compression is not None:
            log_derivative = log_derivative - 2 * compression.log()
        return value, log_derivative

    def _convert_prior_to_bounds(self, log_std: Tensor) -> DefaultPrior | None:
        """Express ``default_prior`` in the log distance from the bound. Return None if that is impossible."""
        prior = self.default_prior
        if not self._is_bounded:
            return None if prior.is_positive else prior
        center = self.expand_prior_field(prior.center)
        if not prior.is_positive:
            lower_distance = center - self._lower
            upper_distance = self._upper - center
            is_inside_interval = (lower_distance > 0) & (upper_distance > 0) & self._width.isfinite()
            if prior.power or prior.offset or not is_inside_interval.all():
                return None
            return DefaultPrior(
                (self._width * lower_distance / upper_distance).log(),
                prior.scale * self._width / (lower_distance * upper_distance),
            )
        log_scale = prior.power * log_std
        if (self._lower < 0).any() or (center + log_scale >= self._width.log()).any():
            return None
        if prior.series is not None:
            return None if (self._upper < 10 * self._lower).any() else prior
        distance = ((center + log_scale).exp() - self._lower).clamp_min(self._lower / 10)
        return replace(prior, center=distance.log() - log_scale)

    def _build_fallback_prior(self, statistics: LatentStatistics) -> DefaultPrior:
        """Return a prior around the current value, or around the midpoint if the bounds are an interval."""
        current = self.read_unconstrained_value(statistics)[0].nan_to_num(0.0, 0.0, 0.0)
        if self.is_weight:
            root_mean_square = current.square().mean().sqrt()
            return DefaultPrior(current, _RELATIVE_WEIGHT_SCALE * root_mean_square.clamp_min(1.0))
        if self._is_interval:
            return DefaultPrior(self._width.log(), 1.5)
        return DefaultPrior(current, 1.0 if self._is_bounded else current.abs().clamp_min(1.0))

    def _compute_log_scale(self, log_std: Tensor) -> Tensor | None:
        """Return the logarithm of the parameter's scale, or None if the scale is 1."""
        prior = self.default_prior
        if prior.is_positive and prior.offset is not None:
            return prior.power * log_std + prior.offset()
        return prior.power * log_std if prior.power else None

    def _compute_offset(self, latent_mean: Tensor) -> Tensor | float:
        """Return the value of a parameter without bounds at which its unconstrained value is zero."""
        prior = self.default_prior
        offset = latent_mean if prior.is_mean else 0.0
        return offset if prior.offset is None else offset + prior.offset()

    def _stack_bounds(self, attribute: str, default: float) -> Tensor:
        """Stack this bound of ``constraint`` and of each prior support, each as ``element_count x -1``."""
        bounds = []
        for source in (self.constraint, *self.prior_supports):
            bound = torch.as_tensor(getattr(source, attribute, default), device=self.parameter.device)
            bounds.append(self._group_by_element(bound.expand_as(self.parameter)))
        return torch.stack(bounds)

    def _group_by_element(self, values: Tensor) -> Tensor:
        return values.detach().double().reshape(self.element_count, -1)
