"""Evaluate the blocks of the prior covariance that a prediction needs.

The results do not change if the model is trained or the inputs are modified afterwards.
"""

import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import DenseLinearOperator, KroneckerProductLinearOperator
from torch import Tensor

from ..._core.memory import SAMPLING_MATRIX_COUNT, require_memory
from ..._core.modules import concatenate_tensors, take_snapshot
from ...kernels.evaluation import KernelCall
from ...kernels.tiles import (
    TiledKernel,
    evaluate_in_row_blocks,
    get_blockwise_call,
    get_kernel_call,
    is_dense,
    is_tileable,
)
from ...kernels.traits import needs_all_rows
from .deferred import MAX_EAGER_POINTS

# A large batch defers the covariance of fewer points than a single model does: when the batch of matrices
# exceeds this entry count, and has more than this point count.
_MAX_EAGER_ENTRIES = 2**16
_MAX_ALWAYS_EAGER_POINTS = 32
# The memory of a kernel matrix is checked from this point count.
_MIN_CHECKED_POINTS = 2048
# The maximum distance between consecutive test points in one dense call, in ranges of the training inputs.
_MAX_RELATIVE_DISTANCE = 4


def is_covariance_eager(point_count: int, batch_shape: torch.Size) -> bool:
    """Whether a batch of joint covariances of ``point_count`` points is computed now, and not deferred."""
    if point_count > MAX_EAGER_POINTS:
        return False
    entry_count = batch_shape.numel() * point_count**2
    return point_count <= _MAX_ALWAYS_EAGER_POINTS or entry_count <= _MAX_EAGER_ENTRIES


def split_structured_blocks(joint: LinearOperator, train_count: int) -> tuple[LinearOperator, LinearOperator]:
    """Return the test-test and test-train blocks of ``joint``, with their structure.

    Args:
        joint: The prior covariance of the training rows, followed by the test points.
        train_count: The number of training rows.
    """
    test_test = joint[..., train_count:, train_count:]
    _require_evaluation_memory(test_test)
    return _evaluate_and_copy(test_test), _evaluate_and_copy(joint[..., train_count:, :train_count])


def split_dense_blocks(
    joint: LinearOperator, train_count: int, batch_shape: torch.Size
) -> tuple[LinearOperator, LinearOperator]:
    """As :func:`split_structured_blocks`, for a dense Cholesky factor with this ``batch_shape``."""
    if call := get_blockwise_call(joint):
        cross_call = call._replace(x1=call.x1[..., :train_count, :], x2=call.x2[..., train_count:, :])
        return evaluate_test_blocks(cross_call, batch_shape)
    test_test = _freeze_matrix(joint[..., train_count:, train_count:])
    return test_test, to_linear_operator(joint[..., :train_count, train_count:].to_dense().mT)


def evaluate_test_blocks(
    cross_call: KernelCall, batch_shape: torch.Size
) -> tuple[LinearOperator, LinearOperator]:
    """Evaluate the test-test and test-train blocks directly, without the overhead of lazy operators.

    Args:
        cross_call: A call that supports block evaluation, with the training inputs as ``x1`` and the test
            inputs as ``x2``. The order matters, because kernels center both on the mean of ``x1``. If that
            were the test inputs, one distant point would cancel the digits of the other points' distances.
        batch_shape: The batch shape of the Cholesky factor.
    """
    train_x = cross_call.x1
    test_x = cross_call.x2
    is_eager = is_covariance_eager(test_x.shape[-2], batch_shape) and _can_center_on(test_x, train_x)
    # A single call is faster, but it rounds the zero distances. Float32 and rough kernels amplify that error.
    if is_eager and test_x.dtype == torch.float64 and cross_call.has_closed_form():
        test_rows = cross_call._replace(
            x1=test_x, x2=concatenate_tensors(train_x, test_x, dim=-2)
        ).evaluate_dense()
        test_train, test_test = test_rows.tensor_split([train_x.shape[-2]], dim=-1)
        return to_linear_operator(test_test), to_linear_operator(test_train)
    if is_eager:
        test_test = to_linear_operator(cross_call._replace(x1=test_x).evaluate_dense())
    else:
        test_x = test_x.clone()  # The caller may modify the tensor before the matrix is evaluated.
        test_test = TiledKernel(test_x, test_x, kernel=take_snapshot(cross_call.kernel), **cross_call.params)
    return test_test, to_linear_operator(evaluate_in_row_blocks(cross_call, batch_shape).mT)


def freeze_prior(prior: MultivariateNormal) -> MultivariateNormal:
    """Return a copy of ``prior`` that later changes of the model's parameters do not affect."""
    return type(prior)(prior.mean.clone(), _freeze_matrix(prior.lazy_covariance_matrix))


def require_joint_memory(like: Tensor, point_count: int) -> None:
    """Raise ``MemoryError`` if joint sampling at ``point_count`` points exceeds the available memory.

    The matrix ``like`` gives the batch shape, the dtype and the device.
    """
    shape = (SAMPLING_MATRIX_COUNT, *like.shape[:-2], point_count, point_count)
    require_memory(shape, like.dtype, like.device)


def _can_center_on(test_x: Tensor, train_x: Tensor) -> bool:
    """Whether the distances among ``test_x`` stay accurate when the points are centered on their mean."""
    if test_x.shape[-2] == 1 or not test_x.numel():
        return True
    minimum, maximum = train_x.detach().aminmax()
    max_distance = test_x.detach().diff(dim=-2).abs().max().item()
    return max_distance <= _MAX_RELATIVE_DISTANCE * (maximum.item() - minimum.item())


def _freeze_matrix(matrix: LinearOperator) -> LinearOperator:
    """Decouple ``matrix`` from the model. A large kernel matrix stays lazy, on a snapshot of its kernel."""
    if is_tileable(matrix):
        return TiledKernel(matrix.x1, matrix.x2, kernel=take_snapshot(matrix.kernel), **matrix.params)
    _require_evaluation_memory(matrix)
    return _evaluate_and_copy(matrix)


def _require_evaluation_memory(matrix: LinearOperator) -> None:
    """Raise ``MemoryError`` if a probe on two points shows a dense part that would exceed the memory."""
    call = get_kernel_call(matrix)
    if call is None or (point_count := call.x1.shape[-2]) < _MIN_CHECKED_POINTS:
        return
    if needs_all_rows(call.kernel):
        return
    block = call.evaluate(slice(2), slice(2))
    if is_dense(block):
        require_joint_memory(call.x1, matrix.shape[-1])
    elif isinstance(block, KroneckerProductLinearOperator) and is_dense(block.linear_ops[0]):
        require_joint_memory(call.x1, point_count)


def _evaluate_and_copy(operator: LinearOperator) -> LinearOperator:
    """Evaluate the kernels in ``operator``. A structured result is cloned, as it may alias parameters."""
    operator = operator.evaluate_kernel()
    return operator if isinstance(operator, DenseLinearOperator) else operator.clone()
