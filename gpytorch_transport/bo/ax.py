"""Register this package's classes with Ax, which saves and loads registered classes only."""

from collections.abc import Callable
from functools import partial
from typing import Any

from botorch.models import SingleTaskGP

from .. import kernels, transports
from .._core.isolation import ignore_warnings
from ..likelihoods import FixedNoiseTransportLikelihood, TransportLikelihood
from ..training import TransportLeaveOneOutPseudoLikelihood
from ..transports.layer import Layer
from .model import SingleTaskTransportGP

with ignore_warnings(DeprecationWarning):  # Ax emits these on import.
    from ax.generators.torch.botorch_modular.input_constructors.covar_modules import covar_module_argparse
    from ax.storage import botorch_modular_registry
    from ax.storage.json_store import registry as json_registry

# Saved studies contain this type name, so it must not change.
_LAYER_TYPE_NAME = "gpytorch_transport.Layer"


def register_layer_codec(encode_layer: Callable[[Layer], str], decode_layer: Callable[[str], Layer]) -> None:
    """Let Ax write the warps and copulas in ``model_options`` to JSON, and read them back.

    Args:
        encode_layer: Converts a layer to a string.
        decode_layer: The inverse of ``encode_layer``.
    """

    def convert_to_json(layer: Layer) -> dict[str, str]:
        return {"__type": _LAYER_TYPE_NAME, "archive": encode_layer(layer)}

    def convert_from_json(json_object: dict[str, str]) -> Layer:
        return decode_layer(json_object["archive"])

    for name in transports.__all__:
        exported_class = getattr(transports, name)
        if issubclass(exported_class, Layer):
            json_registry.CORE_ENCODER_REGISTRY[exported_class] = convert_to_json
    json_registry.CORE_CLASS_DECODER_REGISTRY[_LAYER_TYPE_NAME] = convert_from_json


def _parse_kernel_options(
    upstream_parser: Callable[..., dict[str, Any]], kernel_class: type, *args: Any, **options: Any
) -> dict[str, Any]:
    """Call Ax's parser with ``SingleTaskGP`` as the model class, in place of the surrogate's class.

    Ax infers a kernel's dimension and batch shape only for subclasses of BoTorch's models.
    """
    model_class = options.get("botorch_model_class")
    if model_class is not None and issubclass(model_class, SingleTaskTransportGP):
        options["botorch_model_class"] = SingleTaskGP
    return upstream_parser(kernel_class, *args, **options)


def _register_classes() -> None:
    """Register the surrogate, the leave-one-out objective, the likelihoods and the kernels."""
    botorch_modular_registry.register_model(SingleTaskTransportGP)
    botorch_modular_registry.register_mll(TransportLeaveOneOutPseudoLikelihood)
    for likelihood_class in (FixedNoiseTransportLikelihood, TransportLikelihood):
        botorch_modular_registry.LIKELIHOOD_REGISTRY[likelihood_class] = likelihood_class.__name__
        botorch_modular_registry.REVERSE_LIKELIHOOD_REGISTRY[likelihood_class.__name__] = likelihood_class
    for kernel_class in (kernels.BrownianKernel, kernels.CycleKernel, kernels.HyperbolicKernel):
        botorch_modular_registry.register_kernel(kernel_class)
    for signature, upstream_parser in list(covar_module_argparse.funcs.items()):
        covar_module_argparse.add(signature, partial(_parse_kernel_options, upstream_parser))


_register_classes()
