"""Compare the exact solver with autograd through a dense Cholesky factor, and test the solver selection."""

import gc
import weakref

import gpytorch
import pytest
import torch
from gpytorch import kernels
from linear_operator import operators
from linear_operator.utils.errors import NanError
from linear_operator.utils.warnings import NumericalWarning
from support.helpers import (
    Model,
    assert_close,
    compute_model_log_density,
    compute_objective,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import settings
from gpytorch_transport.kernels import BrownianKernel, CycleKernel, HyperbolicKernel
from gpytorch_transport.solvers.conjugate_gradients import ConvergedOperator
from gpytorch_transport.solvers.exact.dispatch import build_solver_operator, compute_quadratic_and_logdet
from gpytorch_transport.solvers.exact.operator import ExactCholeskyOperator


class FeatureKernel(kernels.Kernel):
    """A user-defined RBF kernel on arbitrary features, which ignores `diag`."""

    has_lengthscale = True

    def __init__(self, features=torch.sin):
        super().__init__()
        self.features = features

    def forward(self, x1, x2, **params):
        scaled1 = self.features(x1) / self.lengthscale
        scaled2 = self.features(x2) / self.lengthscale
        return torch.exp(-(scaled1.unsqueeze(-2) - scaled2.unsqueeze(-3)).square().sum(-1))


class WhiteKernel(kernels.Kernel):
    def forward(self, x1, x2, **params):
        return torch.eye(len(x1), len(x2)) * torch.equal(x1, x2)


class DoubledRBF(kernels.RBFKernel):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)


def make_sum_with_shared_kernel():
    kernel = kernels.RBFKernel()
    return kernels.ScaleKernel(kernel) + kernel * kernel


BATCH_SHAPE = torch.Size([2])
TILEABLE_KERNELS = {
    "rbf": lambda: kernels.RBFKernel(),
    "matern_52": lambda: kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=2)),
    "matern_32": lambda: kernels.MaternKernel(1.5),
    "spectral": lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=2),
    "sum": lambda: (
        kernels.ScaleKernel(kernels.RBFKernel(active_dims=[1])) + kernels.MaternKernel(active_dims=[0])
    ),
    "product": lambda: kernels.ScaleKernel(
        kernels.RBFKernel(ard_num_dims=2) * kernels.MaternKernel(active_dims=[1])
    ),
    "shared": make_sum_with_shared_kernel,
    "hyperbolic": lambda: HyperbolicKernel(0.3, ard_num_dims=2),
    "cycle": lambda: (
        HyperbolicKernel(active_dims=[0]) * CycleKernel(active_dims=[0], batch_shape=BATCH_SHAPE)
    ),
    "batch": lambda: kernels.ScaleKernel(
        kernels.MaternKernel(ard_num_dims=2, batch_shape=BATCH_SHAPE), batch_shape=BATCH_SHAPE
    ),
    "batch_spectral": lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=2, batch_shape=BATCH_SHAPE),
    "batch_mixed": lambda: (
        kernels.ScaleKernel(kernels.RQKernel(), batch_shape=BATCH_SHAPE) + kernels.RBFKernel()
    ),
    "rq": lambda: kernels.ScaleKernel(kernels.RQKernel(ard_num_dims=2)),
    "periodic_product": lambda: kernels.ScaleKernel(
        kernels.RBFKernel() * kernels.PeriodicKernel(active_dims=[0])
    ),
    "with_linear": lambda: kernels.ScaleKernel(kernels.RBFKernel() + kernels.LinearKernel()),
    "with_rff": lambda: kernels.RBFKernel() + kernels.RFFKernel(5),
    "brownian": lambda: kernels.ScaleKernel(BrownianKernel()),
    "custom": lambda: kernels.ScaleKernel(FeatureKernel()),
    "custom_network": lambda: FeatureKernel(torch.nn.Linear(2, 3)),
    "subclass": DoubledRBF,
}


def build_operator(kernel, x, noise):
    return build_solver_operator(kernel(x), operators.DiagLinearOperator(noise))


def compute_dense_quadratic_and_logdet(matrix, residual):
    factor = torch.linalg.cholesky(matrix)
    whitened = torch.linalg.solve_triangular(factor, residual.unsqueeze(-1), upper=False)
    return whitened.square().sum((-2, -1)), 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def make_problem(kernel, row_count, x_requires_grad=True):
    """Perturb the parameters of `kernel`. Return the inputs, noise, residuals and all leaf tensors."""
    for parameter in kernel.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    x = torch.rand(row_count, 2) * 3
    noise = torch.rand(row_count) + 0.1
    residual = torch.randn(row_count)
    leaves = [noise.requires_grad_(), residual.requires_grad_()]
    if x_requires_grad:
        leaves.append(x.requires_grad_())
    return x, noise, residual, [*leaves, *kernel.parameters()]


