"""Argument validation and warnings. An error names the argument, the first invalid row and a correction."""

import contextlib
import functools
import os
import reprlib
import warnings

import gpytorch
import numpy as np
import torch
from torch import Tensor

# A warning is attributed to the innermost stack frame outside these paths.
_LIBRARY_PATH_PREFIXES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.dirname(file) + os.sep for file in (gpytorch.__file__, torch.__file__)),
    contextlib.__file__,
    functools.__file__,
    os.path.dirname(np.__file__) + os.sep,  # `np.errstate` adds a frame as a decorator.
)


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the line of user code that called the package."""
    warnings.warn(message, category, skip_file_prefixes=_LIBRARY_PATH_PREFIXES)


def require_elementwise(
    is_valid: Tensor,
    values: Tensor,
    name: str,
    rule: str,
    hint: str,
    row_dim: int = -1,
    error_type: type[ValueError] = ValueError,
) -> None:
    """Raise an error for the first entry of ``values`` at which ``is_valid`` is false.

    Args:
        is_valid: A boolean tensor that broadcasts with ``values``.
        values: The values of the argument.
        name: The name of the argument.
        rule: The words that follow "must" in the message, such as ``"be finite"``.
        hint: A sentence that tells the user how to correct the argument.
        row_dim: The negative dimension of ``values`` that indexes rows.
        error_type: The class of the exception.
    """
    if is_valid.all():
        return
    is_valid, values = torch.broadcast_tensors(torch.atleast_1d(is_valid), values)
    index = tuple((~is_valid).nonzero()[0].tolist())
    position = f"row {index[max(row_dim, -len(index))]}"
    if len(index) > 1:
        position += f" (index {index})"
    raise error_type(f"{name} must {rule}, but {position} is {values[index].item():.6g}. {hint}")


def require_flags(**flags: object) -> None:
    """Require booleans. The truth value of a list, a string or a variance would be misread silently."""
    for name, value in flags.items():
        scalar = value.item() if isinstance(value, np.generic | Tensor) and value.ndim == 0 else value
        if not (isinstance(scalar, int) and scalar in (0, 1)):
            raise TypeError(f"{name} must be True or False, but got {reprlib.repr(value)}.")


def require_real(values: object, name: str) -> None:
    """Require a tensor of integers, float32 or float64."""
    if not isinstance(values, Tensor):
        raise TypeError(
            f"{name} must be a tensor, but got {type(values).__name__}. Convert it with torch.as_tensor."
        )
    if values.is_complex() or (values.is_floating_point() and values.element_size() < 4):
        raise TypeError(
            f"{name} must be float32 or float64, but has dtype {values.dtype}. Convert it with .double()."
        )


def require_finite(values: Tensor, name: str, row_dim: int = -1) -> None:
    """Require a real tensor without NaN or infinity."""
    require_real(values, name)
    require_elementwise(
        values.isfinite(), values, name, "be finite", "Drop that row or impute its value.", row_dim
    )


def require_resolution(rounded: Tensor, exact: Tensor, name: str, row_dim: int = -1) -> None:
    """Require that conversion to floating point preserves the differences between rows.

    Args:
        rounded: The values after the conversion, minus an offset.
        exact: The original values, minus the same offset.
        name: The name of the argument.
        row_dim: The dimension that indexes rows.
    """
    lower, upper = exact.aminmax(dim=row_dim, keepdim=True)
    error = rounded - exact
    error_range = error.amax(row_dim, keepdim=True) - error.amin(row_dim, keepdim=True)
    if (error_range > 1e-3 * (upper - lower)).any():
        raise ValueError(
            f"{name} holds integers or times whose differences are too small for floating point at their "
            "magnitude. Subtract an offset, such as their minimum."
        )


def require_event_shape(values: Tensor, name: str, event_shape: tuple[int, ...]) -> None:
    """Require that the last dimensions of ``values`` are ``event_shape``, without broadcasting."""
    if values.shape[values.dim() - len(event_shape) :] == event_shape:
        return
    if values.shape[-len(event_shape) - 1 :] == (*event_shape, 1):
        hint = "Drop the last dimension with .squeeze(-1)."
    elif len(event_shape) == 1:
        hint = "Pass one value for each row of inputs; several outputs need MultitaskTransportLikelihood."
    else:
        hint = "Pass one row for each row of inputs, and one column for each task."
    raise ValueError(
        f"{name} must have a shape that ends in {tuple(event_shape)}, but has {tuple(values.shape)}. {hint}"
    )


def require_broadcast(
    shape: tuple[int, ...], name: str, other_shape: tuple[int, ...], other_name: str
) -> None:
    """Require that two batch shapes broadcast."""
    size_pairs = zip(reversed(shape), reversed(other_shape), strict=False)
    if any(size != other_size and 1 not in (size, other_size) for size, other_size in size_pairs):
        raise ValueError(
            f"{name} has batch shape {tuple(shape)}, which does not broadcast with {tuple(other_shape)} of "
            f"{other_name}. Use the same batch shape."
        )


def require_count(value: object, name: str) -> int:
    """Require a positive integer, and return it as an ``int``."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, but got {value!r}.")
    return value.__index__()
