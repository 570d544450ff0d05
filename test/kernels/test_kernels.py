"""The values of this package's kernels, compared with independent formulas."""

import math

import pytest
import torch
from gpytorch.kernels import PeriodicKernel
from scipy import stats
from support.helpers import assert_close

from gpytorch_transport.kernels import BrownianKernel, CycleKernel, HyperbolicKernel


def test_brownian_covariance_equals_that_of_summed_increments():
    # The value at an integer time is the sum of the unit increments between that time and zero.
    times = torch.tensor([-3.0, -1.0, 0.0, 2.0, 5.0])
    midpoints = torch.arange(-3, 5) + 0.5
    includes_increment = (midpoints * (times[:, None] - midpoints) > 0).double()
    assert_close(BrownianKernel()(times).to_dense(), includes_increment @ includes_increment.T)
    assert_close(BrownianKernel()(times, diag=True), times.abs())


def test_brownian_sheet_is_product_over_columns():
    x = torch.randn(6, 2)
    kernel = BrownianKernel()
    assert_close(kernel(x).to_dense(), kernel(x[:, 0]).to_dense() * kernel(x[:, 1]).to_dense())


@pytest.mark.parametrize("column_count", [1, 3])
def test_hyperbolic_kernel_is_rbf_mixture_with_exponential_and_rbf_limits(column_count):
    x = torch.rand(4, column_count)
    distances = torch.cdist(x, x) / math.log(2)
    assert_close(HyperbolicKernel(1e-9)(x).to_dense(), torch.exp(-distances), 1e-7)
    assert_close(HyperbolicKernel(1e9)(x).to_dense(), torch.exp(-distances * distances), 1e-7)
    smoothness = 0.7
    squared_distance = distances[0, 1].item() ** 2
    mixing_distribution = stats.invgauss(1 / smoothness, scale=1 + 2 * smoothness)
    expected = mixing_distribution.expect(lambda rate: math.exp(-rate * squared_distance / 2))
    assert_close(HyperbolicKernel(smoothness)(x).to_dense()[0, 1], expected, 1e-7)
    assert_close(HyperbolicKernel(smoothness)(x, diag=True), torch.ones(4))


def test_cycle_kernel_has_cosine_and_periodic_kernel_as_limits():
    times = torch.rand(5) * 9
    cosine = torch.cos(2 * math.pi * (times[:, None] - times) / 2.5)
    assert_close(CycleKernel(2.5, 1e-9)(times).to_dense(), cosine, 1e-8)
    assert_close(CycleKernel(2.5, 1.3)(times).to_dense(), torch.expm1(1.3 * cosine) / math.expm1(1.3))
    periodic_kernel = PeriodicKernel().initialize(period_length=2.5, lengthscale=1 / 30)
    assert_close(CycleKernel(2.5, 30.0)(times).to_dense(), periodic_kernel(times).to_dense())


def test_cycle_kernel_diagonal_equals_that_of_dense_matrix():
    times = torch.rand(5) * 9
    kernel = CycleKernel(2.5)
    assert_close(kernel(times, times.flip(0), diag=True), kernel(times, times.flip(0)).to_dense().diagonal())


def test_cycle_kernel_raises_with_several_columns():
    with pytest.raises(ValueError, match="active_dims"):
        CycleKernel()(torch.rand(3, 2)).to_dense()
