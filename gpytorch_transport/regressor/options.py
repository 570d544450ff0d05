"""The constructor arguments of the regressor, as the fitting pipeline receives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeIs

import numpy as np
from gpytorch.kernels import Kernel
from sklearn.utils.validation import check_random_state

from .._core.files import PathLike
from ..transports import EllipticalCopula, Warp

Auto = Literal["auto"]
Approximation = Literal["exact", "neighbors", "inducing"]


@dataclass(frozen=True)
class RegressorOptions:
    """The unvalidated constructor arguments of ``TransportRegressor``, which documents them."""

    kernel: Kernel | Auto | None
    warp: Warp | Sequence[Warp] | Auto | None
    copula: EllipticalCopula | Auto | None
    bounds: tuple[float | None, float | None] | None
    averaging: bool
    drop_outliers: bool
    approximation: Approximation | Auto
    neighbors: int
    inducing_points: int
    checkpoint: PathLike | None
    random_state: int | np.random.RandomState | None
    progress: bool


def is_auto(value: object) -> TypeIs[Auto]:
    """Return whether ``value`` is the string ``"auto"``, without calling the ``==`` of any other type."""
    return isinstance(value, str) and value == "auto"


def is_default_kernel(kernel: object) -> bool:
    """Return whether this value of the ``kernel`` argument lets the regressor choose the kernel."""
    return kernel is None or is_auto(kernel)


def sample_seed(random_state: int | np.random.RandomState | None) -> int:
    """Sample an integer seed from a scikit-learn ``random_state``."""
    return int(check_random_state(random_state).randint(2**31 - 1))
