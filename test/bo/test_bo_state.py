"""No call changes a surrogate's predictions, in either mode and under each of BoTorch's transforms."""

import copy
import itertools
import pickle
from contextlib import nullcontext, suppress

import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement, qNoisyExpectedImprovement, qSimpleRegret
from botorch.acquisition.objective import LinearMCObjective
from botorch.acquisition.risk_measures import CVaR
from botorch.exceptions import ModelFittingError, UnsupportedError
from botorch.models import ModelList, ModelListGP, SingleTaskGP
from botorch.models.transforms import input as inputs
from botorch.models.transforms import outcome
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.get_sampler import get_sampler
from botorch.sampling.pathwise import draw_kernel_feature_paths, draw_matheron_paths
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, MaternKernel
from linear_operator.utils.errors import NotPSDError
from matplotlib.figure import Figure
from scipy import stats
from support.bo_helpers import compute_quantiles, fit_surrogate
from support.helpers import assert_close

from gpytorch_transport import TransportLikelihood, average, fit, load, plots, save
from gpytorch_transport.bo import SingleTaskTransportGP, TransportModelList
from gpytorch_transport.bo.noise import compute_min_noise
from gpytorch_transport.transports import Log

pytestmark = [
    pytest.mark.botorch_settings,
    pytest.mark.filterwarnings(
        "ignore::botorch.exceptions.BotorchTensorDimensionWarning",
        "ignore::botorch.exceptions.InputDataWarning",
    ),
]

INPUT_TRANSFORMS = {
    "normalize": lambda: inputs.Normalize(3),
    "standardize": lambda: inputs.InputStandardize(3),
    "affine": lambda: inputs.AffineInputTransform(3, torch.full((3,), 9.0), torch.ones(3)),
    "log10": lambda: inputs.Log10([0]),
    "round": lambda: inputs.Round([1]),
    "warp": lambda: inputs.Warp(3, [0, 1]),
    "filter": lambda: inputs.FilterFeatures(torch.tensor([0, 2])),
    "interactions": lambda: inputs.InteractionFeatures([0, 1]),
    "perturbation": lambda: inputs.InputPerturbation(0.05 * torch.randn(2, 3)),
    "categorical": lambda: inputs.NumericToCategoricalEncoding(3, {2: 2}, {2: encode_one_hot}),
    "chain": lambda: inputs.ChainedInputTransform(log=inputs.Log10([0]), unit=inputs.Normalize(3)),
}
OUTCOME_TRANSFORMS = {
    "standardize": lambda: outcome.Standardize(1),
    "stratified": lambda: outcome.StratifiedStandardize(2, torch.tensor([0, 1])),
    "log": outcome.Log,
    "power": lambda: outcome.Power(0.5),
    "bilog": outcome.Bilog,
    "chain": lambda: outcome.ChainedOutcomeTransform(log=outcome.Log(), unit=outcome.Standardize(1)),
}
TRANSFORM_CASES = [
    *(pytest.param("input_transform", make, id=f"input_{name}") for name, make in INPUT_TRANSFORMS.items()),
    *(
        pytest.param("outcome_transform", make, id=f"outcome_{name}")
        for name, make in OUTCOME_TRANSFORMS.items()
    ),
]


def encode_one_hot(values):
    return torch.nn.functional.one_hot(values.long(), 2)


def make_data(row_count, scale=3.0):
    """Return two continuous input columns and a binary one, with targets from 30 to 70."""
    x = torch.cat([1 + scale * torch.rand(row_count, 2), (torch.arange(row_count) % 2).unsqueeze(-1)], -1)
    return x, 50 + 10 * x[:, :2].sin().sum(-1, keepdim=True)


def sample_posterior(model, x):
    """Return seeded samples, which every outcome transform supports. The model's mode does not change."""
    return SobolQMCNormalSampler(torch.Size([4]), seed=0)(copy.deepcopy(model).posterior(x)).detach()


def raise_name_error(*args, **kwargs):
    raise NameError("undefined")


def raise_not_psd(*args, **kwargs):
    raise NotPSDError


def fit_with_late_error(model):
    call_counter = itertools.count()
    model.mean_module.forward = lambda x: raise_name_error() if next(call_counter) > 4 else x[..., 0] * 0
    try:
        fit(model, starts=2)
    finally:
        del model.mean_module.forward


