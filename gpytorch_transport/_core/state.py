"""Restore the state of a module after an error or a temporary change."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .modules import get_tensors

_locks: WeakKeyDictionary[nn.Module, RLock] = WeakKeyDictionary()


class ModuleState:
    """The attributes, modes, caches and tensor values of a module and its submodules at one time."""

    def __init__(self, root: nn.Module) -> None:
        attribute_stores = [vars(module) for module in root.modules()]
        # These include torch's dictionaries of parameters, buffers and submodules.
        nested_stores = [
            value for store in attribute_stores for value in store.values() if isinstance(value, dict)
        ]
        self._stores = [(store, dict(store)) for store in attribute_stores + nested_stores]
        self._values = [
            (tensor, tensor.data, tensor.detach().clone())
            for tensor in get_tensors(root)
            if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
        ]
        self._gradients = [(tensor, tensor.requires_grad, tensor.grad) for tensor in root.parameters()]

    def restore(self) -> None:
        """Undo assignments and in-place writes. Unchanged tensors stay valid in autograd graphs."""
        for store, content in self._stores:
            for key in store.keys() - content.keys():
                del store[key]
            store.update(content)
        for tensor, data, value in self._values:
            if tensor.data_ptr() != data.data_ptr() or tensor.dtype != data.dtype:
                tensor.data = data
            if not torch.equal(data, value):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(value)
        for parameter, requires_grad, gradient in self._gradients:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
            parameter.grad = gradient


@contextmanager
def restore_on_error(root: nn.Module, error_type: type[BaseException] = BaseException) -> Iterator[None]:
    """Restore ``root`` if the block raises ``error_type``."""
    state = ModuleState(root)
    try:
        yield
    except error_type:
        state.restore()
        raise


@contextmanager
def restore_on_exit(root: nn.Module) -> Iterator[None]:
    """Restore ``root`` after the block."""
    state = ModuleState(root)
    try:
        yield
    finally:
        state.restore()


def get_lock(module: nn.Module) -> RLock:
    """Return the lock for the caches of ``module``. As an attribute it would prevent copying and pickling."""
    return _locks.setdefault(module, RLock())
