"""Convert and validate the arguments of the metrics and the plots."""

from typing import Literal

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.validation import require_broadcast, require_finite
from ..distributions import Predictive, TransportDistribution

type Prediction = Predictive | MultivariateNormal
type Values = Tensor | ArrayLike


def convert_arguments(prediction: Prediction, y: Values, name: str = "y") -> tuple[Predictive, Tensor]:
    """Convert and validate the two arguments that every score takes.

    Args:
        prediction: The predictive distribution.
        y: One observed value for each of its points.
        name: The name of ``y`` in error messages.

    Returns:
        ``prediction`` as a ``Predictive``, and ``y`` as a floating-point tensor on the same device.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.
    """
    predictive = convert_to_predictive(prediction)
    template = torch.atleast_1d(predictive.point_template)
    values = convert_to_tensor(y, name)
    values = values.to(template.device, torch.promote_types(values.dtype, template.dtype))
    return predictive, align_with_points(values, name, template.shape, predictive.row_dim)


def convert_to_predictive(prediction: Prediction) -> Predictive:
    """Give any supported prediction the interface of a ``Predictive``.

    Args:
        prediction: A ``Predictive`` or a ``MultivariateNormal``.

    Returns:
        ``prediction`` itself, or an equivalent ``TransportDistribution`` if it is Gaussian.

    Raises:
        TypeError: If ``prediction`` has another type.
    """
    if isinstance(prediction, MultivariateNormal):
        return TransportDistribution.from_gaussian(prediction)
    if not isinstance(prediction, Predictive):
        raise TypeError(
            f"prediction must be a distribution, but got {type(prediction).__name__}. Pass "
            "likelihood(model(x)) in eval mode, or a regressor's predict_distribution(X)."
        )
    return prediction


def convert_to_tensor(values: Values, name: str) -> Tensor:
    """Convert real numbers to a tensor with at least one dimension.

    Args:
        values: A tensor, an array, a list, a Series or a scalar.
        name: The name of ``values`` in error messages.

    Returns:
        A tensor. Unless ``values`` is a tensor or float32, its dtype is float64. Masked entries are NaN.

    Raises:
        TypeError: If ``values`` is not real-valued.
    """
    if isinstance(values, Tensor):
        return torch.atleast_1d(values)
    try:
        array = np.atleast_1d(values)
        casting: Literal["unsafe", "same_kind"] = "unsafe" if array.dtype == object else "same_kind"
        array = array.astype("f4" if array.dtype == "f4" else "f8", casting=casting)
        return torch.from_numpy(np.ma.filled(array, np.nan))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor, array, list or Series of real numbers: {error}") from error


def align_with_points(
    y: Tensor, name: str, point_shape: torch.Size, row_dim: int, allow_any_row_count: bool = False
) -> Tensor:
    """Flatten ``y`` if it is a column vector, and validate it against the points of a prediction.

    Args:
        y: The observed values.
        name: The name of ``y`` in error messages.
        point_shape: The shape of the points, including the batch dimensions.
        row_dim: The dimension of the rows: -1, or -2 if a task dimension follows.
        allow_any_row_count: Whether the number of rows may differ from that of the points.

    Returns:
        ``y``, with its rows in dimension ``row_dim``.

    Raises:
        ValueError: If ``y`` is not finite, or its shape does not match ``point_shape``.
    """
    is_column = row_dim == -1 and y.dim() > 1 and y.shape[-1] == 1
    # For a prediction of one point, a last dimension of size 1 can be the row dimension itself.
    if is_column and (allow_any_row_count or point_shape[-1] > 1 or y.dim() > len(point_shape)):
        y = y.squeeze(-1)
    first_compared_dim = 1 if allow_any_row_count else 0
    event_shape = y.shape[row_dim:][first_compared_dim:]
    expected_event_shape = point_shape[row_dim:][first_compared_dim:]
    if y.dim() < -row_dim or event_shape != expected_event_shape:
        raise ValueError(
            f"{name} has shape {tuple(y.shape)}, but the prediction's points have {tuple(point_shape)}. Pass "
            f"one value for each row{' and task' if row_dim == -2 else ''}."
        )
    require_broadcast(y.shape[:row_dim], name, point_shape[:row_dim], "the prediction")
    require_finite(y, name, row_dim)
    return y
