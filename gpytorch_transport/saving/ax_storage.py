"""Store warps and copulas in Ax's JSON files. ``gpytorch_transport.bo`` imports this if Ax is installed."""

import base64
import io

import torch

from ..bo.ax import register_layer_codec
from ..transports.layer import Layer
from .files import deserialize, serialize


def _encode_layer(layer: Layer) -> str:
    """Return ``layer`` in the file format of ``save``, as Base64 text."""
    buffer = io.BytesIO()
    torch.save(serialize(layer), buffer)
    return base64.b64encode(buffer.getvalue()).decode()


def _decode_layer(archive: str) -> Layer:
    """Return the layer that :func:`_encode_layer` encoded as ``archive``."""
    buffer = io.BytesIO(base64.b64decode(archive))
    return deserialize(torch.load(buffer, weights_only=True))


register_layer_codec(_encode_layer, _decode_layer)
