"""The warps that are equivalent to BoTorch's outcome transforms."""

import math
from collections.abc import Callable
from typing import override

import torch
from botorch.models import transforms
from botorch.models.transforms.outcome import OutcomeTransform
from torch import Tensor

from ..transports import Growth, Log, Rescale, Support, Warp
from .upstream import transforms_all_outputs


class _Bilog(Warp):
    """The warp ``sign(y) * log(1 + |y|)``."""

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        sign = torch.ones_like(y).copysign(y.detach())
        magnitude = torch.log1p(sign * y)
        return sign * magnitude, -magnitude

    @override
    def to_data(self, x: Tensor) -> Tensor:
        sign = torch.ones_like(x).copysign(x.detach())
        return sign * torch.expm1(sign * x)

    @override
    def joints(self, like: Tensor) -> list[Tensor]:
        return [like.new_zeros(())]

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, math.inf), Growth.polynomial(like, math.inf)


class _Power(Warp):
    """The warp ``y ** power``, for a positive ``power``.

    A negative latent value is observed as 0. BoTorch's inverse would return NaN or a reflected value.
    """

    def __init__(self, power: float) -> None:
        super().__init__()
        self.power = power

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        log_y = y.clamp_min(torch.finfo(y.dtype).tiny).log()
        return (self.power * log_y).exp(), math.log(self.power) + (self.power - 1) * log_y

    @override
    def to_data(self, x: Tensor) -> Tensor:
        is_positive = x > 0
        # The placeholder keeps the gradient of the unselected branch finite.
        base = torch.where(is_positive, x, 1.0)
        return torch.where(is_positive, base ** (1 / self.power), x)

    @override
    def support(self, like: Tensor) -> Support:
        return Support.between(like, lower=0.0)._replace(is_lower_closed=like.new_ones((), dtype=torch.bool))

    @override
    def joints(self, like: Tensor) -> list[Tensor]:
        return [like.new_zeros(())]

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, 0), Growth.polynomial(like, 1 / self.power)


def _build_standardize_warp(transform: transforms.Standardize, output_index: int) -> Warp:
    return Rescale.from_tensors(transform.means[..., output_index], transform.stdvs[..., output_index])


# Each function takes the transform and the index of an output.
_WARP_BUILDERS: dict[type, Callable[[OutcomeTransform, int], Warp]] = {
    transforms.Standardize: _build_standardize_warp,
    transforms.Log: lambda *_: Log(),
    transforms.Power: lambda transform, _: _Power(transform.power),
    transforms.Bilog: lambda *_: _Bilog(),
}


def has_equivalent_warp(transform: OutcomeTransform) -> bool:
    """Return whether ``transform`` is a known increasing transform that applies to every output."""
    return (
        type(transform) in _WARP_BUILDERS
        and transforms_all_outputs(transform)
        and getattr(transform, "power", 1) > 0
    )


def build_equivalent_warp(transform: OutcomeTransform, output_index: int = 0) -> Warp:
    """Return the warp of one output. Only ``Standardize`` has a different warp for each output."""
    return _WARP_BUILDERS[type(transform)](transform, output_index)
