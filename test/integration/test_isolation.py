"""Results do not depend on process-wide state, and no call changes it."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import linear_operator
import numpy as np
import pytest
import torch
from gpytorch import kernels
from matplotlib.figure import Figure
from support.helpers import (
    LogNormalMixing,
    Model,
    NeighborModel,
    SparseModel,
    assert_close,
    compute_objective,
    make_positive_data,
    make_warped_t_likelihood,
)
from test_devices import MODEL_BUILDERS, make_archimedean_model
from torch.utils.checkpoint import checkpoint

from gpytorch_transport import TransportRegressor, average, fit, load, plots, save, settings
from gpytorch_transport._core.isolation import LocalGenerator, ignore_warnings
from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.transports import Clayton, Frank, Gumbel, RadialTransport, ScaleMixture, StudentT


def make_data(row_count=110):
    """Create skewed inputs, and targets with a point mass at zero.

    At the default row count, the regressor also fits a heteroscedastic candidate.
    """
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(row_count, 2))
    return X, np.maximum(np.sin(X[:, 0]) + 0.3 * rng.normal(size=row_count), 0)


def compute_regressor_results(regressor, X):
    prediction = regressor.predict_distribution(X)
    return [
        *regressor.predict(X, return_cov=True),
        regressor.sample_y(X, 2),
        prediction.quantile(0.9).numpy(),
        prediction.log_prob(prediction.median).numpy(),
    ]


@pytest.fixture
def forbid_global_changes(monkeypatch):
    """Fail on any write to a class-level setting, or to the state of torch's global generator."""

    def fail_test(*args, **kwargs):
        pytest.fail("A process-wide setting was changed.")

    for module in (gpytorch.settings, linear_operator.settings):
        for name, method in (("_feature_flag", "_set_state"), ("_value_context", "_set_value")):
            monkeypatch.setattr(getattr(module, name), method, fail_test)
    for name in ("manual_seed", "set_rng_state"):
        monkeypatch.setattr(torch, name, fail_test)
    state = torch.get_rng_state()
    yield
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("approximation", "row_count"), [("exact", 110), ("neighbors", 30), ("inducing", 30)]
)
@pytest.mark.usefixtures("forbid_global_changes")
def test_regressor_toggles_no_setting_and_ignores_device_and_error_state(approximation, row_count):
    X, y = make_data(row_count)
    y = y if approximation == "exact" else y + X[:, 1]
    regressor = TransportRegressor(approximation=approximation, averaging=row_count > 100, random_state=0)
    with torch.device("meta"), np.errstate(all="raise"):
        results = compute_regressor_results(regressor.fit(X, y), X[:40])
        assert regressor.summary()
    assert regressor.approximation_ == approximation
    for value, expected in zip(results, compute_regressor_results(regressor, X[:40]), strict=True):
        np.testing.assert_array_equal(value, expected)


@pytest.mark.parametrize("approximation", ["exact", "neighbors"])
def test_threads_share_a_regressor_from_its_first_prediction(approximation, tmp_path):
    X, y = make_data(12)
    regressor = TransportRegressor(approximation=approximation, averaging=False, random_state=0).fit(X, y)
    regressor.averaged_ = average(regressor.model_, members=4, method="laplace")
    save(regressor, tmp_path / "regressor.pt")
    expected = regressor.sample_y(X, 5)
    loaded = load(tmp_path / "regressor.pt")
    with ThreadPoolExecutor(4) as pool:
        for samples in pool.map(lambda _: loaded.sample_y(X, 5), range(8)):
            np.testing.assert_array_equal(samples, expected)


def test_fit_with_cg_does_not_change_random_numbers_in_another_thread():
    model = Model(*make_positive_data(30), make_warped_t_likelihood())
    expected = torch.rand(100_000, generator=torch.Generator().manual_seed(5))
    torch.manual_seed(5)
    values = []
    with settings.solver("cg"), ThreadPoolExecutor(1) as pool:
        future = pool.submit(settings.solver("cg")(fit), model, starts=1, max_steps=2)
        while not threading.Event().wait(0.002) and not future.done():
            values.append(torch.rand(()))
    assert future.result().failed_starts == 0
    assert_close(torch.stack(values), expected[: len(values)], 0)


