"""Substitute other values for a model's parameters, or several sets of values in a new batch dimension."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import gpytorch
import torch
from torch import Tensor, nn

from .._core import upstream
from .._core.errors import SHAPE_ERRORS
from ..transports.layer import Layer

#: A dictionary, and the key of one of its entries.
Reference = tuple[dict, str]


class ParameterReferences:
    """The dictionary entries that hold some parameters of a model. A shared parameter has several entries.

    Args:
        model: The module whose parameters are substituted.
        names: The qualified names of those parameters.
    """

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        names_by_id = {id(model.get_parameter(name)): name for name in names}
        self._parameter_references: dict[str, list[Reference]] = {name: [] for name in names}
        self._batch_shape_references: list[Reference] = []
        for module in model.modules():
            store = upstream.get_parameter_store(module)
            for key, parameter in store.items():
                if id(parameter) in names_by_id:
                    self._parameter_references[names_by_id[id(parameter)]].append((store, key))
            is_kernel = isinstance(module, gpytorch.kernels.Kernel)
            shape_key = upstream.KERNEL_KEYWORDS["batch_shape"] if is_kernel else "batch_shape"
            # A kernel derives its batch shape from its submodules. That of a layer must include theirs.
            parameters = module.parameters(recurse=isinstance(module, Layer))
            if shape_key in vars(module) and any(id(parameter) in names_by_id for parameter in parameters):
                self._batch_shape_references.append((vars(module), shape_key))

    def set_value(self, name: str, value: Tensor) -> None:
        """Replace the parameter ``name`` by ``value``, which may be any tensor with an autograd graph."""
        for store, key in self._parameter_references[name]:
            store[key] = value

    def add_batch_dimension(self, size: int) -> None:
        """Prepend a dimension of this ``size`` to the batch shape of each module that owns a parameter."""
        for store, key in self._batch_shape_references:
            store[key] = torch.Size([size, *store[key]])

    @contextmanager
    def restore_on_exit(self, *other_references: Reference) -> Iterator[None]:
        """Restore the parameters, the batch shapes and ``other_references`` after a ``with`` block."""
        references = [reference for group in self._parameter_references.values() for reference in group]
        references += self._batch_shape_references
        references += other_references
        saved_entries = [(store, key, store[key]) for store, key in references]
        try:
            yield
        finally:
            for store, key, value in saved_entries:
                store[key] = value


def probe_batched_evaluation(
    evaluate_batched: Callable[[], Tensor], evaluate_sequentially: Callable[[], Tensor]
) -> bool:
    """Return whether a batch of parameter values gives the same results as one value at a time.

    The user's ``forward`` may not support an extra batch dimension, and only running it can detect that.
    """
    try:
        with torch.no_grad():
            # This runs first, because some kernels size their buffers in their first call.
            expected = evaluate_sequentially()
            actual = evaluate_batched()
    except (*SHAPE_ERRORS, ArithmeticError):
        # If batching did not cause the error, the caller's sequential evaluation raises it again.
        return False
    tolerance = torch.finfo(expected.dtype).eps ** 0.35 * (1 + expected.abs())
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= tolerance).all())
