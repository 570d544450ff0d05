"""Validate the arrays and DataFrames that users pass to the regressor, and convert them to float64."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from .._core.columns import Numbers, convert_to_frame, convert_to_numbers, get_labels, select_columns
from .._core.validation import require_elementwise, require_resolution

# Empty and non-finite arrays pass `check_array`, so that our errors can name the row and the column.
_CHECK_ARRAY_OPTIONS = {"dtype": np.float64, "ensure_all_finite": False, "ensure_min_samples": 0}
# For ticks of a day, a second, a millisecond, a microsecond and a nanosecond.
_TICKS_PER_SECOND = np.array([1 / 86400, 1.0, 1e3, 1e6, 1e9])


class TrainingData(NamedTuple):
    """Finite training data in float64.

    Attributes:
        inputs: The ``n x d`` inputs minus ``input_offset``. Times are in seconds.
        input_offset: For each column, zero or the value whose subtraction preserves the differences between
            large integers or times.
        column_labels: The column labels of a DataFrame as strings, or an empty list. scikit-learn's
            ``feature_names_in_`` exists only if the labels were strings already.
        targets: The ``n`` targets, in data units.
    """

    inputs: np.ndarray
    input_offset: np.ndarray
    column_labels: list[str]
    targets: np.ndarray


def read_training_data(estimator: BaseEstimator, X: ArrayLike, y: ArrayLike) -> TrainingData:
    """Validate ``X`` and ``y``, and set ``n_features_in_`` and ``feature_names_in_`` on ``estimator``."""
    frame = convert_to_frame(X)
    inputs = _read_matrix(estimator, X, frame, y=y, reset=True)
    targets = _read_targets(y, row_count=len(inputs.values))
    input_offset = inputs.find_offset()
    return TrainingData(inputs.subtract(input_offset), input_offset, get_labels(frame), targets)


def read_prediction_inputs(
    estimator: BaseEstimator, X: ArrayLike, expected_labels: list[str], tick_minima: np.ndarray | None = None
) -> Numbers:
    """Validate the inputs of a prediction.

    Args:
        estimator: The fitted estimator.
        X: The ``m x d`` inputs.
        expected_labels: The column labels of the training table, or an empty list.
        tick_minima: The minimum of each training column, if ``estimator`` was fitted by a release that read
            Polars and Arrow times as ticks. Such times are then converted to ticks too.

    Returns:
        Finite inputs, with the columns in the order of ``expected_labels``.
    """
    if type(X) is np.ndarray and X.dtype == np.float64 and not expected_labels:
        is_valid = X.shape[1:] == (estimator.n_features_in_,) and X.size > 0 and np.isfinite(X).all()
        if is_valid:
            return Numbers(X)  # scikit-learn's validation would take longer than evaluating the kernel.
    frame = convert_to_frame(X)
    if frame is not None:
        frame = select_columns(frame, expected_labels)
    inputs = _read_matrix(estimator, X, frame, y="no_validation", reset=False)
    if tick_minima is not None and frame is not None and not frame.implementation.is_pandas_like():
        ticks_per_second = _infer_ticks_per_second(frame, inputs.values, tick_minima)
        return Numbers(inputs.values * ticks_per_second, inputs.remainders * ticks_per_second)
    return inputs


def read_bounds(bounds: Any) -> tuple[float, float]:
    """Validate the ``bounds`` argument, and return two ordered floats. None becomes an infinite bound."""
    message = (
        "bounds must be (lower, upper) with lower < upper, and None for an unbounded side, but got "
        f"{bounds!r}."
    )
    try:
        lower, upper = bounds
        lower = -math.inf if lower is None else float(lower)
        upper = math.inf if upper is None else float(upper)
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if not lower < upper:
        raise ValueError(message)
    return lower, upper


def _read_matrix(
    estimator: BaseEstimator, X: ArrayLike, frame: nw.DataFrame | None, y: ArrayLike, reset: bool
) -> Numbers:
    """Convert ``frame``, or ``X`` if it is not a table. ``validate_data`` takes ``y`` and ``reset``."""
    numbers = convert_to_numbers(X if frame is None else frame, "X")
    values = check_array(
        numbers.values, estimator=estimator, input_name="X", order="C", **_CHECK_ARRAY_OPTIONS
    )
    labeled_values = values if frame is None else frame.to_native()
    validate_data(estimator, labeled_values, y, reset=reset, skip_check_array=True)
    _require_finite(values, "X", get_labels(frame))
    return Numbers(values, numbers.remainders)


def _read_targets(y: ArrayLike, row_count: int) -> np.ndarray:
    """Convert ``y`` to ``row_count`` finite floats, whose rounding does not remove their differences."""
    numbers = convert_to_numbers(y, "y")
    values = check_array(numbers.values, ensure_2d=False, input_name="y", **_CHECK_ARRAY_OPTIONS)
    values = column_or_1d(values, warn=True)
    if len(values) != row_count:
        raise ValueError(
            f"X has {row_count} rows and y has {len(values)}, which are inconsistent numbers of samples. "
            "Pass one target for each row."
        )
    _require_finite(values, "y")
    exact_targets = Numbers(values, np.ravel(numbers.remainders))
    rounded_targets = exact_targets.subtract(0.0)
    offset = exact_targets.find_offset()
    rounded_differences = torch.tensor(rounded_targets - offset)
    exact_differences = torch.tensor(exact_targets.subtract(offset))
    require_resolution(rounded_differences, exact_differences, "y")
    return rounded_targets


def _infer_ticks_per_second(frame: nw.DataFrame, seconds: np.ndarray, tick_minima: np.ndarray) -> np.ndarray:
    """Infer the time unit of each training column of a regressor from a file of format version 1 or 2.

    The file does not record the unit. The candidate units differ by a factor of at least 1000, so the
    magnitude of a date identifies it. Columns that are not times get a factor of 1.
    """
    ticks_per_second = np.ones(len(tick_minima))
    for index, (label, dtype) in enumerate(frame.schema.items()):
        if not dtype.is_temporal():
            continue
        if dtype not in (nw.Date, nw.Datetime) or tick_minima[index] == 0:
            raise ValueError(
                f"This regressor was saved without the time unit of column {label!r}. Fit it again, or pass "
                "that column as the numbers that it was fitted to."
            )
        candidate_magnitudes = _TICKS_PER_SECOND * max(abs(seconds[:, index]).max(), 1.0)
        log_ratios = np.log(candidate_magnitudes / abs(tick_minima[index]))
        ticks_per_second[index] = _TICKS_PER_SECOND[abs(log_ratios).argmin()]
    return ticks_per_second


def _require_finite(values: np.ndarray, name: str, labels: Sequence[str] = ()) -> None:
    """Require at least one row and only finite entries. The error names the column by ``labels``, if any."""
    if not len(values):
        raise ValueError(f"{name} has no rows: its shape is {values.shape}. Pass at least one row.")
    if np.isfinite(values).all():
        return
    rule = "be finite, with no NaN or inf"
    hint = "Drop that row or impute the value."
    tensor = torch.tensor(np.ascontiguousarray(values))
    if labels:
        for label, column in zip(labels, tensor.unbind(-1), strict=True):
            require_elementwise(column.isfinite(), column, f"{name}'s column {label!r}", rule, hint)
    require_elementwise(tensor.isfinite(), tensor, name, rule, hint, row_dim=-tensor.dim())
