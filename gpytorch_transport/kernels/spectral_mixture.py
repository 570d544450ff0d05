"""Initial values for GPyTorch's spectral mixture kernel."""

import torch
from gpytorch.kernels import SpectralMixtureKernel
from torch import Tensor


@torch.no_grad()
def initialize_spectral_mixture(
    kernel: SpectralMixtureKernel, inputs: Tensor, latent_targets: Tensor
) -> None:
    """Sample initial hyperparameters for a spectral mixture kernel that models warped targets.

    This calls ``kernel.initialize_from_data``, with two differences. The weights are set so that the kernel's
    variance is that of the latent targets, which the kernel models. A constant input column, which would give
    infinite scales, is treated as if its range were 1.

    Args:
        kernel: The kernel, which is modified in place.
        inputs: The training inputs, of shape ``batch x n x d`` or ``n``.
        latent_targets: The warped training targets, of shape ``batch x n``: usually ``model.latent_targets``.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import SpectralMixtureKernel
        >>> from gpytorch_transport.kernels import initialize_spectral_mixture
        >>> kernel = SpectralMixtureKernel(num_mixtures=2)
        >>> initialize_spectral_mixture(kernel, torch.arange(4.0), torch.tensor([2.0, -2.0, 2.0, -2.0]))
        >>> round(kernel.mixture_weights.sum().item(), 3)
        4.0
    """
    inputs = inputs.unsqueeze(-1) if inputs.dim() == 1 else inputs
    is_constant = (inputs == inputs[..., :1, :]).all(-2, keepdim=True)
    alternating_values = (torch.arange(inputs.shape[-2], device=inputs.device) % 2).unsqueeze(-1)
    kernel.initialize_from_data(torch.where(is_constant, alternating_values, inputs), latent_targets)
    # The kernel is a product of one mixture for each column, so its variance is the sum of the weights to
    # the power of the number of columns.
    variance = latent_targets.var(correction=0)
    variance = torch.where(variance > 0, variance, 1.0)
    kernel.mixture_weights = variance ** (1 / kernel.ard_num_dims) / kernel.num_mixtures
