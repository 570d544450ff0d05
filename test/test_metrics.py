"""Compare the scores with closed forms, adaptive quadrature, simulation and `gpytorch.metrics`."""

import math
from itertools import pairwise

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from support.helpers import (
    Model,
    assert_close,
    make_mixing,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import metrics
from gpytorch_transport.distributions import TransportDistribution, TransportMarginals, TransportMixture
from gpytorch_transport.transports import Affine, BoxCox, Chain, Gaussian, Log, Logit, Reflected, SinhArcsinh

SCORES = [getattr(metrics, name) for name in metrics.__all__ if name not in ("pit", "tail_dependence")]


def make_marginals(warp, loc, scale=1.0, df=None):
    loc = torch.atleast_1d(torch.as_tensor(loc))
    scale = torch.atleast_1d(torch.as_tensor(scale))
    return TransportMarginals(loc, scale, warp, make_mixing(df))


def make_mixture(warps, locs, scales, weights, df=None):
    """Return a mixture whose components each predict one point."""
    components = [
        TransportDistribution(
            MultivariateNormal(torch.tensor([loc]), torch.tensor([[scale**2]])), warp, make_mixing(df)
        )
        for warp, loc, scale in zip(warps, locs, scales, strict=True)
    ]
    return TransportMixture(components, torch.tensor(weights).log(), [])


def make_gaussian(*batch, row_count=5, task_count=None, interleaved=True):
    size = row_count * (task_count or 1)
    root = torch.randn(*batch, size, size)
    matrix = root @ root.mT / size + 0.1 * torch.eye(size)
    if task_count is None:
        return MultivariateNormal(torch.randn(*batch, row_count), matrix)
    return MultitaskMultivariateNormal(
        torch.randn(*batch, row_count, task_count), matrix, interleaved=interleaved
    )


def assert_eae_and_crps(prediction, y, eae, crps):
    assert metrics.expected_absolute_error(prediction, [y]).item() == pytest.approx(eae, rel=1e-6, abs=0)
    assert metrics.crps(prediction, [y]).item() == pytest.approx(crps, rel=1e-6, abs=0)


def compute_normal_absolute_mean(loc, scale):
    """Return E|X| for a normal X."""
    return loc * special.erf(loc / scale / math.sqrt(2)) + 2 * scale * stats.norm.pdf(loc / scale)


def integrate_with_scipy(cdf, y, split_points):
    """Return the EAE and the CRPS by QUADPACK, for a cdf that is constant outside the split points."""

    def integrate_power(power):
        intervals = pairwise(sorted({*split_points, y}))
        return sum(
            integrate.quad(lambda x: abs(cdf(x) - (x >= y)) ** power, *ends, epsabs=1e-13, epsrel=1e-9)[0]
            for ends in intervals
        )

    return integrate_power(1), integrate_power(2)


def box_cox_cdf(x, loc, scale, power, shift):
    return special.ndtr((special.boxcox(x + shift, power) - loc) / scale) if x >= 0 else 0.0


@pytest.mark.parametrize("y_scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("z", [0.0, -0.7, 3.0, -40.0, 1e12])
def test_normal_scores_match_closed_forms_at_any_scale(y_scale, z):
    prediction = make_marginals(Affine(1 / y_scale), 3.0, 2.0)
    y = (3 + 2 * z) * y_scale
    eae = compute_normal_absolute_mean(2 * z, 2.0)
    assert_eae_and_crps(prediction, y, eae * y_scale, (eae - 2 / math.sqrt(math.pi)) * y_scale)
    assert_close(metrics.mean_absolute_error(prediction, [y]) / y_scale, abs(2 * z))
    assert_close(metrics.mean_squared_error(prediction, [y]) / y_scale**2, 4 * z * z)
    assert_close(metrics.expected_squared_error(prediction, [y]) / y_scale**2, 4 * z * z + 4)
    assert_close(metrics.log_score(prediction, [y]), stats.norm.logpdf(z) - math.log(2 * y_scale))


@settings(max_examples=25)
@given(st.floats(-21, 21), st.floats(1e-3, 5), st.floats(-12, 12), st.booleans())
def test_lognormal_scores_match_closed_forms_inside_and_outside_the_support(loc, scale, z, is_inside):
    y = math.exp(loc + scale * z) * (1 if is_inside else -1)
    mean = math.exp(loc + scale**2 / 2)
    z = z if is_inside else -math.inf
    eae = y * (2 * special.ndtr(z) - 1) + mean * (1 - 2 * special.ndtr(z - scale))
    assert_eae_and_crps(make_marginals(Log(), loc, scale), y, eae, eae - mean * special.erf(scale / 2))


@pytest.mark.parametrize("df", [1.1, 2.0, 30.0])
@pytest.mark.parametrize("y", [0.3, -6.0, 1e8])
def test_student_t_scores_match_closed_forms(df, y):
    distribution = stats.t(df)
    eae = y * (2 * distribution.cdf(y) - 1) + 2 * distribution.pdf(y) * (df + y * y) / (df - 1)
    half_mean_difference = (
        2 * math.sqrt(df) * special.beta(0.5, df - 0.5) / (df - 1) / special.beta(0.5, df / 2) ** 2
    )
    assert_eae_and_crps(make_marginals(Chain(), 0.0, df=df), y, eae, eae - half_mean_difference)


@pytest.mark.parametrize("loc", [1.0, -0.5, -1.5, -5.0])
@pytest.mark.parametrize("y", [-1.0, 0.0, 0.2, 9.0])
def test_scores_match_quadrature_with_an_atom_at_either_bound(loc, y):
    expected = integrate_with_scipy(lambda x: box_cox_cdf(x, loc, 1.0, 0.4, 0.5), y, [0, 1, 5, 20, 200])
    assert_eae_and_crps(make_marginals(BoxCox(0.4, 0.5), loc), y, *expected)
    assert_eae_and_crps(make_marginals(Reflected(BoxCox(0.4, 0.5)), -loc), -y, *expected)


def test_scores_equal_the_distance_if_an_atom_has_all_the_probability():
    assert_eae_and_crps(make_marginals(BoxCox(0.4, 0.5), -100.0), 2.0, 2.0, 2.0)


@pytest.mark.parametrize("y", [-3.0, 0.01, 0.9, 2.0])
@pytest.mark.parametrize("scale", [0.3, 4.0])
def test_scores_match_quadrature_on_a_bounded_support(y, scale):
    def cdf(x):
        return special.ndtr((special.logit(np.clip(x, 0, 1)) - 0.5) / scale)

    assert_eae_and_crps(
        make_marginals(Logit(), 0.5, scale),
        y,
        *integrate_with_scipy(cdf, y, [0, 1e-6, 1e-3, 0.5, 1 - 1e-3, 1 - 1e-6, 1]),
    )


def test_scores_match_quadrature_across_a_warp_breakpoint():
    warp = BoxCox(0.7)
    breakpoint_value = 0.5
    warp.initialize_from_data(torch.tensor([2 * breakpoint_value]))

    def cdf(x):
        return special.ndtr(
            special.boxcox(max(x, breakpoint_value), 0.7)
            + breakpoint_value**0.7 * math.log(min(x / breakpoint_value, 1))
        )

    assert_eae_and_crps(
        make_marginals(warp, 0.0), 2.0, *integrate_with_scipy(cdf, 2.0, [0, breakpoint_value, 5, 50])
    )


@pytest.mark.parametrize(
    ("warp", "df"),
    [(Log(), 5.0), (Log(), 2000.0), (Chain(), 0.5), (BoxCox(0.1), 4.0), (SinhArcsinh(0, 0.1), 3.0)],
)
def test_scores_are_infinite_if_the_expectation_diverges(warp, df):
    for score in (metrics.expected_absolute_error, metrics.expected_squared_error, metrics.crps):
        with pytest.warns(RuntimeWarning, match="too heavy"):
            assert score(make_marginals(warp, [0.0, 1.0], 0.3, df), [1.0, 2.0]) == math.inf


def test_cauchy_crps_is_finite_without_a_mean():
    assert_close(metrics.crps(make_marginals(Chain(), 0.0, df=1.0), [0.0]), math.log(4) / math.pi, 1e-6)


def test_infinite_score_does_not_affect_other_batch_elements():
    prediction = make_marginals(BoxCox(torch.tensor([0.0, 1.0]), batch_shape=[2]), [3.0, 4.0], df=5.0)
    for score in (metrics.expected_absolute_error, metrics.crps):
        with pytest.warns(RuntimeWarning, match="too heavy"):
            heavy_tailed_score, light_tailed_score = score(prediction, [1.0, 2.0])
        assert heavy_tailed_score == math.inf
        assert_close(
            light_tailed_score, score(make_marginals(BoxCox(1.0), [3.0, 4.0], df=5.0), [1.0, 2.0]), 1e-6
        )


@pytest.mark.parametrize("y", [-30.0, 0.4, 6.0])
@pytest.mark.parametrize("weights", [[0.5, 0.3, 0.2], [0.01, 0.01, 0.98]])
def test_multimodal_normal_mixture_scores_match_closed_forms(y, weights):
    locs = np.array([0.0, 5.0, 6.0])
    scales = np.array([0.2, 3.0, 0.1])
    eae = weights @ compute_normal_absolute_mean(y - locs, scales)
    mean_difference = (
        weights
        @ compute_normal_absolute_mean(locs[:, None] - locs, np.hypot(scales[:, None], scales))
        @ weights
    )
    prediction = make_mixture([Chain()] * 3, locs, scales, weights)
    assert_eae_and_crps(prediction, y, eae, eae - mean_difference / 2)
    assert_close(metrics.expected_squared_error(prediction, [y]), weights @ ((y - locs) ** 2 + scales**2))
    assert_close(metrics.log_score(prediction, [y]), math.log(weights @ stats.norm.pdf(y, locs, scales)))
    assert metrics.coverage(prediction, [y]) == (0.025 < weights @ stats.norm.cdf(y, locs, scales) < 0.975)


@pytest.mark.parametrize("y", [0.0, 3.0])
def test_warp_mixture_scores_match_quadrature_with_an_atom(y):
    def cdf(x):
        return 0.7 * box_cox_cdf(x, -1.0, 0.5, 0.2, 0.5) + 0.3 * box_cox_cdf(x, 2.0, 1.0, 0.8, 0.1)

    prediction = make_mixture([BoxCox(0.2, 0.5), BoxCox(0.8, 0.1)], [-1.0, 2.0], [0.5, 1.0], [0.7, 0.3])
    assert_eae_and_crps(prediction, y, *integrate_with_scipy(cdf, y, [0, 1, 5, 100]))


def test_one_heavy_tailed_component_makes_the_mixture_crps_infinite():
    prediction = make_mixture([Log(), BoxCox(1.0)], [0.0, 0.0], [0.3, 0.3], [0.01, 0.99], df=20.0)
    with pytest.warns(RuntimeWarning, match="CRPS is infinite"):
        assert metrics.crps(prediction, [1.0]) == math.inf


def test_scores_of_a_model_prediction_match_monte_carlo_estimates():
    x, y = make_positive_data()
    test_x, test_y = make_positive_data(4)
    prediction = predict(Model(x, y, make_warped_t_likelihood()), test_x)
    samples = prediction.sample([100_000])
    distance = (samples - test_y).abs().mean()
    assert_close(metrics.expected_absolute_error(prediction, test_y), distance, 5e-3)
    assert_close(metrics.expected_squared_error(prediction, test_y), (samples - test_y).square().mean(), 2e-2)
    assert_close(metrics.crps(prediction, test_y), distance - samples.diff(dim=0).abs().mean() / 2, 5e-3)
    assert_close(metrics.pit(prediction, test_y), (samples <= test_y).double().mean(0), 5e-3)


def test_pit_is_uniform_at_atoms_and_does_not_use_the_global_generator():
    prediction = make_marginals(Logit(margin=0.5), torch.randn(4000))
    y = prediction.sample()
    rng_state = torch.get_rng_state()
    values = metrics.pit(prediction, y)
    assert min((y == 0).sum(), (y == 1).sum()) > 700
    assert stats.kstest(values.detach(), "uniform").pvalue > 0.01
    assert torch.equal(values, metrics.pit(prediction, y))
    assert torch.equal((values - metrics.pit(prediction, y, seed=1)).abs() > 1e-12, (y == 0) | (y == 1))
    assert torch.equal(rng_state, torch.get_rng_state())


def test_coverage_includes_the_interval_endpoints():
    prediction = make_marginals(BoxCox(0.4, 0.5), [0.0] * 4)
    upper = prediction.quantile(0.75)[0].item()
    assert metrics.coverage(prediction, [0.0, upper, upper * 1.01, -0.1], level=0.5) == 0.5


@pytest.mark.parametrize(
    "options",
    [{}, {"task_count": 2}, {"task_count": 3, "interleaved": False}],
    ids=["one", "tasks", "blocks"],
)
@pytest.mark.parametrize("batch", [(), (4,)])
def test_scores_match_their_gpytorch_counterparts_for_a_gaussian(batch, options):
    prediction = make_gaussian(*batch, **options)
    y = prediction.sample() * 1.5
    train_y = torch.randn(9, *prediction.event_shape[1:])
    for name, arguments in [
        ("mean_absolute_error", {}),
        ("mean_squared_error", {}),
        ("mean_standardized_log_loss", {}),
        ("mean_standardized_log_loss", {"train_y": train_y}),
        ("quantile_coverage_error", {"quantile": 60.0}),
    ]:
        actual = getattr(metrics, name)(prediction, y, **arguments)
        expected = getattr(gpytorch.metrics, name)(prediction, y, **arguments)
        assert_close(actual, expected, 1e-7)


@pytest.mark.parametrize("score", SCORES)
def test_batch_elements_and_tasks_are_scored_separately_on_the_input_device(score):
    prediction = make_gaussian(3, task_count=2)
    y = torch.randn(4, 1, 5, 2)
    with torch.device("meta"):
        values = score(prediction, y)
    assert values.shape == (4, 3, 2)
    single_series = MultivariateNormal(prediction.mean[2, :, 1], prediction.variance[2, :, 1].diag())
    assert_close(values[3, 2, 1], score(single_series, y[3, 0, :, 1]), 1e-6)


@pytest.mark.parametrize("score", [*SCORES, metrics.pit])
def test_scores_do_not_depend_on_the_container_or_dtype_of_y(score):
    loc = torch.tensor([0.0, 1.0, 2.0])
    y = [1, 0, 7]
    prediction = make_marginals(BoxCox(0.4, 0.5), loc)
    expected = score(prediction, torch.tensor(y).double())
    for converted_y in (
        y,
        torch.tensor(y)[:, None],
        np.float32(y[::-1])[::-1],
        pd.Series(y, index=[9, 0, 4], dtype="Int64"),
        pd.DataFrame({"y": y}),
    ):
        assert_close(score(prediction, converted_y), expected)
    torch.set_default_dtype(torch.float32)
    float32_prediction = make_marginals(BoxCox(0.4, 0.5), loc.float())
    assert_close(score(float32_prediction, torch.tensor(y)), expected.float(), 1e-5)


@pytest.mark.parametrize("score", SCORES)
def test_scalar_prediction_scores_like_one_row(score):
    prediction = make_marginals(Log(), 0.0)
    scalar = TransportMarginals(torch.tensor(0.0), torch.tensor(1.0), Log(), Gaussian().get_mixing())
    assert_close(score(scalar, 2.0), score(prediction, [[2.0]]))


@pytest.mark.parametrize(
    ("y", "error", "message"),
    [
        ([0, 1, math.nan, 3, 4], ValueError, "y must be finite, but row 2 is nan"),
        (pd.Series([0, None, 2, 3, 4], dtype="Int64"), ValueError, "y must be finite, but row 1"),
        ([0, 1], ValueError, r"y has shape \(2,\), but the prediction's points have \(2, 5\)"),
        (1.0, ValueError, "y has shape"),
        (torch.zeros(3, 5), ValueError, "y has batch shape"),
        (list("abcde"), TypeError, "y must be a tensor, array"),
    ],
)
def test_invalid_y_raises(y, error, message):
    for score in [*SCORES, metrics.pit]:
        with pytest.raises(error, match=message):
            score(make_gaussian(2), y)


def test_invalid_prediction_level_and_train_y_raise():
    prediction = make_gaussian()
    y = torch.zeros(5)
    with pytest.raises(TypeError, match="must be a distribution"):
        metrics.crps(y, y)
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        metrics.coverage(prediction, y, 95)
    with pytest.raises(ValueError, match="quantile must be between 0 and 100"):
        metrics.quantile_coverage_error(prediction, y, 100)
    with pytest.raises(ValueError, match="train_y must be finite, but row 1"):
        metrics.mean_standardized_log_loss(prediction, y, [0, math.nan])
    with pytest.raises(ValueError, match="train_y must hold at least two different"):
        metrics.mean_standardized_log_loss(prediction, y, y)


@pytest.mark.parametrize(
    ("groups", "level", "message"),
    [
        (np.zeros((40, 1)), 0.05, "groups must have shape samples x variables"),
        (np.zeros((10, 2)), 0.05, "at least one of the 10 samples"),
        (np.zeros((10, 2)), 1.0, "level must be below 1"),
    ],
)
def test_tail_dependence_rejects_invalid_arguments(groups, level, message):
    with pytest.raises(ValueError, match=message):
        metrics.tail_dependence(groups, level)
