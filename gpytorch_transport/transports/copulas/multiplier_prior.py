"""The support, density and tail index of a variance multiplier with a ``torch.distributions`` prior."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

#: The tail index of a multiplier that has every moment but no upper bound. Infinity means that it is bounded.
ALL_MOMENTS_TAIL_INDEX = 1e12

# These families have every moment, and some of their exponential moments may also be finite.
_LIGHT_TAILED_FAMILIES = (
    distributions.Gamma,
    distributions.Chi2,
    distributions.Exponential,
    distributions.Weibull,
    distributions.HalfNormal,
)
_TAIL_INDEX_GETTERS: dict[type, Callable[..., Tensor | float]] = {
    distributions.InverseGamma: lambda distribution: distribution.concentration,
    distributions.Pareto: lambda distribution: distribution.alpha,
    distributions.FisherSnedecor: lambda distribution: distribution.df2 / 2,
    distributions.HalfCauchy: lambda _: 1.0,
    **dict.fromkeys([distributions.LogNormal, *_LIGHT_TAILED_FAMILIES], lambda _: ALL_MOMENTS_TAIL_INDEX),
}


class MultiplierPrior:
    """The prior of ``v``, as a density of an unconstrained variable ``u`` that covers its support.

    The components of a ``MixtureSameFamily`` have different modes, so they are integrated separately, along a
    last dimension. For any other distribution, that dimension has size 1.

    Args:
        distribution: The distribution of ``v``.
        declared_tail_index: The user's tail index, or None to look it up by the class of ``distribution``.

    Attributes:
        batch_shape: The batch shape of ``distribution``.
        component_count: The number of mixture components.
        tail_index: The order below which the moments of ``v`` are known to exist.
        is_tail_exact: Whether ``tail_index`` also determines the expectations that are infinite.

    Raises:
        ValueError: If ``distribution`` is not a continuous distribution of one positive number.
    """

    def __init__(self, distribution: Distribution, declared_tail_index: float | None) -> None:
        self.batch_shape = distribution.batch_shape
        self._log_weights = None
        self.component_count = 1
        if isinstance(distribution, distributions.MixtureSameFamily):
            self._log_weights = distribution.mixture_distribution.logits
            distribution = distribution.component_distribution
            self.component_count = distribution.batch_shape[-1]
        self._distribution = distribution

        support: Any = distribution.support  # Only some constraint classes have bounds.
        self._lower = getattr(support, "lower_bound", -1.0)
        self._upper = getattr(support, "upper_bound", None)
        allows_negative = (torch.as_tensor(self._lower, device="cpu") < 0).any()
        if distribution.event_shape or support.is_discrete or allows_negative:
            raise ValueError(
                f"mixing must be a continuous distribution of one positive number, but {distribution} has "
                f"support {support} and event shape {tuple(distribution.event_shape)}. Use, for example, "
                "LogNormal, Gamma or InverseGamma."
            )
        if self._upper is not None and torch.as_tensor(self._upper, device="cpu").isinf().all():
            self._upper = None
        self.tail_index, self.is_tail_exact = self._find_tail_index(declared_tail_index)

    def evaluate_density(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Compute ``log v`` and the log density of ``u``, which broadcasts against ``batch x components``."""
        if self._log_weights is None:
            u = u.squeeze(-1)
        if self._upper is None:
            v = self._lower + u.exp()
            log_derivative = u
        else:
            width = torch.as_tensor(self._upper - self._lower, dtype=u.dtype, device=u.device)
            v = self._lower + width * u.sigmoid().clamp(1e-300, 1 - 2**-50)
            log_derivative = width.log() + logsigmoid(u) + logsigmoid(-u)
        log_v, log_density = torch.broadcast_tensors(v.log(), self._distribution.log_prob(v) + log_derivative)
        if self._log_weights is None:
            return log_v.unsqueeze(-1), log_density.unsqueeze(-1)
        return log_v, log_density + self._log_weights

    def _find_tail_index(self, declared_tail_index: float | None) -> tuple[Tensor | float, bool]:
        """Return the tail index, and whether it is exact."""
        if self._upper is not None:
            return math.inf, True
        # If all moments exist, only the lognormal is known to have no finite exponential moment.
        if declared_tail_index is not None:
            return declared_tail_index, bool(declared_tail_index != ALL_MOMENTS_TAIL_INDEX)
        family = type(self._distribution)
        if family not in _TAIL_INDEX_GETTERS:
            return 0.0, False
        tail_index = _TAIL_INDEX_GETTERS[family](self._distribution)
        if self.component_count > 1 and isinstance(tail_index, Tensor):
            tail_index = tail_index.amin(-1)
        return tail_index, family not in _LIGHT_TAILED_FAMILIES
