"""The base class of Archimedean copulas, with every operation that follows from the generator."""

import math
from collections.abc import Sequence
from typing import override

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..._core.hyperparameters import Value
from ..._core.validation import require_elementwise, require_flags, require_real
from ...numerics.special import invert_normal_log_cdf, normal_log_survival
from .copula import Copula
from .mixing import Mixing, UnitMixing
from .radii import RadiusDensities, match_radius

#: Normal scores are clamped to this absolute value, at which neither tail probability underflows in float64.
MAX_SCORE = 37.0

# At independence the formulas are 0 / 0. At this distance from it, they equal their limit to rounding error.
_MIN_EXCESS_THETA = 1e-15


class ArchimedeanCopula(Copula):
    """The copula ``C(u) = psi(sum psi^-1(u_i))``, whose generator ``psi`` is a Laplace transform.

    ``psi`` is the Laplace transform of a frailty ``W``. All the points of a group share one ``W``, so their
    dependence is exchangeable. Values have shape ``... x batch x n``, with one group along the last
    dimension. The latent values are the normal scores ``Phi^-1(u)``. Values of ``psi^-1``, and their sums
    ``s``, are stored as logarithms in float64.

    Args:
        theta: The initial strength of the dependence, which is learned. None selects the family's default.
        rotated: Whether this is the copula of ``1 - U``, which swaps the two tails.
        theta_prior: A prior on ``theta``.
        theta_constraint: A constraint on ``theta``. The default is the family's whole range.
        batch_shape: The batch shape of ``theta``. Its initial value is a number or has this shape.

    Raises:
        ValueError: If ``theta`` or ``theta_constraint`` is outside the family's range.
    """

    #: The value of ``theta`` at which the points are independent.
    independence_theta = 0.0

    #: The exclusive upper bound of ``theta``.
    max_theta = torch.inf

    supports_kernel = False
    theta: Tensor

    def __init__(
        self,
        theta: Value | None = None,
        *,
        rotated: bool = False,
        theta_prior: Prior | None = None,
        theta_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        require_flags(rotated=rotated)
        self.rotated = rotated
        if theta_constraint is None:
            if self.max_theta < torch.inf:
                theta_constraint = Interval(0.0, self.max_theta)
            else:
                theta_constraint = GreaterThan(self.independence_theta)
        if (theta_constraint.upper_bound > self.max_theta).any():
            raise ValueError(
                f"theta_constraint must not allow values above {self.max_theta:g}: {theta_constraint}."
            )
        self.register_hyperparameter("theta", theta, theta_prior, theta_constraint)

    def log_prob(self, u: Tensor) -> Tensor:
        """Compute the log density of the copula.

        Args:
            u: ``... x batch x n`` values strictly between 0 and 1.

        Returns:
            The ``... x batch`` log densities.

        Raises:
            ValueError: If a value is not strictly between 0 and 1.
        """
        return self.log_density(self._from_uniform(u, "u")).to(u.dtype)

    def conditional_cdf(self, value: Tensor, given: Tensor) -> Tensor:
        """Compute the cdf of one more element of a group, conditional on the observed elements.

        Args:
            value: ``... x batch x m`` values strictly between 0 and 1. Each is evaluated separately.
            given: The ``... x batch x n`` observed values, strictly between 0 and 1.

        Returns:
            ``P(U <= value)`` for each entry of ``value``.

        Raises:
            ValueError: If an entry of either argument is not strictly between 0 and 1.
        """
        observed_log_sum = self._from_uniform(given, "given").logsumexp(-1, keepdim=True)
        log_inverse = self._from_uniform(value, "value")
        log_probability = self.compute_posterior_log_derivative(
            log_inverse, observed_log_sum, given.shape[-1], 0
        )
        probability = -log_probability.expm1() if self.rotated else log_probability.exp()
        return probability.to(value.dtype)

    def sample(self, shape: Sequence[int]) -> Tensor:
        """Sample groups of uniform values with this copula.

        Args:
            shape: The shape of the result, ``... x batch x n``.

        Returns:
            The samples, with the dtype of ``theta`` and without a gradient.
        """
        return torch.special.ndtr(self.sample_scores(torch.Size(shape), None, 0)).to(self.theta.dtype)

    def tail_dependence(self) -> tuple[Tensor, Tensor]:
        """Compute the tail dependence coefficients of two elements of a group.

        Returns:
            The limit of ``P(U2 <= p | U1 <= p)`` as ``p`` approaches 0, and that of ``P(U2 > p | U1 > p)`` as
            ``p`` approaches 1. Both have the batch shape.
        """
        lower, upper = self._compute_tail_dependence()
        lower = lower.squeeze(-1).to(self.theta.dtype)
        upper = upper.squeeze(-1).to(self.theta.dtype)
        return (upper, lower) if self.rotated else (lower, upper)

    def from_scores(self, z: Tensor) -> Tensor:
        """Apply the inverse generator to normal scores.

        Args:
            z: The normal scores ``Phi^-1(u)``. Their absolute values are clamped to 37.

        Returns:
            ``log psi^-1(u)`` in float64, with ``1 - u`` in place of ``u`` if the copula is rotated.
        """
        z = (-z if self.rotated else z).double().clamp(-MAX_SCORE, MAX_SCORE)
        return self._compute_log_inverse(normal_log_survival(-z), normal_log_survival(z))

    def to_scores(self, log_s: Tensor) -> Tensor:
        """Invert :meth:`from_scores`.

        Args:
            log_s: Values of ``log psi^-1(u)``.

        Returns:
            The normal scores.
        """
        z = invert_normal_log_cdf(self.log_derivative(log_s, 0).clamp_max(-1e-300))
        return -z if self.rotated else z

    def compute_score_log_density(
        self, z: Tensor, observed_log_sum: Tensor | None = None, observed_count: int = 0
    ) -> Tensor:
        """Compute the joint log density of normal scores, conditional on observed elements of the group.

        Args:
            z: ``... x batch x n`` normal scores.
            observed_log_sum: The ``batch x 1`` log sum of ``psi^-1`` over the observed elements, or None.
            observed_count: The number of observed elements.

        Returns:
            The ``... x batch`` log densities.
        """
        copula_term = self.log_density(self.from_scores(z), observed_log_sum, observed_count).to(z.dtype)
        return copula_term + UnitMixing().log_density(z.square().sum(-1), z.shape[-1])

    def log_density(
        self, log_inverse: Tensor, observed_log_sum: Tensor | None = None, observed_count: int = 0
    ) -> Tensor:
        """Compute the joint log density of uniform values, conditional on observed elements of the group.

        Args:
            log_inverse: ``... x batch x n`` values of ``log psi^-1(u)``.
            observed_log_sum: The ``batch x 1`` log sum of ``psi^-1`` over the observed elements, or None.
            observed_count: The number of observed elements.

        Returns:
            The ``... x batch`` log densities of ``u``.
        """
        log_sum = log_inverse.logsumexp(-1, keepdim=True)
        joint_term = self.compute_posterior_log_derivative(
            log_sum, observed_log_sum, observed_count, log_inverse.shape[-1]
        )
        return joint_term.squeeze(-1) - self.log_derivative(log_inverse, 1).sum(-1)

    def compute_posterior_log_derivative(
        self, log_s: Tensor, observed_log_sum: Tensor | None, observed_count: int, order: int
    ) -> Tensor:
        """Compute :meth:`log_derivative` for the Laplace transform of the frailty's posterior.

        Args:
            log_s: The logarithm of the argument.
            observed_log_sum: The ``batch x 1`` log sum of ``psi^-1`` over the observed elements, or None.
            observed_count: The number of observed elements.
            order: The order of the derivative.

        Returns:
            The logarithm of the absolute value of that derivative.
        """
        if observed_log_sum is None:
            return self.log_derivative(log_s, order)
        log_numerator = self.log_derivative(torch.logaddexp(log_s, observed_log_sum), observed_count + order)
        return log_numerator - self.log_derivative(observed_log_sum, observed_count)

    @torch.no_grad()
    def sample_scores(
        self, shape: torch.Size, observed_log_sum: Tensor | None, observed_count: int
    ) -> Tensor:
        """Sample the normal scores of more elements of a group, exactly.

        Args:
            shape: The shape of the result, ``... x batch x n``.
            observed_log_sum: The ``batch x 1`` log sum of ``psi^-1`` over the observed elements, or None.
            observed_count: The number of observed elements.

        Returns:
            The samples, in float64 and without a gradient.
        """
        shape = torch.broadcast_shapes(shape, self.theta.shape)
        device = self.theta.device
        if observed_log_sum is None:
            # Sampling one element, and then the frailty conditional on it, samples the frailty's prior.
            first_score = torch.randn(*shape[:-1], 1, dtype=torch.float64, device=device)
            observed_log_sum = self.from_scores(first_score)
            observed_count = 1
        log_frailty = self._sample_log_frailty(observed_log_sum.expand(*shape[:-1], 1), observed_count)
        exponentials = torch.empty(shape, dtype=torch.float64, device=device).exponential_()
        return self.to_scores(exponentials.log() - log_frailty)

    def log_derivative(self, log_s: Tensor, order: int) -> Tensor:
        """Compute a derivative of the generator ``psi``. Each family implements this.

        Args:
            log_s: The logarithm of the argument, in float64.
            order: The order of the derivative. Order 0 is ``psi`` itself.

        Returns:
            The logarithm of the absolute value of the derivative.
        """
        raise NotImplementedError

    @override
    def get_mixing(self) -> Mixing:
        # The multiplier is 1, because each normal score has a standard normal marginal distribution.
        return UnitMixing()

    @override
    def compute_latent_log_density(self, values: Tensor) -> Tensor:
        return self.compute_score_log_density(values)

    @override
    def sample_latent(self, shape: torch.Size, observed: Tensor) -> Tensor:
        observed_count = observed.shape[-1]
        observed_log_sum = self.from_scores(observed).logsumexp(-1, keepdim=True) if observed_count else None
        return self.sample_scores(shape, observed_log_sum, observed_count).to(observed.dtype)

    @override
    def apply_radial_map(self, values: Tensor, to_data: bool) -> Tensor:
        # The radius is the 1-norm of -log Phi(z) for white noise, and of psi^-1(u) for the copula.
        sign = -1 if self.rotated else 1
        log_terms = torch.log(-normal_log_survival(-sign * values)) if to_data else self.from_scores(values)
        log_radius = log_terms.logsumexp(-1)
        new_log_radius = match_radius(self, log_radius, values.shape[-1], to_data)
        log_terms = log_terms + (new_log_radius - log_radius).unsqueeze(-1)
        if to_data:
            return self.to_scores(log_terms)
        return sign * invert_normal_log_cdf(-log_terms.exp())

    @override
    def get_radius_densities(self, count: int) -> RadiusDensities:
        def compute_white_noise_log_density(log_radius: Tensor) -> Tensor:
            return count * log_radius - log_radius.clamp_max(300).exp() - math.lgamma(count)

        def compute_copula_log_density(log_radius: Tensor) -> Tensor:
            log_derivative = self.log_derivative(log_radius.unsqueeze(-1), count).squeeze(-1)
            return count * log_radius + log_derivative - math.lgamma(count)

        # The radius is used only as a logarithm, so its range is not limited by overflow.
        max_log_radius = 1e3 * max(self.theta.max().item(), 1)
        return RadiusDensities(compute_white_noise_log_density, compute_copula_log_density, max_log_radius)

    @override
    def extra_repr(self) -> str:
        return super().extra_repr() + (", rotated=True" if self.rotated else "")

    @property
    def _excess_theta(self) -> Tensor:
        """``theta - independence_theta`` in float64, clamped to the interior of its range."""
        excess = self.theta.double() - self.independence_theta
        return excess.clamp(_MIN_EXCESS_THETA, self.max_theta - _MIN_EXCESS_THETA)

    def _from_uniform(self, u: Tensor, name: str) -> Tensor:
        """Validate the argument ``name``, and compute ``log psi^-1(u)`` with any rotation applied."""
        require_real(u, name)
        require_elementwise(
            (u > 0) & (u < 1), u, name, "lie strictly between 0 and 1", "Divide ranks by n + 1."
        )
        log_u = u.double().log()
        log_complement = torch.log1p(-u.double())
        if self.rotated:
            return self._compute_log_inverse(log_complement, log_u)
        return self._compute_log_inverse(log_u, log_complement)

    def _compute_log_inverse(self, log_u: Tensor, log_complement: Tensor) -> Tensor:
        """Compute ``log psi^-1(u)`` from ``log(u)`` and ``log(1 - u)``."""
        raise NotImplementedError

    def _sample_log_frailty(self, observed_log_sum: Tensor, observed_count: int) -> Tensor:
        """Sample ``log W`` from its posterior, once for each entry of ``observed_log_sum``."""
        raise NotImplementedError

    def _compute_tail_dependence(self) -> tuple[Tensor, Tensor]:
        """Compute the ``batch x 1`` lower and upper coefficients of the copula without rotation."""
        zero = torch.zeros_like(self.theta)
        return zero, zero
