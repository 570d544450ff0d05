"""The composition of several warps."""

from collections.abc import Iterator
from typing import override

import torch
from torch import Tensor

from ..._core.modules import broadcast_shapes, cache_in_snapshot
from ..._core.upstream import get_submodule_store
from .support import Growth, Support
from .warp import Warp


class Chain(Warp):
    """The composition of several warps.

    A likelihood creates one from a list of warps. It supports iteration, indexing and ``len`` like that list.

    Args:
        *warps: The warps, ordered from data to latent. Without any, the chain is the identity. Their batch
            shapes are broadcast.

    Raises:
        TypeError: If an argument is not an instance of :class:`Warp`.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Chain, Log, Rescale
        >>> Chain(Rescale(unit=10.0), Log()).to_data(torch.tensor([0.0])).tolist()
        [10.0]
    """

    def __init__(self, *warps: Warp) -> None:
        for index, warp in enumerate(warps):
            if not isinstance(warp, Warp):
                raise TypeError(f"warp must hold instances such as BoxCox(), but item {index} is {warp!r}.")
        super().__init__(broadcast_shapes(*(warp.batch_shape for warp in warps)))
        for index, warp in enumerate(warps):
            self.add_module(str(index), warp)
        self.is_censored = any(warp.is_censored for warp in warps)

    def __iter__(self) -> Iterator[Warp]:
        return iter(get_submodule_store(self).values())

    def __len__(self) -> int:
        return len(get_submodule_store(self))

    def __getitem__(self, index: int) -> Warp:
        return list(self)[index]

    @property
    def is_affine(self) -> bool:  # type: ignore[override]
        """Whether all the warps are affine."""
        return all(warp.is_affine for warp in self)

    @property
    def depends_on_inputs(self) -> bool:  # type: ignore[override]
        """Whether any of the warps depends on the inputs."""
        return any(warp.depends_on_inputs for warp in self)

    @property
    def is_pointwise(self) -> bool:  # type: ignore[override]
        """Whether any of the warps has tensors with a value for each point."""
        return any(warp.is_pointwise for warp in self)

    @property
    def has_real_support(self) -> bool:
        """Whether the support of every warp is the real line."""
        return all(warp.has_real_support for warp in self)

    @property
    def support_hint(self) -> str:  # type: ignore[override]
        """The advice of each warp for a target outside the support, followed by advice on their order."""
        custom_hints = dict.fromkeys(
            warp.support_hint for warp in self if warp.support_hint != Warp.support_hint
        )
        order_hint = (
            "Each warp receives the result of the one before, so a learned shift can move a value out of the "
            "support of the next warp. Use Rescale for a fixed offset and scale."
        )
        return " ".join([*custom_hints, order_hint])

    @override
    def at(self, x: Tensor | None) -> Warp:
        return Chain(*(warp.at(x) for warp in self)) if self.depends_on_inputs else self

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        total_log_derivative = y.new_zeros(())
        for warp in self:
            y, log_derivative = warp.to_latent_and_log_derivative(y)
            total_log_derivative = total_log_derivative + log_derivative
        return y, total_log_derivative

    @override
    def warp_and_check_support(self, y: Tensor) -> tuple[Tensor, Tensor, bool]:
        total_log_derivative = y.new_zeros(())
        is_in_all_supports = True
        for warp in self:
            y, log_derivative, is_in_support = warp.warp_and_check_support(y)
            total_log_derivative = total_log_derivative + log_derivative
            is_in_all_supports = is_in_all_supports and is_in_support
        return y, total_log_derivative, is_in_all_supports

    @override
    def to_data(self, x: Tensor) -> Tensor:
        for warp in reversed(list(self)):
            x = warp.to_data(x)
        return x

    @override
    @cache_in_snapshot
    def support(self, like: Tensor) -> Support:
        if not len(self):
            return Support.between(like)
        *earlier_warps, last_warp = self
        support = last_warp.support(like)
        for warp in reversed(earlier_warps):
            support = _pull_back_support(warp, support, like)
        return support

    @override
    @cache_in_snapshot
    def joints(self, like: Tensor) -> list[Tensor]:
        return self._map_points_to_latent([warp.joints(like) for warp in self])

    @override
    @cache_in_snapshot
    def get_nonsmooth_points(self, like: Tensor) -> list[Tensor]:
        return self._map_points_to_latent([warp.get_nonsmooth_points(like) for warp in self])

    @override
    @cache_in_snapshot
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        lower = Growth.polynomial(like, 1)
        upper = lower
        for warp in self:
            inner_lower, inner_upper = warp.growth(like)
            lower = lower.compose(inner_lower)
            upper = upper.compose(inner_upper)
        return lower, upper

    @override
    def is_affine_beyond(self, y: Tensor, upward: bool) -> bool:
        for index, warp in enumerate(self):
            if index > 0:
                y = self[index - 1].to_latent(y)
            if not warp.is_affine_beyond(y, upward):
                return False
        return True

    @override
    @torch.no_grad()
    def initialize_from_data(self, y: Tensor) -> None:
        for warp in self:
            warp.initialize_from_data(y)
            y = warp.to_latent(y)

    @override
    def describe(self) -> str:
        return f"[{', '.join(warp.describe() for warp in self)}]"

    def _map_points_to_latent(self, points_by_warp: list[list[Tensor]]) -> list[Tensor]:
        """Map points in the output space of each warp through the later warps, and concatenate the lists."""
        points: list[Tensor] = []
        for warp, new_points in zip(self, points_by_warp, strict=True):
            points = [warp.to_latent(warp.clamp(point)) for point in points] + new_points
        return points


def _pull_back_support(warp: Warp, inner: Support, like: Tensor) -> Support:
    """Compute the part of the support of ``warp`` that it maps into ``inner``."""
    outer = warp.support(like)
    lower = _map_bound_to_data(warp, inner.lower, outer.lower)
    upper = _map_bound_to_data(warp, inner.upper, outer.upper)
    return Support(
        lower=torch.maximum(lower, outer.lower),
        upper=torch.minimum(upper, outer.upper),
        is_lower_closed=torch.where(lower > outer.lower, inner.is_lower_closed, outer.is_lower_closed),
        is_upper_closed=torch.where(upper < outer.upper, inner.is_upper_closed, outer.is_upper_closed),
    )


def _map_bound_to_data(warp: Warp, bound: Tensor, default: Tensor) -> Tensor:
    """Return ``warp.to_data(bound)`` where ``bound`` is finite, and ``default`` elsewhere."""
    is_finite = bound.isfinite()
    if not is_finite.any():
        return default
    return torch.where(is_finite, warp.to_data(torch.where(is_finite, bound, 0.0)), default)
