"""`fit` reaches the optimum of the marginal likelihood for every kind of model."""

import copy
import math
from contextlib import redirect_stderr
from types import SimpleNamespace

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.constraints import GreaterThan, Interval, LessThan
from gpytorch.priors import GammaPrior, UniformPrior
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import (
    DeepModel,
    Model,
    UpstreamModel,
    assert_close,
    compute_objective,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLikelihood,
    fit,
)
from gpytorch_transport.kernels import BrownianKernel, HyperbolicKernel
from gpytorch_transport.training.jobs import EvaluationLog
from gpytorch_transport.training.objective import Objective
from gpytorch_transport.training.space import ParameterSpace
from gpytorch_transport.transports import Affine, BoxCox, SinhArcsinh, StudentT


def compute_refined_objective(model):
    """Return the objective after running torch's L-BFGS from the model's parameters."""
    model = copy.deepcopy(model)
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.LBFGS(learned, max_iter=40, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        loss = -compute_objective(model).sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return compute_objective(model).mean().item()


def make_periodic_data(row_count=50, period=7.3):
    x = torch.rand(row_count) * 200
    return x, (3 + torch.sin(2 * math.pi * x / period) + 0.1 * torch.randn(row_count)) ** 2


def make_multitask_model():
    x, y = make_positive_data(15)
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 2)
    likelihood = MultitaskTransportLikelihood(2, warp=BoxCox(batch_shape=[2]))
    targets = torch.stack([y, (y + 0.2 * torch.rand(15)) ** 2], -1)
    return Model(x, targets, likelihood, kernels.MultitaskKernel(kernels.RBFKernel(), 2), mean)


def make_constrained_model():
    kernel = kernels.ScaleKernel(
        kernels.RBFKernel(lengthscale_constraint=Interval(0.5, 0.7)), outputscale_prior=GammaPrior(9.0, 3.0)
    )
    mean = gpytorch.means.ConstantMean(constant_constraint=LessThan(-0.1))
    return Model(
        *make_positive_data(30), make_warped_t_likelihood(noise_constraint=GreaterThan(0.02)), kernel, mean
    )


def make_known_noise_model(row_count):
    likelihood = FixedNoiseTransportLikelihood(0.02 + 0.1 * torch.rand(row_count), warp=BoxCox())
    return Model(*make_positive_data(row_count), likelihood)


MODEL_BUILDERS = {
    "gaussian": lambda: Model(*make_positive_data(40), TransportLikelihood()),
    "ard": lambda: Model(
        *make_positive_data(40),
        make_warped_t_likelihood(),
        kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2)),
    ),
    "chain": lambda: Model(*make_positive_data(60), TransportLikelihood(warp=[Affine(), SinhArcsinh()])),
    "sum": lambda: Model(
        *make_positive_data(30),
        make_warped_t_likelihood(),
        kernels.ScaleKernel(HyperbolicKernel(active_dims=[0])) + BrownianKernel(active_dims=[1]),
        gpytorch.means.LinearMean(2),
    ),
    "rff": lambda: Model(
        *make_positive_data(30), make_warped_t_likelihood(), kernels.ScaleKernel(kernels.RFFKernel(8))
    ),
    "polynomial": lambda: Model(
        50 * torch.rand(30, 1),
        torch.rand(30),
        make_warped_t_likelihood(),
        kernels.ScaleKernel(kernels.PolynomialKernel(4)),
    ),
    "constrained": make_constrained_model,
    "multitask": make_multitask_model,
    "many_rows": lambda: Model(*make_positive_data(330), make_warped_t_likelihood()),
    "known_noise": lambda: make_known_noise_model(200),
}


@pytest.mark.parametrize("make_model", MODEL_BUILDERS.values(), ids=MODEL_BUILDERS)
def test_fit_converges_to_an_optimum(make_model):
    model = make_model()
    report = fit(model)
    assert report.converged
    assert not model.training
    assert report.objective == pytest.approx(compute_objective(model).item(), abs=1e-9)
    assert report.objective > compute_refined_objective(model) - 2e-3


