"""Settings that apply within a ``with`` block, like those of GPyTorch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, get_args

import gpytorch
import torch
from torch.distributed import ProcessGroup

__all__ = ["distributed", "get_process_group", "get_solver_name", "solver"]

SolverName = Literal["auto", "cholesky", "cg"]


class _SolverOptions(NamedTuple):
    name: SolverName = "auto"
    tolerance: float | None = None
    max_iterations: int | None = None


_solver_options = ContextVar("solver_options", default=_SolverOptions())  # noqa: B039
_process_group: ContextVar[ProcessGroup | None] = ContextVar("process_group", default=None)

# GPyTorch's default tolerance of 1 can cause an error of hundreds of nats in a loss.
_DEFAULT_CG_TOLERANCE = 1e-6
_DEFAULT_CG_MAX_ITERATIONS = 5000


@contextmanager
def solver(
    name: SolverName = "auto", *, tolerance: float | None = None, max_iterations: int | None = None
) -> Iterator[None]:
    """Choose how kernel matrices are solved within a ``with`` block.

    Args:
        name: ``"auto"`` factorizes dense kernels exactly and leaves structured ones to LinearOperator.
            ``"cholesky"`` factorizes every kernel as a dense matrix. ``"cg"`` uses LinearOperator's
            conjugate gradients, which are approximate, at any size.
        tolerance: The relative residual at which conjugate gradients stop. The default is 1e-6, or
            GPyTorch's ``cg_tolerance`` or ``eval_cg_tolerance`` if that is smaller.
        max_iterations: The iteration limit of conjugate gradients. The default is 5,000, or GPyTorch's
            ``max_cg_iterations`` if that is larger. Like ``tolerance``, it is inherited by a nested block.

    Raises:
        ValueError: If ``name`` is unknown, ``tolerance`` is not positive, or ``max_iterations`` is below 1.

    Examples:
        >>> from gpytorch_transport import settings
        >>> with settings.solver("cg", tolerance=1e-4):
        ...     settings.get_solver_name()
        'cg'
        >>> settings.get_solver_name()
        'auto'
    """
    if name not in get_args(SolverName):
        raise ValueError(f"solver must be one of {get_args(SolverName)}, but got {name!r}.")
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"tolerance must be positive, but got {tolerance}.")
    if max_iterations is not None and not max_iterations >= 1:
        raise ValueError(f"max_iterations must be at least 1, but got {max_iterations}.")
    outer = _solver_options.get()
    options = _SolverOptions(name, tolerance or outer.tolerance, max_iterations or outer.max_iterations)
    with _solver_options.set(options), ExitStack() as stack:
        if name == "cg":
            stack.enter_context(gpytorch.settings.max_cholesky_size(0))
            stack.enter_context(gpytorch.settings.fast_computations(True, True, True))
        yield


def get_solver_name() -> SolverName:
    """Return the solver that :func:`solver` has selected in the calling thread.

    Returns:
        ``"auto"``, ``"cholesky"`` or ``"cg"``.
    """
    return _solver_options.get().name


def get_cg_limits() -> tuple[float, int]:
    """Return the tolerance and the maximum iteration count of conjugate gradients."""
    options = _solver_options.get()
    upstream = gpytorch.settings
    tolerance = options.tolerance or min(
        _DEFAULT_CG_TOLERANCE, upstream.cg_tolerance.value(), upstream.eval_cg_tolerance.value()
    )
    max_iterations = options.max_iterations or max(
        _DEFAULT_CG_MAX_ITERATIONS, upstream.max_cg_iterations.value()
    )
    return tolerance, max_iterations


@contextmanager
def distributed(group: ProcessGroup | None = None) -> Iterator[None]:
    """Distribute the training of nearest-neighbor and inducing-point models within a ``with`` block.

    Each process runs the same code on the same data, and computes only its shard of the rows. All processes
    get the same loss and gradients, so any optimizer keeps them synchronized. Only training is
    distributed, not prediction.

    Args:
        group: A process group of ``torch.distributed``. The default is the one from ``init_process_group``.

    Raises:
        RuntimeError: If ``torch.distributed`` is not initialized.
    """
    if not torch.distributed.is_initialized():
        raise RuntimeError(
            "No process group exists. Start the script with torchrun, and first call "
            'torch.distributed.init_process_group("gloo"), or "nccl" for GPUs.'
        )
    with _process_group.set(group or torch.distributed.group.WORLD):
        yield


def get_process_group() -> ProcessGroup | None:
    """Return the process group that :func:`distributed` has selected in the calling thread.

    Returns:
        The group, or None outside such a block.
    """
    return _process_group.get()
