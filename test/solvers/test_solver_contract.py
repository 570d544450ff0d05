"""The contract of `Solver`, checked for every implementation against dense formulas.

Each approximate solver is configured so that it is exact. A new solver must be added to `CASES`.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gpytorch
import pytest
import torch
from gpytorch import kernels
from linear_operator.operators import DiagLinearOperator, LowRankRootAddedDiagLinearOperator
from scipy import stats
from support.helpers import Model, NeighborModel, SparseModel, assert_close

from gpytorch_transport import TransportLikelihood, settings, solvers
from gpytorch_transport.solvers.base import Solver, TrainingSet
from gpytorch_transport.solvers.conjugate_gradients import ConvergedOperator
from gpytorch_transport.solvers.exact.dispatch import build_solver_operator
from gpytorch_transport.solvers.exact.operator import ExactCholeskyOperator
from gpytorch_transport.solvers.exact.solver import ExactSolver
from gpytorch_transport.solvers.inducing import InducingSolver
from gpytorch_transport.solvers.vecchia.solver import NeighborSolver

ROW_COUNT = 12
SELECTED_ROWS = [1, 4, 11]
# CG estimates the log determinant and its gradient from this many random probe vectors.
PROBE_COUNT = 2000


def make_matern_kernel(batch_shape):
    matern = kernels.MaternKernel(1.5, ard_num_dims=2, batch_shape=batch_shape)
    return kernels.ScaleKernel(matern, batch_shape=batch_shape)


def make_linear_kernel(batch_shape):
    return kernels.LinearKernel(batch_shape=batch_shape)


def make_inducing_model(x, *args):
    return SparseModel(x, *args, inducing_points=x)


@dataclass(frozen=True)
class SolverCase:
    """How to obtain one solver, and the accuracy that it must reach."""

    solver_class: type[Solver]
    make_model: Callable = Model
    make_kernel: Callable = make_matern_kernel
    solver_name: str = "auto"
    operator_class: type | None = None
    tolerance: float = 1e-9
    has_stochastic_logdet: bool = False

    @property
    def logdet_tolerance(self):
        return 0.1 if self.has_stochastic_logdet else self.tolerance


CASES = {
    "cholesky": SolverCase(ExactSolver, operator_class=ExactCholeskyOperator),
    "cg": SolverCase(
        ExactSolver,
        solver_name="cg",
        operator_class=ConvergedOperator,
        tolerance=1e-5,
        has_stochastic_logdet=True,
    ),
    "low_rank": SolverCase(
        ExactSolver, make_kernel=make_linear_kernel, operator_class=LowRankRootAddedDiagLinearOperator
    ),
    "neighbors": SolverCase(NeighborSolver, partial(NeighborModel, neighbors=ROW_COUNT), tolerance=1e-7),
    "inducing": SolverCase(InducingSolver, make_inducing_model, tolerance=1e-7),
}
# The batch shapes of the inputs, of the kernel and of the targets.
BATCH_SHAPES = {
    "unbatched": ((), (), ()),
    "batched_inputs": ((2,), (), (2,)),
    "batched_kernel": ((), (2,), ()),
    "batched_targets": ((), (), (2,)),
}


class Problem:
    """A solver with its arguments, and the dense matrix `A` that it must reproduce."""

    def __init__(self, case, input_batch_shape, kernel_batch_shape, target_batch_shape):
        self.x = 3 * torch.rand(*input_batch_shape, ROW_COUNT, 2)
        self.values = torch.randn(*target_batch_shape, ROW_COUNT, requires_grad=True)
        self.noise_variances = (0.1 + torch.rand(ROW_COUNT)).requires_grad_()
        self.kernel = case.make_kernel(torch.Size(kernel_batch_shape))
        self.model = case.make_model(self.x, self.values.detach(), TransportLikelihood(), self.kernel)
        for parameter in [*self.kernel.parameters(), *self.model.mean_module.parameters()]:
            parameter.data += 0.3 * torch.randn_like(parameter)
        self.prior = self.model.forward(self.x)
        self.solver = self.model._solver_factory.create_solver(self.model, self.prior, [self.x], {})
        self.noise = DiagLinearOperator(self.noise_variances)
        self.residual = self.values - self.prior.mean
        self.matrix = self.kernel(self.x).to_dense() + self.noise_variances.diag()

    def condition(self):
        """Return the posterior, installed in the model as it is before a prediction."""
        self.model.eval()
        posterior = self.solver.condition(TrainingSet([self.x], self.prior, self.values, self.noise))
        self.model.prediction_strategy = posterior.prediction_strategy
        return posterior


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    with settings.solver(request.param.solver_name):
        yield request.param


@pytest.fixture
def use_many_probes():
    with gpytorch.settings.num_trace_samples(PROBE_COUNT):
        yield


@pytest.fixture(params=BATCH_SHAPES.values(), ids=BATCH_SHAPES)
def problem(request, case):
    return Problem(case, *request.param)


def solve_dense(matrix, residual):
    """Return `A^-1 r`, the diagonal of `A^-1` and `r' A^-1 r`."""
    inverse = torch.linalg.inv(matrix)
    alpha = (inverse @ residual.unsqueeze(-1)).squeeze(-1)
    return alpha, inverse.diagonal(dim1=-2, dim2=-1), (alpha * residual).sum(-1)


def assert_close_after_broadcast(actual, expected, tolerance):
    """A result may omit the batch dimensions along which it is constant, but must not add any."""
    assert_close(actual.expand_as(expected), expected, tolerance)


def assert_value_and_gradients_close(actual, expected, problem, tolerance):
    assert_close(actual, expected, tolerance)
    leaves = [problem.values, problem.noise_variances, *problem.kernel.parameters()]
    weights = 0.5 + torch.rand_like(expected)  # Unequal weights detect swapped batch elements.
    differentiate = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
    assert_close(differentiate(actual, leaves, weights), differentiate(expected, leaves, weights), tolerance)


def find_subclasses(cls):
    return {subclass for child in cls.__subclasses__() for subclass in (child, *find_subclasses(child))}


def test_every_concrete_solver_in_the_package_has_a_case():
    for module in pkgutil.walk_packages(solvers.__path__, f"{solvers.__name__}."):
        importlib.import_module(module.name)
    concrete_classes = {
        cls
        for cls in find_subclasses(Solver)
        if cls.__module__.startswith("gpytorch_transport.") and not inspect.isabstract(cls)
    }
    assert concrete_classes == {case.solver_class for case in CASES.values()}


def test_case_selects_the_expected_implementation(case, problem):
    assert type(problem.solver) is case.solver_class
    if case.operator_class is not None:
        assert type(build_solver_operator(problem.solver.covariance, problem.noise)) is case.operator_class


@pytest.mark.usefixtures("use_many_probes")
def test_quadratic_and_logdet_give_scipy_log_density(case):
    problem = Problem(case, *BATCH_SHAPES["unbatched"])
    quadratic, logdet = problem.solver.compute_quadratic_and_logdet(problem.noise, problem.residual)
    normal = stats.multivariate_normal(cov=problem.matrix.detach().numpy())
    expected = normal.logpdf(problem.residual.detach().numpy()) - ROW_COUNT * stats.norm.logpdf(0)
    assert_close(-(quadratic + logdet) / 2, expected, case.logdet_tolerance)


def test_quadratic_and_its_gradients_match_dense_autograd(case, problem):
    quadratic, _ = problem.solver.compute_quadratic_and_logdet(problem.noise, problem.residual)
    *_, expected = solve_dense(problem.matrix, problem.residual)
    assert_value_and_gradients_close(quadratic, expected, problem, case.tolerance)


@pytest.mark.usefixtures("use_many_probes")
def test_logdet_and_its_gradients_match_dense_autograd(case, problem):
    quadratic, logdet = problem.solver.compute_quadratic_and_logdet(problem.noise, problem.residual)
    expected = problem.matrix.logdet().expand_as(quadratic)
    assert_value_and_gradients_close(logdet.expand_as(quadratic), expected, problem, case.logdet_tolerance)


@torch.no_grad()
def test_leave_one_out_matches_dense_inverse(case, problem):
    alpha, precision = problem.solver.compute_leave_one_out(problem.noise, problem.residual)
    expected_alpha, expected_precision, _ = solve_dense(problem.matrix, problem.residual)
    assert_close(alpha, expected_alpha, case.tolerance)
    assert_close_after_broadcast(precision, expected_precision.expand_as(alpha), case.tolerance)


@pytest.mark.parametrize("added_variance", [0.0, 1e6])
@torch.no_grad()
def test_cavities_match_dense_inverse_for_small_and_large_noise(case, problem, added_variance):
    rows = torch.tensor(SELECTED_ROWS)
    added_variances = torch.zeros(ROW_COUNT).index_fill(0, rows[:1], added_variance)
    noise = DiagLinearOperator(problem.noise_variances + added_variances)
    alpha, precision = problem.solver.compute_cavities(noise, problem.residual, rows)
    dense_alpha, dense_precision, _ = solve_dense(problem.matrix + added_variances.diag(), problem.residual)
    expected_precision = dense_precision[..., rows]
    # Both terms are tiny for a very noisy row, so they are compared relative to the expected precision.
    assert_close(alpha / expected_precision, dense_alpha[..., rows] / expected_precision, case.tolerance)
    assert_close_after_broadcast(precision / expected_precision, torch.ones_like(alpha), case.tolerance)


@pytest.mark.parametrize("row_indices", [SELECTED_ROWS, range(ROW_COUNT)], ids=["some_rows", "all_rows"])
@torch.no_grad()
def test_repeated_solve_matches_dense_inverse(case, problem, row_indices):
    rows = torch.tensor(row_indices)
    solve_rows = problem.solver.prepare_repeated_solve(problem.noise, problem.residual, rows)
    for _ in range(2):
        offset = torch.randn_like(problem.residual[..., rows])
        variance = torch.rand_like(offset)
        alpha, precision, compute_quadratic = solve_rows(offset, variance)
        matrix = (
            problem.matrix + torch.zeros_like(problem.residual).index_add(-1, rows, variance).diag_embed()
        )
        dense_alpha, dense_precision, quadratic = solve_dense(
            matrix, problem.residual.index_add(-1, rows, offset)
        )
        assert_close(alpha, dense_alpha[..., rows], case.tolerance)
        assert_close(precision, dense_precision[..., rows], case.tolerance)
        assert_close(compute_quadratic(), quadratic, case.tolerance)


@torch.no_grad()
def test_posterior_matches_dense_conditional(case, problem):
    test_x = 3 * torch.rand(5, 2)
    posterior = problem.condition()
    prediction = posterior.predict(problem.model, [test_x], {}, chunk_entries=2**20)

    alpha, _, quadratic = solve_dense(problem.matrix, problem.residual)
    cross = problem.kernel(test_x.expand(*problem.x.shape[:-2], -1, -1), problem.x).to_dense()
    mean = problem.model.mean_module(test_x) + (cross @ alpha.unsqueeze(-1)).squeeze(-1)
    covariance = problem.kernel(test_x).to_dense() - cross @ torch.linalg.solve(problem.matrix, cross.mT)
    covariance = covariance.expand(*mean.shape, -1)
    assert_close(prediction.mean, mean, case.tolerance)
    assert_close(prediction.variance, covariance.diagonal(dim1=-2, dim2=-1), case.tolerance)
    assert_close_after_broadcast(prediction.covariance_matrix, covariance, case.tolerance)
    assert_close(posterior.compute_quadratic(), quadratic, case.tolerance)
