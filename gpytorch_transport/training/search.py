"""The search that ``fit`` runs: successive halving of the starting points, then a final optimization.

A stage is the objective on one row subset. The subsets grow, and the last stage has all rows.
"""

import math
from typing import NoReturn

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._core.errors import SHAPE_ERRORS
from ..solvers.distributed import ProcessGroupError
from .jobs import advance_progress, describe_error
from .objective import Objective
from .optimizers import (
    MAX_DENSE_SIZE,
    Optimum,
    Rprop,
    build_block_covariance,
    estimate_covariance_root,
    gather_points,
    maximize_with_bfgs,
)
from .policy import get_training_policy
from .starts import StartDistribution

# The tolerance of BFGS in every stage but the last, in nats.
_SUBSET_TOLERANCE = 0.5
# Rprop on all rows has converged when this many steps together gain less than the tolerance.
_RPROP_CONVERGENCE_WINDOW = 10


class MultiStartSearch:
    """Maximizes an objective from several starting points, and tracks the best point so far.

    Args:
        objective: The objective on all rows.
        generator: The source of the starting points, row subsets and mini-batches.
        progress_bar: A progress bar whose total is 1.
        max_steps: The maximum step count of each run of the final optimizer.
        tolerance: The convergence tolerance on all rows, in nats per target.

    Attributes:
        best_point: The best ``1 x element_count x size`` point of the current stage, or None if no start has
            been evaluated. It is kept up to date for the case of an interrupt.
        converged: Whether the final optimization converged.
        start_count: The number of starting points.
        failed_start_count: The number of starting points without a finite value after the first round.
    """

    def __init__(
        self,
        objective: Objective,
        generator: torch.Generator,
        progress_bar: tqdm,
        max_steps: int,
        tolerance: float,
    ) -> None:
        self.best_point: Tensor | None = None
        self.converged = True
        self.start_count = 0
        self.failed_start_count = 0
        self._objective = objective
        self._space = objective.space
        self._log = objective.log
        self._generator = generator
        self._progress_bar = progress_bar
        self._max_steps = max_steps
        self._tolerance = tolerance * objective.space.event_shape.numel()
        self._policy = get_training_policy()
        # The best value that BFGS has reported, and its objective. Values of two stages are not comparable.
        self._best_value = -math.inf
        self._best_value_objective: Objective | None = None

    def run(self, start_count: int | None, method: str, batch_size: int | None) -> None:
        """Run the search and set the attributes. The arguments are those of ``fit``.

        Raises:
            RuntimeError: If every start fails numerically.
        """
        distribution = StartDistribution(self._space, self._generator)
        initial_point = self._space.read_parameters()
        stages = self._build_stages()
        self.start_count = start_count or _choose_start_count(distribution, len(stages))

        samples = distribution.sample_near_center(self._policy.samples_per_start * self.start_count)
        typical_point = torch.where(distribution.is_frequency, samples[:1], distribution.center)
        values = self._probe_row_subset(stages[0], samples) if len(stages) > 1 else None
        if values is None:
            stages = stages[-1:]
            values = stages[0](samples)
        samples = gather_points(samples, values.argsort(dim=0, descending=True, stable=True))
        start_points = torch.cat([initial_point, typical_point, samples])[: self.start_count]

        step_sizes = torch.where(distribution.is_frequency, 0.1, 0.3).double()
        candidates = self._run_successive_halving(stages[0], start_points, step_sizes)
        if method == "rprop":
            optimum = self._optimize_with_rprop(candidates[:1], step_sizes / 3, batch_size)
        else:
            optimum = self._optimize_in_stages(stages, candidates)

        # Early stages use default priors and row subsets, so they may miss an optimum at the initial point.
        if not (self._objective(initial_point) <= optimum.value).all():
            initial_optimum = self._refine_optimum(
                self._objective, _wrap_point(initial_point), self._tolerance
            )
            optimum = _rank_optima([optimum, initial_optimum])[0]
        if self._space.is_weight.any():
            optimum = self._refine_with_new_neighbors(optimum)
        if optimum.value.isinf().any():
            self._raise_all_starts_failed()
        self.best_point = optimum.point
        self.converged = optimum.converged

    def keep_initial_point_if_better(self) -> None:
        """Compare ``best_point`` with the model's parameters on all rows, and keep the better of the two.

        After an interrupt, ``best_point`` may be the best only on a row subset.
        """
        assert self.best_point is not None
        points = torch.cat([self._space.read_parameters(), self.best_point])
        self.best_point = gather_points(points, self._objective(points).argmax(0, keepdim=True))

    def _build_stages(self) -> list[Objective]:
        """Return the log posterior on nested row subsets of increasing size, and then on all rows."""
        policy = self._policy
        row_count = self._space.event_shape[0]
        row_order = self._space.model.order_rows(self._generator, policy.max_halving_rows)
        subset_count = math.ceil(
            math.log(max(row_count / policy.max_halving_rows, 1), policy.max_stage_growth)
        )
        first_size = min(policy.max_halving_rows, row_count // 2)
        sizes = [
            round(first_size * (row_count / first_size) ** (index / subset_count))
            for index in range(subset_count)
        ]
        if not self._objective.is_cubic:
            powers = range(subset_count, 0, -1)
            later_sizes = (row_count // policy.approximate_stage_growth**power for power in powers)
            sizes[1:] = [size for size in later_sizes if size >= policy.min_approximate_rows]
        subset_stages = [self._objective.select_rows(row_order[:size].sort().values) for size in sizes]
        return [*subset_stages, self._objective.select_rows(None)]

    def _probe_row_subset(self, objective: Objective, points: Tensor) -> Tensor | None:
        """Return the values of ``points`` on a row subset, or None if the model needs all rows.

        That is the case for a model that holds its own tensor with one entry for each row.
        """
        try:
            values = objective(points)
        except ProcessGroupError:
            raise
        except SHAPE_ERRORS as error:
            cause = describe_error(error)
        else:
            if values.isfinite().any():
                return values
            cause = "every start failed on a subset"
        self._log.record_fallback(f"All rows in place of row subsets, after {cause}")
        return None

    def _run_successive_halving(self, objective: Objective, points: Tensor, step_sizes: Tensor) -> Tensor:
        """Run Rprop from all ``points``, and discard the worse half of them after each round.

        Returns:
            The remaining points whose values are finite, from best to worst.
        """
        round_count = self._policy.halving_rounds
        step_count = self._policy.steps_per_round
        optimizer = Rprop(points, step_sizes)
        for round_index in range(round_count):
            for step_index in range(step_count):
                optimizer.step(objective.evaluate_with_gradient)
                if optimizer.best_values.isfinite().any(0).all():
                    best_index = optimizer.best_values.argmax(0, keepdim=True)
                    self.best_point = gather_points(optimizer.best_points, best_index)
                completed_rounds = round_index + (step_index + 1) / step_count
                advance_progress(self._progress_bar, 0.3 * completed_rounds / round_count)
            if round_index == 0:
                self.failed_start_count = int(optimizer.best_values.isinf().any(1).sum())
                if self.best_point is None:
                    self._raise_all_starts_failed()
            optimizer.keep_best(math.ceil(len(optimizer.best_points) / 2))
        return optimizer.best_points[optimizer.best_values.isfinite().all(1)]

    def _optimize_in_stages(self, stages: list[Objective], candidates: Tensor) -> Optimum:
        """Run BFGS in each stage, from the optima and the curvature of the previous stage."""
        optima = [_wrap_point(point) for point in candidates.split(1)]
        if self._space.is_weight.any():  # Network weights overfit a row subset, so optimize on all rows.
            stages = stages[-1:]
            optima = optima[:1]
        for index, stage in enumerate(stages):
            if index > 0:
                max_count = 2 if index == 1 else 1
                optima = _transfer_optima(optima, stages[index - 1], stage, max_count)
            is_last = index == len(stages) - 1
            objective = self._objective if is_last else stage
            tolerance = self._tolerance if is_last else _SUBSET_TOLERANCE
            optima = _rank_optima([self._refine_optimum(objective, optimum, tolerance) for optimum in optima])
            self.best_point = optima[0].point
            row_fraction = stage.row_count / self._objective.row_count
            advance_progress(self._progress_bar, 0.3 + 0.7 * row_fraction ** (1 + stage.is_cubic))
        return optima[0]

    def _refine_optimum(self, objective: Objective, start: Optimum, tolerance: float) -> Optimum:
        """Run BFGS from ``start``. If it has no covariance, estimate one where that is cheap."""
        policy = self._policy
        if objective.is_cubic:
            max_cheap_rows = policy.max_halving_rows
        else:
            max_cheap_rows = policy.approximate_stage_growth * policy.min_approximate_rows
        is_cheap = objective.row_count <= max_cheap_rows
        covariance = start.covariance
        if covariance is None and start.point.numel() <= MAX_DENSE_SIZE and is_cheap:
            dtype = self._space.targets.dtype
            root = estimate_covariance_root(objective.evaluate_with_gradient, start.point, dtype)
            covariance = build_block_covariance(root)

        def record_improvement(optimum: Optimum) -> None:
            if self._best_value_objective is not objective or optimum.value.sum() > self._best_value:
                self.best_point = optimum.point
                self._best_value = optimum.value.sum().item()
                self._best_value_objective = objective
                self._progress_bar.set_postfix_str(f"{objective.row_count} rows", refresh=False)

        # On many rows the objective is nearly quadratic. If its curvature is known, then one step with a
        # small gain indicates convergence.
        max_stalled_steps = 3 if objective.is_cubic or is_cheap or covariance is None else 1
        return maximize_with_bfgs(
            objective.evaluate_with_gradient,
            start.point,
            tolerance,
            self._max_steps,
            covariance,
            record_improvement,
            max_stalled_steps,
        )

    def _refine_with_new_neighbors(self, optimum: Optimum) -> Optimum:
        """Repeat the neighbor search and BFGS, since a network has moved the inputs since the last search."""
        for _ in range(self._policy.neighbor_refreshes):
            if self._space.model.reset_solver_cache():
                self._log.neighbor_refresh_count += 1
                optimum = self._refine_optimum(self._objective, optimum, self._tolerance)
        return optimum

    def _optimize_with_rprop(self, start: Tensor, step_sizes: Tensor, batch_size: int | None) -> Optimum:
        """Run Rprop from ``start`` on mini-batches, and then on all rows."""
        mini_batch_point = self._run_mini_batches(start, step_sizes, batch_size)
        # Mini-batches give a composite likelihood, whose optimum differs from that on all rows. The first
        # step therefore compares their result with the start.
        optimizer = Rprop(torch.cat([mini_batch_point, start]), step_sizes)
        history = []
        for step_index in range(self._max_steps):
            optimizer.step(self._objective.evaluate_with_gradient)
            optimizer.keep_best(1)
            self.best_point = optimizer.best_points
            history.append(optimizer.best_values.sum().item())
            advance_progress(self._progress_bar, 0.6 + 0.4 * step_index / self._max_steps)
            if step_index >= _RPROP_CONVERGENCE_WINDOW:
                gain = history[-1] - history[-1 - _RPROP_CONVERGENCE_WINDOW]
                if gain < self._tolerance:
                    return Optimum(optimizer.best_points, optimizer.best_values, converged=True)
        return Optimum(optimizer.best_points, optimizer.best_values)

    def _run_mini_batches(self, start: Tensor, step_sizes: Tensor, batch_size: int | None) -> Tensor:
        """Return the point after the mini-batch steps, or ``start`` if mini-batches cannot be used."""
        row_count = self._objective.row_count
        batch_size = batch_size or min(math.ceil(row_count / 2), self._policy.max_default_batch_size)
        if batch_size >= row_count:
            return start
        step_count = self._policy.mini_batch_steps
        optimizer = Rprop(start, step_sizes)
        for step_index in range(step_count):
            permutation = torch.randperm(row_count, generator=self._generator, device="cpu")
            rows = permutation[:batch_size].sort().values
            objective = self._objective.select_rows(rows, self._objective.weak_priors)
            if step_index == 0 and self._probe_row_subset(objective, start) is None:
                break
            optimizer.step(objective.evaluate_with_gradient)
            advance_progress(self._progress_bar, 0.3 + 0.3 * step_index / step_count)
        return optimizer.points

    def _raise_all_starts_failed(self) -> NoReturn:
        error = self._log.last_error
        cause = "The likelihood was not finite." if error is None else describe_error(error)
        raise RuntimeError(
            f"All {self.start_count} starts failed, and the model is unchanged. The last failure: {cause}"
        ) from error


def _choose_start_count(distribution: StartDistribution, stage_count: int) -> int:
    """Return the default of ``starts``. Frequencies cause many local optima, and many rows cause few."""
    if distribution.is_frequency.any():
        return 32
    return 8 if stage_count > 1 else 16


def _wrap_point(point: Tensor) -> Optimum:
    """Return ``point`` as an optimum that has not been evaluated, and so has the value minus infinity."""
    return Optimum(point, point.new_full(point.shape[:-1], -math.inf))


def _transfer_optima(
    optima: list[Optimum], previous_stage: Objective, stage: Objective, max_count: int
) -> list[Optimum]:
    """Return the ``max_count`` best optima in ``stage``, with covariances scaled to its row count."""
    if len(optima) > 1:
        optima = [Optimum(each.point, stage(each.point), covariance=each.covariance) for each in optima]
        optima = _rank_optima(optima)[:max_count]
    row_ratio = stage.row_count / previous_stage.row_count
    has_same_solver = stage.is_cubic == previous_stage.is_cubic
    for optimum in optima:
        if optimum.covariance is not None:
            optimum.covariance = optimum.covariance / row_ratio if has_same_solver else None
    return optima


def _rank_optima(optima: list[Optimum]) -> list[Optimum]:
    """Sort ``optima`` from best to worst. The first gets the best point of each independent batch element."""
    optima = sorted(optima, key=lambda optimum: -optimum.value.sum().item())
    best_values, best_index = torch.cat([optimum.value for optimum in optima]).max(0, keepdim=True)
    best_point = gather_points(torch.cat([optimum.point for optimum in optima]), best_index)
    return [Optimum(best_point, best_values, optima[0].converged, optima[0].covariance), *optima[1:]]
