"""The traits of GPyTorch's kernels, and of the few other upstream modules that affect kernel evaluation."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import gpytorch
import torch
from gpytorch import kernels
from torch import Tensor, nn

from .._core.default_prior import DefaultPrior, DefaultPriorEntries, compute_log_size
from . import blocks
from .blocks import BlockFunction, Tape
from .evaluation import ALL_INDICES
from .input_statistics import InputStatistics, build_frequency_prior
from .traits import Composition, KernelTraits, get_traits, has_distance_lengthscale, register_traits

# Composite kernels


def _build_amplitude_prior(variance_exponent: float) -> DefaultPrior:
    return DefaultPrior(-1.0, 0.7, power=2 * variance_exponent)


def _find_scale_priors(
    kernel: kernels.ScaleKernel, statistics: InputStatistics, variance_exponent: float
) -> DefaultPriorEntries:
    prior = _build_amplitude_prior(variance_exponent)
    prior.offset = _build_variance_offset(kernel.base_kernel, statistics.variances)
    adjust_prior = get_traits(kernel.base_kernel).adjust_outputscale_prior
    if adjust_prior is not None:
        prior = adjust_prior(kernel.base_kernel, statistics, prior)
    yield kernel, "raw_outputscale", prior


def _build_variance_offset(base_kernel: kernels.Kernel, variances: Tensor) -> Callable[[], Tensor] | None:
    """Build a function that computes the log ratio of the kernel's variance to that within the inputs' range.

    With a long lengthscale, a sample path varies over the inputs by only a small fraction of the kernel's
    variance. The result is None unless each problem has its own lengthscales, which are distances.
    """
    if not has_distance_lengthscale(base_kernel) or not variances.any(-1).all():
        return None
    problem_count = len(variances)
    column_count = base_kernel.lengthscale.shape[-1]
    if base_kernel.lengthscale.numel() != problem_count * column_count:
        return None
    if column_count not in (1, variances.shape[-1]):
        return None

    def compute_log_ratio() -> Tensor:
        # Where the mean squared distance is small, it approximates the observed fraction of the variance.
        lengthscales = base_kernel.lengthscale.reshape(-1, problem_count, column_count)
        mean_squared_distance = (2 * variances / lengthscales.square()).sum(-1, keepdim=True)
        return torch.log1p(mean_squared_distance**-2) / 2

    return compute_log_ratio


register_traits(
    kernels.ScaleKernel,
    KernelTraits(
        supports_blocks=True,
        is_stationary=True,
        is_evaluation_inherited=True,
        composition=Composition.SCALE,
        has_amplitude=True,
        find_priors=_find_scale_priors,
    ),
)
register_traits(
    kernels.AdditiveKernel,
    KernelTraits(supports_blocks=True, is_stationary=True, composition=Composition.SUM),
)
register_traits(
    kernels.ProductKernel,
    KernelTraits(
        supports_blocks=True, is_stationary=True, composition=Composition.PRODUCT, multiplies_operands=True
    ),
)
register_traits(kernels.MultitaskKernel, KernelTraits(multiplies_operands=True))

# Radial kernels


def _build_rbf_blocks(kernel: kernels.RBFKernel, tape: Tape, x: Tensor) -> BlockFunction:
    points = tape.watch(x * math.sqrt(0.5) / kernel.lengthscale.mT)
    return blocks.apply_matern_profile(tape, blocks.build_squared_distances(tape, points), math.inf)


def _build_matern_blocks(kernel: kernels.MaternKernel, tape: Tape, x: Tensor) -> BlockFunction:
    points = tape.watch(x * math.sqrt(2 * kernel.nu) / kernel.lengthscale.mT)
    return blocks.apply_matern_profile(tape, blocks.build_squared_distances(tape, points), kernel.nu)


register_traits(
    kernels.RBFKernel, KernelTraits(supports_blocks=True, is_stationary=True, build_blocks=_build_rbf_blocks)
)
register_traits(
    kernels.MaternKernel,
    KernelTraits(
        supports_blocks=True,
        is_stationary=True,
        build_blocks=_build_matern_blocks,
        # Matern 1/2 has no derivative with respect to the squared distance at zero.
        closed_form_applies=lambda kernel: kernel.nu > 1,
        described_attributes=("nu",),
    ),
)
register_traits(kernels.RQKernel, KernelTraits(supports_blocks=True, is_stationary=True))
register_traits(kernels.PiecewisePolynomialKernel, KernelTraits(supports_blocks=True, is_stationary=True))
register_traits(kernels.ArcKernel, KernelTraits(is_lengthscale_distance=False))

# Kernels with frequencies


def _build_spectral_mixture_blocks(
    kernel: kernels.SpectralMixtureKernel, tape: Tape, x: Tensor
) -> BlockFunction:
    """Multiply, over the columns, sums of Gaussians times cosines. A cosine of differences has rank two."""
    x = (
        x[..., None, :, None, :] * math.pi
    )  # The tensors below have shape batch x mixtures x d x (1 or 2) x n.
    angle = 2 * x * kernel.mixture_means.mT.unsqueeze(-1)
    sinusoids = torch.cat([angle.cos(), angle.sin()], dim=-2)
    points = math.sqrt(2) * x * kernel.mixture_scales.mT.unsqueeze(-1)
    weighted_sinusoids = sinusoids * kernel.mixture_weights[..., None, None, None]
    features = [tape.watch(tensor, event_dim_count=4) for tensor in (points, weighted_sinusoids, sinusoids)]

    def build_component(mixture: int, column: int) -> BlockFunction:
        scaled_points, left, right = (
            feature.select(..., mixture, column, ALL_INDICES, ALL_INDICES) for feature in features
        )
        squared_distances = blocks.build_squared_distances(tape, scaled_points)
        envelope = blocks.apply_matern_profile(tape, squared_distances, math.inf)
        return blocks.multiply_blocks(envelope, blocks.build_inner_products(tape, left, right))

    factors = [
        blocks.add_blocks([build_component(mixture, column) for mixture in range(kernel.num_mixtures)])
        for column in range(kernel.ard_num_dims)
    ]
    return reduce(blocks.multiply_blocks, factors)


def _find_spectral_mixture_priors(
    kernel: kernels.SpectralMixtureKernel, statistics: InputStatistics, variance_exponent: float
) -> DefaultPriorEntries:
    weight_center = -0.4 - math.log(kernel.num_mixtures)
    weight_power = 2 * variance_exponent / statistics.columns.shape[-1]
    yield kernel, "raw_mixture_weights", DefaultPrior(weight_center, 0.7, power=weight_power)
    yield kernel, "raw_mixture_scales", DefaultPrior(-statistics.log_lengthscale - math.log(2 * math.pi), 1.2)
    yield kernel, "raw_mixture_means", build_frequency_prior(statistics.columns, exponent=1)


def _find_periodic_priors(
    kernel: kernels.PeriodicKernel, statistics: InputStatistics, variance_exponent: float
) -> DefaultPriorEntries:
    columns = statistics.columns if statistics.is_ard else statistics.columns[..., :1]
    yield kernel, "raw_period_length", build_frequency_prior(columns, exponent=-1)
    yield kernel, "raw_lengthscale", DefaultPrior(0.0, 1.0)


def _find_cosine_priors(
    kernel: kernels.CosineKernel, statistics: InputStatistics, variance_exponent: float
) -> DefaultPriorEntries:
    # The period of this kernel is twice its period_length.
    prior = build_frequency_prior(statistics.columns[..., :1], exponent=-1, factor=0.5)
    yield kernel, "raw_period_length", prior


register_traits(
    kernels.SpectralMixtureKernel,
    KernelTraits(
        supports_blocks=True,
        is_stationary=True,
        build_blocks=_build_spectral_mixture_blocks,
        compute_inverse_lengthscales=lambda kernel: 2 * math.pi * kernel.mixture_scales.amax(-3).double(),
        has_amplitude=True,
        find_priors=_find_spectral_mixture_priors,
        compute_lengths=lambda kernel: {
            "period": 1 / kernel.mixture_means,
            "lengthscale": 1 / (2 * math.pi * kernel.mixture_scales),
        },
    ),
)
register_traits(
    kernels.PeriodicKernel,
    KernelTraits(
        supports_blocks=True,
        is_stationary=True,
        is_lengthscale_distance=False,
        find_priors=_find_periodic_priors,
        compute_lengths=lambda kernel: {"period": kernel.period_length},
    ),
)
register_traits(
    kernels.CosineKernel,
    KernelTraits(
        supports_blocks=True,
        is_stationary=True,
        find_priors=_find_cosine_priors,
        compute_lengths=lambda kernel: {"period": 2 * kernel.period_length},
    ),
)

# Kernels of inner products


def _find_linear_priors(
    kernel: kernels.LinearKernel, statistics: InputStatistics, variance_exponent: float
) -> DefaultPriorEntries:
    center = -compute_log_size(statistics.compute_mean_squared_norm())
    yield kernel, "raw_variance", DefaultPrior(center, 1.5, power=2 * variance_exponent)


def _find_polynomial_priors(
    kernel: kernels.PolynomialKernel, statistics: InputStatistics, variance_exponent: float
) -> DefaultPriorEntries:
    yield kernel, "raw_offset", DefaultPrior(compute_log_size(statistics.compute_mean_squared_norm()), 1.5)


def _adjust_polynomial_outputscale_prior(
    kernel: kernels.PolynomialKernel, statistics: InputStatistics, prior: DefaultPrior
) -> DefaultPrior:
    """Divide the output scale by the typical diagonal entry, ``(squared norm + offset) ** power``."""
    log_base = compute_log_size(2 * statistics.compute_mean_squared_norm())
    return replace(prior, center=-kernel.power * log_base, scale=2.0)


register_traits(kernels.LinearKernel, KernelTraits(has_amplitude=True, find_priors=_find_linear_priors))
register_traits(
    kernels.PolynomialKernel,
    KernelTraits(
        supports_blocks=True,
        find_priors=_find_polynomial_priors,
        adjust_outputscale_prior=_adjust_polynomial_outputscale_prior,
    ),
)

# Modules with integer inputs


def _find_index_priors(kernel: kernels.IndexKernel, variance_exponent: float) -> DefaultPriorEntries:
    yield kernel, "raw_var", _build_amplitude_prior(variance_exponent)
    yield kernel, "covar_factor", DefaultPrior(0.0, 0.7, is_positive=False, power=variance_exponent)


register_traits(
    kernels.IndexKernel,
    KernelTraits(
        has_amplitude=True, find_index_priors=_find_index_priors, takes_indices=True, is_task_covariance=True
    ),
)
register_traits(kernels.HammingIMQKernel, KernelTraits(takes_indices=True))
register_traits(nn.Embedding, KernelTraits(takes_indices=True))
register_traits(nn.EmbeddingBag, KernelTraits(takes_indices=True))

# Kernels of derivatives

register_traits(kernels.Matern52KernelGrad, KernelTraits(observes_derivatives=True))
register_traits(kernels.PolynomialKernelGrad, KernelTraits(observes_derivatives=True))
register_traits(kernels.RBFKernelGrad, KernelTraits(observes_derivatives=True))
register_traits(kernels.RBFKernelGradGrad, KernelTraits(observes_derivatives=True))

# Modules that must be called on all rows at once

register_traits(kernels.GridKernel, KernelTraits(needs_all_rows=True))
register_traits(kernels.InducingPointKernel, KernelTraits(needs_all_rows=True, has_inducing_points=True))
register_traits(kernels.MultiDeviceKernel, KernelTraits(needs_all_rows=True))
register_traits(kernels.keops.keops_kernel.KeOpsKernel, KernelTraits(needs_all_rows=True))
register_traits(gpytorch.utils.grid.ScaleToBounds, KernelTraits(needs_all_rows=True))
register_traits(nn.BatchNorm1d, KernelTraits(needs_all_rows=True))
