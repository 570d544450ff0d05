"""The surrogate as a BoTorch model."""

import copy
import inspect
import math
import pickle
import subprocess
import sys

import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition.objective import ExpectationPosteriorTransform, ScalarizedPosteriorTransform
from botorch.cross_validation import batch_cross_validation, gen_loo_cv_folds, loo_cv
from botorch.exceptions import UnsupportedError
from botorch.models import ModelListGP, SingleTaskGP, transforms
from botorch.optim.fit import fit_gpytorch_mll_scipy
from botorch.optim.utils import sample_all_priors
from botorch.sampling.get_sampler import get_sampler
from botorch.sampling.pathwise import get_matheron_path_model
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood, StudentTLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, SumMarginalLogLikelihood
from gpytorch.priors import NormalPrior
from linear_operator.utils.errors import NotPSDError
from scipy import stats
from support.bo_helpers import (
    compute_quantiles,
    fit_surrogate,
    make_skewed_data,
    make_sobol_sampler,
    make_surrogate,
)
from support.helpers import Model, assert_close

from gpytorch_transport import TransportLikelihood, fit
from gpytorch_transport.bo import SingleTaskTransportGP, TransportModelList
from gpytorch_transport.transports import BoxCox, Log, SinhArcsinh, StudentT

# BoTorch emits this warning for any fantasy targets with an additional batch_shape dimension.
pytestmark = [
    pytest.mark.botorch_settings,
    pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchTensorDimensionWarning"),
]

SHORT_FIT_OPTIONS = {"optimizer_kwargs": {"options": {"maxiter": 4}}}


def test_constructor_accepts_the_arguments_of_single_task_gp():
    upstream_names, names = (
        list(inspect.signature(cls).parameters) for cls in (SingleTaskGP, SingleTaskTransportGP)
    )
    assert names[: len(upstream_names)] == upstream_names


@pytest.mark.parametrize("batch_shape", [(), (3,)])
@pytest.mark.parametrize("m", [1, 2])
def test_model_without_a_warp_matches_single_task_gp(m, batch_shape):
    x, y = make_skewed_data(m=m, batch_shape=batch_shape)
    test_x = torch.rand(4, *batch_shape, 3, 2)
    upstream_model = SingleTaskGP(x, y, input_transform=transforms.Normalize(2))
    likelihood = TransportLikelihood()
    likelihood.noise_covar = upstream_model.likelihood.noise_covar
    surrogate = SingleTaskTransportGP(
        x, y, None, likelihood, upstream_model.covar_module, input_transform=transforms.Normalize(2)
    )
    for noise in (False, True):
        expected, actual = (
            model.posterior(test_x, observation_noise=noise) for model in (upstream_model, surrogate)
        )
        assert_close([actual.mean, actual.variance], [expected.mean, expected.variance], 1e-6)
        assert actual.rsample(torch.Size([5])).shape == expected.rsample(torch.Size([5])).shape
    extra_x = torch.rand(*batch_shape, 2, 2)
    extra_y = torch.rand(4, *batch_shape, 2, m)
    expected, actual = (
        model.condition_on_observations(extra_x, extra_y).posterior(test_x)
        for model in (upstream_model, surrogate)
    )
    assert_close([actual.mean, actual.variance], [expected.mean, expected.variance], 1e-6)


@pytest.mark.parametrize("point_count", [3, 130])
def test_posterior_matches_transport_exact_gp(point_count):
    model = make_surrogate(copula=StudentT(4.0))
    test_x = torch.rand(2, point_count, 2)
    exact_model = Model(*model.train_inputs, model.train_targets, model.likelihood, model.covar_module).eval()
    expected = exact_model.likelihood(exact_model(test_x))
    posterior = model.posterior(test_x, observation_noise=True)
    assert_close(
        compute_quantiles(model, test_x, observation_noise=True)[..., 0], expected.quantile([0.1, 0.5, 0.9])
    )
    assert_close(posterior.density(torch.tensor(-3.0))[..., 0], expected.marginal_log_prob(-3.0).exp())
    assert_close(posterior.mvn.confidence_region(), expected.confidence_region())
    assert_close(posterior.log_prob(expected.median), expected.log_prob(expected.median), 1e-7)


