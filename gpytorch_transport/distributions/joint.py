"""The joint distribution of a transport process at a set of points."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, override

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import DenseLinearOperator, RootLinearOperator
from torch import Tensor

from .._core.modules import broadcast_shapes
from .._core.upstream import interleave_tasks, is_min_variance_set
from .._core.validation import require_event_shape, require_finite
from ..observations.interval import find_censored_observations
from ..observations.latent import LatentObservations
from ..solvers.exact.deferred import MAX_EAGER_POINTS, DeferredCovariance
from ..solvers.exact.dispatch import build_solver_operator, compute_quadratic_and_logdet
from ..solvers.exact.operator import ExactCholeskyOperator
from ..solvers.exact.solver import ExactSolver
from ..transports import Chain, Mixing, Reflected, Warp
from ..transports.copulas.mixing import UnitMixing
from .correlation import compute_warped_correlation
from .indexing import index_normal, normalize_index, select_broadcast, select_warp_element
from .marginals import TransportMarginals
from .pointwise import PointwiseDistribution
from .predictive import cached_with_grad_mode

# The members of MultivariateNormal that only a Gaussian has, and the alternatives that the error suggests.
_GAUSSIAN_MEMBER_ALTERNATIVES = {
    "loc": "mean, median or latent_loc",
    "scale_tril": "rsample or latent.scale_tril",
    "precision_matrix": "log_prob or latent.precision_matrix",
    "add_jitter": "likelihood(prediction), which adds noise",
    "islazy": "latent.islazy",
}


class TransportDistribution(PointwiseDistribution):
    """The joint prediction of a transport process, in data units.

    It is the distribution of ``warp.to_data(loc + sqrt(v) * e)``, where ``e`` is a zero-mean Gaussian vector
    and all points share one variance multiplier ``v``. The event shape is ``n`` for ``n`` input rows, or
    ``n x num_tasks``. Models and likelihoods create it, and it does not change when they are trained further.

    It is not a ``MultivariateNormal``, so that code which assumes one raises an error.

    Args:
        signal: The latent Gaussian at ``v = 1``. Any tasks must be interleaved.
        warp: The map between data and latent units. Its hyperparameters broadcast against ``signal.mean``.
        mixing: The distribution of ``v``, with tensors of the batch shape.
        noise: A covariance in latent units that is added to that of ``signal``, or None.

    Examples:
        >>> import torch
        >>> from gpytorch.distributions import MultivariateNormal
        >>> from gpytorch_transport import TransportDistribution
        >>> from gpytorch_transport.transports import Log
        >>> normal = MultivariateNormal(torch.zeros(2), torch.eye(2))
        >>> lognormal = TransportDistribution.from_gaussian(normal).with_warp(Log())
        >>> lognormal.median.tolist()
        [1.0, 1.0]
        >>> round(lognormal.mean[0].item(), 3)
        1.649
        >>> lognormal.quantile([0.05, 0.5, 0.95]).shape
        torch.Size([3, 2])
    """

    def __init__(
        self, signal: MultivariateNormal, warp: Warp, mixing: Mixing, noise: LinearOperator | None = None
    ) -> None:
        super().__init__(warp, signal.event_shape)
        self.mixing = mixing
        self._signal = signal
        self._given_noise = noise

    @staticmethod
    def from_gaussian(normal: MultivariateNormal) -> TransportDistribution:
        """Wrap a GPyTorch distribution in this interface.

        Args:
            normal: A ``MultivariateNormal`` or a ``MultitaskMultivariateNormal``.

        Returns:
            An equal distribution, with the identity warp and the Gaussian copula.
        """
        return TransportDistribution(interleave_tasks(normal), Chain(), UnitMixing())

    @property
    def signal(self) -> MultivariateNormal:
        """The Gaussian in latent units at ``v = 1``, without noise."""
        return self._signal

    @property
    def is_gaussian(self) -> bool:
        """Whether the warp is the identity and the copula is Gaussian."""
        return self.mixing.is_gaussian and isinstance(self.warp, Chain) and not len(self.warp)

    @property
    def num_tasks(self) -> int:
        """The number of tasks. Only a multitask distribution has this attribute."""
        return self._signal.num_tasks

    @cached_with_grad_mode
    def latent(self) -> MultivariateNormal:
        """The Gaussian in latent units at ``v = 1``, including any noise."""
        signal = self._signal
        if self._noise is None:
            return signal
        return type(signal)(signal.mean, build_solver_operator(signal.lazy_covariance_matrix, self._noise))

    @cached_with_grad_mode
    def latent_loc(self) -> Tensor:
        """The center of each point's distribution in latent units, of shape ``batch x event``."""
        loc = self._signal.mean
        mixing_batch_shape = self.mixing.get_batch_template(loc).shape
        noise_batch_shape = () if self._noise is None else self._noise.batch_shape
        batch_shape = broadcast_shapes(self._signal.batch_shape, mixing_batch_shape, noise_batch_shape)
        loc = loc.expand(batch_shape + self._event_shape)
        if self.warp.varies:
            return torch.broadcast_tensors(loc, self.warp.to_data(loc.detach()))[0]
        return loc

    @cached_with_grad_mode
    def latent_scale(self) -> Tensor:
        """The standard deviation at ``v = 1`` in latent units, with any noise, of shape ``batch x event``."""
        variance = self._signal.lazy_covariance_matrix.diagonal()
        if self._noise is not None:
            variance = variance.clamp_min(0) + self._noise.diagonal()
        # Correct variances can be tiny in latent units. So unless the user has set min_variance, it replaces
        # only those that rounding made zero or negative.
        min_variance = gpytorch.settings.min_variance.value(variance.dtype)
        threshold = min_variance if self.is_gaussian and is_min_variance_set(variance.dtype) else 0
        variance = torch.where(variance <= threshold, min_variance, variance)
        return variance.unflatten(-1, self._event_shape).sqrt().expand(self.latent_loc.shape)

    @cached_with_grad_mode
    def point_mixing(self) -> Mixing:
        """The distribution of the variance multiplier, whose tensors broadcast against ``latent_loc``."""
        return self.mixing.map(self._add_event_dims)

    def with_noise(self, noise: LinearOperator | None) -> TransportDistribution:
        """Add latent noise, which the same ``v`` scales.

        Args:
            noise: A ``batch x N x N`` covariance in latent units at ``v = 1``, where ``N`` is the number of
                entries of an event. None adds nothing.

        Returns:
            A new distribution.
        """
        if noise is None:
            noise = self._noise
        elif self._noise is not None:
            noise = self._noise + noise
        return TransportDistribution(self._signal, self.warp, self.mixing, noise)

    def with_warp(self, warp: Warp) -> TransportDistribution:
        """Replace the warp.

        Args:
            warp: The new map between data and latent units.

        Returns:
            A new distribution with the same latent distribution.
        """
        return TransportDistribution(self._signal, warp, self.mixing, self._noise)

    def unbind(self) -> list[TransportDistribution]:
        """Split a distribution without tasks along its last batch dimension.

        Returns:
            One distribution for each element of that dimension, with batch shape ``batch_shape[:-1]``.
        """
        loc = self.latent_loc
        covariance = self.latent.lazy_covariance_matrix
        if loc.shape[-1] <= MAX_EAGER_POINTS:
            covariance = covariance.to_dense()
        covariance = covariance.expand(*loc.shape, loc.shape[-1])
        elements = []
        for index in range(loc.shape[-2]):
            warp = select_warp_element(self.warp, index)
            latent = MultivariateNormal(loc[..., index, :], to_linear_operator(covariance[..., index, :, :]))
            mixing = self.mixing.map(partial(select_broadcast, dim=-1, index=index))
            elements.append(TransportDistribution(latent, warp, mixing))
        return elements

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the joint log density. Values at a closed bound are scored as in training.

        Args:
            value: Values in data units, of shape ``... x event``.

        Returns:
            Log densities, of the shape to which ``...`` and ``batch`` broadcast. They are ``-inf`` where a
            value is outside the support.

        Raises:
            ValueError: If ``value`` is not finite, or its shape does not end in the event shape.
        """
        require_finite(value, "value", self.row_dim)
        require_event_shape(value, "value", self._event_shape)
        latent, log_derivative, is_inside = self._convert_to_latent(self._convert_value(value))
        model = find_censored_observations(self.warp, value)
        observations = LatentObservations.from_event_shape(
            latent, log_derivative, self._noise, model, len(self._event_shape)
        )
        mean = self._flatten_event(self._signal.mean)
        if model is None:  # The cached operator reuses its dense form in later calls.
            quadratic, log_det = compute_quadratic_and_logdet(self._covariance, observations.values - mean)
            log_density = self.mixing.compute_log_joint(quadratic, log_det, observations.log_derivative)
        else:
            solver = ExactSolver(self._signal.lazy_covariance_matrix)
            log_density = observations.compute_log_evidence(solver, mean, self.mixing)
        return torch.where(self._flatten_event(is_inside).all(-1), log_density, -math.inf)

    @property
    def base_sample_shape(self) -> torch.Size:
        """The event shape for a Gaussian copula. Otherwise one dimension, whose first entry sets ``v``."""
        return self._event_shape if self.mixing.is_gaussian else torch.Size([1 + self._event_shape.numel()])

    def rsample(self, sample_shape: Sequence[int] = (), base_samples: Tensor | None = None) -> Tensor:
        """Draw differentiable joint samples, each with its own ``v``.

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
        self._require_sample_memory(sample_shape)
        loc = self.latent_loc
        root = self._covariance_root
        batch_shape = self.batch_shape
        if base_samples is None:
            sample_shape = torch.Size(sample_shape)
            normals = self._sample_normals(*batch_shape, root.shape[-1], sample_shape.numel())
            multiplier = self.mixing.rsample(sample_shape + batch_shape, loc)
        else:
            sample_shape = self._get_sample_shape(base_samples)
            flat_base_samples = base_samples.to(loc.dtype).reshape(*sample_shape, *batch_shape, -1)
            multiplier = self.mixing.from_normal(flat_base_samples[..., 0])
            normals = flat_base_samples[..., -self._event_shape.numel() :]
            normals = normals.reshape(sample_shape.numel(), *batch_shape, -1)
            # The root need not be square, so the numbers are padded or truncated to its column count.
            normals = torch.nn.functional.pad(normals, (0, root.shape[-1] - normals.shape[-1])).movedim(0, -1)
        correlated = (root @ normals).movedim(-1, 0).reshape(sample_shape + loc.shape)
        return self.warp.to_observed(torch.addcmul(loc, self._add_event_dims(multiplier.sqrt()), correlated))

    @property
    def covariance_matrix(self) -> Tensor:
        """The ``batch x N x N`` covariance in squared data units, of the ``N`` entries of a flattened event.

        Tasks are interleaved. The matrix is exact for affine warps. Otherwise its diagonal is ``variance``,
        and the correlations come from a series expansion. Their error is about 1e-6 for smooth warps, and up
        to 2e-3 where a closed bound has a large point mass.
        """
        return self.lazy_covariance_matrix.to_dense()

    @cached_with_grad_mode
    def lazy_covariance_matrix(self) -> LinearOperator:
        """:attr:`covariance_matrix` as a ``LinearOperator``."""
        if self.is_gaussian:
            return self.latent.lazy_covariance_matrix
        self._require_covariance_memory()
        scale = self._flatten_event(self.latent_scale).unsqueeze(-1)
        stddev = self._flatten_event(self.stddev).unsqueeze(-1)
        correlation = (self.latent.covariance_matrix / (scale * scale.mT)).clamp(-1, 1)
        correlation = torch.diagonal_scatter(correlation, torch.ones_like(scale[..., 0]), 0, -2, -1)
        if not self.warp.is_affine:
            correlation = compute_warped_correlation(
                self.latent_loc, self.latent_scale, correlation, self.warp, self.point_mixing, *self._moments
            )
        return to_linear_operator(correlation * (stddev * stddev.mT))

    def to_data_independent_dist(self) -> TransportMarginals:
        """Discard the dependence between the points.

        Returns:
            Independent distributions with the same marginals, with batch shape ``batch x event``.
        """
        return TransportMarginals(self.latent_loc, self.latent_scale, self.warp, self.point_mixing)

    def entropy(self) -> Tensor:
        """Compute the joint entropy of a Gaussian distribution.

        Returns:
            The entropy in nats, of the batch shape.

        Raises:
            NotImplementedError: Unless :attr:`is_gaussian`.
        """
        self._require_gaussian("entropy", "-log_prob(sample(shape)).mean(0)")
        return self.latent.entropy()

    def expand(self, batch_shape: Sequence[int]) -> TransportDistribution:
        """Broadcast the distribution to a larger batch.

        Args:
            batch_shape: The new batch shape.

        Returns:
            A distribution with that batch shape and the same event shape.
        """
        return TransportDistribution(self.latent.expand(torch.Size(batch_shape)), self.warp, self.mixing)

    @override
    def rescale(self, factor: float, shift: float) -> TransportDistribution:
        return self.with_warp(self._rescale_warp(factor, shift))

    @override
    def copy_without_caches(self) -> TransportDistribution:
        signal = self._signal
        covariance = signal.lazy_covariance_matrix
        if isinstance(covariance, DeferredCovariance):
            signal = type(signal)(signal.mean, covariance.copy_without_caches())
        with torch.set_grad_enabled(self._grad_enabled):
            return TransportDistribution(signal, self.warp, self.mixing, self._noise)

    def __neg__(self) -> TransportDistribution:
        signal = type(self._signal)(-self._signal.mean, self._signal.lazy_covariance_matrix)
        return TransportDistribution(signal, Reflected(self.warp), self.mixing, self._noise)

    def __getitem__(self, index: Any) -> PointwiseDistribution:
        """Select batch elements, points or tasks. One point of each batch element gives marginals."""
        loc = self.latent_loc
        batch_shape = self.batch_shape
        index = normalize_index(index, loc)

        def select_points(tensor: Tensor) -> Tensor:
            return tensor.expand(loc.shape)[index]

        warp = self._index_warp(select_points)
        batch_ids = torch.arange(batch_shape.numel(), device=loc.device).view(batch_shape)
        batch_ids = select_points(self._add_event_dims(batch_ids))
        if batch_ids.dim():
            latent = index_normal(self.latent.expand(batch_shape), index)
            first_event_dim = batch_ids.dim() - len(latent.event_shape)
            batch_ids = batch_ids.flatten(first_event_dim)
            # A new event shares one v only if all its points come from the same batch element.
            if (batch_ids == batch_ids[..., :1]).all():
                mixing = self.point_mixing.map(
                    lambda tensor: select_points(tensor).flatten(first_event_dim)[..., 0]
                )
                return TransportDistribution(latent, warp, mixing)
        return TransportMarginals(
            select_points(loc), select_points(self.latent_scale), warp, self.point_mixing.map(select_points)
        )

    def __getattr__(self, name: str) -> Any:
        if name not in _GAUSSIAN_MEMBER_ALTERNATIVES:
            # This raises the original AttributeError again, even one from inside a property.
            return object.__getattribute__(self, name)
        self._require_gaussian(name, _GAUSSIAN_MEMBER_ALTERNATIVES[name])
        return getattr(self.latent, name)

    @property
    def _noise(self) -> LinearOperator | None:
        """The latent noise covariance. ``TransportPrior`` overrides this to compute it on demand."""
        return self._given_noise

    @cached_with_grad_mode
    def _covariance(self) -> LinearOperator:
        """The latent covariance with noise, as an operator for solves and factorizations."""
        covariance = build_solver_operator(self._signal.lazy_covariance_matrix, self._noise)
        if isinstance(covariance, ExactCholeskyOperator) and not covariance.is_tiled:
            # The summands cache their dense forms, so those are computed here, in the correct gradient mode.
            return ExactCholeskyOperator.from_sum(to_linear_operator(covariance.to_dense()))
        return covariance

    @cached_with_grad_mode
    def _covariance_root(self) -> LinearOperator | Tensor:
        """A matrix ``R`` such that ``R R'`` is the latent covariance with noise."""
        covariance = self._signal.lazy_covariance_matrix
        if self._noise is None:
            if type(covariance) is DenseLinearOperator and covariance.shape[-1] <= MAX_EAGER_POINTS:
                factor, error_codes = torch.linalg.cholesky_ex(covariance.to_dense())
                if not error_codes.any():
                    return factor
            if isinstance(covariance, RootLinearOperator):
                return covariance.root
        return self._covariance.root_decomposition().root

    @override
    def _negate_marginals(self) -> TransportMarginals:
        return TransportMarginals(
            -self.latent_loc, self.latent_scale, Reflected(self.warp), self.point_mixing
        )

    def _require_gaussian(self, member_name: str, alternative: str) -> None:
        if not self.is_gaussian:
            raise NotImplementedError(
                f"{member_name} belongs to Gaussian distributions, but this distribution has a warp or a "
                f"non-Gaussian copula. Use {alternative}."
            )

    def _flatten_event(self, values: Tensor) -> Tensor:
        return values.flatten(-len(self._event_shape))

    def _add_event_dims(self, batched: Tensor) -> Tensor:
        return batched[(..., *[None] * len(self._event_shape))]
