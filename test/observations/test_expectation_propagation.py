"""A custom `ObservationModel` needs only a likelihood subclass that overrides `_create_observation_model`."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats
from support.helpers import (
    Model,
    NeighborModel,
    SparseModel,
    assert_close,
    compute_objective,
    compute_value_and_gradients,
    make_positive_data,
    predict,
)
from torch.distributions import Normal

from gpytorch_transport import FixedNoiseTransportLikelihood, TransportLikelihood
from gpytorch_transport.observations.base import ObservationModel, TiltedMoments

ROW_COUNT = 12


@dataclass(frozen=True, eq=False)
class ExtraNoiseObservations(ObservationModel):
    """Additional Gaussian noise at some rows, for which expectation propagation is exact."""

    variance: torch.Tensor

    @property
    def needs_site(self):
        return self.variance > 0

    def map_tensors(self, function):
        return ExtraNoiseObservations(function(self.variance))

    def compute_tilted_moments(self, cavity_mean, cavity_stddev):
        gain = cavity_stddev.square() / (cavity_stddev.square() + self.variance)
        standardized_mean = cavity_mean / cavity_stddev
        return TiltedMoments(standardized_mean, -gain * standardized_mean, gain)

    def compute_log_mass(self, cavity_mean, cavity_stddev):
        return Normal(0.0, (cavity_stddev.square() + self.variance).sqrt()).log_prob(cavity_mean)


def make_extra_variances():
    """Return 0 for every third row, and distinct positive variances for the others."""
    rows = torch.arange(ROW_COUNT)
    return torch.where(rows % 3 == 0, 0.0, 0.1 * rows)


class ExtraNoiseLikelihood(TransportLikelihood):
    def _create_observation_model(self, warp, targets):
        return ExtraNoiseObservations(make_extra_variances().expand_as(targets))


def test_custom_model_evidence_matches_scipy():
    x, y = make_positive_data(ROW_COUNT)
    model = Model(x, y, ExtraNoiseLikelihood())
    noise = torch.diag(model.likelihood.noise + make_extra_variances())
    covariance = (model.forward(x).covariance_matrix + noise).detach().numpy()
    expected = stats.multivariate_normal(np.zeros(ROW_COUNT), covariance).logpdf(y)
    assert_close(ROW_COUNT * compute_objective(model), expected, 1e-7)


@pytest.mark.parametrize("model_class", [Model, NeighborModel, SparseModel])
def test_custom_model_gradients_and_predictions_match_known_noise(model_class):
    x, y = make_positive_data(ROW_COUNT)
    test_x = torch.rand(4, 2)
    likelihood = ExtraNoiseLikelihood()
    total_noise = likelihood.noise.detach() + make_extra_variances()
    model = model_class(x, y, likelihood)
    reference = model_class(x, y, FixedNoiseTransportLikelihood(total_noise))

    actual = compute_value_and_gradients(model)
    expected = compute_value_and_gradients(reference)
    assert_close({name: actual[name] for name in expected}, expected, 1e-6)
    prediction = predict(model, test_x, noise=False)
    expected_prediction = predict(reference, test_x, noise=False)
    assert_close(prediction.mean, expected_prediction.mean, 1e-6)
    assert_close(prediction.covariance_matrix, expected_prediction.covariance_matrix, 1e-6)
    assert_close(model.leave_one_out().mean, reference.leave_one_out().mean, 1e-6)


def test_custom_model_expected_log_prob_matches_closed_form():
    x, y = make_positive_data(ROW_COUNT)
    likelihood = ExtraNoiseLikelihood()
    latent = Model(x, y, likelihood).forward(x)
    variance = likelihood.noise + make_extra_variances()
    squared_error = (y - latent.mean).square() + latent.variance
    expected = -(squared_error / variance + torch.log(2 * math.pi * variance)) / 2
    assert_close(likelihood.expected_log_prob(y, latent), expected, 1e-6)
