"""Copy modules, take snapshots of them, and broadcast tensors."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from .upstream import MODULE_STORE_NAMES

# The attribute in which a snapshot caches results. Only snapshots and their copies have it.
_SNAPSHOT_CACHE = "_snapshot_cache"


def map_tensors[M: nn.Module](
    module: M, function: Callable[[Tensor], Tensor], is_snapshot: bool = False
) -> M:
    """Copy ``module`` and its submodules shallowly, and apply ``function`` to each parameter and buffer.

    Gradients flow through ``function`` to the original parameters. Shared tensors and submodules stay shared.

    Args:
        module: The module to copy.
        function: Maps a tensor of ``module`` to the corresponding tensor of the copy.
        is_snapshot: Whether the new tensors never change, which enables :func:`cache_in_snapshot`.
    """
    copies: dict[int, Any] = {id(None): None}

    def copy_item(item: Any) -> Any:
        if id(item) not in copies:
            if isinstance(item, Tensor):
                copies[id(item)] = function(item)
            else:
                copies[id(item)] = object.__new__(type(item))
                attributes = vars(copies[id(item)])
                attributes.update(vars(item))
                if is_snapshot or _SNAPSHOT_CACHE in attributes:
                    attributes[_SNAPSHOT_CACHE] = {}
                for store_name in MODULE_STORE_NAMES:
                    store = attributes[store_name]
                    attributes[store_name] = {name: copy_item(child) for name, child in store.items()}
        return copies[id(item)]

    return copy_item(module)


def take_snapshot[M: nn.Module](module: M) -> M:
    """Return a differentiable copy of ``module`` that later training does not change."""
    return map_tensors(module, Tensor.clone, is_snapshot=True)


def cache_in_snapshot[F: Callable[..., Any]](method: F) -> F:
    """Decorate ``method(self, template, *names)``, so that a snapshot caches its result.

    The result must depend only on the module, ``names``, and the dtype and device of ``template``.
    """

    @wraps(method)
    def call_cached(module: nn.Module, template: Tensor, *names: str) -> Any:
        cache = vars(module).get(_SNAPSHOT_CACHE)
        if cache is None:
            return method(module, template, *names)
        key = (method.__qualname__, template.dtype, template.device, torch.is_grad_enabled(), names)
        if key not in cache:
            cache[key] = method(module, template, *names)
        return cache[key]

    return cast(F, call_cached)


def get_tensors(module: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers of ``module`` and its submodules, without duplicates."""
    return list(chain(module.parameters(), module.buffers()))


def broadcast_shapes(*shapes: Sequence[int]) -> torch.Size:
    """Broadcast shapes ten times faster than ``torch.broadcast_shapes``, which supports symbolic sizes."""
    return torch.Size(np.broadcast_shapes(*shapes))


def concatenate_tensors(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """Concatenate two tensors along a negative ``dim``, and broadcast the dimensions before it."""
    batch_shape = broadcast_shapes(first.shape[:dim], second.shape[:dim])
    return torch.cat(
        [tensor.expand(*batch_shape, *tensor.shape[dim:]) for tensor in (first, second)], dim=dim
    )
