"""Every private name of BoTorch that this package uses, and the BoTorch classes that ``saving`` needs.

Only ``bo`` may import BoTorch, so ``saving`` imports those classes from here.
``test/bo/test_bo_private_names.py`` checks that the installed BoTorch has each private name.
"""

import torch
from botorch.acquisition.analytic import _log_ei_helper as log_normal_improvement
from botorch.fit import _fit_fallback as fit_with_retries
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from botorch.models.model import Model
from botorch.models.transforms import input as input_transforms
from botorch.models.transforms import outcome as outcome_transforms
from botorch.posteriors import Posterior
from botorch.utils.constraints import LogTransformedInterval, NonTransformedInterval
from torch import Tensor

__all__ = [
    "BatchedMultiOutputGPyTorchModel",
    "LogTransformedInterval",
    "Model",
    "ModelListGP",
    "NonTransformedInterval",
    "SingleTaskGP",
    "fit_with_retries",
    "input_transforms",
    "log_normal_improvement",
    "outcome_transforms",
]

#: The method in which the noisy expected improvements sample their baseline and their candidates.
NOISY_SAMPLING_METHOD = "_get_samples_and_objectives"

#: By BoTorch class, the private methods that subclasses in this package override.
OVERRIDDEN_METHODS = {
    "Model": ("_set_transformed_inputs", "_revert_to_original_inputs"),
    "NormalMCSampler": ("_construct_base_samples",),
    "TransformedPosterior": ("_extended_shape",),
}

#: By BoTorch class, the private members that subclasses in this package access through ``self``.
INHERITED_MEMBERS = {
    "Model": ("_has_transformed_inputs", "_original_train_inputs"),
    "BatchedMultiOutputGPyTorchModel": (
        "_apply_noise",
        "_aug_batch_shape",
        "_input_batch_shape",
        "_num_outputs",
        "_set_dimensions",
        "_transform_tensor_args",
        "_validate_tensor_args",
    ),
    "GPyTorchPosterior": ("_device", "_dtype", "_is_mt"),
    "NormalMCSampler": ("_get_collapsed_shape",),
    "TransformedPosterior": ("_posterior", "_sample_transform"),
}

#: Constructor keywords of the transforms, and the attributes that store their values.
OUTCOME_KEYWORDS = {"outputs": "_outputs"}
STANDARDIZE_KEYWORDS = {"m": "_m", "batch_shape": "_batch_shape", "min_stdv": "_min_stdv"}
AFFINE_KEYWORDS = {"d": "_d"}
WARP_KEYWORDS = {"d": "_normalize._d", "eps": "_eps"}
APPEND_KEYWORDS = {"f": "_f"}

#: Keys in saved files, and the attributes that store their values.
MODEL_STATE = {
    "original_inputs": "_original_train_inputs",
    "has_transformed_inputs": "_has_transformed_inputs",
}
BATCHED_MODEL_STATE = {
    "num_outputs": "_num_outputs",
    "input_batch_shape": "_input_batch_shape",
    "batch_shape_with_outputs": "_aug_batch_shape",
}
SINGLE_TASK_STATE = {
    "subset_batch_dict": "_subset_batch_dict",
    "is_custom_likelihood": "_is_custom_likelihood",
}
AFFINE_STATE = {"learn_coefficients": "_learn_coefficients"}


def is_linear_transform(transform: outcome_transforms.OutcomeTransform) -> bool:
    """Return whether ``transform`` declares that it is affine in the outcomes."""
    return transform._is_linear


def transforms_all_outputs(transform: outcome_transforms.OutcomeTransform) -> bool:
    """Return whether ``transform`` applies to every output, as opposed to a subset."""
    return getattr(transform, "_outputs", None) is None


def get_sample_shape(posterior: Posterior) -> torch.Size:
    """Return the shape ``batch x q x m`` of one sample from ``posterior``."""
    return posterior._extended_shape()


def get_original_train_inputs(model: Model) -> Tensor | None:
    """Return the untransformed training inputs, or None if no input transform has replaced them yet."""
    return model._original_train_inputs


def set_original_train_inputs(model: Model, inputs: Tensor) -> None:
    """Set the untransformed training inputs, which ``model.train()`` restores."""
    model._original_train_inputs = inputs


def set_output_dimensions(
    model: BatchedMultiOutputGPyTorchModel, output_count: int, batch_shape: torch.Size
) -> None:
    """Set the number of outputs, and the batch shape that includes any output dimension."""
    model._num_outputs = output_count
    model._aug_batch_shape = batch_shape
