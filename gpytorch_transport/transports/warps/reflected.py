"""The reflection of a warp."""

from typing import override

from torch import Tensor

from .support import Growth, Support
from .warp import Warp


class Reflected(Warp):
    """The warp ``-warp.to_latent(-y)``, which swaps the two tails of another warp.

    For example, ``Reflected(BoxCox())`` is for data that are not positive.

    Args:
        warp: The warp to reflect, which also determines the batch shape.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Log, Reflected
        >>> Reflected(Log()).to_data(torch.tensor([0.0])).tolist()
        [-1.0]
    """

    def __init__(self, warp: Warp) -> None:
        super().__init__(warp.batch_shape)
        self.warp = warp
        self.is_affine = warp.is_affine
        self.is_censored = warp.is_censored
        self.depends_on_inputs = warp.depends_on_inputs
        self.is_pointwise = warp.is_pointwise
        self.support_hint = f"Reflected passes the negative of each value to its warp. {warp.support_hint}"

    @override
    def at(self, x: Tensor | None) -> Warp:
        return Reflected(self.warp.at(x)) if self.depends_on_inputs else self

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        latent, log_derivative = self.warp.to_latent_and_log_derivative(-y)
        return -latent, log_derivative

    @override
    def to_data(self, x: Tensor) -> Tensor:
        return -self.warp.to_data(-x)

    @override
    def support(self, like: Tensor) -> Support:
        lower, upper, is_lower_closed, is_upper_closed = self.warp.support(like)
        return Support(-upper, -lower, is_upper_closed, is_lower_closed)

    @property
    @override
    def has_real_support(self) -> bool:
        return self.warp.has_real_support

    @override
    def joints(self, like: Tensor) -> list[Tensor]:
        return [-point for point in self.warp.joints(like)]

    @override
    def get_nonsmooth_points(self, like: Tensor) -> list[Tensor]:
        return [-point for point in self.warp.get_nonsmooth_points(like)]

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return self.warp.growth(like)[::-1]

    @override
    def is_affine_beyond(self, y: Tensor, upward: bool) -> bool:
        return self.warp.is_affine_beyond(-y, not upward)

    @override
    def initialize_from_data(self, y: Tensor) -> None:
        self.warp.initialize_from_data(-y)

    @override
    def describe(self) -> str:
        return f"Reflected({self.warp.describe()})"
