"""Call the adapters when a BoTorch or GPyTorch object receives a transport surrogate.

BoTorch has no extension point for this, so it uses torch's global hook on the registration of submodules.
The first surrogate installs the hook for the whole process. It changes no module that holds no surrogate.
"""

from functools import cache

from botorch.acquisition import AcquisitionFunction
from botorch.models import ModelList
from gpytorch.mlls import MarginalLogLikelihood
from torch import nn

from ..base import SurrogateBase, contains_surrogate
from ..likelihoods import adapt_marginal_likelihood
from ..model_list import adapt_model_list
from .adapter import adapt_to_submodule


@cache
def install_hook() -> None:
    """Install the registration hook. Only the first call has an effect."""
    nn.modules.module.register_module_module_registration_hook(_dispatch_registration)  # type: ignore[arg-type]


def _dispatch_registration(parent: nn.Module, name: str, submodule: nn.Module | None) -> nn.Module | None:
    """Call the adapter for the class of ``parent``, before torch stores ``submodule`` under ``name``.

    Returns:
        The module to store in place of ``submodule``, or None to store ``submodule`` itself.
    """
    if isinstance(parent, AcquisitionFunction):
        return adapt_to_submodule(parent, name, submodule)
    if isinstance(parent, ModelList):
        if (
            name == "models"
            and isinstance(submodule, nn.ModuleList)
            and any(map(contains_surrogate, submodule))
        ):
            adapt_model_list(parent)
    elif isinstance(parent, MarginalLogLikelihood) and isinstance(submodule, SurrogateBase):
        adapt_marginal_likelihood(parent, submodule.likelihood)
    return None
