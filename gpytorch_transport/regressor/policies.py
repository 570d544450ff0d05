"""The thresholds and penalties with which the regressor chooses its model.

The rules that infer bounds (``defaults.infer_bounds``) and detect outliers (``observations/outliers.py``)
have their own constants.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class FeaturePolicy:
    """When input columns are log-transformed, and when principal components are appended to them.

    Attributes:
        min_distinct_values_for_log: A column with fewer distinct values is not log-transformed.
        min_skewness_for_log: Neither is a column with a lower skewness.
        max_columns_for_components: The maximum number of non-constant columns for principal components.
            They double the number of lengthscales, hence this limit and the next.
        min_rows_per_component: The minimum number of rows for each non-constant column.
        min_correlation_for_components: The typical correlation between columns must exceed this value.
    """

    min_distinct_values_for_log: int = 10
    min_skewness_for_log: float = 0.3
    max_columns_for_components: int = 16
    min_rows_per_component: int = 10
    min_correlation_for_components: float = 0.7


@dataclass(frozen=True)
class WarpPolicy:
    """Which layers the default warp has, and the constraints on their parameters.

    Attributes:
        min_distinct_values_for_shape: With fewer distinct targets, no shape parameter is learned.
        min_rows_for_two_layers: With fewer rows, no ``SinhArcsinh`` follows a ``BoxCox`` that can already
            model the shape.
        min_relative_range_for_power: ``BoxCox`` can model the shape only if the range of the targets is at
            least this fraction of their distance from the bound. Otherwise it is almost affine.
        min_tail: The lower bound on the ``tail`` of ``SinhArcsinh``. Without this bound and the next, a few
            extreme targets would give every prediction an extreme mean.
        max_skew: The upper bound on the absolute ``skew`` of ``SinhArcsinh``.
    """

    min_distinct_values_for_shape: int = 5
    min_rows_for_two_layers: int = 100
    min_relative_range_for_power: float = 0.5
    min_tail: float = 0.4
    max_skew: float = 1.5


@dataclass(frozen=True)
class ApproximationPolicy:
    """Which solver ``approximation="auto"`` starts with.

    Attributes:
        max_exact_rows: Up to this many rows, the solver is exact.
        max_columns_for_neighbors: With more non-constant columns, a spatial tree cannot find neighbors
            quickly, so inducing points are used.
    """

    max_exact_rows: int = 10_000
    max_columns_for_neighbors: int = 20


@dataclass(frozen=True)
class HeteroscedasticityPolicy:
    """When a model with an input-dependent scale is fitted as a candidate.

    Attributes:
        min_rows: With fewer uncensored rows, heteroscedasticity is indistinguishable from a few large errors.
        min_explained_fraction: A column must explain more than this fraction of the variance of the ranked
            absolute leave-one-out errors.
        significance_level: The significance level of the chi-squared test of that fraction, for all columns
            together.
        max_columns: The maximum number of columns on which the scale depends.
    """

    min_rows: int = 70
    min_explained_fraction: float = 0.1
    significance_level: float = 2e-3
    max_columns: int = 2


@dataclass(frozen=True)
class SelectionPolicy:
    """How candidate models are fitted and compared. Penalties are in nats, for all rows together.

    Attributes:
        tolerance: The ``tolerance`` of every fit, in nats per target. A more precise optimum does not
            improve the predictions.
        starts: The number of optimizer starts of a fit to all rows, or None to let ``fit`` choose it.
        feature_comparison_rows: The size of the row subset on which raw and log-transformed columns are
            compared.
        feature_comparison_starts: The number of optimizer starts of each fit in that comparison.
        raw_features_penalty: The gain that raw columns need to replace log-transformed ones.
        min_distinct_inputs_for_cycle: With fewer distinct inputs, the cycle kernel is not a candidate.
        cycle_penalty: The gain that the cycle kernel needs.
        scale_starts: The number of optimizer starts of the model with an input-dependent scale.
        scale_penalty_per_parameter: The gain that this model needs for each additional parameter. The
            objective already includes the log prior of those parameters.
    """

    tolerance: float = 1e-4
    starts: int | None = None
    feature_comparison_rows: int = 160
    feature_comparison_starts: int = 2
    raw_features_penalty: float = 4.0
    min_distinct_inputs_for_cycle: int = 8
    cycle_penalty: float = 2.5
    scale_starts: int = 4
    scale_penalty_per_parameter: float = 0.5


@dataclass(frozen=True)
class RegressorPolicy:
    """One policy of each kind."""

    features: FeaturePolicy = FeaturePolicy()
    warp: WarpPolicy = WarpPolicy()
    approximation: ApproximationPolicy = ApproximationPolicy()
    heteroscedasticity: HeteroscedasticityPolicy = HeteroscedasticityPolicy()
    selection: SelectionPolicy = SelectionPolicy()


DEFAULT_POLICY = RegressorPolicy()
