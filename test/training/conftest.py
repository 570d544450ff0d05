from contextlib import ExitStack
from dataclasses import replace

import pytest

from gpytorch_transport.training.policy import get_training_policy, use_training_policy


@pytest.fixture
def set_training_policy():
    """A function that replaces fields of the `TrainingPolicy` until the test ends."""
    with ExitStack() as stack:

        def set_fields(**fields):
            stack.enter_context(use_training_policy(replace(get_training_policy(), **fields)))

        yield set_fields
