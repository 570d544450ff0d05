"""Predictive moments against closed forms and adaptive quadrature."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special
from support.helpers import assert_close, make_mixing

from gpytorch_transport import TransportDistribution
from gpytorch_transport.distributions import TransportMarginals
from gpytorch_transport.transports import Affine, BoxCox, Chain, Log, Logit, SinhArcsinh, StudentT, Warp


def make_marginal(warp, df, loc, scale):
    return TransportMarginals(torch.tensor([loc]), torch.tensor([scale]), warp, make_mixing(df))


def compute_scipy_moments(to_data, df, loc, scale, breakpoints):
    """Integrate over a = asinh(z) with QUADPACK, split at the breakpoints and at fixed points."""

    def compute_density(z):
        if df is None:
            return math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return math.exp(-(df + 1) / 2 * math.log1p(z * z / df) - special.betaln(df / 2, 0.5)) / math.sqrt(df)

    limit = 4.3 if df is None else 30
    nearby_points = [
        math.asinh((breakpoint_value + step - loc) / scale)
        for breakpoint_value in breakpoints
        for step in (-1, -0.03, 0, 0.03, 1)
    ]
    split_points = sorted(
        {a for a in [*nearby_points, *np.arange(-4, 4.1, 0.5), -8, 8, -limit, limit] if abs(a) <= limit}
    )

    def compute_expectation(function):
        def evaluate_integrand(a):
            return (
                function(to_data(loc + scale * math.sinh(a))) * compute_density(math.sinh(a)) * math.cosh(a)
            )

        return sum(
            integrate.quad(evaluate_integrand, *interval, epsabs=0, epsrel=1e-10, full_output=1)[0]
            for interval in pairwise(split_points)
        )

    mean = compute_expectation(lambda y: y)
    return mean, compute_expectation(lambda y: (y - mean) ** 2)


def assert_moments(prediction, mean, variance):
    assert prediction.mean.item() == pytest.approx(
        mean, rel=1e-6, abs=1e-6 * math.sqrt(variance) * (abs(mean) < 1e-3)
    )
    assert prediction.variance.item() == pytest.approx(variance, rel=1e-6, abs=0)


def make_bounded_box_cox_inverse(power, shift):
    return lambda x: max(max(1 + power * x, 0) ** (1 / power) - shift, 0)


def make_sinh_arcsinh_inverse(skew, tail):
    return lambda x: math.sinh((math.asinh(x) + skew) / tail)


DF = st.sampled_from([None, 14.5, 51.0, 3000.0])
LOG_SCALE = st.floats(-3, 1.5)


@given(st.floats(0.2, 2), st.floats(0.01, 3), DF, st.floats(-5, 8), LOG_SCALE)
def test_box_cox_moments_with_closed_lower_bound_match_scipy(
    power, shift, df, standardized_offset, log_scale
):
    latent_breakpoint = special.boxcox(shift, power)
    scale = 10**log_scale
    loc = latent_breakpoint + standardized_offset * scale
    expected = compute_scipy_moments(
        make_bounded_box_cox_inverse(power, shift), df, loc, scale, [latent_breakpoint]
    )
    assert_moments(make_marginal(BoxCox(power, shift), df, loc, scale), *expected)


@given(st.floats(0.2, 2), DF, st.floats(-2, 2), st.floats(-1, 1))
def test_box_cox_moments_with_logarithmic_tail_match_scipy(power, df, standardized_offset, log_scale):
    warp = BoxCox(power)
    latent_breakpoint = special.boxcox(0.05, power)
    scale = 10**log_scale
    warp.initialize_from_data(torch.tensor([0.1]))

    def to_data(x):
        return (
            special.inv_boxcox(x, power)
            if x > latent_breakpoint
            else 0.05 * math.exp((x - latent_breakpoint) / 0.05**power)
        )

    loc = latent_breakpoint + standardized_offset * scale
    assert_moments(
        make_marginal(warp, df, loc, scale),
        *compute_scipy_moments(to_data, df, loc, scale, [latent_breakpoint]),
    )


@given(st.floats(-2, 2), st.floats(0.3, 3), DF, st.floats(-10, 10), st.floats(-3, 3))
def test_sinh_arcsinh_moments_match_scipy(skew, tail, df, loc, log_scale):
    expected = compute_scipy_moments(make_sinh_arcsinh_inverse(skew, tail), df, loc, 10**log_scale, [0])
    assert_moments(make_marginal(SinhArcsinh(skew, tail), df, loc, 10**log_scale), *expected)


@given(st.sampled_from([None, 1.5, 20.0]), st.floats(-8, 8), st.floats(-2, 3))
def test_logit_moments_match_scipy(df, loc, log_scale):
    assert_moments(
        make_marginal(Logit(), df, loc, 10**log_scale),
        *compute_scipy_moments(special.expit, df, loc, 10**log_scale, [0]),
    )


@given(st.sampled_from([None, 30.0]), st.floats(-2, 4), st.floats(-0.3, 1))
def test_chain_moments_match_scipy(df, loc, log_scale):
    outer = make_bounded_box_cox_inverse(0.4, 0.5)
    inner = make_sinh_arcsinh_inverse(0.3, 0.7)
    breakpoint_value = math.sinh(0.7 * math.asinh(special.boxcox(0.5, 0.4)) - 0.3)
    expected = compute_scipy_moments(lambda x: outer(inner(x)), df, loc, 10**log_scale, [0, breakpoint_value])
    assert_moments(
        make_marginal(Chain(BoxCox(0.4, 0.5), SinhArcsinh(0.3, 0.7)), df, loc, 10**log_scale), *expected
    )


@pytest.mark.parametrize("warp", [Log, lambda: BoxCox(0.0)])
@pytest.mark.parametrize("scale", [1e-6, 0.3, 3.0, 11.0])
def test_lognormal_moments_match_closed_form(warp, scale):
    mean = math.exp(2 + scale**2 / 2)
    assert_moments(make_marginal(warp(), None, 2.0, scale), mean, mean**2 * math.expm1(scale**2))


@pytest.mark.parametrize("df", [2.001, 2.1, 3.0, 1e9])
def test_variance_is_accurate_near_divergence(df):
    # This warp is the identity, but is not marked as affine, so it uses quadrature.
    assert_moments(make_marginal(SinhArcsinh(0.0, 1.0), df, 1.0, 2.0), 1.0, 4 * df / (df - 2))


@pytest.mark.parametrize(("power", "df"), [(0.1, 10.05), (0.5, 2.01), (0.125, 9.0)])
def test_mean_is_accurate_near_divergence(power, df):
    # Measured from the latent bound -1/power, the value is (power t)^p for t > 0: half an absolute moment.
    p = 1 / power
    moment = df ** (p / 2) * special.beta((p + 1) / 2, (df - p) / 2) / special.beta(0.5, df / 2)
    assert make_marginal(BoxCox(power), df, -p, 1.0).mean.item() == pytest.approx(
        power**p * moment / 2, rel=1e-6
    )


@pytest.mark.parametrize(
    ("warp", "df", "mean", "variance"),
    [
        (Log, 1e6, math.inf, math.inf),
        (lambda: BoxCox(0.0), 50.0, math.inf, math.inf),
        (lambda: BoxCox(0.25), 3.9, math.inf, math.inf),
        (lambda: BoxCox(0.25), 7.9, None, math.inf),
        (lambda: SinhArcsinh(0.0, 0.2), 4.0, math.nan, math.nan),
        (Affine, 1.0, math.nan, math.nan),
        (Affine, 2.0, None, math.inf),
        (lambda: Chain(Log(), SinhArcsinh(0.0, 0.49)), None, math.inf, math.inf),
        (lambda: Chain(Log(), Log()), None, math.inf, math.inf),
        (lambda: Chain(BoxCox(0.5), SinhArcsinh(0.0, 0.5)), 3.9, math.inf, math.inf),
    ],
)
def test_divergent_moments_are_not_finite_and_warn(warp, df, mean, variance):
    prediction = make_marginal(warp(), df, 0.0, 1e-3)  # Too narrow for quadrature to detect divergence.
    for name, expected in (("mean", mean), ("variance", variance)):
        if expected is None:
            assert getattr(prediction, name).isfinite()
            continue
        with pytest.warns(RuntimeWarning, match=f"The {name} is not finite.*median"):
            assert getattr(prediction, name).item() == pytest.approx(expected, nan_ok=True)


def test_mean_existence_depends_on_scale_under_squared_exponential_growth():
    warp = Chain(Log(), SinhArcsinh(0.0, 0.5))  # Asymptotically exp(2 x^2).
    to_data = make_sinh_arcsinh_inverse(0.0, 0.5)
    assert_moments(
        make_marginal(warp, None, 0.0, 0.2),
        *compute_scipy_moments(lambda x: math.exp(to_data(x)), None, 0.0, 0.2, [0]),
    )
    with pytest.warns(RuntimeWarning):
        assert make_marginal(warp, None, 0.0, 0.6).mean.isinf()


def test_divergent_batch_element_does_not_affect_other_elements():
    warp = BoxCox(torch.tensor([0.05, 0.5]), 0.5, batch_shape=[2])
    with pytest.warns(RuntimeWarning):
        mean = make_marginal(warp, 9.0, 1.0, 0.7).mean
    assert mean[0].isinf()
    assert_close(mean[1], make_marginal(BoxCox(0.5, 0.5), 9.0, 1.0, 0.7).mean, 1e-7)
    assert torch.autograd.grad(mean[1], warp.raw_power)[0].isfinite().all()


def test_moments_are_twice_differentiable():
    warp = Chain(BoxCox(0.6, 0.5), SinhArcsinh(0.1, 0.9))
    copula = StudentT(12.0)
    inputs = torch.tensor([-0.4, 1.0], requires_grad=True), torch.tensor([0.8, 0.5], requires_grad=True)

    def compute_moments(loc, scale, *_):
        prediction = TransportMarginals(loc, scale, warp, copula.get_mixing())
        return prediction.mean, prediction.variance

    assert torch.autograd.gradcheck(compute_moments, (*inputs, *warp.parameters()))
    assert torch.autograd.gradgradcheck(compute_moments, inputs)


def test_warp_without_declared_growth_has_quantiles_and_mean_raises():
    class Sinh(Warp):
        def to_latent_and_log_derivative(self, y):
            return y.sinh(), y.cosh().log()

        def to_data(self, x):
            return x.asinh()

    prediction = make_marginal(Sinh(), 5.0, 1.0, 1.0)
    assert_close(prediction.cdf(prediction.quantile(0.2)), torch.tensor([0.2]))
    with pytest.raises(NotImplementedError, match="Sinh does not declare growth"):
        _ = prediction.mean


SCALE_MATRIX = [[0.5, 0.35, -0.2], [0.35, 0.4, -0.05], [-0.2, -0.05, 0.3]]


def make_joint_distribution(warp, df):
    latent = MultivariateNormal(torch.tensor([0.2, -0.3, 1.0]), torch.tensor(SCALE_MATRIX))
    return TransportDistribution(latent, warp, make_mixing(df))


def test_covariance_matches_closed_form():
    matrix = torch.tensor(SCALE_MATRIX)
    lognormal = make_joint_distribution(Log(), None)
    assert_close(lognormal.covariance_matrix, lognormal.mean.outer(lognormal.mean) * matrix.expm1(), 1e-7)
    for identity in (Affine(), SinhArcsinh()):
        assert_close(make_joint_distribution(identity, 6.0).covariance_matrix, matrix * 1.5, 1e-6)


def test_covariance_with_closed_lower_bound_matches_samples():
    prediction = make_joint_distribution(BoxCox(0.7, 0.5), 25.0)
    assert_close(prediction.covariance_matrix, prediction.sample([2_000_000]).T.cov(), 2.5e-3)


def test_gradients_do_not_depend_on_point_count():
    loc = torch.randn(5000, requires_grad=True)
    warp = BoxCox(0.4, 0.5)
    large_batch, small_batch = (
        TransportMarginals(loc[:n], torch.ones(n), warp, make_mixing(20.0)).variance[:3].sum()
        for n in (5000, 3)
    )
    assert_close(
        *(torch.autograd.grad(value, [loc, warp.raw_power]) for value in (large_batch, small_batch)), 1e-7
    )


@pytest.mark.parametrize("df", [None, 40.0])
def test_batch_that_uses_every_quadrature_rule_matches_scipy(df):
    power = torch.tensor([0.3, 1.7])
    loc = torch.linspace(-9, 30, 40_000).requires_grad_()
    large_batch = TransportMarginals(
        loc, torch.tensor(2.5), BoxCox(power, 0.5, batch_shape=[2]), make_mixing(df)
    )
    (gradient,) = torch.autograd.grad(large_batch.mean[1].sum(), loc)
    for row in range(0, 40_000, 5_700):
        for batch_index in (0, 1):
            to_data = make_bounded_box_cox_inverse(power[batch_index].item(), 0.5)
            breakpoint_value = special.boxcox(0.5, power[batch_index].item())
            mean, variance = compute_scipy_moments(to_data, df, loc[row].item(), 2.5, [breakpoint_value])
            assert large_batch.mean[batch_index, row].item() == pytest.approx(mean, rel=1e-6)
            assert large_batch.variance[batch_index, row].item() == pytest.approx(variance, rel=1e-6)
    assert_close(
        gradient[1:-1], torch.gradient(large_batch.mean[1].detach(), spacing=39 / 39_999)[0][1:-1], 1e-3
    )
