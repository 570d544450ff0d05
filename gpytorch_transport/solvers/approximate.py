"""Base classes of the approximate solvers, which evaluate a ``PointKernel`` in float64."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, override

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import settings
from .._core.modules import broadcast_shapes
from ..kernels.point_kernel import PointKernel
from .base import LatentPosterior, Solver, SolverFactory
from .distributed import Shard, map_chunks
from .exact.deferred import DeferredCovariance
from .exact.solver import ExactSolver

# During a fit, the exact solver is faster on a row subset of up to this size.
_MAX_EXACT_SUBSET_ROWS = 512


@dataclass(kw_only=True, eq=False)
class ApproximateSolverFactory(SolverFactory):
    """Creates an approximate solver, except for the small row subsets of a fit.

    Attributes:
        fit_row_count: The full row count during a fit, and otherwise None.
    """

    fit_row_count: int | None = None

    @override
    def create_solver(
        self, model: ExactGP, prior: MultivariateNormal, inputs: Sequence[Tensor], kwargs: dict
    ) -> Solver:
        if self.is_cubic_on(prior.event_shape[0]):
            return ExactSolver(prior.lazy_covariance_matrix)
        shard = Shard(settings.get_process_group() if model.training else None)
        return self._create_approximate_solver(model, prior, inputs, kwargs, shard)

    @override
    def is_cubic_on(self, row_count: int) -> bool:
        is_subset = self.fit_row_count is not None and row_count < self.fit_row_count
        return is_subset and row_count <= _MAX_EXACT_SUBSET_ROWS

    @override
    def copy_for_fit(self, row_count: int | None) -> Self:
        return replace(self, fit_row_count=row_count)

    @abstractmethod
    def _create_approximate_solver(
        self, model: ExactGP, prior: MultivariateNormal, inputs: Sequence[Tensor], kwargs: dict, shard: Shard
    ) -> Solver:
        """As :meth:`create_solver`. This process computes the rows of ``shard``."""


class ApproximatePosterior(LatentPosterior):
    """Predicts marginals in chunks, and defers the joint covariance until it is needed."""

    @override
    def predict(
        self, model: ExactGP, inputs: Sequence[Tensor], kwargs: dict, chunk_entries: int
    ) -> MultivariateNormal:
        promoted_inputs = [
            x.to(torch.promote_types(x.dtype, train_x.dtype))
            for x, train_x in zip(inputs, model.train_inputs, strict=True)
        ]
        prior = model.forward(*promoted_inputs, **kwargs)
        kernel, points = PointKernel.from_covariance(prior.lazy_covariance_matrix)
        kernel = kernel.map_tensors(Tensor.clone)  # Later training must not change the prediction.
        marginals = self.map_point_chunks(
            lambda chunk: self.compute_marginals(kernel, points[..., chunk, :]), kernel, points, dim=-1
        )
        mean_shift, variance = marginals.to(prior.mean.dtype)
        shape = broadcast_shapes(prior.mean.shape, mean_shift.shape)
        covariance = DeferredCovariance(
            variance.expand(shape),
            torch.arange(shape[-1], device=points.device),
            compute_joint=partial(self._compute_covariance_at, kernel, points.clone()),
        )
        return MultivariateNormal(prior.mean + mean_shift, covariance)

    @abstractmethod
    def plan_chunks(self, kernel: PointKernel, points: Tensor) -> tuple[int, bool]:
        """Return the point count of a chunk, and whether several threads may compute chunks."""

    @abstractmethod
    def compute_marginals(self, kernel: PointKernel, points: Tensor) -> Tensor:
        """Compute the posterior mean minus the prior mean, and the variance, as ``2 x batch x t``."""

    @abstractmethod
    def compute_covariance(
        self, kernel: PointKernel, points: Tensor, variance: Tensor, noise: LinearOperator | None
    ) -> LinearOperator:
        """Compute the covariance plus ``noise``, in the dtype of its noise-free diagonal ``variance``."""

    def map_point_chunks(
        self, function: Callable[[slice], Tensor], kernel: PointKernel, points: Tensor, dim: int
    ) -> Tensor:
        """Concatenate ``function(chunk)`` over ``points``. A backward pass computes each chunk again."""
        chunk_size, use_threads = self.plan_chunks(kernel, points)
        starts = range(0, max(points.shape[-2], 1), chunk_size)
        chunks = [slice(start, start + chunk_size) for start in starts]
        if torch.is_grad_enabled() and len(chunks) > 1:
            function = partial(checkpoint, function, use_reentrant=False)
            use_threads = False
        return torch.cat(list(map_chunks(function, chunks, use_threads)), dim)

    def _compute_covariance_at(
        self,
        kernel: PointKernel,
        points: Tensor,
        indices: Tensor,
        variance: Tensor,
        noise: LinearOperator | None,
    ) -> LinearOperator:
        return self.compute_covariance(kernel, points[..., indices, :], variance, noise)
