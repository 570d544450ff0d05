"""The Gaussian copula."""

from typing import override

from .copula import EllipticalCopula
from .mixing import Mixing, UnitMixing


class Gaussian(EllipticalCopula):
    """The Gaussian copula, whose variance multiplier is always 1. ``copula=None`` selects it.

    Args:
        batch_shape: The batch shape. This copula has no hyperparameters.
    """

    @override
    def get_mixing(self) -> Mixing:
        return UnitMixing()
