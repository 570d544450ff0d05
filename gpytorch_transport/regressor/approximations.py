"""Choose the regressor's solver from the numbers of rows and columns."""

import copy

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.mlls import ExactMarginalLogLikelihood

from .._core.memory import require_memory
from ..kernels.traits import needs_all_rows
from ..models import ConstantMeanGP, ConstantMeanNeighborGP, ConstantMeanSparseGP
from .options import Approximation, Auto
from .policies import DEFAULT_POLICY, ApproximationPolicy

_APPROXIMATION_NAMES = ("auto", "exact", "neighbors", "inducing")


def choose_approximation(
    name: Approximation | Auto,
    X: np.ndarray,
    kernel: object,
    policy: ApproximationPolicy = DEFAULT_POLICY.approximation,
) -> Approximation:
    """Validate the ``approximation`` argument, and resolve ``"auto"``.

    Args:
        name: The regressor's ``approximation`` argument.
        X: The ``n x d`` inputs.
        kernel: The regressor's ``kernel`` argument.
        policy: The size limits of the solvers.

    Raises:
        ValueError: If ``name`` is unknown.
        MemoryError: If the solver is exact, and an ``n x n`` matrix does not fit in memory.
    """
    if name not in _APPROXIMATION_NAMES:
        raise ValueError(f"approximation must be one of {_APPROXIMATION_NAMES}, but got {name!r}.")
    if isinstance(kernel, Kernel) and needs_all_rows(kernel):
        # Such a kernel has a structured matrix of its own, so no dense matrix is needed.
        return "exact" if name == "auto" else name
    approximation = _choose_by_shape(X, policy) if name == "auto" else name
    if approximation == "exact":
        require_memory((len(X), len(X)), torch.float64, torch.device("cpu"))
    return approximation


@torch.no_grad()
def compute_inducing_point_objective(model: ConstantMeanGP, inducing_point_count: int) -> float:
    """Return the objective, in nats per target, of inducing points at the hyperparameters of ``model``."""
    model_copy = copy.deepcopy(model)
    (x,) = model_copy.train_inputs
    y = model_copy.train_targets
    sparse_model = ConstantMeanSparseGP(
        x, y, model_copy.likelihood, model_copy.covar_module, inducing_points=inducing_point_count
    )
    sparse_model.mean_module = model_copy.mean_module
    marginal_log_likelihood = ExactMarginalLogLikelihood(sparse_model.likelihood, sparse_model)
    sparse_model.train()
    return marginal_log_likelihood(sparse_model(x), y).item()


def describe_solver(model: ConstantMeanGP) -> str:
    """Return the text of the ``Solver`` line in the regressor's summary."""
    rows_text = f"{len(model.train_targets):,} rows"
    if isinstance(model, ConstantMeanNeighborGP):
        return f"{model.neighbors} nearest neighbours for each of {rows_text}"
    if isinstance(model, ConstantMeanSparseGP):
        return f"{len(model.inducing_points)} inducing points for {rows_text}"
    return f"exact, on {rows_text}"


def _choose_by_shape(X: np.ndarray, policy: ApproximationPolicy) -> Approximation:
    if len(X) <= policy.max_exact_rows:
        return "exact"
    varying_column_count = (np.ptp(X, axis=0) > 0).sum()
    return "inducing" if varying_column_count > policy.max_columns_for_neighbors else "neighbors"
