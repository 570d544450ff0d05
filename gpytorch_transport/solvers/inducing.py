"""The inducing-point solver, which stores only one chunk of the ``m x n`` kernel matrix at a time.

Let ``Kzz = L L'`` be the covariance of the ``m`` inducing points, ``V = L^-1 Kzx``, ``W`` the inverse of the
noise covariance and ``r`` the residuals. The solver depends on the ``n`` training rows only through two
sufficient statistics: the ``m x m`` Gram matrix ``V W V'``, and the projected residual ``V W r``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, override

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._core.chunks import get_chunk_sizes
from .._core.memory import require_memory
from .._core.modules import broadcast_shapes, concatenate_tensors
from ..kernels.blocks import Tape
from ..kernels.point_kernel import PointKernel
from .approximate import ApproximatePosterior, ApproximateSolverFactory
from .base import LatentPosterior, Solver, TrainingSet
from .distributed import Shard
from .exact.cholesky import whiten
from .exact.dispatch import build_solver_operator
from .noise import get_noise_variances

# Relative to the mean prior variance. Inducing points that are close in lengthscales make `Kzz` singular.
_RELATIVE_JITTER = 1e-11
# The symmetric Gram matrix is computed in this many row blocks, each only up to the diagonal.
_GRAM_BLOCK_COUNT = 4
# How many `t x t` matrices exist at once while a joint covariance is computed.
_JOINT_MATRIX_COUNT = 4


def get_chunk_size(factor: Tensor) -> int:
    """Return the row count of a chunk, given a ``batch x m x m`` factor."""
    sizes = get_chunk_sizes()
    entry_count = sizes.torch_tile_entries if factor.is_cpu else sizes.gpu_tile_entries
    return max(entry_count // factor[..., 0].numel(), sizes.min_inducing_rows)


class InducingSummary(NamedTuple):
    """The posterior at the inducing points, in whitened coordinates.

    Attributes:
        points: The ``... x m x D`` inducing points.
        prior_factor: ``L``.
        precision_factor: The Cholesky factor of the posterior precision ``I + V W V'``.
        whitened_projection: The column ``precision_factor^-1 V W r``.
    """

    points: Tensor
    prior_factor: Tensor
    precision_factor: Tensor
    whitened_projection: Tensor

    def project_points(self, kernel: PointKernel, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Project the posterior onto ``... x t x D`` points.

        Returns:
            The ``... x t`` posterior mean minus the prior mean, and two ``... x m x t`` roots ``P`` and
            ``Q``. The posterior covariance is the prior covariance minus ``P' P`` plus ``Q' Q``.
        """
        prior_root = whiten(self.prior_factor, kernel.evaluate_dense(self.points, points))
        posterior_root = whiten(self.precision_factor, prior_root)
        mean = (self.whitened_projection.mT @ posterior_root).squeeze(-2)
        return mean, prior_root, posterior_root

    def compute_quadratic(self, noise_quadratic: Tensor) -> Tensor:
        """Compute ``r' A^-1 r`` from ``noise_quadratic = r' W r``, by the Woodbury identity."""
        return noise_quadratic - self.whitened_projection.square().sum((-2, -1))


class InducingPosterior(ApproximatePosterior):
    """Predicts through the inducing points.

    Args:
        summary: The posterior at the inducing points.
        noise_quadratic: ``r' W r``.
    """

    def __init__(self, summary: InducingSummary, noise_quadratic: Tensor) -> None:
        self._summary = summary._replace(points=summary.points.clone())
        self._noise_quadratic = noise_quadratic

    @override
    def plan_chunks(self, kernel: PointKernel, points: Tensor) -> tuple[int, bool]:
        return get_chunk_size(self._summary.precision_factor), False

    @override
    def compute_marginals(self, kernel: PointKernel, points: Tensor) -> Tensor:
        mean, prior_root, posterior_root = self._summary.project_points(kernel, points)
        conditional_variance = (kernel.compute_variances(points) - prior_root.square().sum(-2)).clamp_min(0)
        return torch.stack([mean, conditional_variance + posterior_root.square().sum(-2)])

    @override
    def compute_covariance(
        self, kernel: PointKernel, points: Tensor, variance: Tensor, noise: LinearOperator | None
    ) -> LinearOperator:
        require_memory(
            (_JOINT_MATRIX_COUNT, *variance.shape, variance.shape[-1]), points.dtype, points.device
        )
        _, prior_root, posterior_root = self._summary.project_points(kernel, points)
        matrix = kernel.evaluate_dense(points, points) - prior_root.mT @ prior_root
        matrix = matrix + posterior_root.mT @ posterior_root
        matrix = matrix.to(variance.dtype).expand(*variance.shape, -1)
        return build_solver_operator(to_linear_operator(matrix), noise)

    @override
    def compute_quadratic(self) -> Tensor:
        return self._summary.compute_quadratic(self._noise_quadratic)


