"""A stationary kernel that learns how smooth the function is."""

from typing import Any

from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor

from .._core.default_prior import DefaultPrior
from .._core.hyperparameters import Hyperparameter, Value
from .blocks import Array, BlockFunction, Pullback, Tape, build_squared_distances
from .traits import KernelTraits, register_traits

# This keeps the derivative of the square root finite when the smoothness and the distance are both zero.
_MIN_RADICAND = 1e-30


class HyperbolicKernel(Kernel):
    """A stationary kernel with a learned smoothness.

    It is ``exp(a - sqrt(a^2 + (1 + 2a) r^2))``, where ``r`` is the distance in lengthscales. As the
    smoothness ``a`` goes from 0 to infinity, the kernel goes from the rough ``exp(-r)`` to ``exp(-r^2)``. It
    is a mixture of RBF kernels with inverse Gaussian weights, and so is positive definite in any dimension.

    Args:
        smoothness: The initial smoothness: a positive number, or a tensor of the batch shape. It is learned.
            The default is 1, for which the kernel is close to a Matern 5/2.
        smoothness_prior: A prior for ``smoothness``.
        smoothness_constraint: A constraint for ``smoothness``. The default is ``Positive()``.
        **kwargs: Arguments of ``gpytorch.kernels.Kernel``, such as ``ard_num_dims`` and
            ``lengthscale_prior``.

    Raises:
        ValueError: If ``smoothness`` is not positive, or violates its constraint.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.kernels import HyperbolicKernel
        >>> kernel = HyperbolicKernel(smoothness=1.0)
        >>> kernel.lengthscale = 1.0
        >>> round(kernel(torch.tensor([0.0, 1.0])).to_dense()[0, 1].item(), 3)
        0.368
    """

    has_lengthscale = True
    smoothness = Hyperparameter(1.0, above=0, default_prior=DefaultPrior(0.0, 1.5))

    def __init__(
        self,
        smoothness: Value | None = None,
        *,
        smoothness_prior: Prior | None = None,
        smoothness_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        HyperbolicKernel.smoothness.register(self, smoothness, smoothness_prior, smoothness_constraint)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor:
        """Compute the covariances between two sets of points.

        Args:
            x1: Points of shape ``batch x n x d``.
            x2: Points of shape ``batch x m x d``.
            diag: Whether to compute only the diagonal, which requires ``n == m``.
            last_dim_is_batch: Whether to compute one matrix for each of the ``d`` columns.
            **params: Ignored.

        Returns:
            A tensor of shape ``batch x n x m``, or ``batch x n`` with ``diag``. With ``last_dim_is_batch``,
            ``d`` is appended to the batch shape.
        """
        smoothness = self.smoothness
        scale = self.lengthscale * (1 + 2 * smoothness.unsqueeze(-1)).rsqrt()
        if x1.shape[-1] == 1 and not (diag or last_dim_is_batch):
            squared_distance = ((x1 - x2.mT) / scale).square()
        else:
            squared_distance = self.covar_dist(
                x1 / scale, x2 / scale, diag=diag, last_dim_is_batch=last_dim_is_batch, square_dist=True
            )
        added_dim_count = last_dim_is_batch + (not diag)
        smoothness = smoothness[(..., *[None] * added_dim_count)]
        # Written as a quotient, the exponent loses no digits to cancellation when the smoothness is large.
        root = (squared_distance + (smoothness * smoothness + _MIN_RADICAND)).sqrt_()
        return (squared_distance / (-smoothness - root)).exp_()


def _build_blocks(kernel: HyperbolicKernel, tape: Tape, x: Tensor) -> BlockFunction:
    """Build ``exp(a - sqrt(a^2 + s))``, for the smoothness ``a`` and scaled squared distances ``s``."""
    xp = tape.xp
    smoothness_tensor = kernel.smoothness.unsqueeze(-1)
    points = tape.watch(x * (1 + 2 * smoothness_tensor).sqrt() / kernel.lengthscale.mT)
    squared_distances = build_squared_distances(tape, points)
    smoothness, smoothness_grad = tape.watch(smoothness_tensor)

    def evaluate_block(rows: slice, columns: slice) -> tuple[Array, Pullback]:
        square, distance_pullback = squared_distances(rows, columns)
        # A rough kernel would amplify the rounding error in the distance from a point to itself.
        if rows == columns:
            diagonal_indices = list(range(square.shape[-1]))
            square[..., diagonal_indices, diagonal_indices] = 0
        root = xp.abs(square, out=square) + (smoothness * smoothness + _MIN_RADICAND)
        xp.sqrt(root, out=root)
        exponent = square
        exponent /= -smoothness - root
        value = xp.exp(exponent)

        def pullback(grad: Array) -> None:
            grad = grad * value
            grad /= root
            smoothness_grad[..., 0, 0] -= xp.einsum("...ij,...ij->...", grad, exponent)
            grad *= -0.5
            if rows == columns:
                grad[..., diagonal_indices, diagonal_indices] = 0
            distance_pullback(grad)

        return value, pullback

    return evaluate_block


register_traits(
    HyperbolicKernel, KernelTraits(supports_blocks=True, is_stationary=True, build_blocks=_build_blocks)
)
