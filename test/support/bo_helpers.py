"""Small surrogates and datasets for the BoTorch tests."""

import torch
from botorch import fit_gpytorch_mll
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_transport.bo import SingleTaskTransportGP


def make_skewed_data(n=10, m=1, batch_shape=()):
    """Return `n` rows with `m` outputs. The first output is left-skewed, and the second is right-skewed."""
    x = torch.rand(*batch_shape, n, 2)
    columns = [-torch.exp(6 * (x - 0.4).square().sum(-1)), torch.exp(3 * x[..., 0]), torch.sin(4 * x[..., 1])]
    return x, torch.stack(columns[:m], dim=-1)


def make_surrogate(m=1, **kwargs):
    """Return a surrogate with `m` outputs and fixed hyperparameters, which is faster than fitting one."""
    model = SingleTaskTransportGP(*make_skewed_data(m=m), **kwargs)
    model.likelihood.noise = 0.01
    return model.eval()


def make_sobol_sampler(sample_count):
    return SobolQMCNormalSampler(torch.Size([sample_count]), seed=0)


def fit_surrogate(model, **kwargs):
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), **kwargs)
    return model


def compute_quantiles(model, x, **kwargs):
    """Return the posterior quantiles at the levels 0.1, 0.5 and 0.9."""
    return model.posterior(x, **kwargs).quantile(torch.tensor([0.1, 0.5, 0.9]))