def compute_loss(outputs):
    quadratic, logdet = outputs
    return (quadratic.sqrt() + 0.3 * logdet).sum()


def assert_matches_dense_autograd(kernel, row_count, is_tiled, x_requires_grad=True, external_tensors=()):
    x, noise, residual, leaves = make_problem(kernel, row_count, x_requires_grad)
    matrix = build_operator(kernel, x, noise)
    assert isinstance(matrix, ExactCholeskyOperator)
    assert matrix.is_tiled == is_tiled
    results = (
        compute_quadratic_and_logdet(matrix, residual),
        compute_dense_quadratic_and_logdet(kernel(x).to_dense() + noise.diag(), residual),
    )
    assert_close(*results)
    assert_close(
        *(torch.autograd.grad(compute_loss(outputs), [*leaves, *external_tensors]) for outputs in results),
        1e-8,
    )
    with torch.no_grad():
        assert_close(matrix.cholesky().to_dense(), torch.linalg.cholesky(matrix.to_dense()))


@pytest.mark.parametrize("make_kernel", TILEABLE_KERNELS.values(), ids=TILEABLE_KERNELS)
@pytest.mark.parametrize("row_count", [1, 30, 130, 530])
def test_values_and_gradients_match_dense_autograd(make_kernel, row_count):
    assert_matches_dense_autograd(make_kernel(), row_count, is_tiled=row_count == 530)


@pytest.mark.parametrize(
    ("make_kernel", "row_count", "is_tiled"),
    [
        (TILEABLE_KERNELS["matern_52"], 1610, True),
        (TILEABLE_KERNELS["batch"], 1610, True),
        (TILEABLE_KERNELS["rq"], 2810, True),
        (lambda: kernels.RBFKernel() + WhiteKernel(), 2810, False),
    ],
)
def test_scipy_factorization_of_large_matrices_matches_dense_autograd(make_kernel, row_count, is_tiled):
    assert_matches_dense_autograd(make_kernel(), row_count, is_tiled, x_requires_grad=False)


@pytest.mark.parametrize(
    "make_kernel",
    [
        lambda: FeatureKernel(lambda x: x / x.std()),
        lambda: FeatureKernel(torch.nn.BatchNorm1d(2)),
        lambda: FeatureKernel(lambda x: x * torch.linspace(1, 2, 530).unsqueeze(-1)),
        lambda: kernels.RBFKernel() + WhiteKernel(),
    ],
    ids=["statistics", "batch_norm", "data_for_each_row", "white"],
)
def test_kernel_that_depends_on_all_rows_is_not_tiled(make_kernel):
    assert_matches_dense_autograd(make_kernel(), 530, is_tiled=False)


def test_gradient_reaches_tensor_captured_by_kernel():
    scale = torch.tensor(1.3, requires_grad=True)
    assert_matches_dense_autograd(
        FeatureKernel(lambda x: x * scale), 530, is_tiled=False, external_tensors=[scale]
    )


def test_sum_of_kernel_matrices_is_tiled():
    class Sum(torch.nn.ModuleList):
        def forward(self, x):
            return (self[0](x) + self[1](x)).add_jitter(0.1)

    assert_matches_dense_autograd(Sum([kernels.RBFKernel(), kernels.MaternKernel()]), 300, is_tiled=True)


@pytest.mark.parametrize("row_count", [20, 200])
@pytest.mark.parametrize("kernel_class", [kernels.RBFKernel, kernels.MaternKernel])
def test_second_derivative_of_single_lengthscale_is_correct_or_raises(kernel_class, row_count):
    kernel = kernel_class()
    x = torch.rand(row_count, 2)
    residual = torch.randn(row_count)

    def compute_derivative(create_graph=False):
        value = compute_loss(
            compute_quadratic_and_logdet(build_operator(kernel, x, torch.full([row_count], 0.1)), residual)
        )
        return torch.autograd.grad(value, kernel.raw_lengthscale, create_graph=create_graph)[0]

    if row_count == 20:
        with pytest.raises(NotImplementedError, match="trace_mode"):
            compute_derivative(create_graph=True)
    with gpytorch.settings.trace_mode(row_count == 20):
        second_derivative = torch.autograd.grad(
            compute_derivative(create_graph=True).sum(), kernel.raw_lengthscale
        )[0]
    initial_derivative = compute_derivative()
    kernel.raw_lengthscale.data += 1e-6
    assert_close(second_derivative, (compute_derivative() - initial_derivative) / 1e-6, 1e-4)


