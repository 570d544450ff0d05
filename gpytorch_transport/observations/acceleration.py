"""Accelerate a batch of fixed-point iterations by Anderson extrapolation, with damping where needed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY_LENGTH = 3
_DAMPING_FACTOR = 0.7
_MIN_STEP_SIZE = 0.3


class AndersonAccelerator:
    """Proposes the next ``batch x size`` iterate. Batch elements do not affect each other."""

    def __init__(self) -> None:
        self._history: list[tuple[Tensor, Tensor]] = []
        self._previous_error: Tensor | float = math.inf
        self._step_size: Tensor | float = 1.0

    def propose_iterates(
        self, iterate: Tensor, update: Tensor, error: Tensor, normalize_update: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Propose two next iterates.

        Args:
            iterate: The current iterate.
            update: What one undamped iteration would add to ``iterate``.
            error: The norm of ``update``, of the batch shape.
            normalize_update: A linear map that brings the entries of an update to a common scale.

        Returns:
            The damped iterate, whose step size shrinks when ``error`` increases, and the extrapolated one.
        """
        damping = torch.where(error > self._previous_error, _DAMPING_FACTOR, torch.ones_like(error))
        self._previous_error = error
        self._step_size = (self._step_size * damping).clamp_min(_MIN_STEP_SIZE)
        step_size = self._step_size.unsqueeze(-1)
        history = self._history
        self._history = [*history, (iterate, update)][-_HISTORY_LENGTH:]
        damped = iterate + step_size * update
        if not history:
            return damped, damped
        past_iterates, past_updates = (torch.stack(tensors) for tensors in zip(*history, strict=True))
        with torch.no_grad():  # Regularized least squares finds the combination with the smallest update.
            differences = normalize_update(past_updates - update).movedim(0, -2)
            gram = differences @ differences.mT
            gram.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-6).add_(1e-100)
            weights = torch.linalg.solve_ex(
                gram, differences @ -normalize_update(update).unsqueeze(-1)
            ).result
        correction = (weights.movedim(-2, 0) * (past_iterates + step_size * past_updates - damped)).sum(0)
        return damped, damped + correction
