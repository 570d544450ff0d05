"""The storage of a mixture's components, and the operations that depend on its layout."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..numerics.special import normal_cdf
from .joint import TransportDistribution


class MixtureComponents:
    """The weighted components of a mixture, stored in *parts*.

    Either each part is one component, or the parts are *batched*: each then holds several components in one
    batch dimension, and computes them together. Methods count that component dimension from the end.

    Args:
        parts: The distributions, which are joint distributions or marginals.
        log_weights: The normalized ``components x batch`` log weights.

    Attributes:
        is_batched: Whether the parts have a component dimension.
        point_dim: The component dimension in a result that has a value for each point.
    """

    def __init__(self, parts: Sequence[Any], log_weights: Tensor) -> None:
        self.parts = parts
        self.log_weights = log_weights
        self.is_batched = len(parts) < len(log_weights)
        self._event_dim_count = len(parts[0].event_shape)
        self.point_dim = -log_weights.dim() - self._event_dim_count

    @property
    def point_template(self) -> Tensor:
        """A tensor with the shape, dtype and device of one component's points."""
        loc = self.parts[0].latent_loc
        return loc.select(self.point_dim, 0) if self.is_batched else loc

    def iterate_parts(self) -> Iterator[tuple[Any, int, int]]:
        """Yield each part, with the index of its first component and its component count."""
        start = 0
        for part in self.parts:
            component_count = part.latent_loc.shape[self.point_dim] if self.is_batched else 1
            yield part, start, component_count
            start += component_count

    def evaluate(self, function: Callable[[TransportDistribution], Tensor], dim: int) -> Tensor:
        """Apply ``function`` to each part, and concatenate the components' results along ``dim``."""
        return torch.cat([self.align_result(function(part), dim) for part in self.parts], dim)

    def align_result(self, result: Tensor, dim: int) -> Tensor:
        """Give a part's ``result`` a component dimension at ``dim``, unless it has one."""
        return result if self.is_batched else result.unsqueeze(dim)

    def align_argument(self, argument: Tensor, dim: int) -> Tensor:
        """Make ``argument`` broadcast over the parts' component dimension ``dim``, if they have one."""
        return argument.unsqueeze(dim) if self.is_batched and argument.dim() >= -dim else argument

    def add_event_dims(self, batched: Tensor) -> Tensor:
        """Append a dimension of size 1 for each event dimension."""
        return batched[(..., *[None] * self._event_dim_count)]

    def compute_average(self, values: Tensor) -> Tensor:
        """Compute the weighted average of ``values`` over the component dimension ``point_dim``."""
        return (values * self._get_point_log_weights().exp()).sum(self.point_dim)

    def compute_log_average(
        self, log_function: Callable[[TransportDistribution, Tensor], Tensor], value: Tensor
    ) -> Tensor:
        """Compute the logarithm of the weighted average of ``exp(log_function(component, value))``."""
        y = self.align_argument(value, self.point_dim)
        log_values = self.evaluate(lambda part: log_function(part, y), self.point_dim)
        return (log_values + self._get_point_log_weights()).logsumexp(self.point_dim)

    def draw_samples(self, selectors: Tensor, base_samples: Tensor | None) -> Tensor:
        """Draw ``count x batch x event`` samples. Only one part's covariance matrix exists at a time.

        Args:
            selectors: ``count x batch`` standard normal numbers, each of which selects a component.
            base_samples: ``count x batch x size`` standard normal numbers for that component, or None.
        """
        template = self.point_template
        sample_count = len(selectors)
        thresholds = self.log_weights.double().exp().cumsum(0)[:-1].movedim(0, -1)
        component_indices = (normal_cdf(selectors.double()).unsqueeze(-1) > thresholds).sum(-1)
        samples = template.new_zeros(sample_count, *template.shape)
        for part, start, component_count in self.iterate_parts():
            is_selected = (component_indices >= start) & (component_indices < start + component_count)
            if not is_selected.any():
                continue
            part = part.copy_without_caches()
            local_indices = (component_indices - start).clamp(0, component_count - 1)
            # The part draws a pool of samples for each component. A rank is an index into that pool.
            if base_samples is None:
                # The pool is only as large as the part's most frequently selected component needs.
                one_hot = torch.nn.functional.one_hot(local_indices, component_count)
                occurrence_counts = (one_hot * is_selected.unsqueeze(-1)).cumsum(0)
                ranks = occurrence_counts.gather(-1, local_indices.unsqueeze(-1)).squeeze(-1) - 1
                pool = part.rsample([int(ranks.max()) + 1])
            else:
                uses_part = is_selected.reshape(sample_count, -1).any(1)
                ranks = (uses_part.cumsum(0) - 1).view(-1, *[1] * (selectors.dim() - 1))
                pool = part.rsample(base_samples=self._expand_base_samples(base_samples[uses_part], part))
            pool = self.align_result(pool, self.point_dim).movedim(self.point_dim, 1).flatten(0, 1)
            pool_index = self.add_event_dims(ranks.clamp_min(0) * component_count + local_indices)
            part_samples = pool.gather(0, pool_index.expand(samples.shape))
            samples = torch.where(self.add_event_dims(is_selected), part_samples, samples)
        return samples

    def _expand_base_samples(self, base_samples: Tensor, part: TransportDistribution) -> Tensor:
        """Convert ``count x batch x size`` numbers to base samples that the components of ``part`` share."""
        base_samples = self.align_argument(base_samples, -1 - self.log_weights.dim())
        shape = (len(base_samples), *part.batch_shape)
        return base_samples.expand(*shape, -1).reshape(*shape, *part.base_sample_shape)

    def _get_point_log_weights(self) -> Tensor:
        return self.add_event_dims(self.log_weights.to(self.point_template.dtype))
