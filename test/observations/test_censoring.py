"""Censored targets at closed bounds, compared with orthant probabilities and simulation."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import LinearKernel, MaternKernel, MultitaskKernel, ScaleKernel
from scipy import integrate, stats
from support.helpers import (
    InverseGammaMixing,
    MeanAndKernelMixin,
    Model,
    NeighborModel,
    SparseModel,
    assert_close,
    compute_objective,
    compute_value_and_gradients,
    predict,
)

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLeaveOneOutPseudoLikelihood,
    TransportLikelihood,
    average,
    fit,
)
from gpytorch_transport.models import ArchimedeanProcess, TransportSeriesGP
from gpytorch_transport.solvers.base import Solver
from gpytorch_transport.solvers.prior import PriorContext, attach_context
from gpytorch_transport.transports import BoxCox, Clayton, Logit, Reflected, ScaleMixture, StudentT


def make_censored_data(row_count=14, seed=0):
    """Return inputs and non-negative targets, of which about half are zero."""
    generator = torch.Generator().manual_seed(seed)
    x = 6 * torch.rand(row_count, 1, generator=generator)
    return x, (x[:, 0].sin() + 0.4 * torch.randn(row_count, generator=generator)).clamp_min(0)


def make_model(x, y, copula=None, warp=None, **options):
    likelihood = TransportLikelihood(warp=warp or BoxCox(0.7, 0.5), copula=copula, **options)
    likelihood.noise = 0.2
    return Model(x, y, likelihood)


@torch.no_grad()
def compute_censored_conditional(model, x, y, is_censored, df=None):
    """Return the observed rows' log density, and the censored rows' conditional center, scale and df."""
    prior = model.forward(x)
    latent, log_derivatives = model.likelihood.warp.to_latent_and_log_derivative(y)
    matrix = (prior.covariance_matrix + model.likelihood.noise * torch.eye(len(y))).numpy()
    mean = prior.mean.numpy()
    latent = latent.numpy()
    censored = is_censored.numpy()
    observed_covariance = matrix[~censored][:, ~censored]
    cross_covariance = matrix[censored][:, ~censored]
    residual = (latent - mean)[~censored]
    distribution = (
        stats.multivariate_normal(cov=observed_covariance)
        if df is None
        else stats.multivariate_t(shape=observed_covariance, df=df)
    )
    scale = matrix[censored][:, censored] - cross_covariance @ np.linalg.solve(
        observed_covariance, cross_covariance.T
    )
    if df is not None:
        scale = (
            scale
            * (df + residual @ np.linalg.solve(observed_covariance, residual))
            / (df + len(observed_covariance))
        )
        df = df + len(observed_covariance)
    center = mean[censored] + cross_covariance @ np.linalg.solve(observed_covariance, residual)
    return distribution.logpdf(residual) + log_derivatives[~is_censored].sum().item(), center, scale, df


def compute_exact_evidence(model, x, y, side, df=None):
    log_density, center, scale, df = compute_censored_conditional(model, x, y, side != 0, df)
    sign = side[side != 0].numpy()
    upper_limits = sign * (center - model.likelihood.warp.to_latent(y)[side != 0].detach().numpy())
    scale = scale * np.outer(sign, sign)
    if df is None:
        return log_density + math.log(stats.multivariate_normal(cov=scale, seed=0).cdf(upper_limits))
    return log_density + math.log(stats.multivariate_t(shape=scale, df=df).cdf(upper_limits, random_state=0))


def compute_evidence(model):
    return compute_objective(model).item() * model.train_targets.numel()


def test_evidence_matches_orthant_probability():
    x, y = make_censored_data()
    model = make_model(x, y)
    assert compute_evidence(model) == pytest.approx(
        compute_exact_evidence(model, x, y, -(y == 0).double()), abs=0.03
    )
    mirrored = make_model(x, -y, warp=Reflected(BoxCox(0.7, 0.5)))
    assert compute_evidence(mirrored) == pytest.approx(compute_evidence(model), abs=1e-9)


def test_evidence_with_two_closed_bounds_matches_orthant_probability():
    x, y = make_censored_data()
    y = y.clamp_max(0.6)
    model = make_model(x, y, warp=Logit(0.0, 0.6, 0.2))
    side = (y == 0.6).double() - (y == 0).double()
    assert side.max() == 1
    assert compute_evidence(model) == pytest.approx(compute_exact_evidence(model, x, y, side), abs=0.03)


def test_evidence_of_one_censored_row_is_exact_in_far_tail():
    x = torch.linspace(0, 1, 6).unsqueeze(-1)
    y = torch.tensor([40.0, 41, 0, 42, 41, 40])
    model = make_model(x, y, censor=True)
    log_density, center, scale, _ = compute_censored_conditional(model, x, y, y == 0)
    log_tail_probability = stats.norm(center, scale**0.5).logcdf(model.latent_targets[2].item()).item()
    assert log_tail_probability < -300
    assert compute_evidence(model) == pytest.approx(log_density + log_tail_probability, rel=1e-9)


@pytest.mark.parametrize("scale", [0.05, 20.0])
def test_student_t_evidence_is_tight_lower_bound(scale):
    x, y = make_censored_data()
    model = make_model(x, scale * y, StudentT(4.5))
    assert (
        0
        < compute_exact_evidence(model, x, scale * y, -(y == 0).double(), 4.5) - compute_evidence(model)
        < 0.3
    )
    scale_mixture_model = make_model(x, scale * y, ScaleMixture(InverseGammaMixing(4.5)))
    assert compute_evidence(scale_mixture_model) == pytest.approx(compute_evidence(model), abs=1e-6)


@pytest.mark.parametrize(("df", "scale"), [(None, 1.0), (4.5, 8.0)])
def test_predictions_agree_with_rejection_sampling(df, scale):
    x, y = make_censored_data()
    test_x = torch.tensor([[1.0], [3.2], [4.7]])
    model = make_model(x, scale * y, df and StudentT(df))
    values = torch.cat([scale * y, torch.zeros(3)])
    _, center, matrix, df = compute_censored_conditional(
        model, torch.cat([x, test_x]), values, values == 0, df
    )
    samples = stats.multivariate_t(center, matrix, df=df or np.inf).rvs(400_000, random_state=0)
    latent_bound = model.latent_targets.min().item()
    samples = samples[(samples[:, :-3] <= latent_bound).all(1), -3:]
    prediction = predict(model, test_x)
    assert_close(prediction.cdf(0.0), (samples <= latent_bound).mean(0), 0.015)
    assert_close(prediction.latent_loc, np.median(samples, 0), 0.04 * samples.std(0).max())
    stddev = prediction.latent_scale * prediction.mixing.mean(y).sqrt()
    assert_close(stddev / torch.tensor(samples.std(0)), np.ones(3), 0.04)
    assert_close(prediction.marginal_log_prob(0.0), prediction.cdf(0.0).log())


@pytest.mark.parametrize(
    ("copula", "kernel", "loss"),
    [
        (None, None, gpytorch.mlls.ExactMarginalLogLikelihood),
        (StudentT(4.0), MaternKernel() + LinearKernel(), gpytorch.mlls.ExactMarginalLogLikelihood),
        (None, ScaleKernel(LinearKernel()), gpytorch.mlls.ExactMarginalLogLikelihood),
        (StudentT(4.0), None, TransportLeaveOneOutPseudoLikelihood),
    ],
)
def test_gradients_match_finite_differences(copula, kernel, loss):
    warp = BoxCox(0.7, 0.5, shift_constraint=gpytorch.constraints.GreaterThan(0.1))
    model = Model(*make_censored_data(25), TransportLikelihood(warp=warp, copula=copula), kernel)
    actual = compute_value_and_gradients(model, loss)
    for name, parameter in model.named_parameters():
        values = []
        for step in (1e-3, -2e-3):
            parameter.data += step
            values.append(compute_objective(model, loss).item())
        parameter.data += 1e-3
        assert actual[name].item() == pytest.approx((values[0] - values[1]) / 2e-3, abs=2e-4), name


@pytest.mark.parametrize("copula", [None, StudentT(4.0)])
def test_batched_model_matches_separate_models(copula):
    x, y = make_censored_data(20)
    targets = torch.stack([y, (y - 0.5).clamp_min(0), y + 0.1])
    test_x = torch.rand(3, 1)
    batched_model = make_model(x, targets, copula)
    separate_models = [make_model(x, element_targets, copula) for element_targets in targets]
    assert_close(
        compute_objective(batched_model),
        torch.stack([compute_objective(model) for model in separate_models]),
        1e-7,
    )
    assert_close(
        predict(batched_model, test_x).mean,
        torch.stack([predict(model, test_x).mean for model in separate_models]),
        1e-4,
    )


@pytest.mark.parametrize(
    ("row_count", "zero_count", "censor", "expected"),
    [
        (8, 3, None, False),
        (8, 4, None, True),
        (300, 5, None, False),
        (8, 1, True, True),
        (8, 6, False, False),
    ],
)
def test_censoring_depends_on_tie_count_and_censor_flag(row_count, zero_count, censor, expected):
    x = torch.rand(row_count, 1)
    y = torch.rand(row_count).index_fill(0, torch.arange(zero_count), 0.0)
    prediction = predict(make_model(x, y, censor=censor), x[:2] + 0.1)
    log_mass = prediction.cdf(0.0).log()
    log_density = prediction.marginal_log_prob(1e-12)
    assert_close(prediction.marginal_log_prob(0.0), log_mass if expected else log_density)
    assert_close(
        (-prediction * 3.0)[:1].marginal_log_prob(0.0),
        (log_mass if expected else log_density - math.log(3))[:1],
    )


def test_set_train_data_updates_censoring_unless_it_raises():
    x, y = make_censored_data()
    model = make_model(x, y + 1)
    with pytest.raises(RuntimeError, match="Cannot modify"):
        model.set_train_data(x[1:], y[1:])
    assert not model.likelihood.is_censored
    model.set_train_data(x, y)
    assert compute_evidence(model) == compute_evidence(make_model(x, y))


def test_fantasy_and_leave_one_out_match_rebuilt_models():
    x, y = make_censored_data(20)
    test_x = torch.rand(3, 1) * 6
    model = make_model(x[:15], y[:15])
    predict(model, test_x)
    assert_close(
        predict(model.get_fantasy_model(x[15:], y[15:]), test_x).mean, predict(make_model(x, y), test_x).mean
    )
    keep_masks = [torch.arange(20) != row for row in range(20)]
    refitted_log_probs = [
        predict(make_model(x[keep_mask], y[keep_mask]), x[~keep_mask]).log_prob(y[~keep_mask] + 0.3)
        for keep_mask in keep_masks
    ]
    assert_close(make_model(x, y).leave_one_out().log_prob(y + 0.3), torch.stack(refitted_log_probs), 0.05)


def test_censoring_is_consistent_for_known_noise_tasks_and_series():
    x, y = make_censored_data()
    expected = compute_evidence(make_model(x, y))
    known_noise_model = Model(
        x, y, FixedNoiseTransportLikelihood(torch.full([14], 0.2), warp=BoxCox(1.0, 0.5))
    )
    assert compute_evidence(known_noise_model) == pytest.approx(
        compute_evidence(make_model(x, y, warp=BoxCox(1.0, 0.5))), abs=1e-6
    )
    known_noise_model.likelihood.warp.power = 0.7
    half_width = 2.5 * math.sqrt(0.2)
    lower = (y - half_width).clamp_min(0)
    upper = y + half_width
    mean_derivative = ((upper + 0.5) ** 0.7 - (lower + 0.5) ** 0.7) / 0.7 / (upper - lower)
    assert_close(
        known_noise_model.likelihood(known_noise_model(x)).compute_latent_observations(y).noise.diagonal(),
        0.2 * mean_derivative**2,
    )

    likelihood = MultitaskTransportLikelihood(2, warp=BoxCox(0.7, 0.5, batch_shape=[2]), has_task_noise=False)
    kernel = MultitaskKernel(MaternKernel(), 2)
    likelihood.noise = 0.2
    kernel.task_covar_module.covar_factor.data.zero_()
    kernel.task_covar_module.var = torch.full([2], math.log(2))
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ZeroMean(), 2)
    tasks = Model(x, torch.stack([y, y + 1], -1), likelihood, kernel, mean)
    assert compute_evidence(tasks) == pytest.approx(
        expected + compute_evidence(make_model(x, y + 1)), abs=1e-6
    )

    class Series(MeanAndKernelMixin, TransportSeriesGP):
        pass

    series = Series([x, x[:9]], [y, y[:9]], make_model(x, y).likelihood)
    assert compute_evidence(series) == pytest.approx(
        expected + compute_evidence(make_model(x[:9], y[:9], censor=True)), abs=1e-6
    )
    group = ArchimedeanProcess([x], [y], TransportLikelihood(warp=BoxCox(), copula=Clayton())).eval()(x[:1])
    assert_close(group.marginal_log_prob(0.0), group.log_prob(torch.zeros(1))[None])


def test_censoring_uses_only_solver_interface_with_few_sweeps():
    class DiagonalSolver(Solver):
        calls = []  # noqa: RUF012
        condition = None

        def compute_quadratic_and_logdet(self, noise, residual):
            variance = 1 + noise.diagonal()
            return (residual.square() / variance).sum(), variance.log().sum()

        def compute_leave_one_out(self, noise, residual):
            self.calls.append(None)
            return residual / (1 + noise.diagonal()), 1 / (1 + noise.diagonal())

    y = make_censored_data(100_000)[1]
    prior = MultivariateNormal(torch.zeros_like(y), MaternKernel()(torch.zeros_like(y)))
    prior = attach_context(prior, PriorContext(DiagonalSolver(prior.lazy_covariance_matrix)))
    likelihood = TransportLikelihood(warp=BoxCox(1.0, 1.0), censor=True)
    distribution = stats.norm(0, (1 + likelihood.noise.item()) ** 0.5)
    expected = np.where(y == 0, distribution.logcdf(0), distribution.logpdf(y)).sum()
    assert likelihood(prior).log_prob(y).item() == pytest.approx(expected, rel=1e-9)
    assert len(DiagonalSolver.calls) <= 3


def test_expected_log_prob_of_censored_target_matches_quadrature():
    likelihood = TransportLikelihood(warp=BoxCox(1.0, 1.0), censor=True)
    latent = MultivariateNormal(torch.tensor([0.4, 0.4]), 0.5 * torch.eye(2))
    noise = likelihood.noise.item() ** 0.5
    distribution = stats.norm(0.4, 0.5**0.5)
    expected = [
        integrate.quad(lambda f, score=score: distribution.pdf(f) * score(f), -9, 9)[0]
        for score in (lambda f: stats.norm.logcdf(0, f, noise), lambda f: stats.norm.logpdf(1, f, noise))
    ]
    assert_close(likelihood.expected_log_prob(torch.tensor([0.0, 1.0]), latent), np.array(expected), 1e-6)


def test_fit_recovers_clipped_noise_free_function_in_float32():
    torch.set_default_dtype(torch.float32)
    x = torch.linspace(0, 6, 40)
    test_x = torch.linspace(0.1, 5.9, 30)
    model = Model(x, x.sin().clamp_min(0), TransportLikelihood(warp=BoxCox(1.0).requires_grad_(False)))
    fit(model, starts=1, tolerance=1e-2)
    assert_close(predict(model, test_x).median, test_x.sin().clamp_min(0), 0.01)


def test_a_training_loop_learns_the_probability_of_zero():
    x, y = make_censored_data(80)
    test_x = torch.linspace(0.5, 5.5, 50)
    model = Model(x, y, TransportLikelihood(warp=BoxCox()))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.15)
    for _ in range(40):
        optimizer.zero_grad()
        (-compute_objective(model)).backward()
        optimizer.step()
    true_probability = torch.tensor(stats.norm.cdf(0, test_x.sin(), 0.4))
    averaged = average(model, method="laplace", members=8)
    mixture = averaged.likelihood(averaged(test_x))
    for prediction in (predict(model, test_x), mixture):
        assert (prediction.cdf(0.0) - true_probability).abs().mean() < 0.06
    assert_close(mixture.marginal_log_prob(0.0), mixture.cdf(0.0).log())
    assert_close(mixture.cdf(mixture.quantile(0.7)), mixture.cdf(0.0).clamp_min(0.7), 1e-7)


def test_joint_log_prob_uses_point_mass_at_bound():
    x, y = make_censored_data()
    model = make_model(x, y)
    prediction = predict(model, x[:1] + 3)
    assert_close(prediction.log_prob(torch.zeros(1)), prediction.cdf(0.0).log()[0])
    with gpytorch.settings.prior_mode(True):
        scores = predict(model, x).log_prob(torch.stack([y, y + 1]))
    assert_close(scores, np.array([compute_evidence(model), compute_evidence(make_model(x, y + 1))]), 1e-7)


@pytest.mark.parametrize("copula", [None, StudentT(4.0)])
@pytest.mark.parametrize("model_class", [NeighborModel, SparseModel])
def test_approximate_solvers_match_exact_model_at_low_noise(model_class, copula):
    x = 3 * torch.rand(250, 2)
    test_x = 3 * torch.rand(40, 2)
    y = ((2 * x[:, 0]).sin() * x[:, 1].cos() + 0.05 * torch.randn(250)).clamp_min(0)
    likelihood = TransportLikelihood(warp=BoxCox(1.0, 1.0), copula=copula)
    likelihood.noise = 0.05**2
    exact = Model(x, y, likelihood)
    approximate = model_class(x, y, likelihood)
    assert_close(compute_value_and_gradients(approximate), compute_value_and_gradients(exact), 0.03)
    expected = predict(exact, test_x)
    actual = predict(approximate, test_x)
    assert_close(actual.cdf(0.0), expected.cdf(0.0), 0.06)
    assert_close(actual.mixing.mean(y), expected.mixing.mean(y), 0.03)


def test_no_tensor_is_created_on_default_device():
    model = make_model(*make_censored_data(), StudentT(4.0))
    test_x = torch.rand(3, 1)
    expected = compute_value_and_gradients(model), predict(model, test_x).marginal_log_prob(0.0)
    with torch.device("meta"):
        assert_close(
            (compute_value_and_gradients(model), predict(model, test_x).marginal_log_prob(0.0)), expected
        )
