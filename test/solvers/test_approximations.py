"""Compare the nearest-neighbor and inducing-point solvers with the exact model and with dense formulas."""

import copy
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support.helpers import (
    LogNormalMixing,
    Model,
    NeighborModel,
    SparseModel,
    apply_box_cox,
    assert_close,
    compute_dense_log_density,
    compute_objective,
    compute_value_and_gradients,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)
from torch.utils._python_dispatch import TorchDispatchMode

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLeaveOneOutPseudoLikelihood,
    TransportLikelihood,
    TransportRegressor,
    average,
    fit,
)
from gpytorch_transport.kernels import HyperbolicKernel
from gpytorch_transport.regressor import approximations
from gpytorch_transport.solvers.distributed import Shard
from gpytorch_transport.solvers.exact import deferred
from gpytorch_transport.solvers.vecchia.search import BatchedSpatialIndex
from gpytorch_transport.transports import BoxCox, LocationScale, ScaleMixture, SinhArcsinh, StudentT

ROW_COUNT = 24
parametrize_model_class = pytest.mark.parametrize("model_class", [NeighborModel, SparseModel])


@pytest.fixture
def use_small_chunks(set_chunk_sizes):
    set_chunk_sizes(neighbor_entries=3000, torch_tile_entries=64, min_inducing_rows=5, sequential_rows=4)


def make_matern_kernel(**options):
    return kernels.ScaleKernel(kernels.MaternKernel(1.5, **options), batch_shape=options.get("batch_shape"))


BATCH_SHAPE = torch.Size([2])
CASES = {
    "closed_form": lambda: (
        *make_positive_data(ROW_COUNT),
        make_warped_t_likelihood(),
        make_matern_kernel(ard_num_dims=2),
    ),
    "autograd": lambda: (
        *make_positive_data(ROW_COUNT),
        TransportLikelihood(warp=SinhArcsinh(), copula=ScaleMixture(LogNormalMixing())),
        kernels.MaternKernel(0.5) + kernels.LinearKernel() * kernels.RQKernel(active_dims=[1]),
    ),
    "known_noise": lambda: (
        *make_positive_data(ROW_COUNT),
        FixedNoiseTransportLikelihood(
            torch.rand(ROW_COUNT) + 0.1, True, warp=[BoxCox(), LocationScale(gpytorch.means.LinearMean(2))]
        ),
        HyperbolicKernel(),
    ),
    "batch_of_kernels": lambda: (
        *make_positive_data(ROW_COUNT),
        make_warped_t_likelihood(),
        make_matern_kernel(batch_shape=BATCH_SHAPE),
    ),
    "batch_of_inputs": lambda: (
        *make_positive_data(ROW_COUNT, batch=BATCH_SHAPE),
        make_warped_t_likelihood(batch_shape=BATCH_SHAPE),
        make_matern_kernel(),
    ),
    "batch_of_targets": lambda: (
        torch.rand(ROW_COUNT, 2),
        torch.rand(2, ROW_COUNT),
        make_warped_t_likelihood(),
        make_matern_kernel(),
    ),
}


def make_equivalent_models(model_class, x, y, *modules):
    """Return an exact model, and an approximate one with every row as a neighbor or an inducing point."""
    exact = Model(x, y, *modules)
    for parameter in exact.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    modules = copy.deepcopy([exact.likelihood, exact.covar_module, exact.mean_module])
    options = {"neighbors": x.shape[-2]} if model_class is NeighborModel else {"inducing_points": x}
    return exact, model_class(x, y, *modules, **options)


def compute_statistics(model, x, y):
    """Return statistics of the prediction at `x`, and a gradient with respect to `x`."""
    x = x.clone().requires_grad_()
    noisy = predict(model, x)
    noise_free = predict(model, x, noise=False)
    mean = noisy.mean
    log_density = noisy.log_prob(y)
    statistics = [mean, noisy.variance, noisy.quantile(0.1), log_density, noise_free.covariance_matrix]
    return [*statistics, *torch.autograd.grad(mean.sum() + log_density.sum(), x)]


