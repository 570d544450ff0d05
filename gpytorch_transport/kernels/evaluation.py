"""Evaluate blocks of a kernel matrix: in closed form where the kernel's traits give one, else by autograd."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from torch import Tensor

from .._core.modules import map_tensors
from .blocks import BlockFunction, Tape, add_blocks, build_constant, differentiate_blocks, multiply_blocks
from .traits import Composition, get_traits

#: The slice that selects every row or every column.
ALL_INDICES = slice(None)

# For a smaller batch of matrices, finding the distinct lags costs more time than it saves.
_MIN_ENTRIES_FOR_LAGS = 2**14
_MIN_BATCH_FOR_LAGS = 8


class KernelCall(NamedTuple):
    """A kernel and its arguments.

    Attributes:
        kernel: The kernel.
        x1: The ``batch x n x d`` points of the rows, with only the kernel's ``active_dims``.
        x2: The ``batch x m x d`` points of the columns, likewise.
        params: The keyword arguments for ``kernel.forward``.
    """

    kernel: Kernel
    x1: Tensor
    x2: Tensor
    params: dict[str, object]

    @classmethod
    def from_operator(cls, operator: LazyEvaluatedKernelTensor) -> KernelCall:
        """Get the call that an unevaluated kernel matrix represents."""
        return cls(operator.kernel, operator.x1, operator.x2, operator.params)

    @classmethod
    def from_inputs(cls, kernel: Kernel, x1: Tensor, x2: Tensor, **params: object) -> KernelCall:
        """Create a call from inputs to which the kernel's ``active_dims`` have not been applied."""
        active_dims = kernel.active_dims
        if active_dims is not None:
            x1 = x1.index_select(-1, active_dims)
            x2 = x2.index_select(-1, active_dims)
        return cls(kernel, x1, x2, params)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> KernelCall:
        """Copy the call, with ``function`` applied to the inputs and to the kernel's tensors."""
        kernel = map_tensors(self.kernel, function)
        return KernelCall(kernel, function(self.x1), function(self.x2), self.params)

    def evaluate(self, rows: slice = ALL_INDICES, columns: slice = ALL_INDICES) -> LinearOperator:
        """Evaluate a block through GPyTorch, which preserves the structure of the kernel's operator."""
        x1 = self.x1[..., rows, :]
        x2 = self.x2[..., columns, :]
        return LazyEvaluatedKernelTensor(x1, x2, kernel=self.kernel, **self.params).evaluate_kernel()

    def evaluate_dense(self, rows: slice = ALL_INDICES, columns: slice = ALL_INDICES) -> Tensor:
        """Evaluate a block as a tensor.

        Kernels that support blocks bypass linear operators, whose overhead exceeds the cost of a small block.
        """
        kernel = self.kernel
        traits = get_traits(kernel)
        if traits.composition is not None and (operands := self.get_operands()):
            matrices = [operand.evaluate_dense(rows, columns) for operand in operands]
            if traits.composition is Composition.SCALE:
                scale = kernel.outputscale
                return matrices[0] * (scale[..., None, None] if scale.dim() else scale)
            return reduce(torch.add if traits.composition is Composition.SUM else torch.mul, matrices)
        if not self.supports_blocks():
            return self.evaluate(rows, columns).to_dense()
        if rows == columns == ALL_INDICES:
            return kernel.forward(self.x1, self.x2, **self.params)
        return kernel.forward(self.x1[..., rows, :], self.x2[..., columns, :], **self.params)

    def evaluate_batch(self, matrix_count: int) -> Tensor:
        """Evaluate the batch of ``matrix_count`` matrices of a call that supports blocks.

        A large batch of stationary kernels on one series is evaluated once for each distinct lag.
        """
        x = self.x1
        is_series = x.shape[1:] == (1,) and not x.requires_grad and x.is_floating_point()
        if not (
            is_series
            and matrix_count >= max(_MIN_BATCH_FOR_LAGS, _MIN_ENTRIES_FOR_LAGS / len(x) ** 2)
            and torch.equal(x, self.x2)
            and self.is_stationary()
        ):
            return self.evaluate_dense()
        lags = (x - x.mT).abs().flatten()
        # On a regular grid, lags that should be equal differ by rounding errors, so they are quantized.
        precision = torch.finfo(x.dtype)
        resolution = (lags.max() * 8 * precision.eps).clamp_min(precision.tiny)
        keys, lag_indices = (lags / resolution).round().unique(return_inverse=True)
        distinct_lags = torch.empty_like(keys)
        distinct_lags.scatter_reduce_(0, lag_indices, lags, "amin", include_self=False)
        values = self._replace(x1=x.new_zeros(1, 1), x2=distinct_lags.unsqueeze(-1)).evaluate_dense()
        entries = values.gather(-1, lag_indices.expand(*values.shape[:-1], -1))
        return entries.view(*values.shape[:-2], len(x), len(x))

    def get_operands(self) -> list[KernelCall]:
        """Get the operands of a scaling, a sum or a product, unless a subclass may combine them otherwise."""
        traits = get_traits(self.kernel)
        if traits.composition is None or not traits.supports_blocks:
            return []
        if traits.composition is Composition.SCALE:
            return [KernelCall(self.kernel.base_kernel, self.x1, self.x2, self.params)]
        return [
            KernelCall.from_inputs(operand, self.x1, self.x2, **self.params)
            for operand in self.kernel.kernels
        ]

    def supports_blocks(self) -> bool:
        """Whether the kernel consists only of kernels that are declared to support block evaluation."""
        traits = get_traits(self.kernel)
        if traits.composition is not None:
            operands = self.get_operands()
            return bool(operands) and all(operand.supports_blocks() for operand in operands)
        return traits.supports_blocks and self.kernel.ard_num_dims in (None, self.x1.shape[-1])

    def is_stationary(self) -> bool:
        """Whether the kernel consists only of kernels that are declared stationary."""
        return _is_stationary(self.kernel)

    def has_closed_form(self) -> bool:
        """Whether no part of the kernel needs autograd for its gradient."""
        if operands := self.get_operands():
            return all(operand.has_closed_form() for operand in operands)
        traits = get_traits(self.kernel)
        if traits.build_blocks is None or not self.supports_blocks():
            return False
        return traits.closed_form_applies is None or traits.closed_form_applies(self.kernel)

    def build_block_function(self, tape: Tape) -> BlockFunction:
        """Build the kernel matrix on ``tape``. The points ``x1`` and ``x2`` must be equal."""
        kernel = self.kernel
        traits = get_traits(kernel)
        if operands := self.get_operands():
            matrices = [operand.build_block_function(tape) for operand in operands]
            if traits.composition is Composition.SCALE:
                scale = tape.watch(kernel.outputscale[..., None, None])
                return multiply_blocks(build_constant(scale), matrices[0])
            if traits.composition is Composition.SUM:
                return add_blocks(matrices)
            return reduce(multiply_blocks, matrices)
        if traits.build_blocks is None or not self.has_closed_form():
            return differentiate_blocks(tape, self.map_tensors(tape.create_leaf).evaluate_dense)
        # The expansion of a squared distance loses digits to cancellation, so the points are centered and
        # converted to float64. Closed forms take them with shape batch x d x n.
        x = self.x1.double().mT
        x = x - x.detach().mean(-1, keepdim=True)
        return traits.build_blocks(kernel, tape, x)


def _is_stationary(kernel: Kernel) -> bool:
    traits = get_traits(kernel)
    if not traits.is_stationary or traits.composition is None:
        return traits.is_stationary
    if traits.composition is Composition.SCALE:
        return _is_stationary(kernel.base_kernel)
    return all(map(_is_stationary, kernel.kernels))
