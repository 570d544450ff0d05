"""The sizes of the chunks in which large matrices are computed. They affect only time and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class ChunkSizes:
    """Chunk sizes, as counts of matrix entries, training rows or test points.

    Attributes:
        numpy_tile_entries: The size of a kernel tile that NumPy computes. It fits the L2 cache.
        torch_tile_entries: The size of a tile that torch computes on a CPU. It amortizes the call overhead.
        gpu_tile_entries: The size of a tile on a GPU. It amortizes the kernel launches.
        neighbor_entries: The total size of the matrices in one chunk of nearest-neighbor groups, on a CPU.
        min_inducing_rows: The minimum row count of a chunk of the inducing-point solver.
        sequential_rows: The row count of one triangular solve in sequential sampling.
        max_dense_neighbor_points: Up to this many points, a nearest-neighbor prediction has a dense joint
            covariance, scaled to the exact marginal variances.
        cross_covariance_entries: The size of the covariance between a chunk of test points and the training
            rows.
        min_prediction_points: The minimum point count of such a chunk.
        mixture_test_entries: The total size of the test covariances of one batch of mixture components.
    """

    numpy_tile_entries: int = 2**15
    torch_tile_entries: int = 2**18
    gpu_tile_entries: int = 2**24
    neighbor_entries: int = 2**18
    min_inducing_rows: int = 256
    sequential_rows: int = 256
    max_dense_neighbor_points: int = 1024
    cross_covariance_entries: int = 2**23
    min_prediction_points: int = 512
    mixture_test_entries: int = 2**21


_chunk_sizes = ContextVar("chunk_sizes", default=ChunkSizes())  # noqa: B039


def get_chunk_sizes() -> ChunkSizes:
    """Return the chunk sizes of the calling thread."""
    return _chunk_sizes.get()


@contextmanager
def use_chunk_sizes(sizes: ChunkSizes) -> Iterator[None]:
    """Use ``sizes`` in the calling thread within a ``with`` block."""
    with _chunk_sizes.set(sizes):
        yield
