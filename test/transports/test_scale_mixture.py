"""Elliptical processes with an arbitrary mixing distribution."""

import math

import numpy as np
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from scipy import integrate, stats
from support.bo_helpers import fit_surrogate, make_skewed_data
from support.helpers import (
    InverseGammaMixing,
    LogNormalMixing,
    Model,
    assert_close,
    compute_value_and_gradients,
    make_positive_data,
    predict,
)
from torch import distributions

from gpytorch_transport import TransportLikelihood, average, fit
from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.transports import BoxCox, Log, ScaleMixture, StudentT


class UnknownTailDistribution(distributions.LogNormal):
    """A distribution whose class has no known tail index."""


def make_equivalent_models(row_count, batch_shape=(), df=4.5):
    """Return the same Student-t model with a ScaleMixture copula and with a StudentT copula."""
    x, y = make_positive_data(row_count, batch=batch_shape)
    copulas = [ScaleMixture(InverseGammaMixing(df, batch_shape)), StudentT(df)]
    return [Model(x, y, TransportLikelihood(warp=BoxCox(0.4, 0.5), copula=copula)) for copula in copulas]


@pytest.mark.parametrize(("row_count", "batch_shape"), [(3, ()), (40, ()), (4, (2,))])
def test_inverse_gamma_mixing_matches_student_t(row_count, batch_shape):
    models = make_equivalent_models(row_count, batch_shape)
    test_x = torch.rand(3, 2)
    actual, expected = map(compute_value_and_gradients, models)
    assert_close({name: actual[name] for name in expected}, expected)

    def compute_outputs(model):
        prediction = predict(model, test_x)
        y = torch.tensor([0.1, 1.0, 300.0])
        return [
            prediction.cdf(y),
            prediction.marginal_log_prob(y),
            prediction.log_prob(y),
            prediction.quantile([1e-6, 0.3, 0.99]),
            prediction.mean,
            prediction.variance,
            prediction.log_expected_improvement(9.0),
            prediction[..., 1:].median,
            model.leave_one_out().cdf(1.0),
        ]

    assert_close(*map(compute_outputs, models), 1e-6)
    base_samples = torch.randn(5, *batch_shape, 4)
    assert_close(*(predict(model, test_x).sample(base_samples=base_samples) for model in models), 1e-3)


def test_mixing_parameter_gradients_match_finite_differences():
    mixing = InverseGammaMixing()
    z = torch.tensor([-3.0, 0.4])

    def compute_outputs():
        posterior = ScaleMixture(mixing).get_mixing().condition(torch.tensor(7.0), 3)
        return torch.cat(
            [
                posterior.cdf(z),
                posterior.quantile(z.sigmoid()),
                posterior.log_density(z * z, 2),
                posterior.mean(z)[None],
            ]
        )

    gradients = torch.stack(
        [torch.autograd.grad(value, mixing.df, retain_graph=True)[0] for value in compute_outputs()]
    )
    with torch.no_grad():
        mixing.df += 1e-4
        upper_outputs = compute_outputs()
        mixing.df -= 2e-4
        assert_close(gradients, (upper_outputs - compute_outputs()) / 2e-4, 1e-6)


@pytest.mark.parametrize(
    ("make_distribution", "components"),
    [
        (lambda: distributions.Gamma(0.7, 2.0), [stats.gamma(0.7, scale=0.5)]),
        (lambda: distributions.Uniform(0.5, 3.0), [stats.uniform(0.5, 2.5)]),
        (lambda: distributions.Pareto(0.5, 1.5), [stats.pareto(1.5, scale=0.5)]),
        (
            lambda: distributions.MixtureSameFamily(
                distributions.Categorical(torch.ones(2)),
                distributions.LogNormal(torch.tensor([0.0, 4.0]), 0.01),
            ),
            [stats.lognorm(0.01), stats.lognorm(0.01, scale=math.exp(4))],
        ),
    ],
    ids=["gamma", "uniform", "pareto", "bimodal"],
)
def test_density_cdf_and_samples_match_scipy(make_distribution, components):
    def compute_expectation(function):
        integrals = [
            integrate.quad(lambda p, component=component: function(component.ppf(p)), 0, 1, epsabs=1e-11)[0]
            for component in components
        ]
        return np.mean(integrals)

    def compute_reference_cdf(v):
        return np.mean([component.cdf(v) for component in components], axis=0)

    mixing = ScaleMixture(make_distribution()).get_mixing()
    z = torch.tensor(1.7)
    assert_close(
        mixing.log_density(z * z, 1).exp(),
        compute_expectation(lambda v: math.exp(-(1.7**2) / 2 / v) / (2 * math.pi * v) ** 0.5),
        1e-7,
    )
    assert_close(mixing.cdf(z), compute_expectation(lambda v: (1 + math.erf(1.7 / (2 * v) ** 0.5)) / 2), 1e-7)
    samples = mixing.rsample(torch.Size([4000]), z).numpy()
    assert stats.kstest(samples, compute_reference_cdf).pvalue > 1e-3


