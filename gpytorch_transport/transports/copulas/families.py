"""Five Archimedean families. Their formulas use logarithms throughout, and have no terms that cancel."""

import math
from typing import override

import numpy as np
import torch
from torch import Tensor

from ..._core.hyperparameters import Hyperparameter
from ...numerics import logs, triangles
from ...numerics.special import log_gamma_ratio
from .archimedean import ArchimedeanCopula
from .polynomial import IntegerFrailtyFamily, PolynomialFamily

_MAX_PROPOSALS_PER_ROUND = 2**20


class Clayton(ArchimedeanCopula):
    """The Clayton copula, which has lower tail dependence: low values occur together.

    Its generator is ``psi(s) = (1 + s)^(-1 / theta)``.

    Args:
        theta: The initial strength of the dependence, which is learned and at least 0. The default is 1.
        rotated: Whether this is the copula of ``1 - U``, which swaps the two tails.
        theta_prior: A prior on ``theta``.
        theta_constraint: A constraint on ``theta``. The default is ``GreaterThan(0)``.
        batch_shape: The batch shape of ``theta``. Its initial value is a number or has this shape.

    Examples:
        >>> from gpytorch_transport.transports import Clayton
        >>> [round(value.item(), 4) for value in Clayton(theta=1.0).tail_dependence()]
        [0.5, 0.0]
        >>> tuple(Clayton().sample([100, 4]).shape)
        (100, 4)
    """

    theta = Hyperparameter(1.0, at_least=0)

    @override
    def log_derivative(self, log_s: Tensor, order: int) -> Tensor:
        gamma_shape = 1 / self._excess_theta
        return log_gamma_ratio(gamma_shape, order) - (order + gamma_shape) * logs.log1p_exp(log_s)

    @override
    def _compute_log_inverse(self, log_u: Tensor, log_complement: Tensor) -> Tensor:
        # psi^-1(u) = expm1(exponent), where exponent = -theta log(u).
        log_exponent = self._excess_theta.log() + torch.log(-log_u)
        return log_exponent.exp() + logs.log_exponential_cdf(log_exponent)

    @override
    def _sample_log_frailty(self, observed_log_sum: Tensor, observed_count: int) -> Tensor:
        gamma_shape = (observed_count + 1 / self._excess_theta).expand_as(observed_log_sum)
        return logs.sample_log_gamma(gamma_shape) - logs.log1p_exp(observed_log_sum)

    @override
    def _compute_tail_dependence(self) -> tuple[Tensor, Tensor]:
        return 2 ** (-1 / self._excess_theta), torch.zeros_like(self.theta)


class Gumbel(PolynomialFamily):
    """The Gumbel copula, which has upper tail dependence: high values occur together.

    Its generator is ``psi(s) = exp(-s^(1 / theta))``. Each new value of ``theta`` takes time that is
    quadratic in the size of a group.

    Args:
        theta: The initial strength of the dependence, which is learned and at least 1. The default is 1.5.
        rotated: Whether this is the copula of ``1 - U``, which swaps the two tails.
        theta_prior: A prior on ``theta``.
        theta_constraint: A constraint on ``theta``. The default is ``GreaterThan(1)``.
        batch_shape: The batch shape of ``theta``. Its initial value is a number or has this shape.

    Examples:
        >>> from gpytorch_transport.transports import Gumbel
        >>> [round(value.item(), 4) for value in Gumbel(theta=2.0).tail_dependence()]
        [0.0, 0.5858]
    """

    independence_theta = 1.0
    theta = Hyperparameter(1.5, at_least=1)

    @override
    def _compute_log_generator(self, log_s: Tensor) -> Tensor:
        return -torch.exp((log_s / (1 + self._excess_theta)).clamp_max(300))

    @override
    def _compute_log_factor_and_argument(self, log_s: Tensor, order: int) -> tuple[Tensor, Tensor]:
        log_factor = self._compute_log_generator(log_s) - order * log_s
        excess = self._excess_theta
        return log_factor, log_s / (1 + excess) - excess.log1p()

    @override
    def _compute_log_coefficients(self, order: int) -> Tensor:
        excess = self._excess_theta
        tau = (excess / (1 + excess)).unsqueeze(-1)
        rows = [triangles.compute_log_gumbel_coefficients(order, value) for value in tau.flatten().tolist()]
        values, derivatives = tau.new_tensor(np.array(rows)).movedim(1, 0).reshape(2, *tau.shape[:-1], order)
        # The second term is zero, and supplies the gradient that NumPy computed.
        return values + derivatives * (tau - tau.detach())

    @override
    def _compute_log_inverse(self, log_u: Tensor, log_complement: Tensor) -> Tensor:
        return (1 + self._excess_theta) * torch.log(-log_u)

    @override
    def _sample_log_frailty(self, observed_log_sum: Tensor, observed_count: int) -> Tensor:
        # The frailty times the observed sum is a gamma variable plus an exponentially tilted stable one.
        k, _ = self._sample_exponent(observed_log_sum, observed_count)
        excess = self._excess_theta.expand_as(observed_log_sum)
        log_gamma = logs.sample_log_gamma(observed_count - k + k * excess / (1 + excess))
        stable = _sample_tilted_stable(observed_log_sum.flatten(), excess.flatten())
        return torch.logaddexp(log_gamma, stable.view_as(observed_log_sum).log()) - observed_log_sum

    @override
    def _compute_tail_dependence(self) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(self.theta), _compute_upper_tail_dependence(self._excess_theta)


