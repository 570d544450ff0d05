"""Derivative observations and variational models are either correct under a warp, or raise."""

import gpytorch
import pytest
import torch
from gpytorch import kernels, means, variational
from scipy import stats
from support.helpers import Model, UpstreamModel, assert_close, compute_objective, predict

from gpytorch_transport import MultitaskTransportLikelihood, TransportLikelihood
from gpytorch_transport.transports import Affine, Bend, BoxCox, Chain, Rescale, Spline

DERIVATIVE_KERNELS = {
    "rbf": (kernels.RBFKernelGrad, means.ConstantMeanGrad, 2),
    "matern": (kernels.Matern52KernelGrad, means.ConstantMeanGrad, 2),
    "second_order": (kernels.RBFKernelGradGrad, means.ConstantMeanGradGrad, 3),
}


def make_derivative_data(task_count):
    x = torch.linspace(0, 4, 5)
    return x, torch.stack([50 + 4 * x.sin(), 4 * x.cos(), -4 * x.sin()][:task_count], -1)


@pytest.mark.parametrize("name", DERIVATIVE_KERNELS)
@pytest.mark.parametrize(
    "make_warp",
    [
        lambda task_count: Rescale(50.0, 4.0),
        lambda task_count: [Affine(0.5, -25.0), Rescale(0.0, 2.0)],
        lambda task_count: Rescale(50.0 * (torch.arange(task_count) == 0), 4.0, batch_shape=[task_count]),
    ],
    ids=["rescale", "chain", "per_task"],
)
def test_affine_warp_of_derivatives_follows_the_chain_rule(name, make_warp):
    kernel, mean, task_count = DERIVATIVE_KERNELS[name]
    x, y = make_derivative_data(task_count)
    offset = 50.0 * (torch.arange(task_count) == 0)
    model = Model(
        x, y, MultitaskTransportLikelihood(task_count, warp=make_warp(task_count)), kernel(), mean()
    )
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(task_count)
    reference = UpstreamModel(x, (y - offset) / 4, likelihood, kernel(), mean())
    assert_close(model.latent_targets, reference.train_targets)
    assert_close(compute_objective(model), compute_objective(reference) - torch.tensor(4.0).log())
    actual = predict(model, x + 0.3)
    expected = predict(reference, x + 0.3)
    assert_close([actual.mean, actual.stddev], [4 * expected.mean + offset, 4 * expected.stddev], 1e-7)


@pytest.mark.parametrize(
    ("warp", "error"),
    [(Bend(), NotImplementedError), (Rescale(0.0, torch.tensor([1.0, 2.0]), batch_shape=[2]), ValueError)],
    ids=["nonlinear", "per_task"],
)
def test_nonlinear_or_per_task_scaling_of_derivatives_raises(warp, error):
    x, y = make_derivative_data(2)
    kernel_and_mean = kernels.ScaleKernel(kernels.RBFKernelGrad()), means.ConstantMeanGrad()
    model = Model(x, y, MultitaskTransportLikelihood(2, warp=warp), *kernel_and_mean)
    for call in (lambda: compute_objective(model), lambda: predict(model, x + 1), model.leave_one_out):
        with pytest.raises(error, match="derivative"):
            call()


class VariationalModel(gpytorch.models.ApproximateGP):
    def __init__(self):
        distribution = variational.CholeskyVariationalDistribution(2)
        super().__init__(variational.VariationalStrategy(self, torch.tensor([0.2, 0.8]), distribution))
        self.mean_module = means.ConstantMean()
        self.covar_module = kernels.ScaleKernel(kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


@pytest.mark.parametrize("loss", [gpytorch.mlls.VariationalELBO, gpytorch.mlls.PredictiveLogLikelihood])
@pytest.mark.parametrize(
    "make_options",
    [lambda: {"warp": Bend()}, lambda: {"warp": Chain(Rescale(), Spline())}, lambda: {"drop_outliers": True}],
    ids=["bend", "spline", "drop_outliers"],
)
def test_variational_loss_requires_initialization_from_data(loss, make_options):
    x = torch.rand(20)
    y = torch.exp(5 * x)
    model = VariationalModel()
    likelihood = TransportLikelihood(**make_options())
    with pytest.raises(RuntimeError, match="initialize_from_data"):
        loss(likelihood, model, 20)(model(x), y)
    likelihood.initialize_from_data(x, y)
    restored = TransportLikelihood(warp=make_options().get("warp"))
    restored.load_state_dict(likelihood.state_dict())
    assert_close(loss(restored, model, 20)(model(x), y), loss(likelihood, model, 20)(model(x), y))


def test_variational_model_censors_zeros_in_small_batches():
    x = torch.rand(300)
    y = (0.15 + torch.randn(300)).relu()
    model = VariationalModel()
    likelihood = TransportLikelihood(warp=BoxCox(1.0, 1.0).requires_grad_(False))
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, 300)
    elbo(model(x[y == 0][:1]), torch.zeros(1))
    assert likelihood.is_censored
    optimizer = torch.optim.Adam(elbo.parameters(), lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        (-elbo(model(x), y)).backward()
        optimizer.step()
    probability = likelihood(model.eval()(x)).cdf(0.0).mean().item()
    assert probability == pytest.approx(stats.norm.cdf(-0.15), abs=0.06)


def test_derivative_kernel_flag_is_reset_for_a_new_model():
    x, y = make_derivative_data(2)
    likelihood = MultitaskTransportLikelihood(2, warp=Rescale(50.0, 4.0))
    compute_objective(Model(x, y, likelihood, kernels.RBFKernelGrad(), means.ConstantMeanGrad()))
    kernel_and_mean = (
        kernels.MultitaskKernel(kernels.RBFKernel(), 2),
        means.MultitaskMean(means.ZeroMean(), 2),
    )
    assert_close(Model(x, y, likelihood, *kernel_and_mean).latent_targets, (y - 50) / 4)


def test_variational_likelihood_scores_zeros_equally_after_load_state_dict():
    x = torch.rand(30)
    y = torch.randint(3, (30,))
    original, restored = (TransportLikelihood(warp=[BoxCox(), Bend()], drop_outliers=True) for _ in range(2))
    original.initialize_from_data(x, y)
    restored.load_state_dict(original.state_dict())
    latent = VariationalModel().eval()(x)
    assert_close(
        restored.eval().log_marginal(y.double(), latent), original.eval().log_marginal(y.double(), latent)
    )
