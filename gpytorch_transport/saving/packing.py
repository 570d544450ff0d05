"""Pack all records into one JSON string, and all tensors into one flat array for each dtype.

Torch's safe unpickler is written in Python, so it has a high cost for each value and a higher one for each
tensor. A tensor descriptor locates a tensor in the arrays: ``[array_index, start, length, shape, strides]``,
or ``[array_index]`` for a sparse tensor.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

#: The description of one object. The manual lists its keys.
Record = dict[str, Any]


def pack_content(records: list[Record], tensors: Sequence[Tensor]) -> dict[str, Any]:
    """Return the entries ``"description"`` and ``"arrays"`` of a file."""
    groups: dict[object, list[Tensor]] = defaultdict(list)
    array_lengths: Counter[object] = Counter()
    descriptors: list[list[Any]] = []
    for tensor in tensors:
        is_dense = tensor.layout == torch.strided
        key = tensor.dtype if is_dense else id(tensor)  # Each sparse tensor is a separate array.
        data = _copy_storage(tensor) if is_dense else tensor.detach().cpu()
        groups[key].append(data)
        descriptor: list[Any] = [list(groups).index(key)]
        if is_dense:
            descriptor += [array_lengths[key], len(data), tensor.shape, tensor.stride()]
            array_lengths[key] += len(data)
        descriptors.append(descriptor)
    return {
        "description": json.dumps({"objects": records, "tensors": descriptors}, separators=(",", ":")),
        "arrays": [torch.cat(group) if len(group) > 1 else group[0] for group in groups.values()],
    }


def unpack_content(content: dict[str, Any]) -> tuple[list[Record], list[Tensor]]:
    """Return the records and the tensors of a file. No two tensors share storage."""
    if content["version"] == 1:  # In version 1, the records contain their tensors.
        return content["objects"], []
    description = json.loads(content["description"])
    tensors = [_extract_tensor(content["arrays"], descriptor) for descriptor in description["tensors"]]
    return description["objects"], tensors


def _copy_storage(tensor: Tensor) -> Tensor:
    """Copy the values of ``tensor`` into a flat CPU tensor, at the offsets that its strides give.

    The strides are kept because they affect rounding. If ``tensor`` is a view, the entries of its base that
    it skips are zero in the copy, so that other data does not leak into the file.
    """
    shape = tensor.shape
    strides = tensor.stride()
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.zeros(length if tensor.numel() else 0, dtype=tensor.dtype, device="cpu")
    # A broadcast dimension has stride 0, and only its first entry may be written.
    unique_entries = tuple(slice(None if stride else 1) for stride in strides)
    storage.as_strided(shape, strides)[unique_entries] = tensor.detach()[unique_entries].cpu()
    return storage


def _extract_tensor(arrays: Sequence[Tensor], descriptor: list[Any]) -> Tensor:
    array_index, *layout = descriptor
    if not layout:
        return arrays[array_index]
    start, length, shape, strides = layout
    return arrays[array_index].narrow_copy(0, start, length).as_strided_(shape, strides)