def list_operations(x, y, path):
    """Return, by name, each operation that must not change the predictions."""
    sampler = SobolQMCNormalSampler(torch.Size([2]))
    return {
        "posterior": lambda model: model.posterior(x, observation_noise=torch.ones(1, 1)),
        "average": lambda model: average(model, members=2, method="laplace")(x).median,
        "leave_one_out": lambda model: model.leave_one_out().median,
        "latent_targets": lambda model: model.latent_targets,
        "fantasize": lambda model: model.fantasize(x, sampler).posterior(x),
        "subset_output": lambda model: model.subset_output([0]),
        "outcome_transform": lambda model: model.outcome_transform(y, X=x),
        "state_dict": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())),
        "modes": lambda model: model.eval().train().eval(),
        "plot": lambda model: plots.warp(model, ax=Figure().subplots()),
        "save": lambda model: save(model, path),
        "condition": lambda model: model.condition_on_observations(x, y),
        "list": lambda model: ModelListGP(model).condition_on_observations([x], y),
        "prior_paths": lambda model: draw_kernel_feature_paths(model, torch.Size([2]))(x),
        "paths": lambda model: draw_matheron_paths(model, torch.Size([2]))(x),
        "invalid_condition": lambda model: model.condition_on_observations(x, y * torch.nan),
        "invalid_data": lambda model: model.set_train_data(x, y[:1, 0], strict=False),
        "invalid_state": lambda model: model.load_state_dict({"mean_module.raw_constant": torch.tensor(9.0)}),
        "failed_fit": fit_with_late_error,
        "failed_botorch_fit": lambda model: fit_surrogate(model, optimizer=raise_not_psd, max_attempts=2),
    }


EXPECTED_ERRORS = {
    "invalid_condition": ValueError,
    "invalid_data": ValueError,
    "invalid_state": RuntimeError,
    "failed_fit": NameError,
    "failed_botorch_fit": ModelFittingError,
}
# BoTorch does not support these calls under these transforms, for its own models either.
UNSUPPORTED_OPERATIONS = {
    inputs.FilterFeatures: ["prior_paths", "paths"],
    inputs.InputPerturbation: ["state_dict", "condition", "list", "failed_botorch_fit"],
    inputs.InteractionFeatures: ["prior_paths", "paths"],
    inputs.NumericToCategoricalEncoding: ["prior_paths", "paths"],
    outcome.StratifiedStandardize: ["prior_paths", "paths", "list"],
}


@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("keyword", "make_transform"), TRANSFORM_CASES)
def test_calls_leave_predictions_unchanged(keyword, make_transform, is_training, tmp_path):
    transform = make_transform()
    model = SingleTaskTransportGP(*make_data(8), **{keyword: transform})
    unsupported = UNSUPPORTED_OPERATIONS.get(type(transform), [])
    if "condition" not in unsupported:
        # Rows beyond the fitted range expose any call that updates a transform or the warp.
        model = model.condition_on_observations(*make_data(2, scale=9.0))
    x, y = make_data(2, scale=20.0)
    expected = sample_posterior(model, x)
    for name, operation in list_operations(x, y, tmp_path / "model.pt").items():
        model.train(is_training)
        error_check = pytest.raises(EXPECTED_ERRORS[name]) if name in EXPECTED_ERRORS else nullcontext()
        with suppress(RuntimeError, ValueError, ModelFittingError) if name in unsupported else error_check:
            operation(model)
        assert torch.allclose(sample_posterior(model, x), expected, rtol=1e-10), name


@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
def test_average_restores_every_mode(is_training):
    model = SingleTaskTransportGP(*make_data(8), input_transform=inputs.Normalize(3)).train(is_training)
    model.mean_module.train(not is_training)
    expected = [module.training for module in model.modules()]
    average(model, members=1)
    assert [module.training for module in model.modules()] == expected


