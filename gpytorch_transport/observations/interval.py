"""Censored targets, whose latent value is known only to lie at or beyond a bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from ..numerics.special import normal_log_survival
from ..transports import Warp
from .base import ObservationModel, TiltedMoments

# Beyond these standardized distances the formulas lose all precision. A site is then equivalent to an exact
# observation, or to no observation.
_MIN_SCORE = -200.0
_MAX_SCORE = 20.0


@dataclass(frozen=True, eq=False)
class CensoredObservations(ObservationModel):
    """One-sided intervals that begin at the rows' latent values.

    Attributes:
        side: -1 at a closed lower bound, 1 at a closed upper bound, and 0 at a directly observed row.
    """

    side: Tensor

    @property
    @override
    def needs_site(self) -> Tensor:
        return self.side != 0

    @override
    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> CensoredObservations:
        return CensoredObservations(function(self.side))

    @override
    def compute_tilted_moments(self, cavity_mean: Tensor, cavity_stddev: Tensor) -> TiltedMoments:
        score = (self.side * cavity_mean / cavity_stddev).clamp(_MIN_SCORE, _MAX_SCORE)
        hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(score * -math.sqrt(0.5))
        return TiltedMoments(self.side * score, self.side * hazard, hazard * (hazard + score))

    @override
    def compute_log_mass(self, cavity_mean: Tensor, cavity_stddev: Tensor) -> Tensor:
        return normal_log_survival(-self.side * cavity_mean / cavity_stddev)


def find_censored_observations(warp: Warp, y: Tensor) -> CensoredObservations | None:
    """Return the model of the targets ``y`` that ``warp`` censors, or None if there are none."""
    side = warp.get_censored_side(y)
    return None if side is None else CensoredObservations(side)
