"""Predict through the ``prediction_strategy`` of a conditioned model, in one call or in chunks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from linear_operator.operators import LowRankRootAddedDiagLinearOperator
from torch import Tensor

from ..._core import upstream
from ..._core.modules import take_snapshot
from ..conjugate_gradients import ConvergedOperator
from .deferred import DeferredCovariance
from .dispatch import build_solver_operator
from .operator import ExactCholeskyOperator
from .prior_blocks import require_joint_memory


def predict_latent(model: ExactGP, inputs: Sequence[Tensor], kwargs: dict) -> MultivariateNormal:
    """Compute the latent prediction without ``ExactGP.__call__``, which changes a process-wide setting."""
    strategy = model.prediction_strategy
    test_prior = upstream.get_test_prior(model, inputs, kwargs)
    prior_mean, test_test, test_train, batch_shape, test_shape, distribution_class = test_prior
    with use_eval_cg_tolerance(strategy.likelihood.covariance):
        mean, covariance = strategy.exact_prediction(prior_mean, test_test, test_train)
    return distribution_class(mean.view(*batch_shape, *test_shape).contiguous(), covariance)


def predict_in_chunks(model: ExactGP, inputs: Sequence[Tensor], chunk_size: int) -> MultivariateNormal:
    """Compute the latent marginals for ``chunk_size`` points at a time, and defer the joint covariance."""
    snapshot = _PredictionSnapshot(model, inputs)
    point_count = inputs[0].shape[-2]
    marginals = [
        snapshot.compute_marginals(slice(start, start + chunk_size))
        for start in range(0, point_count, chunk_size)
    ]
    mean, variance = torch.cat(marginals, -1)
    point_indices = torch.arange(point_count, device=mean.device)
    covariance = DeferredCovariance(variance, point_indices, compute_joint=snapshot.compute_joint_covariance)
    return MultivariateNormal(mean, covariance)


def use_eval_cg_tolerance(covariance: LinearOperator) -> AbstractContextManager:
    """Apply GPyTorch's process-wide CG tolerance for predictions, unless ``covariance`` would ignore it."""
    if isinstance(covariance, ExactCholeskyOperator | ConvergedOperator | LowRankRootAddedDiagLinearOperator):
        return nullcontext()
    return gpytorch.settings.cg_tolerance(gpytorch.settings.eval_cg_tolerance.value())


class _PredictionSnapshot:
    """A copy of a conditioned model and of test inputs, which later changes to them do not affect."""

    def __init__(self, model: ExactGP, inputs: Sequence[Tensor]) -> None:
        self._model = take_snapshot(model)
        self._inputs = [x.clone() for x in inputs]
        self._strategy = model.prediction_strategy

    def compute_marginals(self, chunk: slice) -> Tensor:
        """Compute the mean and the variance of the points in ``chunk``, as ``2 x batch x t``."""
        prediction = self._predict_points(chunk)
        return torch.stack([prediction.mean, prediction.lazy_covariance_matrix.diagonal()])

    def compute_joint_covariance(
        self, indices: Tensor, _variance: Tensor, noise: LinearOperator | None
    ) -> LinearOperator:
        """Compute the covariance of the points at ``indices``, plus ``noise``."""
        require_joint_memory(self._strategy.factor, len(indices))
        return build_solver_operator(self._predict_points(indices).lazy_covariance_matrix, noise)

    def _predict_points(self, index: slice | Tensor) -> MultivariateNormal:
        self._model.prediction_strategy = self._strategy  # Pickling a model drops its strategy.
        return predict_latent(self._model, [x[..., index, :] for x in self._inputs], {})
