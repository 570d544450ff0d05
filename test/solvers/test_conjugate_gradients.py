"""Compare LinearOperator's structured and iterative solvers with dense Cholesky."""

import gpytorch
import pytest
import torch
from gpytorch import kernels, means
from support.helpers import (
    Model,
    assert_close,
    compute_objective,
    compute_value_and_gradients,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import FixedNoiseTransportLikelihood, MultitaskTransportLikelihood, fit, settings
from gpytorch_transport.solvers.conjugate_gradients import ConvergedOperator
from gpytorch_transport.solvers.exact.dispatch import build_solver_operator
from gpytorch_transport.solvers.exact.operator import ExactCholeskyOperator
from gpytorch_transport.transports import BoxCox, StudentT

LIKELIHOOD_OPTIONS = {"warp": BoxCox(0.4, 0.5), "copula": StudentT(4.5)}


@pytest.fixture(autouse=True)
def use_cg_from_800_rows():
    with gpytorch.settings.min_preconditioning_size(800):
        yield


def make_kiss_model(noise=0.05):
    kernel = kernels.GridInterpolationKernel(kernels.MaternKernel(1.5), 100, grid_bounds=[(-0.1, 2.1)])
    model = Model(*make_positive_data(900, d=1), make_warped_t_likelihood(), kernels.ScaleKernel(kernel))
    model.likelihood.noise = noise
    return model


def make_grid_model(has_known_noise):
    axes = [torch.linspace(0, 2, 30)] * 2
    x = gpytorch.utils.grid.create_data_from_grid(axes)
    y = torch.exp(0.7 * torch.sin(3 * x.sum(-1)) + 0.2 * torch.randn(900))
    if has_known_noise:
        likelihood = FixedNoiseTransportLikelihood(0.1 + torch.rand(900), **LIKELIHOOD_OPTIONS)
    else:
        likelihood = make_warped_t_likelihood()
    return Model(x, y, likelihood, kernels.GridKernel(kernels.RBFKernel(), axes))


def make_multitask_model(rank):
    x, y = make_positive_data(420)
    likelihood = MultitaskTransportLikelihood(2, rank=rank, **LIKELIHOOD_OPTIONS)
    kernel = kernels.MultitaskKernel(kernels.MaternKernel(), 2)
    mean = means.MultitaskMean(means.ConstantMean(), 2)
    return Model(x, torch.stack([y, y.sqrt()], -1), likelihood, kernel, mean)


@pytest.mark.parametrize(
    ("make_model", "is_iterative"),
    [
        pytest.param(make_kiss_model, True, id="kiss"),
        pytest.param(lambda: make_grid_model(has_known_noise=False), False, id="grid"),
        pytest.param(lambda: make_grid_model(has_known_noise=True), True, id="grid_with_known_noise"),
        pytest.param(lambda: make_multitask_model(rank=0), False, id="tasks"),
        pytest.param(lambda: make_multitask_model(rank=1), False, id="tasks_with_correlated_noise"),
    ],
)
def test_structured_kernels_match_dense_cholesky(make_model, is_iterative):
    model = make_model()
    x = torch.rand(6, model.train_inputs[0].shape[-1]) * 2
    prior = model(*model.train_inputs)
    noise = model.likelihood(prior).compute_latent_observations(model.train_targets).noise
    matrix = build_solver_operator(prior.lazy_covariance_matrix, noise)
    assert not isinstance(matrix, ExactCholeskyOperator)
    assert isinstance(matrix, ConvergedOperator) == is_iterative

    gradients = compute_value_and_gradients(model)
    quantiles = predict(model, x, noise=False).quantile([0.05, 0.95])
    with settings.solver("cholesky"):
        expected_gradients = compute_value_and_gradients(model)
        expected_quantiles = predict(model, x, noise=False).quantile([0.05, 0.95])
    assert_close(gradients, expected_gradients, 0.02 if is_iterative else 1e-6)
    assert_close(quantiles, expected_quantiles, 1e-4 if is_iterative else 1e-6)


def test_logdet_of_ill_conditioned_matrix_is_unbiased():
    model = Model(*make_positive_data(500), make_warped_t_likelihood(), kernels.MaternKernel(1.5))
    model.likelihood.noise = 3e-4
    with torch.no_grad():
        expected = compute_objective(model)
        with settings.solver("cg"), gpytorch.settings.num_trace_samples(40):
            assert abs(compute_objective(model) - expected) < 0.04


def test_float32_converges_with_small_noise_variance():
    model = make_kiss_model(noise=3e-4)
    x = torch.rand(3, 1)
    with settings.solver("cholesky"):
        expected_objective = compute_objective(model)
        expected_median = predict(model, x).median
    assert_close(compute_objective(model.float()), expected_objective.float(), 0.02)
    assert_close(predict(model, x.float()).median, expected_median.float(), 0.01)


def test_matrix_below_preconditioning_size_is_factorized():
    model = make_kiss_model()
    with gpytorch.settings.min_preconditioning_size(2000):
        # CG would estimate the log determinant from new random probes in each call.
        assert compute_objective(model) == compute_objective(model)


def test_cg_raises_without_convergence():
    model = make_kiss_model(noise=2e-4)
    with settings.solver(max_iterations=20), gpytorch.settings.max_preconditioner_size(0):
        for call in (lambda: compute_objective(model), lambda: predict(model, torch.rand(3))):
            with pytest.raises(RuntimeError, match="did not converge: after 20 iterations"):
                call()


def test_cg_fit_is_reproducible_and_near_exact_optimum():
    x, y = make_positive_data(100)
    models = [Model(x, y, make_warped_t_likelihood()) for _ in range(3)]
    rng_state = torch.get_rng_state()
    with settings.solver("cg"):
        reports = [fit(model, starts=1, max_steps=8) for model in models[:2]]
    assert reports[0].objective == reports[1].objective
    assert torch.equal(rng_state, torch.get_rng_state())
    assert compute_objective(models[0]) > fit(models[2]).objective - 0.03
