"""The counterpart of ``FixedNoiseGaussianLikelihood``."""

import copy
from collections.abc import Sequence
from typing import Any, override

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.priors import Prior
from gpytorch.utils.warnings import GPInputWarning, NumericalWarning
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._core.modules import concatenate_tensors
from .._core.upstream import replace_submodule
from .._core.validation import require_flags, warn_at_caller
from ..distributions.prior import LogNoiseScale
from ..transports import EllipticalCopula
from .base import TransportLikelihoodBase, Warps, check_noise, resolve_noise_constraint


class FixedNoiseTransportLikelihood(TransportLikelihoodBase, FixedNoiseGaussianLikelihood):
    """A warp, a copula and a known noise variance for each training row, in data units.

    A variance becomes ``noise * warp'(y)^2 / E[v]`` in latent units, so it changes as the warp is trained.
    ``E[v]`` is the prior mean of the copula's variance multiplier. This first-order conversion uses the
    observed ``y`` in training, and the predictive median in ``likelihood(model(x), noise=...)``.

    Args:
        noise: The ``batch x n`` variances of the training targets, in squared data units.
        learn_additional_noise: Whether to add ``second_noise``, a learned variance in latent units.
        batch_shape: The batch shape of the additional noise.
        noise_prior: The prior of the additional noise, in latent units.
        noise_constraint: The constraint of the additional noise. The default has a lower bound of 1e-4.
        warp: One warp, a list of warps ordered from data to latent, or None for the identity.
        copula: An elliptical copula with a finite variance, or None for the Gaussian one.
        censor: Whether targets at a closed bound of the warp are censored. With None, they are if at least 4,
            and at least 2%, of the training targets are at a bound.
        drop_outliers: Whether to down-weight a target whose distance from the others is over 1000 times their
            range. ``fit`` and the BoTorch surrogate replace None by True.

    Raises:
        ValueError: If ``noise`` is negative or not finite.
        TypeError: If ``noise``, ``warp``, ``copula`` or a flag has the wrong type.

    Examples:
        >>> import torch
        >>> from gpytorch_transport import FixedNoiseTransportLikelihood
        >>> from gpytorch_transport.transports import Log
        >>> likelihood = FixedNoiseTransportLikelihood(torch.tensor([0.25, 0.5, 1.0]), warp=Log())
        >>> likelihood.select_rows(torch.tensor([0, 2])).noise.tolist()
        [0.25, 1.0]
    """

    def __init__(
        self,
        noise: Tensor,
        learn_additional_noise: bool = False,
        batch_shape: Sequence[int] = (),
        *,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        warp: Warps = None,
        copula: EllipticalCopula | None = None,
        censor: bool | None = None,
        drop_outliers: bool | None = None,
    ) -> None:
        require_flags(learn_additional_noise=learn_additional_noise or False)
        # The parent class would round small variances up, but that minimum applies in latent units.
        # So it gets a placeholder.
        super().__init__(
            torch.ones(1),
            learn_additional_noise,
            torch.Size(batch_shape),
            noise_prior=noise_prior,
            noise_constraint=resolve_noise_constraint(noise_constraint),
        )
        self.noise = noise
        self.set_layers(warp, copula)
        self.censor = censor
        self.drop_outliers = drop_outliers

    @property
    def noise(self) -> Tensor:
        """The known ``batch x n`` variances, in squared data units.

        They include ``second_noise`` only if there is neither a warp nor a copula, so that the units agree.
        """
        is_gaussian = self.warp is None and self.copula is None
        return self.noise_covar.noise + (self.second_noise if is_gaussian else 0.0)

    @noise.setter
    def noise(self, value: Tensor) -> None:
        check_noise(value)
        self.noise_covar.noise = value if value.is_floating_point() else value.to(torch.get_default_dtype())

    def copy_with_noise(self, noise: Tensor) -> FixedNoiseTransportLikelihood:
        """Create a likelihood for other rows.

        Args:
            noise: The ``batch x n`` variances of those rows, in squared data units.

        Returns:
            A shallow copy that shares all parameters with this likelihood.
        """
        likelihood = copy.copy(self)
        replace_submodule(likelihood, "noise_covar", copy.copy(self.noise_covar))
        likelihood.noise = noise
        return likelihood

    @override
    def get_row_tensors(self) -> list[Tensor]:
        return [self.noise_covar.noise]

    @override
    def select_rows(self, rows: Tensor) -> FixedNoiseTransportLikelihood:
        return self.copy_with_noise(self.noise_covar.noise[..., rows])

    @override
    def check_row_count(self, row_count: int) -> None:
        shape = tuple(self.noise_covar.noise.shape)
        if shape[-1:] != (row_count,):
            raise ValueError(
                f"noise has shape {shape}, but there are {row_count} training rows. Set likelihood.noise "
                "to one variance for each row."
            )

    @override
    def compute_latent_noise(
        self, shape: torch.Size, log_noise_scale: LogNoiseScale, *params: Any, **kwargs: Any
    ) -> LinearOperator | None:
        training_noise = self.noise_covar.noise
        given_noise = kwargs.get("noise")
        learned_noise = None if self.second_noise_covar is None else self.second_noise_covar(shape=shape)
        if given_noise is not None:
            variance = self._convert_known_noise(given_noise, shape, log_noise_scale)
        elif training_noise.shape[-1:] == shape[-1:]:
            variance = self._apply_min_noise(
                self._convert_known_noise(training_noise, shape, log_noise_scale)
            )
        else:
            if learned_noise is None:
                message = "No noise is known for these points. Pass noise=, with one variance for each."
                warn_at_caller(message, GPInputWarning)
            return learned_noise
        if learned_noise is not None:
            variance = variance + learned_noise.diagonal()
        return DiagLinearOperator(variance)

    def get_fantasy_likelihood(self, **kwargs: Any) -> FixedNoiseTransportLikelihood:
        """Create the likelihood of the training rows followed by ``m`` new rows.

        Args:
            **kwargs: ``noise``, the ``batch x m`` variances of the new rows in squared data units.

        Returns:
            A deep copy with ``batch x (n + m)`` variances.

        Raises:
            RuntimeError: If ``noise`` is missing.
            ValueError: If ``noise`` is negative or not finite.
        """
        if "noise" not in kwargs:
            raise RuntimeError("FixedNoiseTransportLikelihood needs the new rows' variances. Pass noise=.")
        training_noise = self.noise_covar.noise
        check_noise(kwargs["noise"])
        fantasy = copy.deepcopy(self, {id(training_noise): training_noise})
        fantasy.noise = concatenate_tensors(training_noise, kwargs["noise"], dim=-1)
        return fantasy

    def _apply_min_noise(self, variance: Tensor) -> Tensor:
        """Raise the latent ``variance`` to GPyTorch's minimum, with a warning if that changes it."""
        min_variance = gpytorch.settings.min_fixed_noise.value(variance.dtype)
        if (variance < min_variance).any():
            message = (
                f"Latent noise below {min_variance} is rounded up. See gpytorch.settings.min_fixed_noise."
            )
            warn_at_caller(message, NumericalWarning)
        return variance.clamp_min(min_variance)
