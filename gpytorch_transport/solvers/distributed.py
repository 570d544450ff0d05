"""Distribute a sum over rows among the processes of ``torch.distributed``, and among local threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from .._core.errors import NumericalError, is_numerical_failure

_CHECKSUM_RELATIVE_TOLERANCE = 1e-9


class ProcessGroupError(RuntimeError):
    """The processes are inconsistent or disconnected. This aborts a fit, and not only one of its starts."""


class Shard:
    """The rows that this process computes. Every process must make the same calls, in the same order.

    Args:
        group: The process group, or None for a single process.
    """

    def __init__(self, group: distributed.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self._process_count: int = 1 if group is None else group.size()

    def get_row_slice(self, row_count: int) -> slice:
        """Return the contiguous range of the ``row_count`` rows that is assigned to this process."""
        start = row_count * self.rank // self._process_count
        stop = row_count * (self.rank + 1) // self._process_count
        return slice(start, stop)

    def split_rows(self, row_count: int, chunk_size: int) -> list[slice]:
        """Split the rows of this process into chunks of at most ``chunk_size`` rows."""
        rows = self.get_row_slice(row_count)
        starts = range(rows.start, rows.stop, chunk_size)
        return [slice(start, min(start + chunk_size, rows.stop)) for start in starts]

    def all_reduce(self, *tensors: Tensor) -> None:
        """Overwrite each tensor with its sum over the processes."""
        if self._group is None:
            return
        flat_values = torch.cat([tensor.flatten() for tensor in tensors])
        self._run_collective(distributed.all_reduce, flat_values)
        totals = flat_values.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total.view(tensor.shape))

    def broadcast_from_first[T](self, value: T) -> T:
        """Return the ``value`` of the process with rank 0."""
        objects = [value]
        if self._group is not None:
            self._run_collective(distributed.broadcast_object_list, objects, group_src=0)
        return objects[0]

    @contextmanager
    def synchronize_errors(self, *replicated_tensors: Tensor) -> Iterator[None]:
        """Make every process raise if the block raises in one, so that none waits for a later collective.

        Args:
            *replicated_tensors: Tensors that must be equal in all processes.

        Raises:
            ProcessGroupError: If ``replicated_tensors`` differ, or a process is unreachable.
            NumericalError: If the block had a numerical failure in another process.
            RuntimeError: If the block raised any other error in another process.
        """
        if self._group is None:
            yield
            return
        checksums = torch.stack([_compute_checksums(tensor) for tensor in replicated_tensors]).sum(0)
        extremes = torch.stack([checksums, -checksums])  # Reduced to the maximum and the negated minimum.
        self._run_collective(distributed.all_reduce, extremes, op=distributed.ReduceOp.MAX)
        if (extremes.sum(0) > _CHECKSUM_RELATIVE_TOLERANCE * extremes[0]).any():
            raise ProcessGroupError(
                "The processes have different data or parameters. Pass all the rows to each process, in the "
                "same order, and use the same seed or random_state."
            )
        failure_counts = checksums.new_zeros(2)  # The numerical failures, and the other errors.
        try:
            yield
        except BaseException as error:
            failure_counts[0 if is_numerical_failure(error) else 1] = 1
            raise
        finally:
            self.all_reduce(failure_counts)
        if failure_counts.any():
            error_type = RuntimeError if failure_counts[1] else NumericalError
            raise error_type(
                "Another process could not evaluate its rows. See the traceback of that process."
            )

    def _run_collective(self, collective: Callable, *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, group=self._group, **kwargs)
        except RuntimeError as error:
            raise ProcessGroupError(
                f"Process {self.rank} of {self._process_count} lost the connection to another process, which "
                "has exited or timed out. Restart the job. A fit with a checkpoint resumes from it."
            ) from error


def map_chunks[T](function: Callable[[slice], T], chunks: Sequence[slice], use_threads: bool) -> Iterator[T]:
    """Yield ``function(chunk)`` for each of ``chunks``, in order.

    Operations on small matrices do not parallelize. So with ``use_threads``, each thread computes its own
    chunks.
    """
    thread_count = torch.get_num_threads()
    if not use_threads or min(thread_count, len(chunks)) < 2:
        yield from map(function, chunks)
        return
    pool = ThreadPoolExecutor(thread_count)
    try:
        # The gradient mode is thread-local, so the workers need that of the caller.
        yield from pool.map(torch.set_grad_enabled(torch.is_grad_enabled())(function), chunks)
    finally:
        pool.shutdown(cancel_futures=True)


def _compute_checksums(values: Tensor) -> Tensor:
    """Compute three sums that depend on the entries of ``values``, their count and their order."""
    values = values.detach().double().nan_to_num(0, 0, 0).flatten()
    weights = torch.linspace(1, 2, len(values), dtype=values.dtype, device=values.device)
    return torch.stack([weights @ values.clamp_min(0), weights @ values.abs(), weights.sum()])
