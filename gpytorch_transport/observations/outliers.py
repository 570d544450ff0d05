"""Detect targets so far from all others that they must be errors, such as sentinels for missing values.

A warp can compress such a value into the range of the others, but every prediction then has a tail so heavy
that its mean is useless.

There are two detectors. An *extreme* outlier is separated from the inliers by a thousand times their range.
A *moderate* outlier is separated by a few times their range, and only :func:`find_outliers` reports it.
The private functions examine the upper end of sorted targets. Callers negate the targets for the lower end.
"""

import math

import torch
from torch import Tensor

# At each end, at most this fraction of the rows (rounded up) are outliers.
_MAX_OUTLIER_FRACTION = 0.02

# Moderate outliers. The gap is measured in ranges of the inliers.
_MODERATE_GAP_RATIO = 4.0
_MIN_ROWS_FOR_MODERATE = 15
_MIN_DISTINCT_INLIERS = 5
_PEAK_NEIGHBOR_COUNT = 2

# Extreme outliers.
_EXTREME_GAP_RATIO = 1e3
_MIN_INLIER_COUNT = 3
# The outliers may make up this larger fraction if they are a pair, or all equal, as sentinel values are.
_MAX_SENTINEL_FRACTION = 0.1
# A candidate is compared with the tail that this many inliers form, or half of them if that is fewer.
_TAIL_ROW_COUNT = 10
# With fewer rows than this, all but one can be so far from a true peak that this one looks like an outlier.
# The skew of the others then reveals the peak: (maximum - minimum) / (median - minimum) exceeds the ratio.
_PEAK_TEST_ROW_LIMIT = 20
_PEAK_SKEW_RATIO = 50.0


def find_outliers(x: Tensor, y: Tensor, lower: float, upper: float) -> Tensor:
    """Return a mask of the moderate and the extreme outliers.

    Args:
        x: The ``n x d`` inputs, which distinguish an outlier from a narrow peak of the function.
        y: The ``n`` targets.
        lower: The lower bound of the targets, which may be infinite.
        upper: The upper bound of the targets, which may be infinite.
    """
    is_outlier = find_extreme_outliers(y)
    if len(y) < _MIN_ROWS_FOR_MODERATE:
        return is_outlier
    for values, lower_bound in ((y, lower), (-y, -upper)):
        sorted_values, sorted_rows = values.sort()
        outlier_count = _count_moderate_outliers(sorted_values, lower_bound)
        if outlier_count and not _is_peak(x, sorted_rows.flip(0)):
            is_outlier[sorted_rows[-outlier_count:]] = True
    return is_outlier


def find_extreme_outliers(y: Tensor) -> Tensor:
    """Return a mask of the targets beyond a gap too wide for a small sample, ties or a peak to explain."""
    inlier_range = find_inlier_range(y)
    if inlier_range is None:
        return torch.zeros_like(y, dtype=torch.bool)
    return clip_extreme_outliers(y, inlier_range) != y


def find_inlier_range(y: Tensor, row_dim: int = -1, is_search: bool = False) -> Tensor | None:
    """Find the minimum and the maximum of each series, excluding extreme outliers.

    Args:
        y: The targets. Each index of the dimensions other than ``row_dim`` is one series.
        row_dim: The dimension of the rows.
        is_search: Whether an optimizer chose the rows, in which case fewer targets are outliers. An optimizer
            stalls if its only observation of a peak is discarded. It also samples a region of extreme values
            indefinitely unless a repeated observation there is accepted.

    Returns:
        A tensor like ``y`` with size 2 along ``row_dim``, or None if there is no extreme outlier.
    """
    row_count = y.shape[row_dim]
    if row_count <= _MIN_INLIER_COUNT + is_search:
        return None
    sorted_values = y.movedim(row_dim, -1).double().sort().values
    max_count = math.ceil(_MAX_OUTLIER_FRACTION * row_count)
    if not is_search:
        max_count = max(max_count, int(_MAX_SENTINEL_FRACTION * row_count))
    full_range = sorted_values[..., -1] - sorted_values[..., 0]
    trimmed_range = sorted_values[..., -1 - max_count] - sorted_values[..., max_count]
    if not (full_range > _EXTREME_GAP_RATIO * trimmed_range).any():
        return None
    max_skew_ratio = _PEAK_SKEW_RATIO if is_search and row_count < _PEAK_TEST_ROW_LIMIT else math.inf
    series_ranges = [
        _find_series_inlier_range(series, max_count, max_skew_ratio)
        for series in sorted_values.reshape(-1, row_count)
    ]
    inlier_range = torch.stack(series_ranges).view(*full_range.shape, 2)
    if torch.equal(inlier_range, sorted_values[..., [0, -1]]):
        return None
    return inlier_range.movedim(-1, row_dim).to(y.dtype)


def clip_extreme_outliers(y: Tensor, inlier_range: Tensor, row_dim: int = -1) -> Tensor:
    """Replace each finite extreme outlier in ``y`` by the nearer end of ``inlier_range``."""
    lower, upper = inlier_range.to(y.dtype).split(1, row_dim)
    clipped = y.clamp(lower, upper)
    is_outlier = _is_extreme_gap((y - clipped).abs(), lower, upper) & y.isfinite()
    return torch.where(is_outlier, clipped, y)


