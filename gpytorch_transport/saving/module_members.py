"""Access the parameters, buffers, submodules, priors and constraints that are registered on one module.

No function here recurses into submodules, or omits a member that is shared with another module.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple, Self

import gpytorch
from gpytorch.constraints import Interval
from torch import Tensor, nn

from .._core import upstream

#: The priors on a function of a kernel that the kernel's constructor registers, so that they can be saved.
BUILT_IN_PRIOR_NAMES = ("IndexKernelPrior",)


class PriorEntry(NamedTuple):
    """A prior as GPyTorch registers it.

    Attributes:
        prior: The prior.
        getter: A function of the module that returns the value to which the prior applies.
        setter: A function of the module and a value that sets that value, or None.
    """

    prior: nn.Module
    getter: Callable
    setter: Callable | None

    @classmethod
    def from_attribute(cls, prior: nn.Module, attribute: str, is_settable: bool) -> Self:
        """Create the entry of a prior on an attribute. Unlike GPyTorch's closures, it can be pickled."""
        setter = partial(_initialize_attribute, attribute) if is_settable else None
        return cls(prior, attrgetter(attribute), setter)

    @property
    def attribute(self) -> str | None:
        """The name of the attribute that ``getter`` returns, or None if it computes anything else."""
        try:
            result = self.getter(_AttributeProbe())
        except Exception:
            return None
        return result.name if isinstance(result, _AttributeName) else None


class _AttributeName:
    """The result of an attribute access on an ``_AttributeProbe``. It supports no operation."""

    def __init__(self, name: str) -> None:
        self.name = name


class _AttributeProbe:
    """A placeholder for a module, which reveals the attribute that a function reads."""

    def __getattr__(self, name: str) -> _AttributeName:
        return _AttributeName(name)


def _initialize_attribute(name: str, module: gpytorch.Module, value: Tensor) -> None:
    module.initialize(**{name: value})


def get_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by name."""
    return {name: value for name, value in upstream.get_parameter_store(module).items() if value is not None}


def get_persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the persistent buffers by name, including those that are None."""
    excluded = upstream.get_non_persistent_buffer_names(module)
    return {name: value for name, value in upstream.get_buffer_store(module).items() if name not in excluded}


def get_priors(module: nn.Module) -> dict[str, PriorEntry]:
    """Return the priors by name."""
    return {name: PriorEntry(*entry) for name, entry in upstream.get_direct_priors(module).items()}


def get_submodules(module: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules by name, except for priors and constraints."""
    excluded = upstream.get_direct_priors(module).keys() | upstream.get_direct_constraints(module).keys()
    if isinstance(module, Interval):
        # A constraint's transforms are saved as functions, although the default transform is a module.
        excluded |= set(upstream.CONSTRAINT_KEYWORDS.values())
    store = upstream.get_submodule_store(module)
    return {name: child for name, child in store.items() if child is not None and name not in excluded}


def replace_priors_and_constraints(
    module: nn.Module, priors: dict[str, PriorEntry], constraints: dict[str, nn.Module]
) -> None:
    """Replace all priors and constraints. Unlike ``register_constraint``, this changes no parameter value."""
    store = upstream.get_submodule_store(module)
    for name in [*upstream.get_direct_priors(module), *upstream.get_direct_constraints(module)]:
        del store[name]
    entries = {name: tuple(entry) for name, entry in priors.items()}
    upstream.set_direct_priors_and_constraints(module, entries, constraints)
    store.update(constraints | {name: entry.prior for name, entry in priors.items()})
