"""Quantities that the scores derive from a prediction's cdf: intervals, left limits and tail integrals."""

import math

import torch
from torch import Tensor

from .._core.isolation import ignore_warnings
from ..distributions import Predictive
from ..numerics.quadrature import integrate_real_line, map_nodes_to_exponent

# The relative rounding error of a float64 cdf.
_ROUNDING_ERROR = 1e-14
# The cdf is evaluated at this many values at once. A Student-t mixture needs thousands of floats each.
_CDF_CHUNK_SIZE = 2**12


def compute_central_interval(prediction: Predictive, level: float, name: str) -> Tensor:
    """Compute the equal-tailed interval at each point.

    Args:
        prediction: The predictive distribution.
        level: The probability of the interval.
        name: The name of ``level`` in error messages.

    Returns:
        The lower and the upper ends, stacked in the first dimension.

    Raises:
        ValueError: If ``level`` is not strictly between 0 and 1.
    """
    if not 0 < level < 1:
        raise ValueError(f"{name} must be between 0 and 1, but got {level}. Pass 0.95 for 95%.")
    return prediction.quantile([(1 - level) / 2, (1 + level) / 2])


def compute_cdf_left_limit(prediction: Predictive, y: Tensor) -> Tensor:
    """Compute ``P(Y < y)``, which differs from the cdf at an atom.

    Args:
        prediction: The predictive distribution.
        y: One value for each point.

    Returns:
        The cdf at the largest float below each value.
    """
    return prediction.cdf(torch.nextafter(y.detach(), y.new_tensor(-math.inf)))


def has_finite_crps(prediction: Predictive) -> Tensor:
    """Determine where the squared tail probabilities are integrable.

    They are if the mean is finite, or if they decay like ``|x|^-index`` with a tail index from 1/2 to 1.

    Args:
        prediction: The predictive distribution.

    Returns:
        A boolean for each point.
    """
    with ignore_warnings(RuntimeWarning):
        has_finite_mean = prediction.mean.isfinite()
    if has_finite_mean.all():
        return has_finite_mean

    def compute_tail_log_densities(distance: float) -> Tensor:
        ends = has_finite_mean.new_tensor([-distance, distance], dtype=torch.float64)
        return torch.stack([prediction.marginal_log_prob(end.expand(has_finite_mean.shape)) for end in ends])

    log_density_decrease = compute_tail_log_densities(1e100) - compute_tail_log_densities(1e130)
    tail_indices = log_density_decrease / math.log(1e30) - 1
    tail_index = tail_indices.nan_to_num(nan=math.inf).amin(0)
    # If the index is above 1 here although there is no mean, it keeps decreasing: the tail is no power law.
    return has_finite_mean | ((tail_index > 0.501) & (tail_index < 1.1))


