"""The surrogate's noise: the lower bound of the learned variance, and known variances."""

from typing import override

import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import Likelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise, Noise
from torch import Tensor

from .._core.hyperparameters import is_default_constraint, mark_default_constraint
from ..likelihoods import FixedNoiseTransportLikelihood


class KnownNoiseLikelihood(FixedNoiseTransportLikelihood):
    """A fixed-noise likelihood that adds the minimum latent noise variance without a warning.

    A warp makes any noise variance tiny in a compressed tail, so a tiny variance is not a user error.
    """

    @override
    def _apply_min_noise(self, variance: Tensor) -> Tensor:
        return variance + compute_min_noise(variance)


def compute_min_noise(targets: Tensor) -> float:
    """Return the minimum latent noise variance for the dtype and row count of ``batch x n`` targets.

    The rounding error of a factorization grows with the row count, and the minimum must stay above it.
    """
    if targets.dtype != torch.float64:
        return 1e-4
    row_count = targets.shape[-1]
    return min(1e-8 * max(row_count / 64, 1) ** 3, 1e-4)


def has_default_noise_bound(noise_model: Noise) -> bool:
    """Return whether ``noise_model`` has the constraint from ``defaults.build_noise_arguments``."""
    constraint = getattr(noise_model, "raw_noise_constraint", None)
    return type(constraint) is Interval and is_default_constraint(constraint)


@torch.no_grad()
def update_noise_bound(noise_model: Noise, targets: Tensor) -> None:
    """Set the default lower bound for ``targets``. A noise variance above the bound keeps its value."""
    constraint = noise_model.raw_noise_constraint
    lower_bound = compute_min_noise(targets)
    mark_default_constraint(constraint, lower_bound)
    if is_default_constraint(constraint):
        return
    # The raw value would be infinite at the bound itself.
    variance = noise_model.noise.clamp_min(1.01 * lower_bound)
    constraint.lower_bound = torch.full_like(constraint.lower_bound, lower_bound)
    # The update is not in place, because another model shares the storage after a load with assign=True.
    noise_model.raw_noise.data = constraint.inverse_transform(variance)


def compute_mean_known_variance(likelihood: FixedNoiseTransportLikelihood) -> Tensor:
    """Return the ``batch x 1`` mean of the known variances, without any learned additional noise.

    Its unit is the square of that of the model's ``train_targets``.
    """
    return likelihood.noise_covar.noise.mean(-1, keepdim=True)


def has_input_dependent_noise(likelihood: Likelihood) -> bool:
    """Return whether the noise model of ``likelihood`` may need the inputs."""
    return type(likelihood.noise_covar) not in (HomoskedasticNoise, FixedGaussianNoise)
