"""Without a warp and a copula, values and gradients equal GPyTorch's. With them, every kernel works."""

import copy

import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods, means
from gpytorch.priors import GammaPrior
from support.helpers import (
    Model,
    UpstreamModel,
    assert_close,
    compute_model_log_density,
    compute_objective,
    compute_value_and_gradients,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLeaveOneOutPseudoLikelihood,
    TransportLikelihood,
)

KERNELS = {
    "rbf": lambda: kernels.ScaleKernel(kernels.RBFKernel(lengthscale_prior=GammaPrior(3.0, 6.0))),
    "matern": lambda: kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=2)),
    "matern_12": lambda: kernels.MaternKernel(0.5, active_dims=[0]) + kernels.ConstantKernel(),
    "spectral": lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=2),
    "spectral_delta": lambda: kernels.SpectralDeltaKernel(2, num_deltas=8),
    "product": lambda: (
        kernels.RQKernel() * kernels.PeriodicKernel(active_dims=[0]) * kernels.CosineKernel(active_dims=[1])
    ),
    "polynomial": lambda: kernels.PolynomialKernel(2) + kernels.PiecewisePolynomialKernel(),
    "linear": lambda: kernels.ScaleKernel(kernels.LinearKernel()),
    "rff": lambda: kernels.ScaleKernel(kernels.RFFKernel(6, num_dims=2)),
    "rff_wide": lambda: kernels.ScaleKernel(kernels.RFFKernel(400, num_dims=2)),
    "kiss": lambda: kernels.ScaleKernel(
        kernels.GridInterpolationKernel(kernels.RBFKernel(), 10, grid_bounds=[(-1, 3)] * 2)
    ),
    "arc": lambda: kernels.ArcKernel(kernels.RBFKernel(), ard_num_dims=2),
    "index": lambda: kernels.RBFKernel(active_dims=[0]) * kernels.IndexKernel(2, active_dims=[1]),
}


def make_model_pair(x, y, transport_likelihood, upstream_likelihood, kernel=None, mean=None):
    """Create a transport model and a GPyTorch model with the same random parameters."""
    model = Model(x, y, transport_likelihood, kernel, mean)
    upstream_model = UpstreamModel(x, y, upstream_likelihood, copy.deepcopy(kernel), copy.deepcopy(mean))
    for parameter in upstream_model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.load_state_dict(upstream_model.state_dict())
    return model, upstream_model


def compute_prediction_results(model, x, y, **noise):
    x = x.clone().requires_grad_()
    model.eval()
    noise_free = model(x)
    noisy = model.likelihood(noise_free, **noise)
    values = [noise_free.mean, noise_free.variance, noisy.covariance_matrix, noisy.log_prob(y)]
    base_samples = torch.linspace(-1, 1, noisy.mean.numel()).view(noisy.mean.shape)
    values.append(noisy.rsample(base_samples=base_samples))
    gradients = torch.autograd.grad(sum(value.sum() for value in values), x)
    return [*values, *gradients, *noisy.confidence_region()]


