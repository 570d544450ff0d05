"""The likelihood methods that treat each row separately, which variational models and their losses call."""

import math
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.utils.quadrature import GaussHermiteQuadrature1D
from linear_operator import LinearOperator
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal

from .._core.modules import take_snapshot
from ..distributions import TransportDistribution, TransportMarginals
from ..transports import Warp
from .training_data import TrainingDataMixin


class VariationalMixin(TrainingDataMixin):
    """The part of ``TransportLikelihoodBase`` that serves variational models.

    It uses the warp, the mixing, ``marginal``, ``compute_latent_noise`` and ``_create_prior`` of that class.
    """

    def log_marginal(
        self, observations: Tensor, function_dist: Distribution, *params: Any, **kwargs: Any
    ) -> Tensor:
        """Compute the marginal log density of each row's observation, including noise.

        Args:
            observations: Targets in data units, of shape ``batch x n`` or ``batch x n x num_tasks``.
            function_dist: A latent ``MultivariateNormal``, or a transport model's noise-free prediction.
            *params: The inputs, if the warp or the noise depends on them.
            **kwargs: ``noise``, for known variances in squared data units.

        Returns:
            ``batch x n`` log densities, summed over any tasks.

        Raises:
            RuntimeError: If :meth:`initialize_from_data` is required and has not been called.
        """
        self._prepare_variational_batch(observations, function_dist, params)
        noisy_distribution = self.marginal(function_dist, *params, **kwargs)
        return self._sum_over_tasks(noisy_distribution.marginal_log_prob(observations))

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Distribution:
        """Create the conditional distribution ``p(y | f)``.

        Args:
            function_samples: ``f`` in *latent* units, of shape ``... x n`` or ``... x n x num_tasks``.
            *params: The inputs, if the warp or the noise depends on them.
            **kwargs: ``noise``, for known variances in squared data units.

        Returns:
            Independent distributions in data units, with batch shape ``... x n``.

        Raises:
            NotImplementedError: If the copula is not Gaussian.
        """
        self._require_independent_noise("p(y | f)")
        warp = take_snapshot(self.get_warp_at(params[0] if params else None))

        def compute_log_noise_scale(variance: Tensor) -> Tensor:
            return warp.compute_log_noise_scale(warp.to_observed(function_samples), variance)

        noise = self.compute_latent_noise(function_samples.shape, compute_log_noise_scale, *params, **kwargs)
        noise_stddev = self._get_noise_variances(noise).sqrt()
        marginals = TransportMarginals(function_samples, noise_stddev, warp, self.get_mixing())
        return Independent(marginals, 1) if self.task_shape else marginals

    def expected_log_prob(
        self, target: Tensor, input: MultivariateNormal | TransportDistribution, *params: Any, **kwargs: Any
    ) -> Tensor:
        """Compute ``E[log p(y | f)]`` for each row.

        Args:
            target: Targets in data units, of shape ``batch x n`` or ``batch x n x num_tasks``.
            input: The distribution of ``f``: a latent Gaussian, or a transport model's prediction.
            *params: The inputs, if the warp or the noise depends on them.
            **kwargs: ``noise``, for known variances in squared data units.

        Returns:
            ``batch x n`` expected log densities, summed over any tasks.

        Raises:
            NotImplementedError: If the copula is not Gaussian.
            RuntimeError: If :meth:`initialize_from_data` is required and has not been called.
        """
        self._require_independent_noise("expected_log_prob")
        self._prepare_variational_batch(target, input, params)
        signal = input.latent if isinstance(input, TransportDistribution) else input
        observations = self._create_prior(signal, params, kwargs).compute_latent_observations(target)
        latent = observations.values.unflatten(-1, signal.event_shape)
        log_derivative = observations.log_derivative.unflatten(-1, signal.event_shape)
        variance = self._get_noise_variances(observations.noise)
        squared_error = (latent - signal.mean).square() + signal.variance
        log_probs = log_derivative - (squared_error / variance + torch.log(2 * math.pi * variance)) / 2
        if observations.observation_model is not None:
            model = observations.observation_model.map_tensors(
                lambda tensor: tensor.unflatten(-1, signal.event_shape)
            )
            offset_mean, offset_stddev, _ = torch.broadcast_tensors(
                signal.mean - latent, signal.stddev, variance
            )
            quadrature = GaussHermiteQuadrature1D().to(latent)
            log_masses = quadrature(
                lambda offsets: model.compute_log_mass(offsets, variance.sqrt()),
                Normal(offset_mean, offset_stddev),
            )
            log_probs = torch.where(model.needs_site, log_masses, log_probs)
        return self._sum_over_tasks(log_probs)

    def _prepare_variational_batch(self, targets: Tensor, latent: Distribution, params: tuple) -> None:
        """Require initialization if it is needed, because a minibatch cannot initialize a warp."""
        if not isinstance(latent, MultivariateNormal):
            return
        uninitialized = [
            layer for layer in self.modules() if isinstance(layer, Warp) and layer.needs_initialization
        ]
        if uninitialized or (self.training and self.drop_outliers and self.has_many_ties is None):
            name = type(uninitialized[0]).__name__ if uninitialized else "drop_outliers=True"
            raise RuntimeError(
                f"{name} depends on all the training targets, which a variational model does not store. Call "
                "likelihood.initialize_from_data(train_x, train_y) before training."
            )
        if self.has_many_ties is None:
            # The fraction of ties is unknown. Censoring is correct for any fraction, and costs nothing here.
            values = targets if targets.is_floating_point() else targets.to(latent.loc.dtype)
            warp = self.get_warp_at(params[0] if params else None)
            if warp.support(values).get_bound_side(values).any():
                self.has_many_ties = True

    def _get_noise_variances(self, noise: LinearOperator | None) -> Tensor:
        """Return the diagonal of ``noise`` in the shape of the targets."""
        if noise is None:
            raise ValueError("noise is not known for these points. Pass noise=, with one variance for each.")
        return noise.diagonal().unflatten(-1, (-1, *self.task_shape))

    def _sum_over_tasks(self, values: Tensor) -> Tensor:
        return values.sum(-1) if self.task_shape else values

    def _require_independent_noise(self, quantity_name: str) -> None:
        if not self.get_mixing().is_gaussian or not self.supports_kernel:
            raise NotImplementedError(
                f"{quantity_name} is not defined for separate rows under a non-Gaussian copula, because the "
                "noise and the signal share one random scale. Use likelihood(model(x)) or log_marginal, or "
                "train with ExactMarginalLogLikelihood."
            )
