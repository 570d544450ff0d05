"""`adapt_acquisition`, and the scope of the registration hook."""

import copy

import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    UpperConfidenceBound,
    qLogNoisyExpectedImprovement,
    qNegIntegratedPosteriorVariance,
    qSimpleRegret,
    qUpperConfidenceBound,
)
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.risk_measures import Expectation
from botorch.exceptions import UnsupportedError
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms.input import InputPerturbation
from support.bo_helpers import make_skewed_data, make_sobol_sampler, make_surrogate
from support.helpers import assert_close

from gpytorch_transport.bo import TransportModelList, adapt_acquisition

pytestmark = pytest.mark.botorch_settings

ACQUISITION_BUILDERS = {
    "analytic": lambda: LogExpectedImprovement(make_surrogate(), -2.0),
    "transformed": lambda: UpperConfidenceBound(
        make_surrogate(), 4.0, ScalarizedPosteriorTransform(-torch.ones(1))
    ),
    "monte_carlo_bound": lambda: qUpperConfidenceBound(make_surrogate(), 4.0, make_sobol_sampler(8)),
    "noisy": lambda: qLogNoisyExpectedImprovement(make_surrogate(), torch.rand(3, 2), make_sobol_sampler(8)),
    "one_to_many": lambda: qLogNoisyExpectedImprovement(
        make_surrogate(input_transform=InputPerturbation(0.05 * torch.randn(2, 2))),
        torch.rand(3, 2),
        make_sobol_sampler(8),
        Expectation(n_w=2),
        prune_baseline=False,
    ),
    "list": lambda: qSimpleRegret(
        ModelListGP(make_surrogate(), make_surrogate()),
        make_sobol_sampler(8),
        posterior_transform=ScalarizedPosteriorTransform(torch.ones(2)),
    ),
}


def build_botorch_list():
    return ModelListGP(SingleTaskGP(*make_skewed_data()))


def count_forward_hooks(acquisition):
    return len(acquisition._forward_pre_hooks) + len(acquisition._forward_hooks)


@pytest.mark.parametrize("is_copy", [False, True], ids=["original", "copy"])
@pytest.mark.parametrize("name", ACQUISITION_BUILDERS)
def test_adapt_acquisition_is_idempotent(name, is_copy):
    acquisition = ACQUISITION_BUILDERS[name]()
    if is_copy:
        acquisition = copy.deepcopy(acquisition)
    points = torch.rand(3, 1, 2)
    expected_values = acquisition(points)
    expected_modules = list(acquisition.modules())
    expected_hook_count = count_forward_hooks(acquisition)
    for _ in range(2):
        adapt_acquisition(acquisition)
        assert list(acquisition.modules()) == expected_modules
        assert count_forward_hooks(acquisition) == expected_hook_count
        assert torch.equal(acquisition(points), expected_values)


@pytest.mark.parametrize("is_monte_carlo", [False, True], ids=["analytic", "monte_carlo"])
def test_adapt_acquisition_matches_the_hook_for_an_inserted_surrogate(is_monte_carlo):
    def build_acquisition(model):
        if is_monte_carlo:
            return qUpperConfidenceBound(model, 4.0, make_sobol_sampler(8))
        return UpperConfidenceBound(model, 4.0)

    surrogate = make_surrogate()
    acquisition = build_acquisition(build_botorch_list())
    acquisition.model.models[0] = surrogate
    adapt_acquisition(acquisition)
    assert isinstance(acquisition.model, TransportModelList) == is_monte_carlo
    points = torch.rand(3, 1, 2)
    assert_close(acquisition(points), build_acquisition(ModelListGP(surrogate))(points))


def test_adapt_acquisition_raises_for_an_unsupported_class():
    acquisition = qNegIntegratedPosteriorVariance(build_botorch_list(), torch.rand(3, 2))
    acquisition.model.models[0] = make_surrogate()
    with pytest.raises(UnsupportedError, match="holds only for a Gaussian posterior"):
        adapt_acquisition(acquisition)


def test_adapt_acquisition_raises_for_another_type():
    with pytest.raises(TypeError, match="but got SingleTaskTransportGP"):
        adapt_acquisition(make_surrogate())


def test_adapt_acquisition_does_not_change_an_acquisition_without_a_surrogate():
    acquisition = UpperConfidenceBound(build_botorch_list(), 4.0)
    adapt_acquisition(acquisition)
    assert acquisition.posterior_transform is None
    assert "posterior" not in vars(acquisition.model)


def test_hook_does_not_change_a_torch_module_that_holds_a_surrogate():
    surrogate = make_surrogate()
    parent = torch.nn.Module()
    expected_attributes = set(vars(parent))
    parent.model = surrogate
    parent.models = torch.nn.ModuleList([surrogate])
    assert set(vars(parent)) == expected_attributes
    assert dict(parent.named_children()) == {"model": surrogate, "models": parent.models}


def test_monte_carlo_acquisition_ignores_the_adapter_of_an_analytic_one():
    model = make_surrogate()
    transform = UpperConfidenceBound(model, 4.0).posterior_transform
    points = torch.rand(3, 1, 2)
    expected = qSimpleRegret(model, make_sobol_sampler(8))(points)
    assert torch.equal(
        qSimpleRegret(model, make_sobol_sampler(8), posterior_transform=transform)(points), expected
    )
