"""The regressor's defaults: bounds and a warp from the targets, and kernels from the inputs."""

import math

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor

from ..kernels import CycleKernel, HyperbolicKernel
from ..likelihoods.training_data import is_point_mass
from ..transports import BoxCox, Chain, Logit, Reflected, Rescale, SinhArcsinh, Warp
from .policies import DEFAULT_POLICY, SelectionPolicy, WarpPolicy

# Nothing suggests a bound at zero if the targets have at least this many distinct values, and their range is
# less than this fraction of their minimum.
_MIN_DISTINCT_VALUES_FOR_RANGE = 5
_MIN_RELATIVE_RANGE_FOR_ZERO_BOUND = 0.1
# Ties at the minimum or the maximum indicate a bound if they outnumber the ties at every inner value by this
# factor. This many ties also do, unless the adjacent value is much more frequent, as in an unbounded tail.
_MIN_TIE_RATIO_FOR_BOUND = 3
_MIN_TIE_COUNT_FOR_BOUND = 10
# The median absolute deviation of a standard normal variable.
_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745


def infer_bounds(y: Tensor) -> tuple[float, float]:
    """Infer the lower and the upper bound of the support from the ``n`` targets ``y``.

    The minimum or the maximum of ``y`` is a bound if it has a point mass. Otherwise the lower bound is zero,
    unless a target is negative or all are far from zero. An absent bound is infinite.
    """
    values, counts = y.unique(return_counts=True)
    minimum = values[0].item()
    maximum = values[-1].item()
    is_far_from_zero = (
        len(values) >= _MIN_DISTINCT_VALUES_FOR_RANGE
        and maximum - minimum < _MIN_RELATIVE_RANGE_FOR_ZERO_BOUND * minimum
    )
    if _is_first_value_a_bound(counts):
        lower = minimum
    elif minimum >= 0 and not is_far_from_zero:
        lower = 0.0
    else:
        lower = -math.inf
    upper = maximum if _is_first_value_a_bound(counts.flip(0)) else math.inf
    return lower, upper


def choose_warp(
    y: Tensor, lower: float, upper: float, policy: WarpPolicy = DEFAULT_POLICY.warp
) -> list[Warp]:
    """Build warp layers that map the support to the real line, and can learn the skew and the tails of ``y``.

    Args:
        y: The ``n`` targets.
        lower: The closed lower bound of the support, or minus infinity.
        upper: The closed upper bound of the support, or infinity.
        policy: The conditions for each layer, and the constraints on its parameters.

    Returns:
        The layers, ordered from data units to latent units.
    """
    learns_shape = len(y.unique()) >= policy.min_distinct_values_for_shape
    bound_distances = torch.minimum(y - lower, upper - y)
    layers: list[Warp] = []
    if math.isfinite(lower) and math.isfinite(upper):
        layers = [_build_interval_warp(bound_distances, lower, upper)]
    elif math.isfinite(lower):
        layers = [_build_half_line_warp(y, lower, learns_shape, policy)]
    elif math.isfinite(upper):
        layers = [Reflected(_build_half_line_warp(-y, -upper, learns_shape, policy))]
    layers = append_standardization(layers, y)

    has_box_cox = math.isfinite(lower) != math.isfinite(upper)
    box_cox_models_shape = (
        has_box_cox and y.max() - y.min() >= policy.min_relative_range_for_power * bound_distances.min()
    )
    if learns_shape and (len(y) >= policy.min_rows_for_two_layers or not box_cox_models_shape):
        skew_constraint = Interval(-policy.max_skew, policy.max_skew)
        tail_constraint = GreaterThan(policy.min_tail)
        layers.append(SinhArcsinh(skew_constraint=skew_constraint, tail_constraint=tail_constraint))
    return layers


@torch.no_grad()
def append_standardization(layers: list[Warp], y: Tensor) -> list[Warp]:
    """Return ``layers`` and a fixed ``Rescale`` that standardizes the warped ``y`` by its median and MAD."""
    warp = Chain(*layers).to(y)
    warp.initialize_from_data(y)
    latent = warp.warp_targets(y, "y")[0]
    median = latent.median()
    absolute_deviations = (latent - median).abs()
    # For constant targets, their magnitude is the only information about the scale.
    default_deviation = 0.1 * median.abs().item() or 1.0
    median_deviation = _compute_positive_median(absolute_deviations, default_deviation)
    return [*warp, Rescale(median, median_deviation / _NORMAL_MEDIAN_ABSOLUTE_DEVIATION)]


