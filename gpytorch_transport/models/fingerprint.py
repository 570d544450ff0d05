"""Detect that the tensors from which a cache was computed have changed."""

import operator
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from .._core.upstream import get_tensor_versions

Comparison = Literal["value", "version", "identity"]


class CacheFingerprint:
    """A record of the dependencies of a cache, which tells later whether the cache is still valid.

    Args:
        tensors: The tensors from which the cache is computed.
        comparison: How :meth:`matches` compares them, from the most thorough to the fastest.

            - ``"value"`` keeps copies. It also detects writes through ``Tensor.data``, such as those of
              GPyTorch's ``initialize``, which do not increment the version counter.
            - ``"version"`` detects replaced tensors and in-place operations. It suits a cache of copies.
            - ``"identity"`` detects only replaced tensors. It suits a cache that shares their memory.
        context: Any other dependencies, which are compared by ``==``.
        keywords: Keyword arguments. Their values may be tensors, so they are compared by identity.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        comparison: Comparison,
        context: object = None,
        keywords: Mapping[str, object] | None = None,
    ) -> None:
        self._comparison = comparison
        self._context = context
        self._keywords = dict(keywords or {})
        self._metadata = self._read_metadata(tensors)
        if comparison == "value":
            self._tensors = [tensor.detach().clone() for tensor in tensors]
        else:
            self._tensors = list(tensors)

    def matches(
        self, tensors: Sequence[Tensor], context: object = None, keywords: Mapping[str, object] | None = None
    ) -> bool:
        """Return whether these dependencies equal those that the constructor recorded."""
        if (keywords or self._keywords) and not self._has_same_keywords(keywords or {}):
            return False
        if context != self._context or len(tensors) != len(self._tensors):
            return False
        if self._read_metadata(tensors) != self._metadata:
            return False
        is_equal = torch.equal if self._comparison == "value" else operator.is_
        return all(map(is_equal, tensors, self._tensors, strict=True))

    def _has_same_keywords(self, keywords: Mapping[str, object]) -> bool:
        if keywords.keys() != self._keywords.keys():
            return False
        return all(value is self._keywords[name] for name, value in keywords.items())

    def _read_metadata(self, tensors: Sequence[Tensor]) -> list:
        """Read the properties that must be equal before the tensors themselves are compared."""
        if self._comparison == "value":
            # `torch.equal` ignores the dtype, and raises for different devices.
            return [(tensor.dtype, tensor.device) for tensor in tensors]
        if self._comparison == "version":
            return get_tensor_versions(tensors)
        return []
