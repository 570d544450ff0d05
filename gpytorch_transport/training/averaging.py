"""Average a model's predictions over the posterior of its hyperparameters."""

from typing import Literal

import gpytorch
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._core.state import restore_on_exit
from ..models import AveragedModel, TransportModel
from .jobs import advance_progress, require_trainable, start_job
from .objective import Objective
from .optimizers import build_block_covariance, estimate_covariance_root, maximize_with_bfgs
from .samplers import (
    LaplaceApproximation,
    ProposalDistribution,
    WeightedSamples,
    run_importance_sampling,
    run_tempered_smc,
)
from .space import ParameterSpace
from .starts import StartDistribution

#: Up to this many targets, ``method="auto"`` uses sequential Monte Carlo (SMC). With more targets, the
#: posterior is close to normal.
MAX_SAMPLED_TARGETS = 100

_MIN_PARTICLE_COUNT = 96
_METROPOLIS_STEPS_PER_STAGE = 12
# The default component count times the target count is at most this.
_COMPONENT_BUDGET = 2**13
_MAX_COMPONENT_COUNT = 64
_MIN_COMPONENT_COUNT = 4
# If the Laplace log evidence exceeds that of SMC by this margin, SMC has missed the fitted mode.
_MISSED_MODE_NATS = 3.0
_MIN_LOG_WEIGHT = -30.0


def average(
    model: TransportModel,
    *,
    members: int | None = None,
    method: Literal["auto", "smc", "laplace"] = "auto",
    seed: int = 0,
    progress: bool = True,
) -> AveragedModel:
    """Sample the posterior of the hyperparameters, and return a model that predicts the resulting mixture.

    A hyperparameter without a registered prior gets a weak default prior on the scale of the data. Frozen
    parameters, network weights and inducing points keep their values in all mixture components.

    Args:
        model: A transport model that was fitted by :func:`fit` or otherwise. It is not modified.
        members: The number of mixture components. The default is 64 for up to 128 targets, and inversely
            proportional to the target count for more. Above 2,048 targets, the only component is the fitted
            model, unless ``method`` is ``"smc"``.
        method: ``"smc"`` samples all modes of the posterior by tempered sequential Monte Carlo.
            ``"laplace"`` samples a normal approximation at the mode nearest the fitted parameters, and
            applies importance weights. ``"auto"`` is ``"smc"`` for up to 100 targets, and otherwise
            ``"laplace"``.
        seed: The seed of the sampler. The same seed gives the same mixture. Torch's global generator is not
            used.
        progress: Whether to show a progress bar if sampling takes more than a few seconds.

    Returns:
        A module that is called like ``model`` in eval mode, and returns a mixture distribution.

    Raises:
        TypeError: If ``model`` is not a transport model.
        ValueError: If ``model`` has no training data, ``members`` is less than 1, or ``method`` is unknown.
        MemoryError: If the model is exact and its kernel matrix does not fit in memory.
        RuntimeError: If the likelihood fails numerically at the model's current parameters.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel, ScaleKernel
        >>> from gpytorch_transport import TransportLikelihood, average, fit
        >>> from gpytorch_transport.models import ConstantMeanGP
        >>> from gpytorch_transport.transports import Log
        >>> x = torch.linspace(0, 3, 12, dtype=torch.float64)
        >>> y = torch.exp(torch.sin(2 * x) + 0.1 * torch.cos(40 * x))
        >>> model = ConstantMeanGP(x, y, TransportLikelihood(warp=Log()), ScaleKernel(RBFKernel())).double()
        >>> report = fit(model, starts=2)
        >>> averaged = average(model, members=8, method="laplace")
        >>> len(averaged)
        8
        >>> model.likelihood(averaged(x[:3] + 0.1)).quantile([0.05, 0.95]).shape
        torch.Size([2, 3])
    """
    if method not in ("auto", "smc", "laplace"):
        raise ValueError(f"method must be 'auto', 'smc' or 'laplace', but got {method!r}.")
    if members is not None and members < 1:
        raise ValueError(f"members must be at least 1, but got {members}.")
    require_trainable(model, "average")
    with restore_on_exit(model):
        raw_values, log_weights = _sample_components(model, members, method, seed, progress)
        return AveragedModel(model, raw_values, log_weights)


