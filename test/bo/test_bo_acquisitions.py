"""BoTorch's acquisition functions on the surrogate, and the table of them in the manual."""

import copy
import importlib
import inspect
import math
import pkgutil
import re
from pathlib import Path

import botorch.acquisition
import numpy as np
import pytest
import torch
from botorch.acquisition import AcquisitionFunction, analytic, monte_carlo
from botorch.acquisition.objective import GenericMCObjective, LinearMCObjective, ScalarizedPosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.generation import MaxPosteriorSampling
from botorch.models import GenericDeterministicModel, ModelList, ModelListGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from scipy import integrate, stats
from support.bo_helpers import make_skewed_data, make_sobol_sampler, make_surrogate
from support.helpers import assert_close

from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.transports import BoxCox, Log, SinhArcsinh, StudentT

pytestmark = [
    pytest.mark.botorch_settings,
    pytest.mark.filterwarnings("ignore::botorch.exceptions.NumericsWarning"),
]

BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
LAYER_OPTIONS = {
    "default": lambda: {},
    "student_t": lambda: {"copula": StudentT(3.0)},
    "sinh_arcsinh": lambda: {"warp": SinhArcsinh(0.5, 0.6)},
}


def find_subclasses(cls):
    return {cls}.union(*map(find_subclasses, cls.__subclasses__()))


for _module in pkgutil.walk_packages(botorch.acquisition.__path__, "botorch.acquisition."):
    importlib.import_module(_module.name)
ACQUISITION_CLASSES = {
    cls.__name__: cls
    for cls in find_subclasses(AcquisitionFunction)
    if cls.__module__.startswith("botorch.acquisition") and not inspect.isabstract(cls)
}
DOCUMENTED_CATEGORIES = {
    name: category
    for category, names in re.findall(
        r"^\| (Exact|Monte Carlo|Refused|Wrapper) \| (.*?) \|",
        (Path(__file__).parents[2] / "docs" / "botorch.md").read_text(),
        re.MULTILINE,
    )
    for name in re.findall(r"`(\w+)`", names)
}


def build_acquisition(name, make_model=make_surrogate):
    """Construct the acquisition class `name` with its required arguments and a small sample count."""
    cls = ACQUISITION_CLASSES[name]
    needs_two_outputs = "multi_objective" in cls.__module__ or re.search(
        "Constrained|Feasibility|MultiOutputP", name
    )
    model = make_model(m=2 if needs_two_outputs else 1)
    x = torch.rand(3, 2)
    reference = torch.tensor([-30.0, 0.0])
    inner_acquisition = analytic.ExpectedImprovement(make_surrogate(), -2.0)
    argument_values = {
        **dict.fromkeys(["model", "pref_model"], model),
        **dict.fromkeys(["X_observed", "mc_points", "candidate_set", "optimal_inputs"], x),
        **dict.fromkeys(["acq_function", "raw_acqf", "base_value_function"], inner_acquisition),
        **dict.fromkeys(["pareto_sets", "pareto_fronts"], x[None]),
        "X_baseline": 1 - x / 10,
        "hypercell_bounds": torch.rand(1, 2, 1, 2),
        "optimal_outputs": x[:, :1],
        "best_f": -2.0,
        "beta": 2.0,
        "objective_index": 0,
        "objective": LinearMCObjective(torch.ones(1)),
        "constraints": [lambda y: y[..., 1] - 9] if name.startswith("q") else {1: (2.0, 9.0)},
        "weights": torch.ones(1),
        "ref_point": reference if "Knowledge" in name else reference.tolist(),
        "partitioning": FastNondominatedPartitioning(reference, make_skewed_data(3, m=2)[1]),
        "batch_sizes": [1],
        "target_fidelities": {1: 1.0},
        "d": 3,
        "columns": [2],
        "values": [0.5],
        "project": lambda x: x,
        "acqfs": [inner_acquisition, inner_acquisition],
        "penalty_func": lambda x: x.sum((-2, -1)),
        "regularization_parameter": 0.1,
        "prior_module": torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Flatten(-2), torch.nn.Sigmoid()),
        "proximal_weights": torch.ones(2),
    }
    parameters = inspect.signature(cls).parameters
    required_names = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    arguments = {key: argument_values[key] for key in required_names if key != "kwargs"}
    if name == "FixedFeatureAcquisitionFunction":
        arguments |= {"d": 2, "columns": [1]}
    if "num_fantasies" in parameters or ("Hypervolume" in name and "Knowledge" in name):
        arguments["num_fantasies"] = [2] if name == "qMultiStepLookahead" else 2
    if "HypervolumeKnowledge" in name:
        arguments |= {
            "model": ModelListGP(model.subset_output([0]), model.subset_output([1])),
            "num_pareto": 2,
        }
    elif "sampler" in parameters and "num_fantasies" not in parameters:
        arguments["sampler"] = make_sobol_sampler(8)
    return cls(**arguments)


