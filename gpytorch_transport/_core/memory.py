"""Reject a dense array that cannot fit, before the system swaps or kills the process."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

# Smaller allocations are not checked, because reading the available memory takes time.
_MIN_CHECKED_BYTES = 2**26

#: The peak number of ``t x t`` matrices in memory while sampling jointly, and while computing a covariance.
SAMPLING_MATRIX_COUNT = 3
COVARIANCE_MATRIX_COUNT = 7

_MATRIX_HINT = (
    "To train, use TransportNeighborGP or TransportSparseGP instead of TransportExactGP, or the regressor's "
    "approximation='auto'. For a joint prediction, request fewer points, or sample from a nearest-neighbor "
    "model."
)
# The keys are controller lists in /proc/self/cgroup, which are empty in cgroup version 2. The values name the
# limit file, the usage file, and the entry of memory.stat for the page cache that the kernel can reclaim.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def require_memory(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    """Raise ``MemoryError`` if ``... x n x n`` matrices of this shape exceed the available memory."""
    byte_count = math.prod(shape) * dtype.itemsize
    require_bytes(byte_count, device, f"An exact matrix of {shape[-1]:,} rows", _MATRIX_HINT)


def require_bytes(byte_count: int, device: torch.device, description: str, hint: str) -> None:
    """Raise ``MemoryError`` if ``byte_count`` exceeds the available memory of ``device``."""
    if byte_count >= _MIN_CHECKED_BYTES and byte_count > (available := get_available_bytes(device)):
        raise MemoryError(
            f"{description} needs {byte_count / 1e9:,.1f} GB, but {available / 1e9:,.1f} GB is free. {hint}"
        )


def get_available_bytes(device: torch.device) -> int:
    """Return the bytes that this process can allocate within machine, container and ``ulimit`` limits."""
    if device.type == "cuda":
        # Torch reuses its cached blocks, which the driver counts as allocated.
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    available = [psutil.virtual_memory().available]
    if psutil.LINUX:
        available += read_cgroup_headroom(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
        process = psutil.Process()
        address_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_limit != psutil.RLIM_INFINITY:
            available.append(address_limit - process.memory_info().vms)
    return max(min(available), 0)


def read_cgroup_headroom(membership_file: Path, mount_directory: Path) -> Iterator[int]:
    """Yield the bytes that remain under each memory limit of the process's cgroup and its ancestors."""
    if not membership_file.exists():
        return
    for line in membership_file.read_text().splitlines():
        _, controller, group_name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_name, usage_name, cache_key = _CGROUP_FILES[controller]
        group = Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = mount_directory / controller / ancestor
            if not (directory / limit_name).exists():
                continue
            limit = (directory / limit_name).read_text().strip()
            if limit == "max":
                continue
            statistics_file = directory / "memory.stat"
            statistics = statistics_file.read_text().split() if statistics_file.exists() else []
            cache_bytes = int(statistics[statistics.index(cache_key) + 1]) if cache_key in statistics else 0
            used_bytes = int((directory / usage_name).read_text())
            yield int(limit) - used_bytes + cache_bytes
