"""The prior of several series that share their hyperparameters and are otherwise independent."""

from collections.abc import Iterator
from functools import partial
from typing import cast

import torch
from gpytorch.distributions import Distribution
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator, to_linear_operator
from torch import Tensor

from .._core.modules import broadcast_shapes
from ..kernels.tiles import get_summands
from ..observations.latent import LatentObservations
from ..solvers.exact.solver import ExactSolver
from ..solvers.noise import get_noise_variances
from ..transports import ArchimedeanCopula
from ..transports.copulas.copula import Copula
from .prior import TransportPrior


class SeriesPrior(Distribution):
    """The prior of the concatenated targets of several independent series. It supports only ``log_prob``.

    Args:
        pooled_prior: The prior of all ``n`` rows as if they were one series. Only the diagonal blocks of its
            covariance are evaluated.
        labels: The series index of each row, of shape ``n``.
        copula: The likelihood's copula, or None. One that does not support a kernel replaces the kernel.
    """

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, pooled_prior: TransportPrior, labels: Tensor, copula: Copula | None) -> None:
        self._pooled_prior = pooled_prior
        self._labels = labels
        self._copula = copula
        self._event_shape = pooled_prior.event_shape

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the sum of the marginal log likelihoods of the series.

        Args:
            value: The concatenated targets in data units, of shape ``... x n``.

        Returns:
            The log likelihood, of the shape to which ``...`` and the batch shape broadcast.
        """
        observations = self._pooled_prior.compute_latent_observations(value)
        signal = self._pooled_prior.signal
        noise_batch_shape = () if observations.noise is None else observations.noise.batch_shape
        shape = broadcast_shapes(observations.values.shape, signal.mean.shape, (*noise_batch_shape, 1))
        batch_dim_count = max(len(shape) - 1, len(signal.batch_shape), len(self._copula_batch_shape))
        total = observations.values.new_zeros(())
        for rows in _group_series_by_length(self._labels):
            select_series = partial(_select_series, rows, shape, batch_dim_count)
            series = observations.map_tensors(select_series)
            mean = select_series(signal.mean)
            if self._copula is None or self._copula.supports_kernel:
                covariance = _select_diagonal_blocks(signal.lazy_covariance_matrix, rows, batch_dim_count)
                solver = ExactSolver(covariance)
                log_density = series.compute_log_evidence(solver, mean, self._pooled_prior.mixing)
            else:
                log_density = _compute_copula_log_density(cast(ArchimedeanCopula, self._copula), series, mean)
            total = total + log_density.sum(0)
        return total

    @property
    def _batch_shape(self) -> torch.Size:
        return broadcast_shapes(self._pooled_prior.batch_shape, self._copula_batch_shape)

    @property
    def _copula_batch_shape(self) -> tuple[int, ...]:
        return () if self._copula is None else self._copula.batch_shape


def _compute_copula_log_density(
    copula: ArchimedeanCopula, series: LatentObservations, mean: Tensor
) -> Tensor:
    """Compute the log density of series whose dependence comes from ``copula`` alone, without a kernel."""
    variance = get_noise_variances(series.noise, mean).to(series.values.dtype)
    log_density = copula.compute_score_log_density((series.values - mean) * variance.rsqrt())
    return log_density + (series.log_derivative - variance.log() / 2).sum(-1)


def _select_series(rows: Tensor, shape: torch.Size, batch_dim_count: int, values: Tensor) -> Tensor:
    """Gather the ``series x length`` indices ``rows`` into a ``series x batch x length`` tensor."""
    selected = values.expand(shape)[..., rows].movedim(-2, 0)
    missing_dim_count = batch_dim_count + 1 - len(shape)
    return selected.reshape(len(rows), *[1] * missing_dim_count, *shape[:-1], -1)


def _group_series_by_length(labels: Tensor) -> Iterator[Tensor]:
    """For each distinct length, yield the ``series x length`` row indices of the series that have it."""
    sorted_rows = labels.argsort(stable=True)
    _, series_lengths = labels.unique(return_counts=True)
    length_by_row = series_lengths.repeat_interleave(series_lengths)
    for length in series_lengths.unique().tolist():
        yield sorted_rows[length_by_row == length].view(-1, length)


def _select_diagonal_blocks(covariance: LinearOperator, rows: Tensor, batch_dim_count: int) -> LinearOperator:
    """Return the ``series x batch x length x length`` covariances of the series with indices ``rows``."""

    def move_series_first(values: Tensor) -> Tensor:
        values = values.movedim(-3, 0)
        missing_dim_count = batch_dim_count + 3 - values.dim()
        return values.view(len(rows), *[1] * missing_dim_count, *values.shape[1:])

    def select_blocks(summand: LinearOperator) -> LinearOperator:
        if isinstance(summand, LazyEvaluatedKernelTensor) and summand.x1.shape[-2] == summand.shape[-1]:
            x = move_series_first(summand.x1[..., rows, :])
            return LazyEvaluatedKernelTensor(x, x, kernel=summand.kernel, **summand.params)
        blocks = summand.to_dense()[..., rows.unsqueeze(-1), rows.unsqueeze(-2)]
        return to_linear_operator(move_series_first(blocks))

    first, *others = map(select_blocks, get_summands(covariance))
    return sum(others, first)
