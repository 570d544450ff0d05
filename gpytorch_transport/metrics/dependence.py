"""Estimate tail dependence from samples."""

import numpy as np
import scipy
import torch
from torch import Tensor

from .._core.validation import require_finite
from .arguments import Values, convert_to_tensor


def tail_dependence(groups: Values, level: float | Values = 0.05) -> tuple[Tensor, Tensor]:
    """Estimate from ranks how often two variables are extreme together.

    The lower coefficient is ``P(U2 <= level | U1 <= level)``, and the upper one is its counterpart in the
    upper tail. As ``level`` decreases, they approach the ``tail_dependence()`` of the copula.

    Args:
        groups: ``samples x variables`` values. All pairs of variables are pooled.
        level: The fraction of the samples in each tail, or several such fractions.

    Returns:
        The lower and the upper coefficients, each with the shape of ``level``. A coefficient is NaN if ties
        leave its tail empty.

    Raises:
        TypeError: If ``groups`` is not real-valued.
        ValueError: If ``groups`` is not a finite matrix with at least two columns, or ``level`` is not in
            ``[1 / samples, 1)``.

    Examples:
        >>> from gpytorch_transport import metrics
        >>> lower, upper = metrics.tail_dependence([[1, 1], [2, 4], [3, 3], [4, 2]], level=0.25)
        >>> lower.item(), upper.item()
        (1.0, 0.0)
    """
    values = convert_to_tensor(groups, "groups")
    levels = np.asarray(level, dtype=float)
    require_finite(values, "groups", row_dim=0)
    if values.dim() != 2 or values.shape[1] < 2:
        raise ValueError(
            "groups must have shape samples x variables, with at least two variables, but has shape "
            f"{tuple(values.shape)}."
        )
    if not ((levels * len(values) >= 1) & (levels < 1)).all():
        raise ValueError(
            f"level must be below 1, and cover at least one of the {len(values)} samples, but got {level}."
        )
    samples = values.double().numpy(force=True)
    lower = _estimate_lower_tail_dependence(samples, levels)
    upper = _estimate_lower_tail_dependence(-samples, levels)
    return torch.as_tensor(lower, device=values.device), torch.as_tensor(upper, device=values.device)


def _estimate_lower_tail_dependence(samples: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Among the ordered pairs of variables with the first in the lower tail, count those with both there.

    Args:
        samples: ``samples x variables`` values.
        levels: The fractions of the samples in the tail.

    Returns:
        The fraction of such pairs, with the shape of ``levels``.
    """
    sample_count, variable_count = samples.shape
    ranks = scipy.stats.rankdata(samples, axis=0)
    # For each level and sample, the number of variables in the tail.
    tail_counts = np.stack([(ranks <= level * sample_count).sum(1) for level in levels.flat])
    first_in_tail_counts = (variable_count - 1) * tail_counts.sum(1)
    both_in_tail_counts = (tail_counts * (tail_counts - 1)).sum(1)
    fractions = both_in_tail_counts / np.where(first_in_tail_counts > 0, first_in_tail_counts, np.nan)
    return fractions.reshape(levels.shape)
