"""A descriptor for hyperparameters with GPyTorch's constraints and priors."""

import math
from dataclasses import replace
from functools import partial

import gpytorch
import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.priors import Prior
from torch import Tensor

from .default_prior import DefaultPrior, DefaultPriorEntries
from .upstream import get_buffer_store

Value = float | Tensor

# The magnitude of the raw value at a bound. It is finite, but softplus and sigmoid round to their limits.
_RAW_VALUE_AT_BOUND = 800.0


def mark_default_constraint(constraint: Interval, lower_bound: float) -> Interval:
    """Mark ``constraint`` as not given by the user, so that a fit may adjust its ``lower_bound``."""
    constraint.default_lower_bound = lower_bound
    return constraint


def is_default_constraint(constraint: Interval | None) -> bool:
    """Return whether ``constraint`` is marked as a default, and no other bound was assigned or loaded."""
    if constraint is None or not hasattr(constraint, "default_lower_bound"):
        return False
    return math.isclose(constraint.lower_bound.max().item(), constraint.default_lower_bound, rel_tol=1e-6)


class Hyperparameter(property):
    """Declares an attribute of shape ``batch x 1`` on a ``gpytorch.Module`` that has a ``batch_shape``.

    The attribute is read and assigned as its constrained value. A learned one is stored as the parameter
    ``raw_<name>``. A fixed one is stored as the buffer ``fixed_<name>``, in float64 so that a bound or a
    shift is exactly the number given. Assigning an invalid value raises ``ValueError``.

    Args:
        default: The value when the user gives none.
        above: An exclusive lower bound.
        at_least: An inclusive lower bound. Give at most one of ``above`` and ``at_least``.
        learned: Whether it is learned even if the user gives neither a prior nor a constraint.
        default_prior: The weak prior that ``fit`` and ``average`` use if the user gives no prior.

    Examples:
        >>> from gpytorch_transport.transports import Hyperparameter, Warp
        >>> class Scale(Warp):
        ...     factor = Hyperparameter(1.0, above=0)
        ...
        ...     def __init__(self, factor=None):
        ...         super().__init__()
        ...         self.register_hyperparameter("factor", factor, prior=None, constraint=None)
        ...
        ...     def to_latent_and_log_derivative(self, y):
        ...         return self.factor * y, self.factor.log()
        ...
        ...     def to_data(self, x):
        ...         return x / self.factor
        >>> warp = Scale(2.0)
        >>> [name for name, _ in warp.named_parameters()]
        ['raw_factor']
        >>> warp.factor = 3.0
        >>> round(warp.factor.item(), 3)
        3.0
    """

    def __init__(
        self,
        default: float,
        *,
        above: float | None = None,
        at_least: float | None = None,
        learned: bool = True,
        default_prior: DefaultPrior | None = None,
    ) -> None:
        super().__init__(self._get_value, self._set_value)
        self.default = default
        self.learned = learned
        self.default_prior = default_prior
        self.minimum = next((bound for bound in (above, at_least) if bound is not None), -math.inf)
        self._includes_minimum = at_least is not None

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        # The names of the module's parameter, buffer and constraint.
        self.parameter_name = f"raw_{name}"
        self.buffer_name = f"fixed_{name}"
        self._constraint_name = f"raw_{name}_constraint"

    def register(
        self, module: gpytorch.Module, value: Value | None, prior: Prior | None, constraint: Interval | None
    ) -> None:
        """Create the parameter or buffer that stores this hyperparameter. Call it in the constructor.

        Args:
            module: An instance of the class that declares this hyperparameter.
            value: A number, a tensor of the module's batch shape, or None for the default.
            prior: A prior on the constrained value, or None.
            constraint: A constraint, or None. If the lower bound is 0, the default is ``Positive``.

        Raises:
            ValueError: If ``value`` is invalid, or ``constraint`` allows values below the lower bound.
        """
        template = value if isinstance(value, Tensor) and value.is_floating_point() else torch.empty(0)
        zeros = template.new_zeros(*module.batch_shape, 1)
        if not (self.learned or prior is not None or constraint is not None):
            module.register_buffer(self.buffer_name, zeros.double())
            self._set_value(module, self.default if value is None else value)
            return
        if constraint is None and self.minimum == 0:
            constraint = mark_default_constraint(Positive(), 0.0)
        module.register_parameter(self.parameter_name, torch.nn.Parameter(zeros))
        if constraint is not None:
            if (constraint.lower_bound < self.minimum).any():
                raise ValueError(
                    f"{self.name}_constraint must not allow values below {self.minimum:g}: {constraint}."
                )
            module.register_constraint(self.parameter_name, constraint.to(zeros.device))
            # Without `value`, keep the constraint's initial value. If the constraint excludes the default,
            # keep the raw value 0, which is the midpoint of an interval.
            allows_default = (constraint.lower_bound < self.default) & (self.default < constraint.upper_bound)
            if value is None and (constraint.initial_value is not None or not allows_default.all()):
                value = self._get_value(module).detach()
        self._set_value(module, self.default if value is None else value)
        if prior is not None:
            getter = partial(_get_prior_target, self.name)
            setter = partial(_assign_prior_sample, self.name)
            module.register_prior(f"{self.name}_prior", prior, getter, setter)

    def _get_value(self, module: gpytorch.Module) -> Tensor:
        if self.buffer_name in get_buffer_store(module):
            return getattr(module, self.buffer_name)
        raw_value = getattr(module, self.parameter_name)
        constraint = getattr(module, self._constraint_name, None)
        return raw_value if constraint is None else constraint.transform(raw_value)

    def _set_value(self, module: gpytorch.Module, value: Value) -> None:
        is_fixed = self.buffer_name in get_buffer_store(module)
        stored = getattr(module, self.buffer_name if is_fixed else self.parameter_name)
        value = torch.as_tensor(value, dtype=torch.float64, device=stored.device)
        if value.dim() and value.shape == module.batch_shape:
            value = value.unsqueeze(-1)
        label = f"{type(module).__name__}'s {self.name}"
        self._check_value(value, label, module.batch_shape)
        if is_fixed:
            stored.copy_(value.detach())
            return
        constraint = getattr(module, self._constraint_name, None)
        if constraint is not None:
            if stored.dtype == torch.float32:
                value = value.to(constraint.lower_bound.dtype)
            if not constraint.check(value):
                raise ValueError(f"{label} must satisfy {constraint}, but got {value.squeeze().tolist()}.")
            value = constraint.inverse_transform(value)
            value = value.nan_to_num(posinf=_RAW_VALUE_AT_BOUND, neginf=-_RAW_VALUE_AT_BOUND)
        module.initialize(**{self.parameter_name: value.to(stored.dtype)})

    def _check_value(self, value: Tensor, label: str, batch_shape: torch.Size) -> None:
        """Raise unless ``value`` has shape ``... x 1``, is finite, and respects the lower bound."""
        if value.numel() > 1 and value.shape[-1] != 1:
            raise ValueError(
                f"{label} has shape {tuple(value.shape)}, but batch_shape is {tuple(batch_shape)}. "
                "Pass one number, or a tensor of the batch shape."
            )
        is_in_range = value >= self.minimum if self._includes_minimum else value > self.minimum
        if (value.isfinite() & is_in_range).all():
            return
        requirement = "finite"
        if self.minimum > -math.inf:
            relation = "at least" if self._includes_minimum else "above"
            requirement += f" and {relation} {self.minimum:g}"
        raise ValueError(f"{label} must be {requirement}, but got {value.squeeze().tolist()}.")


def find_declared_priors(module: torch.nn.Module) -> DefaultPriorEntries:
    """Yield the default prior of each :class:`Hyperparameter` that the class of ``module`` declares."""
    for cls in type(module).__mro__:
        for member in vars(cls).values():
            if not isinstance(member, Hyperparameter) or member.default_prior is None:
                continue
            prior = member.default_prior
            if not is_default_constraint(getattr(module, f"{member.parameter_name}_constraint", None)):
                prior = replace(prior, maximum=None)  # The user's constraint replaces the default maximum.
            yield module, member.parameter_name, prior


# The getter and the setter of a prior are module-level functions, so that a module can be pickled.
def _get_prior_target(name: str, module: gpytorch.Module) -> Tensor:
    return getattr(module, name)


def _assign_prior_sample(name: str, module: gpytorch.Module, value: Value) -> None:
    try:
        setattr(module, name, value)
    except ValueError as error:
        # BoTorch samples again if the message contains GPyTorch's phrase, from "out of bounds" onward.
        raise RuntimeError(
            f"A sample from the prior is out of bounds of its current constraints. {error}"
        ) from error
