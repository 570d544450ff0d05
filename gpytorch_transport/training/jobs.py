"""What ``fit`` and ``average`` share: argument checks, the model's mode, the progress bar and the log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from linear_operator.utils.warnings import NumericalWarning
from torch import nn
from tqdm.auto import tqdm

from .. import settings
from .._core.isolation import ignore_warnings
from .._core.state import restore_on_error
from .._core.validation import require_flags
from ..models import TransportModel
from ..solvers.distributed import Shard
from .checkpoints import Checkpoint
from .policy import get_training_policy

_DROPOUT_CLASSES = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


@dataclass
class EvaluationLog:
    """The state that all objectives share during one job, that is, one call of ``fit`` or ``average``.

    Attributes:
        refresh_progress: Called before each evaluation, so that the progress bar shows the elapsed time.
        evaluation_count: The number of points evaluated. Those read from a checkpoint do not count.
        last_error: The last numerical failure.
        supports_batching: Whether the model can evaluate several points as one batch. None until probed.
        checkpoint: The checkpoint that caches the evaluations, or None.
        neighbor_refresh_count: How often the model has repeated its neighbor search.
        is_stochastic: By row count, whether an evaluation samples random numbers, as conjugate gradients
            does for its probe vectors.
        fallbacks: A description of each slower method that was needed, without duplicates.
    """

    refresh_progress: Callable[[], object] = lambda: None
    evaluation_count: int = 0
    last_error: Exception | None = None
    supports_batching: bool | None = None
    checkpoint: Checkpoint | None = None
    neighbor_refresh_count: int = 0
    is_stochastic: dict[int, bool] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)

    def record_fallback(self, description: str) -> None:
        """Add ``description`` to ``fallbacks``, unless it is already there."""
        if description not in self.fallbacks:
            self.fallbacks.append(description)


def require_trainable(model: TransportModel, job_name: str) -> None:
    """Raise unless ``model`` is a transport model with training data."""
    if not isinstance(model, TransportModel):
        raise TypeError(f"{job_name} needs a TransportExactGP, but got {type(model).__name__}.")
    if model.train_inputs is None or model.train_targets is None:
        raise ValueError(f"{job_name} needs a model with training data. Call set_train_data first.")


@contextmanager
def start_job(model: TransportModel, job_name: str, progress: bool) -> Iterator[tuple[EvaluationLog, tqdm]]:
    """Keep ``model`` in train mode within a ``with`` block, and roll it back after an error.

    Args:
        model: The model. The mode of each of its modules is restored on exit.
        job_name: The label of the progress bar.
        progress: Whether the progress bar may appear.

    Yields:
        A new log, and the progress bar, whose total is 1.
    """
    require_flags(progress=progress)
    was_training = model.training
    module_modes = [(module, module.training) for module in model.modules()]
    with (
        _create_progress_bar(job_name, progress) as progress_bar,
        # Jitter and overflow at a poor starting point need no action from the user.
        ignore_warnings(NumericalWarning),
        np.errstate(all="ignore"),
        torch.inference_mode(False),
    ):
        with restore_on_error(model), model.use_fit_mode():
            model.train()
            for module in model.modules():  # A line search needs a deterministic objective.
                module.training = not isinstance(module, _DROPOUT_CLASSES)
            yield EvaluationLog(refresh_progress=lambda: progress_bar.update(0)), progress_bar
        model.train(was_training)  # A BoTorch model transforms its training inputs as it enters eval mode.
        for module, is_training in module_modes:
            module.training = is_training


def advance_progress(progress_bar: tqdm, fraction: float) -> None:
    """Advance ``progress_bar`` to this completed fraction of the job. It never moves backward."""
    progress_bar.update(max(min(fraction, 1.0) - progress_bar.n, 0.0))


def describe_error(error: BaseException) -> str:
    """Return the class name and the message of ``error``."""
    return f"{type(error).__name__}: {error}"


def _create_progress_bar(job_name: str, progress: bool) -> tqdm:
    # tqdm treats a stream without isatty, such as an adapter for a logger, as a terminal.
    is_allowed = progress and hasattr(sys.stderr, "isatty") and Shard(settings.get_process_group()).rank == 0
    return tqdm(
        desc=job_name,
        total=1.0,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}",
        delay=get_training_policy().progress_delay_seconds,
        leave=False,
        # None hides the bar unless the stream is a terminal or a notebook.
        disable=None if is_allowed else True,
        miniters=0,
    )