@parametrize_model_class
@pytest.mark.parametrize("make_arguments", CASES.values(), ids=CASES)
def test_approximation_with_all_rows_matches_exact_model(model_class, make_arguments, use_small_chunks):
    exact, approximate = make_equivalent_models(model_class, *make_arguments())
    assert_close(compute_value_and_gradients(approximate), compute_value_and_gradients(exact), 1e-7)
    assert_close(approximate.leave_one_out().quantile(0.3), exact.leave_one_out().quantile(0.3), 1e-7)
    x, y = make_positive_data(9)
    assert_close(compute_statistics(approximate, x, y), compute_statistics(exact, x, y), 1e-7)


@parametrize_model_class
def test_fantasies_batched_inputs_and_slices_match_exact_model(model_class):
    x, y = make_positive_data(4, batch=[3])
    results = []
    for model in make_equivalent_models(model_class, *CASES["closed_form"]()):
        prediction = predict(model, x)
        sliced = predict(model, x[0])[1:3]
        fantasy = model.get_fantasy_model(model.train_inputs[0][:2], y[:, :2])
        results.append([prediction.log_prob(y), sliced.covariance_matrix, predict(fantasy, x[0]).median])
    assert_close(*results, 1e-7)


@parametrize_model_class
def test_feature_network_gradients_match_exact_model(model_class, use_small_chunks):
    network = torch.nn.Linear(2, 3)
    results = []
    for model in make_equivalent_models(model_class, *CASES["closed_form"]()[:3], make_matern_kernel()):
        model.network = network
        model.forward = lambda x, model=model: type(model).forward(model, network(x).tanh())
        results.append(compute_value_and_gradients(model))
    assert_close(*results, 1e-6)


def test_neighbor_density_is_product_of_conditionals(use_small_chunks):
    x, y = make_positive_data(40)
    model = NeighborModel(x, y, make_warped_t_likelihood(), make_matern_kernel(ard_num_dims=2), neighbors=4)
    model.covar_module.base_kernel.lengthscale = torch.tensor([0.2, 2.0])
    matrix = (model.covar_module(x).to_dense() + model.likelihood.noise * torch.eye(40)).detach()
    scaled = x / torch.tensor([0.2, 2.0])
    order = BatchedSpatialIndex(scaled).first_order.tolist()
    precision = torch.zeros(40, 40)
    for position, row in enumerate(order):
        neighbors = sorted(order[:position], key=lambda other: (scaled[other] - scaled[row]).norm())[:4]
        coefficients = torch.eye(40)[row]
        coefficients[neighbors] = -torch.linalg.solve(matrix[neighbors][:, neighbors], matrix[neighbors, row])
        precision += coefficients.outer(coefficients) / (coefficients @ matrix @ coefficients)
    assert_close(
        compute_objective(model) * 40, compute_dense_log_density(torch.zeros(40), precision.inverse(), y)
    )


def test_inducing_objective_matches_titsias_bound_and_gpytorch_sgpr(use_small_chunks):
    x, y = make_positive_data(40)
    inducing_points = torch.rand(7, 2) * 2
    sparse = SparseModel(
        x,
        y,
        make_warped_t_likelihood(),
        make_matern_kernel(),
        inducing_points=inducing_points,
        learn_inducing_locations=True,
    )
    likelihood = make_warped_t_likelihood()
    sgpr = Model(
        x,
        y,
        likelihood,
        kernels.InducingPointKernel(make_matern_kernel(), inducing_points.clone(), likelihood),
    )
    joint_matrix = sparse.covar_module(torch.cat([inducing_points, x])).to_dense().detach()
    noise = likelihood.noise.detach()
    low_rank = joint_matrix[7:, :7] @ torch.linalg.solve(joint_matrix[:7, :7], joint_matrix[:7, 7:])
    penalty = (joint_matrix[7:, 7:] - low_rank).trace() / (2 * noise[0])
    assert_close(
        compute_objective(sparse) * 40,
        compute_dense_log_density(torch.zeros(40), low_rank + noise * torch.eye(40), y) - penalty,
    )
    assert compute_objective(sparse) < compute_objective(
        Model(x, y, make_warped_t_likelihood(), make_matern_kernel())
    )
    expected = {name.split(".")[-1]: value for name, value in compute_value_and_gradients(sgpr).items()}
    actual = {name.split(".")[-1]: value for name, value in compute_value_and_gradients(sparse).items()}
    assert_close(actual, expected, 1e-8)


