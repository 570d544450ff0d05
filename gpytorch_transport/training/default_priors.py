"""Find the default priors of a model's hyperparameters, on the scale of its training data."""

from functools import partial

import torch
from gpytorch import means
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from torch import Tensor

from .._core.default_prior import DefaultPrior, DefaultPriorEntries, GroupByProblem, compute_log_size
from .._core.hyperparameters import find_declared_priors
from ..kernels.default_priors import (
    clip_outlying_inputs,
    find_kernel_priors,
    get_sub_kernels,
    has_amplitude,
    select_active_columns,
)
from ..kernels.tiles import get_summands
from ..kernels.traits import get_traits
from ..models import TransportModel
from ..transports import Affine, Chain, Warp

# Noise below the minimum is indistinguishable from zero, but makes the kernel matrix ill-conditioned.
_NOISE_PRIOR = DefaultPrior(-3.2, 1.5, power=2, minimum=1e-8)
# In a model without a kernel, the noise accounts for the entire latent variance.
_NOISE_PRIOR_WITHOUT_KERNEL = DefaultPrior(0.0, 1.0, power=2, minimum=1e-8)


def find_default_priors(
    model: TransportModel, covariance: LinearOperator, y: Tensor, group_by_element: GroupByProblem
) -> dict[int, DefaultPrior]:
    """Find the default prior of each recognized parameter.

    Args:
        model: A model with training data.
        covariance: The covariance of its latent prior at the training inputs.
        y: Its training targets, with extreme outliers clipped.
        group_by_element: Reshapes batched values to ``element_count x -1``.

    Returns:
        The priors by the ``id`` of their parameters. If a parameter has several, the first one is used.
    """
    x = model.train_inputs[0]
    lazy_terms = [term for term in get_summands(covariance) if isinstance(term, LazyEvaluatedKernelTensor)]
    mean_inputs = lazy_terms[0].x1.detach() if lazy_terms else x
    entries = [
        *_find_covariance_priors(model, lazy_terms, group_by_element),
        *_find_mean_priors(model, mean_inputs, group_by_element),
        *_find_layer_priors(model, y, group_by_element),
        *_find_noise_priors(model),
    ]
    return {id(getattr(module, name, None)): prior for module, name, prior in reversed(entries)}


def _find_covariance_priors(
    model: TransportModel, lazy_terms: list[LazyEvaluatedKernelTensor], group_by_element: GroupByProblem
) -> DefaultPriorEntries:
    for term in lazy_terms:
        yield from find_kernel_priors(term.kernel, term.x1.detach(), 1.0, group_by_element)
    # A kernel that ``forward`` has evaluated does not record its inputs. Assume the training inputs.
    model_kernels = get_sub_kernels(model)
    for kernel in model_kernels:
        is_factor = get_traits(kernel).is_task_covariance and sum(map(has_amplitude, model_kernels)) > 1
        x = select_active_columns(kernel, model.train_inputs[0])
        yield from find_kernel_priors(kernel, x, 0.0 if is_factor else 1.0, group_by_element)


def _find_mean_priors(
    model: TransportModel, x: Tensor, group_by_element: GroupByProblem
) -> DefaultPriorEntries:
    likelihood_modules = set(model.likelihood.modules())
    for module in model.modules():
        if module in likelihood_modules:  # The location and the scale of a warp are not in latent units.
            continue
        if isinstance(module, means.ConstantMean):
            yield module, "raw_constant", DefaultPrior(0.0, 1.0, is_positive=False, power=1, is_mean=True)
        elif isinstance(module, means.LinearMean) and module.weights.shape[-2] == x.shape[-1]:
            columns = clip_outlying_inputs(x, group_by_element)
            inverse_stds = torch.exp(-compute_log_size(columns.var(-2, correction=0)) / 2)
            column_means = columns.mean(-2)
            yield module, "weights", DefaultPrior(0.0, inverse_stds, is_positive=False, power=1)
            if module.weights.numel() == column_means.numel():
                offset = partial(_compute_centering_bias, module, column_means)
                bias_prior = DefaultPrior(0.0, 1.0, is_positive=False, power=1, is_mean=True, offset=offset)
                yield module, "bias", bias_prior


def _find_layer_priors(
    model: TransportModel, y: Tensor, group_by_element: GroupByProblem
) -> DefaultPriorEntries:
    """Yield the priors that the warp and the copula declare, and those of ``Affine`` layers."""
    for module in model.likelihood.modules():
        yield from find_declared_priors(module)
    if model.likelihood.task_shape:
        return
    # At the center of its prior, an Affine layer standardizes its input. It gets no such prior if a later
    # layer has a bounded support.
    layers = _flatten_layers(model.get_train_warp())
    for index, layer in enumerate(layers):
        support = Chain(*layers[index + 1 :]).support(y)
        if isinstance(layer, Affine) and (support.lower.isinf() & support.upper.isinf()).all():
            values = group_by_element(y.double(), 1)
            mean = values.mean(-1, keepdim=True)
            log_scale = -compute_log_size(values.var(-1, correction=0, keepdim=True)) / 2
            yield layer, "raw_scale", DefaultPrior(log_scale, 1.0)
            if layer.scale.numel() == len(mean):
                offset = partial(_compute_centering_shift, layer, mean)
                yield layer, "raw_shift", DefaultPrior(0.0, 1.0, is_positive=False, offset=offset)
                if layer.raw_scale.requires_grad and layer.raw_shift.requires_grad:
                    y = (y - mean.view_as(layer.scale)) * log_scale.exp().view_as(layer.scale)
                    continue
        y = layer.to_latent(y)


def _find_noise_priors(model: TransportModel) -> DefaultPriorEntries:
    prior = _NOISE_PRIOR if model.likelihood.supports_kernel else _NOISE_PRIOR_WITHOUT_KERNEL
    for module in model.likelihood.modules():
        yield module, "raw_noise", prior
        yield module, "raw_task_noises", prior


def _compute_centering_bias(mean_module: means.LinearMean, column_means: Tensor) -> Tensor:
    """Return the bias for which ``mean_module``, with its current weights, is zero at ``column_means``."""
    return -(mean_module.weights.reshape(-1, *column_means.shape) * column_means).sum(-1, keepdim=True)


def _compute_centering_shift(layer: Affine, mean: Tensor) -> Tensor:
    """Return the shift for which ``layer``, with its current scale, maps ``mean`` to zero."""
    return -layer.scale.reshape(-1, len(mean), 1) * mean


def _flatten_layers(warp: Warp) -> list[Warp]:
    """Return the layers of ``warp`` from data to latent, with nested chains expanded."""
    if not isinstance(warp, Chain):
        return [warp]
    return [layer for child in warp for layer in _flatten_layers(child)]
