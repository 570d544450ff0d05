"""One record for each kernel class, from which the rest of the package reads the properties of a kernel.

To add a kernel, call :func:`register_traits` below its class, as ``cycle.py`` does. The traits of GPyTorch's
kernels are in ``upstream_traits.py``.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import Enum, auto

from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._core.default_prior import DefaultPrior, DefaultPriorEntries
from .blocks import BlockFunction, Tape
from .input_statistics import InputStatistics


class Composition(Enum):
    """How a composite kernel combines its operands."""

    #: ``outputscale * base_kernel``.
    SCALE = auto()
    #: The sum of ``kernels``.
    SUM = auto()
    #: The elementwise product of ``kernels``.
    PRODUCT = auto()


@dataclass(frozen=True, kw_only=True, slots=True)
class KernelTraits:
    """The properties of a kernel class. The defaults are valid for a kernel about which nothing is known.

    A subclass inherits every field except ``supports_blocks``, ``is_stationary`` and ``build_blocks``. These
    three state what ``forward`` computes, and a subclass may change that.

    A ``variance_exponent`` is the power of the latent variance that the kernel's amplitudes must supply. It
    is 1 for a model's only kernel, 0 inside a ``ScaleKernel``, and 1/2 for each of two scaled factors.

    Attributes:
        supports_blocks: Whether ``forward`` returns a tensor and computes each entry from its two points
            alone. For a composite kernel, whether it may be evaluated operand by operand.
        is_stationary: Whether each entry depends only on the difference of its two points, and not on the
            sign of that difference. For a composite kernel, whether that holds if it does for the operands.
        build_blocks: The closed form: a function of the kernel, a tape, and centered ``batch x d x n`` points
            in float64. Because of the centering, only a stationary kernel can have one. Without it, autograd
            differentiates the blocks.
        closed_form_applies: Whether ``build_blocks`` is valid for an instance. None means that it always is.
        is_evaluation_inherited: Whether a subclass that overrides neither ``forward`` nor ``__call__``
            inherits the first three fields too.
        composition: How the kernel combines other kernels, or None.
        is_lengthscale_distance: Whether ``lengthscale``, if the kernel has one, is a distance between inputs
            such that the kernel tends to a constant as it grows.
        compute_inverse_lengthscales: A function of the kernel that returns ``batch x 1 x d`` factors for the
            input columns. None means ``1 / lengthscale``.
        has_amplitude: Whether one of the kernel's own parameters scales its variance.
        multiplies_operands: Whether the kernel's variance is the product of those of its sub-kernels.
        find_priors: A function of the kernel, the statistics of its inputs and ``variance_exponent`` that
            yields default priors. None gives a prior for the lengthscale. Declare a constant prior on its
            ``Hyperparameter`` instead.
        find_index_priors: A function of the kernel and ``variance_exponent`` that yields the default priors
            that need no input statistics, and so also apply with integer inputs.
        adjust_outputscale_prior: A function of the kernel, the statistics of its inputs and the default prior
            of an enclosing ``ScaleKernel``, which returns the prior to use instead.
        compute_lengths: For the regressor's summary, a function of the kernel that returns its lengthscales
            and periods by label, as ``... x d`` tensors in input units. None gives the lengthscale.
        described_attributes: The names of the fixed options that the regressor's summary shows.
        needs_all_rows: Whether a call on a subset of the rows would change the module's state or lose the
            structure of its matrix.
        has_inducing_points: Whether the kernel is GPyTorch's low-rank approximation by inducing points.
        observes_derivatives: Whether the kernel's outputs are a function value and its derivatives.
        takes_indices: Whether the module accepts integer inputs.
        is_task_covariance: Whether the kernel is a covariance between tasks, which ``forward`` usually
            multiplies by another kernel.
    """

    supports_blocks: bool = False
    is_stationary: bool = False
    build_blocks: Callable[[Kernel, Tape, Tensor], BlockFunction] | None = None
    closed_form_applies: Callable[[Kernel], bool] | None = None
    is_evaluation_inherited: bool = False
    composition: Composition | None = None

    is_lengthscale_distance: bool = True
    compute_inverse_lengthscales: Callable[[Kernel], Tensor] | None = None

    has_amplitude: bool = False
    multiplies_operands: bool = False
    find_priors: Callable[[Kernel, InputStatistics, float], DefaultPriorEntries] | None = None
    find_index_priors: Callable[[Kernel, float], DefaultPriorEntries] | None = None
    adjust_outputscale_prior: Callable[[Kernel, InputStatistics, DefaultPrior], DefaultPrior] | None = None

    compute_lengths: Callable[[Kernel], dict[str, Tensor]] | None = None
    described_attributes: tuple[str, ...] = ()

    needs_all_rows: bool = False
    has_inducing_points: bool = False
    observes_derivatives: bool = False
    takes_indices: bool = False
    is_task_covariance: bool = False


_EVALUATION_FIELDS = ("supports_blocks", "is_stationary", "build_blocks")

_registered_traits: dict[type[nn.Module], KernelTraits] = {}
_resolved_traits: dict[type[nn.Module], KernelTraits] = {}


def register_traits(module_class: type[nn.Module], traits: KernelTraits) -> None:
    """Declare the traits of a class. Fields that keep their default are inherited from its base classes."""
    _registered_traits[module_class] = traits
    _resolved_traits.clear()


def get_traits(module: nn.Module) -> KernelTraits:
    """Look up the traits of a kernel, or of any other module. The result is cached by class."""
    try:
        return _resolved_traits[type(module)]
    except KeyError:
        traits = _resolve_traits(type(module))
        _resolved_traits[type(module)] = traits
        return traits


def _resolve_traits(module_class: type[nn.Module]) -> KernelTraits:
    """Merge the records of a class and its bases. The first in the method resolution order has priority."""
    values = {}
    for base in reversed(module_class.__mro__):
        traits = _registered_traits.get(base)
        if traits is None:
            continue
        has_same_evaluation = base is module_class or (
            traits.is_evaluation_inherited
            and module_class.forward is base.forward  # type: ignore[attr-defined]
            and module_class.__call__ is base.__call__
        )
        for field in fields(traits):
            value = getattr(traits, field.name)
            if value != field.default and (has_same_evaluation or field.name not in _EVALUATION_FIELDS):
                values[field.name] = value
    return KernelTraits(**values)


def has_distance_lengthscale(kernel: Kernel) -> bool:
    """Whether ``kernel`` has a lengthscale that is a distance between inputs."""
    return kernel.has_lengthscale and get_traits(kernel).is_lengthscale_distance


def needs_all_rows(module: nn.Module) -> bool:
    """Whether ``module`` or a submodule must be called on all rows at once."""
    return any(get_traits(submodule).needs_all_rows for submodule in module.modules())


def has_inducing_point_kernel(module: nn.Module) -> bool:
    """Whether ``module`` is or contains an ``InducingPointKernel``."""
    return any(get_traits(submodule).has_inducing_points for submodule in module.modules())


def observes_derivatives(module: nn.Module) -> bool:
    """Whether ``module`` is or contains a kernel whose outputs are a function value and its derivatives."""
    return any(get_traits(submodule).observes_derivatives for submodule in module.modules())


def takes_indices(module: nn.Module) -> bool:
    """Whether ``module`` or a submodule accepts integer inputs."""
    return any(get_traits(submodule).takes_indices for submodule in module.modules())
