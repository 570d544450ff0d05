"""Property-based tests of invariance to scale, offset and row order."""

import math

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import Model, assert_close, compute_objective, predict

from gpytorch_transport import TransportLikelihood
from gpytorch_transport.regressor import defaults
from gpytorch_transport.regressor.features import Features
from gpytorch_transport.transports import StudentT

TARGET_TRANSFORMS = {
    "signed": lambda z: z,
    "positive": np.exp,
    "zeros": lambda z: z.clip(0, None),
    "clipped_at_both_ends": lambda z: 3 + z.clip(-0.5, 0.5),
    "ratings": lambda z: (3.5 + 1.5 * z).round().clip(1, 5),
    "large_offset": lambda z: 1e3 + z,
}
SCALES = st.floats(-9, 9).map(lambda power: 10**power)
COPULAS = st.sampled_from([None, StudentT(5.0)])


@st.composite
def generate_data(draw, min_row_count=1):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    row_count = draw(st.integers(min_row_count, 30))
    column_count = draw(st.integers(1, 3))
    x = rng.uniform(0, 3, (row_count, column_count))
    transform = draw(st.sampled_from(list(TARGET_TRANSFORMS.values())))
    return x, transform(np.sin(2 * x[:, 0]) + rng.normal(0, 0.3, len(x)))


def predict_untrained(x, y, copula=None):
    """Return an untrained model with the regressor's default warp, and its prediction at three points."""
    x = torch.tensor(x)
    y = torch.tensor(y)
    warp = defaults.choose_warp(y, *defaults.infer_bounds(y))
    model = Model(x, y, TransportLikelihood(warp=warp, copula=copula))
    return model, predict(model, torch.linspace(0, 3, 3).unsqueeze(-1).expand(-1, x.shape[-1]))


@settings(max_examples=15)
@given(generate_data(min_row_count=4), SCALES, COPULAS)
def test_default_model_is_equivariant_to_target_scale(data, scale, copula):
    x, y = data
    model, prediction = predict_untrained(x, y, copula)
    scaled_model, scaled = predict_untrained(x, scale * y, copula)
    if y.any():  # Targets that are all zero have no scale.
        assert_close(scaled.quantile([0.1, 0.5, 0.9]) / scale, prediction.quantile([0.1, 0.5, 0.9]), 1e-4)
        side = model.get_train_warp().get_censored_side(model.train_targets)
        uncensored_fraction = 1.0 if side is None else (side == 0).double().mean()
        assert_close(
            compute_objective(scaled_model) + uncensored_fraction * math.log(scale),
            compute_objective(model),
            1e-6,
        )


@settings(max_examples=15)
@given(generate_data(), st.randoms(), COPULAS)
def test_default_model_is_invariant_to_row_order(data, random, copula):
    x, y = data
    order = random.sample(range(len(y)), len(y))
    model, prediction = predict_untrained(x, y, copula)
    shuffled_model, shuffled = predict_untrained(x[order], y[order], copula)
    assert_close(shuffled.median, prediction.median, 1e-6)
    assert_close(compute_objective(shuffled_model), compute_objective(model), 1e-6)


@settings(max_examples=15)
@given(generate_data(), st.floats(-1e300, 1e300))
def test_a_prediction_is_a_distribution_on_its_support(data, value):
    prediction = predict_untrained(*data)[1]
    quantiles = prediction.quantile([0.0, 1e-9, 0.3, 0.7, 1 - 1e-9, 1.0])
    assert (quantiles.diff(dim=0) >= 0).all()
    assert quantiles[1:-1].isfinite().all()
    assert ((quantiles[1] <= prediction.mean) & (prediction.mean <= quantiles[-2])).all()
    probability = prediction.cdf(value)
    log_density = prediction.marginal_log_prob(value)
    assert ((probability >= 0) & (probability <= 1) & (log_density < math.inf)).all()
    if not quantiles[0, 0] <= value <= quantiles[-1, 0]:
        assert log_density.isneginf().all()
        assert (probability == float(value > quantiles[0, 0])).all()


@given(generate_data(), SCALES, st.floats(-1e3, 1e3))
def test_features_are_invariant_to_input_scale_and_offset(data, scale, offset):
    x = np.exp(2 * data[0])
    transformed = scale * (x + offset)
    actual, expected = (Features(values, logs=True, axes=False)(values) for values in (transformed, x))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
