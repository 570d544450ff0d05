"""Base classes for Archimedean families whose generator's derivatives are polynomials with positive terms."""

from typing import override

import torch
from torch import Tensor

from ...numerics import logs, triangles
from .archimedean import ArchimedeanCopula

# Above this log rate, a Poisson sample is replaced by a normal one. The difference is then at the level of
# rounding error, and the Poisson sampler of some devices would overflow.
_MAX_POISSON_LOG_RATE = 20.0
_MAX_CHUNK_TERMS = 2**22


class PolynomialFamily(ArchimedeanCopula):
    """A family in which derivative ``n`` of the generator is a factor times ``sum_k c(n, k) x^k``.

    The sum runs from ``k = 1`` to ``n``. Its terms are positive, so none cancel.
    """

    @override
    def log_derivative(self, log_s: Tensor, order: int) -> Tensor:
        if order == 0:
            return self._compute_log_generator(log_s)
        log_factor, log_x = self._compute_log_factor_and_argument(log_s, order)
        log_coefficients = self._compute_log_coefficients(order)
        if order == 1:
            return log_factor + log_x + log_coefficients[..., 0]
        chunk_size = max(_MAX_CHUNK_TERMS * log_x.shape[-1] // (order * max(log_x.numel(), 1)), 1)
        log_sums = [
            _compute_log_terms(log_coefficients, chunk).logsumexp(-1)
            for chunk in log_x.split(chunk_size, dim=-1)
        ]
        return log_factor + torch.cat(log_sums, dim=-1)

    def _sample_exponent(self, log_s: Tensor, order: int) -> tuple[Tensor, Tensor]:
        """Sample ``k`` with a probability proportional to its term, and return it with ``log x``."""
        _, log_x = self._compute_log_factor_and_argument(log_s, order)
        log_terms = _compute_log_terms(self._compute_log_coefficients(order), log_x)
        index = torch.distributions.Categorical(logits=log_terms).sample()
        return index.to(log_s.dtype) + 1, log_x

    def _compute_log_generator(self, log_s: Tensor) -> Tensor:
        """Compute ``log psi(s)``."""
        raise NotImplementedError

    def _compute_log_factor_and_argument(self, log_s: Tensor, order: int) -> tuple[Tensor, Tensor]:
        """Compute the logarithms of the factor and of ``x``."""
        raise NotImplementedError

    def _compute_log_coefficients(self, order: int) -> Tensor:
        """Compute ``log c(order, k)``, with a shape that broadcasts to ``batch x 1 x order``."""
        raise NotImplementedError


class IntegerFrailtyFamily(PolynomialFamily):
    """A family whose frailty is an integer, and whose terms are ``S2(n, k) Gamma(k + offset) x^k``.

    ``S2`` denotes the Stirling numbers of the second kind. The argument is ``x = z / (1 - z)``, where
    ``z = max_z * exp(-s)``. Each family defines ``max_z``, the offset and the factor.
    """

    @override
    def _compute_log_factor_and_argument(self, log_s: Tensor, order: int) -> tuple[Tensor, Tensor]:
        log_z, log_complement = self._compute_log_z(log_s)
        return self._compute_log_factor(log_complement), log_z - log_complement

    @override
    def _compute_log_coefficients(self, order: int) -> Tensor:
        excess = self._excess_theta
        log_stirling_numbers = excess.new_tensor(triangles.compute_log_stirling_numbers(order))
        gamma_shape = self._compute_gamma_shape(_create_exponents(order, excess), excess.unsqueeze(-1))
        return log_stirling_numbers + torch.lgamma(gamma_shape)

    @override
    def _sample_log_frailty(self, observed_log_sum: Tensor, observed_count: int) -> Tensor:
        # The frailty is k plus a Poisson variable with a gamma-distributed rate.
        k, log_x = self._sample_exponent(observed_log_sum, observed_count)
        log_rate = log_x + logs.sample_log_gamma(self._compute_gamma_shape(k, self._excess_theta))
        poisson_value = torch.log(k + torch.poisson(log_rate.clamp_max(_MAX_POISSON_LOG_RATE).exp()))
        relative_noise = torch.randn_like(log_rate) * torch.exp(-log_rate / 2)
        normal_value = log_rate + relative_noise + k * torch.exp(-log_rate)
        return torch.where(log_rate > _MAX_POISSON_LOG_RATE, normal_value, poisson_value)

    def _compute_cloglog_z(self, log_s: Tensor) -> Tensor:
        """Compute the complementary log-log of ``z``, which is ``log(-log(1 - z))``."""
        log_z, log_complement = self._compute_log_z(log_s)
        is_small = log_z < -1
        direct_value = torch.log(-torch.where(is_small, -1.0, log_complement))
        return torch.where(is_small, logs.log_exponential_quantile(log_z.clamp_max(-1)), direct_value)

    def _compute_log_z(self, log_s: Tensor) -> tuple[Tensor, Tensor]:
        """Compute ``log(z)`` and ``log(1 - z)``."""
        log_max_z, log_min_complement = self._compute_log_max_z()
        log_z = log_max_z - log_s.clamp_max(300).exp()
        log_complement = torch.logaddexp(log_min_complement, log_max_z + logs.log_exponential_cdf(log_s))
        return log_z, log_complement

    def _compute_log_max_z(self) -> tuple[Tensor, Tensor]:
        """Compute ``log(max_z)`` and ``log(1 - max_z)``."""
        raise NotImplementedError

    def _compute_log_factor(self, log_complement: Tensor) -> Tensor:
        """Compute the logarithm of the factor from ``log(1 - z)``."""
        raise NotImplementedError

    def _compute_gamma_shape(self, k: Tensor, excess: Tensor) -> Tensor:
        """Compute ``k + offset``, where ``excess`` is ``theta - independence_theta``."""
        raise NotImplementedError


def _compute_log_terms(log_coefficients: Tensor, log_x: Tensor) -> Tensor:
    """Compute ``log(c(n, k) x^k)``, with ``k`` along a new last dimension."""
    exponents = _create_exponents(log_coefficients.shape[-1], log_x)
    return torch.addcmul(log_coefficients, log_x.unsqueeze(-1), exponents)


def _create_exponents(count: int, like: Tensor) -> Tensor:
    return torch.arange(1, count + 1, dtype=like.dtype, device=like.device)