def choose_kernels(x: Tensor, policy: SelectionPolicy) -> list[Kernel]:
    """Build the candidate kernels: a ``HyperbolicKernel`` and, for a single column, one that adds a cycle.

    Args:
        x: The ``n x d`` standardized features. Constant columns are zero, and the kernels ignore them.
        policy: The condition for the cycle kernel.
    """
    varying_columns = x.any(0).nonzero()[:, 0] if x.any() else torch.arange(1)
    kernels = [ScaleKernel(HyperbolicKernel(ard_num_dims=len(varying_columns)))]
    is_one_dimensional = len(varying_columns) == 1
    if is_one_dimensional and len(x[:, varying_columns].unique()) >= policy.min_distinct_inputs_for_cycle:
        trend = ScaleKernel(HyperbolicKernel())
        cycle = ScaleKernel(HyperbolicKernel() * CycleKernel())
        kernels.append(trend + cycle)
    if len(varying_columns) < x.shape[-1]:
        for kernel in kernels:
            kernel.active_dims = varying_columns
    return kernels


def _is_first_value_a_bound(counts: Tensor) -> bool:
    """Return whether the first of the distinct targets, which occur ``counts`` times, indicates a bound."""
    if len(counts) < 2 or not is_point_mass(counts[0], counts.sum()):
        return False
    if len(counts) > 2:
        is_dominant = counts[0] >= _MIN_TIE_RATIO_FOR_BOUND * counts[1:-1].max()
    else:
        is_dominant = counts[1] > 1
    is_frequent = counts[0] >= max(_MIN_TIE_COUNT_FOR_BOUND, counts[1].item() / 2)
    return bool(is_dominant or is_frequent)


def _build_interval_warp(bound_distances: Tensor, lower: float, upper: float) -> Warp:
    """Build a logit warp whose support includes ``lower`` and ``upper``."""
    quarter_range = (upper - lower) / 4
    margin = _compute_margin(bound_distances, quarter_range)
    tie_count = (bound_distances == 0).sum()
    is_censored = is_point_mass(tie_count, len(bound_distances)) and (bound_distances > 0).any()
    if not is_censored:
        return Logit(lower, upper, margin)
    # The margin can be learned, because censored ties do not drive it to zero. A wide margin suits clipped
    # values.
    initial_margin = torch.tensor(margin + quarter_range, dtype=torch.float64)
    return Logit(lower, upper, initial_margin, margin_constraint=GreaterThan(margin))


def _build_half_line_warp(y: Tensor, lower: float, learns_shape: bool, policy: WarpPolicy) -> Warp:
    """Build a Box-Cox warp whose support includes ``lower``. Its power is learned if ``learns_shape``."""
    bound_distances = y - lower
    scale = _compute_positive_median(bound_distances, 1.0)
    # A Student-t prediction has a variance if 2 / (power * tail) < df + n.
    min_power = min(2.4 / (policy.min_tail * (len(y) + 5)), 0.25)
    counts = bound_distances.unique(return_counts=True)[1]
    is_count_data = bound_distances.min() == 0 and len(counts) > 2 and is_point_mass(counts[:2].min(), len(y))
    if learns_shape:
        initial_power = 0.5
    elif is_count_data:
        # Among a few distinct counts, a censored zero stands for the values up to halfway to the next count.
        # A power of 2 halves that first step.
        initial_power = 2.0
    else:
        initial_power = 1.0
    shift = _compute_margin(bound_distances, scale) / scale
    box_cox = BoxCox(initial_power, shift, power_constraint=GreaterThan(min_power))
    box_cox.requires_grad_(learns_shape)
    return Chain(Rescale(lower, scale), box_cox)


def _compute_margin(bound_distances: Tensor, default_distance: float) -> float:
    """Return half the minimum positive distance from a bound, or half of ``default_distance`` without one."""
    positive_distances = bound_distances[bound_distances > 0]
    distance = positive_distances.min().item() if len(positive_distances) else default_distance
    if len(positive_distances) < len(bound_distances):
        # A tiny margin would map the targets on the bound far away from all other latent values.
        distance = max(distance, 0.02 * _compute_positive_median(bound_distances, default_distance))
    return distance / 2


def _compute_positive_median(values: Tensor, default: float) -> float:
    """Return the median of the positive ``values``, or ``default`` if there are none."""
    positive_values = values[values > 0]
    return positive_values.median().item() if len(positive_values) else default
