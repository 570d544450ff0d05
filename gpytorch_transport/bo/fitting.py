"""The optimizer options and the loss with which ``fit_gpytorch_mll`` fits a surrogate."""

from typing import Any

import torch
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor

from ..models.data import warn_of_rounding
from .base import SurrogateBase
from .noise import has_input_dependent_noise
from .standardization import update_standardization

# The fit stops when a step improves the log likelihood per row by less than this, absolutely or relatively.
_FIT_TOLERANCE = 1e-4
# The history size of L-BFGS-B. It covers almost all steps of a fit, which saves 10% of the loss evaluations.
_LBFGS_HISTORY_SIZE = 30
# The loss where the warp is numerically invalid. A line search backtracks from a large finite loss, but
# aborts at an infinite one.
_INVALID_WARP_LOSS = 100.0


def add_default_optimizer_options(fit_arguments: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """Add the default tolerance and history size, unless the caller chose an optimizer or a tolerance.

    Args:
        fit_arguments: The keyword arguments of ``fit_gpytorch_mll``. They are not modified.
        batch_size: The number of independent batch elements, including the outputs.

    Returns:
        The keyword arguments for BoTorch's fitting routine.
    """
    optimizer_arguments = fit_arguments.get("optimizer_kwargs") or {}
    options = optimizer_arguments.get("options") or {}
    has_custom_optimizer = "optimizer" in fit_arguments or "method" in optimizer_arguments
    if has_custom_optimizer or "ftol" in options or "factr" in options:
        return fit_arguments

    has_closure = fit_arguments.get("closure") is not None or fit_arguments.get("closure_kwargs") is not None
    uses_batched_optimizer = batch_size > 1 and not has_closure
    # BoTorch's batched L-BFGS-B takes the tolerance in units of the float64 machine epsilon.
    tolerance = {"factr": _FIT_TOLERANCE * 2**52} if uses_batched_optimizer else {"ftol": _FIT_TOLERANCE}
    options = {"maxcor": _LBFGS_HISTORY_SIZE} | options | tolerance
    return fit_arguments | {"optimizer_kwargs": optimizer_arguments | {"options": options}}


def compute_fit_loss(model: SurrogateBase, mll: MarginalLogLikelihood, **kwargs: Any) -> Tensor:
    """Return ``-mll`` for each batch element, for targets that are measured in units of their range."""
    (x,) = model.train_inputs
    prior = model(x)
    noise_inputs = [model.transform_train_inputs(x)] if has_input_dependent_noise(model.likelihood) else []
    targets = model.clipped_targets
    min_target, max_target = targets.aminmax(dim=-1)
    with update_standardization(model.get_train_warp(), targets) as is_valid:
        if not is_valid:
            # This term gives every parameter a gradient of zero.
            zero = 0 * sum(parameter.sum() for parameter in model.parameters())
            return _INVALID_WARP_LOSS + zero + torch.zeros_like(min_target)
        log_likelihood = mll(prior, model.train_targets, *noise_inputs, **kwargs)
    target_range = torch.where(max_target > min_target, max_target - min_target, 1.0)
    return -log_likelihood - target_range.log()


@torch.no_grad()
def finalize_fit(model: SurrogateBase) -> None:
    """Standardize for the final parameters, and warn if the warp loses the targets' precision.

    The optimizer's last evaluation may have been at a point that it rejected.
    """
    with update_standardization(model.get_train_warp(), model.clipped_targets):
        warn_of_rounding(model.get_train_warp(), model.clipped_targets, model.likelihood)
