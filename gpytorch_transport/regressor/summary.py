"""Format the components and hyperparameters of a fitted regressor as text."""

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..kernels.traits import Composition, get_traits
from ..models import AveragedModel, ConstantMeanGP
from ..training import FitReport
from ..transports import Curve, Gaussian
from . import approximations

# These parameters depend on the input scaling, so they are shown only through KernelTraits.compute_lengths.
_LENGTH_NAMES = ("lengthscale", "period", "period_length", "mixture_means", "mixture_scales")
# Other parameters are omitted if they have more elements than this.
_MAX_ELEMENT_COUNT = 16


@torch.no_grad()
def describe_regressor(
    model: ConstantMeanGP,
    averaged: AveragedModel | None,
    report: FitReport,
    feature_names: list[str],
    feature_scales: np.ndarray,
) -> str:
    """Describe the layers, the kernel, the solver and the fit, one to a line.

    Args:
        model: The fitted model.
        averaged: The average over hyperparameters, or None.
        report: The result of the fit.
        feature_names: The name of each input column of ``model``.
        feature_scales: For each such column, the factor that converts a length to the user's units.
    """
    likelihood = model.likelihood
    copula = likelihood.copula or Gaussian()
    first_row_warp = likelihood.get_warp_at(model.train_inputs[0][:1])
    support = first_row_warp.support(model.train_targets)
    # Adding zero converts -0.0 to 0.0.
    lower = support.lower.item() + 0.0
    upper = support.upper.item() + 0.0
    lines = {"Range": f"{lower:.6g} to {upper:.6g}", "Warp": likelihood.warp.describe()}

    curves = [module for module in likelihood.modules() if isinstance(module, Curve)]
    curve_features = [feature_names[column] for curve in curves for column in curve.columns.tolist()]
    if curve_features:
        lines["Spread"] = f"changes with {' and '.join(curve_features)}"

    lines["Copula"] = f"{type(copula).__name__}({copula.extra_repr()})"
    lines["Kernel"] = _describe_kernel(model.covar_module, feature_names, feature_scales)
    lines["Mean"] = f"{model.mean_module.constant.item():.3g}, in latent units"
    lines["Noise"] = f"variance {likelihood.noise.item():.3g}, in latent units"
    lines["Solver"] = approximations.describe_solver(model)
    lines["Fit"] = str(report)
    if averaged is not None and len(averaged) > 1:
        lines["Averaging"] = f"{len(averaged)} sets of hyperparameters; above is the most probable"
    else:
        lines["Averaging"] = "none"
    return "\n".join(f"{label + ':':<11}{text}" for label, text in lines.items())


def _describe_kernel(
    kernel: Kernel, names: list[str], scales: np.ndarray, applies_active_dims: bool = True
) -> str:
    """Describe ``kernel`` as a formula, given the names and scales of the columns that it receives."""
    if kernel.active_dims is not None and applies_active_dims:
        columns = kernel.active_dims.tolist()
        names = [names[column] for column in columns]
        scales = scales[columns]
    composition = get_traits(kernel).composition
    if composition is None:
        return _describe_leaf_kernel(kernel, names, scales)
    if composition is Composition.SCALE:
        # A ScaleKernel has the active_dims of its base kernel, so they have already been applied.
        base_text = _describe_kernel(kernel.base_kernel, names, scales, applies_active_dims=False)
        return f"{kernel.outputscale.item():.3g} * {base_text}"
    operand_texts = [_describe_kernel(operand, names, scales) for operand in kernel.kernels]
    if composition is Composition.SUM:
        return f"({' + '.join(operand_texts)})"
    return " * ".join(operand_texts)


def _describe_leaf_kernel(kernel: Kernel, names: list[str], scales: np.ndarray) -> str:
    """Describe a kernel that is no scaling, sum or product as ``Name(options, parameters, lengths)``."""
    traits = get_traits(kernel)
    lengths = {}
    if traits.compute_lengths is not None:
        lengths = traits.compute_lengths(kernel)
    elif kernel.has_lengthscale:
        lengths = {"lengthscale": kernel.lengthscale}

    arguments = [f"{name}={getattr(kernel, name)}" for name in traits.described_attributes]
    for raw_name, _ in kernel.named_parameters(recurse=False):
        name = raw_name.removeprefix("raw_")
        if name in _LENGTH_NAMES or name in lengths:
            continue
        value = getattr(kernel, name)
        if value.numel() <= _MAX_ELEMENT_COUNT:
            arguments.append(f"{name}={_format_numbers(value.detach().numpy())}")
    for child in kernel.children():
        if isinstance(child, Kernel):
            arguments.append(_describe_kernel(child, names, scales))
    for label, values in lengths.items():
        arguments.append(f"{label}={_format_lengths(values, names, scales)}")
    return f"{type(kernel).__name__.removesuffix('Kernel')}({', '.join(arguments)})"


def _format_lengths(lengths: Tensor, names: list[str], scales: np.ndarray) -> str:
    """Format ``... x d`` lengths in the user's units, by column name if there are several columns."""
    scaled_lengths = lengths.reshape(-1, lengths.shape[-1]).detach().numpy() * scales
    if len(names) == 1:
        return _format_numbers(scaled_lengths)
    items = [
        f"{name}: {_format_numbers(column)}" for name, column in zip(names, scaled_lengths.T, strict=True)
    ]
    return f"{{{', '.join(items)}}}"


def _format_numbers(values: np.ndarray) -> str:
    texts = [f"{value:.4g}" for value in values.flatten()]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"
