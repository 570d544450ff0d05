"""The latent prior that a model passes to its likelihood."""

from typing import NamedTuple

from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from .base import Solver


class PriorContext(NamedTuple):
    """What a likelihood needs from a model, and GPyTorch's losses do not pass to it.

    Attributes:
        solver: The solver of the prior's covariance, or None for the exact one.
        warp_inputs: The ``batch x n x d`` inputs of a warp that depends on them, or None.
        series_labels: The series index of each row, or None for a single series.
    """

    solver: Solver | None = None
    warp_inputs: Tensor | None = None
    series_labels: Tensor | None = None


class LatentPrior(MultivariateNormal):
    """The ``MultivariateNormal`` from a model's ``forward``, together with a :class:`PriorContext`."""

    context = PriorContext()


def attach_context(normal: MultivariateNormal, context: PriorContext) -> MultivariateNormal:
    """Return ``normal`` as a :class:`LatentPrior` with ``context``, or unchanged if that is empty."""
    if all(field is None for field in context):
        return normal
    prior = object.__new__(LatentPrior)  # The constructor would validate and broadcast the arguments again.
    prior.__dict__.update(vars(normal))
    prior.context = context
    return prior


def get_context(normal: MultivariateNormal) -> PriorContext:
    """Return the context of a :class:`LatentPrior`, or the empty context for any other normal."""
    return normal.context if isinstance(normal, LatentPrior) else LatentPrior.context
