"""Cached results are invalidated when their dependencies change, and only then."""

import pytest
import torch
from support.helpers import MeanAndKernelMixin, Model, assert_close, make_positive_data

from gpytorch_transport import AveragedModel, TransportLikelihood, TransportSeriesGP
from gpytorch_transport.models.fingerprint import CacheFingerprint


def increment_through_data(tensor):
    tensor.data.add_(1)
    return [tensor]


# Each function changes a tensor, and returns the new list of dependencies.
CHANGES = {
    "none": lambda tensor: [tensor],
    "equal_copy": lambda tensor: [tensor.clone()],
    "in_place": lambda tensor: [tensor.add_(1)],
    "through_data": increment_through_data,
    "dtype": lambda tensor: [tensor.float()],
    "extra_tensor": lambda tensor: [tensor, tensor],
}


class SeriesModel(MeanAndKernelMixin, TransportSeriesGP):
    pass


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [
        ("value", {"none", "equal_copy"}),
        ("version", {"none", "through_data"}),
        ("identity", {"none", "in_place", "through_data"}),
    ],
)
def test_comparison_determines_which_changes_are_ignored(comparison, expected):
    ignored_changes = set()
    for name, apply_change in CHANGES.items():
        tensor = torch.zeros(2)
        fingerprint = CacheFingerprint([tensor], comparison)
        if fingerprint.matches(apply_change(tensor)):
            ignored_changes.add(name)
    assert ignored_changes == expected


def test_context_is_compared_by_equality_and_keywords_by_identity():
    scale = torch.ones(2)
    fingerprint = CacheFingerprint([], "value", ["cg"], {"scale": scale})
    assert fingerprint.matches([], ["cg"], {"scale": scale})
    assert not fingerprint.matches([], ["auto"], {"scale": scale})
    assert not fingerprint.matches([], ["cg"], {"scale": scale.clone()})
    assert not fingerprint.matches([], ["cg"])


def test_version_comparison_accepts_inference_tensors():
    with torch.inference_mode():
        tensor = torch.zeros(2)
    assert CacheFingerprint([tensor], "version").matches([tensor])


def test_in_place_write_to_series_targets_invalidates_views():
    x, y = make_positive_data(5)
    test_x = torch.rand(2, 2)
    model = SeriesModel([x], [y], TransportLikelihood()).eval()
    original_mean = model(test_x, series=0).mean
    view = model._views[0]
    model(test_x, series=0)
    assert model._views[0] is view
    model.train_targets.mul_(2)
    assert_close(model(test_x, series=0).mean, 2 * original_mean)


def test_average_uses_changed_and_replaced_targets():
    x, y = make_positive_data(5)
    test_x = torch.rand(2, 2)
    draws = {"covar_module.raw_outputscale": torch.randn(2)}
    averaged = AveragedModel(Model(x, y, TransportLikelihood()), draws, torch.zeros(2).log_softmax(0))
    original_mean = averaged(test_x).mean
    averaged.model.train_targets.mul_(2)
    assert_close(averaged(test_x).mean, 2 * original_mean)
    averaged.model.set_train_data(targets=3 * y)
    assert_close(averaged(test_x).mean, 3 * original_mean)
