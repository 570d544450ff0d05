"""The posterior transform that supplies an acquisition function with the Gaussian that its formula needs."""

from collections.abc import Sequence
from typing import override

import torch
from botorch.acquisition import AcquisitionFunction, qUpperConfidenceBound
from botorch.acquisition.objective import IdentityMCObjective, PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.posteriors import Posterior, PosteriorList
from torch import Tensor

from ...distributions import TransportDistribution
from ..base import contains_surrogate
from ..posterior import TransportPosterior
from ..posterior_transforms import apply_posterior_transform, get_output_distributions
from . import matching

#: The acquisition classes that need a :class:`GaussianAdapter`.
ADAPTED_CLASSES = (*matching.ANALYTIC_CLASSES, qUpperConfidenceBound)


class GaussianAdapter(PosteriorTransform):
    """Apply the user's posterior transform, and replace transport outputs by matched Gaussians.

    Args:
        acquisition: An instance of one of the :data:`ADAPTED_CLASSES`, which holds this adapter.
        transform: The user's posterior transform, or None.
    """

    def __init__(self, acquisition: AcquisitionFunction, transform: PosteriorTransform | None) -> None:
        super().__init__()
        self.transform = transform
        self.scalarize = getattr(transform, "scalarize", False)
        # The adapter is a submodule of `acquisition`, so registering the reverse would create a cycle.
        object.__setattr__(self, "acquisition", acquisition)

    @override
    def evaluate(self, Y: Tensor, X: Tensor | None = None) -> Tensor:
        return Y if self.transform is None else self.transform.evaluate(Y=Y, X=X)

    @override
    def forward(self, posterior: Posterior, X: Tensor) -> Posterior:
        acquisition = self.acquisition
        if not contains_surrogate(acquisition.model):
            return posterior if self.transform is None else self.transform(posterior=posterior, X=X)
        if isinstance(acquisition, qUpperConfidenceBound):
            posterior = self._match_confidence_bounds(posterior, X)
        posterior = apply_posterior_transform(posterior, self.transform, X)
        if isinstance(acquisition, matching.ANALYTIC_CLASSES):
            return matching.match_analytic_formula(acquisition, self._require_outputs(posterior))
        return posterior

    def _require_outputs(self, posterior: Posterior) -> list[TransportDistribution]:
        """Return the distribution of each output, or raise if one has no closed form."""
        outputs = get_output_distributions(posterior)
        if outputs is None:
            raise UnsupportedError(
                f"{type(self.acquisition).__name__} has no exact value for a sum of several warped values, "
                "or for an output that supports only sampling. Use a Monte Carlo class: "
                "qLogExpectedImprovement, qProbabilityOfImprovement or, for sums, qUpperConfidenceBound."
            )
        return outputs

    def _match_confidence_bounds(self, posterior: Posterior, X: Tensor) -> Posterior:
        """Replace transport outputs by Gaussians. A list keeps its structure, as a ``ListSampler`` needs."""
        is_list = isinstance(posterior, PosteriorList)
        components = (
            posterior.posteriors if is_list else [TransportPosterior(self._require_outputs(posterior))]
        )
        matched_components = []
        for component, signs in zip(components, self._compute_objective_signs(components, X), strict=True):
            if isinstance(component, TransportPosterior):
                component = matching.match_confidence_bound(self.acquisition, component, signs)
            matched_components.append(component)
        return PosteriorList(*matched_components) if is_list else matched_components[0]

    def _compute_objective_signs(self, components: list[Posterior], X: Tensor) -> Sequence[Tensor]:
        """Return, for each component, the sign of the objective's derivative in each of its outputs.

        The derivative is evaluated at the medians of transport posteriors, and at the means of the others.
        A derivative of zero counts as positive.
        """
        objective = self.acquisition.objective
        if self.transform is None and type(objective) is IdentityMCObjective:
            return [X.new_ones(1)]
        with torch.no_grad():
            centers = [
                component.median if isinstance(component, TransportPosterior) else component.mean
                for component in components
            ]
        with torch.inference_mode(False), torch.enable_grad():
            Y = torch.cat(centers, dim=-1).requires_grad_()
            X = X.detach().clone()
            values = self.evaluate(Y, X)
            if values.dim() != Y.dim():
                values = values.unsqueeze(-1)
            (derivatives,) = torch.autograd.grad(objective(values.unsqueeze(0), X=X).sum(), Y)
        signs = torch.ones_like(derivatives).masked_fill(derivatives < 0, -1)
        return signs.split([center.shape[-1] for center in centers], dim=-1)