@pytest.mark.parametrize("make_kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("row_count", [25, 520])
def test_each_kernel_equals_gpytorch(make_kernel, row_count):
    model, upstream_model = make_model_pair(
        *make_positive_data(row_count), TransportLikelihood(), likelihoods.GaussianLikelihood(), make_kernel()
    )
    # On the diagonal of Matern 1/2, GPyTorch takes the square root of a rounding error, and keeps 8 digits.
    tolerance = 1e-6 if make_kernel is KERNELS["matern_12"] else 1e-9
    assert_close(compute_value_and_gradients(model), compute_value_and_gradients(upstream_model), tolerance)
    test_data = make_positive_data(row_count + 1)
    assert_close(
        compute_prediction_results(model, *test_data),
        compute_prediction_results(upstream_model, *test_data),
        10 * tolerance,
    )


@pytest.mark.parametrize("make_kernel", KERNELS.values(), ids=KERNELS)
def test_each_kernel_matches_the_dense_density_with_warp_and_copula(make_kernel):
    x, y = make_positive_data(26)
    model = Model(x[:22], y[:22], make_warped_t_likelihood(), make_kernel(), means.LinearMean(2))
    log_prior = sum(
        prior.log_prob(getter(module)).sum() for _, module, prior, getter, _ in model.named_priors()
    )
    assert_close(
        compute_objective(model) * 22 - log_prior, compute_model_log_density(model, x[:22], y[:22]), 1e-7
    )
    expected = compute_model_log_density(model, x, y) - compute_model_log_density(model, x[:22], y[:22])
    assert_close(predict(model, x[22:]).log_prob(y[22:]), expected, 1e-7)


@pytest.mark.parametrize("row_count", [15, 200])
def test_batches_equal_gpytorch(row_count):
    batch = torch.Size([2])
    options = {"batch_shape": batch, "noise_prior": GammaPrior(2.0, 1.0)}
    kernel = kernels.ScaleKernel(kernels.MaternKernel(batch_shape=batch), batch_shape=batch)
    likelihood_pair = TransportLikelihood(**options), likelihoods.GaussianLikelihood(**options)
    model, upstream_model = make_model_pair(
        *make_positive_data(row_count, batch=batch),
        *likelihood_pair,
        kernel,
        means.ConstantMean(batch_shape=batch),
    )
    assert_close(compute_value_and_gradients(model), compute_value_and_gradients(upstream_model))
    test_data = make_positive_data(row_count + 1, batch=[3, 2])
    assert_close(
        compute_prediction_results(model, *test_data), compute_prediction_results(upstream_model, *test_data)
    )


@pytest.mark.parametrize("learn_additional_noise", [False, True])
def test_fixed_noise_equals_gpytorch(learn_additional_noise):
    noise = torch.rand(20) + 0.01
    likelihood_pair = (
        FixedNoiseTransportLikelihood(noise, learn_additional_noise),
        likelihoods.FixedNoiseGaussianLikelihood(noise, learn_additional_noise),
    )
    model, upstream_model = make_model_pair(*make_positive_data(20), *likelihood_pair)
    assert_close(compute_value_and_gradients(model), compute_value_and_gradients(upstream_model))
    test_data = make_positive_data(5)
    noise_keywords = {} if learn_additional_noise else {"noise": torch.rand(5)}
    assert_close(
        compute_prediction_results(model, *test_data, **noise_keywords),
        compute_prediction_results(upstream_model, *test_data, **noise_keywords),
    )


@pytest.mark.parametrize("options", [{}, {"rank": 1}, {"has_task_noise": False}, {"has_global_noise": False}])
@pytest.mark.parametrize(
    "kernel",
    [
        lambda: kernels.MultitaskKernel(kernels.RBFKernel(), 3),
        lambda: kernels.LCMKernel([kernels.RBFKernel(), kernels.MaternKernel()], 3),
    ],
)
def test_multitask_equals_gpytorch(options, kernel):
    likelihood_pair = (
        MultitaskTransportLikelihood(3, **options),
        likelihoods.MultitaskGaussianLikelihood(3, **options),
    )
    model, upstream_model = make_model_pair(
        torch.rand(9, 2) * 5,
        torch.randn(9, 3),
        *likelihood_pair,
        kernel(),
        means.MultitaskMean(means.ConstantMean(), 3),
    )
    assert_close(compute_value_and_gradients(model), compute_value_and_gradients(upstream_model))
    test_data = torch.rand(4, 2), torch.randn(4, 3)
    assert_close(
        compute_prediction_results(model, *test_data), compute_prediction_results(upstream_model, *test_data)
    )


def test_leave_one_out_equals_gpytorch():
    model, upstream_model = make_model_pair(
        *make_positive_data(), TransportLikelihood(), likelihoods.GaussianLikelihood(), KERNELS["rbf"]()
    )
    expected = compute_value_and_gradients(upstream_model, gpytorch.mlls.LeaveOneOutPseudoLikelihood)
    assert_close(compute_value_and_gradients(model, TransportLeaveOneOutPseudoLikelihood), expected)
    assert_close(compute_value_and_gradients(model, gpytorch.mlls.LeaveOneOutPseudoLikelihood), expected)


def test_gradients_of_predictions_to_hyperparameters_equal_gpytorch():
    models = make_model_pair(*make_positive_data(), TransportLikelihood(), likelihoods.GaussianLikelihood())
    x = torch.rand(3, 2)
    gradients = []
    for model in models:
        with gpytorch.settings.detach_test_caches(False):
            prediction = predict(model, x)
        gradients.append(
            torch.autograd.grad((prediction.mean + prediction.variance).sum(), list(model.parameters()))
        )
    assert_close(*gradients)


def test_likelihood_without_warp_or_copula_works_in_a_gpytorch_model():
    x, y = make_positive_data()
    test_data = make_positive_data(4)
    models = UpstreamModel(x, y, TransportLikelihood()), UpstreamModel(x, y, likelihoods.GaussianLikelihood())
    assert_close(*map(compute_value_and_gradients, models))
    assert_close(*(compute_prediction_results(model, *test_data) for model in models))
