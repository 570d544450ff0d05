"""Targets in latent units: the one value that a likelihood passes to solvers and distributions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..solvers.base import Solver
from ..solvers.noise import add_variance
from ..transports import Mixing
from .base import ObservationModel
from .expectation_propagation import Sites, find_sites


@dataclass(frozen=True, eq=False)
class LatentObservations:
    """Warped targets with their noise. Tensors have shape ``... x n``, with any tasks interleaved.

    Attributes:
        values: The latent targets. A censored one is at its bound.
        log_derivative: The warp's log derivative at each target.
        noise: The latent noise covariance when the copula's variance multiplier ``v`` is 1, or None.
        observation_model: The model of the rows that are not observed directly (censored ones), or None.
        sites: In the result of :meth:`compute_pseudo_observations`, the sites. Otherwise None.
    """

    values: Tensor
    log_derivative: Tensor
    noise: LinearOperator | None
    observation_model: ObservationModel | None = None
    sites: Sites | None = None

    @classmethod
    def from_event_shape(
        cls,
        values: Tensor,
        log_derivative: Tensor,
        noise: LinearOperator | None,
        model: ObservationModel | None,
        event_dim_count: int,
    ) -> Self:
        """Flatten tensors whose last ``event_dim_count`` dimensions are the rows and any tasks."""

        def flatten_event(tensor: Tensor) -> Tensor:
            return tensor.flatten(-event_dim_count)

        flat_model = None if model is None else model.map_tensors(flatten_event)
        return cls(flatten_event(values), flatten_event(log_derivative.expand_as(values)), noise, flat_model)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> LatentObservations:
        """Select or reshape rows by ``function``. The noise must be independent."""
        if self.noise is None:
            variance = self.values.new_zeros(self.values.shape[-1])
        else:
            variance = self.noise.diagonal()
        return LatentObservations(
            function(self.values),
            function(self.log_derivative),
            DiagLinearOperator(function(variance)),
            None if self.observation_model is None else self.observation_model.map_tensors(function),
        )

    def compute_pseudo_observations(self, solver: Solver, mean: Tensor, mixing: Mixing) -> Self:
        """Return Gaussian pseudo-observations, given the prior's solver, flat mean and mixing."""
        if self.observation_model is None:
            return self
        sites = find_sites(solver, self.noise, self.values - mean, self.observation_model, mixing)
        noise = add_variance(self.noise, sites.variance)
        return replace(
            self, values=self.values + sites.offset, noise=noise, observation_model=None, sites=sites
        )

    def compute_log_evidence(self, solver: Solver, mean: Tensor, mixing: Mixing) -> Tensor:
        """Compute the log density of the directly observed rows, plus the log probability of the others."""
        if self.observation_model is None:
            quadratic, log_det = solver.compute_quadratic_and_logdet(self.noise, self.values - mean)
            return mixing.compute_log_joint(quadratic, log_det, self.log_derivative)
        # The evidence is stationary in the sites, so they need no gradient. The latent target of a row with a
        # site, such as a censoring bound, gets its gradient through the residual.
        with torch.no_grad():
            sites = find_sites(solver, self.noise, self.values - mean, self.observation_model, mixing)
        noise = add_variance(self.noise, sites.variance)
        quadratic, log_det = solver.compute_quadratic_and_logdet(noise, self.values - mean + sites.offset)
        log_derivative = torch.where(self.observation_model.needs_site, sites.log_mass, self.log_derivative)
        return mixing.compute_log_joint(quadratic + sites.quadratic.sum(-1), log_det, log_derivative)
