"""A surrogate's results and its noise arguments are in data units, under any transforms."""

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.cross_validation import loo_cv
from botorch.exceptions import UnsupportedError
from botorch.models import ModelListGP, SingleTaskGP, transforms
from botorch.sampling.pathwise import draw_kernel_feature_paths, draw_matheron_paths
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.settings import prior_mode
from matplotlib.figure import Figure
from scipy import stats
from support.bo_helpers import compute_quantiles, make_sobol_sampler
from support.helpers import assert_close

from gpytorch_transport import TransportLikelihood, average, plots
from gpytorch_transport.bo import SingleTaskTransportGP, TransportModelList
from gpytorch_transport.transports import Curve, LocationScale, StudentT

pytestmark = [
    pytest.mark.botorch_settings,
    pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchTensorDimensionWarning"),
]

OUTCOME_TRANSFORMS = {
    "none": lambda output_count: None,
    "standardize": transforms.Standardize,
    "log": lambda output_count: transforms.Log(),
}


def make_data(row_count=8, output_count=1):
    x = torch.rand(row_count, 2)
    return x, 500 + 100 * (3 * x).sin()[:, :output_count]


@pytest.mark.parametrize("output_count", [1, 2])
def test_leave_one_out_without_a_warp_matches_loo_cv(output_count):
    x, y = make_data(output_count=output_count)
    reference = SingleTaskGP(100 * x, y, input_transform=transforms.Normalize(2))
    likelihood = TransportLikelihood()
    likelihood.noise_covar = reference.likelihood.noise_covar
    model = SingleTaskTransportGP(
        100 * x, y, None, likelihood, reference.covar_module, input_transform=transforms.Normalize(2)
    )
    expected = loo_cv(reference).posterior
    actual = model.leave_one_out()
    for name in ("mean", "variance"):
        assert_close(
            getattr(actual, name).reshape(output_count, -1).T, getattr(expected, name).squeeze(-2), 1e-6
        )


def test_leave_one_out_inverts_a_log_outcome_transform():
    x, y = make_data()
    expected = SingleTaskTransportGP(x, y.log()).leave_one_out().quantile(0.9).exp()
    assert_close(
        SingleTaskTransportGP(x, y, outcome_transform=transforms.Log()).leave_one_out().quantile(0.9),
        expected,
    )


@pytest.mark.parametrize("name", OUTCOME_TRANSFORMS)
@pytest.mark.parametrize("output_count", [1, 2])
def test_average_with_one_component_equals_the_posterior(name, output_count):
    x, y = make_data(output_count=output_count)
    options = {
        "input_transform": transforms.Normalize(2),
        "outcome_transform": OUTCOME_TRANSFORMS[name](output_count),
    }
    model = SingleTaskTransportGP(100 * x, y, **options)
    points = 100 * torch.rand(3, 2)
    averaged = average(model, members=1, method="laplace")
    actual = averaged.likelihood(averaged(points)).quantile([0.1, 0.5, 0.9])
    assert_close(
        actual.reshape(3, output_count, -1).mT, compute_quantiles(model, points, observation_noise=True)
    )


@pytest.mark.parametrize("copula", [None, StudentT(2.5)], ids=["gaussian", "student_t"])
def test_prior_paths_follow_the_prior_in_data_units(copula):
    x, y = make_data()
    model = SingleTaskTransportGP(x, y, outcome_transform=transforms.Standardize(1), copula=copula)
    samples = draw_kernel_feature_paths(model, torch.Size([1500]))(x[:2])
    with prior_mode(True):
        levels = model.posterior(x[:2]).cdf(samples).detach()
    assert max(stats.kstest(column, "uniform").statistic for column in levels.T) < 0.045


def test_warp_plot_spans_the_targets_in_data_units():
    x, y = make_data()
    model = SingleTaskTransportGP(x, y, outcome_transform=transforms.Standardize(1))
    line_points = torch.tensor(plots.warp(model, ax=Figure().subplots()).lines[0].get_xydata())
    assert_close(line_points[[0, -1]], torch.tensor([[y.min(), -2.0], [y.max(), 2.0]]), 1e-6)


@pytest.mark.parametrize("name", OUTCOME_TRANSFORMS)
def test_observation_noise_is_in_data_units(name):
    x, y = make_data(output_count=2)
    model = SingleTaskTransportGP(
        x, y, torch.full_like(y, 1e-4), outcome_transform=OUTCOME_TRANSFORMS[name](2)
    )
    noise = torch.tensor([[0.01, 0.04]])
    added_variance = model.posterior(x, observation_noise=noise).variance - model.posterior(x).variance
    assert_close(added_variance / noise, torch.ones(8, 2), 0.02)


