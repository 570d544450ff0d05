"""Counterparts of GPyTorch's Gaussian likelihoods, which combine noise with a warp and a copula."""

from .base import TransportLikelihoodBase
from .fixed_noise import FixedNoiseTransportLikelihood
from .multitask import MultitaskTransportLikelihood
from .single_task import TransportLikelihood

__all__ = [
    "FixedNoiseTransportLikelihood",
    "MultitaskTransportLikelihood",
    "TransportLikelihood",
    "TransportLikelihoodBase",
]