def test_inducing_gradients_are_accurate_for_nearly_singular_matrix():
    x, y = make_positive_data(600, d=1)
    exact = Model(x, y, TransportLikelihood(), kernels.RBFKernel())
    exact.likelihood.noise = 0.01
    sparse = SparseModel(x, y, exact.likelihood, exact.covar_module, inducing_points=100)
    assert_close(compute_value_and_gradients(sparse), compute_value_and_gradients(exact), 1e-6)


@given(st.integers(1, 150), st.integers(1, 3), st.integers(1, 12), st.integers(0, 99))
@settings(max_examples=25)
def test_search_finds_nearest_earlier_rows_with_tied_distances(row_count, column_count, neighbor_count, seed):
    points = np.random.default_rng(seed).integers(0, 2 + seed, (row_count, column_count)).astype(float)
    spatial_index = BatchedSpatialIndex(torch.tensor(points))
    distances = cdist(points, points)
    groups = spatial_index.find_earlier_neighbors(neighbor_count, Shard()).numpy()
    order = spatial_index.first_order
    assert sorted(order) == list(range(row_count)) == groups[:, -1].tolist()
    for position, row in enumerate(order):
        neighbors = [other for other in groups[row] if other != row]
        assert len(set(neighbors)) == len(neighbors)
        assert set(neighbors) <= set(order[:position])
        nearest = np.sort(distances[row, order[:position]])[:neighbor_count]
        np.testing.assert_allclose(np.sort(distances[row, neighbors]), nearest, atol=1e-4)


def test_neighbor_cache_is_invalidated_by_new_lengthscales_or_data():
    x, y = make_positive_data(200)
    cached_model, new_model = (
        NeighborModel(x, y, make_warped_t_likelihood(), make_matern_kernel(ard_num_dims=2), neighbors=3)
        for _ in range(2)
    )
    compute_objective(cached_model)
    for model in (cached_model, new_model):
        model.covar_module.base_kernel.lengthscale = torch.tensor([0.1, 3.0])
    assert_close(compute_objective(cached_model), compute_objective(new_model))
    cached_model.set_train_data(x.flip(0), y.flip(0))
    new_model = NeighborModel(
        x.flip(0), y.flip(0), make_warped_t_likelihood(), cached_model.covar_module, neighbors=3
    )
    assert_close(compute_objective(cached_model), compute_objective(new_model))


def test_marginals_are_independent_of_other_points_and_match_joint_diagonal():
    model = NeighborModel(*make_positive_data(500), TransportLikelihood(), make_matern_kernel(), neighbors=5)
    x = torch.rand(60, 2) * 3
    all_points = predict(model, x)
    subset = predict(model, x[:7])
    assert_close([subset.mean, subset.variance], [all_points.mean[:7], all_points.variance[:7]])
    assert_close(all_points.covariance_matrix.diagonal(), all_points.variance)


@pytest.mark.parametrize("noise", [False, True])
def test_sequential_sampling_has_exact_joint_distribution(noise, set_chunk_sizes, use_small_chunks):
    set_chunk_sizes(max_dense_neighbor_points=0)
    exact, approximate = make_equivalent_models(
        NeighborModel, *make_positive_data(ROW_COUNT), TransportLikelihood(), make_matern_kernel()
    )
    x, y = make_positive_data(11)
    expected = predict(exact, x, noise)
    actual = predict(approximate, x, noise)
    root = actual.rsample(base_samples=torch.eye(11)) - actual.mean
    assert_close(root.mT @ root, expected.covariance_matrix, 1e-7)
    assert_close(actual.log_prob(y) / expected.log_prob(y), 1.0, 1e-6)
    assert_close(actual.covariance_matrix, expected.covariance_matrix, 1e-7)


