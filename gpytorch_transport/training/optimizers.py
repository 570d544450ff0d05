"""Maximize functions of ``point_count x element_count x size`` points that return values and gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

#: Maps points to their ``point_count x element_count`` values, and to gradients with the points' shape.
DifferentiableFunction = Callable[[Tensor], tuple[Tensor, Tensor]]

#: Up to this many coordinates, BFGS keeps a dense inverse Hessian. Above it, L-BFGS-B is used.
MAX_DENSE_SIZE = 64

# The status with which SciPy reports that a line search failed.
_LINE_SEARCH_FAILED = 2


def gather_points(points: Tensor, index: Tensor) -> Tensor:
    """Index the first dimension of ``points`` separately for each independent batch element.

    Args:
        points: A ``point_count x element_count x ...`` tensor.
        index: A ``selected_count x element_count`` tensor of indices.
    """
    trailing_shape = points.shape[2:]
    index = index.view(*index.shape, *[1] * len(trailing_shape))
    return points.gather(0, index.expand(-1, -1, *trailing_shape))


class Rprop:
    """Resilient backpropagation from many starting points at once.

    After a numerical failure, a point returns to its best position and halves its step sizes.

    Args:
        points: The starting points.
        step_sizes: The initial step size of each coordinate.

    Attributes:
        points: The points that the next step evaluates.
        best_points: The best point that has been evaluated from each start.
        best_values: The ``point_count x element_count`` values of ``best_points``.
    """

    def __init__(self, points: Tensor, step_sizes: Tensor) -> None:
        self.points = points.clone()
        self.best_points = points.clone()
        self.best_values = torch.full(points.shape[:-1], -math.inf, dtype=points.dtype, device="cpu")
        self._step_sizes = step_sizes.expand_as(points)
        self._directions = torch.zeros_like(points)

    def step(self, function: DifferentiableFunction) -> None:
        """Evaluate ``function`` at ``points``, and move them along the signs of the gradients."""
        values, gradients = function(self.points)
        has_improved = values > self.best_values
        self.best_points = torch.where(has_improved.unsqueeze(-1), self.points, self.best_points)
        self.best_values = torch.where(has_improved, values, self.best_values)
        sign_agreement = gradients.sign() * self._directions
        has_failed = values.isinf().unsqueeze(-1)
        growth_factors = torch.where(sign_agreement > 0, 1.2, 1.0)
        factors = torch.where(has_failed | (sign_agreement < 0), 0.5, growth_factors)
        self._step_sizes = (self._step_sizes * factors).clamp_max(1.0)
        self._directions = gradients.sign().masked_fill(sign_agreement < 0, 0.0)
        moved_points = self.points + self._directions * self._step_sizes
        self.points = torch.where(has_failed, self.best_points, moved_points)

    def keep_best(self, count: int) -> None:
        """Keep the ``count`` starts with the highest ``best_values``, sorted from best to worst."""
        index = self.best_values.topk(min(count, len(self.best_values)), dim=0).indices
        self.points = gather_points(self.points, index)
        self.best_points = gather_points(self.best_points, index)
        self.best_values = gather_points(self.best_values, index)
        self._step_sizes = gather_points(self._step_sizes, index)
        self._directions = gather_points(self._directions, index)


@dataclass
class Optimum:
    """The best point that one run of an optimizer evaluated.

    Attributes:
        point: The ``1 x element_count x size`` point.
        value: Its ``1 x element_count`` value.
        converged: Whether the run met its tolerance.
        covariance: An estimate of the inverse of the negative Hessian at the flattened point, or None.
    """

    point: Tensor
    value: Tensor
    converged: bool = False
    covariance: np.ndarray | None = None


def maximize_with_bfgs(
    function: DifferentiableFunction,
    start: Tensor,
    tolerance: float,
    max_steps: int,
    covariance: np.ndarray | None = None,
    on_improvement: Callable[[Optimum], None] = lambda _: None,
    max_stalled_steps: int = 3,
) -> Optimum:
    """Maximize the sum of ``function`` over the independent batch elements, by SciPy's BFGS or L-BFGS-B.

    Args:
        function: The objective.
        start: The ``1 x element_count x size`` starting point.
        tolerance: The run stops when ``max_stalled_steps`` consecutive steps together gain less than this.
        max_steps: The maximum number of steps.
        covariance: The initial inverse Hessian of BFGS. None is the identity.
        on_improvement: Called with the best result so far, whenever that changes.
        max_stalled_steps: See ``tolerance``.
    """
    best = Optimum(start, torch.full(start.shape[:-1], -math.inf, dtype=start.dtype, device="cpu"))
    losses: list[float] = []

    def compute_loss(flat_point: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(flat_point, device="cpu").view(start.shape)
        value, gradient = function(point)
        if not (value.sum() + gradient.sum()).isfinite():
            # A line search backtracks from a large finite loss, but aborts at an infinite one.
            best_loss = -best.value.sum().item()
            penalty = best_loss + 100 + abs(best_loss) if math.isfinite(best_loss) else 1e100
            return penalty, np.zeros_like(flat_point)
        if value.sum() > best.value.sum():
            best.point = point
            best.value = value
            on_improvement(best)
        return -value.sum().item(), -gradient.flatten().numpy()

    def stop_if_converged(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        losses.append(intermediate_result.fun)
        if len(losses) > max_stalled_steps and losses[-1 - max_stalled_steps] - losses[-1] < tolerance:
            raise StopIteration

    is_dense = start.numel() <= MAX_DENSE_SIZE
    options = {"hess_inv0": covariance} if is_dense else {"ftol": 0.0, "maxcor": 20}
    result = scipy.optimize.minimize(
        compute_loss,
        start.flatten().numpy(),
        method="BFGS" if is_dense else "L-BFGS-B",
        jac=True,
        callback=stop_if_converged,
        options=options | {"maxiter": max_steps},
    )
    # Rounding errors also make a line search fail at the optimum, but there the gradient is small.
    has_aborted = result.status == _LINE_SEARCH_FAILED and np.abs(result.jac).max() > 1
    best.converged = result.nit < max_steps and not has_aborted and bool(best.value.isfinite().all())
    if is_dense and np.isfinite(result.hess_inv).all():
        eigenvalues, eigenvectors = np.linalg.eigh(result.hess_inv)
        matrix = (eigenvectors * eigenvalues.clip(1e-10, 1e2)) @ eigenvectors.T
        best.covariance = (matrix + matrix.T) / 2
    return best


def estimate_covariance_root(function: DifferentiableFunction, point: Tensor, dtype: torch.dtype) -> Tensor:
    """Estimate a square root of the inverse curvature at ``point``, by finite differences of gradients.

    The curvature in every direction is at least 1, which is that of the default prior.

    Args:
        function: The objective.
        point: The ``1 x element_count x size`` point.
        dtype: The dtype in which the model computes, which determines the step size.

    Returns:
        ``element_count x size x size`` matrices ``root``, for which ``root @ root.mT`` is the covariance.
    """
    step_size = torch.finfo(dtype).eps ** 0.3
    steps = torch.eye(point.shape[-1], dtype=point.dtype, device="cpu") * step_size
    steps = torch.nn.functional.pad(steps, (0, 0, 1, 0))  # The first row is zero, and evaluates point itself.
    _, gradients = function(point + steps.unsqueeze(1))
    curvature = ((gradients[:1] - gradients[1:]) / step_size).movedim(0, -1)
    eigenvalues, eigenvectors = torch.linalg.eigh((curvature + curvature.mT) / 2)
    return eigenvectors * eigenvalues.abs().clamp(1.0, 1e10).rsqrt().unsqueeze(-2)


def build_block_covariance(root: Tensor) -> np.ndarray:
    """Build the ``covariance`` of :func:`maximize_with_bfgs` from :func:`estimate_covariance_root`."""
    matrix = scipy.linalg.block_diag(*(root @ root.mT).numpy())
    return (matrix + matrix.T) / 2
