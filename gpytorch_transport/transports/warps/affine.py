"""The learned affine warp."""

from collections.abc import Sequence
from typing import override

from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..._core.hyperparameters import Hyperparameter, Value
from .support import Growth
from .warp import Warp


class Affine(Warp):
    """The affine warp ``scale * y + shift``, with both hyperparameters learned.

    Args:
        scale: The initial scale, which is positive. The default is 1.
        shift: The initial shift, in latent units. The default is 0.
        scale_prior: A prior on ``scale``.
        scale_constraint: A constraint on ``scale``. The default is ``Positive()``.
        shift_prior: A prior on ``shift``.
        shift_constraint: A constraint on ``shift``. By default there is none.
        batch_shape: The batch shape of the hyperparameters. An initial value is a number or has this shape.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Affine
        >>> round(Affine(scale=2.0, shift=1.0).to_latent(torch.tensor([3.0])).item(), 4)
        7.0
    """

    is_affine = True
    scale = Hyperparameter(1.0, above=0)
    shift = Hyperparameter(0.0)

    def __init__(
        self,
        scale: Value | None = None,
        shift: Value | None = None,
        *,
        scale_prior: Prior | None = None,
        scale_constraint: Interval | None = None,
        shift_prior: Prior | None = None,
        shift_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        self.register_hyperparameter("scale", scale, scale_prior, scale_constraint)
        self.register_hyperparameter("shift", shift, shift_prior, shift_constraint)

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y, scale, shift = self.cast(y, "scale", "shift")
        return scale * y + shift, scale.log()

    @override
    def to_data(self, x: Tensor) -> Tensor:
        x, scale, shift = self.cast(x, "scale", "shift")
        return (x - shift) / scale

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, 1), Growth.polynomial(like, 1)