@pytest.mark.parametrize("name", [name for name in MODEL_BUILDERS if name not in ("rff", "polynomial")])
def test_objective_matches_the_model_and_its_gradient_matches_finite_differences(name):
    model = MODEL_BUILDERS[name]()
    space = ParameterSpace(model)
    initial_state = copy.deepcopy(model.state_dict())
    objective = Objective(space, EvaluationLog())
    points = space.read_parameters()
    assert_close(
        objective.select_rows(None, weak_priors=False)(points).sum(),
        compute_objective(model) * model.train_targets.numel(),
        1e-6,
    )
    points = 0.3 * torch.randn(2, *points.shape[1:])
    direction = torch.randn(points.shape)
    finite_difference = (objective(points + 1e-6 * direction) - objective(points - 1e-6 * direction)) / 2e-6
    assert_close((objective.evaluate_with_gradient(points)[1] * direction).sum(-1), finite_difference, 1e-5)
    assert_close(model.state_dict(), initial_state, 0)
    assert all(isinstance(parameter, torch.nn.Parameter) for parameter in model.parameters())


def test_row_subset_selects_the_known_noise_and_restores_the_likelihood():
    model = make_known_noise_model(20)
    likelihood = model.likelihood
    noise = likelihood.noise.clone()
    rows = torch.tensor([1, 4, 5, 11, 17])
    space = ParameterSpace(model)
    objective = Objective(space, EvaluationLog()).select_rows(rows, weak_priors=False)
    value = objective(space.read_parameters())
    assert model.likelihood is likelihood
    assert_close(likelihood.noise, noise, 0)

    subset_model = copy.deepcopy(model)
    subset_model.likelihood.noise = noise[rows]
    subset_model.set_train_data(model.train_inputs[0][rows], model.train_targets[rows], strict=False)
    subset_model.load_state_dict(model.state_dict())
    assert_close(value.sum(), compute_objective(subset_model) * len(rows), 1e-6)


def test_batched_evaluation_is_used_for_built_in_kernels_but_not_networks():
    for model, expected in (
        (MODEL_BUILDERS["ard"](), True),
        (DeepModel(*make_positive_data(), make_warped_t_likelihood()), False),
    ):
        objective = Objective(ParameterSpace(model), EvaluationLog())
        assert objective(torch.zeros(4, 1, objective.space.size)).isfinite().all()
        assert objective.log.supports_batching is expected


@pytest.mark.parametrize("row_count", [40, 400])
def test_spectral_mixture_recovers_the_period(row_count):
    model = Model(
        *make_periodic_data(row_count), TransportLikelihood(warp=BoxCox()), kernels.SpectralMixtureKernel(2)
    )
    fit(model)
    kernel = model.covar_module
    assert 1 / kernel.mixture_means.flatten()[kernel.mixture_weights.argmax()].item() == pytest.approx(
        7.3, 0.01
    )


@pytest.mark.parametrize(
    ("kernel_class", "period_length"), [(kernels.PeriodicKernel, 7.3), (kernels.CosineKernel, 3.65)]
)
def test_periodic_kernels_recover_the_period(kernel_class, period_length):
    model = Model(
        *make_periodic_data(), TransportLikelihood(warp=BoxCox()), kernels.ScaleKernel(kernel_class())
    )
    fit(model)
    assert model.covar_module.base_kernel.period_length.item() == pytest.approx(period_length, 0.01)


def test_fit_trains_the_network_of_a_deep_kernel():
    x = torch.rand(160, 3) * 2 - 1
    y = torch.exp((x.sum(-1) > 0).double() + 0.1 * torch.randn(160))
    model = DeepModel(x[:80], y[:80], make_warped_t_likelihood())
    initial_weights = model.network[0].weight.clone()
    fit(model, starts=3, max_steps=40)
    assert not torch.equal(initial_weights, model.network[0].weight)
    assert (
        predict(model, x[80:]).median - y[80:]
    ).abs().mean() < 0.4  # Predicting the median of y gives 0.85.


def test_fit_is_deterministic_with_dropout():
    models = [DeepModel(*make_positive_data(), make_warped_t_likelihood())]
    models[0].network.insert(2, torch.nn.Dropout(0.2))
    models.append(copy.deepcopy(models[0]))
    assert len({fit(model, starts=1, max_steps=5).objective for model in models}) == 1


def test_uniform_prior_is_equivalent_to_an_interval_constraint():
    data = make_positive_data(40)
    kernel_options = (
        {"lengthscale_prior": UniformPrior(1.0, 2.0)},
        {"lengthscale_constraint": Interval(1.0, 2.0)},
    )
    models = [
        Model(*data, make_warped_t_likelihood(), kernels.ScaleKernel(kernels.RBFKernel(**options)))
        for options in kernel_options
    ]
    with_prior, with_constraint = (fit(model, starts=4).objective for model in models)
    assert with_prior == pytest.approx(with_constraint, abs=2e-3)


