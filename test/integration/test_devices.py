"""Results are on the device of the inputs. These tests need no GPU; test_cuda.py reuses their functions."""

import copy

import pytest
import torch
from botorch import acquisition
from botorch.models.transforms import Standardize
from botorch.sampling.get_sampler import get_sampler
from botorch.sampling.pathwise import get_matheron_path_model
from gpytorch import kernels, means
from support.bo_helpers import fit_surrogate, make_skewed_data
from support.helpers import (
    LogNormalMixing,
    Model,
    NeighborModel,
    SparseModel,
    assert_close,
    compute_value_and_gradients,
    make_positive_data,
)

from gpytorch_transport import (
    ArchimedeanProcess,
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLikelihood,
    average,
    fit,
)
from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.solvers.vecchia import small_matrices
from gpytorch_transport.transports import (
    Affine,
    BoxCox,
    Clayton,
    Frank,
    Gumbel,
    LocationScale,
    Logit,
    RadialTransport,
    ScaleMixture,
    SinhArcsinh,
    Spline,
    StudentT,
)


def make_likelihood_options():
    return {"warp": [BoxCox(0.4, 0.5), Affine(), SinhArcsinh()], "copula": StudentT()}


def make_data_with_zeros(row_count):
    x, y = make_positive_data(row_count)
    return x, (y - 0.8).relu()


MODEL_BUILDERS = {
    "dense": lambda: Model(*make_positive_data(30), TransportLikelihood(**make_likelihood_options())),
    "closed_form": lambda: Model(
        *make_positive_data(1100),
        TransportLikelihood(**make_likelihood_options()),
        kernels.SpectralMixtureKernel(2, 2) + kernels.MaternKernel(),
    ),
    "autograd": lambda: Model(
        *make_positive_data(600), TransportLikelihood(warp=Logit(0.0, 9.0)), kernels.RQKernel()
    ),
    "known_noise": lambda: Model(
        *make_positive_data(30),
        FixedNoiseTransportLikelihood(torch.rand(30) + 0.1, True, **make_likelihood_options()),
    ),
    "mixture": lambda: Model(
        *make_positive_data(12),
        TransportLikelihood(
            warp=[Spline(3), LocationScale(means.LinearMean(2))], copula=ScaleMixture(LogNormalMixing())
        ),
    ),
    "neighbors": lambda: NeighborModel(
        *make_positive_data(300), TransportLikelihood(**make_likelihood_options())
    ),
    "inducing": lambda: SparseModel(
        *make_positive_data(300),
        TransportLikelihood(**make_likelihood_options()),
        inducing_points=9,
        learn_inducing_locations=True,
    ),
    "censored": lambda: Model(*make_data_with_zeros(30), TransportLikelihood(**make_likelihood_options())),
    "censored_neighbors": lambda: NeighborModel(
        *make_data_with_zeros(100), TransportLikelihood(**make_likelihood_options())
    ),
    "censored_inducing": lambda: SparseModel(
        *make_data_with_zeros(100), TransportLikelihood(**make_likelihood_options()), inducing_points=9
    ),
    "multitask": lambda: Model(
        torch.rand(9, 2) * 5,
        torch.rand(9, 2),
        MultitaskTransportLikelihood(2, warp=BoxCox(batch_shape=[2]), copula=StudentT()),
        kernels.MultitaskKernel(kernels.RBFKernel(), 2),
        means.MultitaskMean(means.ConstantMean(), 2),
    ),
}


def compute_all_results(model):
    """Compute the objective, its gradients, and each kind of prediction."""
    results = list(compute_value_and_gradients(model).values())
    x = model.train_inputs[0][:5] + 0.1
    y = model.train_targets[:5]
    prediction = model.likelihood(model.eval()(x))
    base_samples = torch.ones_like(prediction.get_base_samples())
    assert prediction.rsample([2]).device == x.device
    noise = {"noise": y} if isinstance(model.likelihood, FixedNoiseTransportLikelihood) else {}
    results += [
        prediction.mean,
        prediction.variance,
        prediction.covariance_matrix,
        *prediction.confidence_region(),
    ]
    results += [
        prediction.cdf(y),
        prediction.log_prob(y),
        prediction.sample(base_samples=base_samples),
        (prediction * 2)[:2].median,
    ]
    return [*results, model.leave_one_out().median, model.get_fantasy_model(x, y, **noise)(x).median]


