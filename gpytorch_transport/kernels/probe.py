"""Test on six rows whether a kernel that is not declared to support blocks can be evaluated in blocks.

A user's kernel may depend on all rows at once, be random, or read tensors that are neither its parameters nor
its buffers. The probe detects these cases: it evaluates blocks with a detached copy of the kernel, and
compares them with the same entries of the full matrix.
"""

from collections.abc import Callable

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._core.modules import map_tensors
from .evaluation import KernelCall

_PROBE_ERRORS = (RuntimeError, ValueError, IndexError)


def probe_tiles(call: KernelCall) -> LinearOperator | None:
    """Probe one block in the kernel's own dtype, as the exact solver evaluates its tiles.

    Returns:
        The kernel's operator on the six rows, or None if the probe fails.
    """
    row_count = call.x1.shape[-2]
    x = call.x1.detach()[..., [0, row_count // 3, 1, row_count // 2, 2, row_count - 1], :]
    block_call = call._replace(x1=x[..., :3, :], x2=x[..., 2:, :])
    try:
        with torch.no_grad():
            operator = call._replace(x1=x, x2=x).evaluate()
        matrix = operator.to_dense()
        block_error = _compute_block_error(block_call, matrix[..., :3, 2:], Tensor.detach)
    except _PROBE_ERRORS:  # The kernel may store data for each row. If not, the full matrix will raise too.
        return None
    tolerance = torch.finfo(matrix.dtype).eps ** 0.4 * matrix.abs().max()
    return operator if block_error <= tolerance else None


def require_batched_blocks(call: KernelCall) -> None:
    """Probe a batch of two blocks in float64, as the approximate solvers evaluate theirs.

    The full matrix is evaluated with the kernel itself, which also initializes any lazily created state.

    Raises:
        TypeError: If the probe fails.
    """
    rows = torch.linspace(0, call.x1.shape[-2] - 1, 6, device=call.x1.device).long()
    x = call.x1.detach()[..., rows, :]
    with torch.no_grad():
        matrix = call._replace(x1=x, x2=x).evaluate_dense().double()
    x = x.double().expand(*matrix.shape[:-2], -1, -1)
    block_call = call._replace(
        x1=torch.stack([x[..., :3, :], x[..., 3:, :]]), x2=torch.stack([x[..., 2:, :], x[..., :4, :]])
    )
    expected = torch.stack([matrix[..., :3, 2:], matrix[..., 3:, :4]])
    message = (
        f"{type(call.kernel).__name__} must compute each entry from its two points alone, for batches of "
        "points, and hold its tensors as parameters or buffers. Otherwise use TransportExactGP."
    )
    try:
        block_error = _compute_block_error(block_call, expected, _detach_in_float64)
    except _PROBE_ERRORS as error:
        raise TypeError(message) from error
    # The tolerance is wide because a rough kernel amplifies the rounding error in a distance of zero.
    input_dtype = call.x1.dtype if call.x1.is_floating_point() else x.dtype
    if block_error > torch.finfo(input_dtype).eps ** 0.2 * expected.abs().max():
        raise TypeError(message)


def _compute_block_error(call: KernelCall, expected: Tensor, detach: Callable[[Tensor], Tensor]) -> Tensor:
    """Evaluate ``call`` with ``detach`` applied to the kernel's tensors, and return the largest error.

    Raises:
        ValueError: If the block requires a gradient, or does not have the shape of ``expected``.
    """
    with torch.enable_grad():
        block = call._replace(kernel=map_tensors(call.kernel, detach)).evaluate_dense()
    if block.requires_grad:
        raise ValueError("The kernel reads a tensor that requires a gradient but is no parameter or buffer.")
    if block.shape != expected.shape:
        raise ValueError(f"Expected a block of shape {tuple(expected.shape)}, but got {tuple(block.shape)}.")
    return (block - expected).abs().max()


def _detach_in_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().double() if tensor.is_floating_point() else tensor