@pytest.mark.parametrize("copula", [None, StudentT(6.0)], ids=["gaussian", "student_t"])
def test_samples_match_the_moments_and_have_independent_outputs(copula):
    posterior = make_surrogate(m=2, copula=copula).posterior(torch.rand(2, 2))
    samples = make_sobol_sampler(4096)(posterior)
    assert_close((samples.mean(0) - posterior.mean) / posterior.variance.sqrt(), torch.zeros(2, 2), 0.02)
    assert_close(samples.var(0) / posterior.variance, torch.ones(2, 2), 0.15)
    absolute_residuals = (samples - posterior.median).abs()[:, 0].detach()
    assert abs(stats.spearmanr(*absolute_residuals.T).statistic) < 0.04


def test_appending_points_preserves_the_samples_at_earlier_points():
    model = make_surrogate(m=2, copula=StudentT(3.0))
    x = torch.rand(4, 2)
    first_sampler = make_sobol_sampler(8)
    second_sampler = make_sobol_sampler(8)
    expected = first_sampler(model.posterior(x[:3]))
    second_sampler._update_base_samples(model.posterior(x), first_sampler)
    assert_close(second_sampler(model.posterior(x))[:, :3], expected, 1e-7)


def test_fit_is_equivariant_to_target_offset_scale_and_sign():
    x, y = make_skewed_data(12)
    test_x = torch.rand(4, 2)
    expected = compute_quantiles(fit_surrogate(SingleTaskTransportGP(x, y)), test_x)
    assert_close(
        (compute_quantiles(fit_surrogate(SingleTaskTransportGP(x, 1e6 + y)), test_x) - 1e6), expected, 1e-4
    )
    assert_close(
        compute_quantiles(fit_surrogate(SingleTaskTransportGP(x, -1e-9 * y)), test_x).flip(0) * -1e9,
        expected,
        1e-5,
    )


@pytest.mark.parametrize(
    "values", [[3.0], [1.0, 2.0], [7e20] * 5, [0] * 7 + [1, 2], [1, 1, 1, 1, 0, 1], [5, 5, 5, 5, 1, 2, 0]]
)
def test_fit_supports_few_or_tied_targets(values):
    x = torch.rand(len(values), 2)
    y = torch.tensor(values).unsqueeze(-1)
    model = fit_surrogate(SingleTaskTransportGP(x, y))
    assert_close(model.posterior(x).median, y.double(), 0.3)
    posterior = model.posterior(torch.rand(3, 2))
    assert posterior.mean.isfinite().all()
    assert (posterior.variance > 0).all()


@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_extreme_low_target_preserves_the_resolution_of_the_other_targets(dtype):
    x = torch.linspace(0, 1, 16, dtype=dtype).unsqueeze(-1)
    y = 1 + torch.sin(5 * x) / 2
    y[-1] = -1e12
    median = fit_surrogate(SingleTaskTransportGP(x, y, drop_outliers=False)).posterior(x[:-4]).median
    assert_close(median, y[:-4], 0.1)


@pytest.mark.parametrize("name", ["train_X", "train_Y", "train_Yvar"])
@pytest.mark.parametrize("invalid_value", [math.nan, -math.inf])
def test_non_finite_value_raises_with_its_argument_and_row(name, invalid_value):
    data = dict(zip(["train_X", "train_Y"], make_skewed_data(), strict=True), train_Yvar=torch.ones(10, 1))
    data[name][4, 0] = invalid_value
    with pytest.raises(ValueError, match=f"{name} must be finite, but row 4"):
        SingleTaskTransportGP(**data)


def test_invalid_arguments_raise_descriptive_errors():
    x, y = make_skewed_data()
    with pytest.raises(ValueError, match="must have shapes"):
        SingleTaskTransportGP(x, y[:5])
    with pytest.raises(ValueError, match=r"train_Y must lie in the support of \[Log"):
        SingleTaskTransportGP(x, y, warp=Log())
    with pytest.raises(ValueError, match="its own warp"):
        SingleTaskTransportGP(x, y, likelihood=TransportLikelihood(), warp=Log())
    with pytest.raises(TypeError, match="StudentTLikelihood"):
        SingleTaskTransportGP(x, y, likelihood=StudentTLikelihood())