@pytest.mark.parametrize("name", [name for name in MODEL_BUILDERS if name != "multitask"])
def test_no_tensor_is_created_on_the_default_device(name):
    # A tensor on the default device is the most common CUDA error. Here it is a meta tensor, so it raises.
    model = MODEL_BUILDERS[name]()
    expected = compute_all_results(model)
    with torch.device("meta"):
        assert_close(compute_all_results(model), expected)


class TransferRecorder(torch.overrides.TorchFunctionMode):
    """Records the sizes of the tensors that are read on the CPU."""

    def __init__(self):
        self.sizes = [0]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__):
            self.sizes.append(args[0].numel())
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["neighbors", "inducing"])
def test_torch_backend_does_not_transfer_rows_to_the_cpu(name, monkeypatch):
    model = MODEL_BUILDERS[name]()
    with TransferRecorder() as first_step:
        expected = compute_value_and_gradients(model)
    monkeypatch.setattr(small_matrices, "uses_numpy", lambda *_: False)
    with TransferRecorder() as later_step:
        assert_close(compute_value_and_gradients(model), expected)
    assert max(later_step.sizes) < 10
    assert (max(first_step.sizes) >= 300) == (name == "neighbors")


def fit_and_predict_average(model):
    fit(model, starts=3, weak_priors=True)
    prediction = model.likelihood(average(model, members=4)(model.train_inputs[0][:3] + 0.1))
    assert prediction.sample([2]).device == model.train_targets.device
    return prediction.mean, prediction.quantile(0.9)


def make_spectral_mixture_model():
    return Model(
        *make_positive_data(12, d=1), TransportLikelihood(warp=BoxCox()), kernels.SpectralMixtureKernel(1)
    )


def evaluate_acquisitions(x, y):
    model = SingleTaskTransportGP(x, y, outcome_transform=Standardize(2), copula=StudentT())
    single_output_model = fit_surrogate(model, optimizer_kwargs={"options": {"maxiter": 3}}).subset_output(
        [0]
    )
    candidates = x[:3, None] / 2
    best_value = y[:, 0].median()
    functions = [
        acquisition.analytic.LogConstrainedExpectedImprovement(model, best_value, 0, {1: (2.0, 9.0)}),
        acquisition.UpperConfidenceBound(single_output_model, 4.0),
        acquisition.qLogNoisyExpectedImprovement(single_output_model, x, prune_baseline=False),
        acquisition.qUpperConfidenceBound(single_output_model, 4.0),
    ]
    for function in functions[2:]:
        function.sampler = get_sampler(single_output_model.posterior(x), torch.Size([64]), seed=0)
    assert get_matheron_path_model(model)(x).device == x.device
    assert acquisition.qKnowledgeGradient(single_output_model, 2)(x[:3]).device == x.device
    return [function(candidates) for function in functions]


def test_acquisitions_of_the_cuda_test_are_finite_on_the_cpu():
    assert all(value.isfinite().all() for value in evaluate_acquisitions(*make_skewed_data(m=2)))


def test_fit_and_average_create_no_tensor_on_the_default_device():
    model = make_spectral_mixture_model()
    expected = fit_and_predict_average(copy.deepcopy(model))
    with torch.device("meta"):
        assert_close(fit_and_predict_average(model), expected)


def make_archimedean_model(family):
    data = zip(make_positive_data(4), make_positive_data(6), strict=True)
    return ArchimedeanProcess(*data, TransportLikelihood(warp=BoxCox(), copula=family()))


def compute_archimedean_results(model):
    results = list(compute_value_and_gradients(model).values())
    x = model.train_inputs[0][:3]
    prediction = model.eval()(x, series=1)
    assert prediction.sample([2]).device == model(x).sample().device == x.device
    transported = RadialTransport(model.likelihood.copula).to_data(x[:, 0])
    return [*results, prediction.mean, prediction.quantile(0.9), transported]


@pytest.mark.parametrize("family", [Clayton, Gumbel, Frank])
def test_archimedean_model_creates_no_tensor_on_the_default_device(family):
    model = make_archimedean_model(family)
    expected = compute_archimedean_results(model)
    with torch.device("meta"):
        assert_close(compute_archimedean_results(model), expected)
