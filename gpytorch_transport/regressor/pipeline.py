"""The steps from validated training data to the regressor's fitted model."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import settings
from .._core.validation import require_elementwise, warn_at_caller
from ..models import AveragedModel, ConstantMeanGP
from ..observations.outliers import find_extreme_outliers, find_outliers
from ..training import FitReport, average
from ..transports import Warp
from .approximations import choose_approximation
from .defaults import append_standardization, choose_warp, infer_bounds
from .features import Features
from .fitter import ModelFitter
from .model_selection import select_approximation, select_features, select_kernel, select_scale_model
from .options import Approximation, RegressorOptions, is_auto, is_default_kernel, sample_seed
from .policies import RegressorPolicy, WarpPolicy
from .validation import TrainingData, read_bounds


@dataclass(frozen=True)
class PipelineResult:
    """The fitted attributes of ``TransportRegressor``, which documents them, without trailing underscores."""

    approximation: Approximation
    outliers: np.ndarray
    features: Features
    model: ConstantMeanGP
    report: FitReport
    averaged: AveragedModel | None


@torch.inference_mode(False)
def run_fit_pipeline(
    data: TrainingData, options: RegressorOptions, policy: RegressorPolicy
) -> PipelineResult:
    """Choose, fit and average a model of ``data``.

    The targets ``y`` stay in data units throughout, and lose only their outlier rows. They become the
    ``train_targets`` of the model in ``ModelFitter.build_model``, whose likelihood applies the warp.
    """
    X = data.inputs
    y = data.targets
    approximation = choose_approximation(options.approximation, X, options.kernel, policy.approximation)
    raw_features, log_features = _build_feature_maps(data, options, policy)

    # Remove the outliers, and choose the warp from the remaining targets.
    is_inlier, warp = _choose_inliers_and_warp(raw_features.standardize(X), y, options, policy.warp)
    outliers = np.flatnonzero(~is_inlier)
    _warn_about_outliers(outliers)
    X = X[is_inlier]
    y = y[is_inlier]

    # Make four model comparisons. Each starts from the result of the previous one.
    fitter = ModelFitter(options, policy, warp, _sample_fit_seed(options))
    features = select_features(fitter, raw_features, log_features, X, y)
    x = features.standardize(X)
    fitted = select_kernel(fitter, x, y, approximation)
    if is_auto(options.approximation) and approximation == "neighbors":
        approximation = select_approximation(fitter, fitted)
        if approximation == "inducing":
            fitted = select_kernel(fitter, x, y, approximation)
    if is_auto(options.warp):
        fitted = select_scale_model(fitter, fitted)

    averaged = None
    if options.averaging:
        averaged = average(fitted.model, seed=fitter.seed, progress=options.progress)
    return PipelineResult(approximation, outliers, features, fitted.model, fitted.report, averaged)


def _build_feature_maps(
    data: TrainingData, options: RegressorOptions, policy: RegressorPolicy
) -> tuple[Features, Features]:
    """Return the feature maps without and with logarithms. For a user's kernel, both only standardize."""
    is_default = is_default_kernel(options.kernel)

    def build_feature_map(logs: bool) -> Features:
        return Features(
            data.inputs,
            logs=logs,
            axes=is_default,
            offset=data.input_offset,
            labels=data.column_labels,
            policy=policy.features,
        )

    return build_feature_map(logs=False), build_feature_map(logs=is_default)


def _choose_inliers_and_warp(
    x: np.ndarray, y: np.ndarray, options: RegressorOptions, policy: WarpPolicy
) -> tuple[np.ndarray, list[Warp]]:
    """Return the mask of the rows to keep, and the unfitted warp layers for the targets in those rows."""
    if is_auto(options.warp):
        is_inlier, warp = _prepare_default_warp(torch.tensor(x), torch.tensor(y), options, policy)
    else:
        is_inlier, warp = _prepare_user_warp(torch.tensor(y), options)
    return is_inlier.numpy(), warp


def _prepare_default_warp(
    x: Tensor, y: Tensor, options: RegressorOptions, policy: WarpPolicy
) -> tuple[Tensor, list[Warp]]:
    """Return the inlier mask, and a warp whose support is the given or the inferred bounds."""
    lower, upper = infer_bounds(y) if options.bounds is None else read_bounds(options.bounds)
    require_elementwise(
        (y >= lower) & (y <= upper), y, "y", f"lie within bounds={options.bounds}", "Widen the bounds."
    )
    is_inlier = torch.ones_like(y, dtype=torch.bool)
    if options.drop_outliers:
        is_inlier = ~find_outliers(x, y, lower, upper)
    if options.bounds is None:  # An outlier may have determined the first estimate.
        lower, upper = infer_bounds(y[is_inlier])
    return is_inlier, choose_warp(y[is_inlier], lower, upper, policy)


def _prepare_user_warp(y: Tensor, options: RegressorOptions) -> tuple[Tensor, list[Warp]]:
    """Return the inlier mask, and a copy of the user's warp followed by a standardizing layer."""
    if options.bounds is not None:
        raise ValueError(
            f"bounds={options.bounds} determines the default warp, so pass only one of bounds and warp. To "
            "bound your own warp, use a Logit layer."
        )
    warp: Any = copy.deepcopy(options.warp)  # Chain rejects anything that is not a warp.
    if warp is None:
        layers = []
    elif isinstance(warp, list | tuple):
        layers = list(warp)
    else:
        layers = [warp]
    is_inlier = torch.ones_like(y, dtype=torch.bool)
    if options.drop_outliers:
        is_inlier = ~find_extreme_outliers(y)
    return is_inlier, append_standardization(layers, y[is_inlier])


def _warn_about_outliers(outliers: np.ndarray) -> None:
    if len(outliers):
        warn_at_caller(
            f"y is so far from all other targets at row(s) {outliers.tolist()} that these rows were "
            "classified as outliers and removed. Pass drop_outliers=False to keep them."
        )


def _sample_fit_seed(options: RegressorOptions) -> int:
    """Return the seed of the optimizer's starts and of the averaging."""
    # A resumed fit must sample the same starts as before, and so must all processes of a distributed fit.
    must_be_reproducible = options.checkpoint is not None or settings.get_process_group() is not None
    if must_be_reproducible and options.random_state is None:
        return sample_seed(0)
    return sample_seed(options.random_state)
