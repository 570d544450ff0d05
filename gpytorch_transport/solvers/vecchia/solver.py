"""The nearest-neighbor solver, which conditions each row on a few earlier rows only.

A group consists of the neighbors of a row, followed by that row. Let ``A = L L'`` be its covariance, ``r``
its residuals, and ``z`` the last entry of ``L^-1 r``. The row adds ``z^2`` to the quadratic form, and
``2 log L[-1, -1]`` to the log determinant.

Let ``u`` be the last row of ``L^-1``, and ``w`` the solution ``A^-1 r`` of the neighbors alone, padded with a
zero. The gradients of the two terms with respect to ``A`` are ``-z u (z u + 2 w)'`` and ``u u'``, so the
backward pass needs no factorization.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import batched, chain
from typing import Any, NamedTuple, override

import numpy as np
import torch
from linear_operator import LinearOperator
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._core.modules import broadcast_shapes, concatenate_tensors
from ...kernels.blocks import Tape
from ...kernels.evaluation import ALL_INDICES
from ...kernels.point_kernel import PointKernel
from ..base import LatentPosterior, Solver, TrainingSet
from ..distributed import Shard, map_chunks
from ..noise import get_noise_variances
from . import small_matrices
from .posterior import NeighborPosterior
from .search import gather_rows

#: Maps a kernel and its ``... x n x D`` points to the indices of some neighbors of each row.
NeighborSearch = Callable[[PointKernel, Tensor], Tensor]


class GroupSolution(NamedTuple):
    """The solves of a chunk of ``b`` groups, in the notation of the module docstring.

    Attributes:
        u: The last row of ``L^-1``, as ``b x batch x (k + 1)``.
        w: The padded solution for the neighbors, with the same shape.
        z: The whitened residual of the last row, as ``b x batch x 1``.
    """

    u: Tensor
    w: Tensor
    z: Tensor


class NeighborSolver(Solver):
    """Vecchia's approximation, in ``O(n k^3)`` time and ``O(n k)`` memory.

    Args:
        covariance: The unevaluated prior covariance of the training rows.
        find_earlier: Finds the ``... x n x (k + 1)`` indices of each row's group.
        find_surrounding: Finds the indices of the rows around each row, both earlier and later ones.
        neighbor_count: The number of neighbors, ``k``.
        shard: The rows that this process computes.
    """

    def __init__(
        self,
        covariance: LinearOperator,
        find_earlier: NeighborSearch,
        find_surrounding: NeighborSearch,
        neighbor_count: int,
        shard: Shard,
    ) -> None:
        super().__init__(covariance)
        self.kernel, self.points = PointKernel.from_probed_covariance(covariance)
        self.shard = shard
        self._find_earlier = find_earlier
        self._find_surrounding = find_surrounding
        self._neighbor_count = neighbor_count

    @cached_property
    def groups(self) -> Tensor:
        """The ``... x n x (k + 1)`` indices of each row's earlier neighbors, and then of the row itself."""
        return self._find_earlier(self.kernel, self.points)

    @override
    def compute_quadratic_and_logdet(
        self, noise: LinearOperator | None, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        row_values = self._stack_row_values(noise, residual)
        outputs = _QuadraticAndLogdet.apply(self, self.points, row_values, *self.kernel.trainable_tensors)
        return outputs[0].to(residual.dtype), outputs[1].to(residual.dtype)

    @override
    @torch.no_grad()
    def compute_leave_one_out(self, noise: LinearOperator | None, residual: Tensor) -> tuple[Tensor, Tensor]:
        row_values = self._stack_row_values(noise, residual)
        totals = torch.zeros_like(row_values)
        chunks = self.split_groups(row_values, self.groups)
        for chunk, (u, _, z) in zip(chunks, self.solve_groups(row_values, self.groups), strict=True):
            self.add_to_rows(totals, chunk, torch.stack([u * z, u * u], -1))
        self.shard.all_reduce(totals)
        alpha, precision = totals.unbind(-1)
        return alpha.to(residual.dtype), precision.to(residual.dtype)

    @override
    @torch.no_grad()
    def compute_cavities(
        self, noise: LinearOperator | None, residual: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Each row is predicted from the rows around it. Under the approximate precision matrix, a very noisy
        # row would keep a fraction of the prediction error from its earlier neighbors, which may be distant.
        row_values = self._stack_row_values(noise, residual)
        surrounding = self._find_surrounding(self.kernel, self.points)
        groups = concatenate_tensors(surrounding[..., rows, :], rows.unsqueeze(-1), dim=-1)
        results = row_values.new_zeros(2, *row_values.shape[:-2], len(rows))
        chunks = self.split_groups(row_values, groups)
        for chunk, (u, _, z) in zip(chunks, self.solve_groups(row_values, groups), strict=True):
            results[..., chunk] = torch.stack([u[..., -1] * z[..., 0], u[..., -1].square()]).movedim(1, -1)
        self.shard.all_reduce(results)
        alpha, precision = results
        return alpha.to(residual.dtype), precision.to(residual.dtype)

    @override
    def condition(self, data: TrainingSet, earlier: LatentPosterior | None = None) -> LatentPosterior:
        residual = (data.values - data.prior.mean).double()
        noise_variances = get_noise_variances(data.noise, residual)
        row_values = torch.stack(torch.broadcast_tensors(residual, noise_variances), -1)
        return NeighborPosterior(self, self.kernel, self.points, row_values, self._neighbor_count)

    def split_groups(self, row_values: Tensor, groups: Tensor) -> list[slice]:
        """Split this shard's part of ``groups`` into chunks, for the batch and device of ``row_values``."""
        group_count, group_size = groups.shape[-2:]
        chunk_size = small_matrices.get_chunk_size(group_size, row_values.shape[:-2], row_values)
        return self.shard.split_rows(group_count, chunk_size)

    def solve_groups(self, row_values: Tensor, groups: Tensor) -> list[GroupSolution]:
        """Solve each chunk of :meth:`split_groups`. Gradients must be disabled.

        Args:
            row_values: The ``batch x n x 2`` residuals and noise variances.
            groups: The row indices of each group, in the last dimension.
        """
        kernel = self.kernel.map_tensors(Tensor.detach)
        batch_shape = row_values.shape[:-2]

        def solve_chunk(chunk: slice) -> GroupSolution:
            index = groups[..., chunk, :]
            values = gather_rows(row_values, index)
            values[..., 1].masked_fill_(small_matrices.is_padding(index), small_matrices.PADDING_VARIANCE)
            residual, noise_variances = values.movedim(-3, 0).unbind(-1)
            group_points = small_matrices.gather_groups(self.points, index, batch_shape)
            factor = small_matrices.factorize_groups(kernel, group_points, noise_variances)
            whitened = torch.linalg.solve_triangular(factor, residual.unsqueeze(-1), upper=False)
            # The two right-hand sides are the last unit vector, and `whitened` without its last entry.
            columns = torch.nn.functional.pad(whitened, (1, 0))
            columns[..., -1, 0] = 1.0
            columns[..., -1, 1] = 0.0
            u, w = torch.linalg.solve_triangular(factor.mT, columns, upper=True).unbind(-1)
            return GroupSolution(u, w, whitened[..., -1, :].clone())

        with self.shard.synchronize_errors(row_values, self.points, *self.kernel.trainable_tensors):
            chunks = self.split_groups(row_values, groups)
            return list(map_chunks(solve_chunk, chunks, small_matrices.uses_numpy(kernel, row_values)))

    def add_to_rows(self, totals: Tensor, chunk: slice, values: Tensor) -> None:
        """Add the ``b x batch x (k + 1) x c`` values of a chunk of groups to the ``batch x n x c`` totals."""
        values = values.movedim(0, -3).flatten(-3, -2)
        index = self.groups[..., chunk, :].flatten(-2).unsqueeze(-1)
        totals.scatter_add_(-2, index.expand_as(values), values)

    def _stack_row_values(self, noise: LinearOperator | None, residual: Tensor) -> Tensor:
        """Stack the residuals and the noise variances as ``batch x n x 2``, in float64."""
        noise_variances = get_noise_variances(noise, residual)
        shape = broadcast_shapes(self.covariance.shape[:-1], noise_variances.shape, residual.shape)
        return torch.stack([residual.double().expand(shape), noise_variances.expand(shape)], -1)


class _QuadraticAndLogdet(torch.autograd.Function):
    """Stacks the quadratic form and the log determinant. The backward pass evaluates each matrix again."""

    @staticmethod
    def forward(
        ctx: Any, solver: NeighborSolver, points: Tensor, row_values: Tensor, *kernel_tensors: Tensor
    ) -> Tensor:
        solutions = solver.solve_groups(row_values, solver.groups)
        outputs = row_values.new_zeros(2, *row_values.shape[:-2])
        for u, _, z in solutions:
            outputs += torch.stack([z[..., 0].square().sum(0), -2 * u[..., -1].log().sum(0)])
        solver.shard.all_reduce(outputs)
        ctx.solver = solver
        ctx.leaf_kernel, ctx.leaves = solver.kernel.copy_with_leaves(kernel_tensors)
        ctx.kernel_tensor_count = len(kernel_tensors)
        ctx.save_for_backward(points, row_values, *kernel_tensors, *chain.from_iterable(solutions))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        points, row_values, *other_tensors = ctx.saved_tensors
        solver = ctx.solver
        kernel = ctx.leaf_kernel
        kernel_leaves = ctx.leaves
        points_need_grad = ctx.needs_input_grad[1]
        batch_shape = row_values.shape[:-2]
        use_numpy = small_matrices.uses_numpy(kernel, row_values)
        chunks = solver.split_groups(row_values, solver.groups)
        solutions = batched(other_tensors[ctx.kernel_tensor_count :], 3, strict=True)
        solution_by_start = {chunk.start: solution for chunk, solution in zip(chunks, solutions, strict=True)}
        quadratic_grad, logdet_grad = output_grad.unsqueeze(-1)

        @np.errstate(all="ignore")
        def differentiate_chunk(chunk: slice) -> list[Tensor]:
            """Compute the gradients of the groups' row values, of the kernel's leaves, and of any points."""
            u, w, z = solution_by_start[chunk.start]
            weighted_z = quadratic_grad * z
            # The gradient with respect to the matrix of a group is the outer product of `u` and `v`.
            v = (logdet_grad - weighted_z * z) * u - 2 * weighted_z * w
            index = solver.groups[..., chunk, :]
            group_points = small_matrices.gather_groups(points.detach(), index, batch_shape)
            leaves = [*kernel_leaves, group_points.requires_grad_()] if points_need_grad else kernel_leaves
            tape = Tape(group_points.shape[:-2], use_numpy, is_recording=True)
            if leaves:
                with torch.enable_grad():
                    pullback = kernel.build_block_function(tape, group_points)(ALL_INDICES, ALL_INDICES)[1]
                pullback(tape.as_array(u)[..., None] * tape.as_array(v)[..., None, :])
            return [torch.stack([2 * weighted_z * u, u * v], -1), *tape.backpropagate_to(leaves)]

        row_values_grad = torch.zeros_like(row_values)
        kernel_grads = [torch.zeros_like(leaf) for leaf in kernel_leaves]
        points_grad = points.new_zeros(*batch_shape, *points.shape[-2:]) if points_need_grad else None
        with solver.shard.synchronize_errors(output_grad):
            chunk_grads = map_chunks(differentiate_chunk, chunks, use_numpy)
            for chunk, (group_values_grad, *leaf_grads) in zip(chunks, chunk_grads, strict=True):
                solver.add_to_rows(row_values_grad, chunk, group_values_grad)
                if points_grad is not None:
                    solver.add_to_rows(points_grad, chunk, leaf_grads.pop())
                for kernel_grad, leaf_grad in zip(kernel_grads, leaf_grads, strict=True):
                    kernel_grad += leaf_grad
        solver.shard.all_reduce(
            row_values_grad, *kernel_grads, *([] if points_grad is None else [points_grad])
        )
        return None, points_grad, row_values_grad, *kernel_grads
