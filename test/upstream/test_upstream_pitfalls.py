"""Cases in which GPyTorch would silently give a wrong result for a non-Gaussian model."""

import gpytorch
import pytest
import torch
from gpytorch import kernels, settings
from support.helpers import (
    Model,
    UpstreamModel,
    apply_box_cox,
    assert_close,
    compute_dense_log_density,
    compute_model_log_density,
    compute_objective,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLikelihood,
)
from gpytorch_transport.kernels import initialize_spectral_mixture
from gpytorch_transport.settings import solver
from gpytorch_transport.transports import BoxCox, Log, StudentT


def compute_quadratic_form(model, matrix):
    residual = model.latent_targets - model.mean_module.constant
    return residual @ torch.linalg.solve(matrix + model.likelihood.noise * torch.eye(len(matrix)), residual)


@pytest.mark.parametrize("kernel", [kernels.LinearKernel, lambda: kernels.RFFKernel(5, num_dims=2)])
def test_the_quadratic_form_does_not_come_from_the_mean_cache(kernel):
    x, y = make_positive_data(40)
    model = Model(x, y, make_warped_t_likelihood(), kernel())
    assert_close(
        predict(model, torch.rand(3, 2)).mixing.sum_of_squares - 4.5,
        compute_quadratic_form(model, model.covar_module(x).to_dense()),
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.likelihood.warp.initialize(power=0.9),
        lambda model: model.likelihood.warp.initialize(shift=2.0),
        lambda model: model.likelihood.copula.initialize(df=30.0),
        lambda model: model.likelihood.set_layers(Log(), None),
        lambda model: model.likelihood.raw_noise.data.fill_(-3),
        lambda model: model.covar_module.initialize(outputscale=3.0),
        lambda model: model.train_targets.mul_(2),
    ],
)
def test_changes_in_eval_mode_invalidate_the_cache(change):
    model = Model(*make_positive_data(), make_warped_t_likelihood())
    x = torch.rand(3, 2)
    before = predict(model, x).quantile(0.8)
    change(model)
    after = model.likelihood(model(x)).quantile(0.8)
    assert (after - before).abs().max() > 1e-3
    assert_close(after, predict(model.train(), x).quantile(0.8))


def test_fantasies_are_warped_and_update_the_scale():
    x, y = make_positive_data(12)
    model = Model(x[:6], y[:6], make_warped_t_likelihood())
    predict(model, x[9:])
    fantasy = model.get_fantasy_model(x[6:9], y[6:9])
    expected = compute_model_log_density(model, x, y) - compute_model_log_density(model, x[:9], y[:9])
    assert_close(predict(fantasy, x[9:]).log_prob(y[9:]), expected)


def test_spectral_mixture_is_initialized_from_latent_targets():
    x, y = make_positive_data()
    x[:, 1] = 3.0
    model = Model(
        x, 500 * y, TransportLikelihood(warp=Log()), kernels.SpectralMixtureKernel(2, ard_num_dims=2)
    )
    initialize_spectral_mixture(model.covar_module, x, model.latent_targets)
    assert_close(model.covar_module(x, diag=True), y.log().var(correction=0).expand(20))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert compute_objective(model).isfinite()


def make_inducing_point_model(x, y, likelihood):
    """Return a model with an `InducingPointKernel`, and the Nystrom approximation of its covariance."""
    base_kernel = kernels.RBFKernel().initialize(lengthscale=0.3)
    model = Model(x, y, likelihood, kernels.InducingPointKernel(base_kernel, x[:5].clone(), likelihood))
    cross_covariance = base_kernel(x, x[:5]).to_dense()
    return model, cross_covariance @ torch.linalg.solve(base_kernel(x[:5]).to_dense(), cross_covariance.T)


def test_inducing_point_kernel_gives_the_nystrom_bound_and_quadratic_form():
    x, y = make_positive_data(40)
    model, nystrom = make_inducing_point_model(x, y, make_warped_t_likelihood())
    noise = model.likelihood.noise.item()
    log_density = compute_dense_log_density(torch.zeros(40), nystrom + noise * torch.eye(40), y)
    bound = log_density - (40 - nystrom.trace()) / (2 * noise)
    assert_close(compute_objective(model) * 40, bound)
    assert_close(
        predict(model, torch.rand(3, 2)).mixing.sum_of_squares - 4.5, compute_quadratic_form(model, nystrom)
    )


