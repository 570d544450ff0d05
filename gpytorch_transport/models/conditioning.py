"""Condition the latent process on the training data."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import gpytorch
import torch
from torch import Tensor, nn

from .._core import upstream
from ..kernels.traits import has_inducing_point_kernel
from ..settings import get_cg_limits, get_solver_name
from ..solvers.base import LatentPosterior, TrainingSet
from ..solvers.exact.dispatch import build_solver_operator
from ..solvers.exact.posterior import solve_quadratic
from ..transports import Mixing, Warp
from .base import TransportModel
from .fingerprint import CacheFingerprint


@dataclass
class ConditionedState:
    """Everything that predictions need from the training data, at fixed hyperparameters.

    Attributes:
        posterior: The latent Gaussian process, conditioned on the training data.
        mixing: The posterior distribution of the copula's variance multiplier.
        fingerprint: The dependencies of this state, or None if it must not be reused.
        keeps_graph: Whether its autograd graph is reused, instead of being rebuilt for each prediction.
        warp: A snapshot of the warp. Predictions without gradients share it, and the values that it caches.
    """

    posterior: LatentPosterior
    mixing: Mixing
    fingerprint: CacheFingerprint | None = None
    keeps_graph: bool = False
    warp: Warp | None = None


def read_dependencies(model: TransportModel) -> tuple[list[Tensor], tuple]:
    """Read the tensors, and the settings and submodules, on which a :class:`ConditionedState` depends."""
    modules = list(model.modules())
    tensors = upstream.get_direct_tensors(modules) + model.get_training_tensors()
    context = (
        get_solver_name(),
        get_cg_limits(),
        torch.is_inference_mode_enabled(),
        model.likelihood.is_censored,
        [(module, module.training) for module in modules[1:]],
    )
    return tensors, context


def take_fingerprint(model: TransportModel, keywords: dict) -> CacheFingerprint:
    """Record the dependencies of a :class:`ConditionedState`, with the ``keywords`` of ``forward``."""
    tensors, context = read_dependencies(model)
    return CacheFingerprint(tensors, "value", context, keywords)


def disable_diagonal_correction(model: nn.Module) -> AbstractContextManager:
    """Return a context without the diagonal that an ``InducingPointKernel`` adds only in eval mode.

    Within it, the covariance equals the one with which ``model`` was trained.
    """
    if has_inducing_point_kernel(model):
        return gpytorch.settings.sgpr_diagonal_correction(False)
    return nullcontext()


def condition_model(
    model: TransportModel,
    inputs: list[Tensor],
    targets: Tensor,
    kwargs: dict,
    earlier: ConditionedState | None,
) -> ConditionedState:
    """Condition the latent process and the copula of ``model`` on training data.

    Args:
        model: A model in eval mode.
        inputs: The ``batch x n x d`` training inputs.
        targets: The ``batch x n`` floating-point targets, in the units of ``model.train_targets``.
        kwargs: The keyword arguments of ``forward``.
        earlier: A state that was conditioned on the first rows. The solver may extend its factorization.

    Returns:
        A state without a fingerprint.
    """
    upstream.clear_caches(model)
    prior = upstream.get_train_prior(model, inputs, **kwargs)
    target_prior = model.likelihood(prior, inputs)
    observations = target_prior.compute_pseudo_observations(targets)
    values = observations.values.unflatten(-1, prior.event_shape)
    # New rows change every site, so a factorization that contains sites cannot be extended.
    earlier_posterior = earlier.posterior if earlier is not None and observations.sites is None else None
    training_set = TrainingSet(inputs, prior, values, observations.noise)
    posterior = target_prior.solver.condition(training_set, earlier_posterior)
    if target_prior.mixing.is_gaussian:
        return ConditionedState(posterior, target_prior.mixing)

    if has_inducing_point_kernel(model):
        with disable_diagonal_correction(model):
            trained_prior = upstream.get_train_prior(model, inputs, **kwargs)
            covariance = build_solver_operator(trained_prior.lazy_covariance_matrix, observations.noise)
            quadratic = solve_quadratic(covariance, observations.values - prior.loc)
    else:
        quadratic = posterior.compute_quadratic()
    if observations.sites is not None:
        quadratic = quadratic + observations.sites.quadratic.sum(-1)
    mixing = target_prior.mixing.condition(quadratic, observations.values.shape[-1])
    return ConditionedState(posterior, mixing)
