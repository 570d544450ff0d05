"""Evaluate the baseline of a noisy expected improvement once, and share it between all candidates.

These acquisition functions prepend the same ``X_baseline`` to every batch of candidates. Equal rows are not
sufficient for sharing, because each copy could require its own gradient. The acquisition function therefore
publishes its number of baseline rows for the duration of a call (see ``acquisition/baseline.py``).
"""

from contextvars import ContextVar

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from linear_operator import to_linear_operator
from torch import Tensor

from .._core.modules import concatenate_tensors, get_tensors
from ..distributions import TransportDistribution
from ..kernels.evaluation import KernelCall
from ..solvers.exact.posterior import CholeskyPosterior
from ..transports import Chain

#: The number of leading rows that are the baseline of the running acquisition function, or 0 if none runs.
baseline_row_count: ContextVar[int] = ContextVar("baseline_row_count", default=0)


def find_shared_rows(
    values: Tensor, batch_dims: range, row_dim: int, tolerance: float = 0.0
) -> Tensor | None:
    """Return the baseline rows of ``values``, if they are equal in all batch elements.

    Args:
        values: Inputs or samples, whose leading rows belong to the baseline.
        batch_dims: The dimensions that index batches of candidates.
        row_dim: The dimension that indexes rows.
        tolerance: The maximum absolute difference between values that count as equal.

    Returns:
        The baseline rows, with size 1 along ``batch_dims``. None if there is no baseline, only one batch
        element, or a difference above ``tolerance``.
    """
    row_count = baseline_row_count.get()
    if not 0 < row_count < values.shape[row_dim] or not any(values.shape[dim] > 1 for dim in batch_dims):
        return None
    all_copies = values.narrow(row_dim, 0, row_count)
    first_copy = all_copies
    for dim in batch_dims:
        first_copy = first_copy.narrow(dim, 0, 1)
    max_difference = (all_copies.detach() - first_copy.detach()).abs_().max()
    return first_copy if max_difference <= tolerance else None


def predict_latent(
    posterior: CholeskyPosterior, mean: Mean, kernel: Kernel, baseline_x: Tensor, x: Tensor
) -> MultivariateNormal:
    """Return the latent prediction at ``x``, whose leading rows are ``baseline_x`` in each batch element."""
    baseline_count = baseline_x.shape[-2]
    candidate_x = x[..., baseline_count:, :]
    train_x = posterior.train_inputs[0]
    baseline_mean, baseline_prior, baseline_whitened = _predict_rows(
        posterior, mean, kernel, baseline_x, train_x
    )
    candidate_mean, candidate_prior, candidate_whitened = _predict_rows(
        posterior, mean, kernel, candidate_x, concatenate_tensors(train_x, baseline_x, dim=-2)
    )

    # The covariance matrix has a block of rows for the baseline, and then one for the candidates.
    explained_blocks = [candidate_whitened.mT @ baseline_whitened, candidate_whitened.mT @ candidate_whitened]
    candidate_rows = candidate_prior - torch.cat(explained_blocks, dim=-1)
    baseline_block = baseline_prior - baseline_whitened.mT @ baseline_whitened
    baseline_rows = concatenate_tensors(baseline_block.mT, candidate_rows[..., :baseline_count], dim=-2).mT
    covariance = to_linear_operator(torch.cat([baseline_rows, candidate_rows], dim=-2))
    return MultivariateNormal(concatenate_tensors(baseline_mean, candidate_mean, dim=-1), covariance)


def sample_output(output: TransportDistribution, base_samples: Tensor) -> Tensor:
    """Return ``output.rsample(base_samples=base_samples)``, but warp the baseline's samples only once."""
    warp = output.warp
    # A warp with a different parameter for each row cannot be applied to a subset of the rows.
    if not baseline_row_count.get() or any(tensor.shape[-1:].numel() > 1 for tensor in get_tensors(warp)):
        return output.rsample(base_samples=base_samples)
    latent = output.with_warp(Chain()).rsample(base_samples=base_samples)
    # A batched factorization has different rounding errors in different batch elements.
    tolerance = torch.finfo(latent.dtype).eps ** 0.5
    batch_dims = range(-1 - len(output.batch_shape), -1)
    baseline_latent = find_shared_rows(latent, batch_dims, row_dim=-1, tolerance=tolerance)
    if baseline_latent is None:
        return warp.to_observed(latent)
    baseline_samples = warp.to_observed(baseline_latent)
    candidate_samples = warp.to_observed(latent[..., baseline_latent.shape[-1] :])
    return concatenate_tensors(baseline_samples, candidate_samples, dim=-1)


def _predict_rows(
    posterior: CholeskyPosterior, mean: Mean, kernel: Kernel, x: Tensor, preceding_x: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the terms of the prediction for one block of rows.

    Args:
        posterior: The latent posterior.
        mean: The prior mean function.
        kernel: The prior covariance function.
        x: The inputs of the block.
        preceding_x: The training inputs, followed by the inputs of any earlier block.

    Returns:
        The posterior mean at ``x``, the prior covariance of ``x`` with any earlier block and with itself,
        and the whitened covariance of the training inputs with ``x``.
    """
    covariance = _evaluate_covariance_rows(kernel, x, preceding_x)
    train_covariance, test_covariance = covariance.tensor_split([posterior.num_train], dim=-1)
    return (
        mean(x) + posterior.compute_mean_shift(train_covariance),
        test_covariance,
        posterior.whiten(train_covariance),
    )


def _evaluate_covariance_rows(kernel: Kernel, x: Tensor, preceding_x: Tensor) -> Tensor:
    """Return the covariance of ``x`` with ``preceding_x`` and with itself, along the last dimension."""
    call = KernelCall.from_inputs(kernel, x, concatenate_tensors(preceding_x, x, dim=-2))
    if call.supports_blocks():
        return call.evaluate_dense()
    # A white-noise kernel detects the diagonal block by its equal inputs, so that block needs its own call.
    cross_block = KernelCall.from_inputs(kernel, x, preceding_x).evaluate_dense()
    diagonal_block = KernelCall.from_inputs(kernel, x, x).evaluate_dense()
    return concatenate_tensors(cross_block.mT, diagonal_block.mT, dim=-2).mT
