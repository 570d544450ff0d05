"""The range of frequencies that a series can resolve, and a proposal distribution from its periodograms."""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

#: The change in log frequency for one unit of a frequency's optimization coordinate. It is about the width
#: of a peak of the likelihood.
FREQUENCY_STEP = 0.05

# Irregular times resolve frequencies well above their mean sampling rate. A grid's limit is half its rate.
_MAX_CYCLES_PER_ROW = 4
_BINS_PER_CYCLE = 4
_MAX_BIN_COUNT = 8192
_MAX_ROW_COUNT = 256

# The weights of the two parts of the proposal distribution.
_LOG_UNIFORM_WEIGHT = 0.3
_PERIODOGRAM_WEIGHT = 0.7


def compute_frequency_range(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the lowest and highest frequency to search, for each column of ``... x n x d`` inputs.

    Returns:
        Two tensors of shape ``... x d``, in cycles per input unit. The lowest frequency completes a quarter
        of a cycle over the range of the column.
    """
    sorted_columns = columns.sort(-2).values
    column_range = sorted_columns[..., -1, :] - sorted_columns[..., 0, :]
    column_range = torch.where(column_range > 0, column_range, 1.0)
    spacings = torch.cat([sorted_columns.diff(dim=-2), column_range.unsqueeze(-2)], dim=-2)
    min_spacing = torch.where(spacings > 0, spacings, math.inf).amin(-2)
    max_frequency = torch.minimum(0.5 / min_spacing, _MAX_CYCLES_PER_ROW * columns.shape[-2] / column_range)
    return 0.25 / column_range, max_frequency


class FrequencyHistogram:
    """A distribution for the coordinate of one frequency, concentrated on Lomb-Scargle periodogram peaks.

    The coordinate is the log frequency minus the center of its range, in units of ``FREQUENCY_STEP``.

    Args:
        times: The ``n`` inputs.
        values: The ``n`` latent targets.
        generator: A CPU generator, which selects the rows that the periodograms use.
    """

    def __init__(self, times: Tensor, values: Tensor, generator: torch.Generator) -> None:
        min_frequency, max_frequency = (end.item() for end in compute_frequency_range(times.unsqueeze(-1)))
        inverse_range = 4 * min_frequency
        bin_count = min(math.ceil(_BINS_PER_CYCLE * max_frequency / inverse_range), _MAX_BIN_COUNT)
        edges = np.linspace(min_frequency, max_frequency, bin_count + 1)
        frequencies = (edges[1:] + edges[:-1]) / 2

        rows = torch.randperm(len(times), generator=generator, device="cpu")[:_MAX_ROW_COUNT]
        subset_times = (times - times.mean()).cpu()[rows].numpy()
        subset_values = values.cpu()[rows].numpy()
        periodograms = _compute_periodograms(subset_times, subset_values, frequencies, inverse_range)

        log_widths = np.diff(np.log(edges))
        uniform_mass = _LOG_UNIFORM_WEIGHT * log_widths / log_widths.sum()
        peak_mass = sum(_PERIODOGRAM_WEIGHT * power / len(periodograms) for power in periodograms)
        self._mass = torch.from_numpy(uniform_mass + peak_mass)
        self._mass /= self._mass.sum()
        center_frequency = math.sqrt(min_frequency * max_frequency)
        self._edges = torch.from_numpy(np.log(edges / center_frequency) / FREQUENCY_STEP)

    def sample(self, sample_count: int, generator: torch.Generator) -> Tensor:
        """Sample ``sample_count`` coordinates, in float64 on the CPU."""
        bins = torch.multinomial(self._mass, sample_count, replacement=True, generator=generator)
        fractions = torch.rand(sample_count, dtype=torch.float64, generator=generator, device="cpu")
        return torch.lerp(self._edges[bins], self._edges[bins + 1], fractions)

    def log_prob(self, coordinates: Tensor) -> Tensor:
        """Compute the log density at ``coordinates``, which is ``-inf`` outside the range."""
        log_densities = (self._mass / self._edges.diff()).log()
        padded_log_densities = torch.nn.functional.pad(log_densities, (1, 1), value=-math.inf)
        return padded_log_densities[torch.bucketize(coordinates.contiguous(), self._edges)]


def _compute_periodograms(
    times: np.ndarray, values: np.ndarray, frequencies: np.ndarray, inverse_range: float
) -> list[np.ndarray]:
    """Compute up to three periodograms, each raised to the fourth power and normalized to sum to 1.

    They are of the residuals from a linear trend, from a polynomial trend, and from that trend together with
    the strongest sinusoid. A residual that is zero up to rounding has none.
    """
    angular_frequencies = 2 * np.pi * frequencies
    periodograms = []

    def append_residual_periodogram(basis: np.ndarray) -> None:
        residual = values - basis @ np.linalg.lstsq(basis, values)[0]
        if residual.std() > 1e-9 * values.std() > 0:
            power = scipy.signal.lombscargle(times, residual, angular_frequencies, normalize=True)
            power = np.nan_to_num(power).reshape(-1).clip(1e-9, 1) ** 4
            periodograms.append(power / power.sum())

    scaled_times = 2 * inverse_range * (times - (times.min() + times.max()) / 2)  # In [-1, 1].
    degree = min(2 + len(times) // 10, 16)
    trend_basis = np.polynomial.chebyshev.chebvander(scaled_times, degree)
    append_residual_periodogram(trend_basis[:, :2])
    append_residual_periodogram(trend_basis)
    if periodograms:
        phase = angular_frequencies[periodograms[-1].argmax()] * times
        append_residual_periodogram(np.column_stack([trend_basis, np.cos(phase), np.sin(phase)]))
    return periodograms
