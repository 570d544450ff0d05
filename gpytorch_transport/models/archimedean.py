"""A model of groups of observations with an Archimedean copula."""

from collections.abc import Sequence
from typing import Any, NoReturn, override

import torch
from gpytorch import settings
from gpytorch.constraints import Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.means import ConstantMean, Mean
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._core.hyperparameters import is_default_constraint
from .._core.modules import take_snapshot
from ..distributions.archimedean import ArchimedeanDistribution, ScoreDistribution
from ..likelihoods import TransportLikelihood
from ..transports import ArchimedeanCopula
from . import data
from .series import SeriesModel


class ArchimedeanProcess(SeriesModel):
    """Independent groups of observations, with an Archimedean copula within each group.

    The model is ``warp(y) = mean(x) + sqrt(noise) * Phi^-1(U)``, where the uniform variables ``U`` of a group
    have the copula. The dependence is exchangeable, so the inputs affect only the marginals.

    In eval mode ``model(x)`` predicts a new group. ``model(x, series=i)`` predicts more elements of training
    group ``i``, and ``model.given(x, y)(new_x)`` those of a partly observed new group. These predictions
    describe observations, so the likelihood adds no noise to them.

    Args:
        train_inputs: An ``n x d`` tensor for each group.
        train_targets: An ``n`` tensor for each group, in data units.
        likelihood: A likelihood with an Archimedean copula. Its ``noise`` is the latent marginal variance.
        mean_module: The latent mean. The default is a learned constant.

    Raises:
        TypeError: If ``likelihood`` is not a ``TransportLikelihood`` with an Archimedean copula.
        ValueError: If a group is empty, is not finite, or has inconsistent shapes.

    Examples:
        Low values in a group lower the prediction for its other elements.

        >>> import torch
        >>> from gpytorch_transport import ArchimedeanProcess, TransportLikelihood
        >>> from gpytorch_transport.transports import Clayton
        >>> inputs = [torch.zeros(3, 1), torch.zeros(2, 1)]
        >>> targets = [torch.tensor([-1.5, -1.2, -1.4]), torch.tensor([0.3, 1.1])]
        >>> model = ArchimedeanProcess(inputs, targets, TransportLikelihood(copula=Clayton())).eval()
        >>> x = torch.zeros(1, 1)
        >>> bool(model(x, series=0).median < model(x).median)
        True
    """

    _has_kernel = False

    def __init__(
        self,
        train_inputs: Sequence[Tensor],
        train_targets: Sequence[Tensor],
        likelihood: TransportLikelihood,
        mean_module: Mean | None = None,
    ) -> None:
        if not (
            isinstance(likelihood, TransportLikelihood) and isinstance(likelihood.copula, ArchimedeanCopula)
        ):
            raise TypeError("likelihood must be a TransportLikelihood with a copula such as Clayton().")
        super().__init__(train_inputs, train_targets, likelihood)
        noise_model = likelihood.noise_covar
        if is_default_constraint(noise_model.raw_noise_constraint):
            # GPyTorch's default lower bound stabilizes a factorization. Here it would bound all variance.
            initial_noise = noise_model.noise.detach()
            noise_model.register_constraint("raw_noise", Positive().to(initial_noise.device))
            noise_model.noise = initial_noise
        self.mean_module = mean_module or ConstantMean()

    def forward(self, x: Tensor) -> MultivariateNormal:
        """Evaluate the latent mean.

        Args:
            x: The ``n x d`` inputs.

        Returns:
            A distribution with that mean and zero covariance. The likelihood supplies the variance.
        """
        mean = self.mean_module(x)
        return MultivariateNormal(mean, DiagLinearOperator(torch.zeros_like(mean)))

    @override
    def get_fantasy_model(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Reject this method of ``ExactGP``. Use ``given`` instead.

        Raises:
            TypeError: Always.
        """
        raise TypeError(
            "get_fantasy_model needs a kernel. Condition an Archimedean process with model.given(x, y)."
        )

    @override
    def _call_one_series(self, *args: Tensor, **kwargs: Any) -> ArchimedeanDistribution:
        if self.training or kwargs:
            raise TypeError(
                "The model of one group supports only eval mode, and takes no keyword arguments. Train the "
                "model of all the groups."
            )
        (x,) = data.convert_inputs(args, "inputs")
        likelihood = take_snapshot(self.likelihood)
        if not x.is_floating_point():
            x = x.to(likelihood.noise.dtype)
        scale = likelihood.noise.sqrt().to(x.dtype)
        scores = ScoreDistribution(likelihood.copula, None, 0)
        if self.train_inputs is not None and settings.prior_mode.off():
            data.check_compatible_inputs([x], "inputs", self.train_inputs)
            train_warp = self.likelihood.get_warp_at(self.train_inputs[0])
            latent_targets = train_warp.to_latent(data.convert_to_float(self.train_targets, [x]))
            normal_scores = (latent_targets - self.forward(*self.train_inputs).mean) / scale
            # The group's observations enter only through their count and the sum of their inverse generators.
            log_inverses = likelihood.copula.from_scores(normal_scores)
            log_sum = log_inverses.logsumexp(-1, keepdim=True)
            scores = ScoreDistribution(likelihood.copula, log_sum, log_inverses.shape[-1])
        mean = self.forward(x).mean.clone()
        return ArchimedeanDistribution(mean, scale, likelihood.get_warp_at(x), scores)
