"""Transport processes as BoTorch surrogates. Importing this imports BoTorch, and Ax if it is installed."""

import importlib.util

from . import paths, sampler  # noqa: F401  (These modules register functions with BoTorch's dispatchers.)
from .acquisition.adapter import adapt_acquisition
from .model import SingleTaskTransportGP
from .model_list import TransportModelList
from .posterior import TransportPosterior

__all__ = ["SingleTaskTransportGP", "TransportModelList", "TransportPosterior", "adapt_acquisition"]

# Ax has no plugin mechanism, and a program may import Ax later and then save or load a study immediately.
# The classes are therefore registered now. The module that completes the registration is imported by name,
# because it belongs to `saving`, which depends on this package.
if importlib.util.find_spec("ax") is not None:
    importlib.import_module("..saving.ax_storage", __name__)
