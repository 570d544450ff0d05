"""Optimize the hyperparameters of a model from several starting points."""

import time
from dataclasses import dataclass
from typing import Literal

import torch

from .._core.files import PathLike
from .._core.validation import require_flags
from ..models import TransportModel
from ..models.data import warn_of_rounding
from .checkpoints import open_checkpoint
from .jobs import require_trainable, start_job
from .objective import Objective
from .preparation import enable_outlier_detection, lower_default_noise_bounds
from .search import MultiStartSearch
from .space import ParameterSpace


@dataclass(frozen=True)
class FitReport:
    """The result of a call of :func:`fit`. ``str(report)`` is a one-line summary.

    Attributes:
        objective: The value of ``ExactMarginalLogLikelihood`` for the fitted model, in nats per target.
            For a batch of models, it is the mean over the batch.
        converged: Whether the final optimization met ``tolerance`` within ``max_steps`` steps.
        seconds: The wall-clock duration of the fit.
        starts: The number of starting points.
        failed_starts: The number of starting points that failed numerically.
        evaluations: The number of likelihood evaluations, on all rows or on a row subset. Evaluations that
            were read from a checkpoint do not count.
        fallbacks: A description of each slower method that the fit had to use, with its cause.
    """

    objective: float
    converged: bool
    seconds: float
    starts: int
    failed_starts: int
    evaluations: int
    fallbacks: tuple[str, ...] = ()

    def __str__(self) -> str:
        status = "converged" if self.converged else "not converged"
        summary = (
            f"Objective {self.objective:.4f}, {status}, in {self.seconds:.2f} s "
            f"({self.starts} starts, {self.failed_starts} failed)"
        )
        return summary + "".join(f". Fallback: {fallback}" for fallback in self.fallbacks)


def fit(
    model: TransportModel,
    *,
    starts: int | None = None,
    weak_priors: bool = False,
    method: Literal["bfgs", "rprop"] = "bfgs",
    batch_size: int | None = None,
    max_steps: int = 300,
    tolerance: float = 1e-5,
    seed: int = 0,
    progress: bool = True,
    checkpoint: PathLike | None = None,
) -> FitReport:
    """Maximize the log marginal likelihood plus the model's log priors, and leave the model in eval mode.

    The model's current parameters are one starting point, and the others are sampled on the scale of the
    data. Successive halving with Rprop selects the best of them, on a row subset if there are many rows. The
    final optimization uses all rows. Parameters with ``requires_grad=False`` keep their values.

    After a ``KeyboardInterrupt``, the model has the best parameters found so far, and the interrupt is
    raised. After any other exception, the model has its original parameters.

    Args:
        model: A transport model with training data. It is modified in place.
        starts: The number of starting points. The default is 32 if a kernel has a frequency or a period,
            and otherwise 16, or 8 for more than 160 rows.
        weak_priors: Whether parameters without a prior get the default priors that :func:`average` uses.
            They prevent extreme values in a fit to few rows.
        method: The final optimizer. ``"bfgs"`` runs BFGS on growing row subsets and then on all rows.
            ``"rprop"`` follows the paper, and runs Rprop on mini-batches and then on all rows.
        batch_size: The row count of a mini-batch, for ``method="rprop"`` only. The default is half of the
            rows, and at most 256.
        max_steps: The maximum number of steps of the final optimization.
        tolerance: The final optimization stops when a few consecutive steps together improve the objective
            by less than this, in nats per target.
        seed: The seed of the starting points and row subsets. The same seed gives the same result. Torch's
            global generator is not used.
        progress: Whether to show a progress bar if the fit takes more than a few seconds.
        checkpoint: The path of a file that records the evaluations. If the process is killed, the same call
            resumes from that file.

    Returns:
        The final objective, whether the fit converged, and its cost.

    Raises:
        TypeError: If ``model`` is not a transport model.
        ValueError: If ``model`` has no training data, an option is out of range, or ``checkpoint`` is an
            existing file of another kind.
        MemoryError: Before any optimization, if the model is exact and its kernel matrix does not fit in
            memory.
        RuntimeError: If every start fails numerically. The last failure is quoted and chained. Any other
            exception, such as one from ``forward``, propagates unchanged.

    Warns:
        UserWarning: If a target is down-weighted as an extreme outlier, which ``drop_outliers=False`` on the
            likelihood prevents, or if the checkpoint is damaged and the fit restarts.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel, ScaleKernel
        >>> from gpytorch_transport import TransportLikelihood, fit
        >>> from gpytorch_transport.models import ConstantMeanGP
        >>> from gpytorch_transport.transports import Log
        >>> x = torch.linspace(0, 3, 12, dtype=torch.float64)
        >>> y = torch.exp(torch.sin(2 * x) + 0.1 * torch.cos(40 * x))
        >>> model = ConstantMeanGP(x, y, TransportLikelihood(warp=Log()), ScaleKernel(RBFKernel())).double()
        >>> report = fit(model, starts=2)
        >>> report.converged, report.starts, model.training
        (True, 2, False)
    """
    _check_options(starts, method, batch_size, max_steps, tolerance)
    require_flags(weak_priors=weak_priors)
    require_trainable(model, "fit")
    start_time = time.perf_counter()
    # The hash of this tuple identifies the fit in a checkpoint, so its order is part of the file format.
    checkpoint_options = (starts, weak_priors, method, batch_size, seed)
    interrupt = None
    with start_job(model, "fit", progress) as (log, progress_bar):
        enable_outlier_detection(model)
        lower_default_noise_bounds(model)
        with open_checkpoint(checkpoint, model, checkpoint_options) as log.checkpoint:
            if log.checkpoint is not None and log.checkpoint.was_damaged:
                log.record_fallback("Restarted, as the checkpoint was damaged")
            space = ParameterSpace(model)
            objective = Objective(space, log).select_rows(None, weak_priors or space.has_constant_targets)
            generator = torch.Generator().manual_seed(seed)
            search = MultiStartSearch(objective, generator, progress_bar, max_steps, tolerance)
            try:
                if space.size:
                    search.run(starts, method, batch_size)
            except KeyboardInterrupt as error:
                if search.best_point is None:
                    raise
                interrupt = error  # Raising it inside start_job would roll the parameters back.
                search.keep_initial_point_if_better()
        if search.best_point is not None:
            space.write_parameters(search.best_point)
        if interrupt is None:
            with torch.no_grad():  # This call also updates running statistics and added loss terms.
                value_per_target = objective.evaluate_model().mean().item() / space.event_shape.numel()
    if interrupt is not None:
        raise interrupt
    model.eval()
    warn_of_rounding(model.get_train_warp(), space.targets, model.likelihood)
    return FitReport(
        objective=value_per_target,
        converged=search.converged,
        seconds=time.perf_counter() - start_time,
        starts=search.start_count,
        failed_starts=search.failed_start_count,
        evaluations=log.evaluation_count,
        fallbacks=tuple(log.fallbacks),
    )


def _check_options(
    starts: int | None, method: str, batch_size: int | None, max_steps: int, tolerance: float
) -> None:
    if method not in ("bfgs", "rprop"):
        raise ValueError(f"method must be 'bfgs' or 'rprop', but got {method!r}.")
    if batch_size is not None and method != "rprop":
        raise ValueError(
            f"batch_size={batch_size} requires method='rprop', but got method={method!r}. "
            "Change method, or omit batch_size."
        )
    for name, count in {"starts": starts, "batch_size": batch_size, "max_steps": max_steps}.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1, but got {count}.")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must not be negative, but got {tolerance}.")
