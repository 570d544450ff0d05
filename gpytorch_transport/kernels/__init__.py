"""Kernels that GPyTorch does not provide. All of GPyTorch's own kernels work without changes."""

from . import upstream_traits  # noqa: F401  (The import registers the traits of GPyTorch's kernels.)
from .brownian import BrownianKernel
from .cycle import CycleKernel
from .hyperbolic import HyperbolicKernel
from .spectral_mixture import initialize_spectral_mixture

__all__ = ["BrownianKernel", "CycleKernel", "HyperbolicKernel", "initialize_spectral_mixture"]
