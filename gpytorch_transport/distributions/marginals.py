"""A batch of independent one-dimensional distributions."""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor

from ..transports import Mixing, Reflected, Warp
from .indexing import normalize_index
from .pointwise import LocationScaleDistribution


class TransportMarginals(LocationScaleDistribution):
    """A batch of independent one-dimensional distributions, such as leave-one-out predictions.

    Like ``torch.distributions.Normal``, it has an empty event shape: ``log_prob`` returns one value for each
    point, and the points are sampled independently. The arguments broadcast to the batch shape.

    Args:
        loc: The centers, in latent units.
        scale: The standard deviations at ``v = 1``, in latent units.
        warp: The map between data and latent units.
        mixing: The distribution of each point's variance multiplier ``v``.
    """

    def __init__(self, loc: Tensor, scale: Tensor, warp: Warp, mixing: Mixing) -> None:
        super().__init__(loc, scale, warp, torch.Size(), mixing.get_batch_template(loc))
        self._mixing = mixing

    @property
    def point_mixing(self) -> Mixing:
        """The distribution of the variance multiplier, whose tensors broadcast against ``latent_loc``."""
        return self._mixing

    def with_warp(self, warp: Warp) -> TransportMarginals:
        """Replace the warp.

        Args:
            warp: The new map between data and latent units.

        Returns:
            New marginals with the same latent distributions.
        """
        return TransportMarginals(self._loc, self._scale, warp, self._mixing)

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute each point's log density, as ``marginal_log_prob`` does.

        Args:
            value: Values in data units, which broadcast against the batch shape.

        Returns:
            Log densities of the broadcast shape.
        """
        return self.marginal_log_prob(value)

    @property
    def base_sample_shape(self) -> torch.Size:
        """Empty for a Gaussian copula. Otherwise ``(2,)``, where the first number determines ``v``."""
        return torch.Size() if self._mixing.is_gaussian else torch.Size([2])

    def rsample(self, sample_shape: Sequence[int] = (), base_samples: Tensor | None = None) -> Tensor:
        """Draw differentiable samples, independently for each point.

        Args:
            sample_shape: The leading dimensions of the result, unless ``base_samples`` is given.
            base_samples: Standard normal numbers of shape ``sample_shape x batch x base_sample_shape``.

        Returns:
            Samples in data units, of shape ``sample_shape x batch``.

        Raises:
            ValueError: If ``base_samples`` has another shape or is not finite.
            MemoryError: If the samples cannot fit in memory.
        """
        self._require_sample_memory(sample_shape)
        if base_samples is None:
            normals = self._sample_normals(*sample_shape, *self._loc.shape)
            multiplier = self._mixing.rsample(normals.shape, self._loc)
        else:
            shape = self._get_sample_shape(base_samples) + self._loc.shape
            flat_base_samples = base_samples.to(self._loc.dtype).reshape(
                *shape, self.base_sample_shape.numel()
            )
            normals = flat_base_samples[..., -1]
            multiplier = self._mixing.from_normal(flat_base_samples[..., 0])
        return self.warp.to_observed(self._loc + self._scale * (normals * multiplier.sqrt()))

    @override
    def rescale(self, factor: float, shift: float) -> TransportMarginals:
        return self.with_warp(self._rescale_warp(factor, shift))

    def __getitem__(self, index: Any) -> TransportMarginals:
        """Select points, as ``index`` would in a tensor of the batch shape."""

        def select_points(tensor: Tensor) -> Tensor:
            return tensor.expand(self._loc.shape)[normalize_index(index, self._loc)]

        warp = self._index_warp(select_points)
        loc = select_points(self._loc)
        scale = select_points(self._scale)
        return TransportMarginals(loc, scale, warp, self._mixing.map(select_points))

    @override
    def _negate_marginals(self) -> TransportMarginals:
        return TransportMarginals(-self._loc, self._scale, Reflected(self.warp), self._mixing)