def test_known_noise_is_in_data_units():
    x = torch.linspace(0, 1, 6).unsqueeze(-1)
    y = torch.tensor([[0.0], [-3], [-10], [-30], [-100], [-300]])
    model = SingleTaskTransportGP(x, y, torch.full_like(y, 1e-3))
    model.covar_module.base_kernel.lengthscale = 0.03
    assert_close(model.posterior(x[:4]).variance / 1e-3, torch.ones(4, 1), 0.05)
    assert_close(model.posterior(x[:4], observation_noise=True).variance / 2e-3, torch.ones(4, 1), 0.05)
    assert fit_surrogate(model).fantasize(x[:2] + 0.1, make_sobol_sampler(3)).posterior(x).mean.shape == (
        3,
        6,
        1,
    )


@pytest.mark.parametrize(
    "options",
    [
        lambda: {},
        lambda: {"warp": [SinhArcsinh()], "copula": StudentT(), "train_Yvar": torch.full((10, 3), 0.01)},
        lambda: {"outcome_transform": transforms.Standardize(3), "input_transform": transforms.Normalize(2)},
        lambda: {"covar_module": ScaleKernel(RBFKernel(batch_shape=(3,)), batch_shape=torch.Size([3]))},
    ],
    ids=["default", "layers", "transforms", "kernel"],
)
def test_output_subsets_match_the_full_model_and_can_be_refitted(options):
    model = fit_surrogate(SingleTaskTransportGP(*make_skewed_data(m=3), **options()), **SHORT_FIT_OPTIONS)
    test_x = torch.rand(4, 2)
    all_quantiles = compute_quantiles(model, test_x, observation_noise=True)
    for indices in ([1], [2, 0]):
        assert_close(
            compute_quantiles(model, test_x, observation_noise=True, output_indices=indices),
            all_quantiles[..., indices],
        )
        subset = model.subset_output(indices)
        assert_close(
            compute_quantiles(subset, test_x, observation_noise=True), all_quantiles[..., indices], 1e-7
        )
        assert fit_surrogate(subset, **SHORT_FIT_OPTIONS).num_outputs == len(indices)


@pytest.mark.parametrize("transform", [transforms.Log(), transforms.Bilog(), transforms.Power(0.5)], ids=str)
def test_posterior_inverts_the_outcome_transform(transform):
    x, y = make_skewed_data(m=2)
    test_x = torch.rand(3, 2)
    y = y[:, 1:] + 20
    pretransformed_model = SingleTaskTransportGP(x, transform(y)[0])
    transformed_model = SingleTaskTransportGP(x, y, outcome_transform=transform)
    samples = transform.untransform(make_sobol_sampler(2048)(pretransformed_model.posterior(test_x)))[0]
    assert_close(make_sobol_sampler(2048)(transformed_model.posterior(test_x)), samples)
    assert_close(transformed_model.posterior(test_x).mean, samples.mean(0), 2e-3)


@pytest.mark.parametrize("copula", [None, StudentT()], ids=["gaussian", "student_t"])
def test_conditioning_and_loading_equal_a_model_of_all_the_data(copula):
    x, y = make_skewed_data(12, m=2)
    test_x = torch.rand(3, 2)
    y[-1] += 50

    def build_model(row_count):
        normalize = transforms.Normalize(2, bounds=torch.tensor([[-1.0, 0], [1, 2]]))
        return SingleTaskTransportGP(x[:row_count], y[:row_count], input_transform=normalize, copula=copula)

    initial_model = build_model(9)
    full_data_model = build_model(12)
    initial_model.posterior(test_x)
    conditioned = initial_model.condition_on_observations(x[9:], y[9:])
    full_data_model.load_state_dict(initial_model.state_dict())
    for equivalent_model in (
        full_data_model,
        copy.deepcopy(conditioned),
        pickle.loads(pickle.dumps(conditioned)),
    ):
        assert_close(
            compute_quantiles(equivalent_model, test_x), compute_quantiles(conditioned, test_x), 1e-7
        )
    # A warm start must not keep the range of the earlier targets.
    for model in (full_data_model, conditioned):
        assert_close(fit_surrogate(model, **SHORT_FIT_OPTIONS).likelihood.warp.upper[:, 0], y.amax(0))


