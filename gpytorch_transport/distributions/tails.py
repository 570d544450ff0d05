"""Decide from the tail growth rates which moments exist. Quadrature cannot detect divergence."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..transports import Mixing
from ..transports.warps.support import Growth

#: The largest data value that is computed. It leaves a margin below overflow for derivatives.
MAX_VALUE = 1e290
# A power that was set to a boundary value differs from it, in either direction, by its constraint's rounding.
_ROUNDING_FACTOR = 1 + 1e-6


def find_divergent_tails(growth: Sequence[Growth], mixing: Mixing, order: int) -> list[Tensor]:
    """Return two masks: where the lower and where the upper tail makes the moment of ``order`` infinite."""
    tail_index = mixing.tail_index(growth[0].power)

    def is_divergent(tail: Growth) -> Tensor:
        # For growth like exp(c x^2), existence depends on c. The adaptive rule's overflow test decides that.
        diverges_under_normal = tail.exp_power > 2 * _ROUNDING_FACTOR
        diverges_under_power_law = (order * _ROUNDING_FACTOR * tail.power >= tail_index) & (tail.power > 0)
        return torch.where(tail_index.isinf(), diverges_under_normal, diverges_under_power_law)

    lower_diverges, upper_diverges = map(is_divergent, growth)
    mixing.require_declared_tail(lower_diverges | upper_diverges, f"The moment of order {order}")
    return [lower_diverges, upper_diverges]


def mark_divergent(mean: Tensor, lower_diverges: Tensor, upper_diverges: Tensor) -> Tensor:
    """Return ``mean``, with an infinity where one tail diverges and NaN where both do."""
    mean = torch.where(upper_diverges, math.inf, mean)
    mean = torch.where(lower_diverges, -math.inf, mean)
    return torch.where(lower_diverges & upper_diverges, math.nan, mean)
