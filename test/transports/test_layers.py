"""The contract of all warps and elliptical copulas, and the behavior of individual ones."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.priors import NormalPrior
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from support.helpers import InverseGammaMixing, assert_close

from gpytorch_transport import transports
from gpytorch_transport.transports import (
    Affine,
    Bend,
    BoxCox,
    Chain,
    Gaussian,
    Log,
    Logit,
    Reflected,
    Rescale,
    ScaleMixture,
    SinhArcsinh,
    Spline,
    StudentT,
)

# Each factory accepts the keyword arguments of its class.
WARPS = {
    "affine": lambda **kwargs: Affine(1.7, -0.4, **kwargs),
    "bend": lambda **kwargs: Bend(1.5, 0.4, **kwargs),
    "bend_below": lambda **kwargs: Bend(-2.0, 0.0, **kwargs),
    "log": lambda **kwargs: Log(**kwargs),
    "box_cox": lambda **kwargs: BoxCox(0.4, 0.5, **kwargs),
    "box_cox_at_zero": lambda **kwargs: BoxCox(0.0, 0.0, **kwargs),
    "box_cox_near_zero": lambda **kwargs: BoxCox(3e-3, 0.2, **kwargs),
    "sinh_arcsinh": lambda **kwargs: SinhArcsinh(0.3, 0.7, **kwargs),
    "logit": lambda **kwargs: Logit(-1.0, 3.0, **kwargs),
    "logit_with_margin": lambda **kwargs: Logit(-1.0, 3.0, 0.2, **kwargs),
    "spline": lambda **kwargs: Spline([-1.0, 0.3, 2.0], [0.5, 2.0, 1.0], **kwargs),
    "rescale": lambda **kwargs: Rescale(0.3, 2.0, **kwargs),
    "reflected": lambda **kwargs: Reflected(Chain(Rescale(-3.0), BoxCox(0.4, 0.5, **kwargs))),
    "chain": lambda **kwargs: Chain(
        BoxCox(0.4, 0.5, **kwargs), Affine(0.8, -1.0, **kwargs), SinhArcsinh(0.3, 0.7, **kwargs)
    ),
}
COPULAS = {
    "mixture": lambda **kwargs: ScaleMixture(InverseGammaMixing(4.5, tuple(kwargs.get("batch_shape", ())))),
    "gaussian": lambda **kwargs: Gaussian(**kwargs),
    "student_t": lambda **kwargs: StudentT(4.5, **kwargs),
}
LAYERS = WARPS | COPULAS
HYPERPARAMETERS = [
    (Affine, "scale"),
    (Affine, "shift"),
    (Bend, "bend"),
    (Bend, "power"),
    (BoxCox, "power"),
    (BoxCox, "shift"),
    (SinhArcsinh, "skew"),
    (SinhArcsinh, "tail"),
    (Logit, "lower"),
    (Logit, "upper"),
    (Logit, "margin"),
    (Rescale, "origin"),
    (Rescale, "unit"),
    (StudentT, "df"),
]


def parametrize_layers(factories):
    return pytest.mark.parametrize("make_layer", factories.values(), ids=factories)


def evaluate_layer(layer, values):
    if isinstance(layer, transports.Warp):
        return layer.to_latent(values)
    return layer.get_mixing().map(lambda tensor: tensor.unsqueeze(-1)).cdf(values)


def test_factories_cover_every_exported_layer():
    bases = (transports.Warp, transports.EllipticalCopula)
    exported = {getattr(transports, name) for name in transports.__all__}
    exported.remove(transports.LocationScale)  # It needs inputs, so test_deep.py tests it.
    expected = {cls for cls in exported if issubclass(cls, bases)} - set(bases)
    assert {type(make_layer()) for make_layer in LAYERS.values()} == expected


@parametrize_layers(LAYERS)
def test_batch_shape_broadcasts_against_values(make_layer):
    values = torch.rand(4, 3, 2, 5) + 0.1
    batched = make_layer(batch_shape=torch.Size([3, 2]))
    assert all(parameter.shape[:2] == (3, 2) and parameter.numel() == 6 for parameter in batched.parameters())
    assert_close(evaluate_layer(batched, values), evaluate_layer(make_layer(), values))


@parametrize_layers(LAYERS)
def test_pickle_deepcopy_and_state_dict_preserve_outputs(make_layer):
    layer = make_layer()
    values = torch.rand(5) + 0.1
    loaded = make_layer()
    for parameter in layer.parameters():
        parameter.data += 0.1
    loaded.load_state_dict(layer.state_dict())
    for layer_copy in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer), loaded):
        assert torch.equal(evaluate_layer(layer_copy, values), evaluate_layer(layer, values))


@parametrize_layers(LAYERS)
@pytest.mark.parametrize("layer_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_output_dtype_matches_input_dtype(make_layer, layer_dtype, dtype):
    values = torch.rand(5) + 0.1
    result = evaluate_layer(make_layer().to(layer_dtype), values.to(dtype))
    assert result.dtype == dtype
    assert_close(result.double(), evaluate_layer(make_layer(), values), 1e-5)


@parametrize_layers(WARPS)
def test_warp_is_increasing_and_invertible(make_layer):
    warp = make_layer()
    x = torch.linspace(-5, 5, 201)
    y = warp.to_data(x)
    assert (y.diff() > 0).all()
    assert_close(warp.to_latent(y), x)


@parametrize_layers(WARPS)
def test_log_derivative_matches_autograd(make_layer):
    warp = make_layer()
    y = warp.to_data(torch.linspace(-4, 4, 9)).detach()
    jacobian = torch.autograd.functional.jacobian(warp.to_latent, y)
    assert_close(torch.diag(warp.log_derivative(y).exp()), jacobian)


@parametrize_layers(
    {
        name: make_layer
        for name, make_layer in WARPS.items()
        if list(make_layer().parameters()) and name != "box_cox_at_zero"
    }
)
def test_parameter_gradients_match_finite_differences(make_layer):
    warp = make_layer()
    x = torch.linspace(-4, 4, 9)
    y = warp.to_data(x).detach()
    # gradcheck perturbs the parameters in place, so the function can ignore its arguments.
    assert torch.autograd.gradcheck(
        lambda *_: (warp.to_latent(y), warp.log_derivative(y), warp.to_data(x)), tuple(warp.parameters())
    )


@parametrize_layers(WARPS)
def test_support_and_growth_match_tails_of_to_data(make_layer):
    warp = make_layer()
    like = torch.zeros(())
    support = warp.support(like)
    for sign, bound, growth in zip((-1, 1), support[:2], warp.growth(like), strict=True):
        if growth.power == 0:
            assert_close(support.clamp(warp.to_data(torch.tensor([sign * 1e12]))).sum(), bound.sum())
        elif growth.exp_power > 0:
            log_log_value = warp.to_data(torch.tensor([sign * 500.0])).log().log().sum()
            assert_close(log_log_value / math.log(500), growth.exp_power.sum())
        elif growth.power < 10:
            log_smaller, log_larger = warp.to_data(sign * torch.tensor([1e12, 1e13])).abs().log10()
            assert_close(log_larger - log_smaller, growth.power.sum(), 1e-6)
        assert bound.isfinite() == (growth.power == 0)


@pytest.mark.parametrize(
    ("make_copula", "distribution"), [(Gaussian, stats.norm()), (lambda: StudentT(4.5), stats.t(4.5))]
)
def test_mixing_matches_scipy_distribution(make_copula, distribution):
    mixing = make_copula().get_mixing()
    z = torch.tensor([-7.0, -1.0, 0.0, 0.4, 3.0])
    assert_close(mixing.cdf(z), distribution.cdf(z))
    assert_close(mixing.quantile(mixing.cdf(z)), z)
    assert_close(mixing.log_density(z**2, 1), distribution.logpdf(z))
    assert_close(mixing.mean(z), distribution.var())
    quadratic = torch.tensor(7.0)
    log_ratio = mixing.log_density(quadratic + z**2, 4) - mixing.log_density(quadratic, 3)
    assert_close(mixing.condition(quadratic, 3).log_density(z**2, 1), log_ratio)
    for multiplier in (mixing.rsample(torch.Size([20_000]), z), mixing.from_normal(torch.randn(20_000))):
        assert stats.kstest(multiplier.sqrt() * torch.randn(20_000), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize(("family", "name"), HYPERPARAMETERS)
def test_hyperparameter_accepts_prior_and_constraint(family, name):
    options = {name: 0.5, f"{name}_prior": NormalPrior(0.5, 0.01), f"{name}_constraint": Interval(0.2, 0.8)}
    layer = pickle.loads(pickle.dumps(family(**options)))
    ((_, module, _, closure, _),) = layer.named_priors()
    assert_close(closure(module), torch.tensor([0.5]))
    assert getattr(layer, f"raw_{name}").requires_grad
    layer.sample_from_prior(f"{name}_prior")
    assert 0 < abs(getattr(layer, name).item() - 0.5) < 0.1
    layer.initialize(**{name: 0.3})
    with pytest.raises(ValueError, match=f"{name} must satisfy Interval"):
        setattr(layer, name, 0.9)
    assert_close(getattr(layer, name), torch.tensor([0.3]))


def test_fixed_hyperparameters_are_not_parameters_and_keep_float64_precision():
    torch.set_default_dtype(torch.float32)
    assert [name for name, _ in BoxCox(shift=0.1).named_parameters()] == ["raw_power"]
    assert not [*StudentT().parameters(), *Logit().parameters()]
    assert Logit(0.1, 1e9 + 0.5).upper.item() == 1e9 + 0.5


def test_constraint_supplies_initial_value():
    assert StudentT(df_constraint=GreaterThan(10.0)).df > 10
    assert_close(BoxCox(power_constraint=Interval(0.0, 2.0, initial_value=1.5)).power, torch.tensor([1.5]))


def test_initial_value_can_differ_between_batch_elements():
    assert_close(BoxCox(torch.tensor([0.2, 0.9]), batch_shape=[2]).power, torch.tensor([[0.2], [0.9]]))


@given(st.floats(0, 3), st.floats(1e-6, 1e6))
def test_box_cox_matches_scipy(power, y):
    expected = special.boxcox(y, power)
    assert_close(BoxCox(power).to_latent(torch.tensor([y])), torch.tensor([expected]))


def test_box_cox_gradient_is_accurate_for_power_near_zero():
    warp = BoxCox(1e-12)
    y = torch.tensor([7.0])
    (gradient,) = torch.autograd.grad(warp.to_latent(y), warp.raw_power)
    assert_close(gradient / 1e-12, y.log() ** 2 / 2, 1e-6)  # The derivative of softplus is 1e-12 there.


@pytest.mark.parametrize(
    ("y", "shift", "expected_breakpoint"),
    [([3.0, 0.4, 9.0], 0.0, 0.2), ([3.0, 0.0, 0.4], 0.2, 0.2), ([0.0, 0.0], 0.5, 0.5)],
)
def test_box_cox_initializes_shift_and_breakpoint_from_targets(y, shift, expected_breakpoint):
    warp = BoxCox()
    warp.initialize_from_data(torch.tensor(y))
    assert (warp.shift.item(), warp.unshifted_joint.item()) == (shift, expected_breakpoint)
    assert_close(warp.to_latent(torch.tensor(y)), special.boxcox(np.array(y) + shift, 0.5))


def test_unshifted_box_cox_density_integrates_to_one():
    warp = BoxCox(0.8)
    warp.initialize_from_data(torch.tensor([0.6, 2.0]))

    def compute_log_y_density(u):
        latent, log_derivative = warp.to_latent_and_log_derivative(torch.tensor([math.exp(u)]))
        return stats.norm.pdf(latent.item(), -1.0) * math.exp(log_derivative.item() + u)

    total_mass, _ = integrate.quad(compute_log_y_density, -40, 5, points=[math.log(0.3)])
    assert total_mass == pytest.approx(1, abs=1e-8)


def test_chain_support_maps_bounds_of_later_warps_to_data_units():
    like = torch.zeros(())
    lower, upper, is_lower_closed, _ = Chain(Affine(2.0, 6.0), BoxCox(0.5, 1.0)).support(like)
    assert (lower.item(), upper.item(), is_lower_closed.item()) == (pytest.approx(-3), math.inf, True)
    lower, upper, is_lower_closed, _ = Chain(Log(), Logit(0.0, 2.0)).support(like)
    assert (lower.item(), upper.item(), is_lower_closed.item()) == (1, pytest.approx(math.exp(2)), False)