def test_interrupted_fit_leaves_the_inputs_consistent_with_eval_mode(monkeypatch):
    x, y = make_data(8)
    model = SingleTaskTransportGP(x, y, input_transform=inputs.Normalize(3)).eval()

    call_counter = itertools.count()
    compute_mean = model.mean_module.forward

    def compute_mean_until_interrupt(x):
        if next(call_counter) > 4:
            raise KeyboardInterrupt
        return compute_mean(x)

    monkeypatch.setattr(model.mean_module, "forward", compute_mean_until_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(model, starts=2)
    assert_close(model.train_inputs[0], model.input_transform(x))


@pytest.mark.parametrize("update_method", ["load_state_dict", "parent", "assignment"])
def test_training_inputs_update_with_the_transform_in_eval_mode(update_method):
    x, y = make_data(8)
    source, model = (SingleTaskTransportGP(x, y, input_transform=inputs.Warp(3, [0, 1])) for _ in range(2))
    source.input_transform.concentration0.data.fill_(2.5)
    model.posterior(x)
    if update_method == "assignment":
        model.input_transform.concentration0.data.fill_(2.5)
    elif update_method == "parent":
        torch.nn.ModuleList([model]).load_state_dict(torch.nn.ModuleList([source]).state_dict())
    else:
        model.load_state_dict(source.state_dict())
    assert_close(compute_quantiles(model, x + 0.1), compute_quantiles(source, x + 0.1))


def test_set_train_data_takes_untransformed_inputs_in_both_modes():
    x, y = make_data(12)
    first = SingleTaskTransportGP(x[:8], y[:8], input_transform=inputs.Normalize(3))
    second = copy.deepcopy(first).eval()
    for model in (first, second):
        model.set_train_data(x, y[:, 0], strict=False)
    assert_close(compute_quantiles(second, x + 0.1), compute_quantiles(first, x + 0.1))
    assert_close(second.float().train().train_inputs[0], x.float())


@pytest.mark.parametrize("update_method", ["load_state_dict", "condition", "saved"])
def test_warm_start_uses_the_noise_bound_of_the_new_row_count(update_method, tmp_path):
    x, y = make_data(200)
    small_model = SingleTaskTransportGP(x[:10], y[:10])
    small_model.likelihood.noise = 2e-8
    if update_method == "condition":
        model = small_model.condition_on_observations(x[10:], y[10:]).train()
        model(*model.train_inputs)
    else:
        model = SingleTaskTransportGP(x, y)
        if update_method == "saved":
            save(model, tmp_path / "model.pt")
            model = load(tmp_path / "model.pt")
        model.load_state_dict(small_model.state_dict())
    expected = 1e-8 * (200 / 64) ** 3
    assert model.likelihood.noise_covar.raw_noise_constraint.lower_bound.item() == pytest.approx(expected)
    assert expected < model.likelihood.noise < 1.1 * expected


def test_warm_start_keeps_the_noise_and_an_explicit_bound():
    x, y = make_data(200)
    small_model = SingleTaskTransportGP(x[:10], y[:10])
    small_model.likelihood.noise = 1e-6
    model = SingleTaskTransportGP(x, y)
    model.load_state_dict(small_model.state_dict())
    assert model.likelihood.noise.item() == pytest.approx(1e-6)
    small_model.likelihood.noise_covar.register_constraint("raw_noise", GreaterThan(1e-9))
    model = small_model.condition_on_observations(x[10:], y[10:]).train()
    model(*model.train_inputs)
    assert model.likelihood.noise_covar.raw_noise_constraint.lower_bound < compute_min_noise(y[:10, 0])


@pytest.mark.parametrize(
    "store_model",
    [
        lambda model: torch.nn.ModuleList([torch.nn.Identity(), model]),
        lambda model: torch.nn.ModuleList().add_module("surrogate", model),
        lambda model: ModelListGP(copy.deepcopy(model), model),
        lambda model: TransportModelList(copy.deepcopy(model), model),
    ],
)
def test_storing_a_surrogate_does_not_change_its_seeded_samples(store_model):
    x, y = make_data(8)
    model = SingleTaskTransportGP(x, y)

    def sample_with_seed():
        posterior = model.posterior(x + 0.1)
        return get_sampler(posterior, torch.Size([4]), seed=0)(posterior)

    expected = sample_with_seed()
    store_model(model)
    assert_close(sample_with_seed(), expected, 0)


@pytest.mark.parametrize("copy_function", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_a_botorch_list_predicts_from_the_copied_models(copy_function):
    x, y = make_data(8)
    models = copy_function(ModelListGP(SingleTaskTransportGP(x, y)))
    models.models[0].mean_module.constant = 3.0
    assert_close(models.posterior(x + 1).mean, models.models[0].posterior(x + 1).mean)


@pytest.mark.filterwarnings("ignore::botorch.exceptions.NumericsWarning")
@pytest.mark.parametrize("acquisition_class", [qLogNoisyExpectedImprovement, qNoisyExpectedImprovement])
def test_noisy_improvement_under_input_perturbation_matches_single_task_gp(acquisition_class):
    x, y = make_data(6)
    perturbations = 0.3 * torch.randn(4, 3)
    reference = SingleTaskGP(x, y, input_transform=inputs.InputPerturbation(perturbations))
    likelihood = TransportLikelihood()
    likelihood.noise_covar = reference.likelihood.noise_covar
    model = SingleTaskTransportGP(
        x,
        y,
        None,
        likelihood,
        reference.covar_module,
        input_transform=inputs.InputPerturbation(perturbations),
    )
    candidates = make_data(6)[0].view(3, 2, 3)
    values = []
    for surrogate in (model, reference):
        sampler = SobolQMCNormalSampler(torch.Size([4096]), seed=0)
        value = acquisition_class(surrogate, x, sampler, CVaR(0.5, n_w=4), prune_baseline=False)(candidates)
        values.append(value.exp() if acquisition_class is qLogNoisyExpectedImprovement else value)
    assert values[1].max() > 0.1
    assert_close(*values, 0.03)


class WhiteKernel(Kernel):
    def forward(self, x1, x2, diag=False, **params):
        matrix = 0.3 * torch.equal(x1, x2) * torch.eye(x1.shape[-2], x2.shape[-2])
        matrix = matrix.expand(*x1.shape[:-2], -1, -1)
        return matrix.diagonal(dim1=-2, dim2=-1) if diag else matrix


@pytest.mark.parametrize("point_count", [3, 200, 600])
def test_white_noise_kernel_gives_the_variance_of_single_task_gp(point_count):
    x, y = make_data(8)
    options = {"covar_module": MaternKernel() + WhiteKernel(), "outcome_transform": None}
    model = SingleTaskTransportGP(x, y - 50, likelihood=TransportLikelihood(), **options)
    reference = SingleTaskGP(x, y - 50, **options)
    reference.likelihood.noise = model.likelihood.noise.detach()
    points = make_data(point_count)[0]
    assert_close(model.posterior(points).variance, reference.posterior(points).variance, 1e-7)


def test_default_kernel_exposes_its_lengthscale():
    kernel = SingleTaskTransportGP(*make_data(8)).covar_module
    kernel.lengthscale = torch.tensor([0.5, 1.0, 2.0])
    assert_close(kernel.lengthscale, torch.tensor([[0.5, 1.0, 2.0]]))
    assert_close(kernel.base_kernel.lengthscale, kernel.lengthscale)


def test_outcome_transform_without_a_closed_form_raises_in_leave_one_out():
    model = SingleTaskTransportGP(*make_data(8), outcome_transform=outcome.Power(-1.0))
    with pytest.raises(UnsupportedError, match="Power"):
        model.leave_one_out()


def test_posterior_does_not_retrain_a_transform_that_another_model_shares():
    x, y = make_data(8)
    transform = inputs.Normalize(x.shape[-1])
    model, other = (SingleTaskTransportGP(x, y, input_transform=transform) for _ in range(2))
    expected = compute_quantiles(model, x[:3] + 0.1)
    other.train()
    assert_close(compute_quantiles(model, x[:3] + 0.1), expected)


def test_failed_constructor_restores_the_transforms_of_another_model():
    x, y = make_data(8)
    options = {"outcome_transform": outcome.Standardize(1), "input_transform": inputs.Normalize(x.shape[-1])}
    model = SingleTaskTransportGP(x, y, **options)
    expected = compute_quantiles(model, x + 0.1)
    model.train()
    with pytest.raises(ValueError, match="support"):
        SingleTaskTransportGP(2 * x, 3 * y, warp=Log(), **options)
    assert_close(compute_quantiles(model, x + 0.1), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_warm_start_through_a_parent_module_uses_the_new_rows(assign):
    source, model = (SingleTaskTransportGP(*make_data(row_count)) for row_count in (8, 200))
    expected_noise = source.likelihood.noise.clone()
    state = torch.nn.ModuleList([source]).state_dict()
    torch.nn.ModuleList([model]).load_state_dict(state, assign=assign)
    lower_bound = model.likelihood.noise_covar.raw_noise_constraint.lower_bound
    assert lower_bound.item() == pytest.approx(1e-8 * (200 / 64) ** 3)
    assert torch.equal(source.likelihood.noise, expected_noise)
    model.train()(*model.train_inputs)
    assert_close(torch.stack(model.latent_targets.aminmax()), torch.tensor([-2.0, 2.0]))


def test_failed_load_of_a_list_restores_its_first_model():
    x, y = make_data(8)
    models = TransportModelList(SingleTaskTransportGP(x, y), SingleTaskTransportGP(x, y))
    expected = compute_quantiles(models, x + 1)
    state = models.state_dict() | {"models.0.mean_module.raw_constant": torch.tensor(3.0)}
    del state["models.1.mean_module.raw_constant"]
    with pytest.raises(RuntimeError, match="Missing"):
        models.load_state_dict(state)
    assert_close(compute_quantiles(models, x + 1), expected)


@pytest.mark.parametrize("is_nested", [False, True], ids=["inserted", "nested"])
def test_seeded_samples_of_the_models_in_a_list_are_independent(is_nested):
    x, y = make_data(6)
    submodels = [SingleTaskTransportGP(x, y), SingleTaskTransportGP(x, 2 * y)]
    if is_nested:
        models = ModelList(*map(ModelListGP, submodels))
    else:
        models = ModelListGP()
        models.models.extend(submodels)
        models = qSimpleRegret(models, objective=LinearMCObjective(torch.ones(2))).model
    posterior = models.posterior(x[:1] + 0.3)
    samples = get_sampler(posterior, torch.Size([512]), seed=0)(posterior)[:, 0]
    assert abs(stats.spearmanr(samples.detach()).statistic) < 0.2
