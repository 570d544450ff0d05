"""Test `select_best`, and that the regressor's choices follow its policies."""

import math

import numpy as np
import pytest
import torch

from gpytorch_transport import TransportRegressor
from gpytorch_transport.kernels import CycleKernel
from gpytorch_transport.regressor.defaults import choose_warp
from gpytorch_transport.regressor.features import Features
from gpytorch_transport.regressor.model_selection import Candidate, select_best
from gpytorch_transport.regressor.policies import (
    ApproximationPolicy,
    FeaturePolicy,
    HeteroscedasticityPolicy,
    RegressorPolicy,
    SelectionPolicy,
    WarpPolicy,
)
from gpytorch_transport.transports import Curve, SinhArcsinh


def make_regressor(policy, **options):
    class PolicyRegressor(TransportRegressor):
        _policy = policy

    return PolicyRegressor(averaging=False, random_state=0, **options)


def has_module(regressor, module_type):
    return any(isinstance(module, module_type) for module in regressor.model_.modules())


@pytest.mark.parametrize(
    ("objective", "penalty", "expected"),
    [
        (-0.5, 3.5, "alternative"),
        (-0.5, 4.0, "default"),
        (-0.5, 4.5, "default"),
        (-1.0, 0.0, "default"),
        (math.nan, 0.0, "default"),
    ],
    ids=["gain_above_penalty", "gain_equals_penalty", "gain_below_penalty", "equal_objectives", "nan"],
)
def test_later_candidate_is_selected_only_if_its_total_gain_exceeds_its_penalty(objective, penalty, expected):
    candidates = [Candidate("default", -1.0, 8), Candidate("alternative", objective, 8, penalty)]
    assert select_best(candidates) == expected


@pytest.mark.parametrize(("frequency", "expected"), [(1, "inducing"), (20, "neighbors")])
def test_marginal_likelihood_selects_the_approximation(frequency, expected):
    x = torch.rand(500, 6)
    trend = x[:, 2:].sum(-1) if frequency == 1 else 0
    y = torch.sin(frequency * x[:, :2].sum(-1)) + trend + 0.1 * torch.randn(500)
    policy = RegressorPolicy(approximation=ApproximationPolicy(max_exact_rows=0))
    regressor = make_regressor(policy, warp=None, neighbors=8, inducing_points=30)
    assert regressor.fit(x.numpy(), y.numpy()).approximation_ == expected


@pytest.mark.parametrize(("penalty", "expected"), [(-math.inf, True), (math.inf, False)])
def test_cycle_penalty_determines_the_kernel(penalty, expected):
    rng = np.random.default_rng(0)
    regressor = make_regressor(
        RegressorPolicy(selection=SelectionPolicy(starts=1, cycle_penalty=penalty)), warp=None
    )
    regressor.fit(rng.random((10, 1)), rng.normal(size=10))
    assert has_module(regressor, CycleKernel) == expected


@pytest.mark.parametrize(("penalty", "expected"), [(-math.inf, False), (math.inf, True)])
def test_raw_features_penalty_determines_the_log_transform(penalty, expected):
    rng = np.random.default_rng(0)
    policy = RegressorPolicy(selection=SelectionPolicy(starts=1, raw_features_penalty=penalty))
    regressor = make_regressor(policy, warp=None).fit(rng.lognormal(0, 2, (20, 2)), rng.normal(size=20))
    assert regressor.features_.is_log_transformed.any() == expected


@pytest.mark.parametrize(("penalty", "expected"), [(-math.inf, True), (math.inf, False)])
def test_scale_penalty_determines_the_input_dependent_scale(penalty, expected):
    rng = np.random.default_rng(0)
    policy = RegressorPolicy(
        heteroscedasticity=HeteroscedasticityPolicy(min_rows=0, significance_level=1.0),
        selection=SelectionPolicy(starts=1, scale_starts=1, scale_penalty_per_parameter=penalty),
    )
    x = rng.random((20, 2))
    regressor = make_regressor(policy).fit(x, np.exp(3 * x[:, 0]) * rng.normal(size=20))
    assert has_module(regressor, Curve) == expected


def test_feature_policy_determines_logarithms_and_principal_components():
    rng = np.random.default_rng(0)
    x = np.exp(rng.normal(size=(60, 1)) + 0.1 * rng.normal(size=(60, 2)))
    default_features = Features(x, logs=True, axes=True)
    assert default_features.is_log_transformed.all()
    assert default_features.axes.shape == (2, 2)
    policy = FeaturePolicy(min_skewness_for_log=math.inf, max_columns_for_components=0)
    features = Features(x, logs=True, axes=True, policy=policy)
    assert not features.is_log_transformed.any()
    assert features.axes.shape == (2, 0)


@pytest.mark.parametrize(("min_rows", "expected"), [(20, True), (21, False)])
def test_warp_policy_determines_the_second_learned_layer(min_rows, expected):
    layers = choose_warp(torch.randn(20).exp(), 0.0, math.inf, WarpPolicy(min_rows_for_two_layers=min_rows))
    assert isinstance(layers[-1], SinhArcsinh) == expected
