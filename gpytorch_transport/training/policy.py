"""The internal settings of ``fit`` and ``average`` that are not keyword arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingPolicy:
    """The schedule of the search in ``fit``, and the timing of progress bars and checkpoints.

    Attributes:
        samples_per_start: The number of random points that are scored for each start that is requested.
        max_halving_rows: The maximum row count of the first stage, in which successive halving runs.
        halving_rounds: The number of rounds of successive halving. Each discards half of the candidates.
        steps_per_round: The number of Rprop steps in each round.
        max_stage_growth: The maximum ratio of the row counts of consecutive stages, for a cubic solver.
        approximate_stage_growth: That ratio for an approximate solver. It is larger because the cost of such
            a solver is linear in the row count.
        min_approximate_rows: The minimum row count of an approximate solver's stages after the first. The
            curvature is measured again in the first of them.
        mini_batch_steps: The number of mini-batch steps with ``method="rprop"``.
        max_default_batch_size: The upper limit of the default ``batch_size``.
        neighbor_refreshes: How often a model with network weights repeats its neighbor search and the
            final optimization.
        progress_delay_seconds: The time after which a progress bar appears.
        checkpoint_interval_factor: The minimum time between two writes of a checkpoint, as a multiple of the
            duration of the last write.
    """

    samples_per_start: int = 3
    max_halving_rows: int = 160
    halving_rounds: int = 3
    steps_per_round: int = 6
    max_stage_growth: int = 3
    approximate_stage_growth: int = 4
    min_approximate_rows: int = 600
    mini_batch_steps: int = 100
    max_default_batch_size: int = 256
    neighbor_refreshes: int = 2
    progress_delay_seconds: float = 3
    checkpoint_interval_factor: float = 50


_training_policy = ContextVar("training_policy", default=TrainingPolicy())  # noqa: B039


def get_training_policy() -> TrainingPolicy:
    """Return the training policy of the calling thread."""
    return _training_policy.get()


@contextmanager
def use_training_policy(policy: TrainingPolicy) -> Iterator[None]:
    """Use ``policy`` in the calling thread within a ``with`` block."""
    with _training_policy.set(policy):
        yield
