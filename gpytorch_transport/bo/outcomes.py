"""Treat a user's outcome transform as an additional warp, between the data and the model's warp."""

from functools import partial
from typing import Any, override

import torch
from botorch.exceptions import UnsupportedError
from botorch.models.transforms.outcome import ChainedOutcomeTransform, OutcomeTransform
from botorch.posteriors import Posterior, TransformedPosterior
from torch import Tensor

from ..observations import outliers
from ..transports import Chain, Rescale, Warp
from .outcome_warps import build_equivalent_warp, has_equivalent_warp
from .posterior import TransportPosterior
from .upstream import is_linear_transform


class OutcomeTransformAdapter(OutcomeTransform):
    """The ``outcome_transform`` of every surrogate, which wraps the user's transform.

    It is never marked as linear, so that BoTorch does not assume a Gaussian posterior.

    Args:
        transform: The user's transform, or None for the identity.
    """

    def __init__(self, transform: OutcomeTransform | None) -> None:
        super().__init__()
        self.transform = transform

    def __getattr__(self, name: str) -> Any:
        """Delegate missing public attributes, such as ``stdvs``, to the user's transform."""
        if name.startswith("_") or name == "transform":
            return super().__getattr__(name)
        return getattr(self.transform, name)

    @override
    def forward(
        self, Y: Tensor, Yvar: Tensor | None = None, X: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Apply the transform in eval mode, because the model's stored targets depend on its statistics."""
        if self.transform is None:
            return Y, Yvar
        if self.transform.training:
            self.transform.eval()
        values, variances = self.transform(Y=Y, Yvar=Yvar, X=X)
        if Y.dim() == 1:
            # ModelListGP passes targets without an output dimension, and Standardize adds a leading one.
            values = values.view(Y.shape)
        return values, variances

    def fit_transform(
        self, Y: Tensor, Yvar: Tensor | None, X: Tensor, drop_outliers: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Update the statistics of the transform from the training data, and then transform those data.

        Args:
            Y: Targets of shape ``batch x n x m``, in data units.
            Yvar: Their noise variances, or None.
            X: Transformed inputs of shape ``batch x n x d``.
            drop_outliers: Whether to clip extreme outliers for the computation of the statistics.

        Returns:
            The transformed targets, which are not clipped, and the transformed variances.
        """
        if self.transform is not None:
            clipped_Y = Y
            if drop_outliers:
                inlier_range = outliers.find_inlier_range(Y.detach(), -2, is_search=True)
                if inlier_range is not None:
                    clipped_Y = outliers.clip_extreme_outliers(Y, inlier_range, -2)
            self.transform.train()
            self.transform(Y=clipped_Y, Yvar=Yvar, X=X)
        return self(Y, Yvar, X)

    def transform_variance(self, Y: Tensor, Yvar: Tensor, X: Tensor) -> Tensor:
        """Transform the noise variances ``Yvar`` from data units, by linearization at the values ``Y``."""
        for step in _flatten_transform(self.transform):
            if has_equivalent_warp(step) and not is_linear_transform(step):
                # Some nonlinear BoTorch transforms raise an error if they are passed a variance.
                Y, log_derivative = build_equivalent_warp(step).to_latent_and_log_derivative(Y)
                Yvar = Yvar * torch.exp(2 * log_derivative)
            else:
                Y, Yvar = step.eval()(Y=Y, Yvar=Yvar, X=X)
        return Yvar

    def convert_to_warp(self, X: Tensor, output_count: int) -> Chain:
        """Return the transform at ``X`` as a warp of ``batch x m x n`` values (``batch x n`` if ``m = 1``).

        Raises:
            UnsupportedError: If a step of the transform is nonlinear and has no equivalent warp.
        """
        warps = []
        for step in _flatten_transform(self.transform):
            if is_linear_transform(step):
                warps.append(_convert_linear_transform(step, X, output_count))
            elif has_equivalent_warp(step):
                warps.append(build_equivalent_warp(step))
            else:
                raise UnsupportedError(
                    f"With the outcome transform {type(step).__name__}, the distribution in data units has "
                    "no closed form. Use model.posterior(X).rsample(), or pass warp= in place of "
                    "outcome_transform=."
                )
        return Chain(*warps)

    @override
    def untransform(
        self, Y: Tensor, Yvar: Tensor | None = None, X: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if self.transform is None:
            return Y, Yvar
        return self.transform.untransform(Y=Y, Yvar=Yvar, X=X)

    @override
    def subset_output(self, idcs: list[int]) -> OutcomeTransformAdapter:
        transform = self.transform and self.transform.subset_output(idcs)
        return OutcomeTransformAdapter(transform).train(self.training)

    @override
    def untransform_posterior(self, posterior: TransportPosterior, X: Tensor | None = None) -> Posterior:
        """Return the posterior in data units. It has quantiles only if each step has an equivalent warp."""
        if self.transform is None:
            return posterior
        steps = _flatten_transform(self.transform)
        if not all(map(has_equivalent_warp, steps)):
            return self._untransform_samples(posterior, X)
        with posterior.device:
            outputs = []
            for index, output in enumerate(posterior.outputs):
                outcome_warps = [build_equivalent_warp(step, index) for step in steps]
                outputs.append(output.with_warp(Chain(*outcome_warps, output.warp)))
            return TransportPosterior(outputs, posterior.compute_seed_offset)

    def _untransform_samples(self, posterior: TransportPosterior, X: Tensor | None) -> TransformedPosterior:
        """Return a posterior that untransforms samples, and also moments if the transform is linear."""
        untransform = partial(self.untransform, X=X)
        moment_transforms = {}
        if is_linear_transform(self.transform):
            moment_transforms = {
                "mean_transform": lambda mean, _: untransform(mean)[0],
                "variance_transform": lambda mean, variance: untransform(mean, variance)[1],
            }
        return TransformedPosterior(posterior, lambda samples: untransform(samples)[0], **moment_transforms)


def _flatten_transform(transform: OutcomeTransform | None) -> list[OutcomeTransform]:
    """Return the steps of ``transform`` in the order of application, with nested chains expanded."""
    if transform is None:
        return []
    if type(transform) is ChainedOutcomeTransform:
        return [step for child in transform.values() for step in _flatten_transform(child)]
    return [transform]


def _convert_linear_transform(transform: OutcomeTransform, X: Tensor, output_count: int) -> Warp:
    """Return a linear transform as a ``Rescale``, by untransforming a mean of 0 and a variance of 1."""
    zeros = X.new_zeros(1, output_count)
    offset, variance = transform.untransform(Y=zeros, Yvar=zeros + 1, X=X)
    scale = variance.sqrt()
    if output_count > 1:
        return Rescale.from_tensors(offset.mT, scale.mT)
    return Rescale.from_tensors(offset.squeeze(-1), scale.squeeze(-1))
