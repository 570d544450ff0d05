"""Compare results with the values of an independent implementation in mpmath."""

import json
from pathlib import Path

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from support.helpers import (
    InverseGammaMixing,
    LogNormalMixing,
    Model,
    assert_close,
    compute_objective,
    make_mixing,
    predict,
)

from gpytorch_transport import TransportLikelihood
from gpytorch_transport.distributions import TransportMarginals
from gpytorch_transport.transports import (
    Affine,
    AliMikhailHaq,
    BoxCox,
    Chain,
    Clayton,
    Frank,
    Gumbel,
    Joe,
    Log,
    RadialTransport,
    ScaleMixture,
    SinhArcsinh,
    StudentT,
    Support,
)
from gpytorch_transport.transports.copulas import radii

REFERENCE_PATH = Path(__file__).parents[1] / "reference" / "reference.json"
ALL_CASES = json.loads(REFERENCE_PATH.read_text())["cases"]
REGRESSION_CASES = [case for case in ALL_CASES if case["kind"] == "regression"]
FAMILIES = {"clayton": Clayton, "gumbel": Gumbel, "frank": Frank, "joe": Joe, "amh": AliMikhailHaq}
IMPROVEMENT_CASES = [case for case in ALL_CASES if case["kind"] == "log_ei"]


class LogTailBoxCox(BoxCox):
    """A warp without a lower bound at zero, as the reference's expected improvements assume."""

    def support(self, like):
        return Support.between(like, lower=-self.shift)


WARP_BUILDERS = {
    "affine": lambda spec: Affine(spec["scale"], spec["shift"]),
    "log": lambda spec: Log(),
    "boxcox": lambda spec: BoxCox(spec["lam"], spec["shift"]),
    "boxcox_logtail": lambda spec: BoxCox(spec["lam"], spec["shift"]),
    "sinh_arcsinh": lambda spec: SinhArcsinh(spec["a"], spec["b"]),
}


def assert_matches_reference(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected), rtol=1e-9, atol=1e-10)


def build_model(inputs):
    copula = build_copula(inputs["mixing"])
    likelihood = TransportLikelihood(
        warp=[WARP_BUILDERS[spec["type"]](spec) for spec in inputs["warps"]], copula=copula
    )
    kernel = ScaleKernel(RBFKernel(ard_num_dims=2))
    model = Model(torch.tensor(inputs["x"]), torch.tensor(inputs["y"]), likelihood, kernel)
    likelihood.noise = inputs["noise"]
    model.mean_module.constant = inputs["mean"]
    kernel.outputscale = inputs["variance"]
    kernel.base_kernel.lengthscale = inputs["lengthscale"]
    return model


def test_reference_file_has_the_expected_case_counts():
    assert (len(ALL_CASES), len(REGRESSION_CASES), len(IMPROVEMENT_CASES)) == (129, 13, 56)


@pytest.mark.parametrize("case", REGRESSION_CASES, ids=lambda case: case["name"])
def test_log_density_matches_reference(case):
    model = build_model(case["inputs"])
    assert_matches_reference(
        compute_objective(model) * len(model.train_targets), case["expected"]["log_density"]
    )
    assert_matches_reference(
        model.likelihood.warp.log_derivative(model.train_targets).sum(), case["expected"]["log_jacobian"]
    )


@pytest.mark.parametrize("label", ["noisy", "noise_free"])
@pytest.mark.parametrize("case", REGRESSION_CASES, ids=lambda case: case["name"])
def test_prediction_matches_reference(case, label):
    inputs = case["inputs"]
    expected = case["expected"][label]
    prediction = predict(build_model(inputs), torch.tensor(inputs["x_test"]), noise=label == "noisy")
    y = torch.tensor(inputs["y_test"])
    quantiles = torch.tensor(expected["quantiles"]).T
    assert_matches_reference(prediction.latent_loc, expected["latent_loc"])
    assert_matches_reference(prediction.latent_scale.square(), expected["latent_scale2"])
    assert_matches_reference(prediction.cdf(y), expected["cdf"])
    assert_matches_reference(prediction.marginal_log_prob(y), expected["log_density"])
    if "logtail" in case["name"]:
        quantiles = quantiles.clamp_min(0)
    assert_matches_reference(prediction.quantile(inputs["probs"]), quantiles)


