"""The summaries of a transport process that depend only on each point's marginal distribution."""

import math
from collections.abc import Callable
from typing import Any, override

import torch
from torch import Tensor

from .._core.modules import map_tensors
from .._core.validation import require_elementwise, require_finite, require_flags, warn_at_caller
from ..transports import Chain, Mixing, Rescale, Warp
from . import moments
from .improvement import compute_log_expected_excess
from .predictive import Predictive, cached_with_grad_mode
from .tails import find_divergent_tails, mark_divergent


class PointwiseDistribution(Predictive):
    """Summaries of ``warp.to_data(latent_loc + latent_scale * z)`` at each point, in data units.

    Here ``z`` is a standard normal variable times the square root of the variance multiplier ``v``. All
    summaries are deterministic and differentiable: none is estimated from samples.

    Args:
        warp: The map between data and latent units. Its hyperparameters broadcast against the points.
        event_shape: As in :class:`Predictive`.
    """

    def __init__(self, warp: Warp, event_shape: torch.Size) -> None:
        super().__init__(event_shape)
        self.warp = warp

    @property
    def latent_loc(self) -> Tensor:
        """The center of each point's distribution in latent units, of shape ``batch x event``."""
        raise NotImplementedError

    @property
    def latent_scale(self) -> Tensor:
        """The standard deviation at ``v = 1`` in latent units, of shape ``batch x event``."""
        raise NotImplementedError

    @property
    def point_mixing(self) -> Mixing:
        """The distribution of the variance multiplier, whose tensors broadcast against ``latent_loc``."""
        raise NotImplementedError

    @property
    @override
    def point_template(self) -> Tensor:
        return self.latent_loc

    @property
    def median(self) -> Tensor:
        """The median in data units, of shape ``batch x event``."""
        return self.warp.to_observed(self.latent_loc)

    @property
    def mean(self) -> Tensor:
        """The mean in data units, of shape ``batch x event``.

        It is infinite where one tail is too heavy, and NaN where both are. Both cases warn.
        """
        if self.warp.is_affine:
            divergent_tails = find_divergent_tails(self.warp.growth(self.latent_loc), self.point_mixing, 1)
            return warn_unless_finite(mark_divergent(self.median, *divergent_tails), "mean")
        return warn_unless_finite(self._moments[0], "mean")

    @property
    def variance(self) -> Tensor:
        """The variance in squared data units, of shape ``batch x event``.

        It is infinite where a tail is too heavy, and NaN where the mean is NaN. Both cases warn.
        """
        if self.warp.is_affine:
            loc = self.latent_loc
            mixing = self.point_mixing
            data_scale = self.latent_scale * torch.exp(-self.warp.log_derivative(loc))
            variance = data_scale.square() * mixing.mean(loc)
            has_mean = mixing.tail_index(loc) > 1
            return warn_unless_finite(torch.where(has_mean, variance, math.nan), "variance")
        return warn_unless_finite(self._moments[1], "variance")

    def icdf(self, value: float | Tensor) -> Tensor:
        """Compute each point's quantile at its own level. This is the inverse of :meth:`cdf`.

        Args:
            value: Levels from 0 to 1, which broadcast against ``batch x event``.

        Returns:
            Quantiles in data units, of the broadcast shape. Levels 0 and 1 give the bounds of the support.

        Raises:
            ValueError: If a level is outside ``[0, 1]``.
        """
        loc = self.latent_loc
        levels = torch.as_tensor(value, dtype=torch.float64, device=loc.device)
        flat_levels = levels.flatten()
        is_valid = (flat_levels >= 0) & (flat_levels <= 1)
        require_elementwise(is_valid, flat_levels, "p", "be a probability", "Pass 0.95 for 95%.")
        interior_levels = torch.where((levels > 0) & (levels < 1), levels, 0.5)
        z = self.point_mixing.quantile(interior_levels).to(loc.dtype)
        support = self.warp.support(loc)
        quantiles = self.warp.to_observed(torch.addcmul(loc, self.latent_scale, z))
        quantiles = torch.where(levels == 1, support.upper, quantiles)
        return torch.where(levels == 0, support.lower, quantiles)

    def cdf(self, value: float | Tensor) -> Tensor:
        """Compute ``P(Y <= value)`` at each point.

        Args:
            value: Values in data units, which broadcast against ``batch x event``. They may be infinite.

        Returns:
            Probabilities of the broadcast shape.

        Raises:
            ValueError: If ``value`` contains NaN or does not broadcast.
        """
        z, is_inside, is_above = self.standardize_value(value)
        return torch.where(is_inside, self.point_mixing.cdf(z), is_above.to(z.dtype))

    def log_probability_of_improvement(self, best: float | Tensor, maximize: bool = True) -> Tensor:
        """Compute ``log P(Y > best)`` at each point, accurately even far into a tail.

        Args:
            best: Thresholds in data units, which broadcast against ``batch x event``.
            maximize: If False, compute ``log P(Y < best)``.

        Returns:
            Log probabilities of the broadcast shape.

        Raises:
            ValueError: If ``best`` contains NaN or does not broadcast.
            TypeError: If ``maximize`` is not a boolean.
        """
        require_flags(maximize=maximize)
        if not maximize:
            return self._negate_marginals().log_probability_of_improvement(-best)
        z, is_inside, is_above = self.standardize_value(best)
        return torch.where(is_inside, self.point_mixing.log_survival(z), (~is_above).to(z.dtype).log())

    def log_expected_improvement(self, best: float | Tensor, maximize: bool = True) -> Tensor:
        """Compute ``log E[max(Y - best, 0)]`` at each point, by quadrature.

        Args:
            best: Thresholds in data units, which broadcast against ``batch x event``.
            maximize: If False, compute ``log E[max(best - Y, 0)]``.

        Returns:
            The logarithm of the expected improvement in data units, of the broadcast shape. It is infinite
            where the improving tail has no mean, as for ``Log`` under ``StudentT``.

        Raises:
            ValueError: If ``best`` is not finite or does not broadcast.
            TypeError: If ``maximize`` is not a boolean.
        """
        require_flags(maximize=maximize)
        if not maximize:
            return self._negate_marginals().log_expected_improvement(-best)
        best = self._convert_value(best)
        require_finite(best, "best", self.row_dim)
        loc = self.latent_loc.double()
        scale = self.latent_scale.double()
        log_excess = compute_log_expected_excess(loc, scale, self.warp, self.point_mixing, best.double())
        return log_excess.to(best.dtype)

    def marginal_log_prob(self, value: float | Tensor) -> Tensor:
        """Compute the log density of each point's marginal distribution.

        A value at a closed bound of the support is scored as in training: by its log probability if the model
        is censored, and otherwise by the limit of the density from inside the support.

        Args:
            value: Values in data units, which broadcast against ``batch x event``.

        Returns:
            Log densities per data unit, of the broadcast shape. They are ``-inf`` outside the support.

        Raises:
            ValueError: If ``value`` is not finite or does not broadcast.
        """
        y = self._convert_value(value)
        require_finite(y, "value", self.row_dim)
        return self.compute_marginal_log_density(y, self.warp.get_censored_side(y))

    def compute_marginal_log_density(self, y: Tensor, side: Tensor | None = None) -> Tensor:
        """Compute the log derivative of :meth:`cdf`, without validation. At a bound it is one-sided.

        Args:
            y: Values in data units, which broadcast against ``batch x event``.
            side: -1 or 1 where the log probability of the lower or upper tail replaces the density, and 0
                elsewhere. None is 0 everywhere.

        Returns:
            A tensor of the broadcast shape, which is ``-inf`` outside the support.
        """
        latent, log_derivative, is_inside = self._convert_to_latent(y)
        z = (latent - self.latent_loc) / self.latent_scale
        log_density = self._compute_standard_log_density(z) - self.latent_scale.log() + log_derivative
        if side is not None:
            log_density = torch.where(side != 0, self.point_mixing.log_survival(side * z), log_density)
        return torch.where(is_inside, log_density, -math.inf)

    def standardize_value(self, value: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convert values to ``z = (warp.to_latent(value) - latent_loc) / latent_scale``.

        Args:
            value: Values in data units, which broadcast against ``batch x event``.

        Returns:
            ``z``, and the masks ``is_inside`` and ``is_above``, which broadcast against it. ``is_inside``
            marks the values that are in the support and below its upper bound. Elsewhere ``z`` is a finite
            placeholder, and the cdf is 1 if ``is_above`` and otherwise 0.

        Raises:
            ValueError: If ``value`` contains NaN or does not broadcast.
        """
        y = self._convert_value(value)
        require_elementwise(
            ~y.isnan(), y, "value", "not be NaN", "Drop that row or fill it in.", self.row_dim
        )
        latent, _, is_in_support = self._convert_to_latent(y)
        max_z = torch.finfo(latent.dtype).max ** 0.9
        z = ((latent - self.latent_loc) / self.latent_scale).clamp(-max_z, max_z)
        is_inside = is_in_support & (y < self.warp.support(y).upper)
        is_above = y >= self.warp.get_interior_value(y)
        return z, is_inside, is_above

    def copy_without_caches(self) -> PointwiseDistribution:
        """Return an equal distribution, such that the dense matrices that it computes are freed with it.

        Returns:
            A copy, or this distribution itself if it never caches a matrix.
        """
        return self

    def __neg__(self) -> Any:
        return self._negate_marginals()

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, warp={self.warp.describe()})"

    @cached_with_grad_mode
    def _moments(self) -> tuple[Tensor, ...]:
        """The mean and the variance."""
        return moments.compute_mean_and_variance(
            self.latent_loc, self.latent_scale, self.warp, self.point_mixing
        )

    def _compute_standard_log_density(self, z: Tensor) -> Tensor:
        """Compute the log density of the standardized latent value ``z``."""
        return self.point_mixing.log_density(z.square(), 1)

    def _negate_marginals(self) -> PointwiseDistribution:
        """Return a distribution with the marginals of ``-Y``."""
        raise NotImplementedError

    def _index_warp(self, select: Callable[[Tensor], Tensor]) -> Warp:
        """Return the warp with ``select`` applied to each tensor that differs between points."""

        def select_if_varying(tensor: Tensor) -> Tensor:
            return select(tensor) if self.warp.varies and tensor.numel() > 1 else tensor

        return map_tensors(self.warp, select_if_varying)

    def _rescale_warp(self, factor: float, shift: float) -> Warp:
        """Return the warp of ``factor * Y + shift``."""
        with self.latent_loc.device:
            return Chain(Rescale(shift, factor), self.warp)

    def _convert_to_latent(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return latent values, log derivatives and a mask. Outside the mask both are finite placeholders."""
        is_in_support = self.warp.support(y).contains(y)
        y = torch.where(is_in_support, y, self.warp.get_interior_value(y))
        latent, log_derivative = self.warp.to_latent_and_log_derivative(y)
        is_finite = (latent + log_derivative).isfinite()
        latent = torch.where(is_finite, latent, 0.0)
        log_derivative = torch.where(is_finite, log_derivative, 0.0)
        return latent, log_derivative, is_in_support & is_finite


class LocationScaleDistribution(PointwiseDistribution):
    """A distribution whose latent centers and scales are stored as tensors.

    Args:
        loc: The centers, in latent units.
        scale: The standard deviations at ``v = 1``, in latent units.
        warp: The map between data and latent units.
        event_shape: As in :class:`Predictive`.
        *shape_templates: Tensors against which ``loc`` and ``scale`` are also broadcast.
    """

    def __init__(
        self, loc: Tensor, scale: Tensor, warp: Warp, event_shape: torch.Size, *shape_templates: Tensor
    ) -> None:
        super().__init__(warp, event_shape)
        self._loc, self._scale, *_ = torch.broadcast_tensors(loc, scale, warp.to_data(loc), *shape_templates)

    @property
    def latent_loc(self) -> Tensor:
        """The center of each point's distribution in latent units, of shape ``batch x event``."""
        return self._loc

    @property
    def latent_scale(self) -> Tensor:
        """The standard deviation at ``v = 1`` in latent units, of shape ``batch x event``."""
        return self._scale


def warn_unless_finite(moment: Tensor, name: str) -> Tensor:
    """Return ``moment``, with a ``RuntimeWarning`` that calls it ``name`` if an entry is not finite."""
    if not moment.isfinite().all():
        warn_at_caller(
            f"The {name} is not finite at some points: the warp's tail is too heavy for this copula and "
            "scale. Use the median and quantiles, or a lighter tail, such as BoxCox with a larger power.",
            RuntimeWarning,
        )
    return moment
