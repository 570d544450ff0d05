"""Every private upstream name that the package accesses or overrides exists in the installed libraries.

The names are read from the source. A new name is either tested automatically, or fails a test that says what
to add.
"""

import ast
import importlib
import inspect
import pkgutil
from functools import cache
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch import constraints, kernels, likelihoods, priors
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator import to_linear_operator

import gpytorch_transport
from gpytorch_transport._core import upstream

PACKAGE_NAME = gpytorch_transport.__name__
PACKAGE_DIRECTORY = Path(gpytorch_transport.__file__).parent
ADAPTER_TREE = ast.parse(inspect.getsource(upstream))
UPSTREAM_PACKAGE_NAMES = {"botorch", "gpytorch", "linear_operator", "sklearn", "torch"}
# Overrides that the package also calls itself, and that have neither `typing.override` nor a `super()` call.
# `test_every_override_is_recognized` fails if one is missing.
UNDECLARED_OVERRIDE_NAMES = {
    *("_diagonal", "_getitem", "_matmul", "_preconditioner", "_size"),
    *("_extended_shape", "_revert_to_original_inputs", "_set_transformed_inputs"),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
def create_upstream_objects():
    """Create an example of each upstream type that the adapter handles, by the name of its variable there.

    Many private names are instance attributes, which a class does not have.
    """
    likelihood = likelihoods.GaussianLikelihood()
    model = gpytorch.models.ExactGP(None, None, likelihood)
    return {
        "torch": [torch],
        "tensor": [torch.zeros(1)],
        "module": [gpytorch.Module()],
        "shallow_copy": [torch.nn.Module()],
        "model": [model],
        "mll": [gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)],
        "likelihood": [likelihood, likelihoods.MultitaskGaussianLikelihood(2)],
        "latent": [MultitaskMultivariateNormal(torch.zeros(1, 2), torch.eye(2))],
        "operator": [to_linear_operator(torch.eye(2))],
    }


def find_attribute_accesses():
    """Find the variable and the name of each private attribute that the adapter accesses."""
    nodes = (node for node in ast.walk(ADAPTER_TREE) if isinstance(node, ast.Attribute))
    return sorted({(ast.unparse(node.value), node.attr) for node in nodes if is_private(node.attr)})


def find_quoted_names():
    """Find the private names in the adapter's string literals and keyword arguments."""
    names = set()
    for node in ast.walk(ADAPTER_TREE):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
        elif isinstance(node, ast.keyword) and node.arg is not None:
            names.add(node.arg)
    return sorted(name for name in names if name.isidentifier() and is_private(name))


def find_subclasses():
    """Find the package's classes that have an upstream base class."""
    for module_info in pkgutil.walk_packages([str(PACKAGE_DIRECTORY)], f"{PACKAGE_NAME}."):
        try:
            module = importlib.import_module(module_info.name)
        except ModuleNotFoundError as error:
            if error.name not in ("ax", "matplotlib"):  # These are optional dependencies.
                raise
            continue
        for member in list(vars(module).values()):
            if (
                inspect.isclass(member)
                and member.__module__ == module.__name__
                and get_upstream_bases(member)
            ):
                yield member


def get_upstream_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] in UPSTREAM_PACKAGE_NAMES]


@cache
def parse_package():
    return [ast.parse(path.read_text()) for path in PACKAGE_DIRECTORY.rglob("*.py")]


