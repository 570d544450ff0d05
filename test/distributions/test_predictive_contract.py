"""Every kind of prediction has the operations that docs/predictions.md lists, and they agree with samples."""

import math

import numpy as np
import pytest
import torch
from gpytorch import kernels, means
from saved.cases import make_averaged_model
from support.helpers import (
    Model,
    NeighborModel,
    SparseModel,
    assert_close,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import (
    ArchimedeanProcess,
    AveragedModel,
    MultitaskTransportLikelihood,
    TransportLikelihood,
)
from gpytorch_transport.transports import BoxCox, Clayton

SAMPLE_COUNT = 20_000


def make_multitask_model():
    x, y = make_positive_data()
    likelihood = MultitaskTransportLikelihood(2, warp=BoxCox(0.4, 0.5))
    kernel_and_mean = (
        kernels.MultitaskKernel(kernels.RBFKernel(), 2),
        means.MultitaskMean(means.ConstantMean(), 2),
    )
    return Model(x, torch.stack([y, y.sqrt()], -1), likelihood, *kernel_and_mean)


def make_archimedean_prediction():
    groups = zip(make_positive_data(4), make_positive_data(6), strict=True)
    model = ArchimedeanProcess(*groups, TransportLikelihood(warp=BoxCox(), copula=Clayton()))
    return model.eval()(torch.rand(3, 2), series=0)


def make_mixture(part_count, input_batch=(), model_batch=()):
    model = Model(*make_positive_data(batch=model_batch), make_warped_t_likelihood())
    if model_batch:
        shape = torch.Size(model_batch)
        kernel = kernels.MaternKernel(batch_shape=shape)
        model = Model(*model.train_inputs, model.train_targets, make_warped_t_likelihood(), kernel)
    name, parameter = next(item for item in model.named_parameters() if "lengthscale" in item[0])
    parameter_samples = {name: parameter + torch.randn(5, *parameter.shape)}
    if not model_batch:
        parameter_samples["mean_module.raw_constant"] = torch.randn(5)
    averaged = AveragedModel(model, parameter_samples, torch.randn(5, *model_batch).log_softmax(0))
    averaged._count_batches = lambda point_count: part_count
    return predict(averaged, torch.rand(*input_batch, *model_batch, 3, 2))


PREDICTIONS = {
    "exact": lambda: predict(Model(*make_positive_data(), make_warped_t_likelihood()), torch.rand(3, 2)),
    "neighbors": lambda: predict(
        NeighborModel(*make_positive_data(), make_warped_t_likelihood()), torch.rand(3, 2)
    ),
    "inducing": lambda: predict(
        SparseModel(*make_positive_data(), make_warped_t_likelihood()), torch.rand(3, 2)
    ),
    "multitask": lambda: predict(make_multitask_model(), torch.rand(3, 2)),
    "leave_one_out": lambda: Model(*make_positive_data(12), make_warped_t_likelihood()).leave_one_out()[:3],
    "archimedean": make_archimedean_prediction,
    "mixture_in_one_part": lambda: make_mixture(1),
    "mixture_in_two_parts": lambda: make_mixture(2),
    "mixture_unbatched": lambda: make_mixture(5),
    "mixture_at_input_batch": lambda: make_mixture(2, input_batch=(2,)),
    "mixture_of_model_batch": lambda: make_mixture(5, model_batch=(2,)),
    "multitask_mixture": lambda: predict(make_averaged_model(make_multitask_model()), torch.rand(3, 2)),
}
# The manual lists these exceptions.
INDEXABLE = [name for name in PREDICTIONS if name != "archimedean"]
WITH_COVARIANCE = [name for name in INDEXABLE if name != "leave_one_out"]


def assert_frequency(events, probability):
    assert_close(
        events.double().mean(0),
        probability.detach().expand(events.shape[1:]),
        4.5 * math.sqrt(0.25 / len(events)),
    )


@pytest.mark.parametrize("name", PREDICTIONS)
@torch.no_grad()
def test_pointwise_summaries_agree_with_samples(name):
    prediction = PREDICTIONS[name]()
    samples = prediction.sample([SAMPLE_COUNT])
    best = prediction.quantile(0.7)
    assert_frequency(samples <= best, torch.tensor(0.7))
    assert_frequency(samples <= prediction.median, torch.tensor(0.5))
    assert_close(prediction.cdf(prediction.icdf(0.7)), torch.full_like(best, 0.7), 1e-6)
    assert_frequency(samples <= prediction.confidence_region()[1], torch.tensor(0.97725))
    assert_close((samples.mean(0) - prediction.mean) / prediction.stddev, torch.zeros_like(best), 0.04)
    assert_close(samples.var(0) / prediction.variance, torch.ones_like(best), 0.15)
    cdf_derivative = (prediction.cdf(best + 1e-5) - prediction.cdf(best - 1e-5)) / 2e-5
    assert_close(prediction.marginal_log_prob(best).exp(), cdf_derivative, 1e-5)
    assert prediction.log_prob(best).shape == prediction.batch_shape
    for maximize, sign in ((True, 1), (False, -1)):
        improvements = (sign * (samples - best)).clamp_min(0)
        assert_frequency(improvements > 0, prediction.log_probability_of_improvement(best, maximize).exp())
        ratio = prediction.log_expected_improvement(best, maximize=maximize).exp() / improvements.mean(0)
        assert_close(ratio, torch.ones_like(best), 0.05)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_affine_maps_and_negation_map_the_quantiles(name):
    prediction = PREDICTIONS[name]()
    lower, upper = prediction.quantile([0.3, 0.7])
    assert_close((prediction * 2 + 1).quantile(0.7), 2 * upper + 1, 1e-6)
    assert_close((prediction / 2 - 1).quantile(0.7), upper / 2 - 1, 1e-6)
    assert_close((-prediction).quantile(0.7), -lower, 1e-6)
    assert_close((3 - prediction).mean, 3 - prediction.mean, 1e-6)
    assert_close((-prediction).log_prob(-upper), prediction.log_prob(upper), 1e-7)


@pytest.mark.parametrize("name", INDEXABLE)
@pytest.mark.parametrize(
    "index",
    [
        0,
        np.int64(1),
        torch.tensor(1),
        slice(1, None),
        [1, 0],
        (..., 1),
        (..., slice(1, None)),
        (..., torch.tensor([1, 0])),
    ],
    ids=str,
)
def test_indexing_selects_the_same_marginals(name, index):
    prediction = PREDICTIONS[name]()
    expected = torch.atleast_1d(prediction.quantile(0.7)[index])
    assert_close(prediction[index].quantile(0.7), expected, 1e-6)
    assert prediction[index].sample([2]).shape == (2, *expected.shape)


@pytest.mark.parametrize("name", INDEXABLE)
@torch.no_grad()
def test_base_samples_determine_the_samples(name):
    prediction = PREDICTIONS[name]()
    base_samples = prediction.get_base_samples([4000])
    samples = prediction.rsample(base_samples=base_samples)
    assert_close(prediction.rsample(base_samples=base_samples[7]), samples[7])
    assert_frequency(samples <= prediction.quantile(0.7), torch.tensor(0.7))
    with pytest.raises(ValueError, match="base_samples must have a shape"):
        prediction.rsample(base_samples=torch.zeros(99))


@pytest.mark.parametrize("name", WITH_COVARIANCE)
@torch.no_grad()
def test_covariance_agrees_with_samples(name):
    prediction = PREDICTIONS[name]()
    residuals = (prediction.sample([SAMPLE_COUNT]) - prediction.mean).flatten(-len(prediction.event_shape))
    scale = prediction.stddev.flatten(-len(prediction.event_shape)).unsqueeze(-1)
    error = (residuals.unsqueeze(-1) * residuals.unsqueeze(-2)).mean(0) - prediction.covariance_matrix
    assert (error / (scale * scale.mT)).abs().max() < 0.15


@pytest.mark.parametrize("name", ["multitask", "multitask_mixture", "mixture_of_model_batch"])
def test_two_dimensional_mask_selects_the_same_marginals(name):
    prediction = PREDICTIONS[name]()
    quantiles = prediction.quantile(0.7)
    mask = quantiles > quantiles.median()
    assert_close(prediction[mask].quantile(0.7), quantiles[mask], 1e-6)
