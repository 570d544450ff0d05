"""The installed BoTorch has every private name that `bo/upstream.py` lists."""

import inspect
from operator import attrgetter

import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement, qNoisyExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from botorch.models.transforms import input as input_transforms
from botorch.models.transforms import outcome as outcome_transforms
from botorch.posteriors import TransformedPosterior
from gpytorch.likelihoods import GaussianLikelihood
from support.bo_helpers import make_skewed_data, make_sobol_sampler

from gpytorch_transport.bo import SingleTaskTransportGP, TransportModelList, TransportPosterior, upstream
from gpytorch_transport.bo.acquisition.gaussian_adapter import GaussianAdapter
from gpytorch_transport.bo.acquisition.matching import MatchedPosterior
from gpytorch_transport.bo.outcomes import OutcomeTransformAdapter
from gpytorch_transport.bo.posterior_transforms import LinearPosterior
from gpytorch_transport.bo.sampler import SeedOffsetSampler

pytestmark = pytest.mark.botorch_settings

BOTORCH_SUBCLASSES = [
    GaussianAdapter,
    LinearPosterior,
    MatchedPosterior,
    OutcomeTransformAdapter,
    SeedOffsetSampler,
    SingleTaskTransportGP,
    TransportModelList,
    TransportPosterior,
]


def build_model():
    return SingleTaskGP(*make_skewed_data(m=2))


def build_posterior():
    return build_model().posterior(torch.rand(3, 2))


INSTANCE_BUILDERS = {
    "BatchedMultiOutputGPyTorchModel": build_model,
    "GPyTorchPosterior": build_posterior,
    "Model": build_model,
    "NormalMCSampler": lambda: make_sobol_sampler(2),
    "TransformedPosterior": lambda: TransformedPosterior(build_posterior(), torch.exp),
}
STORED_ATTRIBUTE_BUILDERS = {
    "OUTCOME_KEYWORDS": outcome_transforms.Log,
    "STANDARDIZE_KEYWORDS": lambda: outcome_transforms.Standardize(1),
    "AFFINE_KEYWORDS": lambda: input_transforms.Normalize(2),
    "WARP_KEYWORDS": lambda: input_transforms.Warp(2, [0]),
    "APPEND_KEYWORDS": lambda: input_transforms.AppendFeatures(f=torch.exp),
    "MODEL_STATE": build_model,
    "BATCHED_MODEL_STATE": build_model,
    # BoTorch sets one of these attributes only if a likelihood is passed.
    "SINGLE_TASK_STATE": lambda: SingleTaskGP(*make_skewed_data(), likelihood=GaussianLikelihood()),
    "AFFINE_STATE": lambda: input_transforms.Normalize(2),
}


def find_private_methods(cls, package):
    """Return the private methods that `cls` or its base classes define in `package`."""
    return {
        name
        for base in cls.__mro__
        if base.__module__.startswith(package)
        for name, value in vars(base).items()
        if name.startswith("_") and not name.startswith("__") and inspect.isfunction(value)
    }


@pytest.mark.parametrize("class_name", upstream.INHERITED_MEMBERS)
def test_inherited_members_exist(class_name):
    instance = INSTANCE_BUILDERS[class_name]()
    assert [name for name in upstream.INHERITED_MEMBERS[class_name] if not hasattr(instance, name)] == []


def test_listed_methods_are_exactly_the_overrides_of_private_botorch_methods():
    overrides = set()
    for cls in BOTORCH_SUBCLASSES:
        overrides |= find_private_methods(cls, "gpytorch_transport.bo") & find_private_methods(cls, "botorch")
    assert overrides == {name for names in upstream.OVERRIDDEN_METHODS.values() for name in names}


@pytest.mark.parametrize("name", upstream.OVERRIDDEN_METHODS["Model"])
def test_surrogate_overrides_precede_botorch_in_the_method_resolution_order(name):
    assert getattr(SingleTaskTransportGP, name) is not getattr(BatchedMultiOutputGPyTorchModel, name)


@pytest.mark.parametrize(
    "table_name", [name for name in vars(upstream) if name.endswith(("_KEYWORDS", "_STATE"))]
)
def test_stored_attributes_exist(table_name):
    instance = STORED_ATTRIBUTE_BUILDERS[table_name]()
    for path in getattr(upstream, table_name).values():
        attrgetter(path)(instance)


@pytest.mark.parametrize("cls", [qLogNoisyExpectedImprovement, qNoisyExpectedImprovement])
def test_noisy_sampling_method_exists(cls):
    assert list(inspect.signature(getattr(cls, upstream.NOISY_SAMPLING_METHOD)).parameters) == ["self", "X"]


def test_private_functions_and_accessors_work_with_botorch_objects():
    assert "mll" in inspect.signature(upstream.fit_with_retries).parameters
    assert upstream.log_normal_improvement(torch.zeros(1)).exp().item() == pytest.approx(0.398942)
    assert upstream.get_sample_shape(build_posterior()) == (3, 2)
    assert upstream.get_original_train_inputs(build_model()) is None
    assert upstream.is_linear_transform(outcome_transforms.Standardize(1))
    assert not upstream.is_linear_transform(outcome_transforms.Log())
    assert upstream.transforms_all_outputs(outcome_transforms.Log())
    assert not upstream.transforms_all_outputs(outcome_transforms.Log(outputs=[0]))
