"""Models and independent formulas that several test files use."""

import gpytorch
import numpy as np
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy import stats

from gpytorch_transport import TransportExactGP, TransportLikelihood, TransportNeighborGP, TransportSparseGP
from gpytorch_transport.transports import BoxCox, Gaussian, StudentT


class MeanAndKernelMixin:
    """The constructor and `forward` of a typical user's model, for any base class."""

    def __init__(self, x, y, likelihood, kernel=None, mean=None, **options):
        super().__init__(x, y, likelihood, **options)
        self.mean_module = gpytorch.means.ConstantMean() if mean is None else mean
        self.covar_module = ScaleKernel(MaternKernel()) if kernel is None else kernel

    def forward(self, x):
        has_tasks = self.covar_module.num_outputs_per_input(x, x) > 1
        distribution_class = MultitaskMultivariateNormal if has_tasks else MultivariateNormal
        return distribution_class(self.mean_module(x), self.covar_module(x))


class Model(MeanAndKernelMixin, TransportExactGP):
    pass


class NeighborModel(MeanAndKernelMixin, TransportNeighborGP):
    pass


class SparseModel(MeanAndKernelMixin, TransportSparseGP):
    pass


class DeepModel(Model):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        layers = [torch.nn.Linear(x.shape[-1], 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)]
        self.network = torch.nn.Sequential(*layers)

    def forward(self, x):
        return super().forward(self.network(x))


class UpstreamModel(MeanAndKernelMixin, gpytorch.models.ExactGP):
    pass


def make_positive_data(n=20, d=2, batch=()):
    """Create `batch x n x d` inputs, and `batch x n` log-normal targets."""
    x = torch.rand(*batch, n, d) * 2
    return x, torch.exp(0.7 * torch.sin(3 * x.sum(-1)) + 0.2 * torch.randn(*batch, n))


def make_warped_t_likelihood(**kwargs):
    """Create the likelihood that matches the defaults of `compute_dense_log_density`."""
    return TransportLikelihood(warp=BoxCox(0.4, 0.5), copula=StudentT(4.5), **kwargs)


def make_mixing(df):
    """Create the mixing distribution of a Student-t copula, or of a Gaussian one if `df` is None."""
    return (Gaussian() if df is None else StudentT(df)).get_mixing()


def apply_box_cox(y, power=0.4, shift=0.5):
    """Return the latent values and the log derivatives of the Box-Cox warp."""
    return ((y + shift) ** power - 1) / power, (power - 1) * torch.log(y + shift)


def compute_dense_log_density(mean, matrix, y, df=4.5, power=0.4, shift=0.5):
    """Compute the log density of a Box-Cox Student-t distribution with SciPy."""
    latent, log_derivative = apply_box_cox(y.flatten(), power, shift)
    distribution = stats.multivariate_t(mean.detach().flatten().numpy(), matrix.detach().numpy(), df=df)
    return torch.tensor(np.float64(distribution.logpdf(latent.numpy()))) + log_derivative.sum()


def compute_model_log_density(model, x, y):
    """Apply `compute_dense_log_density` to the prior and the homoscedastic noise of `model`."""
    prior = model.forward(x)
    covariance = prior.covariance_matrix + model.likelihood.noise * torch.eye(len(y))
    return compute_dense_log_density(prior.mean, covariance, y)


def compute_objective(model, loss=gpytorch.mlls.ExactMarginalLogLikelihood):
    """Switch to train mode, and evaluate the objective class `loss` on the training data."""
    model.train()
    return loss(model.likelihood, model)(model(*model.train_inputs), model.train_targets)


def compute_value_and_gradients(model, loss=gpytorch.mlls.ExactMarginalLogLikelihood):
    """Return the objective under the key "value", and its gradients under the parameter names."""
    value = compute_objective(model, loss)
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(value.sum(), list(parameters.values()), materialize_grads=True)
    return {"value": value.detach(), **dict(zip(parameters, gradients, strict=True))}


def predict(model, x, noise=True):
    """Switch to eval mode, and predict at `x`."""
    model.eval()
    return model.likelihood(model(x)) if noise else model(x)


def assert_close(actual, expected, tol=1e-9):
    """Compare tensors or containers of them, with `tol` as the relative and the absolute tolerance."""
    if not isinstance(expected, torch.Tensor | dict | list | tuple):
        expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=tol, atol=tol)


class LogNormalMixing(torch.nn.Module):
    """A log-normal variance multiplier for `ScaleMixture`."""

    def __init__(self, tau=0.7, batch_shape=()):
        super().__init__()
        self.log_tau = torch.nn.Parameter(torch.full(batch_shape, tau).log())

    def forward(self):
        return torch.distributions.LogNormal(torch.zeros_like(self.log_tau), self.log_tau.exp())


class InverseGammaMixing(torch.nn.Module):
    """The variance multiplier with which `ScaleMixture` equals `StudentT(df)`."""

    def __init__(self, df=4.5, batch_shape=()):
        super().__init__()
        self.df = torch.nn.Parameter(torch.full(batch_shape, df))

    def forward(self):
        return torch.distributions.InverseGamma(self.df / 2, self.df / 2)
