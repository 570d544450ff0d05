"""Map the regressor's input columns to the standardized features that its kernel receives."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from .._core.columns import Numbers, convert_to_frame, convert_to_numbers, select_columns
from .policies import DEFAULT_POLICY, FeaturePolicy

# A column is constant up to rounding error, like [0.3, 0.1 + 0.2], if its range is at most this fraction of
# its magnitude.
_ROUNDING_TOLERANCE = 1e-15
# The candidate log offsets, in standard deviations of the column.
_RELATIVE_LOG_OFFSETS = np.logspace(-3, 1, 25)
# Principal components of the standardized columns are dropped unless their variance exceeds this value.
_MIN_COMPONENT_VARIANCE = 1e-6


class Features:
    """A map from ``n x d`` inputs to standardized features, which does not depend on the inputs' units.

    Saved files store the attributes by name.

    Args:
        X: The ``n x d`` training inputs, minus ``offset``.
        logs: Whether to log-transform skewed columns. A single column is never transformed, so that a cycle
            in it keeps a constant period.
        axes: Whether to append the principal components if the columns are strongly correlated.
        offset: For each column, the value that is subtracted before it is rounded to float64.
        labels: The column labels of the training table, by which the columns of a DataFrame are matched.
        policy: The conditions for logarithms and principal components.

    Attributes:
        least: The minimum of each column.
        knees: The log offset ``k`` of each column, which becomes ``log1p((x - least) / k)``. It is infinite
            for a column that is not log-transformed.
        origin: The mean of each column, after any log transform.
        unit: The standard deviation of each column, after any log transform. It is infinite for a constant
            column, whose feature is therefore zero.
        axes: The ``d x k`` matrix that maps the standardized columns to ``k`` principal components.
    """

    # These defaults apply to objects from files that were saved without the attributes.
    offset: np.ndarray | float = 0.0
    labels: Sequence[str] = ()

    def __init__(
        self,
        X: np.ndarray,
        logs: bool,
        axes: bool,
        offset: np.ndarray | float = 0.0,
        labels: Sequence[str] = (),
        policy: FeaturePolicy = DEFAULT_POLICY.features,
    ) -> None:
        row_count, column_count = X.shape
        is_varying = np.ptp(X, axis=0) > _ROUNDING_TOLERANCE * np.abs(X).max(0)
        varying_count = is_varying.sum()
        self.offset = offset
        self.labels = labels
        self.least = X.min(0)

        self.knees = np.full(column_count, math.inf)
        if logs and varying_count > 1:
            self.knees = np.array([_choose_log_offset(column, policy) for column in (X - self.least).T])

        transformed = self._apply_log_transform(X)
        self.origin = transformed.mean(0)
        self.unit = np.where(is_varying, transformed.std(0), math.inf)

        self.axes = np.zeros((column_count, 0))
        max_varying_count = min(policy.max_columns_for_components, row_count / policy.min_rows_per_component)
        if axes and 1 < varying_count <= max_varying_count:
            self.axes = _compute_principal_axes(self.standardize(X), varying_count, policy)

    @property
    def is_log_transformed(self) -> np.ndarray:
        """For each input column, whether it is log-transformed."""
        return np.isfinite(self.knees)

    @np.errstate(all="ignore")
    def __call__(self, X: ArrayLike | Numbers) -> np.ndarray:
        """Compute the features of new inputs.

        Args:
            X: ``n x d`` inputs in their original units, as an array or a DataFrame.

        Returns:
            The ``n x (d + k)`` standardized columns and principal components.

        Raises:
            ValueError: If the number or the labels of the columns differ from those of the training inputs.
        """
        frame = None if isinstance(X, Numbers) else convert_to_frame(X)
        table = X if frame is None else select_columns(frame, list(self.labels))
        numbers = convert_to_numbers(table, "X")
        if numbers.values.shape[-1:] != self.least.shape:
            raise ValueError(f"X must have {len(self.least)} columns, but has shape {numbers.values.shape}.")
        return self.standardize(numbers.subtract(self.offset))

    def standardize(self, X: np.ndarray) -> np.ndarray:
        """Return the features of ``n x d`` inputs from which ``offset`` has already been subtracted."""
        standardized = (self._apply_log_transform(X) - self.origin) / self.unit
        return np.hstack([standardized, standardized @ self.axes])

    def get_names_and_scales(self, column_names: Sequence[str]) -> tuple[list[str], np.ndarray]:
        """Return the name of each feature, and the factor that converts it to the units of that name."""
        names = [
            name if math.isinf(log_offset) else f"log {name}"
            for name, log_offset in zip(column_names, self.knees, strict=True)
        ]
        component_names = [f"axis {index + 1}" for index in range(self.axes.shape[-1])]
        return names + component_names, np.append(self.unit, np.ones(len(component_names)))

    def _apply_log_transform(self, X: np.ndarray) -> np.ndarray:
        """Log-transform the skewed columns. The transform is odd around ``least``, so any input is valid."""
        scaled = (X - self.least) / self.knees
        return np.where(np.isinf(self.knees), X, np.sign(scaled) * np.log1p(np.abs(scaled)))


def _choose_log_offset(column: np.ndarray, policy: FeaturePolicy) -> float:
    """Return the ``k`` that makes ``log1p(column / k)`` least skewed, or infinity without a long upper tail.

    The minimum of ``column`` must be zero.
    """
    if len(np.unique(column)) < policy.min_distinct_values_for_log:
        return math.inf
    standard_deviation = column.std()
    skewness = stats.skew(
        column / standard_deviation
    )  # The third moment could overflow without the division.
    skewness_standard_error = math.sqrt(6 / len(column))
    if skewness < max(policy.min_skewness_for_log, 2 * skewness_standard_error):
        return math.inf
    log_offsets = standard_deviation * _RELATIVE_LOG_OFFSETS
    transformed_skewness = stats.skew(np.log1p(column / log_offsets[:, None]), axis=-1)
    return log_offsets[np.abs(transformed_skewness).argmin()]


def _compute_principal_axes(x: np.ndarray, varying_count: int, policy: FeaturePolicy) -> np.ndarray:
    """Return the ``d x k`` map from the standardized columns ``x`` to principal components of unit variance.

    ``k`` is zero unless the ``varying_count`` non-constant columns are strongly correlated. If they are, the
    signal may be in their small differences, which no single column shows.
    """
    # The PCA of scikit-learn gives the axes other signs, which change nearest-neighbor predictions.
    variances, axes = np.linalg.eigh(x.T @ x / len(x))
    # If all pairs of m columns have correlation r, the largest eigenvalue is 1 + (m - 1) r.
    typical_correlation = (variances[-1] - 1) / (varying_count - 1)
    is_correlated = typical_correlation > policy.min_correlation_for_components
    keep_mask = (variances > _MIN_COMPONENT_VARIANCE) & is_correlated
    whitening_axes = axes[:, keep_mask] / np.sqrt(variances[keep_mask])
    return whitening_axes[:, ::-1].copy()  # In descending order of variance.
