"""The elliptical copula with an arbitrary distribution of its variance multiplier."""

import copy
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from ..._core.modules import map_tensors
from .copula import EllipticalCopula
from .mixing import Mixing
from .multiplier_prior import ALL_MOMENTS_TAIL_INDEX, MultiplierPrior
from .quadrature_mixing import QuadratureMixing


class ScaleMixture(EllipticalCopula):
    """The elliptical copula whose variance multiplier ``v`` has a given distribution.

    It has no ``batch_shape`` argument: the batch shape is that of the distribution.

    Args:
        mixing: A ``torch.distributions`` distribution on the positive numbers, or a module that returns one
            when called without arguments. The parameters of a module are learned. The distribution needs only
            ``log_prob`` and ``support``. The density of ``log v`` must be unimodal, or the distribution must
            be a ``MixtureSameFamily`` of such components.
        tail_index: The order below which the moments of ``v`` exist, or infinity if all exist. It is not
            needed for a bounded distribution or for torch's common families. Without it, a moment or an
            expected improvement that might not exist raises ``NotImplementedError``.

    Raises:
        TypeError: If ``mixing`` is neither a distribution nor a module that returns one.
        ValueError: If the distribution is not a continuous one of a positive scalar, or ``tail_index`` is not
            positive.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import ScaleMixture
        >>> copula = ScaleMixture(torch.distributions.Gamma(6.0, 2.0))
        >>> round(copula.get_mixing().mean(torch.zeros(())).item(), 4)
        3.0
    """

    def __init__(self, mixing: nn.Module | Distribution, tail_index: float | None = None) -> None:
        is_factory = isinstance(mixing, nn.Module) and not isinstance(mixing, Distribution)
        distribution = mixing() if is_factory else mixing  # type: ignore[operator]
        if not isinstance(distribution, Distribution):
            raise TypeError(
                f"mixing must be a distribution, or a module that returns one, but got {distribution!r}."
            )
        if tail_index is not None and not tail_index > 0:
            raise ValueError(f"tail_index must be positive, but got {tail_index}.")
        super().__init__(distribution.batch_shape)
        self.law = mixing if is_factory else _copy_in_float64(mixing)
        self._declared = None if tail_index is None else min(tail_index, ALL_MOMENTS_TAIL_INDEX)
        # This buffer records the device of the module, which may have no other tensor.
        self.register_buffer("zero", torch.zeros(()), persistent=False)
        MultiplierPrior(distribution, self._declared)  # This validates the support.

    @override
    def get_mixing(self) -> Mixing:
        distribution = self.law
        if not isinstance(distribution, Distribution):
            distribution = map_tensors(distribution, _copy_tensor_in_float64)()
        quadratic = self.get_buffer("zero").double().expand(distribution.batch_shape)
        return QuadratureMixing(MultiplierPrior(distribution, self._declared), quadratic)


def _copy_tensor_in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else tensor


def _copy_in_float64(value: Any) -> Any:
    """Copy a distribution recursively, with its floating-point tensors in float64.

    In float32, the density of a narrow distribution does not integrate to 1.
    """
    if isinstance(value, Tensor):
        return value.double() if value.is_floating_point() else value
    if isinstance(value, list):
        return [_copy_in_float64(element) for element in value]
    if isinstance(value, Distribution | Transform) and not isinstance(value, nn.Module):
        value = copy.copy(value)
        vars(value).update({name: _copy_in_float64(attribute) for name, attribute in vars(value).items()})
    return value
