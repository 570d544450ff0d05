"""Prior and predictive distributions of transport processes, in data units."""

from .archimedean import ArchimedeanDistribution
from .joint import TransportDistribution
from .marginals import TransportMarginals
from .mixture import TransportMixture
from .predictive import Predictive
from .prior import TransportPrior
from .series import SeriesPrior

__all__ = [
    "ArchimedeanDistribution",
    "Predictive",
    "SeriesPrior",
    "TransportDistribution",
    "TransportMarginals",
    "TransportMixture",
    "TransportPrior",
]
