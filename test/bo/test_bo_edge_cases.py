"""Edge cases and degenerate data in the BoTorch surrogate."""

import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement, UpperConfidenceBound, qKnowledgeGradient
from botorch.models.transforms import Normalize
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy import stats
from support.helpers import assert_close

from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.transports import Affine, BoxCox, Logit, SinhArcsinh

pytestmark = pytest.mark.botorch_settings


def build_fitted_model(x, y, **options):
    model = SingleTaskTransportGP(x, y.view(len(x), -1), **options)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def make_sine_data(row_count):
    """Return inputs, a sine of them, and standard normal noise."""
    x = torch.rand(row_count, 1)
    return x, (6 * x[:, 0]).sin(), torch.randn(row_count)


def test_zeros_are_censored_in_the_posterior_its_paths_and_its_fantasies():
    x, signal, noise = make_sine_data(70)
    test_x, test_signal, _ = make_sine_data(30)
    model = build_fitted_model(x, (signal + 0.3 * noise).clamp_min(0), warp=BoxCox())
    (noisy,), (noise_free,) = (
        model.posterior(test_x, observation_noise=has_noise).outputs for has_noise in (True, False)
    )
    assert (noisy.cdf(0.0) - torch.tensor(stats.norm.cdf(0, test_signal, 0.3))).abs().mean() < 0.06
    assert noisy.marginal_log_prob(-1.0).isneginf().all()
    assert_close(
        (draw_matheron_paths(model, torch.Size([300]))(test_x) == 0).double().mean(0),
        noise_free.cdf(0.0),
        0.1,
    )
    points = torch.rand(2, 5, 1, requires_grad=True)
    (gradient,) = torch.autograd.grad(qKnowledgeGradient(model, num_fantasies=4)(points).sum(), points)
    assert gradient.isfinite().all()


@pytest.mark.parametrize("warp", [BoxCox, lambda: Logit(0, 3, 0.03)])
def test_known_noise_is_calibrated_at_a_closed_bound(warp):
    x, signal, noise = make_sine_data(70)
    test_x, test_signal, _ = make_sine_data(60)
    model = build_fitted_model(
        x, (signal + 0.3 * noise).clamp_min(0), train_Yvar=torch.full([70, 1], 0.09), warp=warp()
    )
    (noisy,) = model.posterior(test_x, observation_noise=True).outputs
    assert (noisy.cdf(0.0) - torch.tensor(stats.norm.cdf(0, test_signal, 0.3))).abs().mean() < 0.13
    assert (noisy.median - test_signal.clamp_min(0)).abs().mean() < 0.08


@pytest.mark.parametrize("shift", [None, 0.1])
def test_zeros_added_after_construction_are_censored(shift):
    x, signal, noise = make_sine_data(40)
    y = (signal + 0.2 * noise).clamp_min(0)
    model = build_fitted_model(x[y > 0], y[y > 0], warp=BoxCox(shift=shift))
    if shift:
        assert model.condition_on_observations(x[y == 0], y[y == 0, None]).likelihood.is_censored
    assert not model.likelihood.is_censored
    model.set_train_data(x, y, strict=False)
    assert model.likelihood.is_censored


@pytest.mark.filterwarnings("ignore:The model inputs are of type torch.float32")
def test_distant_test_point_does_not_change_other_predictions_in_float32():
    torch.set_default_dtype(torch.float32)
    x, signal, noise = make_sine_data(20)
    model = build_fitted_model(x, signal + 0.1 * noise)
    test_x = torch.tensor([[0.2], [0.7], [1e4]])
    without_far_point = model.posterior(test_x[:2])
    with_far_point = model.posterior(test_x)
    assert_close(
        (with_far_point.mean[:2], with_far_point.variance[:2]),
        (without_far_point.mean, without_far_point.variance),
        1e-4,
    )


def test_samples_of_two_proportions_stay_in_the_unit_interval():
    x, signal, noise = make_sine_data(40)
    y = torch.stack([0.5 + 0.7 * signal + 0.1 * noise, 0.5 + 0.2 * signal], -1).clamp(0, 1)
    posterior = build_fitted_model(x, y, warp=Logit(margin=0.3)).posterior(
        torch.tensor([[0.26], [0.79], [50.0]])
    )
    samples = posterior.rsample(torch.Size([100]))
    assert 0 <= samples.min() <= samples.max() <= 1
    assert_close(posterior.median[:2], torch.tensor([[1.0, 0.7], [0.0, 0.3]]), 0.01)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0.0), (1.0, 1e6), (20.0, 1950.0)])
@pytest.mark.parametrize("options", [dict, lambda: {"warp": BoxCox()}], ids=["default", "box_cox"])
def test_fit_is_accurate_for_any_target_scale_and_offset(options, scale, offset):
    x, signal, noise = make_sine_data(30)
    test_x, test_signal, _ = make_sine_data(30)
    y = offset + scale * (2 + signal + 0.03 * noise)
    model = build_fitted_model(1.7e9 + 1e7 * x, y, input_transform=Normalize(1), **options())
    posterior = model.posterior(1.7e9 + 1e7 * test_x, observation_noise=True)
    assert ((posterior.mean[:, 0] - offset) / scale - 2 - test_signal).abs().median() < 0.03
    assert 0.015 < posterior.variance.sqrt().median() / scale < 0.06


@pytest.mark.parametrize("row_count", [1, 12])
@pytest.mark.parametrize(
    ("value", "options"),
    [(5.0, dict), (5.0, lambda: {"warp": [Affine(), SinhArcsinh()]}), (1e-6, lambda: {"warp": BoxCox()})],
)
def test_constant_targets_are_predicted(value, options, row_count):
    posterior = build_fitted_model(
        torch.rand(row_count, 2), torch.full([row_count], value), **options()
    ).posterior(torch.rand(3, 2))
    assert_close(posterior.mean / value, torch.ones(3, 1), 1e-3)
    assert posterior.variance.isfinite().all()


@pytest.mark.filterwarnings("ignore:The model inputs are of type torch.float32")
@pytest.mark.parametrize("outlier", [-1e30, 1e30])
def test_analytic_acquisitions_are_finite_with_an_extreme_outlier_in_float32(outlier):
    torch.set_default_dtype(torch.float32)
    x = torch.rand(15, 2)
    y = ((3 * x[:, 0]).sin() + x[:, 1]).index_fill(0, torch.tensor(14), outlier)
    model = build_fitted_model(x, y, drop_outliers=False)
    points = torch.cat([x, torch.rand(99, 2)]).unsqueeze(1).requires_grad_()
    for acquisition in (UpperConfidenceBound(model, 2.0), LogExpectedImprovement(model, y.max())):
        values = acquisition(points)
        assert values.isfinite().all()
        assert torch.autograd.grad(values.sum(), points)[0].isfinite().all()
