"""The changes that ``fit`` makes to a model before it optimizes, for outliers and for small targets."""

import torch
from gpytorch.constraints import GreaterThan

from .._core.hyperparameters import is_default_constraint, mark_default_constraint
from ..likelihoods.base import DEFAULT_MIN_NOISE
from ..models import TransportModel, data
from .space import compute_latent_variance

# Below this latent variance, the default lower bound of the noise exceeds 1% of the variance.
_SMALL_LATENT_VARIANCE = 1e-2


def enable_outlier_detection(model: TransportModel) -> None:
    """Make the likelihood down-weight extreme outliers, unless it has ``drop_outliers=False``."""
    likelihood = model.likelihood
    y = data.convert_to_float(model.train_targets, model.train_inputs)
    likelihood.drop_outliers = likelihood.drop_outliers is not False
    if likelihood.usual_range is not None or likelihood.find_inlier_range(y, model.is_search) is not None:
        x = model.get_warp_inputs(model.train_inputs).to(y.dtype)
        likelihood.initialize_from_data(x, y, model.is_search)


@torch.no_grad()
def lower_default_noise_bounds(model: TransportModel) -> None:
    """Scale the default lower bound of the noise by the variance of the latent targets, if that is small.

    GPyTorch's default bound is meant for a variance near 1. A constraint from the user is not changed.
    """
    y = model.clipped_targets
    row_dim = -1 - len(model.likelihood.task_shape)
    latent, log_derivative = model.get_train_warp().to_latent_and_log_derivative(y)
    tensors = torch.broadcast_tensors(y, latent, log_derivative)
    variances = compute_latent_variance(*(tensor.movedim(row_dim, -1) for tensor in tensors))
    min_variance = variances.min().item()
    if not min_variance < _SMALL_LATENT_VARIANCE:
        return
    for constraint in model.likelihood.constraints():
        if type(constraint) is GreaterThan and is_default_constraint(constraint):
            lower_bound = min(DEFAULT_MIN_NOISE * min_variance, constraint.default_lower_bound)
            constraint.lower_bound = torch.full_like(constraint.lower_bound, lower_bound)
            mark_default_constraint(constraint, lower_bound)
