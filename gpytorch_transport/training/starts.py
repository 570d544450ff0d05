"""Sample starting points from the data: first for the warp, then for the kernel on the warped targets."""

import math

import torch
from torch import Tensor

from ..kernels.periodogram import FrequencyHistogram
from .optimizers import maximize_with_bfgs
from .space import ParameterSpace

# The density is zero beyond this many standard deviations, so a sampler never evaluates extreme values whose
# kernel matrices cannot be factorized.
_MAX_STANDARD_DEVIATIONS = 6.0
# The rows are not independent, so the normality score counts at most this many of them.
_MAX_EFFECTIVE_ROWS = 100


class StartDistribution:
    """The default prior of a parameter space, with frequencies sampled from periodograms.

    Points have shape ``point_count x element_count x size``, as in :class:`ParameterSpace`.

    Attributes:
        center: The point whose warp makes the targets closest to normal. Its other coordinates are zero,
            which is the mode of their default priors.
        is_frequency: A mask of the coordinates that are frequencies or periods.
    """

    def __init__(self, space: ParameterSpace, generator: torch.Generator) -> None:
        self._space = space
        self._generator = generator
        self._is_sampled = ~space.is_weight
        self.center = torch.zeros(1, space.element_count, space.size, dtype=torch.float64, device="cpu")
        if space.is_in_warp.any():
            optimum = maximize_with_bfgs(self._score_normality, self.center, tolerance=0.3, max_steps=20)
            self.center = optimum.point
        self._histograms = self._build_histograms()
        self.is_frequency = torch.zeros(space.size, dtype=torch.bool, device="cpu")
        self.is_frequency[list(self._histograms)] = True

    def sample(self, point_count: int) -> Tensor:
        """Sample points. The coordinates of weights are zero, which represents their current values."""
        shape = (point_count, *self.center.shape[1:])
        points = torch.randn(shape, dtype=torch.float64, generator=self._generator, device="cpu")
        for coordinate, histograms in self._histograms.items():
            samples = [histogram.sample(point_count, self._generator) for histogram in histograms]
            points[..., coordinate] = torch.stack(samples, -1)
        return points * self._is_sampled

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the ``point_count x element_count`` log densities of ``points``."""
        normal_log_densities = -(points.square() + math.log(2 * math.pi)) / 2
        log_densities = torch.where(points.abs() < _MAX_STANDARD_DEVIATIONS, normal_log_densities, -math.inf)
        for coordinate, histograms in self._histograms.items():
            for element, histogram in enumerate(histograms):
                log_densities[:, element, coordinate] = histogram.log_prob(points[:, element, coordinate])
        return log_densities.sum(-1)

    def sample_near_center(self, point_count: int) -> Tensor:
        """Sample starting points for an optimizer, which needs less dispersion than a posterior sampler."""
        scales = torch.where(self._space.is_in_warp, 0.3, 0.8).masked_fill(self.is_frequency, 1.0)
        return self.center + scales * self.sample(point_count)

    def _build_histograms(self) -> dict[int, list[FrequencyHistogram]]:
        """Return, by the coordinate index of each frequency, a histogram for each independent batch element.

        The mixture components of a kernel share the histogram of their input column.
        """
        histograms = {}
        for block in self._space.blocks:
            inputs = block.default_prior.series
            if inputs is None:
                continue
            latent = self._compute_latent_at_center()
            column_histograms = [
                [FrequencyHistogram(x, y, self._generator) for x, y in zip(column, latent, strict=True)]
                for column in inputs.unbind(-1)
            ]
            for offset, coordinate in enumerate(range(block.coordinates.start, block.coordinates.stop)):
                histograms[coordinate] = column_histograms[offset % len(column_histograms)]
        return histograms

    @torch.no_grad()
    def _compute_latent_at_center(self) -> Tensor:
        """Return the ``element_count x -1`` latent targets at ``center``, averaged over any tasks."""
        with self._space.references.restore_on_exit():
            self._space.assign_points(self.center, batched=False)
            latent, _ = self._space.compute_latent_targets(all_rows=True)
        task_count = self._space.event_shape[1:].numel()
        return latent[0].unflatten(-1, (-1, task_count)).mean(-1)

    def _score_normality(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log posterior of the warp for independent normal latent targets, and its gradient."""
        point = point.detach().requires_grad_()
        with torch.enable_grad(), self._space.references.restore_on_exit():
            self._space.assign_points(point, batched=False, warp_only=True)
            latent, log_derivative = self._space.compute_latent_targets()
            score_per_row = (log_derivative.mean(-1) - latent.var(-1, correction=0).log() / 2).cpu()
            value = score_per_row * min(latent.shape[-1], _MAX_EFFECTIVE_ROWS) - point.square().sum(-1) / 2
            return value.detach(), torch.autograd.grad(value.sum(), point)[0]
