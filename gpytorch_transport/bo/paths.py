"""Sample paths, as for Thompson sampling. A latent path is scaled by the copula, and then warped."""

from collections.abc import Callable
from typing import Any, override

import torch
from botorch.exceptions import UnsupportedError
from botorch.sampling.pathwise import GeneralizedLinearPath, MatheronPath, SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from botorch.sampling.pathwise.prior_samplers import DrawKernelFeaturePaths
from botorch.sampling.pathwise.utils import get_output_transform
from gpytorch.models import ExactGP
from linear_operator.operators import ZeroLinearOperator
from torch import Tensor, nn

from .._core.modules import take_snapshot
from ..models import TransportExactGP
from ..transports import Mixing


class _LatentToDataTransform(nn.Module):
    """Map latent values to data units, through the model's warp and then its inverse outcome transform."""

    def __init__(self, model: TransportExactGP) -> None:
        super().__init__()
        self.warp = model.likelihood.get_target_warp()
        if self.warp.depends_on_inputs:
            raise UnsupportedError(
                f"Sample paths need a warp that is the same at all inputs, but got {self.warp.describe()}. "
                "Use model.posterior(X).rsample()."
            )
        self.untransform = get_output_transform(model) or nn.Identity()

    @override
    def forward(self, latent: Tensor) -> Tensor:
        return self.untransform(self.warp.to_observed(latent))


def _copy_for_paths(model: TransportExactGP) -> TransportExactGP:
    """Copy ``model`` in eval mode, so that paths ignore later training and do not update a transform."""
    with torch.no_grad():
        return take_snapshot(model).eval()


def _scale_by_copula(path: SamplePath, mixing: Mixing, shape: torch.Size, like: Tensor) -> Tensor:
    """Multiply each path's residual from the mean, in place, by the square root of a mixing variable.

    Args:
        path: A batch of prior sample paths.
        mixing: The distribution of the copula's mixing variable.
        shape: The sample shape followed by the batch shape.
        like: A tensor with the requested dtype and device.

    Returns:
        The sampled factors, of shape ``shape x 1``.
    """
    with torch.no_grad():
        scale = mixing.rsample(shape, like).sqrt().unsqueeze(-1)
    if not mixing.is_gaussian:
        path.weight = path.weight * scale
    return scale


@DrawKernelFeaturePaths.register(TransportExactGP)
def _sample_prior_paths(model: TransportExactGP, **options: Any) -> GeneralizedLinearPath:
    """Implement BoTorch's ``draw_kernel_feature_paths`` for a transport model."""
    model = _copy_for_paths(model)
    path = DrawKernelFeaturePaths.dispatch(ExactGP)(model, **options)
    mixing = model.likelihood.get_mixing()
    shape = torch.broadcast_shapes(path.weight.shape[:-1], mixing.get_batch_template(path.weight).shape)
    _scale_by_copula(path, mixing, shape, path.weight)
    path.output_transform = _LatentToDataTransform(model)
    return path


@DrawMatheronPaths.register(TransportExactGP)
@torch.no_grad()
def _sample_posterior_paths(
    model: TransportExactGP,
    *,
    sample_shape: torch.Size,
    prior_sampler: Callable[..., SamplePath],
    update_strategy: Callable[..., SamplePath],
) -> MatheronPath:
    """Implement BoTorch's ``draw_matheron_paths`` for a transport model."""
    state = model.eval().get_conditioned_state()
    model = _copy_for_paths(model)
    # The mixing variable is sampled from its posterior below, so the prior sampler must not sample it.
    model.likelihood.copula = None
    (x,) = model.train_inputs
    strategy = state.posterior.prediction_strategy
    noise_covariance = strategy.likelihood.noise
    cholesky_factor = (model.covar_module(x) + noise_covariance).cholesky()

    prior_paths = prior_sampler(model=model, sample_shape=sample_shape)
    # The output transform applies to the sum of the prior and the update paths, and to neither alone.
    prior_paths.output_transform = None
    scale = _scale_by_copula(prior_paths, state.mixing, sample_shape + model.train_targets.shape[:-1], x)
    prior_values = prior_paths.forward(x)
    noise_samples = scale * noise_covariance.diagonal().sqrt() * torch.randn_like(prior_values)

    update_paths = update_strategy(
        model=model,
        sample_values=prior_values + noise_samples,
        target_values=strategy.train_labels,
        noise_covariance=ZeroLinearOperator(*noise_covariance.shape),
        scale_tril=cholesky_factor,
    )
    return MatheronPath(prior_paths, update_paths, output_transform=_LatentToDataTransform(model))