def test_default_neighbor_count_approximates_exact_model_in_region_without_data(set_chunk_sizes):
    x = torch.rand(1500, 2)
    x = x[(x - 0.5).norm(dim=-1) > 0.2]
    test_x = 0.25 + 0.5 * torch.rand(300, 2)
    likelihood = TransportLikelihood()
    kernel = make_matern_kernel()
    likelihood.noise = 0.01
    kernel.base_kernel.lengthscale = 0.2
    y = MultivariateNormal(torch.zeros(len(x)), kernel(x).to_dense() + 0.01 * torch.eye(len(x))).sample()
    exact = Model(x, y, likelihood, kernel)
    approximate = NeighborModel(x, y, likelihood, kernel)
    with torch.no_grad():
        assert abs(compute_objective(exact) - compute_objective(approximate)) < 0.01
        set_chunk_sizes(max_dense_neighbor_points=0)
        expected = predict(exact, test_x, noise=False)
        actual = predict(approximate, test_x, noise=False)
        assert ((actual.mean - expected.mean) / expected.stddev).square().mean() < 0.15
        assert 1 <= (actual.stddev / expected.stddev).median() < 1.08
        difference = actual.covariance_matrix - expected.covariance_matrix
        error = difference / expected.stddev.outer(expected.stddev)
        assert error.square().mean().sqrt() < 0.05


@parametrize_model_class
def test_float32_model_returns_float32_results_close_to_float64(model_class):
    x, y = make_positive_data(60)
    float64_model = model_class(x, y, make_warped_t_likelihood(), make_matern_kernel())
    float32_model = copy.deepcopy(float64_model).float()

    def compute_results(model, dtype):
        gradients = compute_value_and_gradients(model).values()
        return [*gradients, *compute_statistics(model, x[:3].to(dtype), y[:3].to(dtype))]

    expected_results = compute_results(float64_model, torch.float64)
    for actual, expected in zip(compute_results(float32_model, torch.float32), expected_results, strict=True):
        assert_close(actual, expected.float(), 1e-3)


@parametrize_model_class
def test_prediction_ignores_later_updates_and_matches_pickled_model(model_class):
    x, y = make_positive_data(150)
    model = model_class(x, y, make_warped_t_likelihood(), make_matern_kernel(ard_num_dims=2))
    compute_objective(model)
    model.covar_module.base_kernel.lengthscale = torch.tensor([0.6, 0.7])
    restored = pickle.loads(pickle.dumps(model))
    prediction = predict(model, x[:5] + 0.1)
    for parameter in model.parameters():
        parameter.data += 0.5
    assert torch.equal(prediction.log_prob(y[:5]), predict(restored, x[:5] + 0.1).log_prob(y[:5]))
    assert not torch.equal(prediction.median, predict(model, x[:5] + 0.1).median)


@pytest.mark.parametrize(
    ("model_class", "options"), [(NeighborModel, {}), (SparseModel, {"inducing_points": 60})]
)
def test_fit_recovers_warp_and_noise(model_class, options):
    x = torch.rand(2500, 2)
    latent = 2 + torch.sin(5 * x[:, 0]) * torch.cos(4 * x[:, 1]) * 1.5 + 0.2 * torch.randn(2500)
    y = (1 + 0.3 * latent) ** (1 / 0.3)
    model = model_class(x, y, TransportLikelihood(warp=BoxCox()), **options)
    report = fit(model, progress=False)
    assert report.converged
    assert abs(model.likelihood.warp.power - 0.3) < 0.05
    true_objective = (-0.5 - np.log(0.2 * np.sqrt(2 * np.pi)) + apply_box_cox(y, 0.3, 0.0)[1]).mean()
    assert abs(report.objective - true_objective) < 0.07


@parametrize_model_class
def test_fit_and_average_on_small_data_match_exact_model(model_class):
    x, y = make_positive_data(ROW_COUNT)
    results = []
    for model in make_equivalent_models(
        model_class, x, y, TransportLikelihood(warp=BoxCox(), copula=StudentT()), make_matern_kernel()
    ):
        fit(model, starts=2, weak_priors=True)
        averaged = average(model, members=4, method="laplace")
        results.append(averaged.likelihood(averaged(x[:4] + 0.1)).quantile(0.8))
    assert_close(*results, 0.03)


