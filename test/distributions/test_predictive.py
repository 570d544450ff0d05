"""The interface of `TransportDistribution`, compared with SciPy and simulation."""

import math
import pickle

import pytest
import torch
from gpytorch.constraints import Positive
from gpytorch.distributions import MultivariateNormal
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.helpers import (
    Model,
    assert_close,
    compute_model_log_density,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import TransportLikelihood
from gpytorch_transport.transports import BoxCox, Log, Logit, StudentT


@pytest.fixture
def model():
    return Model(*make_positive_data(6), make_warped_t_likelihood())


@pytest.fixture
def prediction(model):
    return predict(model, torch.rand(4, 2))


def test_gaussian_only_members_raise(prediction):
    assert not isinstance(prediction, MultivariateNormal)
    assert (prediction.batch_shape, prediction.event_shape) == ((), (4,))
    for name in ("loc", "scale_tril", "precision_matrix", "add_jitter"):
        with pytest.raises(NotImplementedError, match=f"{name} belongs to Gaussian.*Use "):
            getattr(prediction, name)
    with pytest.raises(NotImplementedError, match="entropy"):
        prediction.entropy()
    assert not hasattr(prediction, "nonsense")


@pytest.mark.parametrize("row_count", [3, 250])
def test_predictive_density_is_ratio_of_prior_densities(model, row_count):
    (x,) = model.train_inputs
    y = model.train_targets
    new_x, new_y = make_positive_data(row_count)
    joint_log_density = compute_model_log_density(model, torch.cat([x, new_x]), torch.cat([y, new_y]))
    assert_close(
        predict(model, new_x).log_prob(new_y), joint_log_density - compute_model_log_density(model, x, y)
    )


def test_log_prob_broadcasts_over_leading_dimensions(prediction):
    values = prediction.sample([2, 3])
    expected = torch.stack([prediction.log_prob(value) for value in values.flatten(0, 1)])
    assert_close(prediction.log_prob(values), expected.view(2, 3))


@pytest.mark.parametrize("uses_base_samples", [False, True])
def test_samples_follow_cdf_and_share_variance_multiplier(uses_base_samples):
    model = Model(*make_positive_data(2), TransportLikelihood(warp=Log(), copula=StudentT(2.0)))
    prediction = predict(model, torch.rand(3, 2))
    samples = (
        prediction.sample(base_samples=prediction.get_base_samples([20_000]))
        if uses_base_samples
        else prediction.sample([20_000])
    )
    for column in prediction.cdf(samples).detach().T:
        assert stats.kstest(column, "uniform").pvalue > 1e-3
    # The whitened norm is F-distributed only if the points share their multiplier.
    whitened = torch.linalg.solve_triangular(
        prediction.latent.scale_tril, (samples.log() - prediction.latent_loc).T, upper=False
    )
    statistic = whitened.square().mean(0) * prediction.mixing.df / prediction.mixing.sum_of_squares
    assert stats.kstest(statistic.detach(), stats.f(3, 4).cdf).pvalue > 1e-3


def test_first_base_sample_determines_variance_multiplier(model):
    x = torch.rand(4, 2)
    base_samples = torch.randn(7, 5)
    assert_close(
        predict(model, x).sample(base_samples=base_samples)[:, :2],
        predict(model, x[:2]).sample(base_samples=base_samples[:, :3]),
    )


def test_rsample_is_differentiable():
    copula = StudentT(5.0, df_constraint=Positive())
    model = Model(*make_positive_data(6), TransportLikelihood(warp=BoxCox(0.4, 0.5), copula=copula))
    x = torch.rand(3, 2, requires_grad=True)
    base_samples = torch.randn(2, 4)
    model.train_targets.requires_grad_()
    inputs = (x, model.train_targets, *model.parameters())
    assert torch.autograd.gradcheck(
        lambda x, *_: predict(model, x).rsample(base_samples=base_samples), inputs
    )
    gradients = torch.autograd.grad(predict(model, x).rsample([5]).sum(), inputs)
    assert all(grad.isfinite().all() and grad.abs().sum() > 0 for grad in gradients)


@pytest.mark.parametrize("row_count", [4, 250])
def test_access_under_no_grad_preserves_later_gradients(model, row_count):
    x = torch.rand(row_count, 2, requires_grad=True)
    first = predict(model, x)
    second = predict(model, x)
    y = torch.ones(row_count)
    with torch.no_grad():
        first.log_prob(y), first.sample(), first.mean
    base_samples = first.get_base_samples()
    gradients = [
        torch.autograd.grad((p.mean + p.rsample(base_samples=base_samples)).sum() + p.log_prob(y), x)
        for p in (first, second)
    ]
    assert_close(*gradients)


@pytest.mark.parametrize("row_count", [4, 250])
def test_prediction_is_unaffected_by_later_parameter_changes(model, row_count):
    x, y = make_positive_data(row_count)
    evaluated = predict(model, x)
    unevaluated = predict(model, x)
    expected = evaluated.mean, evaluated.log_prob(y)
    for parameter in model.parameters():
        parameter.data += 0.5
    model.likelihood.copula.df = 30.0
    assert_close((unevaluated.mean, unevaluated.log_prob(y)), expected)


def test_quantiles_have_the_documented_shapes(prediction):
    levels = torch.tensor([0.3, 0.5, 0.6, 0.9])
    assert prediction.quantile(0.3).shape == (4,)
    assert_close(prediction.quantile(levels)[1], prediction.median)
    assert_close(prediction.icdf(levels), prediction.quantile(levels).diagonal())
    assert_close(prediction.quantile([0.0, 1.0])[:, 0], torch.tensor([0.0, math.inf]))
    assert_close(prediction.cdf(prediction.confidence_region()[1]), torch.full([4], stats.norm.cdf(2)))


@given(st.floats(0.3, 0.999999), st.integers(0, 1000))
def test_cdf_inverts_quantile_and_differentiates_to_the_density(p, seed):
    torch.manual_seed(seed)
    prediction = predict(Model(*make_positive_data(5), make_warped_t_likelihood()), torch.rand(3, 2))
    y = prediction.quantile(p).detach().clamp_min(1e-3).requires_grad_()
    cdf = prediction.cdf(y)
    assert_close(cdf[y > 1e-3], torch.full([int((y > 1e-3).sum())], p))
    assert_close(torch.autograd.grad(cdf.sum(), y)[0].log(), prediction.marginal_log_prob(y), 1e-7)


def test_closed_lower_bound_has_point_mass():
    x = torch.rand(12, 1)
    model = Model(x, (x[:, 0] - 0.5).clamp_min(0), TransportLikelihood(warp=BoxCox(), copula=StudentT()))
    prediction = predict(model, torch.tensor([[0.1], [0.9]]))
    samples = prediction.sample([50_000])
    assert samples.min() == 0
    assert_close((samples == 0).double().mean(0), prediction.cdf(0.0), 0.01)
    assert prediction.cdf(0.0).min() > 0.05
    assert (prediction.quantile(0.01) == 0).all()
    assert (prediction.cdf(-1e-9) == 0).all()
    assert (prediction.marginal_log_prob(-1e-9) == -math.inf).all()


def test_values_outside_support_have_zero_density_and_finite_gradients():
    model = Model(torch.rand(5, 1), torch.rand(5), TransportLikelihood(warp=Logit(), copula=StudentT()))
    x = torch.rand(5, 1, requires_grad=True)
    y = torch.tensor([-1.0, 0.0, 0.5, 1.0, 7.0])
    prediction = predict(model, x)
    assert prediction.cdf(y)[[0, 1, 3, 4]].tolist() == [0, 0, 1, 1]
    assert prediction.cdf(torch.tensor([[-math.inf], [math.inf]]))[:, 0].tolist() == [0, 1]
    assert prediction.marginal_log_prob(y).isneginf().tolist() == [True, True, False, True, True]
    assert prediction.log_prob(y) == -math.inf
    assert torch.autograd.grad(prediction.cdf(y).sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("warp", [Logit, BoxCox])
def test_samples_are_strictly_inside_open_support(warp, dtype):
    model = Model(torch.rand(5, 1), torch.rand(5), TransportLikelihood(warp=warp())).to(dtype)
    model.likelihood.noise = 1e6
    prediction = predict(model, torch.rand(50, 1, dtype=dtype))
    assert prediction.marginal_log_prob(prediction.sample([20])).isfinite().all()


@pytest.mark.parametrize("index", [1, (..., slice(1, 3)), (0, [2, 0]), (slice(None), 2), (1, 3)])
def test_indexing_preserves_quantiles_and_sample_shape(index):
    layers = {
        "warp": BoxCox(torch.tensor([0.4, 0.9]), batch_shape=[2]),
        "copula": StudentT(torch.tensor([4.0, 9.0]), batch_shape=[2]),
    }
    prediction = predict(
        Model(*make_positive_data(6, batch=[2]), TransportLikelihood(**layers)), torch.rand(4, 2)
    )
    assert_close(prediction[index].quantile(0.9), prediction.quantile(0.9)[index])
    assert prediction[index].sample().shape == prediction.mean[index].shape


def test_slice_and_expand_preserve_joint_density(model):
    x, y = make_positive_data(4)
    assert_close(predict(model, x)[1:3].log_prob(y[1:3]), predict(model, x[1:3]).log_prob(y[1:3]))
    assert_close(predict(model, x).expand([3]).log_prob(y), predict(model, x).log_prob(y).expand(3))


def test_affine_transform_maps_moments_and_density(prediction):
    y = prediction.sample()
    rescaled = prediction * 3.0 + 2.0
    assert_close((rescaled.mean, rescaled.variance), (prediction.mean * 3 + 2, prediction.variance * 9), 1e-7)
    assert_close(rescaled.log_prob(3 * y + 2 + 1e-12), prediction.log_prob(y) - 4 * math.log(3))
    with pytest.raises(NotImplementedError, match="rsample"):
        prediction + prediction


def test_prediction_supports_pickle(model):
    with torch.no_grad():
        prediction = predict(model, torch.rand(4, 2))
    assert_close(pickle.loads(pickle.dumps(prediction)).mean, prediction.mean)
