"""Context managers that isolate a computation from process-wide state. Each affects only its own thread."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .upstream import SAMPLING_FUNCTIONS


class LocalGenerator(TorchFunctionMode):
    """Pass a seeded ``torch.Generator`` to each sampling function that the block calls without one.

    ``torch.distributions``, the probe vectors of LinearOperator and the constructors of GPyTorch take no
    generator. Reseeding the global one for them would affect other threads.

    Args:
        seed: The seed of each generator.

    Attributes:
        generators: One generator for each device on which the block has sampled.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in SAMPLING_FUNCTIONS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._get_generator(args, kwargs)}
        return function(*args, **kwargs)

    def _get_generator(self, args: tuple, kwargs: dict) -> torch.Generator:
        tensor_devices = (value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        # An empty tensor resolves None to the default device, and "cuda" to a device index.
        device = torch.empty(0, device=kwargs.get("device") or next(tensor_devices, None)).device
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self.generators[device]


def use_default_device(device: torch.device | str) -> AbstractContextManager:
    """Create tensors on ``device``. A device context slows every torch call, so it is skipped if possible."""
    device = torch.device(device)
    return nullcontext() if torch.get_default_device() == device else device


@contextmanager
def ignore_warnings(category: type[Warning]) -> Iterator[None]:
    """Ignore this thread's warnings of ``category``.

    ``warnings.catch_warnings`` replaces the filters of all threads, so overlapping blocks restore the
    wrong filters. This adds one filter, whose category matches only in this thread, and then removes it.
    """
    thread_id: int | None = threading.get_ident()

    class ThreadMatcher(type):
        def __subclasscheck__(cls, subclass: type) -> bool:
            return threading.get_ident() == thread_id and issubclass(subclass, category)

    thread_category: Any = ThreadMatcher(category.__name__, (Warning,), {})
    warnings.simplefilter("ignore", thread_category)
    filters: Any = warnings.filters
    try:
        yield
    finally:
        thread_id = None  # Another thread may have copied the filter list.
        with suppress(ValueError):
            filters.remove(("ignore", None, thread_category, None, 0))
