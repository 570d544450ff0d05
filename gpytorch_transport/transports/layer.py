"""The base class of warps and copulas."""

from collections.abc import Sequence
from typing import override

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from .._core.hyperparameters import Hyperparameter, Value
from .._core.modules import cache_in_snapshot


class Layer(gpytorch.Module):
    """A layer of a transport process. Its hyperparameters have shape ``batch_shape x 1``.

    Args:
        batch_shape: The batch shape of the hyperparameters.
    """

    def __init__(self, batch_shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.batch_shape = torch.Size(batch_shape)

    def register_hyperparameter(
        self, name: str, value: Value | None, prior: Prior | None, constraint: Interval | None
    ) -> None:
        """Create the parameter or buffer of a :class:`Hyperparameter` that the class declares.

        Args:
            name: The name of the class attribute.
            value: The initial value, as a number or a tensor of the batch shape. None selects the default.
            prior: A prior on the value, or None.
            constraint: A constraint on the value. None selects the declared bound.

        Raises:
            ValueError: If ``value`` or ``constraint`` violates the declared bound.
        """
        getattr(type(self), name).register(self, value, prior, constraint)

    def cast(self, values: Tensor, *names: str) -> list[Tensor]:
        """Convert ``values`` and some attributes of the layer to one floating-point dtype.

        Args:
            values: A tensor whose dtype is used. For integers, the dtype of the first attribute is used.
            *names: The names of hyperparameters or buffers.

        Returns:
            ``values``, followed by the attributes in the order of ``names``.
        """
        attributes = self._cast_attributes(values, *names)
        if not values.is_floating_point():
            values = values.to(attributes[0].dtype)
        return [values, *attributes]

    @cache_in_snapshot
    def _cast_attributes(self, like: Tensor, *names: str) -> list[Tensor]:
        attributes = [getattr(self, name) for name in names]
        dtype = like.dtype if like.is_floating_point() else attributes[0].dtype
        return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in attributes]

    @override
    def extra_repr(self) -> str:
        entries = []
        for name, attribute in vars(type(self)).items():
            if isinstance(attribute, Hyperparameter):
                value = getattr(self, name).detach().squeeze(-1).cpu().numpy()
                text = np.array2string(value, formatter={"float_kind": "{:.6g}".format})
                entries.append(f"{name}={text}")
        return ", ".join(entries)
