"""Scores of a prediction against held-out values, which are correct for non-Gaussian predictions too.

Each score takes any predictive distribution of this package, or a ``MultivariateNormal``. The observed
values are a tensor, an array, a list or a Series in data units, and are matched to the prediction's points by
position. As in ``gpytorch.metrics``, scores are averaged over the ``n`` rows and keep the batch and task
dimensions: points of shape ``... x n`` give scores of shape ``...``, and points of shape ``... x n x tasks``
give ``... x tasks``. No score is estimated from samples.
"""

from .dependence import tail_dependence
from .scores import (
    coverage,
    crps,
    expected_absolute_error,
    expected_squared_error,
    log_score,
    mean_absolute_error,
    mean_squared_error,
    mean_standardized_log_loss,
    pit,
    quantile_coverage_error,
)

__all__ = [
    "coverage",
    "crps",
    "expected_absolute_error",
    "expected_squared_error",
    "log_score",
    "mean_absolute_error",
    "mean_squared_error",
    "mean_standardized_log_loss",
    "pit",
    "quantile_coverage_error",
    "tail_dependence",
]