def test_fantasies_average_to_the_posterior_and_have_gradients():
    model = make_surrogate(copula=StudentT())
    x = torch.rand(1, 2, requires_grad=True)
    test_x = torch.rand(2, 2)
    means = model.fantasize(x, make_sobol_sampler(256)).posterior(test_x).mean
    assert_close(means.mean(0), model.posterior(test_x).mean, 0.02)
    assert torch.autograd.gradcheck(
        lambda x: model.fantasize(x, make_sobol_sampler(2)).posterior(test_x).median, x
    )
    assert_close(
        model.fantasize(x[:0], make_sobol_sampler(2)).posterior(test_x).median,
        model.posterior(test_x).median.expand(2, 2, 1),
    )


def test_mll_built_with_a_gaussian_likelihood_uses_the_transport_likelihood():
    gaussian_likelihood = GaussianLikelihood()
    model = SingleTaskTransportGP(*make_skewed_data(), likelihood=gaussian_likelihood)
    mll = fit_gpytorch_mll(ExactMarginalLogLikelihood(gaussian_likelihood, model), **SHORT_FIT_OPTIONS)
    assert mll.likelihood is model.likelihood
    assert gaussian_likelihood.noise == model.likelihood.noise != GaussianLikelihood().noise


def test_package_fit_reaches_the_likelihood_of_botorch_fit():
    x, y = make_skewed_data()
    package_model = SingleTaskTransportGP(x, -y, warp=BoxCox())
    botorch_model = SingleTaskTransportGP(x, -y, warp=BoxCox())
    fit(package_model, starts=2)
    scores = [
        ExactMarginalLogLikelihood(model.likelihood, model.train())(model(x), -y[:, 0]).item()
        for model in (package_model, fit_surrogate(botorch_model))
    ]
    assert scores[0] > scores[1] - 0.02


@pytest.mark.parametrize("m", [1, 6])
def test_prior_samples_satisfy_the_constraints(m):
    x = torch.rand(5, 2)
    warp = BoxCox(power_prior=NormalPrior(0.3, 0.3))
    for model in (SingleTaskTransportGP(x, torch.rand(5, m)), SingleTaskTransportGP(x, x[:, :1], warp=warp)):
        for _ in range(10):
            sample_all_priors(model)
            assert (model.likelihood.noise < 1.01).all()


@pytest.mark.parametrize("options", [{}, {"warp": None}], ids=["default", "none"])
def test_warm_start_updates_the_warp_even_after_a_failed_attempt(options):
    x, y = make_skewed_data()
    attempts = []
    model = SingleTaskTransportGP(x, 1000 * y, **options)
    model.load_state_dict(SingleTaskTransportGP(x, y, **options).state_dict())

    def fail_first_attempt(mll, **kwargs):
        attempts.append(fit_gpytorch_mll_scipy(mll, options={"maxiter": 1}, **kwargs))
        if len(attempts) == 1:
            raise NotPSDError

    assert fit_surrogate(model, optimizer=fail_first_attempt).latent_targets.abs().max() < 4


def test_batch_cross_validation_matches_a_refit_and_loo_cv_raises():
    x, y = make_skewed_data(6, m=2)
    results = batch_cross_validation(
        SingleTaskTransportGP, ExactMarginalLogLikelihood, gen_loo_cv_folds(x, y)
    )
    assert_close(
        results.posterior.median[0],
        fit_surrogate(SingleTaskTransportGP(x[1:], y[1:])).posterior(x[:1]).median,
        0.01,
    )
    with pytest.raises((UnsupportedError, NotImplementedError), match="leave_one_out"):
        loo_cv(make_surrogate())


@pytest.mark.parametrize("list_class", [ModelListGP, TransportModelList])
def test_list_outputs_are_independent_with_a_seeded_sampler(list_class):
    x, y = make_skewed_data()
    models = list_class(SingleTaskTransportGP(x, y), SingleTaskTransportGP(x, y), SingleTaskGP(x, y))
    fit_gpytorch_mll(SumMarginalLogLikelihood(models.likelihood, models), **SHORT_FIT_OPTIONS)
    list_class(models.models[1])
    posterior = models.posterior(torch.rand(1, 2))
    samples, repeated_samples = (
        get_sampler(posterior, torch.Size([2048]), seed=3)(posterior).detach() for _ in range(2)
    )
    assert_close(samples, repeated_samples, 0)
    assert_close(torch.tensor(stats.spearmanr(samples[:, 0]).statistic), torch.eye(3), 0.07)


