"""Plots of a prediction, a warp, calibration and tail dependence. They need the ``plots`` extra.

Each function draws on ``ax``, or on pyplot's current axes, and returns those axes. The artists have labels,
which ``ax.legend()`` shows.
"""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from . import metrics
from ._core.isolation import LocalGenerator, ignore_warnings
from ._core.state import restore_on_exit
from .distributions import Predictive
from .metrics.arguments import Prediction, Values, convert_to_predictive, convert_to_tensor
from .metrics.cdf import compute_central_interval
from .models import TransportModel
from .transports import Chain, EllipticalCopula, RadialTransport
from .transports.copulas.copula import Copula

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType
except ImportError as error:
    raise ImportError("Plots need matplotlib. Install it with: pip install matplotlib") from error

__all__ = ["calibration", "prediction", "tail_dependence", "warp"]

_WARP_GRID_SIZE = 200
_SIMULATED_PAIR_COUNT = 100_000
_DIAGONAL_LABEL = "Calibrated"


@torch.no_grad()
def prediction(
    x: Values,
    prediction: Prediction,
    *,
    levels: float | Sequence[float] = (0.95,),
    paths: int = 0,
    observed: tuple[Values, Values] | None = None,
    ax: Axes | None = None,
    color: ColorType | None = None,
    seed: int = 0,
) -> Axes:
    """Draw the mean, or the median if the mean is not finite, with central intervals and sample paths.

    Args:
        x: A number or a date for each of the ``n`` points, in any order.
        prediction: The predictive distribution of one series. Index any batch or task dimension first.
        levels: The probability of each interval.
        paths: The number of joint samples to draw.
        observed: The coordinates ``(x, y)`` of points to mark, such as the training data.
        ax: The axes to draw on. The default is pyplot's current axes.
        color: The color of the mean, the intervals and the paths. The default is the next color of ``ax``.
        seed: The seed of the paths. Torch's global generator is not used.

    Returns:
        The axes.

    Raises:
        TypeError: If ``prediction`` is not a distribution.
        ValueError: If ``prediction`` has several series, ``x`` or ``observed`` has missing values or the
            wrong shape, a level is not strictly between 0 and 1, or ``paths`` is not a non-negative integer.

    Examples:
        >>> import torch
        >>> from gpytorch.distributions import MultivariateNormal
        >>> from matplotlib.figure import Figure
        >>> from gpytorch_transport import plots
        >>> normal = MultivariateNormal(torch.zeros(3), torch.eye(3))
        >>> ax = plots.prediction([0, 1, 2], normal, levels=0.9, ax=Figure().subplots())
        >>> ax.get_legend_handles_labels()[1]
        ['Mean', '90% interval']
    """
    prediction = convert_to_predictive(prediction)
    point_shape = prediction.batch_shape + prediction.event_shape
    row_count = point_shape[prediction.row_dim] if point_shape else 1
    if point_shape.numel() != row_count:
        raise ValueError(
            f"prediction must be of one series, but its points have shape {tuple(point_shape)}. Select one "
            "with prediction[batch] or prediction[..., task]."
        )
    if not isinstance(paths, int | np.integer) or paths < 0:
        raise ValueError(f"paths must be a count of sample paths, but got {paths!r}.")
    x = _read_column(x, "x", row_count)
    order = np.argsort(x, kind="stable")
    x = x[order]

    def sort_by_x(values: Tensor) -> np.ndarray:
        return _convert_to_numpy(values).reshape(-1, row_count)[:, order]

    intervals = {
        level: sort_by_x(compute_central_interval(prediction, level, "levels"))
        for level in sorted(np.atleast_1d(levels).tolist(), reverse=True)
    }
    if observed is not None:
        if len(observed) != 2:
            raise ValueError(f"observed must be a pair (x, y), but has {len(observed)} items.")
        observed_x = _read_column(observed[0], "observed x")
        observed_y = _read_column(observed[1], "observed y", len(observed_x))
    center, center_label = _compute_center(prediction)

    ax = ax or pyplot.gca()
    (center_line,) = ax.plot(x, sort_by_x(center)[0], color=color, label=center_label, zorder=2.2)
    color = center_line.get_color()
    for index, (level, (lower, upper)) in enumerate(intervals.items()):
        alpha = 0.2 + 0.15 * index / len(intervals)
        ax.fill_between(x, lower, upper, color=color, alpha=alpha, lw=0, label=f"{100 * level:g}% interval")
    if paths:
        samples = sort_by_x(prediction.sample_with_seed(paths, seed))
        lines = ax.plot(x, samples.T, color=color, alpha=0.8 / paths**0.5, linewidth=0.5)
        lines[0].set(alpha=0.8, label="Sample paths")  # The other paths are too transparent for a legend.
    if observed is not None:
        ax.plot(
            observed_x, observed_y, ".", color=pyplot.rcParams["text.color"], label="Observed", zorder=2.4
        )
    return ax