def test_manual_lists_every_acquisition_class():
    assert DOCUMENTED_CATEGORIES.keys() == ACQUISITION_CLASSES.keys()


@pytest.mark.parametrize(
    "name", [name for name, category in DOCUMENTED_CATEGORIES.items() if category == "Refused"]
)
def test_unsupported_class_raises_with_an_explanation(name):
    with pytest.raises(
        (UnsupportedError, RuntimeError), match=r"Use q?[A-Z]|`SingleTaskGP`|[Ff]ully Bayesian"
    ):
        build_acquisition(name)


@pytest.mark.parametrize(
    "name", [name for name, category in DOCUMENTED_CATEGORIES.items() if category != "Refused"]
)
def test_supported_class_gradient_matches_finite_differences(name):
    acquisition = build_acquisition(name)
    q = 2 if DOCUMENTED_CATEGORIES[name] == "Monte Carlo" else 1
    if hasattr(acquisition, "get_augmented_q_batch_size"):
        q = acquisition.get_augmented_q_batch_size(1)
    x = torch.rand(2, q, 1 if name.startswith("FixedFeature") else 2, requires_grad=True)
    step = 1e-6 * torch.randn_like(x)
    value = acquisition(x)
    directional_derivative = (torch.autograd.grad(value.sum(), x)[0] * step).sum()
    assert directional_derivative != 0 or "Probability" in name
    assert_close(
        1e6 * directional_derivative,
        1e6 * (acquisition(x + step) - acquisition(x - step)).sum().detach() / 2,
        1e-4,
    )
    if DOCUMENTED_CATEGORIES[name] != "Wrapper":
        uses_samples = any(
            hasattr(acquisition, attribute) for attribute in ("sampler", "samplers", "samples")
        )
        assert uses_samples == (DOCUMENTED_CATEGORIES[name] == "Monte Carlo")


def integrate_improvement(output, best, sign):
    """Return the probability and the expectation of improvement at one point, computed with SciPy."""
    mixing = output.mixing
    loc = output.latent_loc.item()
    scale = output.latent_scale.item()
    distribution = stats.norm()
    if not mixing.is_gaussian:
        distribution = stats.t(mixing.df.item(), scale=(mixing.sum_of_squares / mixing.df).sqrt().item())
    start = sign * (output.warp.to_latent(torch.tensor([best])).item() - loc) / scale
    z = start + np.sinh(np.linspace(0, 7, 20001))
    improvement = sign * (output.warp.to_data(torch.tensor(loc + sign * scale * z)).detach().numpy() - best)
    return distribution.sf(start), integrate.simpson(improvement * distribution.pdf(z), x=z)


