"""`average` samples the posterior that quadrature gives, and its mixture agrees with its components."""

import copy
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from gpytorch.priors import GammaPrior, NormalPrior
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from support.helpers import (
    DeepModel,
    Model,
    assert_close,
    compute_objective,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import (
    AveragedModel,
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLikelihood,
    average,
    fit,
)
from gpytorch_transport.training.samplers import LaplaceApproximation, run_tempered_smc
from gpytorch_transport.transports import BoxCox, Logit, StudentT


def make_random_average(model, component_count=4):
    """Return an averaged model with random parameters and weights, and its components as separate models."""
    raw_values = {
        name: p.detach() + 0.4 * torch.randn(component_count, *p.shape)
        for name, p in model.named_parameters()
    }
    batch_shape = compute_objective(model).shape
    log_weights = torch.randn(component_count, *batch_shape).log_softmax(0)
    components = []
    for index in range(component_count):
        components.append(copy.deepcopy(model))
        components[-1].load_state_dict(
            {name: values[index] for name, values in raw_values.items()}, strict=False
        )
    return AveragedModel(model, raw_values, log_weights), components


def make_multitask_model():
    x, y = make_positive_data(8)
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 2)
    kernel = kernels.MultitaskKernel(kernels.RBFKernel(), 2)
    return Model(x, torch.stack([y, y**2], -1), MultitaskTransportLikelihood(2, warp=BoxCox()), kernel, mean)


def make_batch_model():
    batch = torch.Size([3])
    likelihood = TransportLikelihood(batch_shape=batch, warp=BoxCox(batch_shape=batch))
    kernel = kernels.ScaleKernel(kernels.MaternKernel(batch_shape=batch), batch_shape=batch)
    return Model(
        *make_positive_data(12, batch=batch),
        likelihood,
        kernel,
        gpytorch.means.ConstantMean(batch_shape=batch),
    )


MODEL_BUILDERS = {
    "batched_evaluation": lambda: Model(*make_positive_data(), make_warped_t_likelihood()),
    "sequential_evaluation": lambda: DeepModel(*make_positive_data(), make_warped_t_likelihood()),
    "multitask": make_multitask_model,
    "batched": make_batch_model,
}
parametrize_models = pytest.mark.parametrize("make_model", MODEL_BUILDERS.values(), ids=MODEL_BUILDERS)


@parametrize_models
@pytest.mark.parametrize("shape", [(5, 2), (4, 1, 5, 2)])
def test_mixture_is_the_weighted_sum_of_its_components(make_model, shape):
    model = make_model()
    x = torch.rand(shape)
    averaged, components = make_random_average(model)
    mixture = model.likelihood(averaged(x))
    predictions = [predict(component, x) for component in components]
    y = predictions[0].sample([2])
    event_dim_count = len(mixture.event_shape)
    assert (mixture.batch_shape, mixture.event_shape) == (
        predictions[0].batch_shape,
        predictions[0].event_shape,
    )

    def compute_expectation(function, dim_count=event_dim_count):
        weights = averaged.log_weights.exp()[(..., *[None] * dim_count)]
        return sum(
            weight * function(component) for weight, component in zip(weights, predictions, strict=True)
        )

    mean = compute_expectation(lambda component: component.mean)
    assert_close(mixture.mean, mean, 1e-6)
    assert_close(
        mixture.variance,
        compute_expectation(lambda component: component.variance + (component.mean - mean) ** 2),
        1e-6,
    )
    assert_close(
        mixture.covariance_matrix.diagonal(0, -2, -1), mixture.variance.flatten(-event_dim_count), 1e-6
    )
    assert_close(mixture.cdf(y), compute_expectation(lambda component: component.cdf(y)))
    assert_close(
        mixture.marginal_log_prob(y),
        compute_expectation(lambda component: component.marginal_log_prob(y).exp()).log(),
    )
    assert_close(
        mixture.log_prob(y), compute_expectation(lambda component: component.log_prob(y).exp(), 0).log()
    )
    assert_close(mixture.cdf(mixture.quantile(0.8)), torch.full_like(mean, 0.8))
    assert mixture.sample([2, 3]).shape == (2, 3, *mean.shape)
    assert mixture.sample().shape == mean.shape


@parametrize_models
def test_samples_match_the_cdf_and_the_covariance(make_model):
    model = make_model()
    with torch.no_grad():
        mixture = model.likelihood(make_random_average(model)[0](torch.rand(3, 2)))
    samples = mixture.sample([20_000])
    for p in (0.6, 0.9):
        assert ((samples <= mixture.quantile(p)).double().mean(0) - p).abs().max() < 0.015
    residuals = (samples - mixture.mean).flatten(-len(mixture.event_shape))
    matrix = mixture.covariance_matrix
    std = matrix.diagonal(0, -2, -1).sqrt()
    error = (residuals[..., None] * residuals[..., None, :]).mean(0) - matrix
    assert (error / std[..., None] / std[..., None, :]).abs().max() < 0.15