@torch.no_grad()
def warp(
    model: object, *, ax: Axes | None = None, color: ColorType | None = None, label: str = "Warp"
) -> Axes:
    """Draw the map from data values to latent values, and a rug plot of the training targets.

    Each batch element and task gets its own line, over the range of its targets. A warp that depends on the
    inputs is drawn at their median.

    Args:
        model: A transport model with training data, or a fitted ``TransportRegressor``.
        ax: The axes to draw on. The default is pyplot's current axes.
        color: The color of the lines and the rug plots. By default each line gets the next color of ``ax``.
        label: The legend label. If there are several lines, their indices are appended.

    Returns:
        The axes.

    Raises:
        TypeError: If ``model`` is neither a transport model nor a fitted regressor.
        ValueError: If ``model`` has no training targets.
    """
    model = getattr(model, "model_", model)
    if not isinstance(model, TransportModel):
        raise TypeError(
            f"model must be a TransportExactGP or a fitted regressor, but got {type(model).__name__}. If it "
            "is a regressor, call its fit method first."
        )
    if model.train_targets is None:
        raise ValueError(
            "model has no training targets, which determine the range. Call set_train_data first."
        )
    row_dim = -1 - len(model.likelihood.task_shape)
    with restore_on_exit(model):
        model.eval()
        x = model.train_inputs[0]
        targets = model.get_outcome_warp(x).to_data(model.train_targets.double())
        median_x = x.median(-2, keepdim=True).values
        data_warp = Chain(model.get_outcome_warp(median_x), model.get_warp_at(median_x))
    fractions = targets.new_tensor(np.linspace(0, 1, _WARP_GRID_SIZE)).view(-1, *[1] * (-1 - row_dim))
    minimum = targets.amin(row_dim, keepdim=True)
    maximum = targets.amax(row_dim, keepdim=True)
    # The grid includes the targets, because a warp has the most curvature where they are dense.
    grid = torch.cat([targets, torch.lerp(minimum, maximum, fractions)], row_dim)
    grid, latent = torch.broadcast_tensors(grid, data_warp.to_latent(grid))

    ax = ax or pyplot.gca()
    data_series = _split_into_series(grid, row_dim, label)
    latent_series = _split_into_series(latent, row_dim, label)
    for series_label, data_values in data_series.items():
        order = data_values.argsort()
        (line,) = ax.plot(
            data_values[order], latent_series[series_label][order], color=color, label=series_label
        )
        rug_x = data_values[:-_WARP_GRID_SIZE]
        rug_y = np.full(len(rug_x), 0.02)
        ax.plot(rug_x, rug_y, "|", color=line.get_color(), alpha=0.5, transform=ax.get_xaxis_transform())
    ax.set(xlabel="Data value", ylabel="Latent value")
    return ax


@torch.no_grad()
def calibration(
    prediction: Prediction,
    y: Values,
    *,
    ax: Axes | None = None,
    color: ColorType | None = None,
    label: str = "Prediction",
    seed: int | None = 0,
) -> Axes:
    """Draw the fraction of ``y`` below each predicted quantile against its level, and the diagonal.

    The curve is the empirical cdf of :func:`~gpytorch_transport.metrics.pit`. Each batch element and task
    gets its own curve.

    Args:
        prediction: The predictive distribution at ``n`` points.
        y: The observed value at each point, in data units.
        ax: The axes to draw on. The default is pyplot's current axes.
        color: The color of the curves. By default each curve gets the next color of ``ax``.
        label: The legend label. If there are several curves, their indices are appended.
        seed: The ``seed`` of ``pit``, which affects only values at an atom.

    Returns:
        The axes.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.
    """
    prediction = convert_to_predictive(prediction)
    pit_values = metrics.pit(prediction, y, seed)
    ax = ax or pyplot.gca()
    if all(line.get_label() != _DIAGONAL_LABEL for line in ax.lines):
        ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label=_DIAGONAL_LABEL)
    for series_label, series in _split_into_series(pit_values, prediction.row_dim, label).items():
        nominal = np.r_[0, np.sort(series), 1]
        observed = np.r_[np.linspace(0, 1, len(series) + 1), 1]
        ax.step(nominal, observed, where="post", color=color, label=series_label)
    ax.set(xlabel="Nominal probability", ylabel="Observed probability")
    return ax


