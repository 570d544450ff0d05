"""The covariance of Brownian motion."""

from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor

from .._core.default_prior import DefaultPrior, DefaultPriorEntries, compute_log_size
from .._core.hyperparameters import Hyperparameter, Value
from .input_statistics import InputStatistics
from .traits import KernelTraits, register_traits


class BrownianKernel(Kernel):
    """The covariance of Brownian motion that starts at the origin.

    It is ``variance * min(|s|, |t|)`` if ``s`` and ``t`` have the same sign, and 0 otherwise. With several
    input columns it is the covariance of the Brownian sheet, the product of the minima of the columns.

    Args:
        variance: The initial variance per unit of time: a positive number, or a tensor of the batch shape.
            It is learned. The default is 1.
        variance_prior: A prior for ``variance``.
        variance_constraint: A constraint for ``variance``. The default is ``Positive()``.
        **kwargs: Arguments of ``gpytorch.kernels.Kernel``, such as ``batch_shape`` and ``active_dims``.

    Raises:
        ValueError: If ``variance`` is not positive, or violates its constraint.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.kernels import BrownianKernel
        >>> kernel = BrownianKernel(variance=2.0)
        >>> kernel(torch.tensor([1.0, 3.0])).to_dense().round(decimals=3).tolist()
        [[2.0, 2.0], [2.0, 6.0]]
    """

    variance = Hyperparameter(1.0, above=0)

    def __init__(
        self,
        variance: Value | None = None,
        *,
        variance_prior: Prior | None = None,
        variance_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        BrownianKernel.variance.register(self, variance, variance_prior, variance_constraint)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor:
        """Compute the covariances between two sets of points.

        Args:
            x1: Points of shape ``batch x n x d``.
            x2: Points of shape ``batch x m x d``.
            diag: Whether to compute only the diagonal, which requires ``n == m``.
            last_dim_is_batch: Whether to compute one matrix for each of the ``d`` columns.
            **params: Ignored.

        Returns:
            A tensor of shape ``batch x n x m``, or ``batch x n`` with ``diag``. With ``last_dim_is_batch``,
            ``d`` is appended to the batch shape.
        """
        variance = self.variance
        if last_dim_is_batch:
            x1 = x1.mT.unsqueeze(-1)
            x2 = x2.mT.unsqueeze(-1)
            variance = variance.unsqueeze(-1)
        if not diag:
            x1 = x1.unsqueeze(-2)
            x2 = x2.unsqueeze(-3)
            variance = variance.unsqueeze(-1)
        # The length of the intersection of the intervals from 0 to x1 and from 0 to x2.
        overlap = torch.minimum(x1, x2).clamp_min(0) - torch.maximum(x1, x2).clamp_max(0)
        return variance * overlap.prod(-1)


def _find_priors(
    kernel: BrownianKernel, statistics: InputStatistics, variance_exponent: float
) -> DefaultPriorEntries:
    mean_diagonal = statistics.columns.abs().prod(-1).mean(-1, keepdim=True)
    prior = DefaultPrior(-compute_log_size(mean_diagonal), 1.5, power=2 * variance_exponent)
    yield kernel, "raw_variance", prior


register_traits(BrownianKernel, KernelTraits(has_amplitude=True, find_priors=_find_priors))
