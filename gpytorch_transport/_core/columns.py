"""Convert the columns of any array or DataFrame to numbers, without rounding integers or times."""

import datetime
import math
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import scipy
import torch

from .memory import require_bytes

# Integers of at least this magnitude are split, because in float64 their differences resemble rounding error.
_MIN_SPLIT_INTEGER = 2**49
_SPLIT_MODULUS = 2**16
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_SECOND = datetime.timedelta(seconds=1)


class Numbers(NamedTuple):
    """An array that is stored as the sum ``values + remainders``, because float64 would round it.

    Attributes:
        values: A float64 array. Times are in whole seconds, and missing entries are NaN. Input that is not
            real-valued is stored unchanged, so that the caller's validation rejects it.
        remainders: The low bits of large integers and the fractions of seconds, or 0.
    """

    values: Any
    remainders: np.ndarray | float = 0.0

    def find_offset(self) -> np.ndarray:
        """Find an offset for each column, after whose subtraction float64 can represent the remainders."""
        has_remainders = np.broadcast_to(self.remainders, self.values.shape).any(0)
        return np.where(has_remainders, self.values.min(0), 0.0)

    def subtract(self, offset: np.ndarray | float) -> np.ndarray:
        """Return the numbers minus ``offset``, in float64."""
        return (self.values - offset) + self.remainders


def convert_to_frame(data: Any) -> nw.DataFrame | None:
    """Convert ``data`` to an eager narwhals DataFrame, or return None if it is not a table."""
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    if isinstance(frame, nw.DataFrame):
        return frame
    is_record_batch = hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema")
    return nw.from_arrow(data, backend="pyarrow") if is_record_batch else None


def get_labels(frame: nw.DataFrame | None) -> list[str]:
    """Return the column labels as strings, or an empty list if ``frame`` is None."""
    return [] if frame is None else [str(label) for label in frame.columns]


def select_columns(frame: nw.DataFrame, expected_labels: list[str]) -> nw.DataFrame:
    """Reorder the columns to match any ``expected_labels``. Raise ``ValueError`` if the labels differ."""
    labels = get_labels(frame)
    if not expected_labels or labels == expected_labels:
        return frame
    if sorted(labels) != sorted(expected_labels):
        raise ValueError(_describe_mismatch(labels, expected_labels))
    return frame[:, [labels.index(label) for label in expected_labels]]


def _describe_mismatch(labels: list[str], expected_labels: list[str]) -> str:
    """Build the error message of scikit-learn, whose own check covers only string labels."""
    labels_by_description = {
        "unseen at fit time": sorted(set(labels) - set(expected_labels)),
        "seen at fit time, yet now missing": sorted(set(expected_labels) - set(labels)),
    }
    lines = ["The feature names should match those that were passed during fit."]
    for description, names in labels_by_description.items():
        if names:
            lines += [f"Feature names {description}:", *(f"- {name}" for name in names)]
    return "\n".join(lines)