def test_inducing_solver_never_allocates_full_cross_covariance(use_small_chunks):
    model = SparseModel(*make_positive_data(200), make_warped_t_likelihood(), inducing_points=20)
    sizes = []

    class TensorSizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with TensorSizeRecorder():
        compute_value_and_gradients(model)
    assert 20 * 20 <= max(sizes) < 200 * 20 / 4


def test_inducing_points_are_distinct_and_cover_the_inputs():
    x = torch.arange(50.0).repeat(40)
    points = SparseModel(x, torch.rand(2000), make_warped_t_likelihood(), inducing_points=10).inducing_points
    assert 0 < points.sort(0).values.diff(dim=0).min() <= torch.cdist(x[:, None], points).amin(-1).max() <= 6
    assert len(SparseModel(x, torch.rand(2000), make_warped_t_likelihood()).inducing_points) == 50


@parametrize_model_class
def test_unsupported_configurations_raise(model_class):
    x, y = make_positive_data()
    with pytest.raises(TypeError, match="has one output"):
        model_class(x, x, MultitaskTransportLikelihood(2))
    size_keyword = "neighbors" if model_class is NeighborModel else "inducing_points"
    with pytest.raises(ValueError, match="whole number of at least 1"):
        model_class(x, y, make_warped_t_likelihood(), **{size_keyword: 0})
    grid_kernel = kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, 2)
    with pytest.raises(TypeError, match="GridInterpolationKernel works on all rows"):
        compute_objective(model_class(x, y, make_warped_t_likelihood(), grid_kernel))
    model = model_class(x, y, make_warped_t_likelihood())
    with pytest.raises(TypeError, match="exact model only"):
        compute_objective(model, TransportLeaveOneOutPseudoLikelihood)
    model.forward = lambda x: MultivariateNormal(x[:, 0], model.covar_module(x).evaluate_kernel())
    with pytest.raises(TypeError, match="left unevaluated"):
        compute_objective(model)


class UnregisteredTensorKernel(kernels.Kernel):
    """A kernel whose tensor `rate` is neither a parameter nor a buffer."""

    def forward(self, x1, x2, **params):
        return torch.exp(-self.rate * torch.cdist(x1, x2))


class UnbatchedKernel(kernels.Kernel):
    def forward(self, x1, x2, **params):
        return torch.exp(-(x1[:, :1] - x2[:, 0]).abs())


@parametrize_model_class
def test_custom_kernel_is_probed_for_block_evaluation(model_class):
    x, y = make_positive_data()
    unregistered_kernel = UnregisteredTensorKernel()
    lazy_kernel_model = model_class(x, y, make_warped_t_likelihood(), kernels.RFFKernel(30))
    unregistered_kernel.rate = torch.ones((), requires_grad=True) * 2
    for kernel in (unregistered_kernel, UnbatchedKernel()):
        with pytest.raises(TypeError, match="must compute each entry from its two points"):
            compute_objective(model_class(x, y, make_warped_t_likelihood(), kernel))
    assert_close(
        compute_objective(lazy_kernel_model),
        compute_objective(Model(x, y, make_warped_t_likelihood(), lazy_kernel_model.covar_module)),
        1e-7,
    )


@parametrize_model_class
def test_indexing_a_prediction_never_builds_full_covariance(model_class, monkeypatch):
    exact, model = make_equivalent_models(model_class, *CASES["batch_of_kernels"]())
    x, y = make_positive_data(40)
    mask = torch.arange(40) % 9 == 0
    sizes = []
    monkeypatch.setattr(deferred, "require_memory", lambda shape, *_: sizes.append(shape[-1]))
    for select in (
        lambda prediction: prediction[..., mask],
        lambda prediction: prediction[1][mask.numpy()],
        lambda prediction: prediction[:, 3:8],
        lambda prediction: prediction[0, :5],
    ):
        assert_close(
            select(predict(model, x)).log_prob(y[:5]), select(predict(exact, x)).log_prob(y[:5]), 1e-7
        )
    assert max(sizes) == 5
    assert predict(model, x[:0]).sample([3]).shape == (3, 2, 0)


