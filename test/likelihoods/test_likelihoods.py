"""Known noise, multitask likelihoods, and the overrides of GPyTorch's Gaussian likelihood methods."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels, means
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.utils.warnings import GPInputWarning, NumericalWarning
from scipy import stats
from support.helpers import (
    Model,
    apply_box_cox,
    assert_close,
    compute_dense_log_density,
    compute_objective,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLikelihood,
)
from gpytorch_transport.transports import Affine, BoxCox, Log, StudentT


def make_known_noise_model(row_count=10, learns_noise=False):
    x, y = make_positive_data(row_count)
    noise = 0.05 + torch.rand(row_count)
    return Model(
        x, y, FixedNoiseTransportLikelihood(noise, learns_noise, warp=BoxCox(0.4, 0.5), copula=StudentT(4.5))
    ), noise


def compute_latent_noise(noise, y):
    return noise * apply_box_cox(y)[1].exp() ** 2 * 2.5 / 4.5


@pytest.mark.parametrize("learns_noise", [False, True])
def test_known_noise_is_in_data_units(learns_noise):
    model, noise = make_known_noise_model(learns_noise=learns_noise)
    (x,) = model.train_inputs
    y = model.train_targets
    learned_noise = model.likelihood.second_noise
    matrix = model.covar_module(x).to_dense() + torch.diag(compute_latent_noise(noise, y) + learned_noise)
    assert_close(compute_objective(model) * 10, compute_dense_log_density(torch.zeros(10), matrix, y))
    assert torch.autograd.gradcheck(lambda *_: compute_objective(model), tuple(model.parameters()))
    signal = predict(model, torch.rand(3, 2), noise=False)
    new_noise = torch.rand(3)
    added_variance = model.likelihood(signal, noise=new_noise).latent_scale ** 2 - signal.latent_scale**2
    assert_close(added_variance, compute_latent_noise(new_noise, signal.median) + learned_noise)


@pytest.mark.parametrize("data_scale", [1e-9, 1e9])
def test_known_noise_predictions_are_scale_equivariant(data_scale):
    x, y = make_positive_data()
    noise = 0.01 + torch.rand(20) / 10
    test_x = torch.rand(3, 2)
    quantiles = []
    for factor in (1.0, data_scale):
        model = Model(
            x, y * factor, FixedNoiseTransportLikelihood(noise * factor**2, warp=Log(), copula=StudentT())
        )
        model.mean_module.constant = np.log(factor)
        prediction = model.likelihood(predict(model, test_x, noise=False), noise=noise[:3] * factor**2)
        quantiles.append(prediction.quantile(0.9) / factor)
    assert_close(*quantiles)


def test_fantasy_model_appends_known_noise():
    model, noise = make_known_noise_model()
    (x,) = model.train_inputs
    y = model.train_targets
    test_x = torch.rand(3, 2)
    expected = predict(model, test_x, noise=False).quantile(0.9)
    model.likelihood.noise = noise[:6]
    model.set_train_data(x[:6], y[:6], strict=False)
    model(test_x)
    assert_close(model.get_fantasy_model(x[6:], y[6:], noise=noise[6:])(test_x).quantile(0.9), expected)
    assert len(model.likelihood.noise) == 6
    with pytest.raises(RuntimeError, match="Pass noise="):
        model.get_fantasy_model(x[6:], y[6:])


def test_missing_or_tiny_known_noise_warns():
    model, _ = make_known_noise_model()
    with pytest.warns(GPInputWarning, match="Pass noise="):
        predict(model, torch.rand(3, 2))
    model.likelihood.noise = torch.zeros(10)
    with pytest.warns(NumericalWarning, match="rounded up"):
        assert compute_objective(model).isfinite()


def test_known_noise_raises_with_infinite_copula_variance():
    with pytest.raises(ValueError, match="df above 2"):
        compute_objective(
            Model(*make_positive_data(), FixedNoiseTransportLikelihood(torch.ones(20), copula=StudentT(2.0)))
        )


def make_multitask_model(x, y, warp, batch=(), **options):
    batch = torch.Size(batch)
    likelihood = MultitaskTransportLikelihood(
        2, batch_shape=batch, warp=warp, copula=StudentT(4.5), **options
    )
    kernel = kernels.MultitaskKernel(kernels.RBFKernel(), 2)
    return Model(x, y, likelihood, kernel, means.MultitaskMean(means.ConstantMean(), 2))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("powers", [[0.4], [0.2, 0.9]])
def test_shared_and_per_task_warps_match_dense_density(powers, rank):
    x = torch.rand(9, 2)
    y = torch.rand(9, 2) * 3
    powers = torch.tensor(powers)
    warp = BoxCox(powers, 0.5, batch_shape=[2]) if len(powers) == 2 else BoxCox(0.4, 0.5)
    model = make_multitask_model(x[:6], y[:6], warp, rank=rank)
    likelihood = model.likelihood
    noise = (
        likelihood.task_noise_covar if rank else likelihood.task_noises.diag()
    ) + likelihood.noise * torch.eye(2)

    def compute_log_density(row_count):
        matrix = model.covar_module(x[:row_count]).to_dense() + torch.kron(torch.eye(row_count), noise)
        return compute_dense_log_density(
            torch.zeros(row_count, 2), matrix, y[:row_count], power=powers.expand(row_count, 2).flatten()
        )

    assert_close(compute_objective(model) * 12, compute_log_density(6))
    prediction = predict(model, x[6:])
    assert_close(prediction.log_prob(y[6:]), compute_log_density(9) - compute_log_density(6))
    assert_close(
        predict(model.get_fantasy_model(x[6:8], y[6:8]), x[8:]).log_prob(y[8:]),
        compute_log_density(9) - compute_log_density(8),
    )
    assert_close(prediction.sample([200_000]).mean(0), prediction.mean, 0.03)
    assert_close(prediction[:, 1].variance, prediction.variance[:, 1], 1e-7)
    assert_close(prediction.covariance_matrix.diagonal(), prediction.variance.flatten())
    assert model.leave_one_out().median.shape == (6, 2)


def test_batch_dimension_is_distinct_from_task_dimension():
    x = torch.rand(2, 6, 1)
    y = torch.rand(2, 6, 2)
    test_x = torch.rand(3, 1)
    batched_model = make_multitask_model(x, y, BoxCox(torch.tensor([0.3, 0.9]), batch_shape=[2]), batch=[2])
    single_model = make_multitask_model(x[1], y[1], BoxCox(0.9))
    single_model.covar_module = batched_model.covar_module
    assert_close(compute_objective(batched_model)[1], compute_objective(single_model))
    assert_close(
        predict(batched_model, test_x).quantile(0.01)[1], predict(single_model, test_x).quantile(0.01)
    )


def test_shift_is_initialized_per_task():
    model = make_multitask_model(
        torch.rand(2, 1), torch.tensor([[0.0, 5.0], [4.0, 3.0]]), BoxCox(batch_shape=[2])
    )
    assert model.likelihood.warp.shift.tolist() == [[2.0], [0.0]]


def test_non_interleaved_prior_gives_same_density():
    roots = torch.randn(2, 3, 3)
    loc = torch.randn(2, 3)
    y = torch.rand(3, 2)
    tasks = MultivariateNormal(loc, roots @ roots.mT)
    likelihood = MultitaskTransportLikelihood(2, warp=Log())
    non_interleaved = MultitaskMultivariateNormal.from_independent_mvns([tasks[0], tasks[1]])
    assert_close(
        likelihood(non_interleaved).log_prob(y),
        likelihood(MultitaskMultivariateNormal.from_batch_mvn(tasks)).log_prob(y),
    )


@pytest.fixture
def latent():
    return MultivariateNormal(torch.tensor([0.3, -0.2]), torch.tensor([[0.5, 0.1], [0.1, 0.2]]))


def test_forward_and_expected_log_prob_are_warped(latent):
    likelihood = TransportLikelihood(warp=Log())
    y = torch.tensor([0.7, 2.5])
    noise_stddev = likelihood.noise.sqrt().item()
    assert_close(
        likelihood(latent.mean).log_prob(y), stats.lognorm(noise_stddev, scale=latent.mean.exp()).logpdf(y)
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    values = latent.mean + latent.stddev * torch.tensor(nodes)[:, None]
    assert_close(
        likelihood.expected_log_prob(y, latent),
        weights @ stats.lognorm(noise_stddev, scale=values.exp()).logpdf(y) / weights.sum(),
    )


def test_log_marginal_is_warped_and_heavy_tailed(latent):
    likelihood = make_warped_t_likelihood()
    y = torch.tensor([0.7, 2.5])
    warped, log_derivative = apply_box_cox(y)
    distribution = stats.t(4.5, latent.mean, (latent.variance + likelihood.noise.item()).sqrt())
    assert_close(likelihood.log_marginal(y, latent), distribution.logpdf(warped) + log_derivative.numpy())


def test_pointwise_likelihood_methods_raise_with_student_t_copula(latent):
    likelihood = make_warped_t_likelihood()
    for call in (
        lambda: likelihood(latent.mean),
        lambda: likelihood.expected_log_prob(torch.ones(2), latent),
    ):
        with pytest.raises(NotImplementedError, match="ExactMarginalLogLikelihood"):
            call()


def test_warped_likelihood_raises_on_tensor_in_eval_mode():
    model = Model(*make_positive_data(), TransportLikelihood(warp=Log())).eval()
    with pytest.raises(NotImplementedError, match=r"likelihood\(model\(x\)\).sample"):
        model.likelihood(model(torch.rand(3, 2)).sample())


def test_objective_includes_noise_and_warp_priors():
    x, y = make_positive_data()
    prior = gpytorch.priors.GammaPrior(2.0, 3.0)
    model_without_priors = Model(x, y, TransportLikelihood(warp=Affine(2.0)))
    model = Model(x, y, TransportLikelihood(noise_prior=prior, warp=Affine(2.0, scale_prior=prior)))
    expected = stats.gamma(2, scale=1 / 3).logpdf([2.0, model.likelihood.noise.item()]).sum()
    assert_close((compute_objective(model) - compute_objective(model_without_priors)) * 20, expected)
