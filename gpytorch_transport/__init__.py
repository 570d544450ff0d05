"""Transport processes for GPyTorch: learned warps and copulas for non-Gaussian GP regression."""

from . import kernels, metrics, settings, transports
from .distributions import TransportDistribution, TransportMixture
from .likelihoods import FixedNoiseTransportLikelihood, MultitaskTransportLikelihood, TransportLikelihood
from .models import (
    ArchimedeanProcess,
    AveragedModel,
    DeepTransportGP,
    TransportExactGP,
    TransportNeighborGP,
    TransportSeriesGP,
    TransportSparseGP,
)
from .training import FitReport, TransportLeaveOneOutPseudoLikelihood, average, fit

# These import scikit-learn, which would increase the import time of the package by half.
lazy from .regressor.estimator import TransportRegressor
lazy from .saving import load, save

__all__ = [
    "ArchimedeanProcess",
    "AveragedModel",
    "DeepTransportGP",
    "FitReport",
    "FixedNoiseTransportLikelihood",
    "MultitaskTransportLikelihood",
    "TransportDistribution",
    "TransportExactGP",
    "TransportLeaveOneOutPseudoLikelihood",
    "TransportLikelihood",
    "TransportMixture",
    "TransportNeighborGP",
    "TransportRegressor",
    "TransportSeriesGP",
    "TransportSparseGP",
    "average",
    "fit",
    "kernels",
    "load",
    "metrics",
    "save",
    "settings",
    "transports",
]
