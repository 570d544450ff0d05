"""The interfaces between models and solvers.

A model holds a :class:`SolverFactory`. For each evaluation of the prior, the factory creates a
:class:`Solver` for that covariance matrix. The solver supplies the quadratic form and the log determinant of
the loss, and a :class:`LatentPosterior` for predictions. All three receive only Gaussian observations in
latent units.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from torch import Tensor

from .noise import add_variance, scatter_rows

#: Maps offsets and extra variances at some rows to ``A^-1 r`` and ``diag(A^-1)`` at those rows, and to a
#: function that computes ``r' A^-1 r``, which only a non-Gaussian copula calls.
RepeatedSolve = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Callable[[], Tensor]]]


class TrainingSet(NamedTuple):
    """The Gaussian observations on which a solver conditions.

    Attributes:
        inputs: The ``batch x n x d`` training inputs.
        prior: The latent prior at ``inputs``.
        values: The latent targets, with the event shape of ``prior``.
        noise: Their noise covariance.
    """

    inputs: list[Tensor]
    prior: MultivariateNormal
    values: Tensor
    noise: LinearOperator | None


class LatentPosterior(ABC):
    """The latent Gaussian process, conditioned on a training set."""

    @property
    def prediction_strategy(self) -> Any:
        """The object that the model stores as GPyTorch's ``prediction_strategy``."""
        return self

    @abstractmethod
    def predict(
        self, model: ExactGP, inputs: Sequence[Tensor], kwargs: dict, chunk_entries: int
    ) -> MultivariateNormal:
        """Compute the noise-free latent prediction.

        Args:
            model: The conditioned model, whose ``forward`` gives the prior at ``inputs``.
            inputs: The ``batch x t x d`` test inputs.
            kwargs: The keyword arguments of ``forward``.
            chunk_entries: The approximate size limit of a dense test-train covariance.
        """

    @abstractmethod
    def compute_quadratic(self) -> Tensor:
        """Compute ``r' A^-1 r`` for the residuals ``r`` of the training set."""


class Solver(ABC):
    """Linear algebra on ``A = covariance + noise``. Residuals have shape ``... x n``.

    Args:
        covariance: The prior covariance of the training rows. ``InducingSolver`` prepends its points.
    """

    #: Whether the results are those of the covariance itself, and not of an approximation to it.
    is_exact = False

    def __init__(self, covariance: LinearOperator) -> None:
        self.covariance = covariance

    @abstractmethod
    def compute_quadratic_and_logdet(
        self, noise: LinearOperator | None, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute ``r' A^-1 r`` and ``log det A``. A variational solver adds its penalty to the latter."""

    @abstractmethod
    def compute_leave_one_out(self, noise: LinearOperator | None, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Compute ``A^-1 r`` and the diagonal of ``A^-1``, which predict each row from the others."""

    @abstractmethod
    def condition(self, data: TrainingSet, earlier: LatentPosterior | None = None) -> LatentPosterior:
        """Condition on ``data``. A solver may extend ``earlier``, a posterior given the first rows."""

    def compute_cavities(
        self, noise: LinearOperator | None, residual: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the leave-one-out terms at ``rows``, accurately even if their noise is very large."""
        alpha, precision = self.compute_leave_one_out(noise, residual)
        return alpha[..., rows], precision[..., rows]

    def prepare_repeated_solve(
        self, noise: LinearOperator | None, residual: Tensor, rows: Tensor
    ) -> RepeatedSolve:
        """Prepare to compute the cavities of ``rows`` many times, while their values and noise change."""

        def solve_rows(offset: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Callable[[], Tensor]]:
            shifted = residual + scatter_rows(offset, rows, residual)
            total_noise = add_variance(noise, scatter_rows(variance, rows, residual))
            alpha, precision = self.compute_cavities(total_noise, shifted, rows)
            return alpha, precision, lambda: self.compute_quadratic_and_logdet(total_noise, shifted)[0]

        return solve_rows

    def detach(self) -> Self:
        """Return a copy for use without gradients, so that this covariance caches no graph-free result."""
        solver = copy.copy(self)
        solver.covariance = self.covariance.detach()
        return solver


class SolverFactory(ABC):
    """Creates the solvers of one model, and tells ``fit`` how their cost grows.

    Copies of a model share a factory. So a method that changes its state returns a new factory.
    """

    #: Whether the factory caches a structure that depends on the hyperparameters, such as neighbor sets.
    has_cache = False

    @abstractmethod
    def create_solver(
        self, model: ExactGP, prior: MultivariateNormal, inputs: Sequence[Tensor], kwargs: dict
    ) -> Solver:
        """Create the solver for ``prior``, which is ``model.forward(*inputs, **kwargs)``."""

    @abstractmethod
    def is_cubic_on(self, row_count: int) -> bool:
        """Whether ``row_count`` rows are solved through their full covariance matrix."""

    def order_rows(self, x: Tensor, generator: torch.Generator, scattered_count: int) -> Tensor:
        """Order the rows of ``x`` for the growing subsets of a fit.

        At least the first ``scattered_count`` rows are an independent random sample.
        """
        return torch.randperm(x.shape[-2], generator=generator, device="cpu")

    def copy_for_fit(self, row_count: int | None) -> Self:
        """Return the factory for a fit to ``row_count`` rows, or with None for use outside a fit."""
        return self

    def copy_without_cache(self) -> Self:
        """Return a factory that computes any cached structure again."""
        return self
