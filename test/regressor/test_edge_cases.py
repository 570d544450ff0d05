"""Degenerate data, on which GP and power-transform libraries often fail, for the regressor and for `fit`."""

import datetime
import importlib
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from linear_operator.utils.warnings import NumericalWarning
from scipy import stats
from support.helpers import Model, assert_close, predict

from gpytorch_transport import TransportLikelihood, TransportRegressor, fit, metrics
from gpytorch_transport.regressor import defaults, validation
from gpytorch_transport.regressor.features import Features
from gpytorch_transport.transports import BoxCox, Logit


def make_sine_data(row_count, seed=0):
    """Return two input columns, a sinusoidal signal between -1 and 1, and standard normal noise."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 3, (row_count, 2))
    return x, np.sin(2 * x[:, 0]), rng.normal(size=row_count)


def predict_with_regressor(x, y, test_x, **options):
    return (
        TransportRegressor(random_state=0, averaging=False, **options).fit(x, y).predict_distribution(test_x)
    )


def predict_with_fit(x, y, test_x, warp):
    x, y, test_x = map(torch.as_tensor, (x, y, test_x))
    model = Model(x, y, TransportLikelihood(warp=warp)).to(x.dtype)
    fit(model, starts=2, tolerance=1e-3)
    with torch.no_grad():
        return predict(model, test_x)


@pytest.mark.parametrize(
    ("bound", "lower", "upper", "scale"),
    [(1.0, 1.0, math.inf, 1e-9), (0.7, -math.inf, 0.7, 1e9)],
    ids=["detection", "cap"],
)
def test_undeclared_bound_is_inferred_and_its_ties_are_censored(bound, lower, upper, scale):
    x, signal, noise = make_sine_data(69)
    test_x, test_signal, _ = make_sine_data(50, seed=1)
    prediction = predict_with_regressor(x, (bound + signal + 0.4 * noise).clip(lower, upper) * scale, test_x)
    assert prediction.quantile([0.0, 1.0])[:, 0].tolist() == [lower * scale, upper * scale]
    expected_mass = stats.norm.cdf(test_signal / 0.4 * (1 if bound == upper else -1))
    assert np.abs(prediction.marginal_log_prob(bound * scale).exp().numpy() - expected_mass).mean() < 0.08


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({0: 60, 1: 40}, (0, 1)),
        ({1: 2, 2: 5, 3: 15, 4: 40, 5: 38}, (0, 5)),
        ({0: 50, 1: 33, 2: 12, 3: 5}, (0, math.inf)),
        ({-1: 16, 0: 68, 1: 16}, (-math.inf, math.inf)),
        ({1.5: 4, 1.6: 1, 1.7: 2, 1.8: 1}, (0, math.inf)),
        ({1.5: 4, 1.6: 1, 1.7: 1, 1.8: 1}, (1.5, math.inf)),
        (dict.fromkeys([2003, 1950, 1997, 2000, 2009], 1), (-math.inf, math.inf)),
        ({7: 30}, (0, math.inf)),
    ],
    ids=["binary", "ratings", "counts", "peak", "rounded", "detection", "years", "constant"],
)
def test_bounds_are_inferred_from_value_counts(counts, expected):
    y = torch.tensor(np.repeat(list(counts), list(counts.values())) * 1.0)
    assert defaults.infer_bounds(y) == expected


def test_proportions_with_ties_at_both_bounds_are_predicted_within_them():
    x, signal, noise = make_sine_data(69)
    test_x, test_signal, _ = make_sine_data(30, seed=1)
    y = (0.5 + 0.6 * signal + 0.15 * noise).clip(0, 1)
    for prediction in (
        predict_with_regressor(x, y, test_x, bounds=(0, 1)),
        predict_with_fit(x, y, test_x, Logit(margin=0.5)),
    ):
        for values in (prediction.mean, prediction.quantile([1e-9, 1 - 1e-9]), prediction.sample([50])):
            assert 0 <= values.min() <= values.max() <= 1
        assert_close(
            prediction.cdf(0.0).mean(), stats.norm.cdf(0, 0.5 + 0.6 * test_signal, 0.15).mean(), 0.04
        )
        for outside_value, expected_cdf in ((-1e-9, 0), (-1e300, 0), (1 + 1e-9, 1), (1e300, 1)):
            assert prediction.marginal_log_prob(outside_value).isneginf().all()
            assert (prediction.cdf(outside_value) == expected_cdf).all()


@pytest.mark.parametrize(
    "make_targets",
    [
        lambda signal, noise: (4 + 0.7 * signal + 0.8 * noise).round().clip(1, 5),
        lambda signal, noise: stats.poisson(0.4 * np.exp(signal / 2)).ppf(stats.norm.cdf(noise)).clip(0, 3),
    ],
    ids=["ratings", "counts"],
)
def test_predictive_variance_does_not_collapse_on_integer_targets(make_targets):
    x, signal, noise = make_sine_data(69)
    y = make_targets(signal, noise)
    test_y = make_targets(signal, make_sine_data(69, seed=1)[2])
    prediction = predict_with_regressor(x, y, x)
    bound = 0.0 if y.min() == 0 else 5.0
    assert 0.7 < prediction.stddev.mean() / (test_y - prediction.mean.numpy()).std() < 1.4
    assert metrics.mean_squared_error(prediction, test_y) < 1.1 * test_y.var()
    assert prediction.marginal_log_prob(bound).exp().mean() == pytest.approx((y == bound).mean(), abs=0.05)


def test_extreme_test_row_has_a_valid_prediction_and_does_not_affect_other_rows():
    x, signal, noise = make_sine_data(20)
    y = np.exp(signal + 0.2 * noise)
    test_x = np.array([[1.0, 1.0], [2.0, 1.0], [1e12, -1e200]])
    regressor = TransportRegressor(random_state=0).fit(x, y)
    np.testing.assert_allclose(regressor.predict(test_x)[:2], regressor.predict(test_x[:2]), rtol=1e-9)
    prediction = regressor.predict_distribution(test_x)
    assert (prediction.quantile([0.05, 0.5, 0.95]).diff(dim=0) > 0).all()
    assert y.min() < prediction.mean[2] < y.max()
    assert prediction.sample([2]).isfinite().all()
    model = Model(torch.tensor(x), torch.tensor(y), TransportLikelihood(warp=BoxCox()))
    test_x = torch.tensor(test_x)
    with torch.no_grad():
        assert_close(predict(model, test_x.clamp(-1e12, 1e12)).mean[:2], predict(model, test_x[:2]).mean)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0.0), (1e9, 0.0), (1.0, 1e6), (20.0, 1950.0)])
def test_fit_is_accurate_with_timestamps_at_any_target_scale_and_offset(scale, offset):
    x, signal, noise = make_sine_data(30)
    test_x, test_signal, _ = make_sine_data(30, seed=1)
    times = 1.7e9 + 1e7 * x[:, :1]
    test_times = 1.7e9 + 1e7 * test_x[:, :1]
    prediction = predict_with_fit(times, offset + scale * (2 + signal + 0.1 * noise), test_times, BoxCox())
    assert np.abs((prediction.mean.numpy() - offset) / scale - 2 - test_signal).mean() < 0.06
    assert 0.06 < prediction.stddev.median() / scale < 0.15


@pytest.mark.filterwarnings("ignore:A not p.d., added jitter")
def test_noise_free_duplicate_inputs_are_interpolated_in_float32():
    torch.set_default_dtype(torch.float32)
    x = torch.linspace(0, 3, 7).repeat_interleave(3).unsqueeze(-1)
    x[::3] += 1e-6
    y = 2 + x[:, 0].sin()
    test_x = x[1::3]
    for prediction in (
        predict_with_regressor(x.numpy(), y.numpy(), test_x),
        predict_with_fit(x, y, test_x, BoxCox()),
    ):
        assert_close(prediction.mean.float(), y[1::3], 5e-3)
        assert ((prediction.variance >= 0) & (prediction.variance < 1e-2)).all()


def test_column_that_is_constant_up_to_rounding_error_is_ignored():
    x = np.column_stack([np.arange(6.0), [0.3, 0.1 + 0.2] * 3])
    assert not Features(x, logs=True, axes=True)(x + 1)[:, 1].any()


DAYS = np.datetime64("2020-01-01") + np.arange(4) * np.timedelta64(31, "D")
TABLES = {
    "dates": pd.DataFrame({"t": DAYS.tolist(), "a": 1}),
    "periods": pd.DataFrame({"t": pd.PeriodIndex(DAYS, freq="D"), "a": True}),
    "zoned": pd.DataFrame({"t": pd.DatetimeIndex(DAYS, tz="UTC").tz_convert("Asia/Tokyo"), "a": "1"}),
    "categories": pd.DataFrame({"t": DAYS, "a": 1}).astype("category"),
    "objects": pd.DataFrame({"t": DAYS, "a": 1.0}).to_numpy(),
    "lists": [[datetime.datetime.combine(day, datetime.time()), 1] for day in DAYS.tolist()],
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_all_time_types_are_converted_to_unix_seconds(table):
    data = validation.read_training_data(TransportRegressor(), table, pd.Series([1, 2, 3, 4], dtype="Int64"))
    np.testing.assert_array_equal(data.inputs, [[1577836800 + 31 * 86400 * step, 1] for step in range(4)])
    np.testing.assert_array_equal(data.targets, [1, 2, 3, 4])


@pytest.mark.parametrize("labels", [["a", "b"], [0, 1]])
def test_reordered_columns_are_matched_by_label(labels):
    x, signal, _ = make_sine_data(8)
    frame = pd.DataFrame(x, columns=labels)
    regressor = TransportRegressor(averaging=False).fit(frame, signal)
    np.testing.assert_array_equal(regressor.predict(frame[labels[::-1]]), regressor.predict(frame))
    if labels == ["a", "b"]:
        with pytest.raises(ValueError, match="missing:\n- b"):
            regressor.predict(frame[["a"]])


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (pd.DataFrame({"a": [1, 2], "b": ["3", "n/a"]}), [1, 2], "X's column 'b' must.*row 1 is 'n/a'"),
        (pd.DataFrame({"a": [1, 2], "b": [1, pd.NA]}), [1, 2], "X's column 'b' must be finite.*row 1"),
        (pd.DataFrame({"t": [DAYS[0], pd.NaT]}), [1, 2], "X's column 't' must be finite.*row 1"),
        ([[1, 2], [3, "x"]], [1, 2], "X must hold numbers.*row 1, column 1"),
        ([[1], [2]], ["low", "high"], "y must hold numbers.*row 0"),
        ([[1], [2]], np.ma.masked_equal([1, -99], -99), "y must be finite.*row 1"),
        ([[1], [2]], [1, None], "y must be finite.*row 1"),
        ([[1], [2]], [1, 2, 3], "X has 2 rows and y has 3"),
        (np.zeros((0, 2)), [], "X has no rows"),
    ],
)
def test_errors_name_the_argument_and_the_index(X, y, message):
    with pytest.raises(ValueError, match=message):
        TransportRegressor().fit(X, y)


@pytest.mark.parametrize(("row_count", "value"), [(1, 5.0), (12, 5.0), (1, 1e-6), (12, 1e-9)])
def test_fit_to_constant_targets_predicts_the_constant(row_count, value):
    prediction = predict_with_fit(
        make_sine_data(row_count)[0], np.full(row_count, value), make_sine_data(3, seed=1)[0], BoxCox()
    )
    assert_close(prediction.mean / value, np.ones(3), 0.002)
    assert ((prediction.stddev > 0) & (prediction.stddev < value)).all()


@pytest.mark.parametrize("scale", [1e-3, 1e-9])
def test_minimum_noise_and_variance_scale_with_small_targets(scale):
    x, signal, noise = make_sine_data(30)
    y = signal + 0.1 * noise
    unscaled = predict_with_fit(x, y, x[:3] + 0.1, None)
    scaled = predict_with_fit(x, scale * y, x[:3] + 0.1, None)
    assert_close(scaled.stddev / scale, unscaled.stddev, 0.01)


def test_box_cox_lower_tail_stays_near_targets_that_are_far_from_zero():
    years = np.array([2003.0, 1950, 1997, 2000, 2009])
    prediction = predict_with_fit(np.linspace(0, 1, 5), years, np.array([0.2, 0.7]), BoxCox())
    assert (prediction.quantile(1e-3) > 1850).all()
    assert (prediction.stddev < 2 * years.std()).all()


def test_fit_warns_if_warped_targets_lose_precision_in_float32():
    x, signal, noise = (array.astype(np.float32) for array in make_sine_data(20))
    with pytest.warns(NumericalWarning, match="In float32.*BoxCox.*Use float64"):
        predict_with_fit(x, 1e6 + signal + 0.2 * noise, x[:2] + 0.1, BoxCox())


def test_stress_benchmark_scores_a_fit_and_counts_a_crash(monkeypatch):
    benchmark_directory = Path(__file__).parents[2] / "examples" / "benchmarks"
    monkeypatch.syspath_prepend(benchmark_directory)
    stress = vars(importlib.import_module("stress"))
    monkeypatch.setitem(stress["TARGETS"], "missing", lambda z, rng: z * np.nan)
    table = stress["summarize_scores"](
        pd.DataFrame([stress["score_job"]((name, "", 3)) for name in ("normal", "missing")])
    )
    assert table["crashed"].tolist() == [0, 1, 1]
    assert table.loc["normal", "coverage"] == table.loc["normal", "inside"] > 0.6
