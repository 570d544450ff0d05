"""The base class of warps."""

import math

import torch
from torch import Tensor

from ..._core.errors import DomainError
from ..._core.modules import cache_in_snapshot
from ..._core.validation import require_elementwise
from ..layer import Layer
from .support import Growth, Support

# A censored warp averages its derivative over this many noise standard deviations on each side of a target.
_NOISE_RANGE = 2.5


class Warp(Layer):
    """An increasing elementwise map from data onto the real line of latent values.

    A subclass implements :meth:`to_data` and :meth:`to_latent_and_log_derivative`. It overrides
    :meth:`support` if the data are bounded. Means and variances also need :meth:`growth`, and :meth:`joints`
    if the map is not smooth. Values have shape ``... x batch x n``.

    Args:
        batch_shape: The batch shape of the hyperparameters.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Warp
        >>> class Arcsinh(Warp):
        ...     def to_data(self, x):
        ...         return x.sinh()
        ...
        ...     def to_latent_and_log_derivative(self, y):
        ...         return y.asinh(), -torch.log1p(y * y) / 2
        >>> round(Arcsinh().to_latent(torch.tensor([1.0])).item(), 4)
        0.8814
    """

    #: Whether the map is affine, so that the moments have closed forms.
    is_affine = False

    #: Whether the map depends on the inputs, so that only the result of :meth:`at` can be evaluated.
    depends_on_inputs = False

    #: Whether its tensors have a value for each point, as in a result of :meth:`at`.
    is_pointwise = False

    #: Whether a value on a closed bound is scored by its probability. The likelihood sets this.
    is_censored = False

    #: Whether the map has data-dependent buffers that :meth:`initialize_from_data` has not yet set.
    needs_initialization = False

    #: The advice in the error message for a target outside the support.
    support_hint = "Choose a warp whose support contains all the targets."

    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Map data to latent values, and compute the log derivative of that map.

        Args:
            y: ``... x batch x n`` values in data units.

        Returns:
            The latent values and the log derivatives. The two tensors broadcast against each other.
        """
        raise NotImplementedError

    def to_data(self, x: Tensor) -> Tensor:
        """Map latent values to data. This is the inverse of :meth:`to_latent`.

        Args:
            x: ``... x batch x n`` latent values.

        Returns:
            The values in data units. They are not clamped to the closed bounds of the support.
        """
        raise NotImplementedError

    def at(self, x: Tensor | None) -> Warp:
        """Evaluate the input-dependent parameters of the warp.

        Args:
            x: ``... x n x d`` inputs. None is allowed if the warp does not depend on the inputs.

        Returns:
            The warp of the ``n`` values at those inputs. Most warps return themselves.
        """
        return self

    @property
    def varies(self) -> bool:
        """Whether its tensors may differ between batch elements or between points."""
        return bool(self.batch_shape) or self.is_pointwise

    def to_latent(self, y: Tensor) -> Tensor:
        """Map data to latent values.

        Args:
            y: ``... x batch x n`` values in data units.

        Returns:
            The latent values.
        """
        return self.to_latent_and_log_derivative(y)[0]

    def log_derivative(self, y: Tensor) -> Tensor:
        """Compute the logarithm of the derivative of :meth:`to_latent`.

        Args:
            y: ``... x batch x n`` values in data units.

        Returns:
            The log derivatives, with the shape of the latent values.
        """
        return torch.broadcast_tensors(*self.to_latent_and_log_derivative(y))[1]

    def compute_log_noise_scale(self, y: Tensor, variance: Tensor) -> Tensor:
        """Compute the log factor that converts a noise standard deviation from data units to latent units.

        This is usually the log derivative. But censored targets lie where the derivative is extreme, and does
        not represent the range of the noise. So a censored warp averages the derivative over that range.

        Args:
            y: ``... x batch x n`` targets in data units.
            variance: The noise variances in squared data units.

        Returns:
            The logarithm of the factor for each target.
        """
        log_derivative = self.log_derivative(y)
        if not self.is_censored:
            return log_derivative
        float_info = torch.finfo(y.dtype)
        half_width = _NOISE_RANGE * variance.to(y.dtype).clamp_min(float_info.tiny).sqrt()
        lower = self.clamp(y - half_width)
        upper = self.clamp(y + half_width)
        increment = self.to_latent(upper) - self.to_latent(lower)
        is_accurate = increment > float_info.eps**0.5 * self.to_latent(y).abs()
        average = torch.where(is_accurate, increment, 1.0) / torch.where(is_accurate, upper - lower, 1.0)
        return torch.where(is_accurate, average.log(), log_derivative)

    @cache_in_snapshot
    def support(self, like: Tensor) -> Support:
        """Return the interval of values that data can take.

        Args:
            like: A tensor with the dtype and device of the result.

        Returns:
            The interval in data units. The default is the real line.
        """
        return Support.between(like)

    @property
    def has_real_support(self) -> bool:
        """Whether the support is the real line, because the class does not override :meth:`support`."""
        return type(self).support is Warp.support

    def clamp(self, y: Tensor) -> Tensor:
        """Replace each value by the nearest one in the :meth:`support`.

        Args:
            y: Values in data units.

        Returns:
            The clamped values.
        """
        return y if self.has_real_support else y.clamp(*self._compute_support_extremes(y))

    def to_observed(self, x: Tensor) -> Tensor:
        """Map latent values to data, and clamp them to the support.

        Args:
            x: ``... x batch x n`` latent values.

        Returns:
            The values in data units, as they would be observed.
        """
        return self.clamp(self.to_data(x))

    def get_censored_side(self, y: Tensor) -> Tensor | None:
        """Find the values that are censored at a closed bound.

        Args:
            y: Values in data units.

        Returns:
            The result of :meth:`Support.get_bound_side`, or None if no value is censored.
        """
        if not self.is_censored:
            return None
        with torch.no_grad():
            like = y if y.is_floating_point() else y.double()
            side = self.support(like).get_bound_side(y)
        return side if side.any() else None

    def joints(self, like: Tensor) -> list[Tensor]:
        """Return the breakpoints, at which :meth:`to_data` is not smooth or has its highest curvature.

        Quadrature splits its integrals at these points.

        Args:
            like: A tensor with the dtype and device of the result.

        Returns:
            A tensor of latent values for each breakpoint. Each broadcasts against ``batch x n``.
        """
        return []

    def get_nonsmooth_points(self, like: Tensor) -> list[Tensor]:
        """Return the breakpoints at which :meth:`to_observed` is not smooth.

        Args:
            like: A tensor with the dtype and device of the result.

        Returns:
            A subset of the :meth:`joints`. The default is all of them.
        """
        return self.joints(like)

    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        """Return the tail growth rates of :meth:`to_data`, which determine the moments that exist.

        Args:
            like: A tensor on the device of the result.

        Returns:
            The growth rates of the lower and the upper tail.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not declare growth(), so its moments may not exist. Define that "
            "method, or use the median and quantiles."
        )

    def is_affine_beyond(self, y: Tensor, upward: bool) -> bool:
        """Test whether the map is affine on one side of each value.

        Args:
            y: Values in data units.
            upward: Whether to test above the values, instead of below them.

        Returns:
            True if the map is known to be affine there for all the values.
        """
        return self.is_affine

    def initialize_from_data(self, y: Tensor) -> None:
        """Set the data-dependent buffers of the warp.

        Args:
            y: ``... x batch x n`` training targets in data units.
        """

    def warp_targets(self, y: Tensor, name: str, row_dim: int = -1) -> tuple[Tensor, Tensor]:
        """Validate observed values, and map them to latent values.

        Args:
            y: ``... x batch x n`` values in data units.
            name: The name of the argument in error messages.
            row_dim: The dimension of ``y`` whose index an error message reports as the row.

        Returns:
            The result of :meth:`to_latent_and_log_derivative`.

        Raises:
            ValueError: If a value is not finite, is outside the support, or has no finite latent value.
        """
        latent, log_derivative, is_in_support = self.warp_and_check_support(y)
        combined = latent.detach() + log_derivative.detach()
        if not (math.isfinite(combined.sum()) and is_in_support):
            is_contained = self.support(y).contains(y)
            require_elementwise(y.isfinite(), y, name, "be finite", "Drop that row or fill it in.", row_dim)
            rule = f"lie in the support of {self.describe()}"
            require_elementwise(is_contained, y, name, rule, self.support_hint, row_dim, DomainError)
            rule = f"have a finite latent value under {self.describe()}"
            hint = "Rescale the targets, or constrain the warp."
            require_elementwise(combined.isfinite(), y, name, rule, hint, row_dim, DomainError)
        return latent, log_derivative

    def warp_and_check_support(self, y: Tensor) -> tuple[Tensor, Tensor, bool]:
        """Map observed values to latent values, with the fast part of the check in :meth:`warp_targets`.

        Args:
            y: ``... x batch x n`` values in data units.

        Returns:
            The latent values, the log derivatives, and whether all of ``y`` is in the support. That flag is
            reliable only if both tensors are finite.
        """
        is_in_support = self.has_real_support or bool(self.support(y).contains(y).all())
        return *self.to_latent_and_log_derivative(y), is_in_support

    @cache_in_snapshot
    def get_interior_value(self, like: Tensor) -> Tensor:
        """Return a value in the support, which can replace invalid values in a masked computation.

        Args:
            like: A tensor with the dtype and device of the result.

        Returns:
            The observed value at a latent value of 0, without a gradient.
        """
        return self.to_observed(like.new_zeros(())).detach()

    @staticmethod
    def group_values(y: Tensor, stored: Tensor) -> Tensor:
        """Group values by the entry of a parameter or buffer that applies to them.

        Args:
            y: ``... x batch x n`` values.
            stored: A tensor that broadcasts against ``y``.

        Returns:
            The values, with shape ``stored.shape x group_size``.
        """
        y = torch.broadcast_tensors(y, stored)[0]
        stored_sizes = [1] * (y.dim() - stored.dim()) + list(stored.shape)
        group_dims = [dim for dim, size in enumerate(stored_sizes) if size > 1]
        return y.movedim(group_dims, list(range(len(group_dims)))).reshape(*stored.shape, -1)

    def describe(self) -> str:
        """Format the warp for a message.

        Returns:
            The class name and the hyperparameters, on one line.
        """
        return f"{type(self).__name__}({self.extra_repr()})"

    @cache_in_snapshot
    def _compute_support_extremes(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return self.support(like).compute_extremes()


def compute_constant_target_scale(y: Tensor, log_derivative: Tensor) -> Tensor:
    """Compute a substitute for the latent standard deviation of constant targets.

    Args:
        y: ``... x n`` targets that are equal along the last dimension.
        log_derivative: The log derivative of the warp at ``y``.

    Returns:
        A tenth of the absolute value of the targets, or 1 if they are 0, converted to latent units. The shape
        is ``... x 1``.
    """
    magnitude = y.abs().amax(-1, keepdim=True)
    return torch.where(magnitude > 0, magnitude / 10, 1.0) * log_derivative.mean(-1, keepdim=True).exp()
