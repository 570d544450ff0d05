"""Models of several series that share their parameters."""

import copy

import pytest
import torch
from gpytorch import kernels
from gpytorch.constraints import Positive
from support.helpers import (
    LogNormalMixing,
    MeanAndKernelMixin,
    Model,
    assert_close,
    compute_objective,
    compute_value_and_gradients,
    make_positive_data,
)

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    TransportLikelihood,
    TransportSeriesGP,
    average,
    fit,
)
from gpytorch_transport.transports import BoxCox, ScaleMixture, StudentT


class SeriesModel(MeanAndKernelMixin, TransportSeriesGP):
    pass


def make_series_data(lengths=(4, 1, 6, 4)):
    """Create a list of inputs and a list of targets, for series of these lengths."""
    return [list(tensors) for tensors in zip(*map(make_positive_data, lengths), strict=True)]


@pytest.mark.parametrize(
    "make_copula_and_kernel",
    [
        lambda: (StudentT(3.0, df_constraint=Positive()), None),
        lambda: (
            ScaleMixture(LogNormalMixing()),
            kernels.LinearKernel() + kernels.RBFKernel(active_dims=[1]),
        ),
    ],
    ids=["student_t", "mixture"],
)
def test_objective_and_predictions_match_separate_models(make_copula_and_kernel):
    copula, kernel = make_copula_and_kernel()
    inputs, targets = make_series_data()
    test_x = torch.rand(2, 2)
    model = SeriesModel(inputs, targets, TransportLikelihood(warp=BoxCox(0.4, 0.5), copula=copula), kernel)
    separate_models = [
        Model(x, y, model.likelihood, model.covar_module, model.mean_module)
        for x, y in zip(inputs, targets, strict=True)
    ]
    results = [compute_value_and_gradients(separate_model) for separate_model in separate_models]
    expected = {
        name: sum(len(y) * result[name] for y, result in zip(targets, results, strict=True)) / 15
        for name in results[0]
    }
    assert_close(compute_value_and_gradients(model), expected)
    for _ in range(2):  # The second iteration follows a change of the noise.
        model_copy = copy.deepcopy(model.eval())
        for prediction in (
            model(test_x, series=2),
            model.given(inputs[2], targets[2])(test_x),
            model_copy(test_x, series=-2),
        ):
            assert_close(prediction.quantile(0.9), separate_models[2].eval()(test_x).quantile(0.9))
        model.likelihood.noise = 0.05
    assert_close(
        model.likelihood(model(inputs[0])).log_prob(targets[0]), 4 * compute_objective(separate_models[0])
    )


def test_known_noise_is_split_by_series():
    inputs, targets = make_series_data((3, 5))
    noise = torch.rand(8) + 0.1
    test_x = torch.rand(2, 2)
    model = SeriesModel(inputs, targets, FixedNoiseTransportLikelihood(noise, copula=StudentT()))
    separate_models = [
        Model(x, y, FixedNoiseTransportLikelihood(variances, copula=StudentT()))
        for x, y, variances in zip(inputs, targets, noise.split([3, 5]), strict=True)
    ]
    assert_close(
        8 * compute_objective(model),
        3 * compute_objective(separate_models[0]) + 5 * compute_objective(separate_models[1]),
    )
    assert_close(model.eval()(test_x, series=1).variance, separate_models[1].eval()(test_x).variance)
    assert_close(model.likelihood.noise, noise)
    model.likelihood.noise = 5 * noise
    separate_models[1].likelihood.noise = 5 * noise[3:]
    assert_close(model(test_x, series=1).variance, separate_models[1](test_x).variance)


def test_fit_recovers_degrees_of_freedom():
    inputs = [torch.rand(6 + 3 * (index % 3), 1) * 4 for index in range(300)]
    true_model = Model(None, None, TransportLikelihood(copula=StudentT(3.0))).eval()
    true_model.likelihood.noise = 0.1
    targets = [None] * 300
    for start in range(3):
        targets[start::3] = true_model.likelihood(true_model(torch.stack(inputs[start::3]))).sample()
    model = SeriesModel(inputs, targets, TransportLikelihood(copula=StudentT(10.0, df_constraint=Positive())))
    fit(model, starts=2)
    assert_close(model.likelihood.copula.df, torch.tensor([3.0]), 0.15)


def test_averaged_mean_is_the_weighted_mean_of_components():
    model = SeriesModel(*make_series_data(), TransportLikelihood(warp=BoxCox()))
    fit(model, starts=2, max_steps=5, weak_priors=True)
    averaged = average(model, members=3, method="laplace")
    test_x = torch.rand(2, 2)
    component_means = torch.stack(
        [averaged.member(index)(test_x, series=0).mean for index in range(len(averaged))]
    )
    assert_close(averaged(test_x, series=0).mean, averaged.log_weights.exp() @ component_means)


def test_invalid_series_arguments_raise():
    inputs, targets = make_series_data()
    with pytest.raises(ValueError, match="same series"):
        SeriesModel(inputs, targets[:2], TransportLikelihood())
    with pytest.raises(ValueError, match=r"train_targets\[2\] must be finite, but row 0"):
        SeriesModel(inputs, [*targets[:2], targets[2] * torch.nan, targets[3]], TransportLikelihood())
    model = SeriesModel(inputs, targets, TransportLikelihood())
    with pytest.raises(TypeError, match="train_inputs"):
        model(inputs[0])
    with pytest.raises(IndexError, match="below 4"):
        model.eval()(inputs[0], series=4)
    with pytest.raises(TypeError, match=r"model\.series"):
        model.leave_one_out()
