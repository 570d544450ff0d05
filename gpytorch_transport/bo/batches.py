"""Change the batch shape of a model's submodules. The last batch dimension indexes the outputs."""

import copy
from collections.abc import Callable

import gpytorch
import torch
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from torch import Tensor, nn

from .._core.modules import broadcast_shapes
from ..likelihoods import FixedNoiseTransportLikelihood
from ..transports import Curve, ScaleMixture
from ..transports.layer import Layer
from . import upstream

_BATCHED_MODULE_CLASSES = (
    Layer,
    gpytorch.kernels.Kernel,
    gpytorch.means.Mean,
    gpytorch.likelihoods.noise_models.Noise,
)


def expand_to_batch_shape[L: Layer](layer: L, batch_shape: torch.Size) -> L:
    """Return a copy of ``layer`` with separate hyperparameters for each batch element.

    BoTorch's fit requires that. If ``batch_shape`` is empty, the result is ``layer`` itself.

    Raises:
        NotImplementedError: If ``layer`` contains a ``Curve``, and ``batch_shape`` is not empty.
    """
    if not batch_shape:
        return layer
    layer = copy.deepcopy(layer)
    for module in layer.modules():
        if isinstance(module, Curve):
            raise NotImplementedError(
                "A surrogate with a Curve supports one output and no batch dimensions, but the batch shape "
                f"including the outputs is {tuple(batch_shape)}. Use a model list."
            )
        if isinstance(module, ScaleMixture):
            module.batch_shape = batch_shape
            for submodule in _find_mixing_modules(module):
                _map_tensors(submodule, batch_shape, lambda tensor: tensor.reshape(()).expand(batch_shape))
        elif isinstance(module, Layer):
            _map_tensors(module, batch_shape, lambda tensor: tensor.expand(*batch_shape, 1))
    return layer


def copy_with_outputs[M: BatchedMultiOutputGPyTorchModel](model: M, indices: list[int]) -> M:
    """Return a deep copy of a surrogate that has only the outputs at ``indices``, in that order."""
    subset = copy.deepcopy(model)
    all_indices = range(model.num_outputs)
    indices = [all_indices[index] for index in indices]  # This resolves negative indices.
    if indices == list(all_indices):
        return subset

    # A model with one output has no output dimension, and an integer index removes it.
    index = indices if len(indices) > 1 else indices[0]
    likelihood = model.likelihood
    # The hyperparameters lack the leading batch dimensions that the data of a fantasy model have.
    parameter_batch_shape = broadcast_shapes(
        likelihood.get_target_warp().batch_shape, model.covar_module.batch_shape, (model.num_outputs,)
    )
    _index_submodule_outputs(subset, parameter_batch_shape, index)

    subset.train_inputs = (model.train_inputs[0][..., index, :, :],)
    subset.train_targets = model.train_targets[..., index, :]
    original_inputs = upstream.get_original_train_inputs(model)
    if original_inputs is not None:
        upstream.set_original_train_inputs(subset, original_inputs[..., index, :, :])
    if isinstance(likelihood, FixedNoiseTransportLikelihood):
        subset.likelihood.noise = likelihood.noise_covar.noise[..., index, :]
    if likelihood.usual_range is not None:
        subset.likelihood.usual_range = likelihood.usual_range[..., index, :]
    subset.outcome_transform = model.outcome_transform.subset_output(indices)
    upstream.set_output_dimensions(subset, len(indices), subset.train_targets.shape[:-1])
    return subset


def _index_submodule_outputs(model: nn.Module, batch_shape: torch.Size, index: int | list[int]) -> None:
    """Index the output dimension, in place, in every submodule of ``model`` that has ``batch_shape``.

    Args:
        model: The model to modify.
        batch_shape: The batch shape of the hyperparameters, whose last dimension indexes the outputs.
        index: The outputs to keep. An integer also removes the dimension.
    """
    new_batch_shape = batch_shape[:-1]
    if isinstance(index, list):
        new_batch_shape += (len(index),)
    leading_slices = [slice(None)] * (len(batch_shape) - 1)

    def index_tensor(tensor: Tensor) -> Tensor:
        is_batched = tensor.shape[: len(batch_shape)] == batch_shape
        return tensor[*leading_slices, index] if is_batched else tensor

    # A kernel computes its batch shape from its submodules, so all shapes are read before any is changed.
    batched_modules = [
        module
        for module in model.modules()
        if isinstance(module, _BATCHED_MODULE_CLASSES)
        and getattr(module, "batch_shape", batch_shape) == batch_shape
    ]
    for module in batched_modules + _find_mixing_modules(model):
        _map_tensors(module, torch.Size(new_batch_shape), index_tensor)


def _find_mixing_modules(model: nn.Module) -> list[nn.Module]:
    """Return the user's modules that hold the scalar parameters of a scale mixture's mixing distribution."""
    distributions = [module.law for module in model.modules() if isinstance(module, ScaleMixture)]
    return [
        submodule
        for distribution in distributions
        if isinstance(distribution, nn.Module)
        for submodule in distribution.modules()
    ]


def _map_tensors(
    module: gpytorch.Module, batch_shape: torch.Size, function: Callable[[Tensor], Tensor]
) -> None:
    """Apply ``function`` to the direct parameters (and a layer's buffers), and set the new batch shape."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        module.register_parameter(name, nn.Parameter(function(parameter).clone(), parameter.requires_grad))
    if isinstance(module, Layer):
        for name, buffer in list(module.named_buffers(recurse=False)):
            module.register_buffer(name, function(buffer).clone())
    if hasattr(module, "batch_shape"):
        module.batch_shape = batch_shape
