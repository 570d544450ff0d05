"""The base classes of all copulas and of elliptical copulas."""

import math
from typing import override

import torch
from torch import Tensor

from ..._core.modules import get_tensors
from ..._core.validation import require_elementwise
from ...numerics import student_t
from ..layer import Layer
from .mixing import Mixing, UnitMixing
from .radii import RadiusDensities, match_radius

# An elliptical radius is squared, and the square must not overflow.
_MAX_LOG_RADIUS = 300.0
# A Student-t distribution with this many degrees of freedom is normal to rounding error.
_MAX_DF = 1e12


class Copula(Layer):
    """A layer that makes the values of one series dependent, beyond their latent covariance.

    Each copula is the distribution of white noise after a radial map. The "latent values" of a copula are the
    results of that map, with shape ``... x batch x n``.

    Args:
        batch_shape: The batch shape of the hyperparameters.
    """

    #: Whether it can be combined with a kernel and independent noise.
    supports_kernel = True

    def get_mixing(self) -> Mixing:
        """Create the prior distribution of the variance multiplier ``v``.

        Returns:
            A distribution whose tensors have the batch shape.
        """
        raise NotImplementedError

    def compute_latent_log_density(self, values: Tensor) -> Tensor:
        """Compute the joint log density of the latent values of one series.

        Args:
            values: ``... x batch x n`` latent values.

        Returns:
            The ``... x batch`` log densities.
        """
        raise NotImplementedError

    def sample_latent(self, shape: torch.Size, observed: Tensor) -> Tensor:
        """Sample more latent values of a series, conditional on its observed ones.

        Args:
            shape: The shape of the result, ``... x batch x m``.
            observed: ``batch x n`` latent values, where ``n`` may be 0.

        Returns:
            The samples, with the dtype of ``observed``.
        """
        raise NotImplementedError

    def apply_radial_map(self, values: Tensor, to_data: bool) -> Tensor:
        """Map white noise to latent values with this copula, or apply the inverse of that map.

        Args:
            values: ``... x batch x n`` values in float64.
            to_data: Whether ``values`` is the white noise. Otherwise the result is.

        Returns:
            The mapped values.
        """
        raise NotImplementedError

    def get_radius_densities(self, count: int) -> RadiusDensities:
        """Return the densities that define the radial map.

        Args:
            count: The number of values in the series.

        Returns:
            The log densities of the log radius before and after the map, and their integration range.
        """
        raise NotImplementedError


class EllipticalCopula(Copula):
    """A copula that multiplies the variance of a whole series by one random number ``v``.

    A subclass implements :meth:`get_mixing`.

    Args:
        batch_shape: The batch shape of the hyperparameters.
    """

    def tail_dependence(self, correlation: float | Tensor = 0.0) -> tuple[Tensor, Tensor]:
        """Compute the tail dependence coefficients of two points.

        The lower coefficient is the limit of ``P(U2 <= p | U1 <= p)`` as ``p`` approaches 0. It is positive
        only if ``v`` has a power-law tail, and then equals that of the Student-t with the same tail index.

        Args:
            correlation: The latent correlation of the two points.

        Returns:
            The lower and the upper coefficient in float64. They are equal.

        Raises:
            ValueError: If ``correlation`` is not between -1 and 1.
            NotImplementedError: If the tail index of ``v`` is unknown.
        """
        like = next(iter(get_tensors(self)), torch.as_tensor(correlation))
        rho = torch.as_tensor(correlation, dtype=torch.float64, device=like.device)
        hint = "Divide a covariance by both standard deviations."
        require_elementwise(rho.abs() <= 1, rho, "correlation", "lie from -1 to 1", hint)
        mixing = self.get_mixing()
        df = mixing.tail_index(rho).clamp_max(_MAX_DF) + 1
        mixing.require_declared_tail(df < _MAX_DF, "Tail dependence")
        t = (df * (1 - rho) / (1 + rho).clamp_min(1e-100)).sqrt()
        coefficient = 2 * student_t.cdf(*torch.broadcast_tensors(-t, df))
        return coefficient, coefficient

    @override
    def compute_latent_log_density(self, values: Tensor) -> Tensor:
        return self.get_mixing().log_density(values.square().sum(-1), values.shape[-1])

    @override
    def sample_latent(self, shape: torch.Size, observed: Tensor) -> Tensor:
        posterior = self.get_mixing().condition(observed.square().sum(-1), observed.shape[-1])
        white_noise = torch.randn(shape, dtype=observed.dtype, device=observed.device)
        return white_noise * posterior.rsample(shape[:-1], observed).sqrt().unsqueeze(-1)

    @override
    def apply_radial_map(self, values: Tensor, to_data: bool) -> Tensor:
        if self.get_mixing().is_gaussian:
            return values
        log_radius = values.square().sum(-1).clamp_min(1e-200).log() / 2
        new_log_radius = match_radius(self, log_radius, values.shape[-1], to_data)
        return values * torch.exp(new_log_radius - log_radius).unsqueeze(-1)

    @override
    def get_radius_densities(self, count: int) -> RadiusDensities:
        # The radius is the Euclidean norm.
        log_sphere_area = math.log(2) + count / 2 * math.log(math.pi) - math.lgamma(count / 2)
        copula_mixing = self.get_mixing()

        def compute_log_density(mixing: Mixing, log_radius: Tensor) -> Tensor:
            return log_sphere_area + count * log_radius + mixing.log_density((2 * log_radius).exp(), count)

        return RadiusDensities(
            white_noise=lambda log_radius: compute_log_density(UnitMixing(), log_radius),
            copula=lambda log_radius: compute_log_density(copula_mixing, log_radius),
            max_log_radius=_MAX_LOG_RADIUS,
        )
