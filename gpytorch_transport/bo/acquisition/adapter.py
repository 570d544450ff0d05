"""Adapt an acquisition function, which may assume a Gaussian posterior, to a transport surrogate."""

from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.cached_cholesky import CachedCholeskyMCSamplerMixin
from botorch.acquisition.objective import PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models import ModelList, ModelListGP
from botorch.models.model import Model
from botorch.sampling import MCSampler
from botorch.sampling.normal import NormalMCSampler
from torch import nn

from ..._core.upstream import get_submodule_store
from ..base import contains_surrogate
from ..model_list import TransportModelList, adapt_model_list
from .baseline import register_baseline_hooks, support_one_to_many_transform
from .gaussian_adapter import ADAPTED_CLASSES, GaussianAdapter

_ENTROPY_SEARCH_ALTERNATIVES = (
    "qKnowledgeGradient, qLogNoisyExpectedImprovement or qLogNoisyExpectedHypervolumeImprovement"
)
# The acquisition classes whose derivation is valid for Gaussian posteriors only, and their alternatives. They
# are listed by name, because importing them would add 20% to the import time of the surrogate.
_UNSUPPORTED_CLASS_ALTERNATIVES = {
    "MaxValueBase": _ENTROPY_SEARCH_ALTERNATIVES,
    "qJointEntropySearch": _ENTROPY_SEARCH_ALTERNATIVES,
    "LowerBoundMultiObjectiveEntropySearch": _ENTROPY_SEARCH_ALTERNATIVES,
    "qMultiObjectivePredictiveEntropySearch": _ENTROPY_SEARCH_ALTERNATIVES,
    "ExpectedHypervolumeImprovement": "qLogExpectedHypervolumeImprovement",
    "qAnalyticProbabilityOfImprovement": "qProbabilityOfImprovement",
    "qNegIntegratedPosteriorVariance": "PosteriorStandardDeviation",
    "PairwiseBayesianActiveLearningByDisagreement": "qExpectedUtilityOfBestOption",
    "AnalyticExpectedUtilityOfBestOption": "qExpectedUtilityOfBestOption",
}


def adapt_acquisition(acquisition: AcquisitionFunction) -> None:
    """Modify an acquisition function in place, so that it is correct for a transport surrogate.

    The same steps run automatically when a surrogate is assigned to ``acquisition.model``, as in a
    constructor. Call this function if the surrogate arrives in another way, for example by insertion into a
    model list that ``acquisition`` already holds. It is idempotent, and it does nothing if the model contains
    no transport surrogate.

    - An analytic class, or ``qUpperConfidenceBound``, gets a ``posterior_transform`` that wraps its own one,
      and that supplies the Gaussian for which its formula gives the exact value.
    - A BoTorch model list gets a ``posterior`` method that supports transport posteriors. With an explicit
      normal sampler, a ``ModelListGP`` is replaced by a :class:`TransportModelList` of the same models.
    - A noisy expected improvement evaluates its baseline once for all candidates.

    Args:
        acquisition: A BoTorch acquisition function.

    Raises:
        TypeError: If ``acquisition`` is not an ``AcquisitionFunction``.
        botorch.exceptions.UnsupportedError: If its class is valid for Gaussian posteriors only.

    Examples:
        >>> import torch
        >>> from botorch.acquisition import UpperConfidenceBound
        >>> from botorch.models import ModelListGP, SingleTaskGP
        >>> from gpytorch_transport.bo import SingleTaskTransportGP, adapt_acquisition
        >>> train_X = torch.linspace(0, 1, 8, dtype=torch.float64).unsqueeze(-1)
        >>> train_Y = torch.exp(3 * train_X)
        >>> acquisition = UpperConfidenceBound(ModelListGP(SingleTaskGP(train_X, train_Y)), beta=4.0)
        >>> acquisition.model.models[0] = SingleTaskTransportGP(train_X, train_Y)
        >>> adapt_acquisition(acquisition)
        >>> acquisition(train_X[:1]).shape
        torch.Size([1])
    """
    if not isinstance(acquisition, AcquisitionFunction):
        raise TypeError(f"acquisition must be an AcquisitionFunction, but got {type(acquisition).__name__}.")
    model = getattr(acquisition, "model", None)
    if not contains_surrogate(model):
        return
    _adapt_to_model(acquisition, model)
    _adapt_to_sampler(acquisition, getattr(acquisition, "sampler", None))
    transform = getattr(acquisition, "posterior_transform", None)
    if isinstance(transform, GaussianAdapter) and transform.acquisition is not acquisition:
        acquisition.posterior_transform = _adapt_posterior_transform(acquisition, transform)


