"""The statistics of a kernel's inputs on which its default priors depend."""

import math
from typing import NamedTuple, Self

from torch import Tensor

from .._core.default_prior import DefaultPrior, compute_log_size
from .periodogram import FREQUENCY_STEP, compute_frequency_range


class InputStatistics(NamedTuple):
    """Statistics of the input columns that a kernel receives, for each problem.

    A problem is a batch element that shares no parameter with the others.

    Attributes:
        columns: The ``problems x n x d`` inputs, with outliers clipped.
        variances: The ``problems x d`` variances of the columns.
        log_lengthscale: The logarithm of a typical lengthscale: ``problems x d`` if ``is_ard``, and
            ``problems x 1`` otherwise.
        is_ard: Whether the kernel has a separate lengthscale for each column.
    """

    columns: Tensor
    variances: Tensor
    log_lengthscale: Tensor
    is_ard: bool

    @classmethod
    def from_columns(cls, columns: Tensor, is_ard: bool) -> Self:
        """Compute the statistics of ``problems x n x d`` inputs."""
        column_count = columns.shape[-1]
        variances = columns.var(-2, correction=0)
        # Distances grow as the square root of the dimension. A single column is usually a series, which is
        # sampled more densely than a table and so resolves shorter lengthscales.
        scale_factor = 0.5 if column_count == 1 else math.sqrt(column_count)
        pooled_variances = variances if is_ard else variances.mean(-1, keepdim=True)
        log_lengthscale = compute_log_size(pooled_variances) / 2 + math.log(scale_factor)
        return cls(columns, variances, log_lengthscale, is_ard)

    def compute_mean_squared_norm(self) -> Tensor:
        """Compute the ``problems x 1`` mean of the squared norms of the rows."""
        return self.columns.square().sum(-1).mean(-1, keepdim=True)


def build_frequency_prior(columns: Tensor, exponent: int, factor: float = 1.0) -> DefaultPrior:
    """Build a prior that is flat over the logarithms of the frequencies that the inputs can resolve.

    Args:
        columns: The ``problems x n x d`` inputs.
        exponent: 1 for a frequency, and -1 for a period.
        factor: The parameter is ``factor * frequency ** exponent``.
    """
    min_frequency, max_frequency = compute_frequency_range(columns)
    log_min = min_frequency.log()
    log_max = max_frequency.log()
    center = exponent * (log_min + log_max) / 2 + math.log(factor)
    flat_width = (log_max - log_min) / (2 * FREQUENCY_STEP)
    return DefaultPrior(center, exponent * FREQUENCY_STEP, series=columns, flat_width=flat_width)
