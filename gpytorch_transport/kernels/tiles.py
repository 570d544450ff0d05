"""Split a kernel matrix into tiles that fit in the processor's cache, where the kernel allows it."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.lazy.lazy_evaluated_kernel_tensor import recall_grad_state
from linear_operator import LinearOperator
from linear_operator.operators import (
    ConstantMulLinearOperator,
    DenseLinearOperator,
    MulLinearOperator,
    SumLinearOperator,
)
from torch import Tensor

from .._core.chunks import get_chunk_sizes
from .._core.memory import require_memory
from .blocks import Tape, add_blocks
from .evaluation import KernelCall
from .probe import probe_tiles
from .traits import needs_all_rows

# Matrices with fewer rows are faster without tiles. Tiles that need autograd have the larger overhead.
MIN_CLOSED_FORM_ROWS = 180
MIN_AUTOGRAD_ROWS = 512

_MIN_BLOCK_ROW_COUNT = 32


class TiledMatrix:
    """A sum of symmetric kernel matrices, evaluated and differentiated one tile at a time.

    NumPy's floating-point warnings are disabled, since torch has none. The factorization reports any NaN.

    Args:
        terms: Unevaluated kernel matrices that :func:`is_tileable` accepts.
        batch_shape: The batch shape of the result.

    Attributes:
        sources: The inputs and hyperparameters, which :meth:`evaluate_dense` takes.
        features: The tensors on the tape, from which the tiles are computed.
        dtype: The promoted dtype of the kernels and their inputs.
        keeps_torch_idle: Whether a training step runs nothing on torch's thread pool.
        diagonal_slices: The rows of each tile on the diagonal.
    """

    @np.errstate(all="ignore")
    def __init__(self, terms: Sequence[LazyEvaluatedKernelTensor], batch_shape: torch.Size) -> None:
        sources_by_id: dict[int, Tensor] = {}

        def record_source(tensor: Tensor) -> Tensor:
            return sources_by_id.setdefault(id(tensor), tensor)

        # Gradients are evaluated later, so the copies preserve each module's current structure and mode.
        self._calls = [KernelCall.from_operator(term).map_tensors(record_source) for term in terms]
        self.sources = list(sources_by_id.values())
        self._source_ids = list(sources_by_id)
        dtypes = [dtype for term in terms for dtype in (term.dtype, term.x1.dtype)]
        self.dtype = reduce(torch.promote_types, dtypes)

        first_term = terms[0]
        use_numpy = first_term.device.type == "cpu" and all(call.has_closed_form() for call in self._calls)
        # Inputs that require gradients come from a network, which runs on torch's threads in every step.
        self.keeps_torch_idle = use_numpy and not any(call.x1.requires_grad for call in self._calls)
        entry_count = _get_tile_entry_count(first_term.device, first_term.batch_shape, use_numpy)
        self._tiles = list(_iterate_upper_tiles(first_term.shape[-1], entry_count))
        self.diagonal_slices = [rows for rows, columns in self._tiles if rows == columns]

        self._tape = Tape(batch_shape, use_numpy)
        self._evaluate_tile = add_blocks([call.build_block_function(self._tape) for call in self._calls])
        self.features = self._tape.tensors

    @np.errstate(all="ignore")
    def fill_upper_triangle(self, upper: Tensor) -> None:
        """Write the upper triangle into ``upper``. Entries below the diagonal may be overwritten too."""
        output = self._tape.as_array(upper)
        self._tape.is_recording = False
        for rows, columns in self._tiles:
            output[..., rows, columns] = self._evaluate_tile(rows, columns)[0]

    @np.errstate(all="ignore")
    def compute_gradients(
        self, upper: Tensor, weight: Tensor, left: Tensor, right: Tensor
    ) -> list[Tensor | None]:
        """Backpropagate the gradient ``weight * upper + left @ right.mT`` of the matrix.

        Args:
            upper: A symmetric ``batch x n x n`` matrix, of which only the upper tiles are read.
            weight: A factor of shape ``batch x 1 x 1``.
            left: A factor of shape ``batch x n x k``.
            right: A factor of shape ``batch x n x k``.

        Returns:
            None for each of ``sources``, and then the gradient of each of ``features``.
        """
        tape = self._tape
        tape.is_recording = True
        # The factor 2 accounts for the transpose of each off-diagonal tile, which is not evaluated.
        upper_array = tape.as_array(upper)
        weight_array = tape.as_array(2 * weight)
        left_array = tape.as_array(2 * left)
        right_array = tape.as_array(right)
        for rows, columns in self._tiles:
            left_block = left_array[..., rows, :]
            right_block = right_array[..., columns, :].mT
            grad = left_block * right_block if left_block.shape[-1] == 1 else left_block @ right_block
            grad += upper_array[..., rows, columns] * weight_array
            if rows == columns:
                grad *= 0.5
            # Call the pullback without binding it, so that its tile is freed before the next is allocated.
            self._evaluate_tile(rows, columns)[1](grad)
        return [*[None] * len(self.sources), *tape.pop_gradients()]

    def evaluate_dense(self, sources: Sequence[Tensor]) -> Tensor:
        """Evaluate the full matrix with replacements for ``self.sources``, differentiably to any order."""
        replacements = dict(zip(self._source_ids, sources, strict=True))
        calls = (call.map_tensors(lambda tensor: replacements[id(tensor)]) for call in self._calls)
        return reduce(torch.add, (call.evaluate_dense() for call in calls))


class TiledKernel(LazyEvaluatedKernelTensor):
    """An unevaluated kernel matrix whose diagonal and dense form are computed from tiles.

    Unlike its base class, it never calls a kernel with ``diag=True``, which users' kernels often ignore. It
    does not cache its dense form, because each component of a mixture would retain one.
    """

    def _diagonal(self) -> Tensor:
        call = get_blockwise_call(self)
        if call is not None and call.is_stationary():
            return self._evaluate_block(slice(1), slice(1))[..., 0].expand(self.shape[:-1])
        max_row_count = math.isqrt(_get_tile_entry_count(self.device, self.batch_shape) // 8)
        diagonals = [
            self._evaluate_block(rows, rows).diagonal(dim1=-2, dim2=-1).clone()
            for rows in _split_range(0, self.shape[-1], max_row_count)
        ]
        return torch.cat(diagonals, dim=-1)

    @recall_grad_state
    def to_dense(self) -> Tensor:
        """Evaluate the matrix, in the gradient mode in which it was created."""
        call = KernelCall.from_operator(self)
        # White-noise kernels detect the diagonal by testing x1 == x2, which is false for a row block.
        if not call.supports_blocks() and torch.equal(self.x1, self.x2):
            return call.evaluate_dense()
        return evaluate_in_row_blocks(call, self.batch_shape)

    @recall_grad_state
    def _evaluate_block(self, rows: slice, columns: slice) -> Tensor:
        return KernelCall.from_operator(self).evaluate_dense(rows, columns)


def evaluate_in_row_blocks(call: KernelCall, batch_shape: torch.Size) -> Tensor:
    """Compute ``call.evaluate_dense()`` from row blocks that each fit in the cache.

    Raises:
        MemoryError: If the row blocks and their concatenation do not fit in memory together.
    """
    row_count = call.x1.shape[-2]
    column_count = call.x2.shape[-2]
    require_memory((2, *batch_shape, row_count, column_count), call.x1.dtype, call.x1.device)
    entry_count = _get_tile_entry_count(call.x1.device, batch_shape)
    max_row_count = max(entry_count // max(column_count, 1), _MIN_BLOCK_ROW_COUNT)
    row_blocks = [call.evaluate_dense(rows) for rows in _split_range(0, row_count, max_row_count)]
    return torch.cat(row_blocks, dim=-2) if len(row_blocks) > 1 else row_blocks[0]


def get_summands(operator: LinearOperator) -> list[LinearOperator]:
    """Flatten a nested sum into its terms. Any other operator is its own only term."""
    if isinstance(operator, SumLinearOperator):
        return [term for operand in operator.linear_ops for term in get_summands(operand)]
    return [operator]


def is_dense(operator: LinearOperator) -> bool:
    """Whether an evaluated operator has a term that is stored entry by entry, and so has no structure."""
    if isinstance(operator, ConstantMulLinearOperator):
        return is_dense(operator.base_linear_op)
    if isinstance(operator, SumLinearOperator):
        return any(is_dense(term) for term in operator.linear_ops)
    return isinstance(operator, DenseLinearOperator | MulLinearOperator)


def get_kernel_call(operator: LinearOperator) -> KernelCall | None:
    """Get the call of an unevaluated kernel matrix, or None if it cannot be sliced by slicing its inputs."""
    if not isinstance(operator, LazyEvaluatedKernelTensor) or operator.last_dim_is_batch:
        return None
    # A tensor among the keyword arguments may hold a value for each row.
    if any(isinstance(value, Tensor) for value in operator.params.values()):
        return None
    return KernelCall.from_operator(operator)


def get_blockwise_call(operator: LinearOperator) -> KernelCall | None:
    """Get the call of an unevaluated kernel matrix if it is declared to support blocks, and else None."""
    call = get_kernel_call(operator)
    return call if call is not None and call.supports_blocks() else None


def is_tileable(operator: LinearOperator) -> bool:
    """Whether ``operator`` is a large, dense, unevaluated kernel matrix whose blocks are independent."""
    row_count = operator.shape[-1]
    if row_count < MIN_CLOSED_FORM_ROWS or (call := get_kernel_call(operator)) is None:
        return False
    if call.x1 is not call.x2 and not torch.equal(call.x1, call.x2):
        return False
    if call.supports_blocks():
        return row_count >= MIN_AUTOGRAD_ROWS or call.has_closed_form()
    if row_count < MIN_AUTOGRAD_ROWS or row_count != call.x1.shape[-2] or needs_all_rows(call.kernel):
        return False
    probe_operator = probe_tiles(call)
    return probe_operator is not None and is_dense(probe_operator)


def _get_tile_entry_count(device: torch.device, batch_shape: torch.Size, use_numpy: bool = False) -> int:
    """Get the number of entries of a tile for each batch element."""
    chunk_sizes = get_chunk_sizes()
    if use_numpy:
        entry_count = chunk_sizes.numpy_tile_entries
    elif device.type == "cpu":
        entry_count = chunk_sizes.torch_tile_entries
    else:
        entry_count = chunk_sizes.gpu_tile_entries
    return max(entry_count // batch_shape.numel(), entry_count // 8)


def _iterate_upper_tiles(row_count: int, entry_count: int) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of tiles with at most ``entry_count`` entries, over the upper triangle."""
    # Half of each diagonal tile is redundant, so tiles have few rows, and off-diagonal tiles many columns.
    for rows in _split_range(0, row_count, math.isqrt(entry_count // 4)):
        yield rows, rows
        for columns in _split_range(rows.stop, row_count, entry_count // (rows.stop - rows.start)):
            yield rows, columns


def _split_range(start: int, stop: int, max_length: int) -> list[slice]:
    """Split ``range(start, stop)`` into the fewest slices of at most ``max_length``, of similar lengths."""
    length = stop - start
    slice_count = math.ceil(length / max_length)
    return [
        slice(start + length * index // slice_count, start + length * (index + 1) // slice_count)
        for index in range(slice_count)
    ]
