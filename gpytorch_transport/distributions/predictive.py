"""The base class of all predictive distributions: those of one transport process, and their mixtures."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any, Self

import torch
from gpytorch.distributions import Distribution
from torch import Tensor
from torch.distributions import constraints

from .._core.isolation import LocalGenerator
from .._core.memory import COVARIANCE_MATRIX_COUNT, require_bytes, require_memory
from .._core.validation import require_finite, require_real

# The probability that a standard normal is below -2. GPyTorch's confidence region has this tail probability.
_TWO_SIGMA_TAIL_PROBABILITY = math.erfc(math.sqrt(2)) / 2
# Sampling holds the standard normal numbers, the latent samples, the result and a temporary of the warp.
_SAMPLE_ARRAY_COUNT = 4


def cached_with_grad_mode[T](method: Callable[[Any], T]) -> cached_property[T]:
    """Make a cached property that is computed in the gradient mode in which the distribution was created.

    Otherwise a first access under ``torch.no_grad`` would cache a value without a graph.
    """

    @wraps(method)
    def compute_value(self: Any) -> T:
        with torch.set_grad_enabled(self._grad_enabled):
            return method(self)

    return cached_property(compute_value)


class Predictive(Distribution):
    """A distribution in data units, whose ``cdf``, ``icdf`` and ``marginal_log_prob`` act on each point.

    The *point shape* is ``batch_shape + event_shape``. Adding or subtracting a number, multiplying or
    dividing by a positive number, and negation each return the distribution of the transformed values.

    Args:
        event_shape: ``(n,)`` for ``n`` points, ``(n, num_tasks)`` with tasks, or empty for marginals.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    has_rsample = True
    support = constraints.dependent
    _validate_args = False

    def __init__(self, event_shape: torch.Size) -> None:
        # Distribution.__init__ is not called: it needs the batch shape, which is computed only on demand.
        self._event_shape = event_shape
        self._grad_enabled = torch.is_grad_enabled()

    @property
    def stddev(self) -> Tensor:
        """The standard deviation in data units, of shape ``batch x event``."""
        return self.variance.sqrt()

    def quantile(self, p: float | Sequence[float] | Tensor) -> Tensor:
        """Compute the quantiles of every point at every level, as ``torch.quantile`` does.

        Args:
            p: One level, or a sequence or tensor of levels, from 0 to 1.

        Returns:
            Quantiles in data units, of shape ``p.shape x batch x event``.

        Raises:
            ValueError: If a level is outside ``[0, 1]``.
            MemoryError: If the result cannot fit in memory.
        """
        levels = torch.as_tensor(p, dtype=torch.float64, device=self.point_template.device)
        self._require_sample_memory(levels.shape)
        return self.icdf(levels.view(levels.shape + (1,) * self.point_template.dim()))

    def confidence_region(self) -> tuple[Tensor, Tensor]:
        """Compute the central 95.45% interval. For a Gaussian it is GPyTorch's two standard deviations.

        Returns:
            The lower and the upper end in data units, each of shape ``batch x event``.
        """
        lower, upper = self.quantile([_TWO_SIGMA_TAIL_PROBABILITY, 1 - _TWO_SIGMA_TAIL_PROBABILITY]).unbind()
        return lower.clone(), upper.clone()

    def sample(self, sample_shape: Sequence[int] = (), *args: Any, **kwargs: Any) -> Tensor:
        """Draw samples as ``rsample`` does, without an autograd graph.

        Args:
            sample_shape: The leading dimensions of the result.
            *args: Passed to ``rsample``.
            **kwargs: Passed to ``rsample``, for example ``base_samples``.

        Returns:
            Samples in data units, of shape ``sample_shape x batch x event``.
        """
        with torch.no_grad():
            return self.rsample(sample_shape, *args, **kwargs)

    def sample_with_seed(self, count: int, seed: int) -> Tensor:
        """Draw samples from a local generator, without using torch's global one.

        Args:
            count: The number of samples.
            seed: The seed of the generator.

        Returns:
            Samples in data units, of shape ``count x batch x event``.
        """
        with LocalGenerator(seed):
            return self.sample(torch.Size([count]))

    @property
    def base_sample_shape(self) -> torch.Size:
        """The shape of the standard normal numbers that determine one sample of one batch element."""
        raise NotImplementedError(
            f"{type(self).__name__} does not support base samples. Call rsample(sample_shape)."
        )

    def get_base_samples(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw standard normal numbers for ``rsample(base_samples=...)``.

        Args:
            sample_shape: The leading dimensions of the result.

        Returns:
            A tensor of shape ``sample_shape x batch x base_sample_shape``.
        """
        return self._sample_normals(*sample_shape, *self.batch_shape, *self.base_sample_shape)

    def rescale(self, factor: float, shift: float) -> Self:
        """Return the distribution of ``factor * y + shift``. The arithmetic operators call this method.

        Args:
            factor: A positive number. It is not validated.
            shift: A number in the new data units.

        Returns:
            A distribution of the same shape.
        """
        raise NotImplementedError

    @property
    def row_dim(self) -> int:
        """The dimension of the input rows in the point shape: -2 with tasks, and otherwise -1."""
        return -max(len(self._event_shape), 1)

    @property
    def point_template(self) -> Tensor:
        """A tensor of shape ``batch x event`` with the dtype and device of the results. Ignore its values."""
        raise NotImplementedError

    def __add__(self, shift: float) -> Self:
        return self.rescale(1.0, _require_number(shift))

    __radd__ = __add__

    def __sub__(self, shift: float) -> Self:
        return self + -_require_number(shift)

    def __rsub__(self, shift: float) -> Self:
        return -self + shift

    def __neg__(self) -> Self:
        raise NotImplementedError

    def __mul__(self, factor: float) -> Self:
        return self.rescale(_require_number(factor, exclusive_minimum=0), 0.0)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Self:
        return self * (1 / divisor)

    def __repr__(self) -> str:
        shapes = f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"

    @property
    def _batch_shape(self) -> torch.Size:
        template = self.point_template
        return template.shape[: template.dim() - len(self._event_shape)]

    def _require_sample_memory(self, sample_shape: Sequence[int]) -> None:
        template = self.point_template
        require_sample_memory(math.prod(sample_shape), template.numel(), template.dtype, template.device)

    def _require_covariance_memory(self) -> None:
        event_size = self._event_shape.numel()
        shape = (COVARIANCE_MATRIX_COUNT, *self.batch_shape, event_size, event_size)
        require_memory(shape, self.point_template.dtype, self.point_template.device)

    def _sample_normals(self, *shape: int) -> Tensor:
        template = self.point_template
        return torch.randn(shape, dtype=template.dtype, device=template.device)

    def _get_sample_shape(self, base_samples: Tensor) -> torch.Size:
        """Validate ``base_samples``, and return the dimensions before the batch shape."""
        require_finite(base_samples, "base_samples")
        expected_shape = self.batch_shape + self.base_sample_shape
        sample_dim_count = base_samples.dim() - len(expected_shape)
        if sample_dim_count < 0 or base_samples.shape[sample_dim_count:] != expected_shape:
            raise ValueError(
                f"base_samples must have a shape that ends in {tuple(expected_shape)}, but has "
                f"{tuple(base_samples.shape)}. Create them with get_base_samples."
            )
        return base_samples.shape[:sample_dim_count]

    def _convert_value(self, value: float | Tensor) -> Tensor:
        """Return ``value`` as a floating-point tensor, and require that it broadcasts against the points."""
        template = self.point_template
        if isinstance(value, int | float):
            return template.new_tensor(value)
        require_real(value, "value")
        # A column would broadcast to a square matrix, which is almost never intended.
        is_column = template.dim() > 0 and template.shape[-1] > 1 and value.shape == (*template.shape, 1)
        size_pairs = zip(value.shape[::-1], template.shape[::-1], strict=False)
        if is_column or any(size != expected and 1 not in (size, expected) for size, expected in size_pairs):
            raise ValueError(
                f"value has shape {tuple(value.shape)}, but the points have shape {tuple(template.shape)}. "
                "Pass one value for each point (apply .squeeze(-1) to a column), or a grid whose shape ends "
                "in that of the points."
            )
        return value.to(torch.promote_types(value.dtype, template.dtype))


def require_sample_memory(
    sample_count: int, point_count: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise ``MemoryError`` if the samples and their intermediate results cannot fit."""
    byte_count = _SAMPLE_ARRAY_COUNT * sample_count * point_count * dtype.itemsize
    description = f"An array of {sample_count:,} values at each of {point_count:,} points"
    require_bytes(byte_count, device, description, "Ask for fewer samples or quantiles at a time.")


def _require_number(operand: float, exclusive_minimum: float = -math.inf) -> float:
    """Return the ``operand`` of an arithmetic operator, or raise if it is not supported."""
    if not isinstance(operand, int | float) or operand <= exclusive_minimum:
        raise NotImplementedError(
            "A prediction can only be shifted by a number or scaled by a positive number. For other "
            "operations, transform samples from rsample."
        )
    return operand
