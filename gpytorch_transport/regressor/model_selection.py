"""The regressor's four model comparisons. Each lists its candidates and calls :func:`select_best`."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..training.averaging import MAX_SAMPLED_TARGETS
from .approximations import compute_inducing_point_objective
from .features import Features
from .fitter import FittedModel, ModelFitter
from .heteroscedasticity import build_scale_layer, find_heteroscedastic_columns
from .options import Approximation


@dataclass(frozen=True)
class Candidate[T]:
    """One alternative in a model comparison.

    Attributes:
        value: What :func:`select_best` returns if this candidate is the best.
        objective: The log marginal likelihood plus the log prior, in nats per target, as in ``FitReport``.
        row_count: The number of targets on which ``objective`` was computed.
        penalty: The gain over an unpenalized candidate that this one must exceed, in nats for all targets.
    """

    value: T
    objective: float
    row_count: int
    penalty: float = 0.0

    @property
    def score(self) -> float:
        """The objective of all targets minus the penalty, in nats."""
        return self.objective * self.row_count - self.penalty


def select_best[T](candidates: Sequence[Candidate[T]]) -> T:
    """Return the value of the candidate with the highest score.

    List the default candidate first: a later one replaces it only if its score is strictly higher, and so
    not after a tie or with a NaN score.
    """
    return max(candidates, key=lambda candidate: candidate.score).value


def select_features(
    fitter: ModelFitter, raw_features: Features, log_features: Features, X: np.ndarray, y: np.ndarray
) -> Features:
    """Choose between log-transformed and raw columns, by an exact fit of each to a subset of the rows.

    Args:
        fitter: Builds and fits the models.
        raw_features: The feature map without logarithms.
        log_features: The feature map that takes the logarithms of the skewed columns, if there are any.
        X: The ``n x d`` inputs, minus the offset of the feature maps.
        y: The ``n`` targets.
    """
    if not log_features.is_log_transformed.any():
        return log_features
    policy = fitter.policy.selection
    rows = np.random.default_rng(fitter.seed).permutation(len(y))[: policy.feature_comparison_rows]

    def compute_objective(features: Features) -> float:
        x = features.standardize(X[rows])
        return select_kernel(fitter, x, y[rows], "exact", policy.feature_comparison_starts).report.objective

    raw_objective = compute_objective(raw_features)
    log_objective = compute_objective(log_features)
    candidates = [
        Candidate(log_features, log_objective, len(rows)),
        Candidate(raw_features, raw_objective, len(rows), policy.raw_features_penalty),
    ]
    return select_best(candidates)


def select_kernel(
    fitter: ModelFitter,
    x: np.ndarray,
    y: np.ndarray,
    approximation: Approximation,
    start_count: int | None = None,
) -> FittedModel:
    """Fit a model with each candidate kernel, and return the best. Any second kernel adds a cycle.

    Args:
        fitter: Builds and fits the models.
        x: The ``n x d`` standardized features.
        y: The ``n`` targets.
        approximation: The solver of the models.
        start_count: The number of optimizer starts, or None for that of the policy.
    """
    cycle_penalty = fitter.policy.selection.cycle_penalty
    is_posterior_sampled = fitter.options.averaging and len(y) <= MAX_SAMPLED_TARGETS
    if not is_posterior_sampled:
        # Account for the search among frequencies. A posterior sample does so by weighting the cycle.
        cycle_penalty += math.log(len(y))

    train_x = torch.tensor(x)
    candidates = []
    for index, kernel in enumerate(fitter.build_kernels(train_x)):
        model = fitter.build_model(train_x, y, kernel, approximation)
        fitted = fitter.fit_model(model, start_count)
        penalty = cycle_penalty if index > 0 else 0.0
        candidates.append(Candidate(fitted, fitted.report.objective, len(y), penalty))
    return select_best(candidates)


def select_approximation(fitter: ModelFitter, neighbor_fit: FittedModel) -> Approximation:
    """Choose between nearest neighbors and inducing points, at the hyperparameters of ``neighbor_fit``.

    A few neighbors are too few for a smooth function that is noisy or has many columns. The objective of
    inducing points is a lower bound and is not optimized here, so it needs no penalty.
    """
    model, report = neighbor_fit
    row_count = len(model.train_targets)
    inducing_objective = compute_inducing_point_objective(model, fitter.options.inducing_points)
    candidates: list[Candidate[Approximation]] = [
        Candidate("neighbors", report.objective, row_count),
        Candidate("inducing", inducing_objective, row_count),
    ]
    return select_best(candidates)


def select_scale_model(fitter: ModelFitter, constant_scale_fit: FittedModel) -> FittedModel:
    """Choose between ``constant_scale_fit`` and a refitted copy whose scale depends on the inputs.

    The copy is fitted only if the leave-one-out errors suggest heteroscedasticity.
    """
    columns = find_heteroscedastic_columns(constant_scale_fit.model, fitter.policy.heteroscedasticity)
    if not columns:
        return constant_scale_fit
    policy = fitter.policy.selection
    model = copy.deepcopy(constant_scale_fit.model)
    layer = build_scale_layer(model.train_inputs[0], columns).double()
    model.likelihood.set_layers([*model.likelihood.warp, layer], model.likelihood.copula)
    varying_scale_fit = fitter.fit_model(model, policy.scale_starts)

    row_count = len(model.train_targets)
    parameter_count = sum(parameter.numel() for parameter in layer.parameters())
    penalty = policy.scale_penalty_per_parameter * parameter_count
    candidates = [
        Candidate(constant_scale_fit, constant_scale_fit.report.objective, row_count),
        Candidate(varying_scale_fit, varying_scale_fit.report.objective, row_count, penalty),
    ]
    return select_best(candidates)