@dataclass(eq=False)
class InducingSolverFactory(ApproximateSolverFactory):
    """Creates an :class:`InducingSolver` for a model with the parameter ``inducing_points``."""

    def _create_approximate_solver(
        self, model: ExactGP, prior: MultivariateNormal, inputs: Sequence[Tensor], kwargs: dict, shard: Shard
    ) -> Solver:
        x = inputs[0].unsqueeze(-1) if inputs[0].dim() == 1 else inputs[0]
        joint = model.forward(concatenate_tensors(model.inducing_points, x, dim=-2), **kwargs)
        return InducingSolver(joint.lazy_covariance_matrix, model.inducing_points.shape[-2], shard)


class InducingSolver(Solver):
    """Titsias's lower bound, in ``O(n m^2)`` time. The log determinant includes its trace penalty.

    Args:
        covariance: The prior covariance of the inducing points, followed by the training rows.
        inducing_count: The number of inducing points, ``m``.
        shard: The training rows that this process computes.
    """

    def __init__(self, covariance: LinearOperator, inducing_count: int, shard: Shard) -> None:
        super().__init__(covariance)
        self.kernel, self.points = PointKernel.from_probed_covariance(covariance)
        self.inducing_count = inducing_count
        self.shard = shard

    @override
    def compute_quadratic_and_logdet(
        self, noise: LinearOperator | None, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        noise_variances = get_noise_variances(noise, residual)
        summary, gram_trace = self._summarize_rows(noise_variances, residual)
        train_points = self.points[..., self.inducing_count :, :]
        prior_variances = self.kernel.map_tensors(Tensor.double).compute_variances(train_points)
        quadratic = summary.compute_quadratic((residual.double().square() / noise_variances).sum(-1))
        noise_logdet = noise_variances.log().sum(-1)
        precision_logdet = 2 * summary.precision_factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        logdet = noise_logdet + precision_logdet
        trace_penalty = (prior_variances / noise_variances).sum(-1) - gram_trace
        return quadratic.to(residual.dtype), (logdet + trace_penalty).to(residual.dtype)

    @override
    @torch.no_grad()
    def compute_leave_one_out(self, noise: LinearOperator | None, residual: Tensor) -> tuple[Tensor, Tensor]:
        noise_variances = get_noise_variances(noise, residual)
        kernel = self.kernel.map_tensors(Tensor.detach)
        summary, _ = self._summarize_rows(noise_variances, residual)
        train_points = self.points[..., self.inducing_count :, :]
        row_count = train_points.shape[-2]
        mean, variance = train_points.new_zeros(2, *summary.whitened_projection.shape[:-2], row_count)
        for chunk in self.shard.split_rows(row_count, get_chunk_size(summary.precision_factor)):
            chunk_mean, _, posterior_root = summary.project_points(kernel, train_points[..., chunk, :])
            mean[..., chunk] = chunk_mean
            variance[..., chunk] = posterior_root.square().sum(-2)
        self.shard.all_reduce(mean, variance)
        alpha = (residual - mean) / noise_variances
        precision = (1 - variance / noise_variances) / noise_variances
        return alpha.to(residual.dtype), precision.to(residual.dtype)

    @override
    def condition(self, data: TrainingSet, earlier: LatentPosterior | None = None) -> LatentPosterior:
        residual = (data.values - data.prior.mean).double()
        noise_variances = get_noise_variances(data.noise, residual)
        summary, _ = self._summarize_rows(noise_variances, residual)
        return InducingPosterior(summary, (residual.square() / noise_variances).sum(-1))

    def split_rows(self, prior_factor: Tensor) -> list[tuple[slice, slice]]:
        """Split this shard into chunks. Each is a slice of the training rows and one of ``points``."""
        offset = self.inducing_count
        chunks = self.shard.split_rows(self.points.shape[-2] - offset, get_chunk_size(prior_factor))
        return [(chunk, slice(offset + chunk.start, offset + chunk.stop)) for chunk in chunks]

    def _summarize_rows(self, noise_variances: Tensor, residual: Tensor) -> tuple[InducingSummary, Tensor]:
        """Compute the posterior at the inducing points, and the trace of ``V W V'``."""
        inducing_points = self.points[..., : self.inducing_count, :]
        matrix = self.kernel.map_tensors(Tensor.double).evaluate_dense(inducing_points, inducing_points)
        identity = torch.eye(self.inducing_count, dtype=matrix.dtype, device=matrix.device)
        mean_variance = matrix.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
        prior_factor = psd_safe_cholesky(matrix + _RELATIVE_JITTER * mean_variance * identity)

        shape = broadcast_shapes((*prior_factor.shape[:-2], 1), noise_variances.shape, residual.shape)
        weights = (1 / noise_variances).expand(shape)
        gram, projection = _SufficientStatistics.apply(
            self,
            self.points,
            prior_factor,
            weights,
            residual.double().expand(shape),
            *self.kernel.trainable_tensors,
        )
        precision_factor = psd_safe_cholesky(gram + identity)
        gram_trace = gram.diagonal(dim1=-2, dim2=-1).sum(-1)
        whitened_projection = whiten(precision_factor, projection)
        summary = InducingSummary(inducing_points, prior_factor, precision_factor, whitened_projection)
        return summary, gram_trace


class _SufficientStatistics(torch.autograd.Function):
    """Computes ``V W V'`` and ``V W r``. The backward pass computes each chunk of ``V`` again."""

    @staticmethod
    def forward(
        ctx: Any,
        solver: InducingSolver,
        points: Tensor,
        prior_factor: Tensor,
        weights: Tensor,
        residual: Tensor,
        *kernel_tensors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        inducing_count = solver.inducing_count
        batch_shape = residual.shape[:-1]
        gram = prior_factor.new_zeros(*batch_shape, inducing_count, inducing_count)
        projection = prior_factor.new_zeros(*batch_shape, inducing_count, 1)
        tape = Tape(prior_factor.shape[:-2], use_numpy=False)
        evaluate_block = solver.kernel.map_tensors(Tensor.detach).build_block_function(tape, points.detach())
        gram_blocks = list(pairwise(np.linspace(0, inducing_count, _GRAM_BLOCK_COUNT + 1).astype(int)))
        with solver.shard.synchronize_errors(weights, residual, points, *kernel_tensors):
            for chunk, point_slice in solver.split_rows(prior_factor):
                whitened = whiten(prior_factor, evaluate_block(point_slice, slice(0, inducing_count))[0].mT)
                weighted = whitened * weights[..., None, chunk]
                projection += weighted @ residual[..., chunk, None]
                for start, stop in gram_blocks:
                    gram[..., start:stop, :stop] += weighted[..., start:stop, :] @ whitened[..., :stop, :].mT
        gram = gram.tril() + gram.tril(-1).mT
        solver.shard.all_reduce(gram, projection)
        ctx.solver = solver
        ctx.leaf_kernel, ctx.leaves = solver.kernel.copy_with_leaves(kernel_tensors)
        ctx.save_for_backward(points, prior_factor, weights, residual, gram, projection, *kernel_tensors)
        return gram, projection

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gram_grad: Tensor, projection_grad: Tensor) -> tuple[Tensor | None, ...]:
        points, prior_factor, weights, residual, gram, projection, *_ = ctx.saved_tensors
        solver = ctx.solver
        # Multiplying these by the second `L^-1` would save a solve in each chunk, but would square the
        # condition number.
        solved_gram_grad = torch.linalg.solve_triangular(
            prior_factor.mT, gram_grad + gram_grad.mT, upper=True
        )
        solved_projection_grad = torch.linalg.solve_triangular(prior_factor.mT, projection_grad, upper=True)
        points = points.detach().requires_grad_(ctx.needs_input_grad[1])
        leaves = [*ctx.leaves, points] if points.requires_grad else ctx.leaves
        tape = Tape(prior_factor.shape[:-2], use_numpy=False, is_recording=True)
        with torch.enable_grad():
            evaluate_block = ctx.leaf_kernel.build_block_function(tape, points)

        weights_grad, residual_grad = weights.new_zeros(2, *weights.shape)
        with solver.shard.synchronize_errors(weights):
            for chunk, point_slice in solver.split_rows(prior_factor):
                block, pullback = evaluate_block(point_slice, slice(0, solver.inducing_count))
                # The contribution of the Gram matrix, before it is multiplied by the weights.
                block_grad = whiten(prior_factor, block.mT).mT @ solved_gram_grad.mT
                weighted_residual_grad = (block @ solved_projection_grad).squeeze(-1)
                weights_grad[..., chunk] = (
                    torch.linalg.vecdot(block_grad, block) / 2 + weighted_residual_grad * residual[..., chunk]
                )
                residual_grad[..., chunk] = weighted_residual_grad * weights[..., chunk]
                block_grad.addcmul_(residual[..., chunk, None], solved_projection_grad.mT)
                block_grad.mul_(weights[..., chunk, None])
                pullback(block_grad.sum_to_size(*tape.batch_shape, *block_grad.shape[-2:]))
        leaf_grads = tape.backpropagate_to(leaves)
        solver.shard.all_reduce(weights_grad, residual_grad, *leaf_grads)
        points_grad = leaf_grads.pop() if points.requires_grad else None
        factor_grad = -(solved_gram_grad @ gram + solved_projection_grad @ projection.mT).tril()
        return None, points_grad, factor_grad, weights_grad, residual_grad, *leaf_grads
