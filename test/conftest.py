"""Fixtures that make every test deterministic and independent of the others."""

from contextlib import ExitStack
from dataclasses import replace

import gpytorch
import linear_operator
import pytest
import torch
from hypothesis import HealthCheck, settings

from gpytorch_transport._core.chunks import get_chunk_sizes, use_chunk_sizes

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def use_seeded_float64():
    """Seed torch, and make float64 the default dtype."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


# Importing BoTorch changes these settings for the whole process, so they are read before collection.
UPSTREAM_DEFAULTS = [
    (setting, name, getattr(setting, name))
    for setting in [*vars(gpytorch.settings).values(), *vars(linear_operator.settings).values()]
    for name in ("_default", "_global_value")
    if isinstance(setting, type) and hasattr(setting, name)
]


@pytest.fixture(autouse=True)
def reset_upstream_settings(request, monkeypatch):
    """Restore the defaults of GPyTorch and LinearOperator, unless the test is marked `botorch_settings`."""
    if request.node.get_closest_marker("botorch_settings") is None:
        for default in UPSTREAM_DEFAULTS:
            monkeypatch.setattr(*default)


@pytest.fixture
def set_chunk_sizes():
    """Provide a function that replaces fields of the `ChunkSizes` until the test ends."""
    with ExitStack() as stack:
        yield lambda **fields: stack.enter_context(use_chunk_sizes(replace(get_chunk_sizes(), **fields)))
