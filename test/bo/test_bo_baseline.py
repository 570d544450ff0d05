"""Sharing the baseline between candidates gives the same results as evaluating it for each candidate."""

import copy

import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.models import ModelListGP
from botorch.models.transforms import Standardize
from support.helpers import assert_close, make_positive_data

from gpytorch_transport.bo import SingleTaskTransportGP, baseline
from gpytorch_transport.transports import BoxCox, StudentT

pytestmark = pytest.mark.botorch_settings


def build_single_output_acquisition(x, y, **options):
    return qLogNoisyExpectedImprovement(
        SingleTaskTransportGP(x, y[:, :1], **options), x, prune_baseline=False
    )


def build_multi_output_acquisition(model, x):
    return qLogNoisyExpectedHypervolumeImprovement(model, [0.0, 0.0], x[:5])


CASES = {
    "default": build_single_output_acquisition,
    "copula": lambda x, y: build_single_output_acquisition(x, y, warp=BoxCox(), copula=StudentT()),
    "transform": lambda x, y: build_single_output_acquisition(x, y, outcome_transform=Standardize(1)),
    "outputs": lambda x, y: build_multi_output_acquisition(SingleTaskTransportGP(x, y), x),
    "list": lambda x, y: build_multi_output_acquisition(
        ModelListGP(*(SingleTaskTransportGP(x, column) for column in y.split(1, -1))), x
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_sharing_the_baseline_preserves_values_and_gradients(case, monkeypatch):
    x, y = make_positive_data(9)
    acquisition = copy.deepcopy(CASES[case](x / 2, torch.stack([y, y.flip(0)], -1)))
    points = torch.rand(3, 2, 2, requires_grad=True)
    results = []
    find_shared_rows = baseline.find_shared_rows

    def record_shared_rows(*args, **kwargs):
        results.append(find_shared_rows(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(baseline, "find_shared_rows", record_shared_rows)
    shared_values = acquisition(points)
    assert len(results) > 1
    assert all(rows is not None for rows in results)
    results.clear()
    unshared_values = acquisition.forward(points)  # This bypasses the forward hooks.
    assert all(rows is None for rows in results)
    assert_close(shared_values, unshared_values, 1e-7)
    assert_close(
        *(torch.autograd.grad(value.sum(), points) for value in (shared_values, unshared_values)), 1e-6
    )


def test_equal_rows_keep_their_own_gradients_after_an_acquisition_has_failed():
    x, y = make_positive_data(9)
    acquisition = build_single_output_acquisition(x / 2, y.unsqueeze(-1))
    with pytest.raises(RuntimeError):
        acquisition(torch.rand(3, 1, 5))
    points = torch.rand(10, 2).repeat(2, 1, 1).requires_grad_()
    (gradient,) = torch.autograd.grad(acquisition.model.posterior(points).median.sum(), points)
    assert_close(gradient[0], gradient[1])