@pytest.mark.parametrize("name", ["rbf", "matern_52", "spectral"])
@pytest.mark.parametrize(
    "times", [torch.arange(50.0) / 7, torch.linspace(0, 2, 50) ** 2], ids=["grid", "irregular"]
)
def test_batched_kernel_on_one_series_matches_gpytorch(name, times):
    options = {"batch_shape": torch.Size([9])}
    envelopes = {
        "rbf": kernels.RBFKernel(**options),
        "matern_52": kernels.MaternKernel(**options),
        "spectral": kernels.SpectralMixtureKernel(2, **options),
    }
    kernel = kernels.ScaleKernel(kernels.CosineKernel(**options), **options) * envelopes[name]
    for parameter in kernel.parameters():
        parameter.data.normal_()
    x = times.double()[:, None]
    noise = torch.full([50], 0.1)
    residual = torch.randn(9, 50)
    actual = compute_loss(compute_quadratic_and_logdet(build_operator(kernel, x, noise), residual))
    expected = compute_loss(compute_dense_quadratic_and_logdet(kernel(x).to_dense() + noise.diag(), residual))
    parameters = list(kernel.parameters())
    assert_close(actual, expected, 1e-7)
    assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters), 1e-7)


@pytest.mark.parametrize(("name", "row_count"), [("matern_52", 20), ("spectral", 200), ("batch_mixed", 520)])
def test_hessian_vector_products_match_dense_autograd(name, row_count):
    kernel = TILEABLE_KERNELS[name]()
    x, noise, residual, leaves = make_problem(kernel, row_count, x_requires_grad=False)
    directions = [torch.randn_like(leaf) for leaf in leaves]
    derivatives = []
    shared_residual = residual * leaves[-1].sum()  # This makes one input of the solver depend on another.
    with gpytorch.settings.trace_mode(True):  # Otherwise GPyTorch's second derivatives are incorrect.
        matrix = kernel(x).to_dense() + noise.diag()
    for outputs in (
        compute_quadratic_and_logdet(build_operator(kernel, x, noise), shared_residual),
        compute_dense_quadratic_and_logdet(matrix, shared_residual),
    ):
        grads = torch.autograd.grad(compute_loss(outputs), leaves, create_graph=True)
        derivatives.append(grads + torch.autograd.grad(grads, leaves, directions, retain_graph=True))
    assert_close(*derivatives, 1e-7)


@pytest.mark.parametrize(("name", "row_count"), [("rbf", 20), ("rbf", 200), ("rq", 520)])
def test_repeated_backward_pass_gives_identical_gradients(name, row_count):
    kernel = TILEABLE_KERNELS[name]()
    x, noise, residual, leaves = make_problem(kernel, row_count)
    value = compute_loss(compute_quadratic_and_logdet(build_operator(kernel, x, noise), residual))
    assert_close(*(torch.autograd.grad(value, leaves, retain_graph=True) for _ in range(2)), 0)


@pytest.mark.parametrize("name", ["matern_52", "rq"])
def test_functional_call_differentiates_substituted_parameters(name):
    class Loss(torch.nn.ModuleList):
        def forward(self):
            return compute_loss(compute_quadratic_and_logdet(build_operator(self[0], x, noise), residual))

    module = Loss([TILEABLE_KERNELS[name]()])
    x, noise, residual, _ = make_problem(module, 520)
    values = {key: (value.detach() + 0.5).requires_grad_() for key, value in module.named_parameters()}
    functional_gradients = torch.autograd.grad(
        torch.func.functional_call(module, values, ()), list(values.values())
    )
    module.load_state_dict(values, strict=False)
    assert_close(functional_gradients, torch.autograd.grad(module(), list(module.parameters())))


