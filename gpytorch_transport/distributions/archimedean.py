"""The predictive distribution of new elements of a group that has an Archimedean copula."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, override

import torch
from torch import Tensor

from .._core.validation import require_event_shape, require_finite
from ..numerics.logs import log1m_exp
from ..numerics.roots import invert_cdf
from ..transports import ArchimedeanCopula, Reflected, Warp
from ..transports.copulas.archimedean import MAX_SCORE
from ..transports.copulas.mixing import UnitMixing
from .pointwise import LocationScaleDistribution, warn_unless_finite
from .predictive import cached_with_grad_mode
from .tails import find_divergent_tails, mark_divergent

_STANDARD_NORMAL = UnitMixing()
_MOMENT_NODE_COUNT = 1201
_CHUNK_ENTRIES = 2**20


@dataclass(frozen=True, eq=False)
class ScoreDistribution:
    """The distribution of a new element's normal score, given the observed elements of its group.

    It implements the part of the ``Mixing`` interface that pointwise summaries use.

    Attributes:
        copula: The copula of the group.
        log_inverse_sum: The ``batch x 1`` logarithm of the sum of ``psi^-1`` over the observed elements, or
            None if there are none.
        observed_count: The number of observed elements.
        sign: -1 for the distribution of the negated score, and otherwise 1.
    """

    copula: ArchimedeanCopula
    log_inverse_sum: Tensor | None
    observed_count: int
    sign: int = 1

    def log_survival(self, z: Tensor) -> Tensor:
        """Compute the log probability that the score exceeds ``z``."""
        return self._compute_log_tail_probability(z, is_lower_tail=False)

    def cdf(self, z: Tensor) -> Tensor:
        """Compute the probability that the score is at most ``z``."""
        return self._compute_log_tail_probability(z, is_lower_tail=True).exp()

    def compute_joint_log_density(self, z: Tensor) -> Tensor:
        """Compute the joint log density of the scores in the last dimension of ``z``."""
        return self.copula.compute_score_log_density(self.sign * z, self.log_inverse_sum, self.observed_count)

    def log_density(self, z: Tensor) -> Tensor:
        """Compute the marginal log density of each score in ``z``."""
        log_inverse = self.copula.from_scores(self.sign * z)
        posterior_term = self.copula.compute_posterior_log_derivative(
            log_inverse, self.log_inverse_sum, self.observed_count, 1
        )
        log_density_ratio = posterior_term - self.copula.log_derivative(log_inverse, 1)
        return log_density_ratio.to(z.dtype) + _STANDARD_NORMAL.log_density(z.square(), 1)

    def quantile(self, p: Tensor) -> Tensor:
        """Compute the quantiles of the score at levels ``0 < p < 1``."""
        if self.log_inverse_sum is None:
            return _STANDARD_NORMAL.quantile(p)
        p, log_inverse_sum = torch.broadcast_tensors(p, self.log_inverse_sum)
        # invert_cdf differentiates the root only if the bracket has a graph, which this product gives it.
        lower = 0 * log_inverse_sum - MAX_SCORE
        return invert_cdf(self.cdf, self.log_density, p, lower, -lower, torch.zeros_like(p))

    def sample(self, shape: torch.Size) -> Tensor:
        """Draw scores of this shape, jointly along the last dimension."""
        return self.sign * self.copula.sample_scores(shape, self.log_inverse_sum, self.observed_count)

    def tail_index(self, like: Tensor) -> Tensor:
        """Return a normal's tail index, because conditioning makes no tail heavier than the marginal's."""
        return _STANDARD_NORMAL.tail_index(like)

    def require_declared_tail(self, is_uncertain: Tensor, quantity_name: str) -> None:
        """Do nothing, because the tail index is known."""

    def _compute_log_tail_probability(self, z: Tensor, is_lower_tail: bool) -> Tensor:
        log_inverse = self.copula.from_scores(self.sign * z)
        log_cdf = self.copula.compute_posterior_log_derivative(
            log_inverse, self.log_inverse_sum, self.observed_count, 0
        )
        log_cdf = log_cdf.clamp_max(-1e-300)
        # That is the cdf of the unrotated copula. Negation and rotation each swap the two tails.
        keeps_tails = (self.sign > 0) != self.copula.rotated
        log_probability = log_cdf if is_lower_tail == keeps_tails else log1m_exp(log_cdf)
        return log_probability.to(z.dtype)


class ArchimedeanDistribution(LocationScaleDistribution):
    """The distribution of ``warp.to_data(loc + scale * z)``, for normal scores with an Archimedean copula.

    It has the summaries of :class:`~gpytorch_transport.TransportDistribution`, but does not support indexing,
    the covariance matrix or base samples.

    Args:
        loc: The ``batch x n`` marginal means, in latent units.
        scale: The marginal standard deviations in latent units, which broadcast against ``loc``.
        warp: The map between data and latent units.
        scores: The distribution of ``z``, given the observed elements of the group.
    """

    def __init__(self, loc: Tensor, scale: Tensor, warp: Warp, scores: ScoreDistribution) -> None:
        shape_template = loc if scores.log_inverse_sum is None else scores.log_inverse_sum
        super().__init__(loc, scale, warp, loc.shape[-1:], scores.copula.theta, shape_template)
        self.scores = scores

    @property
    def median(self) -> Tensor:
        """The median in data units, of shape ``batch x n``."""
        return self.icdf(0.5)

    @property
    def mean(self) -> Tensor:
        """The mean in data units, of shape ``batch x n``. It warns if an entry is not finite."""
        return warn_unless_finite(self._moments[0], "mean")

    @property
    def variance(self) -> Tensor:
        """The variance in squared data units, of shape ``batch x n``. It warns if an entry is not finite."""
        return warn_unless_finite(self._moments[1], "variance")

    @property
    def point_mixing(self) -> Any:
        """The distribution of the scores, which substitutes for a ``Mixing`` in pointwise summaries."""
        return self.scores

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the joint log density.

        Args:
            value: Values in data units, of shape ``... x n``.

        Returns:
            Log densities, of the shape to which ``...`` and ``batch`` broadcast. They are ``-inf`` where a
            value is outside the support.

        Raises:
            ValueError: If ``value`` is not finite, or its last dimension does not have size ``n``.
        """
        require_finite(value, "value")
        require_event_shape(value, "value", self._event_shape)
        latent, log_derivative, is_inside = self._convert_to_latent(self._convert_value(value))
        log_density = self.scores.compute_joint_log_density((latent - self._loc) / self._scale)
        log_jacobian = (log_derivative - self._scale.log()).sum(-1)
        return torch.where(is_inside.all(-1), log_density + log_jacobian, -math.inf)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw exact joint samples, which are differentiable in the marginals but not in the copula.

        Args:
            sample_shape: The leading dimensions of the result.

        Returns:
            Samples in data units, of shape ``sample_shape x batch x n``.

        Raises:
            MemoryError: If the samples cannot fit in memory.
        """
        self._require_sample_memory(sample_shape)
        z = self.scores.sample(torch.Size(sample_shape) + self._loc.shape).to(self._loc.dtype)
        return self.warp.to_observed(torch.addcmul(self._loc, self._scale, z))

    @override
    def rescale(self, factor: float, shift: float) -> ArchimedeanDistribution:
        return ArchimedeanDistribution(self._loc, self._scale, self._rescale_warp(factor, shift), self.scores)

    @override
    def _compute_standard_log_density(self, z: Tensor) -> Tensor:
        return self.scores.log_density(z)

    @override
    def _negate_marginals(self) -> ArchimedeanDistribution:
        scores = replace(self.scores, sign=-self.scores.sign)
        return ArchimedeanDistribution(-self._loc, self._scale, Reflected(self.warp), scores)

    @cached_with_grad_mode
    def _moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance, by quadrature in float64."""
        loc = self._loc.double()
        scale = self._scale.double()
        nodes, weights, median_score = self._build_quadrature_rule(loc)
        median = self.warp.to_observed(loc + scale * median_score)
        # Both moments are taken about the median.
        first_moment = loc.new_zeros(())
        second_moment = loc.new_zeros(())
        chunk_size = max(_CHUNK_ENTRIES // max(loc.numel(), 1), 1)
        for chunk_nodes, chunk_weights in zip(
            nodes.split(chunk_size), weights.split(chunk_size), strict=True
        ):
            residuals = self.warp.to_observed(loc + scale * chunk_nodes) - median
            first_moment = first_moment + (chunk_weights * residuals).sum(0)
            second_moment = second_moment + (chunk_weights.sqrt() * residuals).square().sum(0)
        divergent_tails = find_divergent_tails(self.warp.growth(loc), _STANDARD_NORMAL, 2)
        mean = mark_divergent(median + first_moment, *divergent_tails)
        variance = torch.where(mean.isfinite(), second_moment - first_moment**2, mean.abs())
        return mean.to(self._loc.dtype), variance.to(self._loc.dtype)

    def _build_quadrature_rule(self, loc: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return nodes and weights for the score along a new first dimension, and the median score.

        All points have the same score distribution, whose density is expensive, so they share the nodes.
        """
        node_shape = (-1, *[1] * loc.dim())
        with torch.no_grad():
            quartile_levels = loc.new_tensor([0.25, 0.5, 0.75]).view(node_shape)
            lower_quartile, median, upper_quartile = self.scores.quantile(quartile_levels)
            interquartile_range = upper_quartile - lower_quartile
            t_min = torch.asinh((-MAX_SCORE - median) / interquartile_range)
            t_max = torch.asinh((MAX_SCORE - median) / interquartile_range)
            fractions = torch.linspace(0, 1, _MOMENT_NODE_COUNT, dtype=loc.dtype, device=loc.device)
            t = torch.lerp(t_min, t_max, fractions.view(node_shape))
            nodes = median + interquartile_range * t.sinh()
        weights = (self.scores.log_density(nodes) + t.cosh().log()).softmax(0)
        return torch.where(weights > 1e-200, nodes, median), weights, median
