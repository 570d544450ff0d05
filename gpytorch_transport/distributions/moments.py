"""Means and variances of ``warp.to_data(loc + scale * z)``, where a mixing gives the distribution of ``z``.

Each point uses the cheapest of three quadrature rules whose error estimate is small enough: the trapezoidal
rule, a piecewise Gauss-Legendre rule that splits at the warp's breakpoints, and an adaptive rule.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.modules import map_tensors
from ..numerics import rules
from ..transports import Mixing, Warp
from .adaptive_moments import integrate_adaptively

# A fixed rule is accepted if a rule of half its size has a relative error below the first value, and its
# outermost nodes contribute a fraction below the second.
_RELATIVE_TOLERANCE = 2e-6
_MAX_END_FRACTION = 1e-8
# Tails heavier than those of a Student-t with 11 degrees of freedom skip the fixed rules.
_MAX_QUADRATURE_RATE = 0.3
# Up to this many points, the piecewise rule for all is cheaper than partitioning them between two rules.
_MAX_UNPARTITIONED_POINTS = 256
# The piecewise rule has separate nodes for each point, so chunks of points limit its memory.
_CHUNK_POINTS = 2**14
_CHUNK_ENTRIES = 2**16


class _Marginals(NamedTuple):
    """The distributions of some points. ``loc`` and ``scale`` are in float64 and have the full shape."""

    loc: Tensor
    scale: Tensor
    warp: Warp
    mixing: Mixing

    def select(self, mask: Tensor) -> _Marginals:
        """Return the points at which ``mask`` is true, in one dimension."""

        def select_points(tensor: Tensor) -> Tensor:
            return tensor.expand(self.loc.shape)[mask] if tensor.numel() > 1 else tensor.reshape(-1)

        warp = map_tensors(self.warp, select_points) if self.warp.varies else self.warp
        return _Marginals(self.loc[mask], self.scale[mask], warp, self.mixing.map(select_points))

    def compute_coordinates(self, latent_values: list[Tensor]) -> list[Tensor]:
        """Convert ``latent_values`` to each point's quadrature coordinate."""
        return [
            self.mixing.to_quadrature_coordinate((value - self.loc) / self.scale) for value in latent_values
        ]


#: Returns the mean and the variance, stacked along a new first dimension.
_Integrator = Callable[[_Marginals], Tensor]
#: Returns the stacked moments, and a mask of the points at which they are accurate.
_FixedRule = Callable[[_Marginals], tuple[Tensor, Tensor]]


def compute_mean_and_variance(loc: Tensor, scale: Tensor, warp: Warp, mixing: Mixing) -> tuple[Tensor, ...]:
    """Compute the mean and variance in data units. They use float64, but have the dtype of ``loc``."""
    points = _Marginals(loc.double(), scale.double(), warp, mixing)
    return _compute_stacked_moments(points).to(loc.dtype).unbind()


def _compute_stacked_moments(points: _Marginals) -> Tensor:
    loc, _, warp, mixing = points
    tail_index = mixing.tail_index(loc)
    rate = mixing.get_quadrature_rate(loc).max().item()
    # Fixed rules cannot detect that a moment is infinite, so it must exist by a wide margin.
    has_light_tails = rate < _MAX_QUADRATURE_RATE and all(
        torch.where(tail_index.isinf(), tail.exp_power <= 1, 4 * tail.power < tail_index).all()
        for tail in warp.growth(loc)
    )
    if not (has_light_tails and loc.numel()):
        return _apply_adaptive_rule(points)

    range_factor = 1 + 10 * rate**2  # The integration range, relative to that for a normal distribution.
    piecewise = partial(
        _integrate_with_fallback, partial(_apply_piecewise_rule, range_factor), _apply_adaptive_rule
    )
    trapezoidal = partial(_integrate_with_fallback, partial(_apply_trapezoidal_rule, range_factor), piecewise)
    is_nonsmooth = torch.zeros_like(loc, dtype=torch.bool)
    for coordinate in points.compute_coordinates(warp.get_nonsmooth_points(loc)):
        is_nonsmooth |= coordinate.abs() < rules.MAX_SPLIT_DISTANCE * range_factor
    if loc.numel() <= _MAX_UNPARTITIONED_POINTS and is_nonsmooth.any():
        return piecewise(points)
    return _integrate_by_mask(points, is_nonsmooth, piecewise, trapezoidal)


