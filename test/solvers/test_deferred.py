"""A prediction with a deferred covariance behaves like one with a dense covariance."""

import pickle

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel
from linear_operator import to_linear_operator
from support.bo_helpers import make_skewed_data
from support.helpers import (
    Model,
    NeighborModel,
    SparseModel,
    assert_close,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import TransportLikelihood, TransportRegressor, models
from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.solvers.exact.deferred import DeferredCovariance

POINT_COUNT = 140


@pytest.fixture(params=["unchunked", "chunked"])
def configure_chunks(request, set_chunk_sizes):
    if request.param == "chunked":
        set_chunk_sizes(cross_covariance_entries=0, min_prediction_points=50)


def make_exact_model():
    return Model(*make_positive_data(), make_warped_t_likelihood())


MODEL_FACTORIES = {
    "exact": make_exact_model,
    "standard": lambda: models.ConstantMeanGP(
        *make_positive_data(), make_warped_t_likelihood(), MaternKernel()
    ),
    "neighbors": lambda: NeighborModel(*make_positive_data(60), make_warped_t_likelihood()),
    "inducing": lambda: SparseModel(*make_positive_data(60), make_warped_t_likelihood(), inducing_points=9),
}


@pytest.mark.parametrize("make_model", MODEL_FACTORIES.values(), ids=MODEL_FACTORIES)
@pytest.mark.usefixtures("configure_chunks")
@torch.no_grad()
def test_prediction_is_picklable_and_unaffected_by_later_input_changes(make_model):
    model = make_model()
    x, y = make_positive_data(POINT_COUNT)
    expected = predict(model, x).log_prob(y)
    prediction = predict(model, x)
    assert isinstance(prediction.signal.lazy_covariance_matrix, DeferredCovariance)
    x *= 3
    for candidate in (pickle.loads(pickle.dumps(prediction)), prediction):
        assert_close(candidate.log_prob(y), expected)


@torch.no_grad()
def test_regressor_and_surrogate_predictions_are_picklable():
    x, y = make_positive_data(12)
    regressor = TransportRegressor(random_state=0).fit(x.numpy(), y.numpy())
    prediction = regressor.predict_distribution(np.random.default_rng(0).random((60, 2)))
    restored = pickle.loads(pickle.dumps(prediction))
    assert_close(restored.log_prob(restored.median), prediction.log_prob(prediction.median))
    posterior = SingleTaskTransportGP(*make_skewed_data()).posterior(torch.rand(POINT_COUNT, 2))
    assert_close(pickle.loads(pickle.dumps(posterior)).variance, posterior.variance)


@pytest.mark.parametrize(
    "transform",
    [
        lambda matrix: matrix.unsqueeze(0),
        lambda matrix: matrix.unsqueeze(-3),
        lambda matrix: matrix.transpose(0, 1),
        lambda matrix: matrix.repeat(2, 1, 2, 1, 1),
        lambda matrix: matrix.expand(2, *matrix.shape),
        lambda matrix: matrix[1, :, 5:9, 5:9],
        lambda matrix: matrix.sum(0),
        lambda matrix: matrix.float(),
    ],
)
@torch.no_grad()
def test_batch_and_dtype_operations_match_dense_operator(transform):
    matrix = predict(make_exact_model(), torch.rand(3, 2, POINT_COUNT, 2)).latent.lazy_covariance_matrix
    assert isinstance(matrix, DeferredCovariance)
    actual = pickle.loads(pickle.dumps(transform(matrix)))
    expected = transform(to_linear_operator(matrix.to_dense()))
    assert_close([actual.diagonal(), actual.to_dense()], [expected.diagonal(), expected.to_dense()], 1e-6)


def test_repeated_indices_share_one_noise_variable():
    prediction = predict(Model(*make_positive_data(), TransportLikelihood()), torch.rand(POINT_COUNT, 2))
    index = torch.tensor([2, 7, 2, 7 - POINT_COUNT])
    assert_close(prediction[index].covariance_matrix, prediction.covariance_matrix[index][:, index])
