"""Hyperparameter optimization, averaging over hyperparameters, and training objectives."""

from .averaging import average
from .fitting import FitReport, fit
from .leave_one_out import TransportLeaveOneOutPseudoLikelihood

__all__ = ["FitReport", "TransportLeaveOneOutPseudoLikelihood", "average", "fit"]
