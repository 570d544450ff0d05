"""Distinguish failures at particular parameter values from errors in the code or the data."""

import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError

from .upstream import NUMERICAL_ERROR_PREFIXES

#: The exceptions that a model raises for a batch shape or a row subset that it does not support.
SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)


class NumericalError(RuntimeError):
    """A computation failed at the current parameter values."""


class DomainError(ValueError):
    """A value is outside the domain that the current parameter values define."""


_NUMERICAL_ERRORS = (
    NumericalError,
    DomainError,
    NanError,
    NotPSDError,
    torch.linalg.LinAlgError,
    np.linalg.LinAlgError,
    FloatingPointError,
    OverflowError,
)


def is_numerical_failure(error: BaseException) -> bool:
    """Return whether other parameter values could avoid ``error``."""
    return isinstance(error, _NUMERICAL_ERRORS) or str(error).startswith(NUMERICAL_ERROR_PREFIXES)
