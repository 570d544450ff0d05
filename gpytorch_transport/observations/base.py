"""The interface of an observation model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

from torch import Tensor


class TiltedMoments(NamedTuple):
    """The moments of a Gaussian cavity times a row's likelihood, in units of the cavity's standard deviation.

    Attributes:
        cavity_mean: The cavity mean at which they were computed. A model may clip it to avoid cancellation.
        mean_shift: The tilted mean minus ``cavity_mean``.
        variance_reduction: One minus the tilted variance. It must lie in ``(0, 1)``.
    """

    cavity_mean: Tensor
    mean_shift: Tensor
    variance_reduction: Tensor


class ObservationModel(ABC):
    """The likelihood of rows whose noisy latent value is not observed directly.

    Expectation propagation replaces each such row by a Gaussian pseudo-observation. Tensors have shape
    ``... x n``. A cavity is the distribution of a row's noisy latent value given all the other rows, measured
    from that row's entry in ``LatentObservations.values``.

    A likelihood attaches a model by overriding ``_create_observation_model``.
    """

    @property
    @abstractmethod
    def needs_site(self) -> Tensor:
        """A mask of the rows that this model describes. The others are observed directly."""

    @abstractmethod
    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return the model with ``function``, which selects or reshapes rows, applied to its tensors."""

    @abstractmethod
    def compute_tilted_moments(self, cavity_mean: Tensor, cavity_stddev: Tensor) -> TiltedMoments:
        """Compute each row's tilted moments. They must be finite at the directly observed rows too."""

    @abstractmethod
    def compute_log_mass(self, cavity_mean: Tensor, cavity_stddev: Tensor) -> Tensor:
        """Compute the logarithm of each row's likelihood, integrated over its cavity.

        The evidence omits the warp's log derivative at these rows, so a density must be one in data units.
        """