@pytest.mark.parametrize("direction", ["maximize", "minimize", "negate"])
@pytest.mark.parametrize("layers", LAYER_OPTIONS.values(), ids=LAYER_OPTIONS)
def test_analytic_classes_give_exact_values(layers, direction):
    model = make_surrogate(**layers())
    x = torch.tensor([[0.9, 0.1]])
    sign = 1 if direction == "maximize" else -1
    posterior = model.posterior(x)
    y = model.train_targets
    negate = {"posterior_transform": ScalarizedPosteriorTransform(-torch.ones(1))}
    options = negate if direction == "negate" else {"maximize": sign > 0}
    for best in (y.median().item(), sign * (sign * y).max().item()):
        probability, improvement = integrate_improvement(posterior.outputs[0], best, sign)
        for cls, expected in {
            analytic.ProbabilityOfImprovement: probability,
            analytic.LogProbabilityOfImprovement: math.log(probability),
            analytic.ExpectedImprovement: improvement,
            analytic.LogExpectedImprovement: math.log(improvement),
        }.items():
            assert_close(
                cls(model, -best if direction == "negate" else best, **options)(x),
                torch.tensor([expected]),
                1e-6,
            )
    bound = sign * posterior.quantile(torch.tensor(stats.norm.cdf(sign * 2)))[0]
    assert_close(analytic.UpperConfidenceBound(model, 4.0, **options)(x), bound)
    assert_close(analytic.UpperConfidenceBound(model, 0.0, **options)(x), sign * posterior.median[0])
    options = {
        "maximize": {},
        "minimize": {"objective": GenericMCObjective(lambda y, X: -y[..., 0])},
        "negate": negate,
    }[direction]
    assert_close(
        monte_carlo.qUpperConfidenceBound(model, 4.0, make_sobol_sampler(4096), **options)(x), bound, 5e-3
    )
    assert_close(analytic.PosteriorMean(model)(x), posterior.mean[0])
    assert_close(analytic.PosteriorStandardDeviation(model)(x), posterior.variance[0].sqrt())


def test_confidence_bound_of_a_list_does_not_change_deterministic_outputs():
    model = make_surrogate()
    x = torch.rand(1, 2)
    model_list = ModelList(GenericDeterministicModel(lambda x: x[..., :1]), model)
    bound = monte_carlo.qUpperConfidenceBound(
        model_list, 4.0, objective=LinearMCObjective(torch.tensor([1.0, -1.0]))
    )
    assert_close(bound(x), x[0, 0] - model.posterior(x).quantile(torch.tensor(stats.norm.cdf(-2)))[0], 0.02)


def test_lower_confidence_bound_equals_the_lower_quantile():
    model = make_surrogate()
    x = torch.rand(1, 2)
    expected = model.posterior(x).quantile(torch.tensor(stats.norm.cdf(-2)))[0]
    assert_close(monte_carlo.qLowerConfidenceBound(model, 4.0, make_sobol_sampler(4096))(x), expected, 5e-3)


@pytest.mark.parametrize("layers", LAYER_OPTIONS.values(), ids=LAYER_OPTIONS)
@pytest.mark.parametrize("bounds", [(3.0, None), (None, 9.0), (3.0, 9.0)])
def test_constraints_have_exact_probabilities(bounds, layers):
    joint = make_surrogate(m=2, **layers())
    x = torch.rand(5, 1, 2)
    objective, constraint = joint.posterior(x).outputs
    feasible = constraint.cdf(bounds[1] or math.inf) - constraint.cdf(bounds[0] or -math.inf)
    expected = (objective.log_expected_improvement(-2.0).exp() * feasible)[:, 0]
    for model in (joint, ModelListGP(joint.subset_output([0]), joint.subset_output([1]))):
        assert_close(analytic.ConstrainedExpectedImprovement(model, -2.0, 0, {1: bounds})(x), expected, 1e-7)
        assert_close(
            analytic.LogConstrainedExpectedImprovement(model, -2.0, 0, {1: bounds})(x).exp(), expected, 1e-7
        )
        assert_close(analytic.LogProbabilityOfFeasibility(model, {1: bounds})(x).exp(), feasible[:, 0], 1e-7)


@pytest.mark.parametrize("copula", [None, StudentT()], ids=["gaussian", "student_t"])
def test_log_improvement_is_exact_for_a_tiny_scale_and_in_the_far_tail(copula):
    x, y = make_skewed_data()
    test_x = torch.rand(3, 1, 2)
    unit_scale_model, tiny_scale_model = (
        SingleTaskTransportGP(x, y * scale, copula=copula) for scale in (1, 1e-12)
    )
    for best in (-3.0, 1e4):
        (output,) = unit_scale_model.posterior(test_x).outputs
        expected = output.log_expected_improvement(best)[:, 0] + math.log(1e-12)
        assert_close(analytic.LogExpectedImprovement(tiny_scale_model, best * 1e-12)(test_x), expected, 1e-8)


