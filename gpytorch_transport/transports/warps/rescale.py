"""The fixed affine warp."""

from collections.abc import Sequence
from typing import override

from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..._core.hyperparameters import Hyperparameter, Value
from .support import Growth
from .warp import Warp


class Rescale(Warp):
    """The affine warp ``(y - origin) / unit``.

    Unlike :class:`Affine`, it is fixed by default, and it maps ``origin`` to exactly 0.

    Args:
        origin: The offset, in data units. The default is 0.
        unit: The scale, in data units, which is positive. The default is 1.
        origin_prior: A prior on ``origin``, which makes it learned.
        origin_constraint: A constraint on ``origin``, which makes it learned.
        unit_prior: A prior on ``unit``, which makes it learned.
        unit_constraint: A constraint on ``unit``, which makes it learned.
        batch_shape: The batch shape of the hyperparameters. An initial value is a number or has this shape.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Rescale
        >>> Rescale(origin=10.0, unit=2.0).to_latent(torch.tensor([10.0, 16.0])).tolist()
        [0.0, 3.0]
    """

    is_affine = True
    origin = Hyperparameter(0.0, learned=False)
    unit = Hyperparameter(1.0, above=0, learned=False)

    def __init__(
        self,
        origin: Value | None = None,
        unit: Value | None = None,
        *,
        origin_prior: Prior | None = None,
        origin_constraint: Interval | None = None,
        unit_prior: Prior | None = None,
        unit_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        self.register_hyperparameter("origin", origin, origin_prior, origin_constraint)
        self.register_hyperparameter("unit", unit, unit_prior, unit_constraint)

    @classmethod
    def from_tensors(cls, origin: Tensor, unit: Tensor) -> Rescale:
        """Create a pointwise warp that uses the given tensors without copying them, so gradients reach them.

        Args:
            origin: The offsets, which broadcast against ``batch x n`` values.
            unit: The positive scales, which broadcast likewise.

        Returns:
            The warp. Its arguments are not validated.
        """
        warp = cls.__new__(cls)
        Warp.__init__(warp, origin.shape[:-1])
        warp.is_pointwise = True
        warp.register_buffer(cls.origin.buffer_name, origin)
        warp.register_buffer(cls.unit.buffer_name, unit)
        return warp

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y, origin, unit = self.cast(y, "origin", "unit")
        return (y - origin) / unit, -unit.log()

    @override
    def to_data(self, x: Tensor) -> Tensor:
        x, origin, unit = self.cast(x, "origin", "unit")
        return origin.addcmul(x, unit)

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, 1), Growth.polynomial(like, 1)
