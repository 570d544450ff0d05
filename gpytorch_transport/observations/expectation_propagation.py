"""Expectation propagation (Minka, 2001): the fixed-point loop for any ``ObservationModel``.

An observation model describes rows whose noisy latent value is not observed directly. The loop replaces the
likelihood of each such row by a *site*: a Gaussian pseudo-observation at an offset from the row's latent
target, with additional noise. All sites are updated in parallel, so a sweep costs one leave-one-out pass of
the solver, whichever solver that is.

The variance multiplier ``v`` is approximated as independent of the unobserved latent values, given the data.
Those then depend on ``v`` only through ``E[1 / v]``, and ``v`` depends on them only through the expected
quadratic form.

The loop's *state* is one float64 vector for each batch element. It concatenates the site precisions, the
precision-weighted offsets and ``log E[1 / v]``.
"""

import math
from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from .._core.modules import concatenate_tensors
from .._core.validation import warn_at_caller
from ..solvers.base import Solver
from ..solvers.noise import scatter_rows
from ..transports import Mixing
from .acceleration import AndersonAccelerator
from .base import ObservationModel

# The error is the root mean square change of the posterior moments at the site rows, in posterior standard
# deviations. The evidence is stationary in the sites, so its own error is about the square of that.
_TOLERANCE = 1e-4
_LARGE_DATA_TOLERANCE = 1e-3
_LARGE_DATA_ROW_COUNT = 5000
_MAX_ERROR_WITHOUT_WARNING = 0.1
_MAX_SWEEPS = 60
# The initial sites are uninformative: their variance is this multiple of the mean squared residual.
_INITIAL_VARIANCE_FACTOR = 100.0


class Sites(NamedTuple):
    """The sites of ``... x n`` rows, in latent units. The first three are zero at a directly observed row.

    Attributes:
        offset: Added to the latent target.
        variance: Added to the latent noise variance.
        quadratic: Added to the quadratic form, to give its expectation over the unobserved latent values.
        log_mass: Replaces the warp's log derivative in the evidence, at a row that has a site.
        cavity_variance: The variance of such a row's noisy latent value given all other rows, at ``v = 1``.
    """

    offset: Tensor
    variance: Tensor
    quadratic: Tensor
    log_mass: Tensor
    cavity_variance: Tensor


def find_sites(
    solver: Solver, noise: LinearOperator | None, residual: Tensor, model: ObservationModel, mixing: Mixing
) -> Sites:
    """Iterate to the fixed point. If gradients are enabled, they propagate through all sweeps.

    Args:
        solver: The solver of the prior covariance.
        noise: The latent noise covariance, without the sites.
        residual: The ``... x n`` latent targets minus the prior mean.
        model: The model of the rows that need a site.
        mixing: The prior distribution of the variance multiplier.

    Warns:
        NumericalWarning: If the error is still large after the last sweep.
    """
    problem = _SiteProblem(solver, noise, residual, model, mixing)
    accelerator = AndersonAccelerator()
    state = problem.initial_state
    site_count = model.needs_site.count_nonzero(-1).clamp_min(1)
    tolerance = _LARGE_DATA_TOLERANCE if problem.row_count > _LARGE_DATA_ROW_COUNT else _TOLERANCE
    tolerance = max(tolerance, 10 * problem.eps**0.5)
    for sweep_index in range(_MAX_SWEEPS):
        sweep = _Sweep(problem, state)
        state, next_state = torch.broadcast_tensors(state, sweep.match_moments())
        update = next_state - state
        error = (sweep.normalize_update(update).detach().square().sum(-1) / site_count).sqrt()
        # A batch element that has converged keeps its state, so that its result is independent of the others.
        is_active = error > tolerance
        if not is_active.any():
            break
        if sweep_index > 0:  # The initial state is too far from the fixed point to extrapolate from.
            damped, extrapolated = accelerator.propose_iterates(state, update, error, sweep.normalize_update)
            next_state = _safeguard_extrapolation(damped, extrapolated)
        state = torch.where(is_active.unsqueeze(-1), next_state, state)
    if (error > _MAX_ERROR_WITHOUT_WARNING).any():
        warn_at_caller(
            f"Expectation propagation did not converge in {_MAX_SWEEPS} sweeps, so the result may be "
            "inaccurate. Raise the lower bound of noise_constraint.",
            NumericalWarning,
        )
    return Sites(*(scatter_rows(values, problem.site_rows, residual) for values in sweep.compute_sites()))


