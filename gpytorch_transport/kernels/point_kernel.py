"""The kernel of a model's prior, as a function that can be evaluated on any subset of the points."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._core.modules import broadcast_shapes, get_tensors, map_tensors
from .blocks import BlockFunction, Tape, add_blocks
from .evaluation import KernelCall
from .probe import require_batched_blocks
from .tiles import get_kernel_call, get_summands
from .traits import Composition, get_traits, has_distance_lengthscale


class PointKernel:
    """A sum of kernels, evaluated on points that concatenate the input columns of all the terms.

    The model's ``forward`` may pass different columns to each term. ``D`` is their total number.

    Attributes:
        calls: One call for each term. Only the column counts of their inputs are used.
        has_closed_form: Whether no term needs autograd for its gradient.
        batch_shape: The broadcast batch shape of the kernels.
    """

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        self.calls = calls
        self.has_closed_form = all(call.has_closed_form() for call in calls)
        self.batch_shape = broadcast_shapes(*(call.kernel.batch_shape for call in calls))

    @classmethod
    def from_covariance(cls, covariance: LinearOperator) -> tuple[PointKernel, Tensor]:
        """Extract the kernel and the ``... x n x D`` points, in float64, from an unevaluated kernel matrix.

        Raises:
            TypeError: If a term of ``covariance`` is evaluated, has several outputs, or needs all rows.
        """
        calls = []
        for term in get_summands(covariance):
            call = get_kernel_call(term)
            if call is None or term.shape[-1] != call.x1.shape[-2]:
                raise TypeError(
                    "An approximate model needs a kernel with one output, left unevaluated, but forward "
                    f"returned a {type(term).__name__} of shape {tuple(term.shape)}. Return covar_module(x) "
                    "unchanged: scale and multiply kernels, not their matrices. For several tasks, use "
                    "TransportExactGP."
                )
            for module in call.kernel.modules():
                if get_traits(module).needs_all_rows:
                    raise TypeError(
                        f"{type(module).__name__} works on all rows at once, so an approximate model cannot "
                        "use it. Pass its base kernel instead, or use TransportExactGP."
                    )
            calls.append(call)
        batch_shape = broadcast_shapes(*(call.x1.shape[:-2] for call in calls))
        points = torch.cat([call.x1.double().expand(*batch_shape, -1, -1) for call in calls], -1)
        return cls(calls), points

    @classmethod
    def from_probed_covariance(cls, covariance: LinearOperator) -> tuple[PointKernel, Tensor]:
        """Do the same as :meth:`from_covariance`, and probe each term that is not declared to support blocks.

        Raises:
            TypeError: As :meth:`from_covariance` does, or if a term fails the probe.
        """
        kernel, points = cls.from_covariance(covariance)
        for call in kernel.calls:
            if not call.supports_blocks():
                require_batched_blocks(call)
        return kernel, points

    @property
    def trainable_tensors(self) -> list[Tensor]:
        """The distinct parameters and buffers of the kernel that require a gradient."""
        tensors_by_id = {
            id(tensor): tensor
            for call in self.calls
            for tensor in get_tensors(call.kernel)
            if tensor.requires_grad
        }
        return list(tensors_by_id.values())

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> PointKernel:
        """Copy the kernel, with ``function`` applied to each floating-point tensor, in float64."""

        def convert_tensor(tensor: Tensor) -> Tensor:
            return function(tensor).double() if tensor.is_floating_point() else tensor

        calls = [call._replace(kernel=map_tensors(call.kernel, convert_tensor)) for call in self.calls]
        return PointKernel(calls)

    def copy_with_leaves(self, tensors: Sequence[Tensor]) -> tuple[PointKernel, list[Tensor]]:
        """Copy the kernel with new float64 leaves in place of ``tensors``. Return the copy and the leaves."""
        leaves = {id(tensor): tensor.detach().double().requires_grad_() for tensor in tensors}
        return self.map_tensors(lambda tensor: leaves.get(id(tensor), tensor)), list(leaves.values())

    def evaluate_dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Evaluate the matrix between ``... x n x D`` and ``... x m x D`` points, with autograd."""
        return reduce(torch.add, (call.evaluate_dense() for call in self._create_calls(x1, x2)))

    def compute_variances(self, points: Tensor) -> Tensor:
        """Compute the ``... x n`` diagonal from 1 x 1 matrices, since users' kernels may ignore ``diag``."""
        batch_shape = broadcast_shapes(self.batch_shape, points.shape[:-2])
        single_points = points.expand(*batch_shape, -1, -1).movedim(-2, 0).unsqueeze(-2)
        return self.evaluate_dense(single_points, single_points)[..., 0, 0].movedim(0, -1)

    def build_block_function(self, tape: Tape, points: Tensor) -> BlockFunction:
        """Build the kernel matrix of ``... x n x D`` points on ``tape``."""
        return add_blocks([call.build_block_function(tape) for call in self._create_calls(points, points)])

    @torch.no_grad()
    def compute_inverse_lengthscales(self, points: Tensor) -> Tensor:
        """Compute ``... x 1 x D`` factors that make distances along different columns comparable."""
        factors = [_compute_inverse_lengthscales(call) for call in self._create_calls(points, points)]
        batch_shape = broadcast_shapes(*(factor.shape[:-1] for factor in factors))
        return torch.cat([factor.expand(*batch_shape, -1) for factor in factors], -1)

    def _create_calls(self, x1: Tensor, x2: Tensor) -> list[KernelCall]:
        """Create a call for each term, on its columns of ``x1`` and ``x2``."""
        column_counts = [call.x1.shape[-1] for call in self.calls]
        left_inputs = x1.split(column_counts, -1)
        right_inputs = left_inputs if x2 is x1 else x2.split(column_counts, -1)
        return [
            call._replace(x1=left, x2=right)
            for call, left, right in zip(self.calls, left_inputs, right_inputs, strict=True)
        ]


def _compute_inverse_lengthscales(call: KernelCall) -> Tensor:
    """Compute, for each column, the largest inverse lengthscale among the sub-kernels.

    For a kernel without a lengthscale, the standard deviation of the column is used in its place.
    """
    kernel = call.kernel
    x = call.x1
    traits = get_traits(kernel)
    if operands := call.get_operands():
        operand_factors = []
        for operand in operands:
            factors = _compute_inverse_lengthscales(operand)
            active_dims = operand.kernel.active_dims
            # A ScaleKernel has the active_dims of its base kernel, so their columns are the same.
            if active_dims is not None and traits.composition is not Composition.SCALE:
                zeros = factors.new_zeros(*factors.shape[:-1], x.shape[-1])
                factors = zeros.index_copy(-1, active_dims, factors)
            operand_factors.append(factors)
        return reduce(torch.maximum, operand_factors)
    if traits.compute_inverse_lengthscales is not None:
        return traits.compute_inverse_lengthscales(kernel)
    if has_distance_lengthscale(kernel):
        return x.new_ones(x.shape[-1]) / kernel.lengthscale
    standard_deviations = x.std(-2, correction=0, keepdim=True)
    return torch.where(standard_deviations > 0, 1 / standard_deviations, 0.0)
