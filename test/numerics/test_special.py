"""Special functions, compared with mpmath, SciPy and finite differences."""

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.helpers import assert_close

from gpytorch_transport.numerics import special, student_t


@pytest.mark.parametrize("df", [0.5, 1.0, 4.5, 60.0, 250.0, 1e4])
@pytest.mark.parametrize("t", [-1e30, -35.0, -6.0, -1.0001, -1.0, -1e-3, 0.0, 0.7, 4.0])
def test_student_t_cdf_has_small_relative_error_in_tails(df, t):
    with mpmath.workdps(50):
        tail = mpmath.betainc(df / 2, 0.5, 0, df / (df + mpmath.mpf(t) ** 2), regularized=True) / 2
        expected = float(tail if t < 0 else 1 - tail)
    actual = student_t.cdf(torch.tensor(t), torch.tensor(df)).item()
    assert actual == pytest.approx(expected, rel=1e-11, abs=0)


def test_student_t_with_large_df_matches_normal():
    t = torch.tensor([-9.0, -1.0, 0.3])
    df = torch.tensor(1e15)
    assert_close(student_t.cdf(t, df).log(), stats.norm.logcdf(t))
    assert_close(student_t.quantile(torch.tensor(stats.norm.cdf(t)), df), t)


@given(st.floats(-0.3, 10), st.floats(-40, -0.30103))
def test_student_t_quantile_inverts_cdf(log_df, log_p):
    df = torch.tensor(10**log_df)
    p = torch.tensor(10**log_p)
    assert_close(student_t.cdf(student_t.quantile(p, df), df) / p, 1.0, 1e-10)


@pytest.mark.parametrize(
    ("function", "points"),
    [(student_t.cdf, [-5, -0.5, 0, 2.0]), (student_t.quantile, [0.01, 0.3, 0.5, 0.97])],
)
def test_student_t_first_and_second_derivatives_match_finite_differences(function, points):
    df = torch.tensor([[3.5], [400.0]], requires_grad=True)
    inputs = (torch.tensor(points, requires_grad=True), df)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


@given(st.floats(-1, 14), st.sampled_from([0.5, 4.0, 5e3]))
def test_log_gamma_ratio_matches_mpmath(log_a, step):
    with mpmath.workdps(50):
        expected = float(mpmath.loggamma(mpmath.mpf(10**log_a) + step) - mpmath.loggamma(10**log_a))
    assert_close(special.log_gamma_ratio(torch.tensor(10**log_a), step), expected, 1e-12)


def test_normal_to_gamma_transform_matches_scipy_and_has_only_first_derivative():
    shape = torch.tensor([[0.6], [7.0], [900.0]], requires_grad=True)
    z = torch.tensor([-4.0, -0.2, 0.0, 1.0, 5.0])
    expected = stats.gamma(shape.detach()).ppf(stats.norm.cdf(z))
    assert_close(special.transform_normal_to_gamma(shape, z).detach(), expected, 1e-8)
    assert torch.autograd.gradcheck(lambda a: special.transform_normal_to_gamma(a, z).log(), shape)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(special.transform_normal_to_gamma(shape, z).sum(), shape, create_graph=True)
