"""Evaluate the log marginal likelihood at many points of a parameter space at once."""

import copy
import math
from contextlib import nullcontext
from typing import Any, Self

import torch
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from .._core import upstream
from .._core.errors import SHAPE_ERRORS, is_numerical_failure
from .._core.isolation import LocalGenerator
from ..models.parameter_references import probe_batched_evaluation
from ..solvers.distributed import ProcessGroupError
from .jobs import EvaluationLog, describe_error
from .space import ParameterSpace

# The maximum entry count of all the kernel matrices in one batch. Larger batches do not fit the CPU cache.
_MAX_CPU_BATCH_ENTRIES = 2**20
_MAX_GPU_BATCH_ENTRIES = 2**25
# If fewer points than this fit in a batch, they are evaluated one at a time.
_MIN_POINTS_PER_BATCH = 4
# The instance attribute behind the property ``ExactGP.train_targets``.
_TRAIN_TARGETS_KEY = "_train_targets"


class Objective:
    """The log marginal likelihood plus the log density of the model's priors, in nats.

    Points have shape ``point_count x element_count x size``, as in :class:`ParameterSpace`, and values
    ``point_count x element_count``. The value at a numerical failure is minus infinity.

    Attributes:
        space: The coordinates of the model's parameters.
        log: The state that this objective shares with those from :meth:`select_rows`.
        weak_priors: Whether the default priors are added, which gives the log posterior density of the
            coordinates.
        rows: The indices of the training rows that are used, or None for all rows.
    """

    def __init__(self, space: ParameterSpace, log: EvaluationLog) -> None:
        self.space = space
        self.log = log
        self.weak_priors = True
        self.rows: Tensor | None = None
        model = space.model
        self._model = model
        self._mll = ExactMarginalLogLikelihood(model.likelihood, model)
        # The model and the MLL hold the likelihood, and so does an InducingPointKernel.
        self._likelihood_references = [
            (store, name)
            for store in map(upstream.get_submodule_store, self._mll.modules())
            for name, submodule in store.items()
            if submodule is model.likelihood
        ]
        # The dictionary entries that a row subset replaces during an evaluation.
        self._data_references: list[tuple[Any, str]] = [
            (vars(model), "train_inputs"),
            (vars(model), _TRAIN_TARGETS_KEY),
            *self._likelihood_references,
        ]

    @property
    def row_count(self) -> int:
        """The number of training rows that are used."""
        return self.space.event_shape[0] if self.rows is None else len(self.rows)

    @property
    def target_count(self) -> int:
        """The number of targets that are used: ``row_count`` times the number of tasks."""
        return self.row_count * self.space.event_shape[1:].numel()

    @property
    def is_cubic(self) -> bool:
        """Whether the model's solver for ``row_count`` rows has cubic cost."""
        return self._model.is_cubic_on(self.row_count)

    def select_rows(self, rows: Tensor | None, weak_priors: bool = True) -> Self:
        """Return an objective of the same model with these values of ``rows`` and ``weak_priors``."""
        objective = copy.copy(self)
        objective.rows = rows
        objective.weak_priors = weak_priors
        return objective

    def __call__(self, points: Tensor) -> Tensor:
        """Return the values at ``points``."""
        return self._evaluate(points, with_gradient=False)[0]

    def evaluate_with_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and the gradients at ``points``. The gradient at a failure is zero."""
        return self._evaluate(points, with_gradient=True)

    def evaluate_model(self) -> Tensor:
        """Return the value for the model's current parameters and data, without the default priors."""
        model = self._model
        inputs = model.train_inputs
        # A line search needs the same random numbers in each evaluation. A local generator slows every torch
        # call, so it is used only until the evaluation is known to be deterministic.
        generator = LocalGenerator(0)
        with generator if self.log.is_stochastic.get(self.row_count, True) else nullcontext():
            value_per_target = self._mll(model(*inputs), model.train_targets, *inputs)
        self.log.is_stochastic.setdefault(self.row_count, bool(generator.generators))
        return value_per_target.double() * self.target_count

    def _evaluate(self, points: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        """Return the values and gradients from the checkpoint if it has them, and otherwise compute them."""
        if self.log.checkpoint is None:
            return self._evaluate_in_batches(points, with_gradient)
        return self.log.checkpoint.get_or_compute(
            self.rows,
            self.log.neighbor_refresh_count,
            points,
            (self.weak_priors, with_gradient),
            lambda: self._evaluate_in_batches(points, with_gradient),
        )

    def _evaluate_in_batches(self, points: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        batch_count = math.ceil(len(points) / self._choose_points_per_batch(len(points)))
        results = [self._evaluate_batch(batch, with_gradient) for batch in points.tensor_split(batch_count)]
        self.log.evaluation_count += len(points)
        values, gradients = _concatenate_results(results)
        has_failed = ~(values + gradients.sum(-1)).isfinite()
        return values.masked_fill(has_failed, -math.inf), gradients.masked_fill(has_failed.unsqueeze(-1), 0.0)

    def _choose_points_per_batch(self, point_count: int) -> int:
        max_entries = _MAX_CPU_BATCH_ENTRIES if self.space.targets.is_cpu else _MAX_GPU_BATCH_ENTRIES
        entries_per_point = self.space.batch_shape.numel() * self.target_count**2
        points_per_batch = max_entries // entries_per_point
        if points_per_batch < _MIN_POINTS_PER_BATCH or point_count == 1:
            return 1
        return points_per_batch if self.is_cubic and self._probe_batching() else 1

    def _evaluate_batch(self, points: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        """Evaluate ``points`` as one batch. After a numerical or shape error, retry each half of them."""
        self.log.refresh_progress()
        try:
            with torch.set_grad_enabled(with_gradient):
                leaf = points.detach().requires_grad_(with_gradient)
                values = self._compute_values(leaf, batched=len(points) > 1)
                if with_gradient:
                    (gradients,) = torch.autograd.grad(values.sum(), leaf)
                else:
                    gradients = torch.zeros_like(points)
            return values.detach(), gradients
        except ProcessGroupError:
            raise
        except Exception as error:
            if not is_numerical_failure(error):
                if len(points) == 1 or not isinstance(error, SHAPE_ERRORS):
                    raise
                self.log.record_fallback(f"Smaller batches of starts, after {describe_error(error)}")
            elif len(points) == 1:
                self.log.last_error = error
                return points.new_full(points.shape[:-1], -math.inf), torch.zeros_like(points)
        halves = points.tensor_split(2)
        return _concatenate_results([self._evaluate_batch(half, with_gradient) for half in halves])

    def _compute_values(self, points: Tensor, batched: bool) -> Tensor:
        """Assign ``points`` and the row subset to the model, evaluate it, and restore it."""
        with self.space.references.restore_on_exit(*self._data_references):
            _, log_prior = self.space.assign_points(points, batched)
            if self.rows is not None:
                self._assign_row_subset(self.rows.to(self.space.targets.device))
            values = self.evaluate_model().reshape(len(points), self.space.element_count, -1).sum(-1)
        return (values + log_prior if self.weak_priors else values).cpu()

    def _assign_row_subset(self, rows: Tensor) -> None:
        """Replace the entries in ``_data_references`` by those for ``rows``. The caller restores them."""
        model = self._model
        model.train_inputs = tuple(inputs.index_select(-2, rows) for inputs in model.train_inputs)
        row_dim = -len(self.space.event_shape)
        model.train_targets = model.train_targets.index_select(row_dim, rows)
        likelihood = model.likelihood.select_rows(rows)
        for store, name in self._likelihood_references:
            store[name] = likelihood

    def _probe_batching(self) -> bool:
        """Return whether a batched evaluation equals a sequential one. The probe runs once in a job."""
        if self.log.supports_batching is None:
            shape = (3, self.space.element_count, self.space.size)
            generator = torch.Generator().manual_seed(0)
            points = 0.3 * torch.randn(shape, dtype=torch.float64, generator=generator, device="cpu")
            self.log.supports_batching = probe_batched_evaluation(
                lambda: self._compute_values(points, batched=True),
                lambda: torch.cat([self._compute_values(point, batched=False) for point in points.split(1)]),
            )
            if not self.log.supports_batching:
                self.log.record_fallback("One start at a time, as a batched evaluation did not match")
        return self.log.supports_batching


def _concatenate_results(results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    values, gradients = zip(*results, strict=True)
    return torch.cat(values), torch.cat(gradients)
