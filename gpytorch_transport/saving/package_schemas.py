"""The schemas of the classes of this package, except for those in ``bo``."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.priors import NormalPrior
from torch import Tensor, nn

from .. import kernels, likelihoods, models, transports
from .._core.hyperparameters import Hyperparameter
from ..models.series import SeriesModel
from ..regressor.estimator import TransportRegressor
from ..regressor.features import Features
from ..training import FitReport
from ..transports.layer import Layer
from ..transports.warps.spline import Knot
from .schema import Schema, States, build_variadic_schema
from .upstream_schemas import get_kernel_shape_arguments, has_second_noise


def build_layer_schema(cls: type, *attributes: str) -> Schema:
    """Build the schema of a layer that takes ``batch_shape``, priors, constraints and ``attributes``."""
    return _build_hyperparameter_schema(cls, "batch_shape", *attributes)


def build_fixed_noise_schema(cls: type) -> Schema:
    """Build the schema of a transport likelihood with known noise variances."""
    return Schema(cls, "warp", "copula", noise="noise_covar.noise", learn_additional_noise=has_second_noise)


def _build_hyperparameter_schema(
    cls: type, *attributes: str, get_other_arguments: Callable[[Any], dict[str, Any]] = lambda _: {}
) -> Schema:
    """Build the schema of a class that declares ``Hyperparameter`` descriptors.

    Their priors and constraints are among the arguments, as they determine which hyperparameters are learned.
    """
    members = (member for base in cls.__mro__ for member in vars(base).values())
    hyperparameters = [member for member in members if isinstance(member, Hyperparameter)]

    def get_arguments(module: nn.Module) -> dict[str, Any]:
        arguments = {}
        for hyperparameter in hyperparameters:
            if hasattr(module, hyperparameter.parameter_name):
                name = hyperparameter.name
                arguments[f"{name}_prior"] = getattr(module, f"{name}_prior", None)
                arguments[f"{name}_constraint"] = getattr(
                    module, f"{hyperparameter.parameter_name}_constraint", None
                )
        specified = {keyword: value for keyword, value in arguments.items() if value is not None}
        return get_other_arguments(module) | specified

    def build_module(**arguments: Any) -> nn.Module:
        for hyperparameter in hyperparameters:
            # The constraint may exclude the default value, so the reader sets it later. Until then, a
            # placeholder prior makes the hyperparameter a learned one.
            constraint = arguments.pop(f"{hyperparameter.name}_constraint", None)
            if constraint is not None and not hyperparameter.learned:
                arguments.setdefault(f"{hyperparameter.name}_prior", NormalPrior(0.0, 1.0))
        return cls(**arguments)

    return Schema(cls, *attributes, factory=build_module, extra_arguments=get_arguments)


def _build_kernel_schema(cls: type) -> Schema:
    return _build_hyperparameter_schema(cls, get_other_arguments=get_kernel_shape_arguments)


def _build_constant_mean_schema(cls: type, *attributes: str) -> Schema:
    """The model is built without training data, from which it would initialize its warp again."""
    return Schema(cls, "likelihood", *attributes, factory=partial(cls, None, None), kernel="covar_module")


def _build_placeholder_deep_model() -> models.DeepTransportGP:
    transport = transports.DeepTransport(transports.CovarianceTransport(RBFKernel()))
    return models.DeepTransportGP(None, None, transport)


def _build_placeholder_archimedean_process() -> models.ArchimedeanProcess:
    likelihood = likelihoods.TransportLikelihood(copula=transports.Clayton())
    return models.ArchimedeanProcess([torch.zeros(1, 1)], [torch.zeros(1)], likelihood)


def _build_averaged_model(model: nn.Module, **arguments: Any) -> models.AveragedModel:
    """Use a placeholder for ``model``, which the constructor would copy. The reader sets ``model`` later."""
    placeholder: Any = nn.Module()
    placeholder.get_training_tensors = list
    return models.AveragedModel(placeholder, **arguments)


def _get_regressor_arguments(regressor: TransportRegressor) -> dict[str, Any]:
    """Return the constructor arguments, with the modules in the order that they have in a fitted model.

    The reader relies on that order to match user-defined objects of the same class.
    """
    arguments = dict.fromkeys(["warp", "copula", "kernel"]) | regressor.get_params(deep=False)
    bounds: object = regressor.bounds
    if isinstance(bounds, Iterable) and type(bounds) not in (list, np.ndarray, Tensor):
        bounds = tuple(bounds)  # The writer cannot encode other iterables, such as a pandas Series.
    return arguments | {"bounds": bounds}


SCHEMAS = [
    *map(
        build_layer_schema,
        [
            transports.Affine,
            transports.Bend,
            transports.BoxCox,
            transports.Rescale,
            transports.SinhArcsinh,
            transports.StudentT,
        ],
    ),
    *(
        build_layer_schema(cls, "rotated")
        for cls in [
            transports.AliMikhailHaq,
            transports.Clayton,
            transports.Frank,
            transports.Gumbel,
            transports.Joe,
        ]
    ),
    build_layer_schema(transports.Logit, "lower", "upper"),
    build_layer_schema(transports.Log),
    build_layer_schema(transports.Gaussian),
    Schema(transports.Spline, "batch_shape", knots=lambda spline: len(spline.knots)),
    Schema(Knot, "batch_shape", factory=partial(Knot, 0.0, None, None, None)),
    Schema(
        transports.Curve,
        "bumps",
        "batch_shape",
        factory=lambda **arguments: transports.Curve(torch.zeros(1, 1), **arguments),
    ),
    Schema(transports.LocationScale, "location", "log_scale"),
    Schema(transports.Reflected, "warp"),
    build_variadic_schema(transports.Chain, "warps", iter),
    Schema(transports.ScaleMixture, mixing="law", tail_index="_declared"),
    Schema(transports.MarginalTransport, "warp"),
    Schema(transports.CovarianceTransport, "kernel", "mean"),
    Schema(transports.RadialTransport, "copula"),
    build_variadic_schema(transports.DeepTransport, "layers"),
    *map(_build_kernel_schema, [kernels.BrownianKernel, kernels.CycleKernel, kernels.HyperbolicKernel]),
    Schema(likelihoods.TransportLikelihood, "warp", "copula"),
    build_fixed_noise_schema(likelihoods.FixedNoiseTransportLikelihood),
    Schema(
        likelihoods.MultitaskTransportLikelihood,
        *("num_tasks", "rank", "has_global_noise", "has_task_noise", "warp", "copula"),
        batch_shape=lambda likelihood: next(likelihood.parameters()).shape[: likelihood.batch_dim_count],
    ),
    _build_constant_mean_schema(models.ConstantMeanGP),
    _build_constant_mean_schema(models.ConstantMeanNeighborGP),
    _build_constant_mean_schema(models.ConstantMeanSparseGP, "inducing_points"),
    Schema(models.DeepTransportGP, factory=_build_placeholder_deep_model),
    Schema(models.ArchimedeanProcess, factory=_build_placeholder_archimedean_process),
    Schema(
        models.AveragedModel,
        "model",
        "log_weights",
        factory=_build_averaged_model,
        draws=lambda averaged: dict(zip(averaged.names, averaged.draws.buffers(), strict=False)),
    ),
    Schema(TransportRegressor, extra_arguments=_get_regressor_arguments),
    Schema(Features, factory=lambda: Features.__new__(Features)),
    Schema(FitReport, extra_arguments=dataclasses.asdict),
]

STATES: States = {
    Layer: {"batch_shape": "batch_shape"},
    transports.BoxCox: {"shift_from_data": "_shift_from_data"},
    transports.Spline: {"follows_data": "_follows_data"},
    transports.ScaleMixture: {"law": "law"},
    likelihoods.TransportLikelihoodBase: {
        name: name for name in ["censor", "has_many_ties", "drop_outliers"]
    },
    likelihoods.MultitaskTransportLikelihood: {"observes_derivatives": "observes_derivatives"},
    SeriesModel: {"adapts_to_new_data": "_adapts_to_new_data"},
    models.TransportNeighborGP: {"neighbors": "neighbors"},
    models.AveragedModel: {"names": "names"},
    Features: {name: name for name in ["least", "knees", "origin", "unit", "axes", "offset", "labels"]},
    TransportRegressor: {
        name: f"{name}_"
        for name in [
            *("n_features_in", "feature_names_in", "features", "outliers"),
            *("model", "averaged", "report", "approximation"),
        ]
    }
    | {"column_labels": "_column_labels", "may_hold_ticks": "_may_hold_ticks"},
}
