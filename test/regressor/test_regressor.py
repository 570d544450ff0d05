"""Test the regressor through its scikit-learn interface."""

import copy
import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import check_regressors_int, parametrize_with_checks

from gpytorch_transport import TransportRegressor, metrics
from gpytorch_transport.kernels import CycleKernel
from gpytorch_transport.observations.outliers import find_outliers
from gpytorch_transport.regressor.features import Features
from gpytorch_transport.regressor.policies import RegressorPolicy, SelectionPolicy
from gpytorch_transport.transports import BoxCox, Curve, Log, StudentT


class SingleStartRegressor(TransportRegressor):
    """A regressor that optimizes coarsely, for tests of the interface rather than of the accuracy."""

    _policy = RegressorPolicy(selection=SelectionPolicy(starts=1, tolerance=1e-2))


class UserModuleFit(NamedTuple):
    """A regressor fitted with a user's modules, and the state of its kernel and warp before the fit."""

    regressor: TransportRegressor
    initial_state: tuple[dict, dict]


def make_signal_and_noise():
    """Return two input columns, a signal that depends on the first, and standard normal noise."""
    rng = np.random.default_rng(0)
    x = rng.random((110, 2))
    return x, np.sin(4 * x[:, 0]), rng.normal(size=110)


def make_lognormal_data(row_count, seed=0):
    """Return two input columns, lognormal targets, and the true distribution of the targets."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 3, (row_count, 2))
    distribution = stats.lognorm(0.4, scale=np.exp(np.sin(2 * x[:, 0]) + 0.5 * x[:, 1]))
    return x, distribution.rvs(random_state=rng), distribution


def make_regressor(**options):
    """Return a seeded regressor. By default it does not average, which saves time."""
    return TransportRegressor(**{"averaging": False, "random_state": 0} | options)


def find_modules(regressor, module_type):
    return [module for module in regressor.model_.modules() if isinstance(module, module_type)]


@pytest.fixture(scope="module")
def default_regressor():
    x, y, _ = make_lognormal_data(40)
    return TransportRegressor(random_state=0).fit(x, y)


@pytest.fixture(scope="module")
def heteroscedastic_regressor():
    x, signal, noise = make_signal_and_noise()
    noise_scale = 0.03 * np.exp(3 * x[:, 1])
    return make_regressor().fit(x, signal + noise_scale * noise)


@pytest.fixture(scope="module")
def user_module_fit():
    x, y, _ = make_lognormal_data(40)
    kernel = RBFKernel(ard_num_dims=2)
    warp = BoxCox(0.9)
    initial_state = copy.deepcopy((kernel.state_dict(), warp.state_dict()))
    regressor = make_regressor(kernel=kernel, warp=warp, copula=StudentT(7.0))
    return UserModuleFit(regressor.fit(pd.DataFrame(x, columns=["a", "b"]), y), initial_state)


# Most checks fit integer targets. With inferred bounds their ties are censored, which is many times slower.
@parametrize_with_checks([SingleStartRegressor(bounds=(None, None), averaging=False, random_state=0)])
def test_scikit_learn_estimator_checks_pass(estimator, check):
    if "sparse" in check.func.__name__:  # These fit once for each sparse format, so use a smaller model.
        estimator = SingleStartRegressor(warp=None, kernel=RBFKernel(), averaging=False, random_state=0)
    check(estimator)


def test_scikit_learn_integer_target_check_passes_with_inferred_bounds():
    check_regressors_int("TransportRegressor", make_regressor())


def test_default_prediction_is_close_to_the_true_distribution():
    torch.set_default_dtype(torch.float32)
    x, y, _ = make_lognormal_data(200)
    test_x, test_y, distribution = make_lognormal_data(600, seed=1)
    prediction = TransportRegressor(random_state=0).fit(x, y).predict_distribution(test_x)
    assert metrics.log_score(prediction, test_y) > distribution.logpdf(test_y).mean() - 0.08
    assert 0.92 < metrics.coverage(prediction, test_y) < 0.98
    assert prediction.quantile(1e-9).min() >= 0


def test_moments_and_samples_agree_and_include_noise(default_regressor):
    test_x = make_lognormal_data(4, seed=1)[0]
    rng_state = torch.get_rng_state()
    mean, std = default_regressor.predict(test_x, return_std=True)
    samples = default_regressor.sample_y(test_x, 20_000)
    assert samples.shape == (4, 20_000)
    np.testing.assert_allclose(samples.mean(1), mean, rtol=0.03)
    np.testing.assert_allclose(samples.std(1), std, rtol=0.08)
    _, covariance = default_regressor.predict(test_x, return_cov=True)
    np.testing.assert_allclose(covariance.diagonal(), std**2, rtol=1e-5)
    np.testing.assert_array_equal(
        default_regressor.sample_y(test_x, 3, random_state=5),
        default_regressor.sample_y(test_x, 3, random_state=5),
    )
    noise_free_std = default_regressor.predict_distribution(test_x, noise=False).stddev.numpy()
    assert (noise_free_std < 0.9 * std).all()
    assert torch.equal(rng_state, torch.get_rng_state())


def test_predictions_do_not_depend_on_chunking_or_pickling(default_regressor):
    test_x = make_lognormal_data(600, seed=1)[0]
    expected = default_regressor.predict(test_x[-3:])
    np.testing.assert_allclose(default_regressor.predict(test_x)[-3:], expected, rtol=1e-6)
    unpickled = pickle.loads(pickle.dumps(default_regressor))
    np.testing.assert_array_equal(unpickled.predict(test_x[-3:]), expected)


def test_support_inferred_from_positive_targets_includes_zero(default_regressor):
    prediction = default_regressor.predict_distribution([[2.4, 0.0]])
    assert prediction.marginal_log_prob(0.0).isfinite()
    assert prediction.marginal_log_prob(-1e-9).isneginf()


def test_regressor_works_in_a_cross_validated_pipeline():
    x, y, _ = make_lognormal_data(90)
    pipeline = make_pipeline(MinMaxScaler(), make_regressor())
    assert cross_val_score(pipeline, x, y, cv=2).min() > 0.3


@pytest.mark.parametrize(("row_count", "averaging"), [(45, True), (45, False), (170, True)])
def test_cycle_is_selected_and_extrapolated(row_count, averaging):
    rng = np.random.default_rng(0)
    times = rng.uniform(0, 300, row_count)
    test_times = np.linspace(300, 330, 50)
    y = 0.02 * times + np.sin(2 * np.pi * times / 17) + 0.1 * rng.normal(size=row_count)
    regressor = make_regressor(averaging=averaging).fit(times[:, None], y)
    detrended = regressor.predict(test_times[:, None]) - 0.02 * test_times
    assert np.corrcoef(detrended, np.sin(2 * np.pi * test_times / 17))[0, 1] > 0.9
    (cycle_kernel,) = find_modules(regressor, CycleKernel)
    assert 16.9 <= cycle_kernel.period.item() * regressor.features_.unit[0] < 18


def test_principal_components_capture_a_signal_in_differences_of_correlated_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1)) + 0.1 * rng.normal(size=(300, 3))
    y = np.sin(10 * (x[:, 0] - x[:, 1])) + np.sin(x.sum(1)) + 0.05 * rng.normal(size=300)
    regressor = make_regressor().fit(x[:100], y[:100])
    assert regressor.features_.axes.shape == (3, 3)
    assert regressor.features_.get_names_and_scales(list("abc"))[0][-1] == "axis 3"
    assert regressor.score(x[100:], y[100:]) > 0.8
    uncorrelated_x, uncorrelated_y, _ = make_lognormal_data(30)
    assert not make_regressor().fit(uncorrelated_x, uncorrelated_y).features_.axes.size


def test_skewed_column_is_log_transformed_unless_the_raw_column_fits_better():
    rng = np.random.default_rng(0)
    uniform_x = rng.uniform(-4, 4, (260, 2))
    x = np.column_stack([np.exp(uniform_x[:, 0]), uniform_x[:, 1]])
    y = np.sin(uniform_x[:, 0]) + 0.2 * uniform_x[:, 1]
    regressor = make_regressor().fit(x[:60], y[:60] + 0.05 * rng.normal(size=60))
    assert regressor.features_.is_log_transformed.tolist() == [True, False]
    assert regressor.features_.get_names_and_scales(["a", "b"])[0] == ["log a", "b"]
    assert regressor.score(x[60:], y[60:]) > 0.97
    assert np.isfinite(regressor.predict([[-5.0, 0.0]])).all()

    linear_y = 0.1 * x[:60, 0] + x[:60, 1] + 0.05 * rng.normal(size=60)
    assert not make_regressor().fit(x[:60], linear_y).features_.is_log_transformed.any()

    rescaled_x = 1e6 * x - 3
    np.testing.assert_allclose(
        Features(rescaled_x, logs=True, axes=True)(rescaled_x),
        Features(x, logs=True, axes=True)(x),
        atol=1e-9,
    )


def test_cycle_is_not_selected_for_a_random_walk():
    y = np.random.default_rng(0).normal(size=120).cumsum()
    regressor = make_regressor().fit(np.arange(120)[:, None], y)
    assert not find_modules(regressor, CycleKernel)


@pytest.mark.parametrize("averaging", [False, True])
def test_noise_free_smooth_function_is_interpolated(averaging):
    x = np.linspace(0, 6, 20)[:, None]
    test_x = np.linspace(0.1, 5.9, 31)[:, None]
    regressor = make_regressor(averaging=averaging).fit(x, np.tanh(x[:, 0] - 3) - 0.1 * x[:, 0])
    expected = np.tanh(test_x[:, 0] - 3) - 0.1 * test_x[:, 0]
    np.testing.assert_allclose(regressor.predict(test_x), expected, atol=3e-3)


@pytest.mark.parametrize("bounds", [(2, 7), (2, None), (None, 7), (-np.inf, 7.0)])
def test_means_samples_and_quantiles_are_within_the_bounds(bounds):
    x, y, _ = make_lognormal_data(50)
    lower = -np.inf if bounds[0] is None else bounds[0]
    upper = np.inf if bounds[1] is None else bounds[1]
    y = y.clip(lower, upper)
    regressor = make_regressor(bounds=bounds).fit(x, y)
    test_x = 3 * make_lognormal_data(30, seed=1)[0] - 3
    prediction = regressor.predict_distribution(test_x)
    for values in (
        regressor.predict(test_x),
        regressor.sample_y(test_x, 200),
        prediction.quantile([1e-6, 1 - 1e-6]),
    ):
        assert lower <= values.min() <= values.max() <= upper
    assert prediction.quantile([0.0, 1.0])[:, 0].tolist() == [lower, upper]
    assert metrics.log_score(regressor.predict_distribution(x), y).isfinite()


@pytest.mark.parametrize(("row_count", "outlier"), [(30, 1e6), (120, -9999.0)])
def test_extreme_outlier_is_removed_with_a_warning(row_count, outlier):
    x, y, _ = make_lognormal_data(row_count)
    corrupted_y = np.r_[outlier, y[1:]]
    with pytest.warns(UserWarning, match=r"row\(s\) \[0\]"):
        regressor = make_regressor().fit(x, corrupted_y)
    assert regressor.outliers_.tolist() == [0]
    expected = make_regressor().fit(x[1:], y[1:]).predict(x)
    np.testing.assert_allclose(regressor.predict(x), expected, rtol=0.05)
    assert not len(make_regressor(drop_outliers=False).fit(x, corrupted_y).outliers_)


def test_long_tails_and_narrow_peaks_are_not_classified_as_outliers():
    rng = np.random.default_rng(0)
    x = torch.linspace(-1, 1, 60)[:, None]
    for _ in range(200):
        assert not find_outliers(x, torch.tensor(rng.lognormal(0, 2, 60)), 0.0, np.inf).any()
    assert not find_outliers(x, -1 / (1e-5 + (x[:, 0] - 0.016) ** 2), -np.inf, np.inf).any()


def test_one_extreme_input_does_not_determine_the_lengthscale():
    x, y, distribution = make_lognormal_data(120)
    regressor = make_regressor().fit(np.r_[[[-9999, 1]], x[1:]], y)
    assert np.corrcoef(regressor.predict(x), distribution.mean())[0, 1] > 0.95


def test_linear_trend_is_extrapolated():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (50, 1))
    regressor = TransportRegressor(random_state=0).fit(x, 2 * x[:, 0] + 1 + 0.3 * rng.normal(size=50))
    np.testing.assert_allclose(regressor.predict([[11], [13]]), [23, 27], rtol=0.05)


def test_log_warp_has_a_finite_mean_when_fitted_in_inference_mode():
    x, y, _ = make_lognormal_data(20)
    with torch.inference_mode():
        assert np.isfinite(make_regressor(warp=Log()).fit(x, y).predict(x)).all()


def test_explicit_infinite_bounds_disable_the_inferred_zero_bound():
    x, y, _ = make_lognormal_data(20)
    prediction = make_regressor(bounds=(None, None)).fit(x, y).predict_distribution(x)
    assert prediction.marginal_log_prob(-1.0).isfinite().all()


def test_user_modules_are_used_but_not_modified(user_module_fit):
    regressor, initial_state = user_module_fit
    torch.testing.assert_close((regressor.kernel.state_dict(), regressor.warp.state_dict()), initial_state)
    likelihood = regressor.model_.likelihood
    assert isinstance(regressor.model_.covar_module.base_kernel, RBFKernel)
    assert isinstance(likelihood.warp[0], BoxCox)
    assert likelihood.warp[0].power < 0.5
    assert likelihood.copula.df.item() == pytest.approx(7.0)


def test_prediction_is_symmetric_without_a_warp_and_a_copula():
    x, y, _ = make_lognormal_data(40)
    gaussian_prediction = make_regressor(warp=None, copula=None).fit(x, y).predict_distribution(x[:3])
    torch.testing.assert_close(gaussian_prediction.mean, gaussian_prediction.median)


def test_summary_text_names_the_modules_and_the_columns(user_module_fit, heteroscedastic_regressor):
    summary = user_module_fit.regressor.summary()
    for expected in ("RBF(lengthscale={a: ", "StudentT(df=7)", "BoxCox(power=", "exact, on 40 rows"):
        assert expected in summary
    assert "Spread" not in summary
    assert "period" not in summary
    assert "Spread:    changes with x1\n" in heteroscedastic_regressor.summary()


@settings(max_examples=3)
@given(st.floats(-9, 9), st.floats(-9, 9))
def test_predictions_do_not_depend_on_the_units(x_exponent, y_exponent):
    x, y, _ = make_lognormal_data(25)
    x_scale = 10**x_exponent
    y_scale = 10**y_exponent
    regressor = make_regressor().fit(x_scale * (x + 100), y_scale * y)
    actual = regressor.predict(x_scale * (x[:5] + 100.1)) / y_scale
    expected = make_regressor().fit(x, y).predict(x[:5] + 0.1)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_predictions_do_not_depend_on_the_container_or_dtype():
    rng = np.random.default_rng(0)
    days = rng.permutation(400)[:25]
    sizes = rng.integers(0, 9, 25)
    y = (20 + days / 40 + sizes + rng.normal(size=25)).round()
    x = np.column_stack([days, sizes]).astype(float)
    expected = make_regressor().fit(x, y).predict(x)
    for inputs, targets in ((x.astype("f4"), y.astype("f4")), (x.astype(int).tolist(), y.astype(int))):
        np.testing.assert_allclose(make_regressor().fit(inputs, targets).predict(inputs), expected, rtol=1e-9)

    dates = pd.to_datetime(np.datetime64("2020-01-01") + days.astype("m8[D]")).tz_localize("UTC")
    frame = pd.DataFrame({"day": dates, "size": sizes, "constant": 3}, index=days)
    regressor = make_regressor().fit(frame, pd.Series(y))
    np.testing.assert_allclose(regressor.predict(frame), expected, rtol=1e-2)
    converted_frame = frame.assign(day=frame["day"].dt.as_unit("ns").dt.tz_convert("Asia/Tokyo"), constant=4)
    np.testing.assert_allclose(regressor.predict(converted_frame), regressor.predict(frame), rtol=1e-9)


@pytest.mark.parametrize(
    "y",
    [
        [5.0] * 6,
        [0.0] * 6,
        [-2.0],
        [0, 0, 0, 1, 1, 0],
        [2003, 1950, 1997, 2000, 2009],
        1e6 + np.arange(8) % 3 * 1e-3,
    ],
    ids=["constant", "zeros", "one_row", "binary", "years", "offset"],
)
def test_predictions_stay_near_degenerate_targets(y):
    x = np.arange(len(y))[:, None]
    y = np.array(y)
    mean, std = TransportRegressor(random_state=0).fit(x, y).predict(x + 0.5, return_std=True)
    target_scale = np.ptp(y) / 2 or 0.3 * max(abs(y[0]), 1)
    assert (np.abs(mean - y.mean()) <= 2 * target_scale).all()
    assert (std < 5 * target_scale).all()


@pytest.mark.parametrize(
    ("options", "modify_data", "message"),
    [
        ({}, lambda x, y: (np.where(np.arange(40)[:, None] == 7, np.nan, x), y), "X must be finite.*row 7"),
        ({}, lambda x, y: (x, np.where(np.arange(40) == 3, np.inf, y)), "y must be finite.*row 3"),
        ({}, lambda x, y: (x, y[:-1]), "inconsistent numbers of samples"),
        ({}, lambda x, y: (pd.DataFrame({"a": x[:, 0], "b": "red"}), y), "column 'b'"),
        ({"bounds": (1, None)}, lambda x, y: (x, y), "y must lie within bounds.*row"),
        ({"bounds": (2, 1)}, lambda x, y: (x, y), "lower < upper"),
        ({"bounds": (0, 99), "warp": Log()}, lambda x, y: (x, y), "only one"),
        ({"warp": Log()}, lambda x, y: (x[:, :1], y - 1), "y must lie in the support"),
        ({"kernel": "rbf"}, lambda x, y: (x, y), "kernel must be"),
        ({"warp": "log"}, lambda x, y: (x, y), "warp must"),
        ({"approximation": "sparse"}, lambda x, y: (x, y), "approximation must be one of"),
    ],
)
def test_invalid_input_raises_and_leaves_the_regressor_unchanged(
    default_regressor, options, modify_data, message
):
    regressor = copy.copy(default_regressor).set_params(**options)
    x, y, _ = make_lognormal_data(40)
    initial_attributes = dict(vars(regressor))
    with pytest.raises((ValueError, TypeError), match=message):
        regressor.fit(*modify_data(x, y))
    assert vars(regressor).keys() == initial_attributes.keys()
    assert all(value is initial_attributes[name] for name, value in vars(regressor).items())


def test_input_dependent_scale_is_selected_only_for_heteroscedastic_targets(heteroscedastic_regressor):
    x, signal, noise = make_signal_and_noise()
    homoscedastic_regressor = make_regressor().fit(x, signal + 0.2 * noise)
    (log_scale_curve,) = find_modules(heteroscedastic_regressor, Curve)
    assert log_scale_curve.columns.tolist() == [1]
    assert pickle.loads(pickle.dumps(heteroscedastic_regressor)).predict(
        x[:1]
    ) == heteroscedastic_regressor.predict(x[:1])
    assert not find_modules(homoscedastic_regressor, Curve)
    low_std, high_std = heteroscedastic_regressor.predict([[0.5, 0.1], [0.5, 0.9]], return_std=True)[1]
    assert 4 < high_std / low_std < 25  # The ratio of the true noise scales is 11.
