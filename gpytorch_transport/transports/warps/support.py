"""The properties that a warp declares about its data: their support, and the growth rate of their tails."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Support(NamedTuple):
    """The interval of values that data can take.

    A value that the warp maps beyond a closed bound is observed at that bound, so a closed bound has a point
    mass. All four tensors broadcast against ``batch x n`` data.

    Args:
        lower: The lower bound in data units, which may be minus infinity.
        upper: The upper bound in data units, which may be infinity.
        is_lower_closed: Whether ``lower`` belongs to the interval.
        is_upper_closed: Whether ``upper`` belongs to the interval.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Support
        >>> y = torch.tensor([-1.0, 0.0, 2.0])
        >>> Support.between(y, lower=0.0).contains(y).tolist()
        [False, False, True]
    """

    lower: Tensor
    upper: Tensor
    is_lower_closed: Tensor
    is_upper_closed: Tensor

    @classmethod
    def between(
        cls, like: Tensor, lower: float | Tensor = -math.inf, upper: float | Tensor = math.inf
    ) -> Support:
        """Create an open interval.

        Args:
            like: A tensor whose dtype and device are used for a bound that is a number.
            lower: The lower bound.
            upper: The upper bound.

        Returns:
            The interval, which contains neither bound.
        """
        if not isinstance(lower, Tensor):
            lower = like.new_full((), lower)
        if not isinstance(upper, Tensor):
            upper = like.new_full((), upper)
        is_closed = like.new_zeros((), dtype=torch.bool)
        return cls(lower, upper, is_closed, is_closed)

    def contains(self, y: Tensor) -> Tensor:
        """Test which values lie in the interval.

        Args:
            y: Values in data units.

        Returns:
            A boolean for each value.
        """
        is_above_lower = torch.where(self.is_lower_closed, y >= self.lower, y > self.lower)
        is_below_upper = torch.where(self.is_upper_closed, y <= self.upper, y < self.upper)
        return is_above_lower & is_below_upper

    def get_bound_side(self, y: Tensor) -> Tensor:
        """Find the values that equal a closed bound.

        Args:
            y: Values in data units.

        Returns:
            An int8 tensor with -1 at a closed lower bound, 1 at a closed upper bound, and 0 elsewhere.
        """
        is_at_upper = self.is_upper_closed & (y == self.upper)
        is_at_lower = self.is_lower_closed & (y == self.lower)
        return is_at_upper.to(torch.int8) - is_at_lower.to(torch.int8)

    def clamp(self, y: Tensor) -> Tensor:
        """Replace each value by the nearest one in the interval.

        Args:
            y: Values in data units.

        Returns:
            The clamped values. A value that was rounded onto a finite open bound is moved inside it.
        """
        return y.clamp(*self.compute_extremes())

    def compute_extremes(self) -> tuple[Tensor, Tensor]:
        """Compute the range of the floating-point numbers in the interval.

        Returns:
            The minimum and the maximum. An infinite bound is returned unchanged.
        """
        minimum = torch.where(self.is_lower_closed, self.lower, _move_inside_bound(self.lower, 1))
        maximum = torch.where(self.is_upper_closed, self.upper, _move_inside_bound(self.upper, -1))
        return minimum, maximum


class Growth(NamedTuple):
    """The growth rate of ``|to_data(x)|`` in one tail, which determines the moments that exist.

    Both fields are 0 for a bounded tail.

    Args:
        power: The tail grows like ``|x|^power``. This is infinite for an exponential tail.
        exp_power: An exponential tail grows like ``exp(|x|^exp_power)``. This is 0 for any other tail.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Growth
        >>> like = torch.zeros(())
        >>> Growth.polynomial(like, 2).compose(Growth.polynomial(like, 3)).power.item()
        6.0
    """

    power: Tensor
    exp_power: Tensor

    @classmethod
    def polynomial(cls, like: Tensor, power: Tensor | float) -> Growth:
        """Create the growth rate of ``|x|^power``.

        Args:
            like: A tensor on the device of the result.
            power: The exponent. Use 0 for a bounded tail, and infinity for ``exp(|x|)``.

        Returns:
            The growth rate, in float64 and without a gradient.
        """
        power = torch.as_tensor(power, dtype=torch.float64, device=like.device).detach()
        return cls(power, power.isinf().double())

    def compose(self, inner: Growth) -> Growth:
        """Compute the growth rate of a composition of two maps, of which this is the outer one.

        Args:
            inner: The growth rate of the map that is applied first.

        Returns:
            The growth rate of the composition.
        """
        is_bounded = (self.power == 0) | (inner.power == 0)
        power = self.power * inner.power
        exp_power = torch.where(self.exp_power > 0, self.exp_power * inner.power, inner.exp_power)
        return Growth(torch.where(is_bounded, 0.0, power), torch.where(is_bounded, 0.0, exp_power))


def _move_inside_bound(bound: Tensor, direction: int) -> Tensor:
    """Return the nearest number inside a finite bound, at a distance that is not subnormal.

    An infinite bound is unchanged, so that clamping does not hide an overflow.
    """
    detached = bound.detach()
    spacing = (torch.nextafter(detached, detached.new_tensor(direction * math.inf)) - detached).abs()
    step = torch.where(detached.isfinite(), spacing.clamp_min(torch.finfo(bound.dtype).tiny), 0.0)
    return bound + direction * step