@pytest.mark.parametrize("list_class", [ModelListGP, TransportModelList])
def test_list_conditioning_applies_each_input_transform(list_class):
    x, y = make_skewed_data(2, m=2)
    submodels = [
        make_surrogate(input_transform=transforms.Normalize(2), outcome_transform=outcome)
        for outcome in (transforms.Standardize(1), None)
    ]
    conditioned = list_class(*submodels).condition_on_observations([x, x], y)
    expected = submodels[1].condition_on_observations(x, y[:, 1:])
    assert_close(conditioned.posterior(x).mean[:, 1:], expected.posterior(x).mean)
    assert_close(conditioned.models[1].train().train_inputs[0][-2:], x)


@pytest.mark.parametrize("weights", [[0.0, -2.0], [1.0, -0.5]])
def test_scalarized_posterior_matches_the_weighted_sum(weights):
    weights = torch.tensor(weights)
    x = torch.rand(2, 2)
    for model in (
        make_surrogate(m=2),
        TransportModelList(make_surrogate(), make_surrogate(copula=StudentT())),
    ):
        posterior = model.posterior(x, posterior_transform=ScalarizedPosteriorTransform(weights, 3.0))
        samples = make_sobol_sampler(4096)(posterior)
        expected = make_sobol_sampler(4096)(model.posterior(x)) @ weights + 3
        assert samples.shape == posterior._extended_shape(torch.Size([4096]))
        for statistic in (lambda y: y.quantile(0.05, 0), lambda y: y.quantile(0.9, 0)):
            assert_close(
                statistic(samples[..., 0]) / expected.std(0), statistic(expected) / expected.std(0), 0.08
            )
        assert_close(posterior.mean[:, 0], model.posterior(x).mean @ weights + 3, 1e-6)
        assert_close(posterior.variance[:, 0], model.posterior(x).variance @ weights**2, 1e-6)


def test_expectation_transform_averages_samples():
    model = make_surrogate()
    x = torch.rand(6, 2)
    averaged = model.posterior(x, posterior_transform=ExpectationPosteriorTransform(3))
    assert_close(
        make_sobol_sampler(4)(averaged), make_sobol_sampler(4)(model.posterior(x)).view(4, 2, 3, 1).mean(-2)
    )


@pytest.mark.parametrize("options", [{}, {"m": 2, "copula": StudentT(2.5)}], ids=["default", "student_t"])
def test_sample_paths_have_the_posterior_marginals(options):
    model = make_surrogate(outcome_transform=transforms.Standardize(options.get("m", 1)), **options)
    x = torch.cat([torch.rand(2, 2) * 2, model.train_inputs[0].reshape(-1, 2)[:1]])
    samples = get_matheron_path_model(model, torch.Size([1500]))(x.unsqueeze(0))
    levels = model.posterior(x).cdf(samples.view(1500, 3, -1).squeeze(-1)).detach()
    assert max(stats.kstest(column, "uniform").statistic for column in levels.flatten(1).T) < 0.06


def test_state_dict_keys_are_stable():
    names = {
        name for name in make_surrogate().state_dict() if "prior" not in name and "constraint" not in name
    }
    warp = ["raw_bend", "raw_power", "lower", "upper", "least", "width", "centre", "rate"]
    assert names == {f"likelihood.warp.{name}" for name in warp} | {
        "likelihood.noise_covar.raw_noise",
        "mean_module.raw_constant",
        "covar_module.raw_outputscale",
        "covar_module.base_kernel.raw_lengthscale",
    }


def test_unpickling_a_surrogate_installs_the_hook(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(make_surrogate()))
    script = f"""
import pickle, torch, gpytorch_transport.bo
from botorch.acquisition import UpperConfidenceBound
assert not torch.nn.modules.module._global_module_registration_hooks
model, x = pickle.load(open({str(tmp_path / "model")!r}, "rb")), torch.ones(1, 2).double()
expected = model.posterior(x).quantile(torch.special.ndtr(x[0, 0]))
assert (UpperConfidenceBound(model, 1.0)(x) - expected).abs() < 1e-9
"""
    subprocess.run([sys.executable, "-c", script], check=True)