def _is_extreme_gap(gap: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Compare ``gap`` with the inliers' range ``upper - lower``, or with their magnitude if that is zero."""
    scale = torch.where(upper > lower, upper - lower, lower.abs())
    return (gap > _EXTREME_GAP_RATIO * scale) & (scale > 0)


def _find_series_inlier_range(sorted_values: Tensor, max_count: int, max_skew_ratio: float) -> Tensor:
    """Return the smallest and the largest inlier of one series."""
    orientations = (-sorted_values.flip(0), sorted_values)
    counts = [_count_extreme_outliers(values, max_count) for values in orientations]
    if not any(counts):
        # An outlier at each end would mask the other, so repeat the test with the opposite end trimmed.
        counts = [_count_extreme_outliers(values[max_count:], max_count) for values in orientations]
        if not all(counts):
            counts = [0, 0]
    lower_count, upper_count = (
        0 if _has_peak_skew(values, max_skew_ratio) else count
        for values, count in zip(orientations, counts, strict=True)
    )
    return sorted_values[[lower_count, -1 - upper_count]]


def _has_peak_skew(sorted_values: Tensor, max_skew_ratio: float) -> bool:
    """Whether the values other than the largest are skewed enough to indicate a true peak."""
    others = sorted_values[:-1]
    return bool(others[-1] - others[0] > max_skew_ratio * (others.median() - others[0]))


def _count_extreme_outliers(sorted_values: Tensor, max_count: int) -> int:
    """Count the extreme outliers at the upper end, which are at most ``max_count``."""
    row_count = len(sorted_values)
    is_extreme = _is_extreme_gap(sorted_values.diff(), sorted_values[0], sorted_values[:-1])
    for inlier_count in (is_extreme.nonzero()[:, 0] + 1).tolist():
        inliers = sorted_values[:inlier_count]
        smallest_outlier = sorted_values[inlier_count]
        outlier_count = row_count - inlier_count
        is_rare = outlier_count <= max(math.ceil(_MAX_OUTLIER_FRACTION * row_count), 2)
        is_sentinel = smallest_outlier == sorted_values[-1]
        count_above_minimum = int((inliers > inliers[0]).sum())
        if count_above_minimum == 0:
            # Equal inliers may be at a detection limit, in which case several larger values are real.
            is_separated = outlier_count == 1
        else:
            # A single value above the minimum is not enough to estimate the tail.
            is_separated = count_above_minimum > 1 and _is_beyond_tail(
                inliers, smallest_outlier, _TAIL_ROW_COUNT
            )
        has_valid_counts = inlier_count >= _MIN_INLIER_COUNT and outlier_count <= max_count
        if has_valid_counts and (is_rare or is_sentinel) and is_separated:
            return outlier_count
    return 0


def _count_moderate_outliers(sorted_values: Tensor, lower_bound: float) -> int:
    """Count the moderate outliers at the upper end."""
    max_count = math.ceil(_MAX_OUTLIER_FRACTION * len(sorted_values))
    for outlier_count in range(max_count, 0, -1):
        inliers = sorted_values[max_count:-outlier_count]
        smallest_outlier = sorted_values[-outlier_count]
        gap = smallest_outlier - inliers[-1]
        if (
            gap <= _MODERATE_GAP_RATIO * (inliers[-1] - inliers[0])
            or len(inliers.unique()) < _MIN_DISTINCT_INLIERS
        ):
            continue
        # Heavy-tailed data have wide gaps too, so the gap must also be wide on a logarithmic scale.
        if math.isinf(lower_bound):
            is_separated = _is_beyond_tail(inliers, smallest_outlier, len(inliers))
        else:
            distances = inliers[inliers > lower_bound] - lower_bound
            is_separated = bool(
                (smallest_outlier - lower_bound) / distances[-1] > distances[-1] / distances[0]
            )
        if is_separated:
            return outlier_count
    return 0


def _is_beyond_tail(inliers: Tensor, candidate: Tensor, tail_row_count: int) -> bool:
    """Whether, on a logarithmic scale, the gap to ``candidate`` is more than twice the width of the tail.

    The tail consists of the largest ``tail_row_count`` of the sorted ``inliers``, and at most half of them.
    """
    distances = inliers[inliers > inliers[0]] - inliers[0]
    tail_start = distances[max((len(distances) - 1) // 2, len(distances) - 1 - tail_row_count)]
    return bool((candidate - inliers[0]) / distances[-1] > (distances[-1] / tail_start) ** 2)


def _is_peak(x: Tensor, descending_rows: Tensor) -> bool:
    """Whether the row with the second largest target is a nearest neighbor of that with the largest."""
    distances = (x - x[descending_rows[0]]).norm(dim=-1)
    return bool((distances <= distances[descending_rows[1]]).sum() <= 1 + _PEAK_NEIGHBOR_COUNT)
