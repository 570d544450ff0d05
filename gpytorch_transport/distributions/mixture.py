"""A weighted mixture of predictions, each with its own hyperparameters."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, override

import torch
from linear_operator import LinearOperator, to_linear_operator
from torch import Tensor

from ..numerics.roots import invert_cdf
from .components import MixtureComponents
from .indexing import expand_index, normalize_index
from .joint import TransportDistribution
from .predictive import Predictive, cached_with_grad_mode

#: Adds a component's learned noise to its prediction.
AddNoise = Callable[..., TransportDistribution]


class TransportMixture(Predictive):
    """A mixture of :class:`TransportDistribution` components in data units, as an averaged model predicts.

    All points of one joint sample come from the same component. A mixture has no single warp or latent
    distribution, so it lacks the members that describe those, such as ``latent_loc``.

    Args:
        parts: One distribution for each component, or fewer distributions that each hold several components
            in a batch dimension. That dimension is ``-log_weights.dim()`` of their batch shape.
        log_weights: ``components x batch`` log weights, normalized over the components.
        likelihoods: The likelihood of each part, for :meth:`apply_likelihoods`.

    Examples:
        >>> import torch
        >>> from gpytorch.distributions import MultivariateNormal
        >>> from gpytorch_transport import TransportDistribution, TransportMixture
        >>> normal = TransportDistribution.from_gaussian(MultivariateNormal(torch.zeros(1), torch.eye(1)))
        >>> mixture = TransportMixture([normal, normal + 4.0], torch.tensor([0.5, 0.5]).log(), [])
        >>> round(mixture.mean.item(), 3), round(mixture.variance.item(), 3)
        (2.0, 5.0)
    """

    def __init__(self, parts: Sequence[Any], log_weights: Tensor, likelihoods: Sequence[AddNoise]) -> None:
        super().__init__(parts[0].event_shape)
        self._components = MixtureComponents(parts, log_weights)
        self._likelihoods = likelihoods

    @property
    def log_weights(self) -> Tensor:
        """The ``components x batch`` log weights."""
        return self._components.log_weights

    @property
    @override
    def point_template(self) -> Tensor:
        return self._components.point_template

    def apply_likelihoods(self, *params: Any, **kwargs: Any) -> TransportMixture:
        """Add each component's own noise. ``likelihood(mixture)`` calls this, and does not add its noise.

        Args:
            *params: Passed to each likelihood.
            **kwargs: Passed to each likelihood. ``noise`` holds known variances in squared data units, of
                shape ``... x event``.

        Returns:
            The mixture of the noisy predictions, with the same weights.
        """
        components = self._components
        if kwargs.get("noise") is not None:
            kwargs["noise"] = components.align_argument(kwargs["noise"], components.point_dim)
        noisy_parts = [
            likelihood(part, *params, **kwargs)
            for likelihood, part in zip(self._likelihoods, components.parts, strict=True)
        ]
        return TransportMixture(noisy_parts, self.log_weights, self._likelihoods)

    @property
    def mean(self) -> Tensor:
        """The ``batch x event`` mean in data units. It warns and is not finite where a component's is not."""
        return self._components.compute_average(self._evaluate_at_points(lambda part: part.mean))

    @property
    def variance(self) -> Tensor:
        """The ``batch x event`` variance in squared data units, within and between the components."""
        within = self._components.compute_average(self._evaluate_at_points(lambda part: part.variance))
        between = self._components.compute_average(self._mean_offsets.square())
        return torch.where(within.isfinite(), within + between, within)

    @property
    def median(self) -> Tensor:
        """The median in data units, of shape ``batch x event``."""
        return self.icdf(0.5)

    @property
    def covariance_matrix(self) -> Tensor:
        """The ``batch x N x N`` covariance in squared data units, of the ``N`` entries of a flattened event.

        Tasks are interleaved. The matrix is as accurate as those of the components.
        """
        self._require_covariance_memory()
        components = self._components
        dim = -2 - self.log_weights.dim()
        offsets = self._mean_offsets.flatten(-len(self._event_shape)).unsqueeze(-1)
        weights = self.log_weights.exp().to(offsets.dtype)[..., None, None]
        total = offsets.new_zeros(())
        for part, start, component_count in components.iterate_parts():
            covariance = components.align_result(part.copy_without_caches().covariance_matrix, dim)
            part_offsets = offsets.narrow(dim, start, component_count)
            part_weights = weights.narrow(0, start, component_count)
            total = total + (part_weights * (covariance + part_offsets * part_offsets.mT)).sum(dim)
        return total

    @property
    def lazy_covariance_matrix(self) -> LinearOperator:
        """:attr:`covariance_matrix` as a ``LinearOperator``."""
        return to_linear_operator(self.covariance_matrix)

    def cdf(self, value: float | Tensor) -> Tensor:
        """Compute ``P(Y <= value)`` at each point.

        Args:
            value: Values in data units, which broadcast against ``batch x event``. They may be infinite.

        Returns:
            Probabilities of the broadcast shape.

        Raises:
            ValueError: If ``value`` contains NaN or does not broadcast.
        """
        components = self._components
        y = components.align_argument(self._convert_value(value), components.point_dim)
        probabilities = self._evaluate_at_points(lambda part: part.cdf(y))
        # The weights sum to 1 only up to rounding, but a probability of 1 should be exact.
        is_certain = (probabilities == 1).all(components.point_dim)
        return torch.where(is_certain, 1.0, components.compute_average(probabilities).clamp_max(1))

    def marginal_log_prob(self, value: float | Tensor) -> Tensor:
        """Compute each point's marginal log density, or the log probability of a censored bound.

        Args:
            value: Values in data units, which broadcast against ``batch x event``.

        Returns:
            Log densities per data unit, of the broadcast shape. They are ``-inf`` outside the support.

        Raises:
            ValueError: If ``value`` is not finite or does not broadcast.
        """
        return self._components.compute_log_average(
            lambda part, y: part.marginal_log_prob(y), self._convert_value(value)
        )

    def log_probability_of_improvement(self, best: float | Tensor, maximize: bool = True) -> Tensor:
        """Compute ``log P(Y > best)`` at each point.

        Args:
            best: Thresholds in data units, which broadcast against ``batch x event``.
            maximize: If False, compute ``log P(Y < best)``.

        Returns:
            Log probabilities of the broadcast shape.

        Raises:
            ValueError: If ``best`` contains NaN or does not broadcast.
            TypeError: If ``maximize`` is not a boolean.
        """
        return self._components.compute_log_average(
            lambda part, y: part.log_probability_of_improvement(y, maximize), self._convert_value(best)
        )

    def log_expected_improvement(self, best: float | Tensor, maximize: bool = True) -> Tensor:
        """Compute ``log E[max(Y - best, 0)]`` at each point, by quadrature.

        Args:
            best: Thresholds in data units, which broadcast against ``batch x event``.
            maximize: If False, compute ``log E[max(best - Y, 0)]``.

        Returns:
            The logarithm of the expected improvement in data units, of the broadcast shape.

        Raises:
            ValueError: If ``best`` is not finite or does not broadcast.
            TypeError: If ``maximize`` is not a boolean.
        """
        return self._components.compute_log_average(
            lambda part, y: part.log_expected_improvement(y, maximize), self._convert_value(best)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the joint log density.

        Args:
            value: Values in data units, of shape ``... x event``.

        Returns:
            Log densities, of the shape to which ``...`` and ``batch`` broadcast.

        Raises:
            ValueError: If ``value`` is not finite, or its shape does not end in the event shape.
        """
        components = self._components
        y = components.align_argument(self._convert_value(value), components.point_dim)
        dim = -self.log_weights.dim()
        log_densities = components.evaluate(lambda part: part.copy_without_caches().log_prob(y), dim)
        return (log_densities + self.log_weights.to(log_densities.dtype)).logsumexp(dim)

    def icdf(self, value: float | Tensor) -> Tensor:
        """Compute each point's quantile at its own level, by inverting :meth:`cdf` numerically.

        Args:
            value: Levels from 0 to 1, which broadcast against ``batch x event``.

        Returns:
            Quantiles in data units, of the broadcast shape. Levels 0 and 1 give the bounds of the support.

        Raises:
            ValueError: If a level is outside ``[0, 1]``.
        """
        components = self._components
        dim = components.point_dim
        levels = torch.as_tensor(value, dtype=torch.float64, device=self.point_template.device)
        # The quantiles of the components bracket that of the mixture.
        quantiles = self._evaluate_at_points(lambda part: part.icdf(components.align_argument(levels, dim)))
        lower = quantiles.amin(dim)
        upper = quantiles.amax(dim)
        is_interior = (levels > 0) & (levels < 1)
        bounds = torch.where(levels == 0, lower, upper)
        if len(self.log_weights) == 1 or not is_interior.any():
            return bounds
        # At levels 0 and 1 the root finder gets finite placeholders, and its result is discarded.
        placeholder = components.compute_average(self._evaluate_at_points(lambda part: part.median)).detach()
        lower = torch.where(is_interior, lower, placeholder)
        upper = torch.where(is_interior, upper, placeholder)
        start = torch.where(is_interior, quantiles.median(dim).values, placeholder)
        levels = torch.where(is_interior, levels, 0.5).to(quantiles.dtype)
        log_density = partial(
            components.compute_log_average, lambda part, y: part.compute_marginal_log_density(y)
        )
        return torch.where(
            is_interior, invert_cdf(self.cdf, log_density, levels, lower, upper, start), bounds
        )

    @property
    def base_sample_shape(self) -> torch.Size:
        """One dimension. Its first entry selects the component, and the others are its base samples."""
        return torch.Size([1 + self._components.parts[0].base_sample_shape.numel()])

    def rsample(self, sample_shape: Sequence[int] = (), base_samples: Tensor | None = None) -> Tensor:
        """Draw joint samples, which are differentiable within each component but not in the weights.

        Args:
            sample_shape: The leading dimensions of the result, unless ``base_samples`` is given.
            base_samples: Standard normal numbers that determine the samples, of shape
                ``sample_shape x batch x base_sample_shape``.

        Returns:
            Samples in data units, of shape ``sample_shape x batch x event``.

        Raises:
            ValueError: If ``base_samples`` has another shape or is not finite.
            MemoryError: If the samples cannot fit in memory.
        """
        if base_samples is not None:
            sample_shape = self._get_sample_shape(base_samples)
        self._require_sample_memory(sample_shape)
        sample_count = math.prod(sample_shape)
        if base_samples is None:
            selectors = self._sample_normals(sample_count, *self.batch_shape)
            samples = self._components.draw_samples(selectors, None)
        else:
            base_samples = base_samples.reshape(sample_count, *self.batch_shape, *self.base_sample_shape)
            samples = self._components.draw_samples(base_samples[..., 0], base_samples[..., 1:])
        return samples.reshape(torch.Size(sample_shape) + samples.shape[1:])

    @override
    def rescale(self, factor: float, shift: float) -> TransportMixture:
        return self._map_parts(lambda part: part.rescale(factor, shift))

    def __getitem__(self, index: Any) -> TransportMixture:
        """Select batch elements, points or tasks. One point of each batch element gives marginals."""
        template = self.point_template
        index = expand_index(normalize_index(index, template), template.dim())
        if template[index].dim() == 0:  # As in a component, a single point keeps a dimension of size 1.
            index = (*index[:-1], template.new_tensor([int(index[-1])], dtype=torch.long))
        # The batch dimensions that the weights lack precede the component dimension, so they are indexed
        # separately, after the others.
        outer_dim_count = len(self.batch_shape) + 1 - self.log_weights.dim()
        if outer_dim_count > 0 and sum(map(torch.is_tensor, index)) > 1:
            raise NotImplementedError(
                "The index of a mixture at a batch of inputs can contain at most one list or mask."
            )
        parts, log_weights = self._index_inner_dims(outer_dim_count, index[outer_dim_count:])
        if outer_dim_count > 0:
            parts = [part[index[:outer_dim_count]] for part in parts]
        return TransportMixture(parts, log_weights, self._likelihoods)

    def __neg__(self) -> TransportMixture:
        return self._map_parts(operator.neg)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, members={len(self.log_weights)})"

    def _map_parts(self, function: Callable[[Any], Any]) -> TransportMixture:
        parts = [function(part) for part in self._components.parts]
        return TransportMixture(parts, self.log_weights, self._likelihoods)

    def _index_inner_dims(self, outer_dim_count: int, index: tuple) -> tuple[list[Any], Tensor]:
        """Return the parts and log weights, indexed in the dimensions after the first ``outer_dim_count``."""
        components = self._components
        full_slices = (slice(None),) * (outer_dim_count + components.is_batched)
        parts = [part[(*full_slices, *index)] for part in components.parts]
        inner_shape = self.point_template.shape[outer_dim_count:]
        log_weights = components.add_event_dims(self.log_weights).expand(-1, *inner_shape)
        log_weights = log_weights[(slice(None), *index)]
        for _ in parts[0].event_shape:  # The weights are constant along the event dimensions.
            log_weights = log_weights[..., 0]
        return parts, log_weights

    @cached_with_grad_mode
    def _mean_offsets(self) -> Tensor:
        """Each component's mean minus the mixture's mean."""
        means = self._evaluate_at_points(lambda part: part.mean)
        return means - self._components.compute_average(means).unsqueeze(self._components.point_dim)

    def _evaluate_at_points(self, function: Callable[[TransportDistribution], Tensor]) -> Tensor:
        """Evaluate a pointwise ``function`` for all components."""
        return self._components.evaluate(function, self._components.point_dim)
