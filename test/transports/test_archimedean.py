"""Archimedean copulas and ArchimedeanProcess."""

import math

import pytest
import torch
from gpytorch.means import LinearMean
from scipy import stats
from statsmodels.distributions.copula import api as statsmodels
from support.helpers import Model, assert_close, compute_objective, make_positive_data

from gpytorch_transport import ArchimedeanProcess, TransportLikelihood, average, fit, metrics
from gpytorch_transport.transports import AliMikhailHaq, BoxCox, Clayton, Frank, Gumbel, Joe, Log

THETAS = {Clayton: 1.5, Gumbel: 1.7, Frank: 4.0, Joe: 2.2, AliMikhailHaq: 0.6}
parametrize_family = pytest.mark.parametrize("family", THETAS)
parametrize_rotation = pytest.mark.parametrize("rotated", [False, True])


def make_process(copula, group_sizes=(3, 5, 3), **kwargs):
    """Return a model in eval mode, and the inputs and targets of each of its groups."""
    groups = [make_positive_data(size) for size in group_sizes]
    likelihood = TransportLikelihood(warp=BoxCox(0.4, 0.5), copula=copula)
    return ArchimedeanProcess(*zip(*groups, strict=True), likelihood, **kwargs).eval(), groups


@pytest.mark.parametrize(
    ("family", "reference_family"),
    [
        (Clayton, statsmodels.ClaytonCopula),
        (Gumbel, statsmodels.GumbelCopula),
        (Frank, statsmodels.FrankCopula),
    ],
)
@pytest.mark.parametrize("group_size", [2, 3])
def test_log_prob_matches_statsmodels(family, reference_family, group_size):
    u = torch.rand(6, group_size)
    expected = torch.tensor(reference_family(THETAS[family], k_dim=group_size).logpdf(u.numpy()))
    assert_close(family(THETAS[family]).log_prob(u), expected)
    assert_close(family(THETAS[family], rotated=True).log_prob(1 - u), expected)


@parametrize_family
def test_copula_supports_gradients_batches_and_float32(family):
    copula = family(torch.tensor([THETAS[family], THETAS[family] * 1.2]), batch_shape=[2])
    u = torch.rand(40)
    log_prob = copula.log_prob(u)
    assert_close(log_prob[0], family(THETAS[family]).log_prob(u))
    gradient = torch.autograd.grad(log_prob.sum(), copula.raw_theta)[0][:, 0]
    assert copula.sample([7, 2, 3]).shape == (7, 2, 3)
    assert copula.log_prob(u.float()).dtype == torch.float32
    with torch.no_grad():
        copula.raw_theta += 1e-6
        assert_close((copula.log_prob(u) - log_prob) / 1e-6, gradient, 1e-4)


@parametrize_family
def test_minimum_theta_gives_independence_and_invalid_values_raise(family):
    copula = family(family.independence_theta)
    assert_close(copula.log_prob(torch.rand(30)), 0.0, 1e-9)
    assert abs(stats.kendalltau(*copula.sample([2000, 2]).T).statistic) < 0.05
    with pytest.raises(ValueError, match="theta must"):
        family(family.independence_theta - 0.1)
    with pytest.raises(ValueError, match="row 1 is 1"):
        copula.log_prob(torch.tensor([0.5, 1.0]))


@parametrize_family
@parametrize_rotation
def test_samples_match_conditional_cdfs(family, rotated):
    copula = family(THETAS[family], rotated=rotated)
    u = copula.sample([1500, 4])
    # The Rosenblatt transform of the samples must be independent and uniform.
    conditional_levels = [copula.conditional_cdf(u[:, k : k + 1], u[:, :k]) for k in (1, 2, 3)]
    levels = torch.cat([u[:, :1], *conditional_levels], -1)
    assert min(stats.kstest(column, "uniform").pvalue for column in levels.detach().T) > 1e-3
    assert_close(levels.T.corrcoef(), torch.eye(4), 0.09)