@pytest.mark.parametrize("name", OUTCOME_TRANSFORMS)
@pytest.mark.parametrize("list_class", [None, ModelListGP, TransportModelList])
def test_conditioning_takes_noise_in_the_units_of_train_yvar(name, list_class):
    x, y = make_data(10)
    variance = 1 + 20 * torch.rand_like(y)
    initial_model, full_data_model = (
        SingleTaskTransportGP(
            x[:count], y[:count], variance[:count], outcome_transform=OUTCOME_TRANSFORMS[name](1)
        )
        for count in (8, 10)
    )
    full_data_model.load_state_dict(initial_model.state_dict())
    if list_class is None:
        conditioned = initial_model.condition_on_observations(x[8:], y[8:], noise=variance[8:])
    else:
        conditioned = (
            list_class(initial_model).condition_on_observations([x[8:]], y[8:], noise=variance[8:]).models[0]
        )
    assert_close(compute_quantiles(conditioned, x + 0.01), compute_quantiles(full_data_model, x + 0.01), 1e-7)


@pytest.mark.parametrize("name", ["none", "standardize"])
@pytest.mark.parametrize("output_count", [1, 2])
def test_default_noise_of_fantasies_is_the_known_variance(name, output_count):
    x, y = make_data(output_count=output_count)
    options = {"outcome_transform": OUTCOME_TRANSFORMS[name](output_count)}
    model = SingleTaskTransportGP(x, y, torch.full_like(y, 9.0), **options)
    points = torch.rand(4, 2, 2)
    default, explicit = (
        model.fantasize(points, make_sobol_sampler(3), noise)
        for noise in (None, torch.full((1, output_count), 9.0))
    )
    assert_close(compute_quantiles(default, points / 2), compute_quantiles(explicit, points / 2), 1e-7)


def test_additional_noise_is_added_once_and_in_latent_units():
    x, y = make_data()
    likelihood = FixedNoiseGaussianLikelihood(torch.full((8,), 9.0), learn_additional_noise=True)
    model = SingleTaskTransportGP(x, y, likelihood=likelihood)
    assert_close(model.likelihood.noise, torch.full((8,), 9.0))
    assert_close(
        *(
            compute_quantiles(model, x / 2, observation_noise=noise)
            for noise in (True, torch.full((1, 1), 9.0))
        )
    )
    assert_close(model.fantasize(x[:2] / 2, make_sobol_sampler(3)).likelihood.noise, torch.full((10,), 9.0))


def test_botorch_list_scalarizes_like_a_transport_list():
    x, y = make_data(output_count=2)
    models = [SingleTaskTransportGP(x, column) for column in y.split(1, -1)]
    transform = ScalarizedPosteriorTransform(torch.tensor([1.0, -2.0]))
    for points in (x[:1] / 2, x / 2):
        posteriors = [
            list_class(*models).posterior(points, posterior_transform=transform)
            for list_class in (ModelListGP, TransportModelList)
        ]
        assert_close(*(make_sobol_sampler(3)(posterior) for posterior in posteriors))


def test_ignored_or_ambiguous_arguments_warn_or_raise():
    x, y = make_data()
    with pytest.raises(TypeError, match="observation_noise must be True or False"):
        SingleTaskTransportGP(x, y).posterior(x, observation_noise=0.25)
    with pytest.warns(UserWarning, match="train_Yvar is ignored"):
        SingleTaskTransportGP(x, y, torch.ones_like(y), GaussianLikelihood())
    with pytest.raises(ValueError, match="train_X holds integers"):
        SingleTaskTransportGP(10**18 + torch.arange(8).unsqueeze(-1), y)


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize("component_count", [1, 4])
def test_average_does_not_confuse_input_batch_and_output_dimensions(batch_size, component_count):
    averaged = average(
        SingleTaskTransportGP(*make_data(output_count=2)), members=component_count, method="laplace"
    )
    points = torch.rand(batch_size, 1, 2)
    assert_close(averaged(points).cdf(60.0), torch.stack([averaged(point).cdf(60.0) for point in points]))
    assert_close(averaged(points).mean, torch.stack([averaged(point).mean for point in points]))


@pytest.mark.parametrize("draw_paths", [draw_kernel_feature_paths, draw_matheron_paths])
def test_paths_raise_under_a_warp_that_depends_on_the_inputs(draw_paths):
    x, y = make_data()
    model = SingleTaskTransportGP(x, y, warp=LocationScale(log_scale=Curve(x)))
    with pytest.raises(UnsupportedError, match="same at all inputs"):
        draw_paths(model, torch.Size([2]))
