"""The scores of a prediction. The package docstring describes their common arguments and shapes."""

import math

import numpy as np
import torch
from torch import Tensor

from .._core.validation import warn_at_caller
from .arguments import Prediction, Values, align_with_points, convert_arguments, convert_to_tensor
from .cdf import TailIntegrator, compute_cdf_left_limit, compute_central_interval, has_finite_crps


def mean_absolute_error(prediction: Prediction, y: Values) -> Tensor:
    """Compute the mean absolute error (MAE) of the predictive mean. Lower is better.

    Args:
        prediction: The predictive distribution of ``Y`` at ``n`` points.
        y: The observed value at each point, in data units.

    Returns:
        The average of ``|E[Y] - y|`` for each batch element and task, in data units.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.
    """
    prediction, y = convert_arguments(prediction, y)
    return (prediction.mean - y).abs().mean(prediction.row_dim)


def mean_squared_error(prediction: Prediction, y: Values) -> Tensor:
    """Compute the mean squared error (MSE) of the predictive mean. Lower is better.

    Args:
        prediction: The predictive distribution of ``Y`` at ``n`` points.
        y: The observed value at each point, in data units.

    Returns:
        The average of ``(E[Y] - y)^2`` for each batch element and task, in squared data units.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.
    """
    prediction, y = convert_arguments(prediction, y)
    return (prediction.mean - y).square().mean(prediction.row_dim)


@torch.no_grad()
def expected_absolute_error(prediction: Prediction, y: Values) -> Tensor:
    """Compute the expected absolute error (EAE) of a sample from the prediction. Lower is better.

    Args:
        prediction: The predictive distribution of ``Y`` at ``n`` points.
        y: The observed value at each point, in data units.

    Returns:
        The average of ``E|Y - y|`` for each batch element and task, in data units. It is infinite if a mean
        is not finite, and has no gradient.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.
    """
    prediction, y = convert_arguments(prediction, y)
    mean = prediction.mean
    integrator = TailIntegrator(prediction, y, mean.isfinite())
    # The integral of the upper tail is derived from the mean, because `1 - cdf` is too imprecise there.
    tail_difference = integrator.average_over_rows(mean - integrator.median)
    lower_integral = integrator.integrate_tail(integrator.lower_bound, power=1)
    return integrator.compute_score(score_at_median=tail_difference + 2 * lower_integral)


def expected_squared_error(prediction: Prediction, y: Values) -> Tensor:
    """Compute the expected squared error (ESE) of a sample from the prediction. Lower is better.

    Args:
        prediction: The predictive distribution of ``Y`` at ``n`` points.
        y: The observed value at each point, in data units.

    Returns:
        The average of ``E(Y - y)^2`` for each batch element and task, in squared data units. It is infinite
        if a variance is not finite.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.
    """
    prediction, y = convert_arguments(prediction, y)
    errors = prediction.variance + (prediction.mean - y).square()
    return torch.where(errors.isnan(), math.inf, errors).mean(prediction.row_dim)


def log_score(prediction: Prediction, y: Values) -> Tensor:
    """Compute the average marginal log density of the observed values. Higher is better.

    Args:
        prediction: The predictive distribution of ``Y`` at ``n`` points.
        y: The observed value at each point, in data units.

    Returns:
        The average of ``marginal_log_prob(y)`` for each batch element and task, in nats.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.

    Examples:
        >>> import torch
        >>> from gpytorch.distributions import MultivariateNormal
        >>> from gpytorch_transport import metrics
        >>> prediction = MultivariateNormal(torch.zeros(2), torch.eye(2))
        >>> round(metrics.log_score(prediction, [0.0, 1.0]).item(), 3)
        -1.169
    """
    prediction, y = convert_arguments(prediction, y)
    return prediction.marginal_log_prob(y).mean(prediction.row_dim)


@torch.no_grad()
def crps(prediction: Prediction, y: Values) -> Tensor:
    """Compute the continuous ranked probability score (CRPS). Lower is better.

    Args:
        prediction: The predictive distribution of ``Y`` at ``n`` points.
        y: The observed value at each point, in data units.

    Returns:
        The average of the integral of ``(cdf(x) - [x >= y])^2`` over ``x``, for each batch element and task,
        in data units. It has no gradient.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.

    Warns:
        RuntimeWarning: If the score is infinite, because a tail probability decays no faster than
            ``|x|^-0.5``. An example is ``Log`` under ``StudentT``.

    Examples:
        >>> import torch
        >>> from gpytorch.distributions import MultivariateNormal
        >>> from gpytorch_transport import metrics
        >>> prediction = MultivariateNormal(torch.zeros(2), torch.eye(2))
        >>> round(metrics.crps(prediction, [0.0, 1.0]).item(), 3)
        0.418
    """
    prediction, y = convert_arguments(prediction, y)
    is_finite = has_finite_crps(prediction)
    if not is_finite.all():
        warn_at_caller(
            "The CRPS is infinite at some points: the warp's tail is too heavy for this copula. Use "
            "log_score, or a warp with a lighter tail, such as BoxCox with a larger power.",
            RuntimeWarning,
        )
    integrator = TailIntegrator(prediction, y, is_finite)
    lower_integral = integrator.integrate_tail(integrator.lower_bound, power=2)
    upper_integral = integrator.integrate_tail(integrator.upper_bound, power=2)
    return integrator.compute_score(score_at_median=lower_integral + upper_integral)


