"""The posteriors of the exact solver, for a dense Cholesky factor and for a structured covariance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator, to_dense, to_linear_operator
from linear_operator.operators import MatmulLinearOperator, SumLinearOperator, ZeroLinearOperator
from torch import Tensor

from ..._core.chunks import get_chunk_sizes
from ..._core.modules import broadcast_shapes
from ...kernels.evaluation import KernelCall
from ...kernels.tiles import TiledKernel
from ...settings import get_solver_name
from ..base import LatentPosterior
from . import cholesky, prior_blocks
from .deferred import DeferredCovariance
from .dispatch import build_solver_operator
from .prediction import predict_in_chunks, predict_latent, use_eval_cg_tolerance


@dataclass
class GaussianLikelihoodAdapter:
    """Provides the interface of a Gaussian likelihood on the training rows to GPyTorch's strategies.

    Attributes:
        covariance: The prior covariance plus ``noise``.
        noise: The noise covariance.
    """

    covariance: LinearOperator
    noise: LinearOperator

    def noise_covar(self, *params: Any) -> LinearOperator:
        """Return ``noise``, as the noise model of a ``GaussianLikelihood`` does."""
        return self.noise

    def __call__(self, prior: MultivariateNormal, *params: Any) -> MultivariateNormal:
        """Return ``prior`` with the noisy covariance."""
        return type(prior)(prior.mean, self.covariance)


class StructuredPosterior(LatentPosterior):
    """Predicts through the strategy that GPyTorch selects for a structured covariance."""

    def __init__(self, strategy: DefaultPredictionStrategy) -> None:
        self._strategy = strategy

    @property
    @override
    def prediction_strategy(self) -> DefaultPredictionStrategy:
        return self._strategy

    @override
    def predict(
        self, model: ExactGP, inputs: Sequence[Tensor], kwargs: dict, chunk_entries: int
    ) -> MultivariateNormal:
        return predict_latent(model, inputs, kwargs)

    @override
    def compute_quadratic(self) -> Tensor:
        # Each strategy stores its `mean_cache` in a different basis, so this solves the system again.
        strategy = self._strategy
        residual = strategy.train_labels - strategy.train_prior_dist.loc
        return solve_quadratic(strategy.likelihood.covariance, residual)


class CholeskyPosterior(DefaultPredictionStrategy, LatentPosterior):
    """Predicts exactly from a cached Cholesky factor, so ``fast_pred_var`` has no effect.

    Args:
        inputs: The ``batch x n x d`` training inputs.
        prior: The latent prior at ``inputs``.
        values: The latent targets.
        likelihood: Holds the covariance of ``values``.
        factor: The lower Cholesky factor of that covariance.
    """

    def __init__(
        self,
        inputs: list[Tensor],
        prior: MultivariateNormal,
        values: Tensor,
        likelihood: GaussianLikelihoodAdapter,
        factor: Tensor,
    ) -> None:
        super().__init__(inputs, prior, values, likelihood)
        self.factor = factor
        residual = (self.train_labels - prior.loc).to(factor.dtype)
        self._whitened_residual = cholesky.whiten(factor, residual.unsqueeze(-1))
        self._alpha = torch.linalg.solve_triangular(factor.mT, self._whitened_residual, upper=True)

    @property
    @override
    def mean_cache(self) -> Tensor:
        return self._alpha.squeeze(-1)

    @override
    def predict(
        self, model: ExactGP, inputs: Sequence[Tensor], kwargs: dict, chunk_entries: int
    ) -> MultivariateNormal:
        min_chunk_size = get_chunk_sizes().min_prediction_points
        chunk_size = max(chunk_entries // model.train_targets.numel(), min_chunk_size)
        supports_chunks = not kwargs and len(self.train_shape) == 1
        is_large = inputs[0].shape[-2] > 2 * chunk_size
        if supports_chunks and is_large and gpytorch.settings.skip_posterior_variances.off():
            return predict_in_chunks(model, inputs, chunk_size)
        return predict_latent(model, inputs, kwargs)

    @override
    def compute_quadratic(self) -> Tensor:
        return self._whitened_residual.square().sum((-2, -1))

    @override
    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        cross_covariance = to_dense(test_train_covar)
        mean = test_mean + self.compute_mean_shift(cross_covariance)
        if gpytorch.settings.skip_posterior_variances.on():
            return mean, ZeroLinearOperator(*test_test_covar.shape, dtype=mean.dtype, device=mean.device)
        whitened_cross = self.whiten(cross_covariance)
        point_count = cross_covariance.shape[-2]
        is_eager = prior_blocks.is_covariance_eager(point_count, self.factor.shape[:-2])
        if is_eager and not isinstance(test_test_covar, TiledKernel):
            return mean, to_linear_operator(to_dense(test_test_covar) - whitened_cross.mT @ whitened_cross)
        variance = test_test_covar.diagonal() - whitened_cross.square().sum(-2)
        point_indices = torch.arange(point_count, device=mean.device)
        compute_joint = partial(_compute_joint_covariance, test_test_covar, whitened_cross)
        return mean, DeferredCovariance(variance, point_indices, compute_joint=compute_joint)

    def evaluate_test_prior(self, mean: Mean, kernel: Kernel, x: Tensor) -> tuple | None:
        """Evaluate the prior of a model whose ``forward`` only applies ``mean`` and ``kernel``.

        This skips the joint prior and its lazy operators, whose overhead dominates for a few points.

        Returns:
            The result of ``ExactGP._get_test_prior_mean_and_covariances`` at ``x``, or None if ``kernel``
            needs the joint prior.
        """
        (train_x,) = self.train_inputs
        if train_x.dtype != x.dtype:
            return None
        call = KernelCall.from_inputs(kernel, train_x, x)
        if not call.supports_blocks():
            return None
        test_test, test_train = prior_blocks.evaluate_test_blocks(call, self.factor.shape[:-2])
        test_mean = mean(x)
        batch_shape = broadcast_shapes(test_train.batch_shape, test_mean.shape[:-1], self._alpha.shape[:-2])
        return test_mean, test_test, test_train, batch_shape, test_mean.shape[-1:], MultivariateNormal

    def compute_mean_shift(self, cross_covariance: Tensor) -> Tensor:
        """Compute the posterior mean minus the prior mean, from the ``... x t x n`` test-train covariance."""
        return (cross_covariance.to(self.factor.dtype) @ self._alpha).squeeze(-1)

    def whiten(self, cross_covariance: Tensor) -> Tensor:
        """Compute ``V = factor^-1 @ cross_covariance'``. Conditioning subtracts ``V' V`` from the prior."""
        return cholesky.whiten(self.factor, cross_covariance.to(self.factor.dtype).mT)


def solve_quadratic(covariance: LinearOperator, residual: Tensor) -> Tensor:
    """Compute ``r' A^-1 r`` for a ``... x n`` residual, at the CG tolerance of predictions."""
    column = residual.unsqueeze(-1)
    with use_eval_cg_tolerance(covariance):
        return (column * covariance.solve(column)).sum((-2, -1))


