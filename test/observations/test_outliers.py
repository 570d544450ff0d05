"""Extreme outliers in the detectors, `fit`, the regressor and the BoTorch surrogate."""

import copy
import math

import numpy as np
import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import qLogNoisyExpectedImprovement
from gpytorch.kernels import MaternKernel, MultitaskKernel
from gpytorch.means import ConstantMean, MultitaskMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy import stats
from support.helpers import (
    Model,
    NeighborModel,
    SparseModel,
    apply_box_cox,
    assert_close,
    compute_objective,
    predict,
)

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLeaveOneOutPseudoLikelihood,
    TransportLikelihood,
    TransportRegressor,
    average,
    fit,
    load,
    save,
)
from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.observations.outliers import find_extreme_outliers, find_outliers
from gpytorch_transport.transports import Affine, Bend, BoxCox, Log, SinhArcsinh, StudentT

OUTLIER_ROW = 7
TEST_X = torch.linspace(0.05, 0.95, 19, dtype=torch.float64).unsqueeze(-1)


def compute_true_function(x):
    return 2 + (6 * x[..., 0]).sin()


def make_data_with_outlier(row_count=30, factor=1e6):
    x = torch.linspace(0, 1, row_count).unsqueeze(-1)
    y = compute_true_function(x) + 0.05 * torch.randn(row_count)
    y[OUTLIER_ROW] *= factor
    return x, y


def expect_outlier_warning():
    return pytest.warns(UserWarning, match=rf"row\(s\) \[{OUTLIER_ROW}\].*drop_outliers=False")


def is_prediction_accurate(mean, stddev):
    return (mean - compute_true_function(TEST_X)).abs().max() < 0.1 and 0.025 < stddev.median() < 0.1