def test_inducing_point_penalty_uses_noise_in_latent_units():
    x, y = make_positive_data(40)
    known_noise = torch.rand(40) + 0.1
    model, nystrom = make_inducing_point_model(
        x, y, FixedNoiseTransportLikelihood(known_noise, warp=BoxCox(0.4, 0.5), copula=StudentT(4.5))
    )
    noise = known_noise * apply_box_cox(y)[1].exp() ** 2 / (4.5 / 2.5)
    bound = (
        compute_dense_log_density(torch.zeros(40), nystrom + noise.diag(), y)
        - ((1 - nystrom.diagonal()) / noise).sum() / 2
    )
    assert_close(compute_objective(model) * 40, bound)


@pytest.mark.parametrize("use_fast_variances", [False, True])
def test_log_density_is_exact_above_max_cholesky_size(use_fast_variances):
    x, y = make_positive_data(905)
    model = Model(x[:900], y[:900], make_warped_t_likelihood())
    model.likelihood.noise = 2e-4
    train_log_density = compute_model_log_density(model, x[:900], y[:900])
    assert_close(compute_objective(model) * 900, train_log_density, 1e-7)
    with settings.fast_pred_var(use_fast_variances):
        assert_close(
            predict(model, x[900:]).log_prob(y[900:]),
            compute_model_log_density(model, x, y) - train_log_density,
            1e-6,
        )


def test_samples_are_exact_above_max_cholesky_size():
    prediction = predict(Model(*make_positive_data(), TransportLikelihood()), torch.rand(900, 2))
    base_samples = torch.randn(900)
    expected = prediction.mean + torch.linalg.cholesky(prediction.covariance_matrix) @ base_samples
    assert_close(prediction.sample(base_samples=base_samples), expected)


def test_skip_posterior_variances_preserves_the_mean_under_a_warp():
    model = Model(*make_positive_data(), make_warped_t_likelihood())
    x = torch.rand(3, 2)
    expected = predict(model, x, noise=False)
    with settings.skip_posterior_variances():
        assert_close(model(x).mean, expected.mean)
    assert (expected.mean - expected.median).min() > 1e-3


def test_skip_posterior_variances_applies_without_a_warp():
    model = Model(*make_positive_data(), TransportLikelihood())
    x = torch.rand(3, 2)
    expected = predict(model, x, noise=False).mean
    with settings.skip_posterior_variances():
        assert_close(model(x).mean, expected)
        assert not model(x).covariance_matrix.any()


@pytest.mark.parametrize("policy", ["mask", "fill"])
def test_observation_nan_policy_raises(policy):
    x, y = make_positive_data()
    with settings.observation_nan_policy(policy):
        with pytest.raises((NotImplementedError, ValueError), match=r"dropped rows|not supported"):
            compute_objective(Model(x, y, make_warped_t_likelihood()))
        with pytest.raises(ValueError, match=r"row 4 is nan\. Drop that row"):
            Model(x, y.index_fill(0, torch.tensor(4), torch.nan), make_warped_t_likelihood())


def test_quantiles_are_calibrated_where_gpytorch_metrics_assume_normality():
    # GPyTorch computes these two metrics from the mean and variance alone, as the manual warns.
    model = Model(None, None, TransportLikelihood(warp=Log()))
    model.likelihood.noise = 1.5
    model.covar_module.outputscale = 1e-06
    prediction = predict(model, torch.rand(4000, 1))
    y = torch.exp(1.5**0.5 * torch.randn(4000))
    lower, upper = prediction.quantile([0.25, 0.75])
    assert ((lower < y) & (y < upper)).double().mean() == pytest.approx(0.5, abs=0.03)
    assert gpytorch.metrics.quantile_coverage_error(prediction, y, 50) > 0.3
    assert (
        gpytorch.metrics.mean_standardized_log_loss(prediction, y)
        > 0.5 - prediction.marginal_log_prob(y).mean()
    )


