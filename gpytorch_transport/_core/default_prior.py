"""The weak prior that ``fit`` and ``average`` use for a parameter to which the user gave no prior."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

#: Reshapes a tensor to ``problems x -1``. The integer counts its dimensions after the model's batch shape.
GroupByProblem = Callable[[Tensor, int], Tensor]


@dataclass
class DefaultPrior:
    """A weak prior, in units that are derived from the data. It also guides the starting values of ``fit``.

    Tensors have shape ``problems x columns``, and are repeated to fill the parameter. A problem is a batch
    element that shares no parameter with the others.

    Attributes:
        center: The mode of the parameter, or of its logarithm if ``is_positive``.
        scale: The standard deviation near the mode, on the same scale. The tails are heavier than normal.
        is_positive: Whether the prior is on the logarithm.
        power: The parameter is measured in the latent targets' standard deviation to this power.
        is_mean: Whether the parameter is measured from the latent targets' mean.
        offset: A function that computes a shift of ``center`` from other parameters.
        minimum: A lower bound, in the parameter's unit of measurement.
        maximum: An upper bound. It is ignored if the user gave a prior, a constraint or a larger value.
        series: For a frequency or a period, the ``problems x n x columns`` inputs on which it acts.
        flat_width: The prior is flat for this many ``scale`` on each side of ``center``.
    """

    center: Tensor | float
    scale: Tensor | float
    is_positive: bool = True
    power: float = 0.0
    is_mean: bool = False
    offset: Callable[[], Tensor] | None = None
    minimum: float = 0.0
    maximum: float | None = None
    series: Tensor | None = None
    flat_width: Tensor | float = 0.0


#: For each parameter: the module that owns it, its name in that module, and its prior.
DefaultPriorEntries = Iterator[tuple[nn.Module, str, DefaultPrior]]


def compute_log_size(size: Tensor) -> Tensor:
    """Compute ``log(size)``, with 0 where ``size`` is 0, as for a constant column."""
    return torch.where(size > 0, size, 1.0).log()