def split_test_blocks(
    joint: LinearOperator, strategy: DefaultPredictionStrategy
) -> tuple[LinearOperator, LinearOperator]:
    """Return the test-test and test-train blocks of ``joint``, in the form that ``strategy`` needs.

    Args:
        joint: The prior covariance of the training rows, followed by the test points.
        strategy: The ``prediction_strategy`` of the conditioned model.
    """
    if isinstance(strategy, CholeskyPosterior):
        return prior_blocks.split_dense_blocks(joint, strategy.num_train, strategy.factor.shape[:-2])
    return prior_blocks.split_structured_blocks(joint, strategy.num_train)


def _compute_joint_covariance(
    prior_covariance: LinearOperator,
    whitened_cross: Tensor,
    indices: Tensor,
    _variance: Tensor,
    noise: LinearOperator | None,
) -> LinearOperator:
    """Compute the posterior covariance of the test points at ``indices``, plus ``noise``."""
    prior_blocks.require_joint_memory(whitened_cross, len(indices))
    if not torch.equal(indices, torch.arange(prior_covariance.shape[-1], device=indices.device)):
        prior_covariance = prior_covariance[..., indices, :][..., indices]
        whitened_cross = whitened_cross[..., indices]
    if get_solver_name() == "cg":
        update = MatmulLinearOperator(whitened_cross.mT, -whitened_cross)
        return build_solver_operator(SumLinearOperator(prior_covariance, update), noise)
    covariance = prior_covariance.to_dense() - whitened_cross.mT @ whitened_cross
    return build_solver_operator(to_linear_operator(covariance), noise)