@pytest.mark.parametrize(
    "copula",
    [StudentT(), ScaleMixture(LogNormalMixing()), Clayton(), Gumbel(), Frank()],
    ids=lambda copula: type(copula).__name__,
)
def test_local_generator_covers_the_sampling_of_every_copula(copula):
    def sample_with_seed(seed):
        with LocalGenerator(seed):
            return RadialTransport(copula).sample(torch.Size([50, 2]), torch.zeros(0))

    state = torch.get_rng_state()
    assert torch.equal(sample_with_seed(0), sample_with_seed(0))
    assert not torch.equal(sample_with_seed(0), sample_with_seed(1))
    plots.tail_dependence(sample_with_seed(0).detach(), ax=Figure().subplots())
    assert torch.equal(state, torch.get_rng_state())


def test_ignoring_warnings_affects_only_its_own_thread():
    filters = list(warnings.filters)
    with ignore_warnings(RuntimeWarning), ThreadPoolExecutor(1) as pool:
        warnings.warn("ignored", RuntimeWarning, stacklevel=1)
        with pytest.raises(RuntimeWarning, match="raised"):
            pool.submit(warnings.warn, "raised", RuntimeWarning).result()
        with pytest.raises(UserWarning, match="other category"):
            warnings.warn("other category", stacklevel=1)
    assert warnings.filters == filters


def test_surrogate_is_built_on_the_device_of_its_data():
    x, y = make_positive_data(8)
    expected = SingleTaskTransportGP(x / 2, y.unsqueeze(-1)).posterior(x / 3).mean
    with torch.device("meta"):
        assert_close(SingleTaskTransportGP(x / 2, y.unsqueeze(-1)).posterior(x / 3).mean, expected)


@pytest.mark.parametrize("model_class", [Model, NeighborModel, SparseModel])
@pytest.mark.parametrize("row_count", [40, 200])
def test_underflow_does_not_raise_under_numpys_error_state(model_class, row_count):
    x, y = make_positive_data(row_count)
    model = model_class(x, y, make_warped_t_likelihood(), kernels.RBFKernel(ard_num_dims=2))
    model.covar_module.lengthscale = 0.02
    with np.errstate(all="raise"):
        compute_objective(model).backward()
        prediction = model.likelihood(model.eval()(x[:5] + 0.1))
        results = [
            prediction.mean,
            prediction.covariance_matrix,
            prediction.sample(),
            model.leave_one_out().mean,
        ]
    assert all(result.isfinite().all() for result in results)


def compute_offloaded(compute_loss):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return compute_loss()


def compute_with_copying_hooks(compute_loss):
    with torch.autograd.graph.saved_tensors_hooks(
        torch.Tensor.detach, lambda tensor: tensor.clone(memory_format=torch.contiguous_format)
    ):
        return compute_loss()


def compute_with_aliasing_hooks(compute_loss):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().numpy(), torch.from_numpy):
        return compute_loss()


GRADIENT_MODEL_BUILDERS = {
    "dense": MODEL_BUILDERS["dense"],
    "torch_inverse": lambda: Model(*make_positive_data(100), make_warped_t_likelihood()),
    "tiled": lambda: Model(*make_positive_data(300), make_warped_t_likelihood()),
    "batch": lambda: Model(*make_positive_data(20, batch=(2,)), make_warped_t_likelihood()),
    **{name: MODEL_BUILDERS[name] for name in ("censored", "neighbors", "inducing")},
    "archimedean": lambda: make_archimedean_model(Gumbel),
}


@pytest.mark.parametrize("name", GRADIENT_MODEL_BUILDERS)
@pytest.mark.parametrize(
    "compute_with_hooks",
    [
        compute_offloaded,
        compute_with_copying_hooks,
        compute_with_aliasing_hooks,
        lambda compute: checkpoint(compute, use_reentrant=False),
    ],
    ids=["save_on_cpu", "copy", "alias", "checkpoint"],
)
def test_gradients_do_not_depend_on_saved_tensor_hooks(name, compute_with_hooks):
    model = GRADIENT_MODEL_BUILDERS[name]()

    def compute_gradients(loss):
        return torch.autograd.grad(loss, list(model.parameters()), retain_graph=True, materialize_grads=True)

    expected = compute_gradients(compute_objective(model).sum())
    loss = compute_with_hooks(lambda: compute_objective(model).sum())
    for _ in range(2):
        assert_close(compute_gradients(loss), expected)


def test_regressor_with_a_low_rank_kernel_does_not_toggle_the_cg_tolerance(monkeypatch):
    x, y = make_positive_data(12)
    regressor = TransportRegressor(kernel=gpytorch.kernels.LinearKernel(), averaging=False).fit(x, y)
    values = []
    monkeypatch.setattr(gpytorch.settings.cg_tolerance, "_set_value", values.append)
    regressor.predict(x, return_std=True)
    assert values == []
