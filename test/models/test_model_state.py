"""Read-only calls and failed calls leave a model unchanged, in train mode and in eval mode."""

import copy

import pytest
import torch
from matplotlib.figure import Figure
from saved import cases
from support.helpers import DeepModel, Model, NeighborModel, SparseModel, assert_close, make_positive_data

from gpytorch_transport import TransportLikelihood, average, plots, save
from gpytorch_transport.transports import BoxCox


def make_batch_norm_model(x, y, likelihood):
    model = DeepModel(x, y, likelihood)
    model.network.insert(1, torch.nn.BatchNorm1d(8))
    return model


def predict_quantiles(model, x):
    """Predict extreme quantiles, which also depend on the Box-Cox breakpoint, without changing the mode."""
    return copy.deepcopy(model).eval()(x).quantile([1e-9, 0.5, 0.99]).detach()


@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("make_model", [Model, NeighborModel, SparseModel, make_batch_norm_model])
def test_calls_leave_predictions_and_mode_unchanged(make_model, is_training, tmp_path):
    model = make_model(*make_positive_data(10), TransportLikelihood(warp=BoxCox())).train(is_training)
    x, y = make_positive_data(3)
    expected = predict_quantiles(model, x)
    calls = [
        model.leave_one_out,
        lambda: model.latent_targets,
        lambda: model.get_fantasy_model(x, y / 100).eval()(x / 2),
        lambda: average(model, members=2, method="laplace"),
        lambda: plots.warp(model, ax=Figure().subplots()),
        lambda: save(model, tmp_path / "model.pt"),
    ]
    failing_calls = [
        lambda: model.set_train_data(x, y / 100),
        lambda: model.get_fantasy_model(x, -y),
        lambda: model.load_state_dict({"mean_module.raw_constant": torch.tensor(9.0)}),
    ]
    for call in calls:
        call()
        assert_close(predict_quantiles(model, x), expected, 1e-12)
    for call in failing_calls:
        with pytest.raises((ValueError, RuntimeError)):
            call()
        assert_close(predict_quantiles(model, x), expected, 1e-12)
    assert all(module.training == is_training for module in model.modules())


def test_view_of_a_series_does_not_change_its_parent_in_train_mode():
    inputs, targets = zip(make_positive_data(5), make_positive_data(6), strict=True)
    model = cases.Series(inputs, targets, TransportLikelihood(warp=BoxCox()))
    expected = copy.deepcopy(model.train().state_dict())
    x, y = make_positive_data(3)
    model.given(x, y / 100)(x / 2)
    assert_close(model.state_dict(), expected, 0)
    assert all(module.training for module in model.modules())