def convert_to_numbers(data: Any, name: str) -> Numbers:
    """Convert a DataFrame, Series, tensor, sparse matrix, array or list to numbers.

    Args:
        data: Numbers, times or numeric strings.
        name: The name of the argument, for error messages.

    Raises:
        ValueError: If a string does not represent a number.
        TypeError: If another object is neither a number nor a time.
        MemoryError: If a sparse matrix does not fit in memory as a dense array.
    """
    if isinstance(data, Numbers):
        return data
    if isinstance(data, np.ndarray):
        return _convert_array(data, name)
    if (frame := convert_to_frame(data)) is not None:
        return _convert_frame(frame, name)
    series = nw.from_native(data, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return _convert_series(series, name)
    return Numbers(None) if data is None else _convert_array(_convert_to_dense_array(data, name), name)


def _convert_frame(frame: nw.DataFrame, name: str) -> Numbers:
    columns = [_convert_series(column, f"{name}'s column {column.name!r}") for column in frame.iter_columns()]
    if not columns:
        return Numbers(np.zeros(frame.shape))
    values = [column.values for column in columns]
    remainders = [np.broadcast_to(column.remainders, len(frame)) for column in columns]
    return Numbers(np.column_stack(values), np.column_stack(remainders))


def _convert_to_dense_array(data: Any, name: str) -> np.ndarray:
    """Convert a tensor, sparse matrix or list to a dense NumPy array, without rounding its integers."""
    is_tensor = isinstance(data, torch.Tensor)
    if scipy.sparse.issparse(data) or (is_tensor and data.layout != torch.strided):
        byte_count = math.prod(data.shape) * torch.float64.itemsize
        require_bytes(byte_count, torch.device("cpu"), f"{name} as a dense array", "Use fewer columns.")
        data = data.to_dense() if is_tensor else data.toarray()
    if is_tensor:
        return (data.double() if data.is_floating_point() else data).numpy(force=True)
    array = np.asarray(data)
    is_float_list = isinstance(data, list | tuple) and array.dtype.kind == "f"
    if is_float_list and (abs(array) >= _MIN_SPLIT_INTEGER).any():
        # NumPy rounds the large integers of a list that also contains a float.
        return np.asarray(data, dtype=object)
    return array


def _convert_series(series: nw.Series, name: str) -> Numbers:
    if series.dtype == nw.Struct:
        raise TypeError(f"{name} has several fields. Unnest it, so that each is a column with a label.")
    is_missing = series.is_null().to_numpy()
    if is_missing.any():
        # Libraries encode missing values differently, and some change the dtype of the other entries.
        return Numbers(np.where(is_missing, math.nan, 0.0))
    if series.dtype in (nw.Int128, nw.UInt128):  # NumPy has no such dtype.
        return _convert_array(np.array(series.to_list(), dtype=object), name)
    return _convert_array(series.to_numpy(), name)


def _convert_array(array: np.ndarray, name: str) -> Numbers:
    if np.ma.is_masked(array):
        return Numbers(np.where(np.ma.getmask(array), math.nan, 0.0))
    array = np.asarray(array)
    match array.dtype.kind:
        case "b" | "f":
            return Numbers(array.astype(np.float64, copy=False))
        case "i" | "u":
            is_large = abs(array.astype(np.float64)) >= _MIN_SPLIT_INTEGER
            if not is_large.any():
                return Numbers(array.astype(np.float64))
            remainders = np.where(is_large, array % _SPLIT_MODULUS, 0)
            return Numbers((array - remainders).astype(np.float64), remainders.astype(np.float64))
        case "M" | "m":
            return _convert_times(array)
        case "O" | "S" | "T" | "U":
            pairs = [_convert_item(item, name, index) for index, item in np.ndenumerate(array)]
            values, remainders = np.moveaxis(np.reshape(pairs, (*array.shape, 2)), -1, 0)
            return Numbers(values, remainders)
    return Numbers(array)


def _convert_times(times: np.ndarray) -> Numbers:
    """Convert datetimes to seconds since 1970, and durations to seconds."""
    second = np.timedelta64(1, "s")
    whole_seconds = times.astype(f"{times.dtype.kind}8[s]")
    values = np.where(np.isnat(times), math.nan, whole_seconds.view(np.int64))
    return Numbers(values, np.nan_to_num((times - whole_seconds) / second))


def _convert_item(item: Any, name: str, index: tuple[int, ...]) -> tuple[float, float]:
    """Convert the Python object at ``index`` to a value and a remainder."""
    item = getattr(item, "start_time", item)  # A pandas Period is represented by its start.
    if item is None or (isinstance(item, datetime.datetime) and item != item):  # NaT != NaT.
        return math.nan, 0.0
    if isinstance(item, np.datetime64 | np.timedelta64):
        value, remainder = _convert_times(np.asarray(item))
        return float(value), float(remainder)
    if isinstance(item, datetime.date | datetime.time | datetime.timedelta):
        seconds, fraction = divmod(_convert_to_duration(item), _SECOND)
        return seconds, fraction / _SECOND
    item = item.item() if isinstance(item, np.generic) else item
    try:
        value = float(item)
    except (TypeError, ValueError) as error:
        coordinates = zip(("row", "column"), index, strict=False)
        position = ", ".join(f"{axis} {coordinate}" for axis, coordinate in coordinates)
        raise type(error)(
            f"{name} must hold numbers or times, but {position} is {item!r}: {error}. Drop it, encode it, or "
            "convert it to a numeric or a datetime type."
        ) from error
    if not (isinstance(item, int | str | Decimal) and _MIN_SPLIT_INTEGER <= abs(value) < math.inf):
        return value, 0.0
    exact = Fraction(item)
    value = float(exact - exact % _SPLIT_MODULUS)
    return value, float(exact - int(value))


def _convert_to_duration(time: datetime.date | datetime.time | datetime.timedelta) -> datetime.timedelta:
    """Convert ``time`` to a duration since 1970, or since midnight. The default time zone is UTC."""
    if isinstance(time, datetime.timedelta):
        return time
    if isinstance(time, datetime.time):
        time = datetime.datetime.combine(_EPOCH, time)
    elif not isinstance(time, datetime.datetime):
        time = datetime.datetime.combine(time, datetime.time())
    return (time if time.tzinfo else time.replace(tzinfo=datetime.UTC)) - _EPOCH