class Frank(IntegerFrailtyFamily):
    """The Frank copula, which has no tail dependence.

    Its generator is ``psi(s) = -log(1 - (1 - exp(-theta)) exp(-s)) / theta``.

    Args:
        theta: The initial strength of the dependence, which is learned and at least 0. The default is 3.
        rotated: Whether this is the copula of ``1 - U``, which swaps the two tails.
        theta_prior: A prior on ``theta``.
        theta_constraint: A constraint on ``theta``. The default is ``GreaterThan(0)``.
        batch_shape: The batch shape of ``theta``. Its initial value is a number or has this shape.
    """

    theta = Hyperparameter(3.0, at_least=0)

    @override
    def _compute_log_max_z(self) -> tuple[Tensor, Tensor]:
        return logs.log1m_exp(-self._excess_theta), -self._excess_theta

    @override
    def _compute_log_generator(self, log_s: Tensor) -> Tensor:
        return self._compute_cloglog_z(log_s) - self._excess_theta.log()

    @override
    def _compute_log_factor(self, log_complement: Tensor) -> Tensor:
        return -self._excess_theta.log()

    @override
    def _compute_gamma_shape(self, k: Tensor, excess: Tensor) -> Tensor:
        return k

    @override
    def _compute_log_inverse(self, log_u: Tensor, log_complement: Tensor) -> Tensor:
        # psi^-1(u) = log1p(exp(-theta u) (1 - exp(-theta (1 - u))) / (1 - exp(-theta u))).
        theta = self._excess_theta
        log_numerator = logs.log_exponential_cdf(theta.log() + log_complement)
        log_denominator = logs.log_exponential_cdf(theta.log() + log_u)
        return logs.log_log1p_exp(log_numerator - log_denominator - theta * log_u.exp())


class Joe(IntegerFrailtyFamily):
    """The Joe copula, which has upper tail dependence: high values occur together.

    Its generator is ``psi(s) = 1 - (1 - exp(-s))^(1 / theta)``.

    Args:
        theta: The initial strength of the dependence, which is learned and at least 1. The default is 1.5.
        rotated: Whether this is the copula of ``1 - U``, which swaps the two tails.
        theta_prior: A prior on ``theta``.
        theta_constraint: A constraint on ``theta``. The default is ``GreaterThan(1)``.
        batch_shape: The batch shape of ``theta``. Its initial value is a number or has this shape.
    """

    independence_theta = 1.0
    theta = Hyperparameter(1.5, at_least=1)

    @override
    def _compute_log_max_z(self) -> tuple[Tensor, Tensor]:
        zero = torch.zeros_like(self._excess_theta)
        return zero, zero - math.inf

    @override
    def _compute_log_generator(self, log_s: Tensor) -> Tensor:
        return logs.log_exponential_cdf(self._compute_cloglog_z(log_s) - self._excess_theta.log1p())

    @override
    def _compute_log_factor(self, log_complement: Tensor) -> Tensor:
        excess = self._excess_theta
        return log_complement / (1 + excess) - excess.log1p() - torch.lgamma(excess / (1 + excess))

    @override
    def _compute_gamma_shape(self, k: Tensor, excess: Tensor) -> Tensor:
        return k - 1 + excess / (1 + excess)

    @override
    def _compute_log_inverse(self, log_u: Tensor, log_complement: Tensor) -> Tensor:
        return logs.log_exponential_quantile((1 + self._excess_theta) * log_complement)

    @override
    def _compute_tail_dependence(self) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(self.theta), _compute_upper_tail_dependence(self._excess_theta)


