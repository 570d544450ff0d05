"""Sample a posterior over ``point_count x element_count x size`` points."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .optimizers import gather_points

#: Maps points to their ``point_count x element_count`` log densities, which need not be normalized.
LogDensity = Callable[[Tensor], Tensor]

_MAX_TEMPERING_STAGES = 40
# The finite replacement for a log density of minus infinity, which avoids NaN in differences.
_MIN_LOG_DENSITY = -1e12
# The size of the Metropolis steps is adapted toward this acceptance rate.
_TARGET_ACCEPTANCE_RATE = 0.35


class ProposalDistribution(Protocol):
    """A distribution over points that can be sampled and evaluated."""

    def sample(self, point_count: int) -> Tensor:
        """Sample ``point_count`` points."""

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the ``point_count x element_count`` normalized log densities of ``points``."""


class WeightedSamples(NamedTuple):
    """The result of a sampler.

    Attributes:
        points: The samples.
        log_weights: Their ``point_count x element_count`` log weights, normalized over the points.
        log_evidence: For each independent batch element, an estimate of the log integral of the target.
    """

    points: Tensor
    log_weights: Tensor
    log_evidence: Tensor


class LaplaceApproximation:
    """The normal distribution with mean ``mode`` and covariance ``root @ root.mT``."""

    def __init__(self, mode: Tensor, root: Tensor, generator: torch.Generator) -> None:
        self._mode = mode
        self._root = root
        self._generator = generator

    def sample(self, point_count: int) -> Tensor:
        """Sample ``point_count`` points in antithetic pairs."""
        shape = (math.ceil(point_count / 2), *self._mode.shape[1:], 1)
        noise = torch.randn(shape, dtype=torch.float64, generator=self._generator, device="cpu")
        offsets = (self._root @ noise).squeeze(-1)
        return self._mode + torch.stack([offsets, -offsets], dim=1).flatten(0, 1)[:point_count]

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the ``point_count x element_count`` log densities of ``points``."""
        whitened = torch.linalg.solve(self._root, (points - self._mode).movedim(0, -1)).movedim(-1, 0)
        return -(whitened.square() + math.log(2 * math.pi)).sum(-1) / 2 - self._root.slogdet().logabsdet


def run_importance_sampling(
    target: LogDensity, proposal: ProposalDistribution, point_count: int
) -> WeightedSamples:
    """Sample ``proposal``, and temper the weights until the effective sample size is half the samples."""
    points = proposal.sample(point_count)
    log_ratios = target(points) - proposal.log_prob(points)
    log_evidence = log_ratios.logsumexp(0) - math.log(point_count)
    _, log_weights = _temper_weights(log_ratios, torch.ones_like(log_evidence))
    return WeightedSamples(points, log_weights.log_softmax(0), log_evidence)


def run_tempered_smc(
    target: LogDensity,
    proposal: ProposalDistribution,
    point_count: int,
    steps_per_stage: int,
    generator: torch.Generator,
    on_stage: Callable[[float], None],
) -> WeightedSamples:
    """Sample ``target`` by tempered sequential Monte Carlo.

    Each stage samples ``proposal ** (1 - power) * target ** power``, and ``power`` increases from 0 to 1.

    Args:
        target: The log posterior density.
        proposal: The distribution of the initial particles.
        point_count: The number of particles.
        steps_per_stage: The number of Metropolis steps after each resampling.
        generator: The source of the random numbers for resampling and the Metropolis steps.
        on_stage: Called after each stage with the lowest ``power`` among the independent batch elements.

    Returns:
        The particles, with equal weights.
    """
    points = proposal.sample(point_count)
    element_count = points.shape[1]
    log_densities = _evaluate_log_densities(target, proposal, points)
    remaining_power = log_densities.new_ones(element_count)
    log_evidence = log_densities.new_zeros(element_count)
    step_scale = 1.0
    for stage in range(_MAX_TEMPERING_STAGES):
        log_ratios = log_densities[..., 1] - log_densities[..., 0]
        is_last = stage == _MAX_TEMPERING_STAGES - 1
        power_increment, log_weights = _temper_weights(log_ratios, remaining_power, use_max_power=is_last)
        remaining_power = remaining_power - power_increment
        log_evidence = log_evidence + log_weights.logsumexp(0) - math.log(point_count)
        index = _resample_indices(log_weights, point_count, generator)
        points = gather_points(points, index)
        log_densities = gather_points(log_densities, index)
        powers = torch.stack([remaining_power, 1 - remaining_power], dim=-1)
        for _ in range(steps_per_stage):
            candidates = _propose_moves(points, step_scale, generator)
            candidate_log_densities = _evaluate_log_densities(target, proposal, candidates)
            log_acceptance = ((candidate_log_densities - log_densities) * powers).sum(-1, keepdim=True)
            is_accepted = _sample_uniform(log_acceptance.shape, generator).log() < log_acceptance
            points = torch.where(is_accepted, candidates, points)
            log_densities = torch.where(is_accepted, candidate_log_densities, log_densities)
            step_scale *= math.exp(is_accepted.double().mean().item() - _TARGET_ACCEPTANCE_RATE)
        on_stage(1 - remaining_power.max().item())
        if not remaining_power.any():
            break
    equal_log_weights = torch.full_like(log_densities[..., 0], -math.log(point_count))
    return WeightedSamples(points, equal_log_weights, log_evidence)


def _evaluate_log_densities(target: LogDensity, proposal: ProposalDistribution, points: Tensor) -> Tensor:
    """Stack the log densities of ``proposal`` and ``target`` in a last dimension of size 2.

    Outside the support of ``proposal``, ``target`` is not evaluated and counts as zero density.
    """
    proposal_values = proposal.log_prob(points)
    target_values = torch.full_like(proposal_values, -math.inf)
    is_in_support = proposal_values.isfinite().any(-1)
    if is_in_support.any():
        target_values[is_in_support] = target(points[is_in_support])
    target_values = target_values.masked_fill(proposal_values.isinf(), -math.inf)
    return torch.stack([proposal_values, target_values], dim=-1).clamp_min(_MIN_LOG_DENSITY)


def _propose_moves(points: Tensor, step_scale: float, generator: torch.Generator) -> Tensor:
    """Propose a differential evolution move for each particle.

    The move is along the difference of two random particles. If they are in the same mode, that difference
    has the mode's scale and orientation, and otherwise it leads from one mode to the other. Only a random
    subset of the coordinates moves, so that one narrow coordinate does not cause rejections for all others.
    """
    point_count, element_count, _ = points.shape
    scalar_shape = (point_count, element_count, 1)
    first = points[torch.randperm(point_count, generator=generator, device="cpu")]
    second = points[torch.randperm(point_count, generator=generator, device="cpu")]

    scores = _sample_uniform(points.shape, generator)
    threshold = 0.15 + _sample_uniform(scalar_shape, generator).square()
    is_moved = scores <= threshold.maximum(scores.amin(-1, keepdim=True))  # At least one coordinate moves.

    scale = step_scale * 1.7 * is_moved.sum(-1, keepdim=True).double().rsqrt()
    is_mode_jump = _sample_uniform(scalar_shape, generator) < 0.1
    random_factor = (2 * _sample_uniform(scalar_shape, generator) - 1.5).exp()
    scale = torch.where(is_mode_jump, 1.0, scale * random_factor)
    jitter = 1e-4 * (_sample_uniform(points.shape, generator) - 0.5)
    return points + is_moved * (scale * (first - second) + jitter)


def _sample_uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.rand(shape, dtype=torch.float64, generator=generator, device="cpu")


def _resample_indices(log_weights: Tensor, point_count: int, generator: torch.Generator) -> Tensor:
    """Return ``point_count x element_count`` indices, by systematic resampling."""
    cumulative_weights = log_weights.softmax(0).cumsum(0).mT.contiguous()
    offsets = torch.rand(
        len(cumulative_weights), 1, dtype=cumulative_weights.dtype, generator=generator, device="cpu"
    )
    levels = (torch.arange(point_count, device="cpu") + offsets) / point_count
    return torch.searchsorted(cumulative_weights, levels).clamp_max(len(log_weights) - 1).mT


def _temper_weights(
    log_ratios: Tensor, max_power: Tensor, use_max_power: bool = False
) -> tuple[Tensor, Tensor]:
    """Find the largest power of the weights whose effective sample size is half of the valid samples.

    Args:
        log_ratios: The ``point_count x element_count`` log importance weights.
        max_power: The upper limit of the power, for each independent batch element.
        use_max_power: Whether to use ``max_power`` regardless of the effective sample size.

    Returns:
        The power for each independent batch element, and the unnormalized tempered log weights.
    """
    is_valid = log_ratios > _MIN_LOG_DENSITY / 2
    exponents = torch.arange(1 if use_max_power else 150, dtype=log_ratios.dtype, device="cpu")
    powers = max_power * 0.85 ** exponents.view(-1, 1, 1)
    log_weights = torch.where(is_valid, powers * log_ratios, _MIN_LOG_DENSITY)
    effective_sizes = 1 / log_weights.softmax(1).square().sum(1)
    is_sufficient = effective_sizes >= is_valid.sum(0) / 2
    is_sufficient[-1] = True
    power_index = is_sufficient.int().argmax(0)
    elements = torch.arange(len(max_power), device="cpu")
    return powers[power_index, 0, elements], log_weights[power_index, :, elements].mT
