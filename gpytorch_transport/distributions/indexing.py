"""Helpers for the ``__getitem__`` methods of distributions."""

from typing import Any

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from .._core.modules import map_tensors
from ..solvers.exact.deferred import DeferredCovariance
from ..transports import Warp


def normalize_index(index: Any, like: Tensor) -> tuple:
    """Return ``index`` as a tuple, with scalars as ints, and lists, arrays and masks as integer tensors."""

    def convert_entry(entry: Any) -> tuple:
        if not isinstance(entry, list | np.ndarray | np.integer | Tensor):
            return (entry,)
        tensor = torch.as_tensor(entry, device=like.device)
        if tensor.dtype == torch.bool:
            return tensor.nonzero(as_tuple=True)
        return (tensor if tensor.dim() else int(tensor),)

    entries = index if isinstance(index, tuple) else (index,)
    return tuple(converted for entry in entries for converted in convert_entry(entry))


def expand_index(index: tuple, dim_count: int) -> tuple:
    """Return the normalized ``index`` of a mixture with one entry for each of ``dim_count`` dimensions."""
    if any(entry is None for entry in index):
        raise NotImplementedError(
            "A mixture's index cannot contain None, which adds a dimension. Unsqueeze the inputs instead."
        )
    ellipsis_position = next((i for i, entry in enumerate(index) if entry is Ellipsis), len(index))
    leading = index[:ellipsis_position]
    trailing = index[ellipsis_position + 1 :]
    full_slices = [slice(None)] * (dim_count - len(leading) - len(trailing))
    return (*leading, *full_slices, *trailing)


def index_normal(normal: MultivariateNormal, index: tuple) -> MultivariateNormal:
    """Return ``normal[index]``, without evaluating all of a deferred covariance.

    GPyTorch selects the rows and then the columns, and the first of those steps needs the full matrix.
    """
    covariance = normal.lazy_covariance_matrix
    last_entry = index[-1]
    if (
        isinstance(covariance, DeferredCovariance)
        and isinstance(last_entry, Tensor)
        and last_entry.dim() == 1
    ):
        batch_index = index[:-1]
        selects_points = len(index) == covariance.dim() - 1 or Ellipsis in batch_index
        if selects_points and not any(map(torch.is_tensor, batch_index)):
            selected = MultivariateNormal(normal.mean[..., last_entry], covariance.select_points(last_entry))
            return selected[(*batch_index, slice(None))]
    return normal[index]


def select_broadcast(tensor: Tensor, dim: int, index: int) -> Tensor:
    """Select ``index`` along the negative ``dim``, which ``tensor`` may lack or have with size 1."""
    if tensor.dim() < -dim:
        return tensor
    return tensor.select(dim, index % tensor.shape[dim])


def select_warp_element(warp: Warp, index: int) -> Warp:
    """Return the warp of element ``index`` of the last batch dimension."""
    selected = map_tensors(warp, lambda tensor: select_broadcast(tensor, -2, index))
    for layer in selected.modules():
        if isinstance(layer, Warp):
            layer.batch_shape = layer.batch_shape[:-1]
    return selected
