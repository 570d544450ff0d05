"""Validate a surrogate's training data."""

import torch
from torch import Tensor

from .._core.validation import require_elementwise, require_finite, require_resolution


def validate_training_data(
    train_X: Tensor, train_Y: Tensor, train_Yvar: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Check the training data, and convert integer tensors to floating point.

    Args:
        train_X: Inputs of shape ``batch x n x d``.
        train_Y: Targets of shape ``batch x n x m``.
        train_Yvar: Noise variances with the shape of ``train_Y``, or None.

    Returns:
        The three arguments. An integer tensor gets the dtype of the first floating-point one, or float64.

    Raises:
        ValueError: If a value is not finite, the shapes do not match, a variance is negative, or the
            conversion loses the differences between integers.
    """
    arguments = {"train_X": train_X, "train_Y": train_Y}
    if train_Yvar is not None:
        arguments["train_Yvar"] = train_Yvar
    for name, values in arguments.items():
        require_finite(values, name, row_dim=-2)
    _require_matching_shapes(train_X, train_Y)
    if train_Yvar is not None:
        require_elementwise(
            train_Yvar >= 0, train_Yvar, "train_Yvar", "not be negative", "Give variances.", row_dim=-2
        )

    float_dtypes = (values.dtype for values in arguments.values() if values.is_floating_point())
    dtype = next(float_dtypes, torch.float64)
    converted = {name: _convert_to_float(values, dtype, name) for name, values in arguments.items()}
    return converted["train_X"], converted["train_Y"], converted.get("train_Yvar")


def _require_matching_shapes(train_X: Tensor, train_Y: Tensor) -> None:
    """Raise for empty data or unequal row counts. BoTorch reports an unequal number of dimensions."""
    has_mismatch = train_X.dim() == train_Y.dim() and train_X.shape[:-1] != train_Y.shape[:-1]
    if train_X.dim() < 2 or not train_Y.numel() or has_mismatch:
        raise ValueError(
            "train_X and train_Y must have shapes batch x n x d and batch x n x m, with at least one row, "
            f"but have {tuple(train_X.shape)} and {tuple(train_Y.shape)}."
        )


def _convert_to_float(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Convert an integer or boolean tensor to ``dtype``. A floating-point tensor keeps its dtype."""
    if values.is_floating_point():
        return values
    converted = values.to(dtype)
    if values.dtype == torch.int64:
        offset = values.amin(-2, keepdim=True)
        rounded_differences = converted.double() - offset.to(dtype).double()
        require_resolution(rounded_differences, (values - offset).double(), name, row_dim=-2)
    return converted
