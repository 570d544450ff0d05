"""The posterior of a variance multiplier with an arbitrary prior, computed by quadrature."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import torch
from torch import Tensor

from ...numerics.peaks import find_peak_nodes
from ...numerics.roots import invert_cdf
from ...numerics.special import normal_cdf, normal_log_survival
from .mixing import Mixing
from .multiplier_prior import MultiplierPrior

# A finite substitute for log(0), which keeps NaN out of sums and gradients.
_LOG_ZERO = -1e300
_NODE_COUNT = 96
_SAMPLING_NODE_COUNT = 1024
# Above this tail index, the far tail does not contribute to a moment, so its density needs no separate nodes.
_LIGHT_TAIL_INDEX = 30.0


@dataclass(frozen=True, eq=False)
class QuadratureMixing(Mixing):
    """A prior of ``v``, conditioned on ``count`` coordinates. Each integral has nodes around its own mode.

    Attributes:
        prior: The prior of ``v``.
        quadratic: The sum of the squares of the observed coordinates, with the batch shape.
        count: The number of observed coordinates.
        prior_indices: For each entry of ``quadratic``, its index in the flattened batch of ``prior``. If it
            is None, the two batches are broadcast.
    """

    prior: MultiplierPrior
    quadratic: Tensor
    count: int = 0
    prior_indices: Tensor | None = None

    @property
    def is_tail_declared(self) -> bool:  # type: ignore[override]
        """Whether the tail index of the prior is exact."""
        return self.prior.is_tail_exact

    @property
    def log_normalizer(self) -> Tensor:
        """The logarithm of the prior expectation of ``v^(-count / 2) exp(-quadratic / (2 v))``."""
        if not self.count:
            return self.quadratic.new_zeros(())
        return self._normalizer_terms[1].logsumexp((0, -1))

    @override
    def map(self, function: Callable[[Tensor], Tensor]) -> Mixing:
        prior_indices = None
        if self.prior.batch_shape.numel() != 1:
            prior_indices = function(self._expand_prior_indices())
        return replace(self, quadratic=function(self.quadratic), prior_indices=prior_indices)

    @override
    def get_batch_template(self, like: Tensor) -> Tensor:
        return self.quadratic.to(like.dtype)

    @override
    def log_density(self, quadratic: Tensor, count: int) -> Tensor:
        log_ratio = self.condition(quadratic, count).log_normalizer - self.log_normalizer
        return (log_ratio - count / 2 * math.log(2 * math.pi)).to(quadratic.dtype)

    @override
    def condition(self, quadratic: Tensor, count: int) -> QuadratureMixing:
        total_quadratic = self.quadratic.to(quadratic.device) + quadratic.double()
        return replace(self, quadratic=total_quadratic, count=self.count + count)

    @override
    def cdf(self, z: Tensor) -> Tensor:
        log_tail = self._compute_log_tail(z)
        return torch.where(z < 0, log_tail.exp(), -log_tail.expm1())

    @override
    def log_survival(self, z: Tensor) -> Tensor:
        log_tail = self._compute_log_tail(z)
        return torch.where(z < 0, torch.log1p(-log_tail.exp()), log_tail)

    @override
    def quantile(self, p: Tensor) -> Tensor:
        # By symmetry, only the lower tail is searched.
        tail, scale = torch.broadcast_tensors(torch.minimum(p, 1 - p).double(), self._scale)
        # The zero term makes lower require a gradient if the cdf does, so invert_cdf differentiates the root.
        lower = -1e100 * scale + 0 * self.cdf(scale)
        upper = -1e-30 * scale
        start = torch.special.ndtri(tail) * scale
        z = invert_cdf(self.cdf, lambda z: self.log_density(z * z, 1), tail, lower, upper, start)
        return torch.where(p > 0.5, -z, z).to(p.dtype)

    @override
    def mean(self, like: Tensor) -> Tensor:
        is_finite = self.tail_index(like) > 2
        self.require_declared_tail(~is_finite, "The variance")
        _, log_terms = self._compute_terms(self.quadratic, lambda log_v: log_v)
        log_mean = log_terms.logsumexp((0, -1)) - self.log_normalizer
        finite_mean = torch.where(is_finite, log_mean, 0.0).exp()
        return torch.where(is_finite, finite_mean, math.inf).to(like.dtype)

    @override
    def rsample(self, shape: torch.Size, like: Tensor) -> Tensor:
        return self.from_normal(torch.randn(shape, dtype=like.dtype, device=like.device))

    @override
    def from_normal(self, z: Tensor) -> Tensor:
        """Interpolate a table of the cdf of ``v``, with an error of about 1e-5."""
        quadratic = self.quadratic.to(z.device)
        log_v, log_terms = _flatten_terms(self._compute_terms(quadratic, node_count=_SAMPLING_NODE_COUNT))
        log_v, order = log_v.sort(-1)
        weights = log_terms.gather(-1, order).softmax(-1)
        table_size = weights.shape[-1]

        # The tables of all batch elements are offset and concatenated, so one search serves any shape of z.
        batch_index = torch.arange(quadratic.numel(), device=z.device).view(quadratic.shape)
        table_levels = (weights.cumsum(-1) - weights / 2 + 2 * batch_index.unsqueeze(-1)).flatten()
        table_log_v = log_v.flatten()
        level = normal_cdf(z.double()) + 2 * batch_index
        table_start = batch_index * table_size
        right = torch.searchsorted(table_levels, level.contiguous())
        right = right.clamp(table_start + 1, table_start + table_size - 1)
        left = right - 1
        fraction = (level - table_levels[left]) / (table_levels[right] - table_levels[left]).clamp_min(1e-100)
        return torch.lerp(table_log_v[left], table_log_v[right], fraction.clamp(0, 1)).exp().to(z.dtype)

    @override
    def tail_index(self, like: Tensor) -> Tensor:
        prior_tail_index = torch.as_tensor(self.prior.tail_index, dtype=torch.float64, device=like.device)
        if self.prior_indices is not None:
            prior_tail_index = prior_tail_index.expand(self.prior.batch_shape).flatten()[self.prior_indices]
        if prior_tail_index.numel() == 1:
            prior_tail_index = prior_tail_index.reshape(())
        return 2 * prior_tail_index + self.count

    # The quadrature coordinate is that of a Student-t distribution whose tails are at least as heavy.
    @override
    def to_quadrature_coordinate(self, z: Tensor) -> Tensor:
        rate = self.get_quadrature_rate(z)
        return torch.asinh(z * rate / self._scale) / rate

    @override
    def from_quadrature_coordinate(self, coordinate: Tensor) -> tuple[Tensor, Tensor]:
        rate = self.get_quadrature_rate(coordinate)
        angle = coordinate * rate
        z = self._scale * angle.sinh() / rate
        if self.count < _LIGHT_TAIL_INDEX:
            log_density = self.log_density(z * z, 1)
        else:
            # The nodes of the normalizer give a finite mixture of normal densities.
            log_v, log_terms = _flatten_terms(self._normalizer_terms)
            normal_exponents = (log_v + math.log(2 * math.pi) + (z * z)[..., None] * (-log_v).exp()) / 2
            log_density = (log_terms.log_softmax(-1) - normal_exponents).clamp_min(_LOG_ZERO).logsumexp(-1)
        return z, log_density + torch.log(self._scale * angle.cosh())

    @override
    def get_quadrature_rate(self, like: Tensor) -> Tensor:
        return self.tail_index(like).detach().clamp(1.0, _LIGHT_TAIL_INDEX).rsqrt()

    @property
    def _normalizer_terms(self) -> tuple[Tensor, Tensor]:
        """The quadrature terms of the normalizer. They are cached only if gradients are disabled."""
        if torch.is_grad_enabled():
            return self._compute_terms(self.quadratic)
        return self._cached_normalizer_terms

    @cached_property
    def _cached_normalizer_terms(self) -> tuple[Tensor, Tensor]:
        return self._compute_terms(self.quadratic)

    @cached_property
    @torch.no_grad()
    def _scale(self) -> Tensor:
        """The geometric mean of ``sqrt(v)``."""
        log_v, log_terms = _flatten_terms(self._normalizer_terms)
        return torch.exp((log_v * log_terms.softmax(-1)).sum(-1) / 2)

    def _expand_prior_indices(self) -> Tensor:
        """Return the index in the flattened batch of the prior for each entry of ``quadratic``."""
        indices = self.prior_indices
        if indices is None:
            batch_shape = self.prior.batch_shape
            indices = torch.arange(batch_shape.numel(), device=self.quadratic.device).view(batch_shape)
        return indices.expand(self.quadratic.shape)

    def _compute_log_tail(self, z: Tensor) -> Tensor:
        """Compute the log probability that one coordinate exceeds ``|z|``."""
        abs_z = torch.where(z < 0, -z, z).double()  # Unlike abs, this has a derivative of 1 at 0.
        quadratic = torch.broadcast_tensors(self.quadratic.to(z.device), abs_z)[0]

        def compute_conditional_log_tail(log_v: Tensor) -> Tensor:
            return normal_log_survival((abs_z.unsqueeze(-1) * torch.exp(-log_v / 2)).clamp_max(1e150))

        _, log_terms = self._compute_terms(quadratic, compute_conditional_log_tail)
        return (log_terms.logsumexp((0, -1)) - self.log_normalizer).to(z.dtype)

    def _compute_terms(
        self,
        quadratic: Tensor,
        log_factor: Callable[[Tensor], Tensor] | None = None,
        node_count: int = _NODE_COUNT,
    ) -> tuple[Tensor, Tensor]:
        """Compute the quadrature terms of an integral over the unnormalized posterior of ``v``.

        Args:
            quadratic: The attribute of that name, broadcast to the shape of the integrals.
            log_factor: Maps ``log v`` to the logarithm of the function to integrate. The default is 0.
            node_count: The number of nodes for each mixture component.

        Returns:
            ``log v`` at the nodes and the logarithm of each term, as ``node_count x ... x components``.
        """
        half_quadratic = quadratic.unsqueeze(-1) / 2

        def evaluate_integrand(u: Tensor) -> tuple[Tensor, Tensor]:
            log_v, log_value = self._evaluate_prior(u)
            if self.count:
                log_value = log_value - self.count / 2 * log_v - half_quadratic * torch.exp(-log_v)
            if log_factor is not None:
                log_value = log_value + log_factor(log_v)
            # The densities of torch.distributions overflow in the far tails.
            return log_v, log_value.nan_to_num(_LOG_ZERO, _LOG_ZERO, _LOG_ZERO)

        initial_mode = (2 * half_quadratic / max(self.count, 1)).detach().log().nan_to_num(neginf=0.0)
        initial_mode = initial_mode.expand(*quadratic.shape, self.prior.component_count)
        nodes, log_weights = find_peak_nodes(lambda u: evaluate_integrand(u)[1], initial_mode, node_count)
        log_v, log_value = evaluate_integrand(nodes)
        return log_v, log_value + log_weights

    def _evaluate_prior(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Compute ``log v`` and the prior log density of ``u``, for the batch element of each entry."""
        batch_shape = self.prior.batch_shape
        if self.prior_indices is None and batch_shape.numel() > 1:
            return self.prior.evaluate_density(u)
        # A distribution cannot be reshaped, so its whole batch is evaluated for each entry and then indexed.
        leading_shape = u.shape[:-1]
        log_v, log_density = self.prior.evaluate_density(u.view(*leading_shape, *[1] * len(batch_shape), -1))
        log_v = log_v.reshape(*leading_shape, batch_shape.numel(), -1)
        log_density = log_density.reshape(*leading_shape, batch_shape.numel(), -1)
        if self.prior_indices is not None:
            index = self.prior_indices[..., None, None].expand(*leading_shape, 1, u.shape[-1])
            log_v = log_v.gather(-2, index)
            log_density = log_density.gather(-2, index)
        return log_v.squeeze(-2), log_density.squeeze(-2)


def _flatten_terms(terms: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Reshape both tensors from ``nodes x ... x components`` to ``... x (components * nodes)``."""
    log_v, log_terms = terms
    return log_v.movedim(0, -1).flatten(-2), log_terms.movedim(0, -1).flatten(-2)
