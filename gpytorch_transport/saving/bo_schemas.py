"""Schemas of the surrogates, and of the BoTorch classes, that a saved file may name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood

from ..bo import upstream
from ..bo.defaults import ClampedNormalPrior
from ..bo.kernels import ScaleKernel
from ..bo.model import SingleTaskTransportGP
from ..bo.model_list import TransportModelList
from ..bo.noise import KnownNoiseLikelihood
from ..bo.outcomes import OutcomeTransformAdapter
from ..bo.standardization import Standardized
from ..bo.upstream import input_transforms, outcome_transforms
from ..likelihoods import TransportLikelihood
from .package_schemas import build_fixed_noise_schema, build_layer_schema
from .schema import Schema, States, build_variadic_schema
from .upstream_schemas import get_kernel_shape_arguments


def _build_model_schema(cls: type, likelihood_class: Callable[[], Likelihood] | None = None) -> Schema:
    """Return the schema of a model with the constructor of ``SingleTaskGP``."""

    def build_placeholder_model() -> upstream.Model:
        row = torch.zeros(1, 1, dtype=torch.float64)
        likelihood = None if likelihood_class is None else likelihood_class()
        return cls(row, row, likelihood=likelihood, covar_module=Kernel(), outcome_transform=None)

    return Schema(cls, factory=build_placeholder_model)


def _build_outcome_transform_schema(cls: type, *attributes: str, **getters: Any) -> Schema:
    getters |= upstream.OUTCOME_KEYWORDS
    return Schema(cls, *attributes, **getters)


def _build_input_transform_schema(cls: type, *attributes: str, **getters: Any) -> Schema:
    return Schema(
        cls, "transform_on_train", "transform_on_eval", "transform_on_fantasize", *attributes, **getters
    )


def _build_affine_transform_schema(cls: type, *attributes: str) -> Schema:
    return _build_input_transform_schema(
        cls, "batch_shape", "reverse", *attributes, indices=_get_column_indices, **upstream.AFFINE_KEYWORDS
    )


def _build_chained_transform_schema(cls: type) -> Schema:
    return Schema(
        cls, factory=lambda transforms: cls(**transforms), transforms=lambda chain: dict(chain.items())
    )


def _build_interval_schema(cls: type) -> Schema:
    """Return the schema of a constraint. The file's buffers replace the placeholder bounds."""
    return Schema(cls, factory=partial(cls, 1.0, 2.0))


def _get_column_indices(transform: input_transforms.InputTransform) -> list[int] | None:
    """Return the indices of the columns that ``transform`` applies to, or None for all columns."""
    indices = getattr(transform, "indices", None)
    return indices.tolist() if isinstance(indices, torch.Tensor) else indices


#: The classes of ``gpytorch_transport.bo``. A renamed class keeps its former ``name`` in files.
PACKAGE_SCHEMAS = [
    _build_model_schema(SingleTaskTransportGP, TransportLikelihood),
    build_variadic_schema(TransportModelList, "models"),
    build_fixed_noise_schema(KnownNoiseLikelihood),
    build_layer_schema(Standardized),
    Schema(ScaleKernel, "base_kernel", extra_arguments=get_kernel_shape_arguments),
    Schema(OutcomeTransformAdapter, "transform", name="Outcomes"),
    Schema(
        ClampedNormalPrior,
        "limits",
        "is_log",
        name="DefaultPrior",
        factory=partial(ClampedNormalPrior, 1.0, 1.0),
    ),
]

#: The classes of BoTorch.
BOTORCH_SCHEMAS = [
    _build_model_schema(upstream.SingleTaskGP),
    build_variadic_schema(upstream.ModelListGP, "models"),
    _build_outcome_transform_schema(outcome_transforms.Standardize, **upstream.STANDARDIZE_KEYWORDS),
    _build_outcome_transform_schema(outcome_transforms.Log),
    _build_outcome_transform_schema(outcome_transforms.Bilog),
    _build_outcome_transform_schema(outcome_transforms.Power, "power"),
    _build_chained_transform_schema(outcome_transforms.ChainedOutcomeTransform),
    _build_affine_transform_schema(input_transforms.AffineInputTransform, "coefficient", "offset"),
    _build_affine_transform_schema(input_transforms.Normalize, "min_range", "center"),
    _build_affine_transform_schema(input_transforms.InputStandardize, "min_std"),
    _build_input_transform_schema(input_transforms.Log10, "reverse", indices=_get_column_indices),
    _build_input_transform_schema(
        input_transforms.Warp, "reverse", "batch_shape", indices=_get_column_indices, **upstream.WARP_KEYWORDS
    ),
    _build_input_transform_schema(
        input_transforms.Round,
        "integer_indices",
        "approximate",
        "tau",
        categorical_features=lambda transform: transform.categorical_features or None,
    ),
    _build_input_transform_schema(input_transforms.FilterFeatures, "feature_indices"),
    _build_input_transform_schema(
        input_transforms.AppendFeatures,
        "skip_expand",
        feature_set=lambda transform: getattr(transform, "feature_set", None),
        **upstream.APPEND_KEYWORDS,
    ),
    _build_input_transform_schema(
        input_transforms.InputPerturbation, "perturbation_set", "bounds", "indices", "multiplicative"
    ),
    _build_chained_transform_schema(input_transforms.ChainedInputTransform),
    _build_interval_schema(upstream.LogTransformedInterval),
    _build_interval_schema(upstream.NonTransformedInterval),
]

STATES: States = {
    upstream.Model: upstream.MODEL_STATE,
    upstream.BatchedMultiOutputGPyTorchModel: upstream.BATCHED_MODEL_STATE,
    upstream.SingleTaskGP: upstream.SINGLE_TASK_STATE,
    SingleTaskTransportGP: {"has_seen_targets": "_is_warp_up_to_date"},
    input_transforms.AffineInputTransform: upstream.AFFINE_STATE,
    ClampedNormalPrior: {"loc": "loc", "scale": "scale"},
}
