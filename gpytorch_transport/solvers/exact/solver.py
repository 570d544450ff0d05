"""The solver of the unapproximated covariance, by Cholesky or by LinearOperator's structured methods."""

from collections.abc import Sequence
from typing import override

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import prediction_strategy
from linear_operator import LinearOperator
from torch import Tensor

from ..base import LatentPosterior, RepeatedSolve, Solver, SolverFactory, TrainingSet
from .cholesky import extend_factor, whiten
from .dispatch import build_solver_operator, compute_quadratic_and_logdet
from .elimination import eliminate_other_rows
from .operator import ExactCholeskyOperator
from .posterior import CholeskyPosterior, GaussianLikelihoodAdapter, StructuredPosterior


class ExactSolver(Solver):
    """Solves a dense covariance by Cholesky, and delegates a structured one to LinearOperator."""

    is_exact = True

    @override
    def compute_quadratic_and_logdet(
        self, noise: LinearOperator | None, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        return compute_quadratic_and_logdet(build_solver_operator(self.covariance, noise), residual)

    @override
    def compute_leave_one_out(self, noise: LinearOperator | None, residual: Tensor) -> tuple[Tensor, Tensor]:
        factor = ExactCholeskyOperator.from_sum(self.covariance, noise).cholesky().to_dense()
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        inverse_factor = whiten(factor, identity)
        whitened = inverse_factor @ residual.to(factor.dtype).unsqueeze(-1)
        alpha = (inverse_factor.mT @ whitened).squeeze(-1)
        return alpha, inverse_factor.square().sum(-2)

    @override
    def condition(self, data: TrainingSet, earlier: LatentPosterior | None = None) -> LatentPosterior:
        covariance = build_solver_operator(self.covariance, data.noise)
        likelihood = GaussianLikelihoodAdapter(covariance, data.noise)
        if not isinstance(covariance, ExactCholeskyOperator):
            return StructuredPosterior(prediction_strategy(data.inputs, data.prior, data.values, likelihood))
        if isinstance(earlier, CholeskyPosterior) and earlier.num_train < covariance.shape[-1]:
            new_rows = covariance[..., earlier.num_train :, :].to_dense().to(earlier.factor.dtype)
            factor = extend_factor(earlier.factor, new_rows)
        else:
            factor = covariance.cholesky().to_dense()
        return CholeskyPosterior(data.inputs, data.prior, data.values, likelihood, factor)

    @override
    def prepare_repeated_solve(
        self, noise: LinearOperator | None, residual: Tensor, rows: Tensor
    ) -> RepeatedSolve:
        if len(rows) < residual.shape[-1]:
            return eliminate_other_rows(self.covariance, noise, residual, rows)
        return super().prepare_repeated_solve(noise, residual, rows)


class ExactSolverFactory(SolverFactory):
    """Creates an :class:`ExactSolver` at every size."""

    @override
    def create_solver(
        self, model: ExactGP, prior: MultivariateNormal, inputs: Sequence[Tensor], kwargs: dict
    ) -> Solver:
        return ExactSolver(prior.lazy_covariance_matrix)

    @override
    def is_cubic_on(self, row_count: int) -> bool:
        return True
