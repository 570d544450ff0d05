"""Update a surrogate's warp and noise bound after its training data or its parameters are replaced."""

from typing import Any, override

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from ..distributions import TransportDistribution
from ..likelihoods import TransportLikelihoodBase
from ..models.data import convert_to_float
from .base import SurrogateBase
from .noise import has_default_noise_bound, update_noise_bound


class WarmStartSurrogate(SurrogateBase):
    """A surrogate that defers the update of its data-dependent state until it is next trained.

    That state is the warp's buffers and the default lower bound of the noise. As with BoTorch's input
    transforms, new data do not change it in eval mode, unless they lie outside the support of the warp.

    Args:
        x: Training inputs of shape ``batch x n x d``.
        y: Training targets of shape ``batch x n``.
        likelihood: A likelihood that has been initialized from these data.
    """

    def __init__(self, x: Tensor, y: Tensor, likelihood: TransportLikelihoodBase) -> None:
        super().__init__(x, y, likelihood)
        self._is_warp_up_to_date = True
        self.register_load_state_dict_post_hook(WarmStartSurrogate._finalize_load)

    @override
    def __call__(self, *args: Tensor, **kwargs: Any) -> MultivariateNormal | TransportDistribution:
        if self.training:
            self._update_warp_if_stale()
        return super().__call__(*args, **kwargs)

    @override
    def set_train_data(self, inputs: Any = None, targets: Tensor | None = None, strict: bool = True) -> None:
        """Replace the training data, as in ``ExactGP``. The warp is updated when the model is next trained.

        Args:
            inputs: New inputs, untransformed in either mode, or None to keep the current ones.
            targets: New targets in the layout and units of ``train_targets``, or None to keep the current
                ones.
            strict: Whether the shape, dtype and device must stay the same.
        """
        super().set_train_data(inputs, targets, strict)
        if targets is not None:
            self._is_warp_up_to_date = False

    @override
    def cancel_warp_update(self) -> None:
        self._is_warp_up_to_date = True

    @override
    def _update_likelihood(self, x: Tensor, y: Tensor) -> None:
        likelihood = self.likelihood
        if (likelihood.clip_outliers(y) != y).any():
            # With the new rows, targets outside the previous inlier range may no longer be outliers.
            likelihood.usual_range = likelihood.find_inlier_range(y, is_search=True)
        support = likelihood.get_warp_at(x).support(y)
        if support.contains(likelihood.clip_outliers(y)).all():
            likelihood.detect_point_masses(x, y)
        else:
            likelihood.initialize_from_data(x, y, is_search=True)

    def _update_warp_if_stale(self) -> None:
        """Initialize the warp and the default noise bound from the training data, if those have changed."""
        if self._is_warp_up_to_date:
            return
        with torch.no_grad():
            x = self.get_warp_inputs(self.train_inputs)
        self.likelihood.initialize_from_data(x, convert_to_float(self.train_targets, [x]), is_search=True)
        if has_default_noise_bound(self.likelihood.noise_covar):
            update_noise_bound(self.likelihood.noise_covar, self.train_targets)
        self._is_warp_up_to_date = True

    @override
    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # Torch calls this before it loads the submodules, also from a parent's `load_state_dict`.
        self._had_default_noise_bound = has_default_noise_bound(self.likelihood.noise_covar)
        super()._load_from_state_dict(*args, **kwargs)

    def _finalize_load(self, _incompatible_keys: object) -> None:
        """Make the noise bound and the warp depend on this model's rows, and not on the source model's."""
        if self.__dict__.pop("_had_default_noise_bound"):
            update_noise_bound(self.likelihood.noise_covar, self.train_targets)
        self._is_warp_up_to_date = False