def coverage(prediction: Prediction, y: Values, level: float = 0.95) -> Tensor:
    """Compute the fraction of the observed values that lie in their central intervals, ends included.

    An interval that ends at an atom has a probability above ``level``. :func:`pit` accounts for atoms.

    Args:
        prediction: The predictive distribution of ``Y`` at ``n`` points.
        y: The observed value at each point, in data units.
        level: The probability of each interval.

    Returns:
        The fraction for each batch element and task. It is near ``level`` for a calibrated prediction.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points, or ``level`` is not
            strictly between 0 and 1.

    Examples:
        >>> import torch
        >>> from gpytorch.distributions import MultivariateNormal
        >>> from gpytorch_transport import metrics
        >>> prediction = MultivariateNormal(torch.zeros(2), torch.eye(2))
        >>> metrics.coverage(prediction, [0.0, 3.0], level=0.9).item()
        0.5
    """
    prediction, y = convert_arguments(prediction, y)
    lower, upper = compute_central_interval(prediction, level, "level")
    is_covered = (lower <= y) & (y <= upper)
    return is_covered.to(y.dtype).mean(prediction.row_dim)


def pit(prediction: Prediction, y: Values, seed: int | None = 0) -> Tensor:
    """Compute the probability integral transform (PIT), which is uniform for a calibrated prediction.

    At an atom, such as a zero under ``BoxCox``, the value is sampled uniformly from the jump of the cdf.

    Args:
        prediction: The predictive distribution of ``Y`` at ``n`` points.
        y: The observed value at each point, in data units.
        seed: The seed of the samples at atoms, or None for different samples on each call. The global
            generators are not used.

    Returns:
        ``cdf(y)`` at each point. It is not averaged.

    Raises:
        TypeError: If ``prediction`` is not a distribution, or ``y`` is not real-valued.
        ValueError: If ``y`` is not finite, or its shape does not match the points.
    """
    prediction, y = convert_arguments(prediction, y)
    left_limit = compute_cdf_left_limit(prediction, y)
    cdf = prediction.cdf(y)
    # A child generator is independent of any data that the user simulated from the same seed.
    (generator,) = np.random.default_rng(seed).spawn(1)
    uniform = generator.random(tuple(cdf.shape))
    return torch.lerp(left_limit, cdf, cdf.new_tensor(uniform))


def mean_standardized_log_loss(
    pred_dist: Prediction, test_y: Values, train_y: Values | None = None
) -> Tensor:
    """Compute the negative :func:`log_score`, relative to a Gaussian baseline. Lower is better.

    This is the counterpart of ``gpytorch.metrics.mean_standardized_log_loss``. As there, the baseline has one
    mean for each task, and one variance for all of ``train_y``.

    Args:
        pred_dist: The predictive distribution at ``n`` points.
        test_y: The observed value at each point, in data units.
        train_y: The training targets, to which the baseline is fitted. If None, nothing is subtracted.

    Returns:
        The average log loss minus that of the baseline, for each batch element and task, in nats.

    Raises:
        TypeError: If ``pred_dist`` is not a distribution, or ``test_y`` or ``train_y`` is not real-valued.
        ValueError: If ``test_y`` or ``train_y`` is not finite or has the wrong shape, or ``train_y`` is
            constant.
    """
    pred_dist, test_y = convert_arguments(pred_dist, test_y, "test_y")
    loss = -log_score(pred_dist, test_y)
    if train_y is None:
        return loss
    row_dim = pred_dist.row_dim
    train_y = convert_to_tensor(train_y, "train_y").to(test_y)
    train_y = align_with_points(train_y, "train_y", test_y.shape, row_dim, allow_any_row_count=True)
    if train_y.unique().numel() < 2:
        raise ValueError("train_y must hold at least two different values. Pass all the training targets.")
    baseline = torch.distributions.Normal(train_y.mean(row_dim, keepdim=True), train_y.std())
    return loss + baseline.log_prob(test_y).mean(row_dim)


def quantile_coverage_error(pred_dist: Prediction, test_y: Values, quantile: float = 95.0) -> Tensor:
    """Compute the absolute difference between :func:`coverage` and its nominal level. Lower is better.

    This is the counterpart of ``gpytorch.metrics.quantile_coverage_error``.

    Args:
        pred_dist: The predictive distribution at ``n`` points.
        test_y: The observed value at each point, in data units.
        quantile: The probability of each central interval, in percent.

    Returns:
        The difference for each batch element and task, as a fraction.

    Raises:
        TypeError: If ``pred_dist`` is not a distribution, or ``test_y`` is not real-valued.
        ValueError: If ``test_y`` is not finite, or its shape does not match the points, or ``quantile`` is
            not strictly between 0 and 100.
    """
    if not 0 < quantile < 100:
        raise ValueError(f"quantile must be between 0 and 100, but got {quantile}. Pass 95 for 95%.")
    pred_dist, test_y = convert_arguments(pred_dist, test_y, "test_y")
    level = quantile / 100
    return (coverage(pred_dist, test_y, level) - level).abs()
