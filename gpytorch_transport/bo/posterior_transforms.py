"""Select and combine the outputs of a posterior without assuming that they are Gaussian."""

from collections.abc import Callable
from typing import override

import torch
from botorch.acquisition.objective import (
    ExpectationPosteriorTransform,
    PosteriorTransform,
    ScalarizedPosteriorTransform,
)
from botorch.posteriors import GPyTorchPosterior, Posterior, PosteriorList, TransformedPosterior
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ..distributions import TransportDistribution
from .posterior import TransportPosterior
from .upstream import get_sample_shape


class LinearPosterior(TransformedPosterior):
    """Weighted sums of the values of a posterior. They have samples and moments, but no quantiles.

    Args:
        posterior: The posterior of the summands.
        transform: The affine function that computes the sums from ``batch x q x m`` values.
        weights: The weight of each output, if ``transform`` sums over independent outputs. With None, the
            variance is not available.
    """

    def __init__(
        self, posterior: Posterior, transform: Callable[[Tensor], Tensor], weights: Tensor | None = None
    ) -> None:
        super().__init__(
            posterior,
            sample_transform=transform,
            mean_transform=lambda mean, _: transform(mean),
            variance_transform=None if weights is None else _build_variance_transform(weights),
        )

    @override
    def _extended_shape(self, sample_shape: torch.Size = torch.Size()) -> torch.Size:  # noqa: B008
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        placeholder_sample = zero.expand(get_sample_shape(self._posterior))
        return sample_shape + self._sample_transform(placeholder_sample).shape


def get_output_distributions(posterior: Posterior) -> list[TransportDistribution] | None:
    """Return the distribution of each output, or None unless all are transport or single-output Gaussian."""
    if isinstance(posterior, TransportPosterior):
        return posterior.outputs
    if isinstance(posterior, PosteriorList):
        outputs = []
        for component in posterior.posteriors:
            component_outputs = get_output_distributions(component)
            if component_outputs is None:
                return None
            outputs.extend(component_outputs)
        return outputs
    if type(posterior) is GPyTorchPosterior and type(posterior.distribution) is MultivariateNormal:
        return [TransportDistribution.from_gaussian(posterior.distribution)]
    return None


def select_outputs(posterior: Posterior, indices: list[int]) -> Posterior:
    """Return the posterior of the outputs at ``indices``."""
    if isinstance(posterior, TransportPosterior):
        outputs = [posterior.outputs[index] for index in indices]
        return TransportPosterior(outputs, posterior.compute_seed_offset)
    return LinearPosterior(posterior, lambda values: values[..., indices])


def apply_posterior_transform(
    posterior: Posterior, transform: PosteriorTransform | None, X: Tensor
) -> Posterior:
    """Apply ``transform`` to the posterior at ``X``.

    BoTorch's expectation and scalarization are reimplemented, because they would return a Gaussian.
    """
    if transform is None:
        return posterior
    if type(transform) is ExpectationPosteriorTransform:
        return LinearPosterior(posterior, transform.evaluate)
    if type(transform) is ScalarizedPosteriorTransform:
        return _scalarize_posterior(posterior, transform.weights.to(X), transform.offset)
    return transform(posterior=posterior, X=X)


def _scalarize_posterior(posterior: Posterior, weights: Tensor, offset: float) -> Posterior:
    """Return the posterior of ``values @ weights + offset``, which has quantiles if one weight is nonzero."""
    outputs = get_output_distributions(posterior)
    output_count = get_sample_shape(posterior)[-1]
    if len(weights) != output_count:
        raise RuntimeError(
            f"weights must have one entry for each of {output_count} outputs, but has {len(weights)}."
        )
    if outputs is not None:
        nonzero_indices = weights.nonzero().flatten().tolist()
        if len(nonzero_indices) == 1:
            (index,) = nonzero_indices
            weight = weights[index].item()
            signed_output = outputs[index] if weight > 0 else -outputs[index]
            return TransportPosterior([signed_output * abs(weight) + float(offset)])
        posterior = TransportPosterior(outputs)
    return LinearPosterior(posterior, lambda values: (values @ weights + offset).unsqueeze(-1), weights)


def _build_variance_transform(weights: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the function from the moments of independent outputs to the variance of their weighted sum."""
    return lambda _, variance: (variance @ weights.square()).unsqueeze(-1)
