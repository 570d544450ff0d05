"""Requests that exceed the memory raise early, and a mixture holds the matrices of one batch at a time."""

import gpytorch
import numpy as np
import pytest
import scipy
import torch
from gpytorch import kernels, means
from support.helpers import Model, make_positive_data, make_warped_t_likelihood
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from gpytorch_transport import (
    AveragedModel,
    MultitaskTransportLikelihood,
    TransportLikelihood,
    TransportRegressor,
)
from gpytorch_transport._core import memory


class PeakMemory(TorchDispatchMode):
    """Tracks the peak total size of the large tensors that operations in the block have returned."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().nbytes() > 2**16:
            self.sizes = {
                reference: size for reference, size in self.sizes.items() if not reference.expired()
            }
            self.sizes[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
        return result


def make_averaged_model(component_count):
    draws = {"covar_module.raw_outputscale": torch.randn(component_count)}
    return AveragedModel(
        Model(*make_positive_data(10), make_warped_t_likelihood()),
        draws,
        torch.zeros(component_count).log_softmax(0),
    )


@pytest.mark.parametrize("has_noise", [True, False])
def test_mixture_sampling_does_not_hold_the_matrices_of_all_components(has_noise, set_chunk_sizes):
    set_chunk_sizes(mixture_test_entries=2 * 200**2)
    averaged = make_averaged_model(32)
    with torch.no_grad(), PeakMemory() as tracker:
        prediction = averaged(torch.rand(200, 2))
        prediction = averaged.likelihood(prediction) if has_noise else prediction
        prediction.log_prob(prediction.sample([60])[0])
    assert 200**2 * 8 < tracker.peak_bytes < 16 * 200**2 * 8


@pytest.mark.parametrize(
    "request_dense_result",
    [
        lambda regressor, X: regressor.predict(X, return_cov=True),
        lambda regressor, X: regressor.sample_y(X),
        lambda regressor, X: regressor.sample_y(X[:10], 10**9),
        lambda regressor, X: regressor.predict(scipy.sparse.csr_array((10**6, 10**6))),
    ],
)
def test_regressor_raises_memory_error_before_it_predicts(request_dense_result, monkeypatch):
    regressor = TransportRegressor(averaging=False).fit([[0.0], [1.0]], [1.0, 2.0])
    monkeypatch.setattr(regressor, "_predict", lambda *_: pytest.fail("The prediction was started."))
    monkeypatch.setattr(memory, "get_available_bytes", lambda device: 10**10)
    with pytest.raises(MemoryError, match=r"needs .* GB, but 10\.0 GB is free"):
        request_dense_result(regressor, np.zeros((50_000, 1)))


@pytest.mark.parametrize("is_averaged", [False, True])
def test_prediction_raises_memory_error_before_its_moments(is_averaged, monkeypatch):
    model = (
        make_averaged_model(2)
        if is_averaged
        else Model(*make_positive_data(10), make_warped_t_likelihood()).eval()
    )
    prediction = model(torch.rand(5000, 2))
    monkeypatch.setattr(memory, "get_available_bytes", lambda device: 10**8)
    monkeypatch.setattr("gpytorch_transport.distributions.moments.compute_mean_and_variance", pytest.fail)
    for compute in (
        lambda: prediction.covariance_matrix,
        prediction.sample,
        lambda: prediction[:2].sample([10**8]),
    ):
        with pytest.raises(MemoryError):
            compute()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"memory.max": "max\n", "memory.current": "5\n"}, []),
        (
            "0::/\n",
            {"memory.max": "900\n", "memory.current": "500\n", "memory.stat": "anon 1\ninactive_file 70\n"},
            [470],
        ),
        (
            "0::/pod/job\n",
            {"pod/job/memory.max": "max\n", "pod/memory.max": "800\n", "pod/memory.current": "300\n"},
            [500],
        ),
        (
            "5:cpu,cpuacct:/host/job\n4:memory:/host/job\n",
            {
                "memory/memory.limit_in_bytes": "1000\n",
                "memory/memory.usage_in_bytes": "400\n",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 20\n",
            },
            [620],
        ),
    ],
    ids=["unlimited", "version_2", "ancestor", "version_1"],
)
def test_container_limits_are_read(membership, files, expected, tmp_path):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory.read_cgroup_headroom(tmp_path / "cgroup", tmp_path)) == expected


@pytest.mark.skipif(not memory.psutil.LINUX, reason="needs control groups")
def test_container_limit_bounds_the_available_memory(monkeypatch):
    monkeypatch.setattr(memory, "read_cgroup_headroom", lambda *_: [10**8])
    with pytest.raises(MemoryError, match=r"but 0\.1 GB is free"):
        memory.require_memory((5000, 5000), torch.float64, torch.device("cpu"))


@pytest.mark.parametrize("name", ["multitask", "derivative", "prior", "quantiles"])
def test_other_dense_results_raise_memory_error(name, monkeypatch):
    x = torch.rand(5, 1)
    kernel, mean = {
        "multitask": (
            kernels.MultitaskKernel(kernels.RBFKernel(), 2),
            means.MultitaskMean(means.ZeroMean(), 2),
        ),
        "derivative": (kernels.RBFKernelGrad(), means.ConstantMeanGrad()),
    }.get(name, (None, None))
    if kernel is None:
        model = Model(x, torch.rand(5), TransportLikelihood()).eval()
    else:
        model = Model(x, torch.rand(5, 2), MultitaskTransportLikelihood(2), kernel, mean).eval()
    monkeypatch.setattr(memory, "get_available_bytes", lambda device: 10**8)
    points = torch.rand(4000, 1)

    def request_result():
        with gpytorch.settings.prior_mode(name == "prior"):
            prediction = model(points)
        return prediction.latent.covariance_matrix if name == "prior" else prediction.quantile(points[:, 0])

    with pytest.raises(MemoryError):
        request_result() if kernel is None else model(points)