def test_tail_index_determines_existence_of_moments():
    x, y = make_positive_data(2)

    def make_prediction(warp, *args):
        return predict(Model(x, y, TransportLikelihood(warp=warp, copula=ScaleMixture(*args))), x[:1] + 1)

    with pytest.warns(RuntimeWarning, match="not finite"):
        assert make_prediction(Log(), LogNormalMixing()).mean == math.inf
    assert make_prediction(Log(), distributions.Uniform(0.5, 2.0)).mean.isfinite()
    with pytest.raises(NotImplementedError, match="exponential warp"):
        make_prediction(Log(), distributions.Gamma(50.0, 50.0)).mean.item()
    unknown_tail_prediction = make_prediction(BoxCox(), UnknownTailDistribution(0.0, 0.7))
    assert unknown_tail_prediction.quantile(0.9).isfinite()
    for compute_moment in (
        lambda: unknown_tail_prediction.mean,
        lambda: unknown_tail_prediction.log_expected_improvement(1.0),
    ):
        with pytest.raises(NotImplementedError, match="tail_index"):
            compute_moment()
    assert_close(
        make_prediction(BoxCox(), UnknownTailDistribution(0.0, 0.7), math.inf).mean,
        make_prediction(BoxCox(), LogNormalMixing()).mean,
    )


@pytest.mark.parametrize(
    "distribution",
    [distributions.Normal(1.0, 1.0), distributions.Poisson(3.0), distributions.Uniform(-1.0, 1.0)],
    ids=str,
)
def test_discrete_or_negative_mixing_distribution_raises(distribution):
    with pytest.raises(ValueError, match="continuous distribution of one positive number"):
        ScaleMixture(distribution)


def test_float32_and_unbounded_distributions_are_normalized():
    one = torch.ones((), dtype=torch.float32)
    for distribution in (
        distributions.Gamma(1e6 * one, 1e6),
        distributions.Uniform(0.3 * one, 1.7),
        distributions.GeneralizedPareto(0.0, 1.0, 0.4),
    ):
        assert_close(ScaleMixture(distribution).get_mixing().cdf(torch.tensor(-1e-12)), 0.5, 1e-7)


def test_upper_quantile_has_positive_gradient_in_mixing_scale():
    mixing = LogNormalMixing()
    quantile = ScaleMixture(mixing).get_mixing().quantile(torch.tensor(0.99))
    assert torch.autograd.grad(quantile, mixing.log_tau)[0] > 0


def test_fit_and_average_support_scale_mixture():
    model = Model(
        *make_positive_data(10), TransportLikelihood(warp=BoxCox(), copula=ScaleMixture(LogNormalMixing()))
    )
    initial_objective = compute_value_and_gradients(model)["value"]
    assert fit(model, starts=2, max_steps=5).objective > initial_objective
    averaged = average(model, members=3, method="laplace")
    assert model.likelihood(averaged(torch.rand(2, 2))).median.isfinite().all()


@pytest.mark.filterwarnings("ignore::botorch.exceptions.OptimizationWarning")
def test_surrogate_with_inverse_gamma_mixing_matches_student_t():
    x, y = make_skewed_data(m=2)
    test_x = torch.rand(3, 1, 2)
    mixture_model = SingleTaskTransportGP(x, y, copula=ScaleMixture(InverseGammaMixing()))
    models = [mixture_model, SingleTaskTransportGP(x, y, copula=StudentT(4.5))]
    assert_close(*(model.posterior(test_x).quantile(torch.tensor(0.9)) for model in models), 1e-7)
    assert_close(*(LogExpectedImprovement(model.subset_output([1]), 12.0)(test_x) for model in models), 1e-7)
    fitted_model = fit_surrogate(mixture_model, optimizer_kwargs={"options": {"maxiter": 2}})
    assert (fitted_model.likelihood.copula.law.df != 4.5).all()