def test_retained_loss_releases_matrix_after_backward():
    model = Model(*make_positive_data(300), make_warped_t_likelihood())
    saved_references = []

    def record_matrix(tensor):
        if tensor.shape == (300, 300):
            saved_references.append(weakref.ref(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_matrix, lambda tensor: tensor):
        value = compute_objective(model)
    value.backward()
    gc.collect()
    assert [reference() for reference in saved_references] == [None]


def test_linear_operator_methods_match_dense_matrix():
    kernel = kernels.RBFKernel()
    x = torch.rand(900, 2)
    rhs = torch.randn(900, 3)
    matrix = build_operator(kernel, x, torch.full([900], 1e-3))
    dense = kernel(x).to_dense() + 1e-3 * torch.eye(900)
    assert_close(matrix @ rhs, dense @ rhs)
    assert_close(matrix.solve(rhs), torch.linalg.solve(dense, rhs), 1e-6)
    assert_close(matrix.solve(rhs[:, 0], rhs.T), rhs.T @ torch.linalg.solve(dense, rhs[:, 0]), 1e-6)
    assert_close(matrix.inv_quad(rhs), (rhs * torch.linalg.solve(dense, rhs)).sum(), 1e-8)
    assert_close(matrix.logdet(), dense.logdet())
    assert_close(matrix.root_decomposition().to_dense(), dense)


@pytest.mark.parametrize("row_count", [20, 200, 1610])
def test_singular_matrix_warns_of_jitter_and_nan_raises(row_count):
    kernel = kernels.RBFKernel()
    x = torch.rand(row_count // 2, 2).repeat(2, 1)
    zeros = torch.zeros(row_count)
    with pytest.warns(NumericalWarning, match="added jitter"):
        value = compute_loss(
            compute_quadratic_and_logdet(build_operator(kernel, x, zeros), torch.ones(row_count))
        )
    assert torch.autograd.grad(value, kernel.raw_lengthscale)[0].isfinite()
    kernel.raw_lengthscale.data.fill_(torch.nan)
    with pytest.raises(NanError):
        build_operator(kernel, x, zeros + 1).logdet()


@pytest.mark.parametrize(
    ("make_kernel", "expected"),
    [
        (lambda: kernels.ScaleKernel(kernels.LinearKernel()), operators.LowRankRootAddedDiagLinearOperator),
        (lambda: kernels.RFFKernel(20), operators.LowRankRootAddedDiagLinearOperator),
        (
            lambda: kernels.MultitaskKernel(kernels.RBFKernel(), 2),
            operators.KroneckerProductAddedDiagLinearOperator,
        ),
        (
            lambda: kernels.ScaleKernel(kernels.GridInterpolationKernel(kernels.RBFKernel(), 10, 2)),
            ConvergedOperator,
        ),
        (lambda: kernels.LCMKernel([kernels.RBFKernel(), kernels.MaternKernel()], 2), ExactCholeskyOperator),
    ],
)
def test_structured_kernel_selects_expected_operator(make_kernel, expected):
    covariance = make_kernel()(torch.rand(600, 2))
    noise = operators.ConstantDiagLinearOperator(torch.ones(1), covariance.shape[-1])
    assert type(build_solver_operator(covariance, noise)) is expected
    with settings.solver("cholesky"):
        assert type(build_solver_operator(covariance, noise)) is ExactCholeskyOperator


@pytest.mark.parametrize(
    ("make_setting", "is_exact"),
    [
        (lambda: settings.solver("auto"), True),
        (lambda: settings.solver("cg"), False),
        (lambda: gpytorch.settings.max_cholesky_size(800), True),
        (lambda: gpytorch.settings.max_cholesky_size(801), True),
    ],
)
def test_dense_kernel_uses_cg_only_on_request(make_setting, is_exact):
    with make_setting():
        matrix = build_operator(kernels.RBFKernel(), torch.rand(4100, 1), torch.ones(4100))
        assert isinstance(matrix, ExactCholeskyOperator) == is_exact
    assert (settings.get_solver_name(), gpytorch.settings.max_cholesky_size.value()) == ("auto", 800)


def test_cg_approximates_exact_prediction_and_objective():
    x, y = make_positive_data(200)
    test_x = torch.rand(5, 2)
    model = Model(x, y, make_warped_t_likelihood())
    expected = predict(model, test_x).quantile(0.9)
    with settings.solver("cg", tolerance=1e-4):
        assert_close(model.likelihood(model(test_x)).quantile(0.9), expected, 1e-3)
        error = abs(compute_objective(model) * 200 - compute_model_log_density(model, x, y))
    assert 1e-6 < error < 5  # CG estimates the log determinant from random probes.


def test_unknown_solver_name_raises():
    with pytest.raises(ValueError, match="solver must be one of"), settings.solver("lu"):
        pass