class _SiteProblem:
    """The data that all sweeps share, restricted to the rows that need a site in any batch element."""

    def __init__(
        self,
        solver: Solver,
        noise: LinearOperator | None,
        residual: Tensor,
        model: ObservationModel,
        mixing: Mixing,
    ) -> None:
        self.mixing = mixing
        self.row_count = residual.shape[-1]
        self.eps = torch.finfo(residual.dtype).eps
        self.site_rows = model.needs_site.reshape(-1, self.row_count).any(0).nonzero()[:, 0]
        self.model = model.map_tensors(lambda tensor: tensor[..., self.site_rows])
        if not torch.is_grad_enabled():  # Operators cache their results, and would keep ones without a graph.
            solver = solver.detach()
            noise = None if noise is None else noise.detach()
        self.solve = solver.prepare_repeated_solve(noise, residual, self.site_rows)
        self.independent_noise: Tensor | float = 0.0
        if isinstance(noise, DiagLinearOperator):
            self.independent_noise = noise.diagonal()[..., self.site_rows]
        mean_square = (residual.double().square().mean(-1, keepdim=True) + self.independent_noise).detach()
        initial_variance = _INITIAL_VARIANCE_FACTOR * torch.where(mean_square > 0, mean_square, 1.0)
        precision = torch.ones_like(self.model.needs_site) / initial_variance
        self.initial_state = _pack_state(precision, torch.zeros_like(precision), precision.new_zeros(1))