def _integrate_by_mask(
    points: _Marginals, mask: Tensor, if_true: _Integrator, if_false: _Integrator
) -> Tensor:
    """Apply ``if_true`` to the points in ``mask``, and ``if_false`` to the others."""
    if mask.all():
        return if_true(points)
    if not mask.any():
        return if_false(points)
    moments = points.loc.new_zeros(2, *mask.shape).masked_scatter(mask, if_true(points.select(mask)))
    return moments.masked_scatter(~mask, if_false(points.select(~mask)))


def _integrate_with_fallback(rule: _FixedRule, fallback: _Integrator, points: _Marginals) -> Tensor:
    """Apply ``rule``, and then ``fallback`` to the points at which it is not accurate."""
    moments, is_accurate = rule(points)
    if is_accurate.all():
        return moments
    if moments.requires_grad or not is_accurate.any():
        # A point at which the rule overflowed would make the gradients NaN, so repeat the rule without it.
        return _integrate_by_mask(points, is_accurate, lambda subset: rule(subset)[0], fallback)
    return moments.masked_scatter(~is_accurate, fallback(points.select(~is_accurate)))


def _apply_adaptive_rule(points: _Marginals) -> Tensor:
    return integrate_adaptively(*points)


def _apply_trapezoidal_rule(range_factor: float, points: _Marginals) -> tuple[Tensor, Tensor]:
    return _apply_fixed_rule(points, *rules.build_trapezoidal_rule(points.loc, range_factor))


def _apply_piecewise_rule(range_factor: float, points: _Marginals) -> tuple[Tensor, Tensor]:
    loc = points.loc
    if loc.numel() > _CHUNK_POINTS:
        chunk_ids = torch.arange(loc.numel(), device=loc.device).view(loc.shape) // _CHUNK_POINTS
        results = [
            _apply_piecewise_rule(range_factor, points.select(chunk_ids == chunk_id))
            for chunk_id in chunk_ids.unique()
        ]
        moments, is_accurate = (torch.cat(chunks, dim=-1) for chunks in zip(*results, strict=True))
        return moments.view(2, *loc.shape), is_accurate.view(loc.shape)
    breakpoints = points.compute_coordinates(points.warp.joints(loc))
    split_points = [
        point for point in breakpoints if (point.abs() < rules.MAX_SPLIT_DISTANCE * range_factor).any()
    ]
    return _apply_fixed_rule(points, *rules.build_piecewise_rule(split_points, loc, range_factor))


def _apply_fixed_rule(
    points: _Marginals, nodes: Tensor, weights: Tensor, node_factors: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the stacked moments by a rule from ``numerics.rules``, and a mask of the accurate ones.

    The first row of ``weights`` gives the integral, the last row the contribution of the outermost nodes, and
    the other rows error estimates.
    """
    loc, scale, warp, mixing = points
    median = warp.to_observed(loc)
    chunk_size = max(_CHUNK_ENTRIES // loc.numel(), 1)
    # The sums for the first and the second moment about the median.
    first_sums = loc.new_zeros(())
    second_sums = loc.new_zeros(())
    for start in range(0, len(nodes), chunk_size):
        chunk = slice(start, start + chunk_size)
        z, log_density = mixing.from_quadrature_coordinate(nodes[chunk])
        residuals = warp.to_observed(torch.addcmul(loc, scale, z)) - median
        density = log_density.exp()
        if node_factors is not None:
            density = density * node_factors[chunk]
        terms = residuals * density
        first_sums = first_sums + weights[:, chunk] @ terms.reshape(len(terms), -1)
        second_sums = second_sums + weights[:, chunk] @ (terms * residuals).reshape(len(terms), -1)
    first_sums = first_sums.view(-1, *loc.shape)
    second_sums = second_sums.view(-1, *loc.shape)
    first_moment = first_sums[0]
    second_moment = second_sums[0]
    with torch.no_grad():
        error = torch.maximum(first_sums[1:-1].abs() * second_moment.sqrt(), second_sums[1:-1].abs()).amax(0)
        covers_tails = second_sums[-1] < _MAX_END_FRACTION * second_moment
        is_accurate = (error < _RELATIVE_TOLERANCE * second_moment) & covers_tails
    return torch.stack([median + first_moment, second_moment - first_moment.square()]), is_accurate
