"""The last row of a triangular array of positive numbers, ``c(n + 1, k) = a(n, k) c(n, k) + c(n, k - 1)``.

The entries of one row span thousands of orders of magnitude. So each entry is stored relative to a separate
scale, which is updated every few rows, and the recurrence itself needs no logarithms.
"""

from functools import lru_cache

import numpy as np

_ROWS_PER_RESCALING = 12


@lru_cache(maxsize=256)
def compute_log_stirling_numbers(n: int) -> np.ndarray:
    """Compute the logarithms of the Stirling numbers of the second kind, for ``k`` from 1 to ``n``."""
    return _compute_last_row(n, np.arange(1.0, n + 1), 0.0)[0]


@lru_cache(maxsize=256)
def compute_log_gumbel_coefficients(n: int, tau: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute ``log c(n, k)`` for ``a = n - k + tau * k``, and its derivative with respect to ``tau``.

    For a Gumbel copula, ``tau`` is Kendall's tau, ``1 - 1 / theta``.
    """
    return _compute_last_row(n, tau * np.arange(1.0, n + 1), 1.0)


@np.errstate(all="ignore")
def _compute_last_row(n: int, offsets: np.ndarray, slope: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute ``log c(n, k)`` for ``a = slope * (n - k) + offsets[k - 1]``, and a derivative of it.

    The derivative is with respect to ``t`` at 0, where ``offsets`` is replaced by ``offsets + t * k``.
    """
    k = np.arange(1.0, n + 1)
    linear_terms = slope * np.arange(n - 1.0, -1, -1)
    log_scales = np.zeros(n)
    # Index 0 holds the entries and index 1 their derivatives, both divided by exp(log_scales).
    scaled = np.zeros((2, n))
    scaled[0, 0] = 1.0
    for start in range(1, n, _ROWS_PER_RESCALING):
        stop = min(start + _ROWS_PER_RESCALING, n)
        log_scales[start:stop] = log_scales[start - 1]
        scale_ratios = np.exp(log_scales[: stop - 1] - log_scales[1:stop])
        for size in range(start, stop):
            row = scaled[:, :size]
            shifted_terms = row * scale_ratios[:size]
            derivative_terms = row[0] * k[:size]
            row *= linear_terms[n - size :] + offsets[:size]
            row[1] += derivative_terms
            scaled[:, 1 : size + 1] += shifted_terms
        log_scales[:stop] += np.log(scaled[0, :stop])
        scaled[:, :stop] /= scaled[0, :stop].copy()
    return log_scales, scaled[1]
