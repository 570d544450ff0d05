"""The adapter for every private name of torch, GPyTorch and LinearOperator that the package accesses.

Private methods that a subclass overrides stay in that subclass. ``test/upstream/test_private_names.py``
checks that both kinds of name exist in the installed libraries.
"""

import copy
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import Likelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import InducingPointKernelAddedLossTerm
from gpytorch.models import ExactGP
from linear_operator import LinearOperator, to_linear_operator


def get_noise_covariance(
    likelihood: Likelihood, shape: torch.Size, *params: Any, **kwargs: Any
) -> LinearOperator:
    """Return the noise covariance that the Gaussian base class of ``likelihood`` adds at this mean shape."""
    if isinstance(likelihood, MultitaskGaussianLikelihood):
        return likelihood._shaped_noise_covar(shape)
    return likelihood._shaped_noise_covar(shape, *params, **kwargs)


def interleave_tasks(latent: MultivariateNormal) -> MultivariateNormal:
    """Return ``latent`` with its covariance in the order of ``mean.flatten(-2)``, if it has tasks."""
    if not isinstance(latent, MultitaskMultivariateNormal) or latent._interleaved:
        return latent
    row_count, task_count = latent.event_shape
    indices = torch.arange(row_count * task_count, device=latent.loc.device)
    order = indices.view(task_count, row_count).mT.flatten()
    matrix = latent.covariance_matrix[..., order, :][..., order]
    return MultitaskMultivariateNormal(latent.mean, to_linear_operator(matrix))


def get_train_prior(model: ExactGP, inputs: list[torch.Tensor], **kwargs: Any) -> MultivariateNormal:
    """Evaluate the latent prior at the training inputs, through the hook that users may override."""
    return interleave_tasks(model._get_train_prior_distribution(inputs, **kwargs))


def get_test_prior(model: ExactGP, inputs: Sequence[torch.Tensor], kwargs: dict) -> tuple:
    """Evaluate the test prior's mean, covariance blocks and shapes, through the overridable hook."""
    return model._get_test_prior_mean_and_covariances(
        train_inputs=list(model.train_inputs), test_inputs=list(inputs), **kwargs
    )


def clear_caches(model: torch.nn.Module) -> None:
    """Clear the caches that ``model`` and its kernels filled in eval mode."""
    for module in model.modules():
        if isinstance(module, gpytorch.Module):
            module._clear_cache()


def add_priors_and_loss_terms(mll: gpytorch.Module, value: torch.Tensor, params: tuple) -> torch.Tensor:
    """Add the log priors and the added loss terms to ``value``, as ``ExactMarginalLogLikelihood`` does."""
    return mll._add_other_terms(value, params)


def replace_penalty_noise(
    term: InducingPointKernelAddedLossTerm, noise: LinearOperator
) -> InducingPointKernelAddedLossTerm:
    """Return a copy of an inducing-point penalty that divides by ``noise``."""
    term = copy.copy(term)
    term.likelihood = SimpleNamespace(_shaped_noise_covar=lambda *_: noise)
    return term


def get_operands(operator: LinearOperator) -> list[LinearOperator]:
    """Return the operators from which ``operator`` is composed."""
    return [argument for argument in operator._args if isinstance(argument, LinearOperator)]


#: The autograd nodes of the functions in ``gpytorch.functions`` that have no second derivative.
FIRST_ORDER_NODE_NAMES = ("RBFCovarianceBackward", "MaternCovarianceBackward")


def has_first_derivative_only(tensor: torch.Tensor) -> bool:
    """Return whether second derivatives of ``tensor`` would be wrong.

    The backward passes of GPyTorch's RBF and Matern functions treat their derivatives as constants.
    """
    pending_nodes = [tensor.grad_fn]
    visited_nodes = set()
    while pending_nodes:
        node = pending_nodes.pop()
        if node is None or node in visited_nodes:
            continue
        if node.name() in FIRST_ORDER_NODE_NAMES:
            return True
        visited_nodes.add(node)
        pending_nodes.extend(parent for parent, _ in node.next_functions)
    return False


# The float objects of GPyTorch's defaults. An equal number that a user passes is a different object.
_DEFAULT_MIN_VARIANCES = [
    gpytorch.settings.min_variance.value(dtype) for dtype in (torch.float32, torch.float64)
]