def test_gpytorch_negative_log_predictive_density_is_correct():
    x, y = make_positive_data(10)
    model = Model(x[:6], y[:6], make_warped_t_likelihood())
    expected = compute_model_log_density(model, x[:6], y[:6]) - compute_model_log_density(model, x, y)
    assert_close(gpytorch.metrics.negative_log_predictive_density(predict(model, x[6:]), y[6:]), expected / 4)


def test_gpytorch_leave_one_out_objective_raises_with_the_replacement_name():
    with pytest.raises(NotImplementedError, match="TransportLeaveOneOutPseudoLikelihood"):
        compute_objective(
            Model(*make_positive_data(), make_warped_t_likelihood()),
            gpytorch.mlls.LeaveOneOutPseudoLikelihood,
        )


@pytest.mark.parametrize("likelihood_options", [{"warp": Log()}, {"copula": StudentT()}])
def test_transport_likelihood_in_gpytorch_model_raises(likelihood_options):
    with pytest.raises(NotImplementedError, match="TransportExactGP in place of ExactGP"):
        predict(
            UpstreamModel(*make_positive_data(), TransportLikelihood(**likelihood_options)), torch.rand(3, 2)
        )


def test_gaussian_likelihood_in_transport_model_raises():
    with pytest.raises(TypeError, match="must be a TransportLikelihood"):
        Model(*make_positive_data(), gpytorch.likelihoods.GaussianLikelihood())


def make_low_noise_inducing_point_model():
    x, y = make_positive_data(60)
    likelihood = make_warped_t_likelihood()
    likelihood.noise = 0.01
    base_kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
    return Model(
        x, y, likelihood, gpytorch.kernels.InducingPointKernel(base_kernel, x[:5].clone(), likelihood)
    )


def test_copula_scale_with_inducing_point_kernel_is_independent_of_the_solver():
    model = make_low_noise_inducing_point_model()
    test_x = torch.rand(2, 2)
    expected = predict(model, test_x).mixing.sum_of_squares
    with solver("cholesky"):
        assert_close(predict(model, test_x).mixing.sum_of_squares, expected, 1e-6)


def test_inducing_point_kernel_of_a_fantasy_refers_to_the_fantasy_likelihood():
    fantasy = make_low_noise_inducing_point_model().eval().get_fantasy_model(*make_positive_data(3))
    assert fantasy.covar_module.likelihood is fantasy.likelihood


def test_forward_keywords_invalidate_the_cache():
    class ScaledModel(Model):
        def forward(self, x, scale=1.0):
            return super().forward(x * scale)

    data = make_positive_data()
    test_x = torch.rand(3, 2)
    cached_model, new_model = (ScaledModel(*data, make_warped_t_likelihood()).eval() for _ in range(2))
    cached_model(test_x)
    assert_close(cached_model(test_x, scale=3.0).median, new_model(test_x, scale=3.0).median)


@pytest.mark.parametrize("use_prior_mode", [False, True])
@pytest.mark.parametrize("task_count", [0, 2])
def test_parameter_updates_do_not_change_an_existing_large_prediction(task_count, use_prior_mode):
    x, y = make_positive_data(10)
    model = Model(x, y, make_warped_t_likelihood())
    if task_count:
        kernel = gpytorch.kernels.MultitaskKernel(gpytorch.kernels.RBFKernel(), task_count)
        mean = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), task_count)
        model = Model(
            x, y[:, None].repeat(1, 2), MultitaskTransportLikelihood(2, warp=BoxCox()), kernel, mean
        )
    test_x = torch.rand(300, 2)
    with gpytorch.settings.prior_mode(use_prior_mode), torch.no_grad():
        expected = predict(model, test_x).quantile(0.9)
        prediction = predict(model, test_x)
        for parameter in model.parameters():
            parameter += 0.5
    assert_close(prediction.quantile(0.9), expected)


def test_breakpoint_loaded_from_other_data_does_not_change_the_objective():
    x, y = make_positive_data()
    model, other = (Model(x, scale * y, TransportLikelihood(warp=BoxCox(1.0))) for scale in (1, 20))
    expected = compute_objective(model)
    model.load_state_dict(other.state_dict())
    assert_close(compute_objective(model), expected)