def adapt_to_submodule(
    acquisition: AcquisitionFunction, name: str, submodule: nn.Module | None
) -> nn.Module | None:
    """Run the step of :func:`adapt_acquisition` for one submodule that is about to be assigned.

    A constructor assigns the model, the sampler and the posterior transform one at a time, and may evaluate
    the posterior before it returns. Each step therefore runs as soon as its submodule is known.

    Args:
        acquisition: An acquisition function, whose constructor may still be running.
        name: The name of the attribute.
        submodule: Its new value.

    Returns:
        The module to assign in place of ``submodule``, or None to assign ``submodule`` itself.
    """
    if name == "model":
        if contains_surrogate(submodule):
            _adapt_to_model(acquisition, submodule)
    elif contains_surrogate(get_submodule_store(acquisition).get("model")):
        if name == "sampler":
            _adapt_to_sampler(acquisition, submodule)
        elif name == "posterior_transform":
            return _adapt_posterior_transform(acquisition, submodule)
    return None


def _require_supported_class(acquisition_class: type) -> None:
    """Raise ``UnsupportedError`` if the class, or a base class, is valid for Gaussian posteriors only."""
    for base in acquisition_class.__mro__:
        if base.__module__.startswith("botorch.") and base.__name__ in _UNSUPPORTED_CLASS_ALTERNATIVES:
            raise UnsupportedError(
                f"{acquisition_class.__name__} holds only for a Gaussian posterior, and the posterior of a "
                f"transport surrogate is not Gaussian. Use {_UNSUPPORTED_CLASS_ALTERNATIVES[base.__name__]}."
            )


def _adapt_to_model(acquisition: AcquisitionFunction, model: Model) -> None:
    """Adapt ``acquisition`` to a model that contains a surrogate, and that may not be assigned yet."""
    _require_supported_class(type(acquisition))
    if isinstance(model, ModelList):
        # Surrogates may have been inserted after the list was constructed.
        adapt_model_list(model)
    if isinstance(acquisition, CachedCholeskyMCSamplerMixin):
        register_baseline_hooks(acquisition)
        if any(getattr(module, "is_one_to_many", False) for module in model.modules()):
            support_one_to_many_transform(acquisition)
    transform = getattr(acquisition, "posterior_transform", None)
    if isinstance(acquisition, ADAPTED_CLASSES) and not isinstance(transform, GaussianAdapter):
        acquisition.posterior_transform = GaussianAdapter(acquisition, transform)


def _adapt_to_sampler(acquisition: AcquisitionFunction, sampler: MCSampler | None) -> None:
    """Replace a ``ModelListGP`` by a list with one joint posterior, if ``sampler`` requires one."""
    if type(acquisition.model) is ModelListGP and isinstance(sampler, NormalMCSampler):
        get_submodule_store(acquisition)["model"] = TransportModelList(*acquisition.model.models)


def _adapt_posterior_transform(
    acquisition: AcquisitionFunction, transform: PosteriorTransform | None
) -> PosteriorTransform | None:
    """Return the posterior transform that ``acquisition`` must use in place of ``transform``."""
    if isinstance(transform, GaussianAdapter):
        # An adapter is specific to one acquisition function, and this one may belong to another. The hook
        # cannot replace it by None, so a new adapter stands in. That has no effect for other classes.
        if transform.transform is None:
            return GaussianAdapter(acquisition, None)
        transform = transform.transform
    if isinstance(acquisition, ADAPTED_CLASSES):
        return GaussianAdapter(acquisition, transform)
    return transform