@torch.no_grad()
def tail_dependence(
    groups: Values,
    copulas: Mapping[str, Copula] | None = None,
    *,
    correlation: float = 0.0,
    ax: Axes | None = None,
    color: ColorType | None = None,
    seed: int = 0,
) -> Axes:
    """Draw how often two variables are extreme together: the lower tail on the left, the upper on the right.

    Args:
        groups: ``samples x variables`` values, as for :func:`~gpytorch_transport.metrics.tail_dependence`.
        copulas: Copulas to compare, by legend label. Each gets the same curve from simulated pairs, and a
            marker at its limit in each tail.
        correlation: The latent correlation of the pairs under the elliptical copulas.
        ax: The axes to draw on. The default is pyplot's current axes.
        color: The color of the estimates from ``groups``. The default is the text color. Each copula gets the
            next color of ``ax``, so that the curves can be distinguished.
        seed: The seed of the simulated pairs. Torch's global generator is not used.

    Returns:
        The axes.

    Raises:
        TypeError: If ``groups`` is not real-valued.
        ValueError: If ``groups`` is not a finite matrix with at least two rows and two columns, or an
            elliptical copula is passed and ``correlation`` is outside ``[-1, 1]``.
    """
    ax = ax or pyplot.gca()
    sample_count = len(convert_to_tensor(groups, "groups"))
    min_level = min(max(0.01, 10 / sample_count), 0.5)
    levels = np.linspace(min_level, 0.5, 50)
    both_tail_levels = np.r_[levels, 1 - levels[::-1]]

    def estimate_both_tails(samples: Values) -> np.ndarray:
        lower, upper = map(_convert_to_numpy, metrics.tail_dependence(samples, levels))
        return np.r_[lower, upper[::-1]]

    if color is None:
        color = pyplot.rcParams["text.color"]
    ax.plot(both_tail_levels, estimate_both_tails(groups), ".", color=color, label="Observed", zorder=2.4)
    for label, copula in (copulas or {}).items():
        pairs, limits = _simulate_pairs(copula, correlation, seed)
        (line,) = ax.plot(both_tail_levels, estimate_both_tails(pairs), label=label)
        ax.plot([0, 1], limits, "o", color=line.get_color(), clip_on=False)
    ax.set(xlabel="Level", ylabel="Conditional tail probability", xlim=(0, 1), ylim=(0, 1))
    return ax


def _compute_center(prediction: Predictive) -> tuple[Tensor, str]:
    """Compute the center line of a prediction.

    Args:
        prediction: The predictive distribution.

    Returns:
        The means, or the medians if any mean is not finite, and their legend label.
    """
    with ignore_warnings(RuntimeWarning):
        mean = prediction.mean
    if mean.isfinite().all():
        return mean, "Mean"
    return prediction.median, "Median"


def _simulate_pairs(copula: Copula, correlation: float, seed: int) -> tuple[Tensor, list[float]]:
    """Sample pairs from a CPU copy of a copula.

    Args:
        copula: The copula.
        correlation: The latent correlation, if ``copula`` is elliptical.
        seed: The seed of the samples.

    Returns:
        The ``pairs x 2`` samples, and the copula's lower and upper tail dependence coefficients.

    Raises:
        ValueError: If ``copula`` is elliptical and ``correlation`` is outside ``[-1, 1]``.
    """
    copula = copy.deepcopy(copula).cpu()
    template = torch.zeros(0, dtype=torch.float64, device="cpu")
    with LocalGenerator(seed):
        pairs = RadialTransport(copula).sample(torch.Size([_SIMULATED_PAIR_COUNT, 2]), template)
    if isinstance(copula, EllipticalCopula):
        limits = copula.tail_dependence(correlation)  # This also validates `correlation`.
        pairs[:, 1] = correlation * pairs[:, 0] + (1 - correlation**2) ** 0.5 * pairs[:, 1]
    else:
        limits = copula.tail_dependence()
    return pairs, [limit.item() for limit in limits]


def _convert_to_numpy(values: Values) -> np.ndarray:
    """Convert values to an array.

    Args:
        values: A tensor on any device, or anything that NumPy accepts.

    Returns:
        An array with the same shape.
    """
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def _read_column(values: Values, name: str, row_count: int | None = None) -> np.ndarray:
    """Validate one column of coordinates.

    Args:
        values: Numbers or dates, with shape ``n`` or ``n x 1``.
        name: The name of ``values`` in error messages.
        row_count: The required ``n``, or None for any.

    Returns:
        An array of shape ``n``.

    Raises:
        ValueError: If ``values`` has another shape, or a missing value.
    """
    array = np.atleast_1d(_convert_to_numpy(values))
    if row_count is None:
        row_count = len(array)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"{name} must have shape ({row_count},) or ({row_count}, 1), but has {array.shape}. Pass one "
            "column, with a value for each point."
        )
    array = array.reshape(row_count)
    missing_rows = np.flatnonzero(array != array)  # NaN and NaT are unequal to themselves.
    if len(missing_rows):
        raise ValueError(
            f"{name} must not be missing, but row {missing_rows[0]} is. Drop that row or impute the value."
        )
    return array


def _split_into_series(values: Tensor, row_dim: int, label: str) -> dict[str, np.ndarray]:
    """Split values into one series for each batch element and task.

    Args:
        values: The values at all points.
        row_dim: The dimension of the rows.
        label: The legend label. If there are several series, their indices are appended.

    Returns:
        The rows of each series, by legend label.
    """
    array = _convert_to_numpy(values.movedim(row_dim, -1))
    indices = list(np.ndindex(array.shape[:-1]))
    if len(indices) == 1:
        return {label: array[indices[0]]}
    return {f"{label} {list(index)}": array[index] for index in indices}
