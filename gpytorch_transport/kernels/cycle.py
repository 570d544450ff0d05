"""A periodic kernel that learns how much the cycle differs from a sinusoid."""

import math
from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor

from .._core.default_prior import DefaultPrior, DefaultPriorEntries
from .._core.hyperparameters import Hyperparameter, Value
from .blocks import Array, BlockFunction, Pullback, Tape, build_squared_distances
from .input_statistics import InputStatistics, build_frequency_prior
from .traits import KernelTraits, register_traits


class CycleKernel(Kernel):
    """A periodic kernel on one input column, with a learned weight for the harmonics.

    It is ``expm1(sharpness * c) / expm1(sharpness)``, where ``c = cos(2 pi (s - t) / period)``. As
    ``sharpness`` tends to 0, this tends to the cosine. A larger value adds harmonics, and the kernel tends to
    ``PeriodicKernel``. That kernel always has a constant term, and so cannot represent a zero-mean sinusoid.

    Args:
        period: The initial period in input units: a positive number, or a tensor of the batch shape. It is
            learned. The default is 1.
        sharpness: The initial sharpness, which is positive and learned. The default is 0.5.
        period_prior: A prior for ``period``.
        period_constraint: A constraint for ``period``. The default is ``Positive()``.
        sharpness_prior: A prior for ``sharpness``.
        sharpness_constraint: A constraint for ``sharpness``. The default is ``Positive()``.
        **kwargs: Arguments of ``gpytorch.kernels.Kernel``, such as ``batch_shape`` and ``active_dims``.

    Raises:
        ValueError: If ``period`` or ``sharpness`` is not positive, or violates its constraint.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.kernels import CycleKernel
        >>> matrix = CycleKernel(period=12.0)(torch.tensor([0.0, 6.0, 12.0])).to_dense()
        >>> [round(value, 2) for value in matrix[0].tolist()]
        [1.0, -0.61, 1.0]
    """

    is_stationary = True
    period = Hyperparameter(1.0, above=0)
    sharpness = Hyperparameter(0.5, above=0, default_prior=DefaultPrior(-1.5, 1.5))

    def __init__(
        self,
        period: Value | None = None,
        sharpness: Value | None = None,
        *,
        period_prior: Prior | None = None,
        period_constraint: Interval | None = None,
        sharpness_prior: Prior | None = None,
        sharpness_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        CycleKernel.period.register(self, period, period_prior, period_constraint)
        CycleKernel.sharpness.register(self, sharpness, sharpness_prior, sharpness_constraint)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        """Compute the covariances between two sets of points.

        Args:
            x1: Points of shape ``batch x n x 1``.
            x2: Points of shape ``batch x m x 1``.
            diag: Whether to compute only the diagonal, which requires ``n == m``.
            **params: Ignored.

        Returns:
            A tensor of shape ``batch x n x m``, or ``batch x n`` with ``diag``.

        Raises:
            ValueError: If the points have more than one column.
        """
        _require_one_column(x1.shape[-1])
        lag = (x1 - x2)[..., 0] if diag else x1 - x2.mT
        period = self.period
        sharpness = self.sharpness
        if not diag:
            period = period.unsqueeze(-1)
            sharpness = sharpness.unsqueeze(-1)
        # Written as a difference from 1, the formula neither overflows nor loses digits to cancellation.
        decrement = torch.expm1(torch.sin(lag * (math.pi / period)).square() * (-2 * sharpness))
        return 1 - decrement / torch.expm1(-sharpness)


def _require_one_column(column_count: int) -> None:
    if column_count != 1:
        raise ValueError(
            f"CycleKernel acts on one column, but got {column_count}. Choose one with active_dims."
        )


def _build_blocks(kernel: CycleKernel, tape: Tape, x: Tensor) -> BlockFunction:
    """Build ``1 + coefficient * expm1(-s)``, for squared distances ``s`` between points on a circle."""
    _require_one_column(x.shape[-2])
    xp = tape.xp
    angle = x * (2 * math.pi / kernel.period.unsqueeze(-1))
    sharpness = kernel.sharpness.unsqueeze(-1)
    circle_points = tape.watch(torch.cat([angle.cos(), angle.sin()], dim=-2) * (sharpness / 2).sqrt())
    coefficient = tape.watch(-1 / torch.expm1(-sharpness))
    squared_distances = build_squared_distances(tape, circle_points)

    def evaluate_block(rows: slice, columns: slice) -> tuple[Array, Pullback]:
        square, distance_pullback = squared_distances(rows, columns)
        decrement = xp.expm1(xp.negative(square, out=square), out=square)

        def pullback(grad: Array) -> None:
            product = grad * decrement
            coefficient.grad[..., 0, 0] += product.sum((-2, -1))
            product += grad
            product *= -coefficient.value
            distance_pullback(product)

        return decrement * coefficient.value + 1, pullback

    return evaluate_block


def _find_priors(
    kernel: CycleKernel, statistics: InputStatistics, variance_exponent: float
) -> DefaultPriorEntries:
    yield kernel, "raw_period", build_frequency_prior(statistics.columns, exponent=-1)


register_traits(
    CycleKernel,
    KernelTraits(
        supports_blocks=True,
        is_stationary=True,
        build_blocks=_build_blocks,
        find_priors=_find_priors,
        compute_lengths=lambda kernel: {"period": kernel.period},
    ),
)