@pytest.fixture(scope="module")
def bounded_mixture():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    x, y = make_positive_data()
    model = Model(x, (y - 0.7).clamp(0, 1), TransportLikelihood(warp=Logit(margin=0.1)))
    with torch.no_grad():
        return model.likelihood(make_random_average(model)[0](torch.rand(4, 2)))


@given(st.floats(1e-9, 1 - 1e-9))
def test_quantiles_invert_the_cdf_and_respect_atoms(bounded_mixture, p):
    quantiles = bounded_mixture.quantile(p)
    for point, value in enumerate(quantiles.tolist()):
        if bounded_mixture.cdf(0.0)[point] >= p:
            assert value == 0
        elif bounded_mixture.cdf(1 - 1e-15)[point] < p:
            assert value == 1
        else:
            root = optimize.brentq(
                lambda y, point=point: bounded_mixture.cdf(y)[point].item() - p, 0, 1 - 1e-15
            )
            assert value == pytest.approx(root, abs=1e-8)


def test_bounded_mixture_supports_endpoints_indexing_and_affine_maps(bounded_mixture):
    assert_close(bounded_mixture.quantile([0.0, 1.0]), torch.tensor([[0.0], [1.0]]).expand(2, 4), 0)
    assert_close(
        bounded_mixture.cdf(torch.tensor([[-1.0], [1.0], [2.0]])),
        torch.tensor([[0.0], [1.0], [1.0]]).expand(3, 4),
        0,
    )
    assert bounded_mixture.marginal_log_prob(1.5).isneginf().all()
    assert_close(bounded_mixture[1:3].mean, bounded_mixture.mean[1:3], 1e-6)
    assert_close((3 * bounded_mixture + 1).median, 3 * bounded_mixture.median + 1)


def test_quantiles_and_samples_pass_gradcheck():
    model = MODEL_BUILDERS["batched_evaluation"]()
    averaged = make_random_average(model)[0]
    x = torch.rand(2, 2, requires_grad=True)

    def sample_paths(x):
        torch.manual_seed(0)
        return averaged(x).rsample([3])

    assert torch.autograd.gradcheck(
        lambda x: model.likelihood(averaged(x)).quantile([0.5, 0.9]), x, eps=1e-5, atol=1e-4
    )
    assert torch.autograd.gradcheck(sample_paths, x, atol=1e-4)


def test_quantiles_do_not_depend_on_the_test_point_count():
    model = MODEL_BUILDERS["batched_evaluation"]()
    x = torch.rand(2100, 2)
    averaged = make_random_average(model)[0]
    with torch.no_grad():
        assert_close(
            model.likelihood(averaged(x)).quantile(0.3)[:5], model.likelihood(averaged(x[:5])).quantile(0.3)
        )


def test_known_test_noise_applies_to_every_component():
    model = Model(*make_positive_data(), FixedNoiseTransportLikelihood(torch.full([20], 0.05), warp=BoxCox()))
    averaged, components = make_random_average(model)
    x = torch.rand(3, 2)
    noise = torch.rand(3)
    cdfs = torch.stack(
        [component.likelihood(component.eval()(x), noise=noise).cdf(1.0) for component in components]
    )
    assert_close(model.likelihood(averaged(x), noise=noise).cdf(1.0), averaged.log_weights.exp() @ cdfs)


@pytest.mark.parametrize(("method", "row_count", "tolerance"), [("smc", 8, 0.2), ("laplace", 60, 0.2)])
def test_posterior_with_user_priors_matches_quadrature(method, row_count, tolerance):
    x, y = make_positive_data(row_count)
    mean = gpytorch.means.ConstantMean(constant_prior=NormalPrior(1.0, 0.5))
    model = Model(
        x, y, TransportLikelihood(GammaPrior(2.0, 3.0)), kernels.ScaleKernel(kernels.RBFKernel()), mean
    )
    model.covar_module.requires_grad_(False)
    fit(model, starts=2)
    noise, constant = torch.cartesian_prod(torch.linspace(0.002, 2.5, 400), torch.linspace(-1, 3, 60)).T
    eigenvalues, eigenvectors = torch.linalg.eigh(model.covar_module(x).to_dense())
    variances = eigenvalues + noise[:, None]
    log_likelihoods = (
        -(((y - constant[:, None]) @ eigenvectors) ** 2 / variances + variances.log()).sum(-1) / 2
    )
    weights = (
        log_likelihoods + GammaPrior(2.0, 3.0).log_prob(noise) + NormalPrior(1.0, 0.5).log_prob(constant)
    ).softmax(0)

    averaged = average(model, members=400, method=method)
    raw_noise, constants = (
        averaged.draws.get_buffer(name.replace(".", "/")).flatten() for name in averaged.names
    )
    sampled_values = torch.nn.functional.softplus(raw_noise).log(), constants
    for grid, values in zip((noise.log(), constant), sampled_values, strict=True):
        grid_mean = weights @ grid
        sample_weights = averaged.log_weights.exp()
        std = (weights @ (grid - grid_mean) ** 2).sqrt()
        assert abs(sample_weights @ values - grid_mean) < tolerance * std
        assert (sample_weights @ (values - grid_mean) ** 2).sqrt() / std == pytest.approx(1, abs=tolerance)


