"""Standardize the output of a user's warp, because the default priors assume standardized latent targets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

import torch
from torch import Tensor

from ..transports import Chain, Rescale, Warp
from ..transports.warps.warp import compute_constant_target_scale

# The standard deviation of the warped targets must exceed their rounding error by this factor.
_MIN_SCALE_TO_ROUNDING_RATIO = 100


class Standardized(Rescale):
    """A ``Rescale`` by the mean and the standard deviation of the warped training targets."""

    def compute_moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of ``batch x n`` values, in the shape of ``origin``."""
        variance, mean = torch.var_mean(self.group_values(values, self.origin), dim=-1, correction=0)
        # The derivative of the square root is infinite at 0.
        is_zero = variance == 0
        return mean, variance.masked_fill(is_zero, 1.0).sqrt().masked_fill(is_zero, 0.0)

    @override
    def initialize_from_data(self, y: Tensor) -> None:
        # In float32, the variance can overflow or underflow where the standard deviation does not.
        mean, std = (moment.to(y.dtype) for moment in self.compute_moments(y.double()))
        self.origin.copy_(mean.nan_to_num(0.0, 0.0, 0.0))
        self.unit.copy_(torch.where(std > 0, std, 1.0))


@contextmanager
def update_standardization(warp: Warp, targets: Tensor) -> Iterator[bool]:
    """Recompute a final :class:`Standardized` layer for the current parameters of the layers before it.

    Inside the context, its offset and scale are differentiable in those parameters. On a normal exit, it
    keeps their detached values. A warp without such a layer, or without learned parameters, does not change.

    For targets far from 1, a small step in a warp parameter shifts all latent targets by many standard
    deviations. If the mean and the kernel had to compensate for that, a fit would stay at its initial point.

    Args:
        warp: The warp of the training targets.
        targets: The training targets, of shape ``batch x n``.

    Yields:
        False if the warp has overflowed, or if rounding has removed the differences between the targets.
    """
    layers = list(warp) if isinstance(warp, Chain) and len(warp) else [warp]
    last_layer = layers.pop()
    if not (isinstance(last_layer, Standardized) and any(p.requires_grad for p in warp.parameters())):
        yield True
        return
    statistics = _compute_offset_and_scale(Chain(*layers), last_layer, targets)
    if statistics is None:
        yield False
        return
    offset, scale = statistics
    offset_buffer = last_layer.origin
    scale_buffer = last_layer.unit
    last_layer.fixed_origin = offset
    last_layer.fixed_unit = scale
    try:
        yield True
    finally:
        last_layer.fixed_origin = offset_buffer
        last_layer.fixed_unit = scale_buffer
    offset_buffer.copy_(offset.detach())
    scale_buffer.copy_(scale.detach())


def _compute_offset_and_scale(
    warp: Warp, layer: Standardized, targets: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Return the offset and scale of ``layer`` after ``warp``, or None if they are numerically invalid."""
    targets, latent, log_derivative = torch.broadcast_tensors(
        targets, *warp.to_latent_and_log_derivative(targets)
    )
    offset, std = layer.compute_moments(latent)
    targets = layer.group_values(targets, layer.origin)
    log_derivative = layer.group_values(log_derivative, layer.origin)

    # For constant targets, the scale cancels the derivative of the warp. Otherwise a steeper warp would
    # increase their density without bound.
    constant_scale = compute_constant_target_scale(targets.clamp(-10, 10), log_derivative)[..., 0]
    is_varying = targets.amax(-1) > targets.amin(-1)
    scale = torch.where(is_varying, std, constant_scale)

    min_scale = _MIN_SCALE_TO_ROUNDING_RATIO * torch.finfo(targets.dtype).eps * offset.abs() * is_varying
    is_valid = scale.isfinite() & (scale > min_scale)
    return (offset, scale) if is_valid.all() else None