def is_min_variance_set(dtype: torch.dtype) -> bool:
    """Return whether the user has set ``gpytorch.settings.min_variance``, even to its default value."""
    value = gpytorch.settings.min_variance.value(dtype)
    return all(value is not default for default in _DEFAULT_MIN_VARIANCES)


#: Torch's sampling functions that take a ``generator``. ``torch.distributions`` calls the private ones.
SAMPLING_FUNCTIONS = frozenset(
    [
        *(torch.rand, torch.randn, torch.randint, torch.randperm),
        *(torch.rand_like, torch.randn_like, torch.randint_like),
        *(torch.bernoulli, torch.multinomial, torch.normal, torch.poisson),
        *(torch._sample_dirichlet, torch._standard_gamma),
        *(torch.Tensor.bernoulli_, torch.Tensor.exponential_, torch.Tensor.normal_, torch.Tensor.uniform_),
        *(torch.Tensor.bernoulli, torch.Tensor.cauchy_, torch.Tensor.multinomial, torch.Tensor.random_),
    ]
)

#: Messages of numerical failures without an exception class, from ``torch.distributions`` and from CG.
NUMERICAL_ERROR_PREFIXES = ("Expected value argument", "Expected parameter", "NaNs encountered")

#: The attributes that torch and GPyTorch create in every module.
MODULE_ATTRIBUTES = frozenset(vars(gpytorch.Module()))

#: The attributes in which a module stores its parameters, buffers and submodules.
MODULE_STORE_NAMES = ("_parameters", "_buffers", "_modules")

#: Keyword arguments of constructors, and the attributes that store them.
KERNEL_KEYWORDS = {"batch_shape": "_batch_shape"}
CONSTRAINT_KEYWORDS = {"transform": "_transform", "inv_transform": "_inv_transform"}
PRIOR_KEYWORDS = {"validate_args": "_validate_args", "transform": "_transform"}
MULTIVARIATE_PRIOR_KEYWORDS = {"scale_tril": "_unbroadcasted_scale_tril"}


def get_direct_priors(module: torch.nn.Module) -> dict[str, tuple]:
    """Return the ``(prior, getter, setter)`` tuples by name, without those of submodules."""
    return vars(module).get("_priors", {})


def get_direct_constraints(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the constraints by name, without those of submodules."""
    return vars(module).get("_constraints", {})


def set_direct_priors_and_constraints(module: torch.nn.Module, priors: dict, constraints: dict) -> None:
    """Replace the direct priors and constraints, if ``module`` is a ``gpytorch.Module``."""
    if "_priors" in vars(module):
        vars(module).update(_priors=priors, _constraints=constraints)


def get_parameter_store(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dictionary of the direct parameters. Writing to it bypasses torch's type check."""
    return module._parameters


def get_buffer_store(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dictionary of the direct buffers, including those that are None."""
    return module._buffers


def get_submodule_store(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dictionary of the direct submodules. Writing to it runs no registration hook."""
    return module._modules


def get_direct_tensors(modules: Iterable[torch.nn.Module]) -> list[torch.Tensor]:
    """Return the direct parameters and buffers of each module. For speed, duplicates are not removed."""
    stores = (store for module in modules for store in (module._parameters, module._buffers))
    return [tensor for store in stores for tensor in store.values() if tensor is not None]


def get_tensor_versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Return the counters that in-place operations increment. An inference tensor has none, and gives 0."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def get_non_persistent_buffer_names(module: torch.nn.Module) -> set[str]:
    """Return the names of the direct buffers that a ``state_dict`` omits."""
    return module._non_persistent_buffers_set


def replace_submodule(shallow_copy: torch.nn.Module, name: str, submodule: torch.nn.Module) -> None:
    """Replace a submodule in a ``copy.copy`` of a module, and not in the original."""
    shallow_copy._modules = shallow_copy._modules | {name: submodule}


def get_preconditioner(operator: LinearOperator) -> tuple:
    """Return the preconditioner of ``operator``, as a closure, a matrix and a log determinant."""
    return operator._preconditioner()


def index_operator(operator: LinearOperator, *indices: Any) -> LinearOperator:
    """Index ``operator`` by normalized row, column and batch indices, in that order."""
    return operator._getitem(*indices)