@pytest.mark.parametrize("case", IMPROVEMENT_CASES, ids=lambda case: case["name"])
def test_log_expected_improvement_matches_reference(case):
    inputs = case["inputs"]
    loc = torch.tensor([inputs["loc"]], requires_grad=True)
    scale = torch.tensor([inputs["scale"]])
    builders = WARP_BUILDERS | {"boxcox_logtail": lambda spec: LogTailBoxCox(spec["lam"], spec["shift"])}
    warp = Chain(*(builders[spec["type"]](spec) for spec in inputs["warps"]))
    marginals = TransportMarginals(loc, scale, warp, make_mixing(inputs["nu"]))
    value = marginals.log_expected_improvement(inputs["best"], inputs["maximize"])
    assert_matches_reference(value, [float(case["expected"]["log_ei"])])
    assert torch.autograd.grad(value, loc)[0].isfinite()


def build_copula(description):
    if description["type"] == "lognormal":
        return ScaleMixture(LogNormalMixing(description["tau"]))
    if description["type"] == "clayton":
        return Clayton(description["theta"])
    return StudentT(description["nu"]) if description["type"] == "student_t" else None


def parametrize_cases(kind):
    return pytest.mark.parametrize(
        "case", [case for case in ALL_CASES if case["kind"] == kind], ids=lambda case: case["name"]
    )


@parametrize_cases("mixture")
def test_scale_mixture_matches_reference(case):
    inputs = case["inputs"]
    expected = case["expected"]
    prior = build_copula(inputs["mixing"]).get_mixing()
    quadratic = torch.tensor(float(inputs["q"]))
    assert_matches_reference(prior.log_density(quadratic, inputs["n"]), expected["log_h"])
    log_v, terms = prior.condition(quadratic, inputs["n"])._normalizer_terms
    assert_matches_reference((log_v * terms.softmax(0)).sum(), expected["posterior_mean_log_v"])


@parametrize_cases("radial")
def test_radial_transport_matches_reference(case):
    inputs = case["inputs"]
    expected = case["expected"]
    copula = build_copula(inputs["mixing"])
    n = inputs["n"]
    r = torch.tensor(inputs["r"], requires_grad=True)
    alpha = radii.match_radius(copula, r.log(), n, to_data=True).exp()
    assert_matches_reference(alpha, expected["alpha"])
    log_derivative = torch.autograd.grad(alpha, r)[0].log()
    assert_close(log_derivative, expected["log_alpha_prime"], 1e-7)
    assert_close(log_derivative + (n - 1) * (alpha / r).log(), expected["log_det_forward"], 1e-7)
    if inputs["norm"] == 2:
        assert_matches_reference(
            -RadialTransport(copula).log_det(alpha.detach().expand(n) / n**0.5), expected["log_det_forward"]
        )


@parametrize_cases("archimedean")
def test_archimedean_copula_matches_reference(case):
    inputs = case["inputs"]
    expected = case["expected"]
    copula = FAMILIES[inputs["family"]](inputs["theta"])
    u = torch.tensor(inputs["u"])
    assert_matches_reference(copula.log_prob(u), expected["log_density"])
    assert_matches_reference(
        copula.log_derivative(torch.tensor([expected["s"]]).log(), len(u)),
        [expected["log_abs_generator_derivative"]],
    )
    assert_matches_reference(
        copula.conditional_cdf(torch.tensor(inputs["u_new"]), u), expected["conditional_cdf"]
    )


@parametrize_cases("tail_dependence")
def test_tail_dependence_matches_reference(case):
    inputs = case["inputs"]
    if "rho" in inputs:
        copulas = StudentT(inputs["nu"]), ScaleMixture(InverseGammaMixing(inputs["nu"]))
        coefficients = [copula.tail_dependence(inputs["rho"]) for copula in copulas]
    else:
        family = FAMILIES[inputs["family"]]
        coefficients = [
            family(inputs["theta"]).tail_dependence(),
            family(inputs["theta"], rotated=True).tail_dependence()[::-1],
        ]
    for pair in coefficients:
        assert_matches_reference(torch.stack(pair), [case["expected"]["lower"], case["expected"]["upper"]])