def test_sequential_samples_of_smooth_function_have_marginal_stddev():
    x = torch.rand(600, 1)
    model = NeighborModel(x, torch.sin(6 * x[:, 0]), TransportLikelihood(), kernels.RBFKernel())
    model.covar_module.lengthscale = 0.2
    model.likelihood.noise = 0.01
    with torch.no_grad():
        prediction = predict(model, torch.linspace(0, 1.2, 1100), noise=False)
        assert (prediction.sample([1000]).std(0) / prediction.stddev - 1).abs().max() < 0.15


def test_fit_updates_neighbors_for_trained_feature_network():
    model = NeighborModel(*make_positive_data(60), make_warped_t_likelihood(), neighbors=3)
    model.network = torch.nn.Linear(2, 1)
    model.forward = lambda x: NeighborModel.forward(model, model.network(x))
    report = fit(model, starts=1, max_steps=15)
    model.set_train_data(model.train_inputs, model.train_targets)
    assert abs(compute_objective(model) - report.objective) < 0.01


@pytest.mark.parametrize("case_name", ["closed_form", "batch_of_kernels"])
def test_chunked_exact_prediction_matches_unchunked(case_name, set_chunk_sizes):
    model = Model(*CASES[case_name]())
    x, y = make_positive_data(11)
    expected = compute_statistics(model, x, y)
    set_chunk_sizes(cross_covariance_entries=0, min_prediction_points=4)
    assert_close(compute_statistics(model, x, y), expected)
    prediction = predict(model, x)
    assert isinstance(prediction.signal.lazy_covariance_matrix, deferred.DeferredCovariance)
    model.covar_module.outputscale = 9.0
    assert_close(prediction.log_prob(y), expected[3])


def test_exact_fit_raises_when_matrix_exceeds_memory():
    x, y = make_positive_data(2_000_000, d=1)
    model = Model(x, y, TransportLikelihood())
    regressor = TransportRegressor(approximation="exact")
    for call in (
        lambda: fit(model),
        lambda: compute_objective(model),
        lambda: regressor.fit(x.numpy(), y.numpy()),
    ):
        with pytest.raises(MemoryError, match=r"2,000,000 rows needs 32,000.0 GB.*TransportNeighborGP"):
            call()


@pytest.mark.parametrize(
    ("row_count", "column_count", "expected"),
    [(10_000, 21, "exact"), (10_001, 20, "neighbors"), (10_001, 21, "inducing")],
)
def test_regressor_selects_approximation_by_row_and_column_count(row_count, column_count, expected):
    X = np.hstack([np.random.default_rng(0).random((row_count, column_count)), np.ones((row_count, 3))])
    assert approximations.choose_approximation("auto", X, "auto") == expected
    grid_kernel = kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, 1)
    assert approximations.choose_approximation("auto", X, grid_kernel) == "exact"


@pytest.mark.parametrize("approximation", ["neighbors", "inducing"])
def test_regressor_with_approximation_is_calibrated(approximation):
    x, y = (tensor.numpy() for tensor in make_positive_data(6200))
    regressor = TransportRegressor(
        approximation=approximation, inducing_points=40, random_state=0, progress=False
    )
    regressor.fit(x[:5200], y[:5200])
    assert regressor.approximation_ == approximation
    assert len(regressor.model_.train_targets) == 5200
    if approximation == "neighbors":
        assert regressor.model_.neighbors == 20
    else:
        assert len(regressor.model_.inducing_points) == 40
    prediction = regressor.predict_distribution(x[5200:])
    lower, upper = prediction.quantile([0.05, 0.95]).numpy()
    assert 0.87 < ((lower < y[5200:]) & (y[5200:] < upper)).mean() < 0.93
    true_mean = np.exp(0.7 * np.sin(3 * x[5200:].sum(-1)) + 0.02)
    assert np.abs(regressor.predict(x[5200:]) / true_mean - 1).mean() < 0.04
    assert regressor.sample_y(x[:1100], 2).min() > 0