def test_analytic_improvement_raises_if_infinite_or_without_a_closed_form():
    x, y = make_skewed_data(m=2)
    test_x = torch.rand(1, 2)
    heavy_tailed_model = SingleTaskTransportGP(x, y[:, 1:], warp=Log(), copula=StudentT())
    with pytest.raises(UnsupportedError, match="infinite"):
        analytic.LogExpectedImprovement(heavy_tailed_model, 5.0)(test_x)
    assert analytic.LogExpectedImprovement(heavy_tailed_model, 5.0, maximize=False)(test_x).isfinite()
    sum_transform = ScalarizedPosteriorTransform(torch.ones(2))
    for model in (make_surrogate(m=2), ModelListGP(make_surrogate(), make_surrogate())):
        with pytest.raises(UnsupportedError, match="qLogExpectedImprovement"):
            analytic.LogExpectedImprovement(model, 5.0, sum_transform)(test_x)


def test_improvement_respects_a_closed_lower_bound():
    x = torch.rand(6, 2)
    y = torch.tensor([[0.0], [0], [1], [3], [0.2], [9]])
    posterior = SingleTaskTransportGP(x, y, warp=BoxCox()).posterior(torch.tensor([[2.0, 2.0]]))
    output = posterior.outputs[0]
    samples = make_sobol_sampler(2**15)(posterior)
    assert output.cdf(0.0) > 0.05
    assert_close(
        output.log_expected_improvement(0.5, maximize=False).exp(), (0.5 - samples).relu().mean(0)[0], 1e-4
    )
    assert_close(output.log_expected_improvement(-1.0).exp(), output.mean + 1, 1e-7)
    assert output.log_expected_improvement(0.0, maximize=False) == -math.inf
    assert output.log_probability_of_improvement(0.0, maximize=False) == -math.inf
    assert_close(output.log_probability_of_improvement(0.0).exp(), 1 - output.cdf(0.0))


def test_botorch_list_supports_explicit_samplers_and_weights_in_acquisitions():
    models = ModelListGP(make_surrogate(), make_surrogate())
    x = torch.rand(2, 2)
    weights = torch.tensor([1.0, 2.0])
    expected = (models.posterior(x).rsample(torch.Size([20000])) @ weights).amax(-1).mean()[None]
    for options in ({"sampler": make_sobol_sampler(512)}, {}):
        acquisition = monte_carlo.qSimpleRegret(
            models, posterior_transform=ScalarizedPosteriorTransform(weights), **options
        )
        assert_close(acquisition(x), expected, 0.02)


def test_adapter_skips_other_models_and_supports_copying_and_reassignment():
    model = make_surrogate()
    x = torch.rand(1, 2)
    upstream_acquisition = analytic.LogExpectedImprovement(SingleTaskGP(*make_skewed_data()), -1.0)
    assert upstream_acquisition.posterior_transform is None
    acquisition = analytic.LogExpectedImprovement(model, -1.0)
    assert acquisition.model is model
    acquisition_copy = copy.deepcopy(acquisition)
    expected = acquisition(x)
    acquisition.best_f = torch.tensor(-5.0)
    assert_close(acquisition_copy(x), expected)
    assert_close(acquisition(x), model.posterior(x).outputs[0].log_expected_improvement(-5.0))
    upstream_acquisition.model = model
    assert_close(upstream_acquisition(x), expected)


@pytest.mark.parametrize("name", ["qLogNoisyExpectedImprovement", "qLogNParEGO", "qKnowledgeGradient"])
def test_optimize_acqf_supports_pending_points(name):
    acquisition = build_acquisition(
        name, lambda m: make_surrogate(m, copula=StudentT() if "Noisy" in name else None)
    )
    acquisition.set_X_pending(torch.rand(1, 2))
    points, value = optimize_acqf(acquisition, BOUNDS, 1, 2, 8, {"maxiter": 4})
    assert points.shape == (1, 2)
    assert value.isfinite()


def test_thompson_sampling_usually_selects_the_maximizer():
    candidates = torch.cat([torch.full((1, 2), 0.4), torch.rand(150, 2) * 0.05 + 0.95])
    selected_points = MaxPosteriorSampling(make_surrogate())(candidates, num_samples=20)
    assert (selected_points == 0.4).double().mean() > 0.8