def test_tempered_smc_estimates_mode_weights_and_evidence():
    generator = torch.Generator().manual_seed(0)
    mode_locations = torch.tensor([-1.0, 1.5]).view(2, 1, 1, 1)

    def compute_log_density(u):
        modes = torch.distributions.Normal(mode_locations, 0.1).log_prob(u).sum(-1)
        return 4 + (modes + torch.tensor([0.3, 0.7]).log().view(2, 1, 1)).logsumexp(0)

    proposal = LaplaceApproximation(torch.zeros(1, 1, 2), 2 * torch.eye(2)[None], generator)
    samples = run_tempered_smc(compute_log_density, proposal, 2000, 10, generator, lambda _: None)
    assert (samples.points[..., 0] > 0).double().mean() == pytest.approx(0.7, abs=0.06)
    assert samples.log_evidence.item() == pytest.approx(4, abs=0.2)


def test_averaging_is_better_calibrated_than_the_optimum_on_few_rows():
    scores = []
    for seed in range(3):
        torch.manual_seed(seed)
        x, y = make_positive_data(210, d=2)
        kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2))
        model = Model(x[:10], y[:10], TransportLikelihood(warp=BoxCox()), kernel)
        fit(model, starts=4)
        predictions = (model.likelihood(predictor(x[10:])) for predictor in (model, average(model)))
        scores.append([prediction.marginal_log_prob(y[10:]).mean().item() for prediction in predictions])
    optimum_score, averaged_score = np.mean(scores, axis=0)
    assert averaged_score > optimum_score + 0.1


@pytest.mark.parametrize(
    "make_model",
    [MODEL_BUILDERS["sequential_evaluation"], make_batch_model, make_multitask_model],
    ids=["deep", "batched", "multitask"],
)
def test_average_supports_each_model_kind_without_modifying_it(make_model):
    model = make_model()
    x = torch.rand(4, 2)
    fit(model, starts=2, max_steps=20, weak_priors=True)
    initial_state = copy.deepcopy(model.state_dict())
    rng_state = torch.get_rng_state()
    averaged = average(model, members=8, method="smc" if make_model is make_batch_model else "laplace")
    assert_close(model.state_dict(), initial_state, 0)
    assert not any(module.training for module in model.modules())
    assert torch.equal(rng_state, torch.get_rng_state())
    assert not any("network" in name for name in averaged.names)
    lower, upper = model.likelihood(averaged(x)).confidence_region()
    assert ((lower < model(x).median) & (model(x).median < upper)).all()


def test_default_component_count_decreases_with_row_count():
    counts = []
    for row_count in (140, 520, 2100):
        model = Model(*make_positive_data(row_count), TransportLikelihood(copula=StudentT()))
        model.covar_module.requires_grad_(False)
        counts.append(len(average(model.requires_grad_(row_count < 600))))
    assert counts == [58, 14, 1]


def test_copies_loaded_states_and_float32_give_equal_predictions():
    model = MODEL_BUILDERS["batched_evaluation"]()
    x = torch.rand(3, 2)
    averaged = make_random_average(model, 4)[0]
    loaded = make_random_average(model, 6)[0]
    expected = model.likelihood(averaged(x)).quantile(0.9)
    loaded(x)
    loaded.load_state_dict(averaged.state_dict())
    model.likelihood.noise = 9.0
    for other in (loaded, copy.deepcopy(averaged), pickle.loads(pickle.dumps(averaged))):
        assert_close(model.likelihood(other(x)).quantile(0.9), expected)
    assert_close(model.likelihood(averaged.float()(x.float())).quantile(0.9), expected.float(), 1e-3)


def test_averaged_state_dict_of_the_first_release_loads():
    """Saved models depend on these keys and their meanings. A change requires a migration."""
    model = Model(torch.zeros(1, 1), torch.zeros(1), TransportLikelihood(), kernels.RBFKernel())
    averaged = AveragedModel(model, {"mean_module.raw_constant": torch.zeros(1)}, torch.zeros(1))
    saved = {f"model.{name}": value for name, value in model.state_dict().items()} | {
        "log_weights": torch.tensor([0.25, 0.75]).log(),
        "draws.mean_module/raw_constant": torch.tensor([4.0, 8.0]),
    }
    averaged.load_state_dict(saved)
    assert_close(averaged(torch.tensor([100.0])).mean[0], 7.0)


@pytest.mark.parametrize("options", [{"members": 0}, {"method": "hmc"}])
def test_invalid_option_raises_with_its_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        average(MODEL_BUILDERS["batched_evaluation"](), **options)
