"""The default sampler of a transport posterior."""

from typing import override

import torch
from botorch.sampling.get_sampler import GetSampler
from botorch.sampling.normal import NormalMCSampler
from botorch.utils.sampling import draw_sobol_normal_samples
from torch.quasirandom import SobolEngine

from .posterior import IndependentOutputs, TransportPosterior


class SeedOffsetSampler(NormalMCSampler):
    """A Sobol sampler whose scrambling and sample order are specific to one model.

    BoTorch passes the same seed to every model of a list, which would make their samples fully dependent.

    Args:
        sample_shape: The shape of the sample dimensions.
        seed: The seed, or None for a random seed.
        seed_offset: A number that identifies the model, and that is hashed together with ``seed``.
    """

    base_samples: torch.Tensor

    def __init__(self, sample_shape: torch.Size, seed: int | None, seed_offset: int) -> None:
        super().__init__(sample_shape, seed)
        self.seed_offset = seed_offset

    @override
    def _construct_base_samples(self, posterior: TransportPosterior) -> None:
        shape = self._get_collapsed_shape(posterior)
        if self.base_samples is None or self.base_samples.shape != shape:
            self.base_samples = self._generate_normal_samples(shape)
        self.base_samples = self.base_samples.to(posterior.device, posterior.dtype)

    def _generate_normal_samples(self, shape: torch.Size) -> torch.Tensor:
        """Return shuffled standard normal samples of this shape, in float64 on the CPU."""
        sample_count = self.sample_shape.numel()
        dimension = shape.numel() // sample_count
        seed = hash((self.seed, self.seed_offset)) % 2**31
        generator = torch.Generator().manual_seed(seed)
        device = torch.device("cpu")
        if dimension <= SobolEngine.MAXDIM:
            samples = draw_sobol_normal_samples(dimension, sample_count, device, torch.float64, seed)
        else:
            samples = torch.randn(
                sample_count, dimension, generator=generator, dtype=torch.float64, device=device
            )
        permutation = torch.randperm(sample_count, generator=generator, device=device)
        return samples[permutation].view(shape)


@GetSampler.register(IndependentOutputs)
def _get_sampler(
    posterior: TransportPosterior, sample_shape: torch.Size, *, seed: int | None = None
) -> SeedOffsetSampler:
    return SeedOffsetSampler(sample_shape, seed, posterior.compute_seed_offset())
