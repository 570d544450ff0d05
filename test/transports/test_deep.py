"""Transport maps, their composition, and the consistency of the resulting process."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean, LinearMean
from scipy import stats
from support.helpers import (
    LogNormalMixing,
    Model,
    assert_close,
    compute_objective,
    compute_value_and_gradients,
    make_positive_data,
    predict,
)

from gpytorch_transport import DeepTransportGP, TransportLikelihood, fit
from gpytorch_transport import transports as t


def make_covariance_layer(noise=0.1):
    return t.CovarianceTransport(ScaleKernel(MaternKernel()), ConstantMean(), noise)


def make_marginal_layers():
    return [t.SinhArcsinh(0.2, 0.9), t.LocationScale(LinearMean(2)), t.Spline(3, [1.0, 2.0, 0.7])]


STACKS = {
    "gaussian": lambda: t.DeepTransport(*make_marginal_layers(), make_covariance_layer()),
    "student_t": lambda: t.DeepTransport(*make_marginal_layers(), make_covariance_layer(), t.StudentT(4.5)),
    "mixture": lambda: t.DeepTransport(
        t.DeepTransport(*make_marginal_layers()),
        make_covariance_layer(None),
        t.ScaleMixture(LogNormalMixing()),
    ),
    "clayton": lambda: t.DeepTransport(t.MarginalTransport(make_marginal_layers()), t.Clayton()),
    "gumbel": lambda: t.DeepTransport(*make_marginal_layers(), t.Gumbel(rotated=True)),
    "frank": lambda: t.DeepTransport(*make_marginal_layers(), t.Frank()),
    "joe": lambda: t.DeepTransport(*make_marginal_layers(), t.Joe()),
    "amh": lambda: t.DeepTransport(*make_marginal_layers(), t.AliMikhailHaq(rotated=True)),
}
parametrize_stack = pytest.mark.parametrize("make_stack", STACKS.values(), ids=STACKS)


@parametrize_stack
def test_to_latent_inverts_to_data_and_log_det_matches_autograd(make_stack):
    stack = make_stack()
    x = torch.rand(3, 2) * 3
    z = torch.randn(3)
    y = stack.to_data(z, x).detach().requires_grad_()
    white_noise, log_det = stack.to_latent_and_log_det(y, x)
    assert_close(white_noise, z, 1e-7)
    jacobian = torch.stack([torch.autograd.grad(value, y, retain_graph=True)[0] for value in white_noise])
    assert_close(log_det, jacobian.slogdet()[1], 1e-6)
    normal_log_density = torch.distributions.Normal(0.0, 1.0).log_prob(white_noise).sum()
    assert_close(stack.log_prob(y, x), log_det + normal_log_density)


@parametrize_stack
def test_log_prob_is_consistent_under_permutation_marginalization_and_sampling(make_stack):
    stack = make_stack()
    x = torch.rand(4, 2) * 3
    y = torch.randn(4)
    order = torch.tensor([2, 0, 3, 1])
    assert_close(stack.log_prob(y[order], x[order]), stack.log_prob(y, x))
    # Integrate the joint density over the last value, with the substitution value = sinh(step).
    steps = torch.linspace(-9, 9, 3001)
    grid = torch.cat([y[:3].expand(3001, 3), steps.sinh()[:, None]], -1)
    joint_density = stack.log_prob(grid, x).exp().detach()
    marginal_density = stack.log_prob(y[:3], x[:3]).exp().detach()
    levels = torch.cumulative_trapezoid(joint_density * steps.cosh(), steps) / marginal_density
    assert_close(levels[-1], 1.0, 1e-4)
    samples = stack.sample_posterior(y[:3], x[:3], x[3:], [1500], noise=True)[:, 0].detach()
    assert stats.kstest(levels[torch.searchsorted(steps[1:].sinh(), samples)], "uniform").pvalue > 1e-3


def test_radial_map_has_accurate_tails_and_parameter_gradient():
    layer = t.RadialTransport(t.StudentT(4.5))
    z = torch.tensor([[12.0], [-1e-7], [30.0]])
    expected = stats.t(4.5).isf(stats.norm.sf(z.abs())) * z.sign().numpy()
    assert_close(layer.to_data(z), torch.tensor(expected), 1e-7)
    copula = t.Clayton()
    z = torch.randn(3)
    value = t.RadialTransport(copula).to_data(z).sum()
    gradient = torch.autograd.grad(value, copula.raw_theta)[0][0]
    with torch.no_grad():
        copula.raw_theta += 1e-5
        assert_close((t.RadialTransport(copula).to_data(z).sum() - value) / 1e-5, gradient, 1e-3)


def test_radial_map_is_invertible_in_lower_tail_with_large_theta():
    layer = t.RadialTransport(t.Clayton(30.0))
    white_noise = torch.full((2,), -4.0)
    assert_close(layer.to_latent(layer.to_data(white_noise)), white_noise, 1e-6)


def test_deep_transport_supports_batches_integers_and_empty_observations():
    stack = t.DeepTransport(make_covariance_layer(), t.StudentT(4.0))
    x = torch.arange(3)
    assert_close(stack.log_prob(x + 1, x), stack.log_prob(x + 1.0, x.double()))
    samples = stack.sample_posterior(x + 1, x, torch.full((2, 1, 1), 0.5), [5])
    assert samples.shape == (5, 2, 1)
    assert (samples[:, 0] != samples[:, 1]).all()
    assert stack.sample_posterior(x[:0], x[:0], x, [5]).shape == (5, 3)
    with pytest.raises(ValueError, match="must have a shape"):
        stack.log_prob(x[:1], x)


def test_warp_covariance_and_copula_stack_matches_exact_model():
    x, y = make_positive_data()
    test_x = torch.rand(2, 2)
    stack = t.DeepTransport(t.BoxCox(0.4, 0.5), make_covariance_layer(), t.StudentT(4.5))
    reference_model = Model(x, y, TransportLikelihood(warp=t.BoxCox(0.4, 0.5), copula=t.StudentT(4.5)))
    reference_model.likelihood.noise = 0.1
    model = DeepTransportGP(x, y, stack)
    expected = 20 * compute_objective(reference_model)
    assert_close([stack.log_prob(y, x), 20 * compute_objective(model)], [expected, expected])
    fit(model, starts=2, max_steps=5)
    for noise in (False, True):
        prediction = predict(model, test_x, noise)
        levels = prediction.cdf(stack.sample_posterior(y, x, test_x, [2000], noise)).detach()
        assert min(stats.kstest(column, "uniform").pvalue for column in levels.T) > 1e-3


@pytest.mark.parametrize(
    ("make_layers", "reason"),
    [
        (lambda: [make_covariance_layer(), t.Log()], "order of the points"),
        (lambda: [make_covariance_layer(), make_covariance_layer()], "order of the points"),
        (lambda: [make_covariance_layer(), t.Clayton()], "order of the points"),
        (lambda: [t.StudentT(), make_covariance_layer()], "cannot be conditioned"),
        (lambda: [t.StudentT(), t.Clayton()], "how many points"),
    ],
)
def test_inconsistent_layer_order_raises(make_layers, reason):
    with pytest.raises(ValueError, match=reason):
        t.DeepTransport(*make_layers())


def test_location_scale_applies_to_loss_predictions_and_fantasies():
    x, y = make_positive_data(8)
    test_x = torch.rand(3, 2)
    layer = t.LocationScale(torch.nn.Linear(2, 1), t.Curve(x, 3))
    layer.log_scale.weights.data.normal_()
    model = Model(x, y, TransportLikelihood(warp=[t.Log(), layer]))

    def compute_latent(x, y):
        return (y.log() - layer.location(x)[:, 0]) / layer.log_scale(x).exp()

    reference_model = Model(x, compute_latent(x, y).detach(), TransportLikelihood())
    value = torch.rand(3) + 0.5
    assert_close(model.latent_targets, reference_model.train_targets)
    log_prior = stats.norm.logpdf(layer.log_scale.weights.detach()).sum()
    assert_close(
        8 * compute_objective(model),
        8 * compute_objective(reference_model) - (y.log() + layer.log_scale(x)).sum() + log_prior,
    )
    assert compute_value_and_gradients(model)["likelihood.warp.1.log_scale.weights"].any()
    prediction = predict(model, test_x)
    reference_prediction = predict(reference_model, test_x)
    scale = layer.log_scale(test_x).exp()
    assert_close(prediction.cdf(value), reference_prediction.cdf(compute_latent(test_x, value)))
    assert_close(prediction[1:].median, prediction.median[1:])
    assert_close(
        prediction.mean, prediction.median * torch.exp(scale**2 * reference_prediction.variance / 2), 1e-6
    )
    assert_close(
        model.leave_one_out().cdf(y), reference_model.leave_one_out().cdf(reference_model.train_targets)
    )
    fantasy_model = model.get_fantasy_model(test_x, value)
    reference_fantasy_model = reference_model.get_fantasy_model(
        test_x, compute_latent(test_x, value).detach()
    )
    assert_close(fantasy_model(x + 1).latent_loc, reference_fantasy_model(x + 1).latent_loc)
    with pytest.raises(TypeError, match=r"warp\.at\(x\)"):
        layer.to_latent(y)


def test_state_dict_keys_are_stable():
    layers = (
        t.Spline(2),
        t.LocationScale(log_scale=t.Curve(torch.rand(5))),
        make_covariance_layer(),
        t.ScaleMixture(LogNormalMixing()),
    )
    keys = [*t.DeepTransport(*layers).state_dict(), *t.Gumbel().state_dict()]
    curve_keys = ["weights", "columns", "lower", "span", "average"]
    ignored_words = ("constraint", "prior", "kernel")
    assert {name for name in keys if not any(word in name for word in ignored_words)} == {
        *(f"layers.0.warp.knots.{index}.{name}" for index in (0, 1) for name in ("raw_slope", "position")),
        *(f"layers.1.warp.log_scale.{name}" for name in curve_keys),
        "layers.2.mean.raw_constant",
        "layers.2.noise_covar.raw_noise",
        "layers.3.copula.law.log_tau",
        "raw_theta",
    }


def test_spline_recovers_warp_and_has_finite_loss_with_tied_targets():
    x = torch.linspace(0, 6, 120)
    latent = x.sin() + 0.2 * torch.randn(120)
    model = Model(x, latent + 2 * torch.tanh(4 * latent), TransportLikelihood(warp=t.Spline(9)))
    fit(model, starts=1, weak_priors=True)
    assert stats.pearsonr(model.latent_targets, latent).statistic > 0.997
    tied_model = Model(x, (x > 5).double(), TransportLikelihood(warp=t.Spline()))
    assert compute_objective(tied_model).isfinite()


def test_custom_warp_without_growth_supports_everything_except_moments():
    class Asinh(t.Warp):
        def to_data(self, x):
            return x.sinh()

        def to_latent_and_log_derivative(self, y):
            return y.asinh(), -torch.log1p(y * y) / 2

    model = Model(*make_positive_data(8), TransportLikelihood(warp=Asinh()))
    fit(model, starts=1, max_steps=3)
    prediction = predict(model, torch.rand(2, 2))
    assert_close(prediction.cdf(prediction.quantile(0.3)), torch.full((2,), 0.3))
    assert prediction.sample([3]).isfinite().all()
    for compute_moment in (lambda: prediction.mean, lambda: prediction.log_expected_improvement(1.0)):
        with pytest.raises(NotImplementedError, match="growth"):
            compute_moment()