class AliMikhailHaq(IntegerFrailtyFamily):
    """The Ali-Mikhail-Haq copula, which has weak dependence and no tail dependence.

    Its generator is ``psi(s) = (1 - theta) / (exp(s) - theta)``.

    Args:
        theta: The initial strength of the dependence, which is learned, at least 0 and less than 1. The
            default is 0.5.
        rotated: Whether this is the copula of ``1 - U``, which swaps the two tails.
        theta_prior: A prior on ``theta``.
        theta_constraint: A constraint on ``theta``. The default is ``Interval(0, 1)``.
        batch_shape: The batch shape of ``theta``. Its initial value is a number or has this shape.
    """

    max_theta = 1.0
    theta = Hyperparameter(0.5, at_least=0)

    @override
    def _compute_log_max_z(self) -> tuple[Tensor, Tensor]:
        return self._excess_theta.log(), torch.log1p(-self._excess_theta)

    @override
    def _compute_log_generator(self, log_s: Tensor) -> Tensor:
        _, log_complement = self._compute_log_z(log_s)
        return torch.log1p(-self._excess_theta) - log_s.exp() - log_complement

    @override
    def _compute_log_factor(self, log_complement: Tensor) -> Tensor:
        return torch.log1p(-self._excess_theta) - self._excess_theta.log() - log_complement

    @override
    def _compute_gamma_shape(self, k: Tensor, excess: Tensor) -> Tensor:
        return k + 1

    @override
    def _compute_log_inverse(self, log_u: Tensor, log_complement: Tensor) -> Tensor:
        return logs.log_log1p_exp(torch.log1p(-self._excess_theta) + log_complement - log_u)


def _compute_upper_tail_dependence(excess: Tensor) -> Tensor:
    """Compute the upper coefficient of the Gumbel and Joe copulas, where ``excess`` is ``theta - 1``."""
    return 2 - 2 ** (1 / (1 + excess))


def _sample_tilted_stable(log_s: Tensor, excess: Tensor) -> Tensor:
    """Sample ``s`` times a positive stable variable of index ``1 / theta``, tilted by ``exp(-s x)``.

    Direct rejection sampling is slow for a large ``s``. So each sample is a sum of independent summands,
    which are small enough to be accepted with high probability.

    Args:
        log_s: A vector of ``log s``.
        excess: A vector of ``theta - 1``.

    Returns:
        One sample for each entry.
    """
    summand_counts = torch.exp(log_s / (1 + excess)).ceil().clamp_min(1)
    total = torch.zeros_like(log_s)
    remaining_counts = summand_counts.long()
    while remaining_counts.any():
        max_count = max(_MAX_PROPOSALS_PER_ROUND // len(remaining_counts), 1)
        sample_index = torch.repeat_interleave(remaining_counts.clamp_max(max_count))
        proposal_excess = excess[sample_index]
        theta = 1 + proposal_excess

        # This is Kanter's representation of a positive stable variable.
        angle = math.pi * (1 - torch.rand_like(theta))
        log_exponential = torch.empty_like(theta).exponential_().log()
        log_ratio = torch.sin(angle * proposal_excess / theta).log() - log_exponential
        log_denominator = theta * torch.log(angle.sin() * summand_counts[sample_index])
        log_summand = torch.sin(angle / theta).log() - log_denominator + proposal_excess * log_ratio

        proposal = torch.exp(log_summand + log_s[sample_index])
        is_accepted = proposal < torch.empty_like(theta).exponential_()
        accepted_index = sample_index[is_accepted]
        total.index_add_(0, accepted_index, proposal[is_accepted])
        remaining_counts = remaining_counts - torch.bincount(accepted_index, minlength=len(remaining_counts))
    return total
