"""Record the evaluations of a fit in a file.

A fit is deterministic, so running it again with the recorded evaluations resumes it exactly. The file holds
``{"kind": ..., "fits": {fit_key: entry}}``, and an entry has these keys:

- ``"start"``: the initial values of the weights, by parameter name.
- ``"keys"``: one hash for each recorded evaluation.
- ``"results"``: the concatenated results and the length of each, or an empty list if there are none.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from .. import settings
from .._core import files
from .._core.validation import warn_at_caller
from ..models import TransportModel
from ..solvers.distributed import Shard
from .policy import get_training_policy
from .space import is_weight_parameter

_FILE_KIND = "checkpoint of gpytorch_transport"
# The maximum number of entries in a file. The regressor runs several fits with the same path.
_MAX_FIT_COUNT = 16


class Checkpoint:
    """The entry of one fit in a checkpoint file. In a process group, only rank 0 reads and writes the file.

    Args:
        path: The path of the file, which need not exist.
        model: The model. Its class, parameter shapes, training data and frozen parameters identify the entry.
        options: The arguments of ``fit`` that also identify the entry.

    Attributes:
        was_damaged: Whether the file existed but was truncated or damaged.
    """

    def __init__(self, path: files.PathLike, model: TransportModel, options: tuple) -> None:
        self._path = Path(path)
        self._shard = Shard(settings.get_process_group())
        self._next_write_time = 0.0
        self._stage_key: str | None = None

        learned = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        shapes = {name: parameter.shape for name, parameter in learned.items()}
        label = (type(model).__name__, shapes, options)
        self._fit_key = _compute_hash(label, *model.get_training_tensors(), *frozen)

        local_content = self._read_entries() if self._shard.rank == 0 else ({}, False)
        entries, self.was_damaged = self._shard.broadcast_from_first(local_content)
        if self.was_damaged:
            warn_at_caller(
                f"The checkpoint {path} is truncated or damaged, so the fit restarts and replaces it."
            )

        # Weights are initialized randomly, so a resumed fit needs the initial weights of the original fit.
        # Initial hyperparameters are not restored, because the user chooses them.
        self._weights = {name: value for name, value in learned.items() if is_weight_parameter(model, name)}
        current_weights = {name: weight.detach().cpu().clone() for name, weight in self._weights.items()}
        entry = entries.pop(self._fit_key, {"start": current_weights, "keys": [], "results": []})
        self._initial_weights = entry["start"]
        self._other_entries = dict(list(entries.items())[1 - _MAX_FIT_COUNT :])
        self._results: dict[str, Tensor] = {}
        if entry["keys"]:
            concatenated, lengths = entry["results"]
            self._results = dict(zip(entry["keys"], concatenated.split(lengths), strict=True))

    @torch.no_grad()
    def restore_initial_weights(self) -> None:
        """Give the model's weights the values that they had when this fit first started."""
        for name, weight in self._weights.items():
            weight.copy_(self._initial_weights[name])

    def get_or_compute(
        self,
        rows: Tensor | None,
        neighbor_refresh_count: int,
        points: Tensor,
        flags: tuple[bool, ...],
        evaluate: Callable[[], tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        """Return the recorded values and gradients at ``points``, or compute and record them.

        The first evaluation on each row subset is always computed. That repeats the neighbor search of the
        original fit, and detects a change in the model's code or priors, which discards all recorded results.

        Args:
            rows: The indices of the row subset, or None for all rows.
            neighbor_refresh_count: How often the model has repeated its neighbor search.
            points: The ``point_count x element_count x size`` points.
            flags: The other settings on which the result depends.
            evaluate: Computes the values and gradients.
        """
        stage_key = _compute_hash(neighbor_refresh_count, *([] if rows is None else [rows]))
        is_new_stage = stage_key != self._stage_key
        self._stage_key = stage_key
        key = _compute_hash((stage_key, flags), points)
        result = self._results.get(key)
        if result is None or is_new_stage:
            values, gradients = evaluate()
            new_result = torch.cat([values.unsqueeze(-1), gradients], -1).flatten()
            if result is not None and not torch.allclose(result, new_result, rtol=1e-6, atol=1e-6):
                self._results = {}
                result = None
            if result is None:
                result = new_result
                self._results[key] = result
                if time.monotonic() >= self._next_write_time:
                    self.write_file()
        result = result.view(*points.shape[:-1], -1)
        return result[..., 0].clone(), result[..., 1:].clone()

    def write_file(self) -> None:
        """Replace the file atomically, and schedule the next write."""
        if self._shard.rank != 0:
            return
        start_time = time.monotonic()
        results = list(self._results.values())
        packed_results = [torch.cat(results), [len(result) for result in results]] if results else []
        entry = {"start": self._initial_weights, "keys": list(self._results), "results": packed_results}
        entries = self._other_entries | {self._fit_key: entry}
        files.write_archive({"kind": _FILE_KIND, "fits": entries}, self._path)
        end_time = time.monotonic()
        interval = get_training_policy().checkpoint_interval_factor * (end_time - start_time)
        self._next_write_time = end_time + interval

    def _read_entries(self) -> tuple[dict[str, dict], bool]:
        """Return the entries by key, and whether the file is damaged.

        Raises:
            ValueError: If the file is not a checkpoint, so that it is never overwritten.
        """
        if not self._path.exists():
            return {}, False
        try:
            return files.read_archive(self._path, _FILE_KIND)["fits"], False
        except ValueError:
            if not files.has_archive_header(self._path, _FILE_KIND):
                raise
            return {}, True


@contextmanager
def open_checkpoint(
    path: files.PathLike | None, model: TransportModel, options: tuple
) -> Iterator[Checkpoint | None]:
    """Open the :class:`Checkpoint`, restore the initial weights, and write the file on exit.

    Yields:
        The checkpoint, or None if ``path`` is None.
    """
    if path is None:
        yield None
        return
    checkpoint = Checkpoint(path, model, options)
    checkpoint.write_file()  # An unwritable path must raise before the optimization starts.
    checkpoint.restore_initial_weights()
    try:
        yield checkpoint
    finally:
        checkpoint.write_file()


def _compute_hash(label: object, *tensors: Tensor) -> str:
    """Hash ``repr(label)`` and the bytes of ``tensors``. The result is stored in checkpoint files."""
    digest = hashlib.sha256(repr(label).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]