@pytest.mark.parametrize("row_count", [6, 12, 60])
def test_extreme_outlier_is_detected_at_any_row(row_count):
    x = torch.linspace(0, 3, row_count).unsqueeze(-1)
    for y in (2 + x[:, 0].sin(), (2 + x[:, 0]).round(), 1e-9 + x[:, 0]):
        for row in (1, row_count // 2, row_count - 1):
            corrupted = torch.where(torch.arange(row_count) == row, 1e6 * y, y)
            assert find_outliers(x, corrupted, 0.0, math.inf).nonzero().tolist() == [[row]]


def test_outliers_at_both_ends_are_detected():
    y = torch.cat([torch.tensor([1e6, -1e6]), torch.randn(8)])
    assert find_extreme_outliers(y).nonzero()[:, 0].tolist() == [0, 1]


def test_heavy_tails_and_peaks_are_not_outliers():
    rng = np.random.default_rng(0)
    x = torch.rand(30, 2)
    heavy_tailed_samples = [torch.tensor(1 - rng.lognormal(0, 1.5, 30)) for _ in range(300)]
    # A gap of four ranges alone occurs in about 5% of these.
    assert sum(find_outliers(x, y, -math.inf, math.inf).any() for y in heavy_tailed_samples) <= 4
    assert not any(find_extreme_outliers(y).any() for y in heavy_tailed_samples)
    assert not find_extreme_outliers(torch.exp(-torch.arange(12.0).square() * 9)).any()
    assert not find_extreme_outliers(torch.tensor([0, 0, 0, 0, 1e-30, 1.0])).any()


def test_outlier_is_scored_as_clipped_target_with_inflated_noise():
    x, y = make_data_with_outlier(12)
    with expect_outlier_warning():
        model = Model(x, y, TransportLikelihood(warp=BoxCox(0.4, 0.5), drop_outliers=True))
    inliers = y[y < 1e3]
    latent, log_derivatives = apply_box_cox(y.clamp_max(inliers.max()))
    latent_range = latent.max() - latent.min()
    prior = model.forward(x)
    matrix = (prior.covariance_matrix + model.likelihood.noise * torch.eye(12)).detach()
    matrix[OUTLIER_ROW, OUTLIER_ROW] += latent_range**2 / 4
    log_derivatives[OUTLIER_ROW] = (latent_range / (inliers.max() - inliers.min())).log()
    assert_close(
        12 * compute_objective(model),
        stats.multivariate_normal(cov=matrix).logpdf(latent) + log_derivatives.sum(),
        1e-7,
    )
    assert compute_objective(model, TransportLeaveOneOutPseudoLikelihood) > -3


@pytest.mark.parametrize(
    ("model_class", "likelihood", "factor"),
    [
        (Model, TransportLikelihood, -1e6),
        (Model, lambda: TransportLikelihood(warp=BoxCox(), copula=StudentT()), 1e6),
        (Model, lambda: TransportLikelihood(warp=[Affine(), SinhArcsinh()]), 1e30),
        (Model, lambda: FixedNoiseTransportLikelihood(torch.full([30], 1e-3), True, warp=Log()), 1e6),
        (NeighborModel, lambda: TransportLikelihood(warp=Bend()), 1e6),
        (SparseModel, TransportLikelihood, 1e6),
    ],
)
def test_fit_predicts_inliers_accurately(model_class, likelihood, factor):
    x, y = make_data_with_outlier(factor=factor)
    model = model_class(x, y, likelihood())
    with expect_outlier_warning():
        fit(model, starts=2, tolerance=1e-3)
    with torch.no_grad():
        prediction = model.likelihood(model(TEST_X), noise=torch.full([len(TEST_X)], 2.5e-3))
    assert is_prediction_accurate(prediction.mean, prediction.stddev)
    assert model.train_targets is y


def test_inlier_range_persists_through_average_save_and_load(tmp_path):
    x, y = make_data_with_outlier()
    model, restored, template = (Model(x, y, TransportLikelihood(warp=Bend())) for _ in range(3))
    initial_state = copy.deepcopy(model.state_dict())
    with expect_outlier_warning():
        fit(model, starts=2, tolerance=1e-3)
    mixture = model.likelihood(average(model, members=8, method="laplace")(TEST_X))
    assert is_prediction_accurate(mixture.mean, mixture.stddev)
    restored.load_state_dict(model.state_dict())
    save(model, tmp_path / "model.pt")
    for loaded in (restored, load(tmp_path / "model.pt", into=template)):
        assert_close(predict(loaded, TEST_X).mean, predict(model, TEST_X).mean, 0)
    restored.load_state_dict(initial_state)
    assert restored.likelihood.usual_range is None
    model.set_train_data(targets=1e9 * compute_true_function(x))
    assert model.likelihood.usual_range is None


def test_outlier_warning_is_attributed_to_caller():
    with expect_outlier_warning() as caught:
        fit(Model(*make_data_with_outlier(), TransportLikelihood(warp=Bend())), starts=1, max_steps=1)
    assert [warning.filename for warning in caught] == [__file__]


def test_load_state_dict_changes_only_included_state():
    x, y = make_data_with_outlier()
    with expect_outlier_warning():
        model = Model(x, y, TransportLikelihood(warp=Bend(), drop_outliers=True))
    expected = predict(model, TEST_X).median
    model.load_state_dict(dict(model.named_parameters()), strict=False)
    assert_close(predict(model, TEST_X).median, expected)
    model_without_detection = Model(x, y, TransportLikelihood(warp=Bend(), drop_outliers=False))
    model_without_detection.load_state_dict(model.state_dict())
    assert_close(predict(model_without_detection, TEST_X).median, expected)
    fit(model_without_detection, starts=1, max_steps=1)
    assert model_without_detection.likelihood.usual_range is None


def test_outlier_is_not_clipped_if_detection_is_disabled_or_fit_fails():
    x, y = make_data_with_outlier()
    model = Model(x, y, TransportLikelihood(warp=Bend(), drop_outliers=False))
    fit(model, starts=1, max_steps=1)
    assert model.likelihood.warp.upper == y.max()
    model.likelihood.drop_outliers = None
    model.mean_module.constant.data = torch.tensor(math.nan)
    model.mean_module.requires_grad_(False)
    with expect_outlier_warning(), pytest.raises(RuntimeError, match="starts failed"):
        fit(model, starts=1)
    assert model.likelihood.warp.upper == y.max()
    assert model.likelihood.usual_range is model.likelihood.drop_outliers is None


def test_inlier_range_is_per_task():
    x, y = make_data_with_outlier()
    with expect_outlier_warning():
        model = Model(
            x,
            torch.stack([y, 1e7 * compute_true_function(x)], -1),
            MultitaskTransportLikelihood(2, warp=Bend(batch_shape=[2]), drop_outliers=True),
            MultitaskKernel(MaternKernel(), 2),
            MultitaskMean(ConstantMean(), 2),
        )
    model.likelihood.initialize(noise=1e-3, task_noises=torch.full([2], 1e-3))
    assert_close(
        predict(model, TEST_X).median / torch.tensor([1, 1e7]),
        compute_true_function(TEST_X)[:, None].expand(-1, 2),
        0.15,
    )


def test_regressor_removes_outlier_with_explicit_warp():
    x, y = make_data_with_outlier()
    with expect_outlier_warning():
        regressor = TransportRegressor(warp=BoxCox(), averaging=False, random_state=0).fit(
            x.numpy(), y.numpy()
        )
    assert is_prediction_accurate(*map(torch.tensor, regressor.predict(TEST_X.numpy(), return_std=True)))


@pytest.mark.parametrize(
    ("factor", "options"),
    [
        (1e6, dict),
        (-1e6, dict),
        (1e6, lambda: {"warp": BoxCox()}),
        (1e6, lambda: {"likelihood": TransportLikelihood(batch_shape=torch.Size([2]))}),
    ],
)
def test_surrogate_predicts_inliers_accurately(factor, options):
    x, y = make_data_with_outlier(factor=factor)
    with expect_outlier_warning():
        model = SingleTaskTransportGP(
            x, torch.stack([compute_true_function(x) + 0.05 * torch.randn(30), y], -1), **options()
        )
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    single = model.subset_output([1])
    for posterior in (
        model.posterior(TEST_X, observation_noise=True),
        single.posterior(TEST_X, observation_noise=True),
    ):
        assert all(is_prediction_accurate(output.mean, output.stddev) for output in posterior.outputs)
    assert abs(TEST_X[qLogNoisyExpectedImprovement(single, x)(TEST_X.unsqueeze(1)).argmax()] - 0.26) < 0.06
    # A value outside the inlier range that is not an extreme outlier keeps its full weight.
    conditioned = single.condition_on_observations(TEST_X[:1] + 2, torch.tensor([[9.0]]))
    assert_close(conditioned.posterior(TEST_X[:1] + 2).median, torch.tensor([[9.0]]), 0.05)


@pytest.mark.parametrize("sign", [1, -1])
def test_surrogate_keeps_single_observation_of_peak(sign):
    x = torch.tensor([[0.5, 0.5], [0.2, 0.5], [0.5, 0.81], [0.0, 0.0], [1.0, 0.1], [0.9, 1.0]])
    y = 1 + sign * torch.exp(-(x - 0.5).square().sum(-1, keepdim=True) / 0.005)
    assert find_extreme_outliers(y[:, 0])[0]
    assert SingleTaskTransportGP(x, y).likelihood.usual_range is None


def test_surrogate_recomputes_inlier_range_for_new_targets():
    x, y = make_data_with_outlier()
    with expect_outlier_warning():
        model = SingleTaskTransportGP(x, y.unsqueeze(-1))
    model.set_train_data(targets=compute_true_function(x) + 1e4)
    assert model.likelihood.usual_range is None
    assert (model.posterior(TEST_X).median > 5e3).all()


def test_surrogate_keeps_repeated_extreme_value():
    x, y = make_data_with_outlier()
    model = SingleTaskTransportGP(x, y.index_fill(0, torch.tensor(OUTLIER_ROW + 1), 2e6).unsqueeze(-1))
    assert model.likelihood.usual_range is None
    assert SingleTaskTransportGP(x, y.unsqueeze(-1), drop_outliers=False).likelihood.warp.upper == y.max()


@pytest.mark.parametrize(
    ("inliers", "appended", "is_detected"),
    [
        (lambda: torch.rand(47), [-9999.0] * 3, True),
        (lambda: torch.rand(38), [1e6, 2e6], True),
        (lambda: torch.ones(19), [1e6], True),
        (lambda: torch.rand(3), [1e6], True),
        (lambda: torch.distributions.Gamma(0.15, 1.0).sample([59]), [1.5e5], True),
        (lambda: torch.zeros(19), [1e6], False),
        (lambda: torch.full([97], 1e-4), [0.5, 0.5, 0.5], False),
        (lambda: 1e-17 * torch.randn(95), [0.5, 1.0, 2.0, 2.5, 3.0], False),
    ],
    ids=["sentinel", "pair", "constant", "four_rows", "decades", "zeros", "detection_limit", "rounded_zeros"],
)
def test_extreme_outlier_classification_of_edge_cases(inliers, appended, is_detected):
    y = torch.cat([inliers(), torch.tensor(appended)])
    assert y[find_extreme_outliers(y)].tolist() == appended * is_detected


def test_fit_handles_constant_targets_with_extreme_outlier():
    y = torch.ones(20).index_fill(0, torch.tensor(OUTLIER_ROW), 1e6)
    model = Model(torch.rand(20, 1), y, TransportLikelihood(warp=BoxCox()))
    with expect_outlier_warning():
        fit(model, starts=2)
    assert_close(predict(model, TEST_X).mean, torch.ones(len(TEST_X)), 1e-3)
