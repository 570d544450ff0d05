"""The counterpart of GPyTorch's ``LeaveOneOutPseudoLikelihood`` for transport likelihoods."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from .._core import upstream
from ..distributions import TransportPrior


class TransportLeaveOneOutPseudoLikelihood(ExactMarginalLogLikelihood):
    """The mean log density of each target given all other targets, in data units, plus the log priors.

    It is constructed and called like ``ExactMarginalLogLikelihood``, and is maximized in the same way. In a
    multitask model, each entry of the targets is held out separately, not each row.

    Args:
        likelihood: The transport likelihood of ``model``.
        model: A transport model with an exact solver.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from gpytorch_transport import TransportLeaveOneOutPseudoLikelihood, TransportLikelihood
        >>> from gpytorch_transport.models import ConstantMeanGP
        >>> from gpytorch_transport.transports import Log
        >>> x = torch.linspace(0, 3, 8)
        >>> y = x.sin().exp()
        >>> model = ConstantMeanGP(x, y, TransportLikelihood(warp=Log()), RBFKernel())
        >>> objective = TransportLeaveOneOutPseudoLikelihood(model.likelihood, model)
        >>> loss = -objective(model(x), y)
        >>> loss.shape, loss.requires_grad
        (torch.Size([]), True)
    """

    def forward(
        self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        """Compute the leave-one-out objective.

        Args:
            function_dist: The output of the model at its training inputs, in train mode.
            target: The ``batch x n`` training targets in data units, or ``batch x n x tasks``.
            *params: Further positional arguments of the likelihood.
            **kwargs: Keyword arguments of the likelihood.

        Returns:
            The objective in nats per target, with shape ``batch``.

        Raises:
            TypeError: If the likelihood is not a transport likelihood, the model is in eval mode, or its
                solver is not exact.
        """
        target_prior = self.likelihood(function_dist, *params, **kwargs)
        if not isinstance(target_prior, TransportPrior):
            raise TypeError(
                "This loss needs a transport likelihood and the model's output in train mode. In eval "
                "mode, use model.leave_one_out()."
            )
        if not target_prior.solver.is_exact:
            raise TypeError(
                "This loss has gradients for an exact model only. Train with ExactMarginalLogLikelihood, and "
                "use model.leave_one_out() for the predictions."
            )
        predictions = target_prior.leave_one_out(target)
        log_densities = predictions.log_prob(self.likelihood.clip_outliers(target))
        log_densities = log_densities.flatten(-len(target_prior.event_shape))
        total = upstream.add_priors_and_loss_terms(self, log_densities.sum(-1), params)
        return total / log_densities.shape[-1]
