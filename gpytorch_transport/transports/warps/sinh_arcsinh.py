"""A warp that changes the skewness and the tail weight of data on the real line."""

from collections.abc import Sequence
from typing import override

import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..._core.default_prior import DefaultPrior
from ..._core.hyperparameters import Hyperparameter, Value
from ...numerics.special import log_cosh
from .support import Growth
from .warp import Warp


class SinhArcsinh(Warp):
    """The warp ``sinh(tail * asinh(y) - skew)`` of Jones and Pewsey (2009).

    By default it starts as the identity. Its curvature is concentrated around ``|y| = 1``, so put an
    :class:`Affine` before it for data on another scale.

    Args:
        skew: The initial skewness parameter, which is learned. Positive values lengthen the upper tail of the
            data. The default is 0.
        tail: The initial tail parameter, which is positive and learned. Values below 1 make both tails of the
            data heavier. The default is 1.
        skew_prior: A prior on ``skew``.
        skew_constraint: A constraint on ``skew``. By default there is none.
        tail_prior: A prior on ``tail``.
        tail_constraint: A constraint on ``tail``. The default is ``Positive()``.
        batch_shape: The batch shape of the hyperparameters. An initial value is a number or has this shape.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import SinhArcsinh
        >>> round(SinhArcsinh(tail=0.5).to_data(torch.tensor([2.0])).item(), 3)
        8.944
    """

    skew = Hyperparameter(0.0, default_prior=DefaultPrior(0.0, 0.5, is_positive=False))
    tail = Hyperparameter(1.0, above=0, default_prior=DefaultPrior(0.0, 0.3))

    def __init__(
        self,
        skew: Value | None = None,
        tail: Value | None = None,
        *,
        skew_prior: Prior | None = None,
        skew_constraint: Interval | None = None,
        tail_prior: Prior | None = None,
        tail_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        self.register_hyperparameter("skew", skew, skew_prior, skew_constraint)
        self.register_hyperparameter("tail", tail, tail_prior, tail_constraint)

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y, skew, tail = self.cast(y, "skew", "tail")
        inner = torch.asinh(y)
        outer = tail * inner - skew
        return outer.sinh(), tail.log() + log_cosh(outer) - log_cosh(inner)

    @override
    def to_data(self, x: Tensor) -> Tensor:
        x, skew, tail = self.cast(x, "skew", "tail")
        return torch.sinh((torch.asinh(x) + skew) / tail)

    @override
    def joints(self, like: Tensor) -> list[Tensor]:
        return [like.new_zeros(())]

    @override
    def get_nonsmooth_points(self, like: Tensor) -> list[Tensor]:
        return []

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        growth = Growth.polynomial(like, 1 / self.tail.double())
        return growth, growth
