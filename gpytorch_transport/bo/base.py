"""The base class of the surrogates, which keeps the training inputs consistent with the input transform."""

from collections.abc import Callable, Sequence
from typing import Any, Self, override

import torch
from botorch.models import ModelList
from botorch.models.model import Model
from torch import Tensor

from .._core.state import restore_on_error
from ..models import TransportExactGP, data


class SurrogateBase(Model, TransportExactGP):
    """A transport GP that is a BoTorch model, with an optional ``input_transform``.

    As in BoTorch, ``train_inputs`` are untransformed in train mode, and transformed in eval mode. This class
    replaces BoTorch's implementation of that, for two reasons. BoTorch swaps the inputs by calling
    ``set_train_data``, which here would also update the warp. It also transforms them only once, so that they
    become stale when the parameters of the transform change.
    """

    _has_transformed_inputs: bool
    _original_train_inputs: Any

    @override
    def set_train_data(self, inputs: Any = None, targets: Tensor | None = None, strict: bool = True) -> None:
        """Replace the training data, as in ``ExactGP``. ``inputs`` are untransformed in either mode."""
        if inputs is None or not self._has_transformed_inputs:
            super().set_train_data(inputs, targets, strict)
            return
        (x,) = data.convert_inputs(inputs, "inputs")
        with restore_on_error(self):
            is_unchanged = x is self.train_inputs[0]
            self._revert_to_original_inputs()
            super().set_train_data(None if is_unchanged else x, targets, strict)
            self._set_transformed_inputs()

    def transform_train_inputs(self, x: Tensor) -> Tensor:
        """Apply any input transform to the training inputs.

        The transform updates its statistics only if it is in train mode. In neither mode does it apply a
        test-time expansion, such as that of ``InputPerturbation``.

        Args:
            x: Untransformed inputs of shape ``batch x n x d``.

        Returns:
            The transformed inputs, with ``n`` rows.
        """
        if not hasattr(self, "input_transform"):
            return x
        transform = self.input_transform
        return transform(x) if transform.training else transform.preprocess_transform(x)

    @override
    def get_warp_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        needs_transform = (
            hasattr(self, "input_transform")
            and self.likelihood.get_target_warp().depends_on_inputs
            and not self._has_transformed_inputs
        )
        if needs_transform:
            return self.input_transform.preprocess_transform(inputs[0])
        return inputs[0]

    @override
    def _set_transformed_inputs(self) -> None:
        if hasattr(self, "input_transform") and not self._has_transformed_inputs:
            with torch.no_grad():
                transformed_inputs = self.input_transform.eval().preprocess_transform(self.train_inputs[0])
            self._original_train_inputs = self.train_inputs[0]
            self._replace_train_inputs(transformed_inputs, is_transformed=True)

    @override
    def _revert_to_original_inputs(self) -> None:
        if self._has_transformed_inputs:
            self._replace_train_inputs(self._original_train_inputs, is_transformed=False)

    @override
    def _update_train_inputs(self) -> None:
        if not self._has_transformed_inputs:
            return
        with torch.no_grad():
            new_inputs = self.input_transform.preprocess_transform(self._original_train_inputs)
        # The inputs of a fantasy model have an autograd graph, so they are replaced only if they are stale.
        (current_inputs,) = self.train_inputs
        tolerance = 16 * torch.finfo(current_inputs.dtype).eps
        if not torch.allclose(new_inputs, current_inputs, rtol=tolerance, atol=0):
            new_inputs, _ = torch.broadcast_tensors(new_inputs, current_inputs)
            self._replace_train_inputs(new_inputs, is_transformed=True)

    def _replace_train_inputs(self, x: Tensor, is_transformed: bool) -> None:
        self.train_inputs = (x,)
        self._has_transformed_inputs = is_transformed
        self._clear_cache()

    @override
    def _apply(self, function: Callable[[Tensor], Tensor]) -> Self:
        if self._original_train_inputs is not None:
            self._original_train_inputs = function(self._original_train_inputs)
        return super()._apply(function)


def contains_surrogate(model: object) -> bool:
    """Return whether ``model`` is a transport surrogate, or a ``ModelList`` with one at any depth."""
    if isinstance(model, SurrogateBase):
        return True
    return isinstance(model, ModelList) and any(map(contains_surrogate, model.models))
