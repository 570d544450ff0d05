"""Test the plots by reading the data and the properties of their matplotlib artists."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels, means
from gpytorch.distributions import MultivariateNormal
from matplotlib import dates, pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from support.helpers import Model, apply_box_cox, make_positive_data, make_warped_t_likelihood

from gpytorch_transport import MultitaskTransportLikelihood, TransportDistribution, plots
from gpytorch_transport.distributions import TransportMixture
from gpytorch_transport.transports import BoxCox, Clayton, Gaussian, Log, StudentT

X = [2.0, 0.0, 1.0]
LOC = np.array([0.2, 0.0, 0.1])


@pytest.fixture
def ax():
    return Figure().subplots()


def make_normal(*batch):
    return MultivariateNormal(torch.tensor(LOC).expand(*batch, 3), torch.eye(3) / 4)


def make_lognormal(copula=Gaussian):
    return TransportDistribution(make_normal(), Log(), copula().get_mixing())


def get_artists_by_label(ax):
    handles, labels = ax.get_legend_handles_labels()
    assert len(set(labels)) == len(labels)
    return dict(zip(labels, handles, strict=True))


@pytest.mark.parametrize("x", [X, torch.tensor(X)[:, None], pd.Series(X, index=[5, 9, 1])])
def test_prediction_draws_the_mean_and_intervals_sorted_by_x(ax, x):
    result = plots.prediction(
        x, make_lognormal(), levels=(0.5, 0.95), observed=(x, [4, 5, 6]), ax=ax, color="red"
    )
    assert result is ax
    artists = get_artists_by_label(ax)
    assert_allclose(artists["Mean"].get_xydata().T, [[0, 1, 2], np.exp(np.sort(LOC) + 1 / 8)], rtol=1e-6)
    for level in (50, 95):
        band = artists[f"{level}% interval"]
        vertices = band.get_paths()[0].vertices
        assert_allclose(np.unique(vertices[vertices[:, 0] == 0, 1]), stats.lognorm(0.5).interval(level / 100))
        assert_allclose(band.get_facecolor()[0, :3], [1, 0, 0])
    assert_allclose(artists["Observed"].get_xydata().T, [X, [4, 5, 6]])
    assert ax.get_legend() is None


def test_prediction_accepts_a_mixture(ax):
    mixture = TransportMixture([make_lognormal(), make_lognormal() * 3], torch.tensor([0.5, 0.5]).log(), [])
    plots.prediction(X, mixture, paths=2, ax=ax)
    assert list(get_artists_by_label(ax)) == ["Mean", "95% interval", "Sample paths"]
    assert_allclose(get_artists_by_label(ax)["Mean"].get_ydata(), 2 * np.exp(np.sort(LOC) + 1 / 8), rtol=1e-6)


def test_prediction_draws_the_median_if_the_mean_is_infinite(ax):
    plots.prediction(X, make_lognormal(StudentT), ax=ax)
    assert_allclose(get_artists_by_label(ax)["Median"].get_ydata(), np.exp(np.sort(LOC)))


@pytest.mark.parametrize("time_zone", [None, "UTC"])
def test_prediction_accepts_dates_as_x(ax, time_zone):
    days = pd.Series(pd.to_datetime(X, unit="D")).dt.tz_localize(time_zone)
    plots.prediction(days, make_normal(), paths=1, observed=(days, LOC), ax=ax)
    assert_allclose(
        get_artists_by_label(ax)["Mean"].get_xydata().T, [np.sort(dates.date2num(days)), np.sort(LOC)]
    )


def test_paths_are_joint_samples_from_a_local_generator(ax):
    correlated_normal = MultivariateNormal(torch.zeros(3), 1 + 1e-8 * torch.eye(3))
    rng_state = torch.get_rng_state()
    for seed in (0, 0, 1):
        plots.prediction(X, correlated_normal, paths=2, seed=seed, ax=ax)
    assert torch.equal(rng_state, torch.get_rng_state())
    first, same_seed, other_seed = np.reshape([line.get_ydata() for line in ax.lines], (3, 3, 3))[:, 1:]
    assert (first == same_seed).all()
    assert (first != other_seed).all()
    assert np.ptp(first, axis=1).max() < 1e-2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [0, 1]}, r"x must have shape \(3,\)"),
        ({"x": np.zeros((3, 2))}, "Pass one column"),
        ({"x": [0, math.nan, 1]}, "x must not be missing, but row 1"),
        ({"prediction": make_normal(2)}, "one series"),
        ({"levels": [95]}, "levels must be between 0 and 1"),
        ({"paths": -1}, "paths must be a count"),
        ({"observed": X}, "observed must be a pair"),
        ({"observed": (X, [1])}, "observed y must have shape"),
    ],
)
def test_invalid_arguments_raise_before_drawing(ax, arguments, message):
    with pytest.raises(ValueError, match=message):
        plots.prediction(**{"x": X, "prediction": make_normal(), "ax": ax, **arguments})
    assert not ax.has_data()


def test_warp_of_a_regressor_spans_the_targets(ax):
    x, y = make_positive_data()
    assert plots.warp(SimpleNamespace(model_=Model(x, y, make_warped_t_likelihood())), ax=ax) is ax
    line, rug = ax.lines
    data, latent = line.get_data()
    assert_allclose(latent, apply_box_cox(torch.tensor(data))[0], atol=1e-12)
    assert_allclose(data[[0, -1]], [y.min(), y.max()])
    assert_allclose(rug.get_xdata(), y)


@pytest.mark.parametrize("is_multitask", [False, True])
def test_warp_draws_a_line_for_each_batch_element_or_task(ax, is_multitask):
    x, y = make_positive_data()
    powers = [0.2, 0.9]
    warp = BoxCox(torch.tensor(powers), 0.5, batch_shape=[2])
    if is_multitask:
        kernel = kernels.MultitaskKernel(kernels.RBFKernel(), 2)
        mean = means.MultitaskMean(means.ZeroMean(), 2)
        model = Model(
            x, torch.stack([y, 3 * y], -1), MultitaskTransportLikelihood(2, warp=warp), kernel, mean
        )
    else:
        model = Model(x, y, make_warped_t_likelihood(batch_shape=[2]))
        model.likelihood.set_layers(warp, None)
    plots.warp(model, ax=ax)
    for index, power in enumerate(powers):
        data, latent = get_artists_by_label(ax)[f"Warp [{index}]"].get_data()
        assert_allclose(latent, apply_box_cox(torch.tensor(data), power)[0], atol=1e-12)
        assert_allclose(data[-1], y.max() * (3 if is_multitask and index else 1))


def test_warp_raises_without_a_model_or_training_data(ax):
    with pytest.raises(TypeError, match="fitted regressor"):
        plots.warp(object(), ax=ax)
    with pytest.raises(ValueError, match="no training targets"):
        plots.warp(Model(None, None, make_warped_t_likelihood()), ax=ax)


def test_calibration_is_the_empirical_cdf_of_the_pit_with_one_diagonal(ax):
    y = LOC + stats.norm(scale=0.5).ppf([0.9, 0.2, 0.3])
    assert plots.calibration(make_lognormal(), np.exp(y), ax=ax) is ax
    plots.calibration(make_normal(2), y, ax=ax, label="GP")
    diagonal, *lines = get_artists_by_label(ax).values()
    assert_allclose(diagonal.get_xydata(), [[0, 0], [1, 1]])
    assert [line.get_label() for line in lines] == ["Prediction", "GP [0]", "GP [1]"]
    for line in lines:
        assert_allclose(line.get_data(), [[0, 0.2, 0.3, 0.9, 1], [0, 1 / 3, 2 / 3, 1, 1]])


def test_default_axes_are_the_current_pyplot_axes(ax, monkeypatch):
    monkeypatch.setattr(pyplot, "gca", lambda: ax)
    assert plots.prediction(X, make_normal()) is ax
    assert plots.warp(Model(*make_positive_data(), make_warped_t_likelihood())) is ax
    assert plots.calibration(make_normal(), LOC) is ax
    assert plots.tail_dependence(torch.randn(40, 2)) is ax


def test_prediction_uses_color_for_the_mean_and_the_paths(ax):
    plots.prediction(X, make_normal(), paths=2, ax=ax, color="red")
    assert [line.get_color() for line in ax.lines] == ["red"] * 3


def test_warp_uses_color_for_the_line_and_the_rug(ax):
    plots.warp(Model(*make_positive_data(), make_warped_t_likelihood()), ax=ax, color="red")
    assert [line.get_color() for line in ax.lines] == ["red"] * 2


def test_calibration_uses_color_for_the_curve_but_not_the_diagonal(ax):
    plots.calibration(make_normal(), LOC, ax=ax, color="red")
    artists = get_artists_by_label(ax)
    assert artists["Prediction"].get_color() == "red"
    assert artists["Calibrated"].get_color() != "red"


@pytest.mark.parametrize(("color", "expected"), [("red", "red"), (None, pyplot.rcParams["text.color"])])
def test_tail_dependence_uses_color_for_the_observed_estimates(ax, color, expected):
    plots.tail_dependence(torch.randn(40, 2), ax=ax, color=color)
    assert get_artists_by_label(ax)["Observed"].get_color() == expected


def test_tail_dependence_draws_each_copula_and_its_limits_in_a_distinct_color(ax):
    copulas = {"Clayton": Clayton(2.0), "Gaussian": Gaussian()}
    plots.tail_dependence(torch.randn(40, 2), copulas, correlation=0.5, ax=ax, color="red")
    observed, clayton_curve, clayton_limits, gaussian_curve, gaussian_limits = ax.lines
    assert len({line.get_color() for line in (observed, clayton_curve, gaussian_curve)}) == 3
    assert clayton_limits.get_color() == clayton_curve.get_color()
    assert_allclose(clayton_limits.get_ydata(), [2**-0.5, 0])
    assert_allclose(gaussian_limits.get_ydata(), [0, 0], atol=1e-9)
    # For a Gaussian pair, P(U2 <= 1/2 | U1 <= 1/2) is 1/2 + arcsin(correlation) / pi.
    assert np.interp(0.5, *gaussian_curve.get_data()) == pytest.approx(2 / 3, abs=0.01)
