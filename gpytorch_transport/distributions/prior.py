"""The prior distribution of the training targets, whose density is the marginal likelihood."""

from collections.abc import Callable

import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from torch import Tensor

from .._core.modules import take_snapshot
from .._core.validation import require_event_shape, require_real
from ..observations.latent import LatentObservations
from ..solvers.exact.solver import ExactSolver
from ..solvers.prior import get_context
from ..transports import Mixing, Warp
from .joint import TransportDistribution
from .marginals import TransportMarginals
from .predictive import cached_with_grad_mode

#: Maps noise variances in data units to the log factors that convert their square roots to latent units.
LogNoiseScale = Callable[[Tensor], Tensor]
#: Returns the latent noise covariance. It calls its argument only for noise that is known in data units.
NoiseModel = Callable[[LogNoiseScale], LinearOperator | None]


class TransportPrior(TransportDistribution):
    """The prior of the noisy targets in data units, which ``likelihood(model(x))`` returns in train mode.

    A target outside the support raises an error here, whereas a prediction gives it zero density. Like
    GPyTorch's lazy kernels, this class reads the hyperparameters on use, so use it before they change.

    Args:
        signal: The latent prior without noise, with any tasks interleaved, at a variance multiplier of 1.
        warp: The map between data and latent units.
        mixing: The prior distribution of the variance multiplier ``v``.
        noise_model: The function that returns the latent noise covariance.
        convert_targets: The function that converts floating-point targets to ``LatentObservations``. It is
            ``TransportLikelihoodBase._convert_targets``, with ``warp`` and ``noise_model`` bound.

    Attributes:
        solver: The solver that the model attached to ``signal``, or else the exact one.
    """

    def __init__(
        self,
        signal: MultivariateNormal,
        warp: Warp,
        mixing: Mixing,
        noise_model: NoiseModel,
        convert_targets: Callable[[Tensor], LatentObservations],
    ) -> None:
        super().__init__(signal, warp, mixing)
        self._noise_model = noise_model
        self._convert_targets = convert_targets
        self.solver = get_context(signal).solver or ExactSolver(signal.lazy_covariance_matrix)

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the marginal log likelihood.

        Args:
            value: Targets in data units, of shape ``... x event``.

        Returns:
            The log likelihood, of the shape to which ``...`` and ``batch`` broadcast.

        Raises:
            ValueError: If ``value`` has the wrong shape, or is outside the support of the warp.
        """
        mean = self._flatten_event(self._signal.mean)
        return self.compute_latent_observations(value).compute_log_evidence(self.solver, mean, self.mixing)

    def compute_latent_observations(self, target: Tensor) -> LatentObservations:
        """Validate the targets, and convert them to latent units.

        Args:
            target: Targets in data units, of shape ``... x event``.

        Returns:
            The latent targets with a flattened event, their noise and their observation model.

        Raises:
            ValueError: If ``target`` has the wrong shape, or is outside the support of the warp.
        """
        require_real(target, "target")
        require_event_shape(target, "target", self._event_shape)
        return self._convert_targets(target.to(torch.promote_types(target.dtype, self._signal.loc.dtype)))

    def compute_pseudo_observations(self, target: Tensor) -> LatentObservations:
        """Convert the targets to latent units, and then run expectation propagation if it is needed.

        Args:
            target: Targets in data units, of shape ``... x event``.

        Returns:
            Gaussian observations in latent units, with a pseudo-observation for each row that needs one.
        """
        observations = self.compute_latent_observations(target)
        return observations.compute_pseudo_observations(
            self.solver, self._flatten_event(self._signal.mean), self.mixing
        )

    def leave_one_out(self, target: Tensor) -> TransportMarginals:
        """Predict each target from all the others. Their sites are not updated for the omitted target.

        Args:
            target: Targets in data units, of shape ``... x event``.

        Returns:
            The noisy predictions in data units, with batch shape ``batch x event``.
        """
        observations = self.compute_pseudo_observations(target)
        residual = observations.values - self._flatten_event(self._signal.mean)
        alpha, precision = self.solver.compute_leave_one_out(observations.noise, residual)
        # Omitting a target subtracts its squared standardized error from the quadratic form.
        quadratic = (residual * alpha).sum(-1, keepdim=True) - alpha.square() / precision
        variance = 1 / precision
        sites = observations.sites
        if sites is not None:
            quadratic = quadratic + sites.quadratic.sum(-1, keepdim=True) - sites.quadratic
            variance = torch.where(sites.variance > 0, sites.cavity_variance, variance)
        loc = (observations.values - alpha / precision).unflatten(-1, self._event_shape)
        variance = variance.unflatten(-1, self._event_shape)
        quadratic = quadratic.unflatten(-1, self._event_shape)
        mixing = self.point_mixing.condition(quadratic.clamp_min(0), residual.shape[-1] - 1)
        return TransportMarginals(loc, variance.sqrt(), take_snapshot(self.warp), mixing)

    @property
    def lazy_covariance_matrix(self) -> LinearOperator:
        """The ``batch x N x N`` covariance of a Gaussian prior.

        Any other prior raises ``NotImplementedError``, because GPyTorch's losses and models would treat the
        result as the covariance of a Gaussian.
        """
        self._require_gaussian(
            "The covariance of likelihood(prior)",
            "TransportExactGP in place of ExactGP, TransportLeaveOneOutPseudoLikelihood in place of "
            "LeaveOneOutPseudoLikelihood, model.leave_one_out() in place of BoTorch's loo_cv, and dropped "
            "rows in place of observation_nan_policy",
        )
        return self.latent.lazy_covariance_matrix

    @cached_with_grad_mode
    def _noise(self) -> LinearOperator | None:
        """The latent noise when no targets are given. Known noise is then converted at the median."""

        def compute_log_noise_scale(variance: Tensor) -> Tensor:
            return self.warp.compute_log_noise_scale(self.warp.to_observed(self._signal.mean), variance)

        return self._noise_model(compute_log_noise_scale)