def test_index_kernel_is_scaled_to_the_targets():
    class IndexKernelModel(Model):
        def forward(self, x, task):
            covariance = self.covar_module(x).mul(self.task_kernel(task))
            return gpytorch.distributions.MultivariateNormal(self.mean_module(x), covariance)

    x = torch.rand(50, 1)
    task = torch.randint(2, (50, 1))
    y = 1e3 * (torch.sin(6 * x + task) + 0.05 * torch.randn(50, 1))[:, 0]
    model = IndexKernelModel((x, task), y, TransportLikelihood(), kernels.RBFKernel())
    model.task_kernel = kernels.IndexKernel(2, rank=1)
    fit(model, starts=4)
    assert model.likelihood.noise.sqrt().item() == pytest.approx(50, rel=0.4)


def test_inducing_point_kernel_model_can_be_fitted_and_copied():
    x, y = make_positive_data(200, d=1)
    likelihood = make_warped_t_likelihood()
    kernel = kernels.InducingPointKernel(kernels.ScaleKernel(kernels.RBFKernel()), x[:8].clone(), likelihood)
    sparse = Model(x, y, likelihood, kernel)
    exact = Model(x, y, make_warped_t_likelihood(), kernels.ScaleKernel(kernels.RBFKernel()))
    assert -0.02 < fit(sparse, starts=3, max_steps=50).objective - fit(exact).objective < 1e-3
    assert copy.deepcopy(sparse).likelihood.noise == sparse.likelihood.noise


def test_best_start_is_selected_for_each_batch_element():
    periods = [7.3, 19.0]
    batch_shape = torch.Size([2])
    x, y = map(torch.stack, zip(*(make_periodic_data(40, period) for period in periods), strict=True))
    likelihood = TransportLikelihood(batch_shape=batch_shape, warp=BoxCox(batch_shape=batch_shape))
    mean = gpytorch.means.ConstantMean(batch_shape=batch_shape)
    kernel = kernels.SpectralMixtureKernel(1, batch_shape=batch_shape)
    fit(Model(x[..., None], y * torch.tensor([[1], [50]]), likelihood, kernel, mean))
    assert_close(1 / kernel.mixture_means.flatten(), torch.tensor(periods), 0.01)


def test_batch_with_shared_parameters_recovers_the_degrees_of_freedom():
    x = torch.rand(150, 8, 1) * 10
    scales = (4 / torch.distributions.Chi2(4.0).sample([150, 1])).sqrt()
    model = Model(
        x,
        scales * torch.randn(150, 8),
        TransportLikelihood(copula=StudentT(30.0, df_constraint=GreaterThan(1.0))),
    )
    fit(model, starts=2)
    assert 2.8 < model.likelihood.copula.df.item() < 6


@settings(max_examples=3)
@given(st.floats(-6, 6), st.floats(-1, 9))
def test_fit_is_invariant_to_input_and_target_scales(x_exponent, y_exponent):
    torch.manual_seed(0)
    x, y = make_positive_data(25)
    test_x = torch.rand(3, 2)
    medians = []
    for x_scale, y_scale in ((1, 1), (10**x_exponent, 10**y_exponent)):
        model = Model(x_scale * x, y_scale * y, TransportLikelihood(warp=[Affine(), SinhArcsinh()]))
        fit(model, starts=3, weak_priors=True)
        medians.append(predict(model, x_scale * test_x).median / y_scale)
    assert_close(*medians, 0.02)


def test_float32_model_keeps_its_dtype_and_reaches_the_optimum():
    x, y = make_positive_data(50)
    float32_model = Model(x.float(), y.float(), make_warped_t_likelihood()).float()
    assert fit(float32_model).objective == pytest.approx(
        fit(Model(x, y, make_warped_t_likelihood())).objective, abs=2e-3
    )
    assert predict(float32_model, x[:3].float()).quantile(0.3).dtype == torch.float32


def test_mini_batch_rprop_reaches_the_full_data_optimum():
    data = make_positive_data(60)
    report = fit(Model(*data, make_warped_t_likelihood()), method="rprop", batch_size=20)
    assert report.objective == pytest.approx(
        fit(Model(*data, make_warped_t_likelihood())).objective, abs=5e-3
    )


