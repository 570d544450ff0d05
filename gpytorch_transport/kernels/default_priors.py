"""Find the default priors of a kernel's hyperparameters, from the inputs that each sub-kernel receives."""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._core.default_prior import DefaultPrior, DefaultPriorEntries, GroupByProblem
from .._core.hyperparameters import find_declared_priors
from .input_statistics import InputStatistics
from .traits import Composition, get_traits

# Inputs are clipped at this many interdecile ranges beyond the first and last deciles.
_CLIP_RANGE_COUNT = 5


def find_kernel_priors(
    kernel: Kernel, x: Tensor, variance_exponent: float, group: GroupByProblem
) -> DefaultPriorEntries:
    """Yield the default priors of ``kernel`` and of its sub-kernels.

    Args:
        kernel: Any kernel.
        x: The ``batch x n x d`` inputs, with only the kernel's ``active_dims``.
        variance_exponent: The power of the latent variance that the kernel's amplitudes must supply.
        group: Reshapes values to one row for each independent batch element.
    """
    traits = get_traits(kernel)
    if traits.find_index_priors is not None:
        yield from traits.find_index_priors(kernel, variance_exponent)
    if not x.is_floating_point() or kernel.ard_num_dims not in (None, 1, x.shape[-1]):
        return

    yield from find_declared_priors(kernel)
    is_ard = (kernel.ard_num_dims or 1) > 1
    statistics = InputStatistics.from_columns(clip_outlying_inputs(x, group), is_ard)
    if traits.find_priors is not None:
        yield from traits.find_priors(kernel, statistics, variance_exponent)
    elif kernel.has_lengthscale:
        yield kernel, "raw_lengthscale", DefaultPrior(statistics.log_lengthscale, 1.2)

    sub_kernels = get_sub_kernels(kernel)
    is_scaling = traits.composition is Composition.SCALE
    if is_scaling:
        variance_exponent = 0.0
    elif traits.multiplies_operands:
        amplitude_count = sum(map(has_amplitude, sub_kernels))
        variance_exponent /= max(amplitude_count, 1)
    for sub_kernel in sub_kernels:
        # A ScaleKernel has the active_dims of its base kernel, so they have already been applied.
        sub_inputs = x if is_scaling else select_active_columns(sub_kernel, x)
        yield from find_kernel_priors(sub_kernel, sub_inputs, variance_exponent, group)


def clip_outlying_inputs(x: Tensor, group: GroupByProblem) -> Tensor:
    """Reshape ``x`` to ``problems x n x d``, and clip extreme outliers so that they do not set the scale."""
    columns = group(x.double(), 2).unflatten(-1, (-1, x.shape[-1]))
    sorted_columns = columns.sort(-2).values
    tail_count = columns.shape[-2] // 10
    lower_decile = sorted_columns[..., tail_count, None, :]
    upper_decile = sorted_columns[..., -1 - tail_count, None, :]
    margin = torch.where(
        upper_decile > lower_decile, _CLIP_RANGE_COUNT * (upper_decile - lower_decile), math.inf
    )
    return columns.clamp(lower_decile - margin, upper_decile + margin)


def get_sub_kernels(module: nn.Module) -> list[Kernel]:
    """Get the outermost kernels inside ``module``, including those inside modules that are not kernels."""
    sub_kernels = []
    for child in module.children():
        if isinstance(child, Kernel):
            sub_kernels.append(child)
        else:
            sub_kernels.extend(get_sub_kernels(child))
    return sub_kernels


def has_amplitude(kernel: Kernel) -> bool:
    """Whether ``kernel`` or one of its sub-kernels has a parameter that scales the variance."""
    return any(get_traits(module).has_amplitude for module in kernel.modules())


def select_active_columns(kernel: Kernel, x: Tensor) -> Tensor:
    """Select the columns ``kernel.active_dims`` of ``x``. If one is out of range, return all of ``x``."""
    active_dims = kernel.active_dims
    if active_dims is None or active_dims.max() >= x.shape[-1]:
        return x
    return x.index_select(-1, active_dims)