def _sample_components(
    model: TransportModel, component_count: int | None, method: str, seed: int, progress: bool
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the raw parameter values of the mixture components by name, and their log weights."""
    generator = torch.Generator().manual_seed(seed)
    with start_job(model, "average", progress) as (log, progress_bar):
        model.cancel_warp_update()
        for module in model.modules():  # Networks and input transforms must not update running statistics.
            module.training = isinstance(module, gpytorch.Module)
        space = ParameterSpace(model, with_weights=False)
        posterior = Objective(space, log)
        target_count = space.event_shape.numel()
        use_smc = method == "smc" or (method == "auto" and target_count <= MAX_SAMPLED_TARGETS)
        if component_count is None:
            component_count = _choose_component_count(target_count, use_smc)
        points, log_weights = _sample_points(posterior, component_count, use_smc, generator, progress_bar)
        raw_values = space.compute_raw_values(points)
        with torch.no_grad():
            # Added loss terms keep the distributions of the last call, which must have no autograd graph.
            model(*model.train_inputs)
    log_weights = log_weights.expand(-1, space.batch_shape.numel()).reshape(-1, *space.batch_shape)
    return raw_values, log_weights.to(space.targets.device)


def _choose_component_count(target_count: int, use_smc: bool) -> int:
    """Return the default of ``members``."""
    pair_count = _COMPONENT_BUDGET // (2 * target_count)  # Laplace samples come in antithetic pairs.
    component_count = min(2 * pair_count, _MAX_COMPONENT_COUNT)
    if component_count >= _MIN_COMPONENT_COUNT:
        return component_count
    return _MAX_COMPONENT_COUNT if use_smc else 1


def _sample_points(
    posterior: Objective, point_count: int, use_smc: bool, generator: torch.Generator, progress_bar: tqdm
) -> tuple[Tensor, Tensor]:
    """Return the points of the mixture components, and their ``point_count x element_count`` log weights."""
    fitted_point = posterior.space.read_parameters()
    if not fitted_point.numel() or (point_count == 1 and not use_smc):
        return fitted_point, fitted_point.new_zeros(fitted_point.shape[:-1])
    mode, covariance_root = _find_nearest_mode(posterior, fitted_point)
    advance_progress(progress_bar, 0.1 if use_smc else 0.8)
    laplace = LaplaceApproximation(mode, covariance_root, generator)
    laplace_samples = run_importance_sampling(posterior, laplace, point_count)
    if not use_smc:
        # A sample whose kernel matrix cannot be factorized has zero weight, but would still fail to predict.
        is_negligible = laplace_samples.log_weights < _MIN_LOG_WEIGHT
        points = torch.where(is_negligible.unsqueeze(-1), mode, laplace_samples.points)
        return points, laplace_samples.log_weights.clamp_min(_MIN_LOG_WEIGHT)

    def run_smc(proposal: ProposalDistribution) -> WeightedSamples:
        return run_tempered_smc(
            posterior,
            proposal,
            max(point_count, _MIN_PARTICLE_COUNT),
            _METROPOLIS_STEPS_PER_STAGE,
            generator,
            on_stage=lambda power: advance_progress(progress_bar, power**0.3),
        )

    points, log_weights, log_evidence = run_smc(StartDistribution(posterior.space, generator))
    has_missed_mode = laplace_samples.log_evidence > log_evidence + _MISSED_MODE_NATS
    if has_missed_mode.any():
        points = torch.where(has_missed_mode.unsqueeze(-1), run_smc(laplace).points, points)
    index = torch.linspace(0, len(points) - 1, point_count, device="cpu").round().long()
    return points[index], log_weights[index].log_softmax(0)


def _find_nearest_mode(posterior: Objective, start: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mode of ``posterior`` near ``start``, and a square root of the covariance there."""
    function = posterior.evaluate_with_gradient
    dtype = posterior.space.targets.dtype
    root = estimate_covariance_root(function, start, dtype)
    value, gradient = function(start)
    if value.isinf().any():
        raise RuntimeError(
            "The model's likelihood cannot be evaluated at its current parameters. Call fit first."
        ) from posterior.log.last_error
    squared_distances = (gradient.unsqueeze(-2) @ root).square().sum(-1)
    if squared_distances.max() < 1:
        return start, root  # The mode is within one standard deviation of start.
    covariance = build_block_covariance(root)
    mode = maximize_with_bfgs(function, start, tolerance=0.1, max_steps=100, covariance=covariance).point
    return mode, estimate_covariance_root(function, mode, dtype)