def test_seed_determines_the_fit_without_using_the_global_generator():
    models = [MODEL_BUILDERS["gaussian"]()]
    models.append(copy.deepcopy(models[0]))
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        for model in models:
            fit(model, starts=4, seed=3)
    assert_close(models[0].state_dict(), models[1].state_dict(), 0)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_frozen_parameters_are_unchanged():
    model = MODEL_BUILDERS["ard"]()
    model.likelihood.requires_grad_(False)
    initial_state = copy.deepcopy(model.likelihood.state_dict())
    report = fit(model, starts=2)
    assert_close(model.likelihood.state_dict(), initial_state, 0)
    assert fit(model.requires_grad_(False)).objective == report.objective


def test_fit_never_decreases_the_initial_objective():
    model = Model(*make_periodic_data(), TransportLikelihood(warp=BoxCox()), kernels.SpectralMixtureKernel(1))
    best_objective = fit(model).objective
    assert fit(model, starts=1, max_steps=1).objective >= best_objective - 1e-9


class FailingModel(Model):
    """Fails during a search below `min_lengthscale`, and is interrupted after `remaining_calls` calls."""

    min_lengthscale = 0.0
    remaining_calls = math.inf

    def forward(self, x):
        self.remaining_calls -= 1
        if self.remaining_calls == 0:
            raise KeyboardInterrupt
        is_searching = not isinstance(self.mean_module.raw_constant, torch.nn.Parameter)
        if is_searching and (self.covar_module.base_kernel.lengthscale < self.min_lengthscale).any():
            raise FloatingPointError("too short")
        return super().forward(x)


def test_fit_converges_when_some_starts_fail():
    x, y = make_positive_data(30)
    model = FailingModel(x, y, make_warped_t_likelihood())
    model.min_lengthscale = 0.3
    model.covar_module.base_kernel.lengthscale = 0.01
    report = fit(model)
    assert 0 < report.failed_starts < report.starts
    assert report.objective == pytest.approx(fit(Model(x, y, make_warped_t_likelihood())).objective, abs=1e-3)


def test_failure_of_all_starts_raises_with_the_cause_and_restores_the_model():
    model = FailingModel(*make_positive_data(), make_warped_t_likelihood()).eval()
    model.min_lengthscale = math.inf
    initial_state = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"All 16 starts failed.*FloatingPointError: too short"):
        fit(model)
    assert_close(model.state_dict(), initial_state, 0)
    assert not model.training


def test_interrupt_keeps_the_best_parameters_so_far():
    model = FailingModel(*make_positive_data(30), make_warped_t_likelihood())
    initial_objective = compute_objective(model).item()
    model.remaining_calls = 20
    with pytest.raises(KeyboardInterrupt):
        fit(model)
    assert compute_objective(model).item() > initial_objective + 0.3
    assert model.covar_module.batch_shape == ()


def test_interrupt_keeps_the_initial_parameters_if_they_are_better():
    model = FailingModel(*make_positive_data(170), make_warped_t_likelihood())
    best_objective = fit(model, starts=2).objective
    model.remaining_calls = 15
    with pytest.raises(KeyboardInterrupt):
        fit(model, seed=1)
    assert compute_objective(model).item() >= best_objective - 1e-9


def test_progress_bar_appears_only_after_the_delay_in_a_terminal(capsys, monkeypatch, set_training_policy):
    set_training_policy(progress_delay_seconds=0)
    fit(MODEL_BUILDERS["gaussian"](), starts=1, max_steps=1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fit(MODEL_BUILDERS["gaussian"](), starts=1, max_steps=1, progress=False)
    set_training_policy(progress_delay_seconds=1e4)
    fit(MODEL_BUILDERS["gaussian"](), starts=1, max_steps=1)
    assert capsys.readouterr().err == ""
    set_training_policy(progress_delay_seconds=0)
    messages = []
    with redirect_stderr(SimpleNamespace(write=messages.append, flush=lambda: None)):
        fit(MODEL_BUILDERS["gaussian"](), starts=1, max_steps=1)
    assert messages == []
    report = fit(MODEL_BUILDERS["gaussian"](), starts=1, max_steps=1)
    assert "fit:" in capsys.readouterr().err
    assert "not converged" in str(report)


@pytest.mark.parametrize("options", [{"starts": 0}, {"method": "adam"}, {"batch_size": 5}, {"max_steps": 0}])
def test_invalid_option_raises_with_its_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fit(MODEL_BUILDERS["gaussian"](), **options)


def test_fit_raises_for_upstream_models_and_models_without_data():
    with pytest.raises(TypeError, match="TransportExactGP"):
        fit(UpstreamModel(*make_positive_data(), gpytorch.likelihoods.GaussianLikelihood()))
    with pytest.raises(ValueError, match="set_train_data"):
        fit(Model(None, None, make_warped_t_likelihood()))
