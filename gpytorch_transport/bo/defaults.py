"""The surrogate's default priors, kernel and warp.

They assume inputs in the unit cube, and latent values with a standard deviation of about 1. Each constraint
is a wide interval, so that a parameter moves on a logarithmic scale and cannot overflow.
"""

import math
from collections.abc import Sequence
from typing import Any, override

import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel, MaternKernel
from gpytorch.priors import NormalPrior
from torch import Tensor

from .._core.hyperparameters import mark_default_constraint
from ..transports import Bend
from .kernels import ScaleKernel
from .noise import compute_min_noise


class ClampedNormalPrior(NormalPrior):
    """A normal prior on a value or on its logarithm, whose samples are clamped.

    BoTorch restarts a failed fit from samples of the priors, so they must satisfy the constraints.

    Args:
        mode: The value with the highest ``log_prob``.
        scale: The standard deviation of the value, or of its logarithm if ``is_log`` is true.
        limits: The minimum and the maximum of the samples. They do not affect ``log_prob``.
        is_log: Whether the normal distribution is that of the logarithm.
    """

    def __init__(self, mode: float, scale: float, limits: tuple[float, float], is_log: bool = True) -> None:
        super().__init__(math.log(mode) if is_log else mode, scale, validate_args=False)
        self.limits = limits
        self.is_log = is_log

    @override
    def log_prob(self, x: Tensor) -> Tensor:
        value = x.log() if self.is_log else x
        score = (value - self.loc) / self.scale
        log_normalizer = torch.log(self.scale * math.sqrt(2 * math.pi))
        return torch.addcmul(-log_normalizer, score, score, value=-0.5)

    @override
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        samples = super().sample(torch.Size(sample_shape))
        if self.is_log:
            samples = samples.exp()
        return samples.clamp(*self.limits)


def build_noise_arguments(targets: Tensor) -> dict[str, Any]:
    """Return the constructor keywords of a likelihood that learns the noise of ``batch x n`` targets."""
    min_noise = compute_min_noise(targets)
    constraint = Interval(min_noise, 100.0, initial_value=math.exp(-4))
    return {
        "noise_prior": ClampedNormalPrior(math.exp(-8), 4.0, limits=(1e-3, 1.0)),
        "noise_constraint": mark_default_constraint(constraint, min_noise),
        "batch_shape": targets.shape[:-1],
    }


def build_kernel(column_count: int, batch_shape: torch.Size) -> Kernel:
    """Return a Matern 5/2 kernel with a learned output scale and ``SingleTaskGP``'s lengthscale prior."""
    lengthscale_mode = math.exp(math.sqrt(2) - 3) * math.sqrt(column_count)
    base_kernel = MaternKernel(
        ard_num_dims=column_count,
        batch_shape=batch_shape,
        lengthscale_prior=ClampedNormalPrior(lengthscale_mode, math.sqrt(3), limits=(0.05, 100.0)),
        lengthscale_constraint=Interval(0.025, 1e4, initial_value=lengthscale_mode),
    )
    return ScaleKernel(
        base_kernel,
        batch_shape=batch_shape,
        outputscale_prior=ClampedNormalPrior(1.0, 2.0, limits=(0.1, 100.0)),
        outputscale_constraint=Interval(1e-2, 1e4, initial_value=1.0),
    )


def build_warp(batch_shape: torch.Size) -> Bend:
    """Return a ``Bend`` whose priors favor an affine map.

    With weaker priors, the warp magnifies the noise near the best target, and the search overfits that noise.
    """
    return Bend(
        bend_prior=ClampedNormalPrior(0.0, 1.0, limits=(-6.0, 6.0), is_log=False),
        power_prior=ClampedNormalPrior(1.0, 0.3, limits=(0.05, 0.95), is_log=False),
        power_constraint=Interval(0.0, 1.0),
        batch_shape=batch_shape,
    )
