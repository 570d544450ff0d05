"""Transport process models, which combine training data, a latent prior and a transport likelihood."""

from .archimedean import ArchimedeanProcess
from .averaged import AveragedModel
from .base import TransportModel as TransportModel
from .exact import TransportExactGP
from .neighbors import TransportNeighborGP
from .series import TransportSeriesGP
from .sparse import TransportSparseGP
from .standard import ConstantMeanGP, ConstantMeanNeighborGP, ConstantMeanSparseGP, DeepTransportGP

__all__ = [
    "ArchimedeanProcess",
    "AveragedModel",
    "ConstantMeanGP",
    "ConstantMeanNeighborGP",
    "ConstantMeanSparseGP",
    "DeepTransportGP",
    "TransportExactGP",
    "TransportNeighborGP",
    "TransportSeriesGP",
    "TransportSparseGP",
]