class _Sweep:
    """The cavities under one state, and the update that their tilted moments give.

    Variances are those at ``v = 1``, and ``rate`` is ``E[1 / v]``. For the covariance ``A`` and the residuals
    ``r``, both with the sites, ``alpha`` is ``A^-1 r`` and ``inverse_diagonal`` is the diagonal of ``A^-1``.
    """

    def __init__(self, problem: _SiteProblem, state: Tensor) -> None:
        self.problem = problem
        self.needs_site = problem.model.needs_site
        self.precision, weighted_offset, self.log_rate = _unpack_state(state)
        self.variance = torch.where(self.needs_site, 1 / self.precision, 0.0)
        self.offset = weighted_offset * self.variance
        self.rate = self.log_rate.exp()
        alpha, inverse_diagonal, self._compute_quadratic = problem.solve(self.offset, self.variance)
        self.alpha = alpha.double()
        self.inverse_diagonal = inverse_diagonal.double()
        # Rounding, or an approximate solver, can make the cavity variance smaller than the row's own noise.
        min_cavity_variance = problem.eps * self.variance + problem.independent_noise
        self.cavity_variance = (1 / self.inverse_diagonal - self.variance).maximum(min_cavity_variance)
        self.cavity_stddev = (self.cavity_variance / self.rate).sqrt()
        self.cavity_mean = self.offset - self.alpha / self.inverse_diagonal

    def match_moments(self) -> Tensor:
        """Return the state whose sites give each row the mean and the variance of its tilted distribution."""
        tilted = self.problem.model.compute_tilted_moments(self.cavity_mean, self.cavity_stddev)
        # A minimum reduction bounds the site variance, which limits cancellation in the next cavity.
        min_reduction = self.problem.eps**0.5
        reduction = tilted.variance_reduction + min_reduction * (1 - tilted.variance_reduction)
        precision = reduction / ((1 - reduction) * self.cavity_variance)
        precision = torch.where(self.needs_site, precision, self.precision)
        weighted_offset = (
            precision * self.cavity_stddev * (tilted.cavity_mean + tilted.mean_shift / reduction)
        )
        weighted_offset = torch.where(self.needs_site, weighted_offset, 0.0)
        # If a site's precision is about to increase, its update is measured against the narrower posterior.
        self._posterior_variance = 1 / (1 / self.cavity_variance + precision.maximum(self.precision))
        return _pack_state(precision, weighted_offset, self._compute_next_log_rate())

    def normalize_update(self, update: Tensor) -> Tensor:
        """Convert a state update to relative changes of the posterior variances and standardized mean shifts.

        :meth:`match_moments` must have been called.
        """
        precision_update, weighted_offset_update, log_rate_update = _unpack_state(update)
        posterior_mean = self.offset - self.variance * self.alpha
        weighted_shift = weighted_offset_update - precision_update * posterior_mean
        variance_change = precision_update * self._posterior_variance
        mean_shift = weighted_shift * (self._posterior_variance * self.rate).sqrt()
        return _pack_state(variance_change, mean_shift, log_rate_update)

    def compute_sites(self) -> Sites:
        """Return the sites of this sweep's state, with their terms of the evidence."""
        correction = self._compute_quadratic_correction()
        squared_residual = self.rate * (self.alpha.square() / self.inverse_diagonal + correction)
        log_normalizer = torch.log(2 * math.pi / (self.rate * self.inverse_diagonal))
        site_log_density = -(squared_residual + log_normalizer) / 2
        log_mass = (
            self.problem.model.compute_log_mass(self.cavity_mean, self.cavity_stddev) - site_log_density
        )
        return Sites(self.offset, self.variance, correction, log_mass, self.cavity_variance)

    def _compute_quadratic_correction(self) -> Tensor:
        """Compute what each row's unobserved latent value adds to the expected quadratic form."""
        return self.variance * (self.inverse_diagonal / self.rate - self.alpha.square())

    def _compute_next_log_rate(self) -> Tensor:
        mixing = self.problem.mixing
        if mixing.is_gaussian:
            return self.log_rate
        quadratic = (self._compute_quadratic() + self._compute_quadratic_correction().sum(-1)).clamp_min(0)
        # Two more coordinates multiply the density by 1 / (2 pi v), so these give E[1 / v] and E[1 / v^2].
        row_count = self.problem.row_count
        log_density = mixing.log_density(quadratic, row_count)
        log_first_moment = mixing.log_density(quadratic, row_count + 2)
        log_second_moment = mixing.log_density(quadratic, row_count + 4)
        # The correction depends on the current rate. Without this feedback term, steps would be too short.
        relative_variance = torch.expm1(log_density + log_second_moment - 2 * log_first_moment)
        feedback = (self.variance * self.inverse_diagonal).sum(-1) * relative_variance / 2
        step = (log_first_moment - log_density + math.log(2 * math.pi)).unsqueeze(-1) - self.log_rate
        return self.log_rate + (step / (1 - feedback.clamp_max(0.9)).unsqueeze(-1)).clamp(-2, 2)


def _safeguard_extrapolation(damped: Tensor, extrapolated: Tensor) -> Tensor:
    """Return ``extrapolated``, or ``damped`` where a precision would near zero or the log rate would jump."""
    damped_precision, _, damped_log_rate = _unpack_state(damped)
    precision, _, log_rate = _unpack_state(extrapolated)
    is_site_safe = precision > damped_precision / 5
    is_rate_safe = (log_rate - damped_log_rate).abs() < 1
    return torch.where(_pack_state(is_site_safe, is_site_safe, is_rate_safe), extrapolated, damped)


def _pack_state(precision: Tensor, weighted_offset: Tensor, log_rate: Tensor) -> Tensor:
    return concatenate_tensors(concatenate_tensors(precision, weighted_offset, dim=-1), log_rate, dim=-1)


def _unpack_state(state: Tensor) -> tuple[Tensor, ...]:
    return state.split(state.shape[-1] // 2, dim=-1)