@cache
def find_referenced_names():
    """Find every name that the package reads, as an attribute, a variable or a string literal."""
    names = set()
    for node in (node for tree in parse_package() for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return names


def is_override(name, function):
    """Return whether a private method must override one of a base class.

    It must if it is declared with `typing.override` or calls its counterpart through `super()`. It also must
    if the package never refers to it, because then only an upstream library can call it.
    """
    if getattr(function, "__override__", False) or name in UNDECLARED_OVERRIDE_NAMES:
        return True
    if name not in find_referenced_names():
        return True
    return f"super().{name}(" in inspect.getsource(function)


def find_private_methods(cls):
    """Find the name and the function of each private method and property that `cls` itself defines."""
    for name, member in vars(cls).items():
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if is_private(name) and inspect.isfunction(function):
            yield name, function


def find_descendants(cls):
    """Find `cls` and its direct and indirect subclasses."""
    yield cls
    for subclass in cls.__subclasses__():
        yield from find_descendants(subclass)


def find_missing_overrides(cls):
    """Find the private overrides of `cls` that none of its base classes defines.

    A mixin may override a method that only its subclasses inherit, so their base classes count too.
    """
    related_classes = {base for subclass in find_descendants(cls) for base in subclass.__mro__}
    other_classes = {other for other in related_classes if not issubclass(other, cls)}
    return [
        name
        for name, function in find_private_methods(cls)
        if is_override(name, function) and not any(name in vars(other) for other in other_classes)
    ]


def test_names_are_found_in_the_adapter():
    assert ("tensor", "_version") in find_attribute_accesses()
    assert "_priors" in find_quoted_names()


@pytest.mark.parametrize(("variable", "name"), find_attribute_accesses())
def test_accessed_attribute_exists(variable, name):
    objects = create_upstream_objects()
    assert variable in objects, f"Add an example of `{variable}` to create_upstream_objects."
    for upstream_object in objects[variable]:
        assert hasattr(upstream_object, name)


@pytest.mark.parametrize("name", find_quoted_names())
def test_quoted_name_exists(name):
    objects = [
        likelihoods.GaussianLikelihood(),
        kernels.RBFKernel(),
        constraints.Positive(),
        priors.NormalPrior(0.0, 1.0, validate_args=True),
        priors.MultivariateNormalPrior(torch.zeros(2), torch.eye(2)),
    ]
    assert any(hasattr(upstream_object, name) for upstream_object in objects)


@pytest.mark.parametrize(
    ("upstream_object", "attributes_by_keyword"),
    [
        (kernels.RBFKernel(), upstream.KERNEL_KEYWORDS),
        (constraints.Positive(), upstream.CONSTRAINT_KEYWORDS),
        (priors.NormalPrior(0.0, 1.0, validate_args=True), upstream.PRIOR_KEYWORDS),
        (priors.MultivariateNormalPrior(torch.zeros(2), torch.eye(2)), upstream.MULTIVARIATE_PRIOR_KEYWORDS),
    ],
    ids=["kernel", "constraint", "prior", "multivariate_prior"],
)
def test_attributes_of_constructor_keywords_exist(upstream_object, attributes_by_keyword):
    for attribute in attributes_by_keyword.values():
        assert hasattr(upstream_object, attribute)


@pytest.mark.parametrize("node_name", upstream.FIRST_ORDER_NODE_NAMES)
def test_autograd_function_exists(node_name):
    assert issubclass(
        getattr(gpytorch.functions, node_name.removesuffix("Backward")), torch.autograd.Function
    )


def test_overridden_private_methods_exist():
    classes = list(find_subclasses())
    assert gpytorch_transport.TransportExactGP in classes
    missing_names = [f"{cls.__name__}.{name}" for cls in classes for name in find_missing_overrides(cls)]
    assert missing_names == []


def test_every_override_is_recognized():
    unrecognized_names = [
        f"{cls.__name__}.{name}"
        for cls in find_subclasses()
        for name, function in find_private_methods(cls)
        if any(name in vars(base) for base in get_upstream_bases(cls)) and not is_override(name, function)
    ]
    assert unrecognized_names == [], "Decorate these methods with typing.override."


def test_override_of_a_removed_method_is_detected():
    class Subclass(gpytorch.Module):
        def _clear_cache(self):
            super()._clear_cache()

        def _removed_upstream_hook(self):
            pass

    assert find_missing_overrides(Subclass) == ["_removed_upstream_hook"]
