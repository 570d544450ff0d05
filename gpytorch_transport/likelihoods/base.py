"""The base class that adds a warp, a copula and an observation model to a Gaussian likelihood."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.distributions import Distribution

from .._core import upstream
from .._core.hyperparameters import mark_default_constraint
from .._core.validation import require_elementwise, require_finite
from ..distributions import (
    ArchimedeanDistribution,
    SeriesPrior,
    TransportDistribution,
    TransportMixture,
    TransportPrior,
)
from ..distributions.prior import LogNoiseScale, NoiseModel
from ..observations.base import ObservationModel
from ..observations.downweighting import downweight_outliers
from ..observations.interval import find_censored_observations
from ..observations.latent import LatentObservations
from ..solvers.prior import get_context
from ..transports import Chain, Gaussian, Mixing, Warp
from ..transports.copulas.copula import Copula
from .variational import VariationalMixin

#: One warp, a sequence of warps ordered from data to latent, or None for the identity.
Warps = Warp | Sequence[Warp] | None

ARCHIMEDEAN_WITH_KERNEL_MESSAGE = (
    "An Archimedean copula cannot be combined with a kernel, because the distribution would depend on the "
    "order of the points. Use ArchimedeanProcess, or an elliptical copula such as StudentT."
)

#: GPyTorch's default lower bound of a learned noise variance.
DEFAULT_MIN_NOISE = 1e-4

_IDENTITY_WARP = Chain()
_GAUSSIAN_COPULA = Gaussian()


class TransportLikelihoodBase(VariationalMixin):
    """The likelihood of the model ``warp(y) = m(x) + sqrt(v) * (f + noise)``.

    A subclass lists this class before one of GPyTorch's Gaussian likelihoods, which supplies the noise.
    Learned noise is in latent units. Known noise, such as the keyword ``noise=``, is in data units.

    Attributes:
        warp: The given warp, a :class:`~gpytorch_transport.transports.Chain` if a list was given, or None.
        copula: The given copula, or None.
        censor: Whether a target at a closed bound of the warp means that its latent value is at or beyond
            that bound. With None, ``has_many_ties`` decides.
        has_many_ties: Whether at least 4, and at least 2%, of the training targets of a series are at a
            closed bound. It is None until the likelihood has seen training data.
        drop_outliers: Whether :meth:`initialize_from_data` detects extreme outliers. ``fit`` and the BoTorch
            surrogate replace None by True.
        usual_range: The inlier range. If there are extreme outliers, it is the minimum and the maximum of the
            other targets, as two rows in data units, and otherwise None. It is in the ``state_dict``.
    """

    #: The shape of the targets at one input: empty, or ``(num_tasks,)``.
    task_shape: tuple[int, ...] = ()

    def set_layers(self, warp: Warps, copula: Copula | None) -> None:
        """Replace the warp and the copula.

        Args:
            warp: One warp, a list of warps ordered from data to latent, or None for the identity.
            copula: A copula, or None for the Gaussian one.

        Raises:
            TypeError: If an argument has another type, or a multitask warp depends on the inputs.
        """
        if isinstance(warp, list | tuple):
            warp = Chain(*warp)
        if not isinstance(warp, Warp | None):
            raise TypeError(
                f"warp must be an instance such as BoxCox(), a list of them or None, but got {warp!r}."
            )
        if not isinstance(copula, Copula | None):
            raise TypeError(
                f"copula must be an instance such as StudentT(df=5.0) or None, but got {copula!r}."
            )
        if self.task_shape and warp is not None and warp.depends_on_inputs:
            raise TypeError(
                "LocationScale computes one value for each row, so it does not support several tasks."
            )
        self.warp = warp
        self.copula = copula

    def get_target_warp(self) -> Warp:
        """Return the warp in a form that can be applied to the targets.

        Returns:
            The warp, or the identity if there is none. Its hyperparameters broadcast against the targets.
        """
        return _IDENTITY_WARP if self.warp is None else self.warp

    def get_warp_at(self, x: Tensor | None) -> Warp:
        """Return the warp of the targets at given inputs.

        Args:
            x: The ``batch x n x d`` inputs. They may be None if the warp does not depend on them.

        Returns:
            The result of :meth:`get_target_warp`, bound to ``x`` and marked as censored if the likelihood is.
        """
        warp = self._get_uncensored_warp(x)
        if self.is_censored:
            warp = copy.copy(warp)
            warp.is_censored = True
        return warp

    @property
    def supports_kernel(self) -> bool:
        """Whether the copula can be combined with a kernel. An Archimedean one cannot."""
        return self.copula is None or self.copula.supports_kernel

    def get_mixing(self) -> Mixing:
        """Return the prior distribution of the variance multiplier ``v``.

        Returns:
            A mixing whose tensors have the batch shape of the copula.
        """
        copula = _GAUSSIAN_COPULA if self.copula is None else self.copula
        return copula.get_mixing()

    def get_row_tensors(self) -> list[Tensor]:
        """Return the tensors that hold a value for each training row, such as known noise.

        Returns:
            Tensors of shape ``batch x n``. The list is empty by default.
        """
        return []

    def select_rows(self, rows: Tensor) -> Self:
        """Restrict the likelihood to some training rows.

        Args:
            rows: Row indices, or a mask of shape ``n``.

        Returns:
            A likelihood that shares all parameters with this one, or this one if it has no row tensors.
        """
        return self

    def check_row_count(self, row_count: int) -> None:
        """Check that the row tensors match the training data.

        Args:
            row_count: The number of training rows.

        Raises:
            ValueError: If a row tensor has another length.
        """

    def compute_latent_noise(
        self, shape: torch.Size, log_noise_scale: LogNoiseScale, *params: Any, **kwargs: Any
    ) -> LinearOperator | None:
        """Compute the noise covariance in latent units, at ``v = 1``.

        Args:
            shape: The shape of the targets.
            log_noise_scale: Maps known variances in data units to the log factors that convert their square
                roots to latent units.
            *params: Passed to GPyTorch's noise model.
            **kwargs: Passed to GPyTorch's noise model, unless ``noise`` gives known variances in squared data
                units.

        Returns:
            A ``batch x N x N`` operator for ``N`` targets with any tasks interleaved, or None for no noise.
        """
        if kwargs.get("noise") is None:
            kwargs.pop("noise", None)
            return upstream.get_noise_covariance(self, shape, *params, **kwargs)
        return DiagLinearOperator(self._convert_known_noise(kwargs["noise"], shape, log_noise_scale))

    def __call__(self, input: Tensor | Distribution, *args: Any, **kwargs: Any) -> Distribution:
        """Call :meth:`marginal` for a distribution, and :meth:`forward` for a tensor of latent values."""
        if isinstance(input, TransportDistribution | TransportMixture | ArchimedeanDistribution):
            return self.marginal(input, *args, **kwargs)
        if isinstance(input, Tensor) and not self.training and self.warp:
            raise NotImplementedError(
                "In eval mode the model's samples are in data units, but noise is added in latent units. Use "
                "likelihood(model(x)).sample() for noisy samples, or likelihood.forward(latent_values)."
            )
        return super().__call__(input, *args, **kwargs)

    def marginal(self, function_dist: Distribution, *params: Any, **kwargs: Any) -> Any:
        """Add noise to a prediction, or convert a latent prior to the prior of the targets.

        Args:
            function_dist: A model's output: a prediction in data units, or a latent ``MultivariateNormal``.
            *params: The inputs, if the warp or the noise depends on them.
            **kwargs: ``noise``, for known variances in squared data units, with the shape of the targets.

        Returns:
            A distribution in data units. A prediction keeps its type, and an Archimedean one is returned
            unchanged. A latent prior becomes a ``TransportPrior``, or a ``SeriesPrior`` for several series.

        Raises:
            ValueError: If the event shape does not match the tasks, or ``noise`` is invalid.
            TypeError: If an Archimedean copula is combined with a kernel.
        """
        if isinstance(function_dist, ArchimedeanDistribution):
            return function_dist
        if isinstance(function_dist, TransportMixture):
            return function_dist.apply_likelihoods(*params, **kwargs)
        if isinstance(function_dist, TransportDistribution):
            return self._add_noise(function_dist, params, kwargs)
        prior = self._create_prior(function_dist, params, kwargs)
        series_labels = get_context(function_dist).series_labels
        return prior if series_labels is None else SeriesPrior(prior, series_labels, self.copula)

    def _create_observation_model(self, warp: Warp, targets: Tensor) -> ObservationModel | None:
        """Return the model of the targets that are not observed directly, or None if all are.

        A subclass overrides this method to use another observation model. The model's tensors have the shape
        of ``targets``, which are in data units.
        """
        return find_censored_observations(warp, targets)

    def _add_noise(
        self, prediction: TransportDistribution, params: tuple, kwargs: dict
    ) -> TransportDistribution:
        def compute_log_noise_scale(variance: Tensor) -> Tensor:
            return prediction.warp.compute_log_noise_scale(prediction.median, variance)

        shape = prediction.latent_loc.shape
        return prediction.with_noise(
            self.compute_latent_noise(shape, compute_log_noise_scale, *params, **kwargs)
        )

    def _create_prior(self, signal: MultivariateNormal, params: tuple, kwargs: dict) -> TransportPrior:
        """Create the prior of the targets from the latent prior ``signal``."""
        context = get_context(signal)
        if not self.supports_kernel and context.series_labels is None:
            raise TypeError(ARCHIMEDEAN_WITH_KERNEL_MESSAGE)
        x = params[0] if params and context.warp_inputs is None else context.warp_inputs
        if isinstance(x, list | tuple):
            x = x[0]
        signal = upstream.interleave_tasks(signal)
        warp = self.get_warp_at(x)
        if signal.event_shape[1:] != self.task_shape:
            raise ValueError(
                f"The model's forward returned event shape {tuple(signal.event_shape)}, which does not match "
                f"{type(self).__name__}. MultitaskTransportLikelihood(num_tasks) needs a "
                "MultitaskMultivariateNormal of as many tasks, and the others need a MultivariateNormal."
            )
        shape = signal.mean.shape

        def compute_noise(log_noise_scale: LogNoiseScale) -> LinearOperator | None:
            return self.compute_latent_noise(shape, log_noise_scale, *params, **kwargs)

        convert_targets = partial(self._convert_targets, warp, compute_noise)
        return TransportPrior(signal, warp, self.get_mixing(), compute_noise, convert_targets)

    def _convert_targets(self, warp: Warp, noise_model: NoiseModel, targets: Tensor) -> LatentObservations:
        """Convert floating-point targets to latent units, with their noise and observation model."""
        row_dim = self._row_dim
        clipped = self.clip_outliers(targets)
        values, log_derivative = warp.warp_targets(clipped, "target", row_dim)
        if warp.is_censored:
            noise = noise_model(partial(warp.compute_log_noise_scale, clipped))
        else:  # Without censoring, the log noise scale is the log derivative, which is already computed.
            noise = noise_model(lambda _: log_derivative.expand_as(values))
        if self.usual_range is not None:
            inlier_range = self.usual_range.to(targets.dtype)
            log_derivative, noise = downweight_outliers(
                warp, clipped != targets, inlier_range, log_derivative, noise, row_dim
            )
        model = self._create_observation_model(warp, targets)
        return LatentObservations.from_event_shape(values, log_derivative, noise, model, -row_dim)

    def _get_uncensored_warp(self, x: Tensor | None) -> Warp:
        return self.get_target_warp().at(x)

    def _convert_known_noise(
        self, noise: Tensor, shape: torch.Size, log_noise_scale: LogNoiseScale
    ) -> Tensor:
        """Convert variances in data units to flattened latent variances at ``v = 1``, to first order."""
        event_shape = shape[self._row_dim :]
        check_noise(noise)
        if noise.shape[-len(event_shape) :] != event_shape:
            raise ValueError(
                f"noise must have a shape that ends in {tuple(event_shape)}, but has {tuple(noise.shape)}. "
                "Pass one variance for each point."
            )
        log_scale = log_noise_scale(noise)
        mean_multiplier = self.get_mixing().mean(log_scale)
        if not mean_multiplier.isfinite().all():
            raise ValueError("Known noise needs a copula with a finite variance. Give StudentT a df above 2.")
        latent_variance = (noise * torch.exp(2 * log_scale)).flatten(-len(event_shape))
        return latent_variance / mean_multiplier.unsqueeze(-1)


def resolve_noise_constraint(constraint: Interval | None) -> Interval:
    """Return ``constraint``, or for None GPyTorch's default, marked so that ``fit`` may change it."""
    if constraint is not None:
        return constraint
    return mark_default_constraint(GreaterThan(DEFAULT_MIN_NOISE), DEFAULT_MIN_NOISE)


def check_noise(noise: Tensor) -> None:
    """Raise unless ``noise`` is a tensor of finite, non-negative variances."""
    require_finite(noise, "noise")
    require_elementwise(
        noise >= 0, noise, "noise", "not be negative", "Pass variances, in squared data units."
    )