@parametrize_family
def test_group_of_ten_thousand_points_is_numerically_stable(family):
    model, _ = make_process(family(THETAS[family]))
    x = torch.rand(10_001, 2)
    y = model(x).sample()
    joint_log_prob = model(x).log_prob(y)
    gradients = torch.autograd.grad(joint_log_prob, list(model.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)
    conditional = model.given(x[1:], y[1:])(x[:1])
    assert_close(conditional.log_prob(y[:1]), joint_log_prob - model(x[1:]).log_prob(y[1:]), 1e-6)
    samples = conditional.sample([300])
    mass_at_zero = conditional.cdf(0.0).item()
    positive_levels = conditional.cdf(samples[samples > 0][:, None]).detach()[:, 0]
    assert stats.kstest((positive_levels - mass_at_zero) / (1 - mass_at_zero), "uniform").pvalue > 1e-3


@parametrize_family
@parametrize_rotation
def test_predictive_density_cdf_moments_and_samples_are_consistent(family, rotated):
    model, groups = make_process(family(THETAS[family], rotated=rotated), mean_module=LinearMean(2))
    x, y = groups[1]
    test_x = torch.rand(2, 2)
    prediction = model.likelihood(model(test_x, series=1))
    value = prediction.quantile(0.8).detach().clamp_min(0.1).requires_grad_()
    joint_log_prob = model(torch.cat([x, test_x])).log_prob(torch.cat([y, value]))
    assert_close(prediction.log_prob(value), joint_log_prob - model(x).log_prob(y))
    level = prediction.cdf(value)
    assert_close(prediction.icdf(level), value, 1e-7)
    assert_close(torch.autograd.grad(level.sum(), value)[0].log(), prediction.marginal_log_prob(value))
    with torch.no_grad():
        samples = prediction.sample([20_000])
        standard_error = (samples.var(0) / 20_000).sqrt()
        assert ((samples.mean(0) - prediction.mean).abs() < 4 * standard_error + 1e-9).all()
        assert_close(samples.var(0), prediction.variance, 0.15)
        expected_improvement = prediction.log_expected_improvement(1.0, False).exp()
        assert_close(expected_improvement, (1 - samples).relu().mean(0), 0.02)
    assert_close(compute_objective(model) * 11, sum(model.eval()(x).log_prob(y) for x, y in groups))


@parametrize_family
def test_fit_recovers_theta_and_marginal_parameters(family):
    u = family(THETAS[family]).sample([400, 6])
    # The groups have alternately 4 and 6 elements.
    groups = [
        (0.5 + 0.4 * torch.special.ndtri(row[: 4 + 2 * (index % 2)])).exp() for index, row in enumerate(u)
    ]
    likelihood = TransportLikelihood(warp=Log(), copula=family())
    model = ArchimedeanProcess([torch.zeros(len(y)) for y in groups], groups, likelihood)
    fit(model, starts=1)
    assert_close(likelihood.copula.theta, torch.tensor([THETAS[family]]), 0.1)
    mean_and_stddev = torch.cat([model.mean_module.constant[None], likelihood.noise.sqrt()])
    assert_close(mean_and_stddev, torch.tensor([0.5, 0.4]), 0.04)


def test_fitted_theta_is_invariant_to_small_target_scale():
    scores = torch.special.ndtri(Clayton(2.0).sample([30, 4]))
    thetas = []
    for scale in (1, 1e-4):
        likelihood = TransportLikelihood(copula=Clayton())
        model = ArchimedeanProcess([torch.arange(4)] * 30, list(scale * scores), likelihood)
        fit(model, starts=2)
        thetas.append(model.likelihood.copula.theta)
    assert_close(*thetas, 0.02)
    assert model(torch.arange(2), series=0).median.abs().max() < 1e-3


def test_metrics_and_average_support_archimedean_process():
    model, groups = make_process(Clayton())
    x, y = groups[0]
    prediction = model(x, series=1)
    samples = prediction.sample([40_000])
    sample_crps = ((samples - y).abs() - (samples - samples.flip(0)).abs() / 2).mean()
    assert_close(metrics.crps(prediction, y), sample_crps, 0.01)
    assert_close(metrics.expected_absolute_error(prediction * 2, 2 * y), 2 * (samples - y).abs().mean(), 0.02)
    averaged = average(model, members=4, method="laplace")
    mixture = averaged.likelihood(averaged(x, series=1))
    assert_close(mixture.cdf(mixture.quantile(0.7)), torch.full((3,), 0.7), 1e-6)
    assert mixture.sample([5]).shape == (5, 3)


@pytest.mark.parametrize("copula", [Clayton(2.0), Gumbel(2.0, rotated=True), Joe(2.0), Frank()], ids=repr)
def test_empirical_tail_dependence_approximates_coefficient(copula):
    estimates = metrics.tail_dependence(copula.sample([40_000, 3]), 0.005)
    for estimate, coefficient in zip(estimates, copula.tail_dependence(), strict=True):
        tolerance = 0.06 if coefficient else 0.15  # The convergence to a coefficient of 0 is slow.
        assert abs(estimate - coefficient) < tolerance


def test_mismatched_model_and_copula_raise_type_error():
    with pytest.raises(TypeError, match="order of the points"):
        Model(*make_positive_data(), TransportLikelihood(copula=Clayton()))
    with pytest.raises(TypeError, match="such as Clayton"):
        make_process(None)


def test_log_prob_outside_support_is_minus_infinity():
    model, _ = make_process(Clayton())
    assert model(torch.rand(1, 2)).log_prob(-torch.ones(1)) == -math.inf