class TailIntegrator:
    """Integrates the tail probability beyond ``x``, in float64, as ``x`` moves away from the median.

    Split at the median, no integrand has a discontinuity inside its range, whether from ``y`` or from an atom
    at a bound.

    Args:
        prediction: The predictive distribution.
        y: The observed value at each point.
        is_finite: For each point, whether the score is finite. Other points are excluded from the integrals,
            and make the average score infinite.

    Attributes:
        median: The median at each point.
        lower_bound: The lower bound of the support at each point.
        upper_bound: The upper bound of the support at each point.
    """

    def __init__(self, prediction: Predictive, y: Tensor, is_finite: Tensor) -> None:
        self._prediction = prediction
        self._y = y
        self._is_finite = is_finite
        self.median = prediction.median.double()
        self.lower_bound, self.upper_bound = prediction.quantile([0.0, 1.0]).double()
        # The width of each side is the distance beyond which a third of that side's probability lies, however
        # much probability an atom at the median has.
        probability_below = compute_cdf_left_limit(prediction, self.median)
        levels = torch.stack([probability_below, 2 + prediction.cdf(self.median)]) / 3
        quantiles = prediction.icdf(levels.clamp(_ROUNDING_ERROR, 1 - _ROUNDING_ERROR))
        widths = (quantiles - self.median).abs().maximum(_ROUNDING_ERROR * self.median.abs())
        self._lower_width, self._upper_width = widths

    def average_over_rows(self, values: Tensor) -> Tensor:
        """Average over the rows, with zero in place of the points whose score is infinite.

        Args:
            values: One value for each point.

        Returns:
            One average for each batch element and task.
        """
        return torch.where(self._is_finite, values, 0.0).mean(self._prediction.row_dim)

    def compute_score(self, score_at_median: Tensor) -> Tensor:
        """Compute the EAE or the CRPS at ``y``. The derivative of both is ``2 cdf(y) - 1``.

        Args:
            score_at_median: The average score if each observed value were the median.

        Returns:
            The average score for each batch element and task, in the dtype of ``y``.
        """
        y = self._y.double()
        average_distance = self.average_over_rows((y - self.median).abs())
        tail_integral = self.integrate_tail(y.clamp(self.lower_bound, self.upper_bound), power=1)
        increment = average_distance - 2 * tail_integral
        score = (score_at_median + increment).clamp_min(0)
        is_average_finite = torch.atleast_1d(self._is_finite).all(self._prediction.row_dim)
        return torch.where(is_average_finite, score, math.inf).to(self._y.dtype)

    def integrate_tail(self, end: Tensor, power: int) -> Tensor:
        """Integrate a power of the tail probability between the median and ``end``.

        Args:
            end: The other limit of integration at each point. It can be infinite, and on either side.
            power: The exponent of the tail probability, 1 or 2.

        Returns:
            The non-negative integrals, averaged over the rows.
        """
        offset = torch.atleast_1d(torch.where(self._is_finite, end - self.median, 0.0))
        is_upper_tail = offset > 0
        length = offset.abs()
        width = torch.where(is_upper_tail, self._upper_width, self._lower_width).minimum(length)
        relative_width = (width / length).nan_to_num(nan=0.0)
        chunk_size = max(_CDF_CHUNK_SIZE // max(offset.numel(), 1), 1)

        def evaluate_chunk(nodes: Tensor) -> Tensor:
            # In this change of variables, the distance from the median is near `width` at the node 5, and
            # approaches 0 and `length` double-exponentially.
            angle = (nodes.view(-1, *[1] * offset.dim()) - 5) / 4
            exponent, derivative = map_nodes_to_exponent(angle, 1.2)
            multiplier = exponent.exp()
            remaining_fraction = 1 / (1 + relative_width * multiplier)
            distance = width * multiplier * remaining_fraction
            cdf = self._prediction.cdf(self.median + torch.where(is_upper_tail, distance, -distance))
            survival = torch.where(cdf < 1 - _ROUNDING_ERROR, 1 - cdf, 0.0)
            tail = torch.where(is_upper_tail, survival, cdf)
            # The derivative of the distance is `distance * remaining_fraction * derivative / 4`.
            weighted_tail = torch.where(tail > 0, tail**power * distance * remaining_fraction, 0.0)
            return self.average_over_rows(weighted_tail * derivative / 4)

        def evaluate_integrand(nodes: Tensor) -> Tensor:
            return torch.cat([evaluate_chunk(chunk) for chunk in nodes.split(chunk_size)])

        error_scale = self.median.abs() + width
        if power == 1:
            # Far in the upper tail, `1 - cdf` is mostly rounding error. The tolerance can grow with `length`,
            # because a `y` at that distance makes the score equally large.
            error_scale = error_scale + length.nan_to_num(posinf=0.0) * is_upper_tail
        atol = self.average_over_rows(_ROUNDING_ERROR * error_scale)
        if not width.any():
            return torch.zeros_like(atol)
        return integrate_real_line(evaluate_integrand, atol, half_width=10, atol=atol)
