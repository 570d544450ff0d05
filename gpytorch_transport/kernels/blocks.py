"""Matrices that are evaluated one block at a time, each block with a pullback for its gradient.

Autograd makes about forty passes over memory for a Matern block, and these closed forms make about fifteen.
They use only operations that NumPy and torch have in common. On a CPU, NumPy runs them on the calling thread,
so that torch's thread pool never competes with that of SciPy's LAPACK. When the two pools share two cores,
they stall for about 100 ms in each training step.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from types import EllipsisType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

#: A NumPy array or a tensor, depending on ``Tape.xp``.
Array = Any
#: Takes the gradient with respect to a block, and accumulates the gradients of its inputs on the tape.
Pullback = Callable[[Array], None]
#: Takes slices of rows and columns, and returns that block of a matrix and its pullback.
BlockFunction = Callable[[slice, slice], tuple[Array, Pullback]]


class WatchedArray(NamedTuple):
    """An array, and the array of the same shape in which its gradient is accumulated."""

    value: Array
    grad: Array

    def select(self, *index: int | slice | EllipsisType) -> WatchedArray:
        """Index both arrays. The results are views, so gradients accumulate in the original."""
        return WatchedArray(self.value[index], self.grad[index])


class Tape:
    """Records the tensors from which blocks are computed, and accumulates their gradients.

    Args:
        batch_shape: The batch shape of every block.
        use_numpy: Whether closed forms compute with NumPy instead of torch.
        is_recording: Whether blocks that use autograd build a graph, which their pullbacks need.

    Attributes:
        xp: The array library, ``numpy`` or ``torch``.
        tensors: The recorded tensors.
    """

    def __init__(self, batch_shape: torch.Size, use_numpy: bool, is_recording: bool = False) -> None:
        self.batch_shape = batch_shape
        self.is_recording = is_recording
        self.xp: ModuleType = np if use_numpy else torch
        self.tensors: list[Tensor] = []
        self._gradients: list[Tensor] = []

    def as_array(self, tensor: Tensor) -> Array:
        """Convert ``tensor`` to a detached array of the library ``xp`` that shares its memory."""
        return tensor.detach().numpy() if self.xp is np else tensor.detach()

    def watch(self, tensor: Tensor, event_dim_count: int = 2) -> WatchedArray:
        """Record ``tensor`` in float64 for a closed form. All but its last dimensions are broadcast."""
        if tensor.shape[:-event_dim_count] != self.batch_shape:
            tensor = tensor.expand(*self.batch_shape, *tensor.shape[-event_dim_count:])
        tensor = tensor.double()
        return WatchedArray(self.as_array(tensor), self.as_array(self._record_tensor(tensor)))

    def create_leaf(self, tensor: Tensor) -> Tensor:
        """Record ``tensor``, and return a leaf whose ``grad`` autograd accumulates in place on this tape."""
        if not tensor.requires_grad:
            return tensor
        leaf = tensor.detach().requires_grad_()
        leaf.grad = self._record_tensor(tensor)
        return leaf

    def pop_gradients(self) -> list[Tensor]:
        """Return the accumulated gradient of each of ``tensors``, and reset the accumulators to zero."""
        gradients = [gradient.clone() for gradient in self._gradients]
        for gradient in self._gradients:
            gradient.zero_()
        return gradients

    def backpropagate_to(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Backpropagate the accumulated gradients to ``leaves``, from which ``tensors`` were computed."""
        pairs = [
            (tensor, gradient)
            for tensor, gradient in zip(self.tensors, self._gradients, strict=True)
            if tensor.requires_grad
        ]
        if not pairs:
            return [torch.zeros_like(leaf) for leaf in leaves]
        tensors, grads = zip(*pairs, strict=True)
        return list(torch.autograd.grad(tensors, leaves, grads, retain_graph=True, materialize_grads=True))

    def _record_tensor(self, tensor: Tensor) -> Tensor:
        """Append ``tensor`` to ``tensors``, and return its gradient accumulator."""
        self.tensors.append(tensor)
        self._gradients.append(torch.zeros_like(tensor))
        return self._gradients[-1]


def differentiate_blocks(tape: Tape, function: Callable[[slice, slice], Tensor]) -> BlockFunction:
    """Add pullbacks, by autograd, to a ``function`` that computes blocks from the leaves of ``tape``."""

    def evaluate_block(rows: slice, columns: slice) -> tuple[Array, Pullback]:
        with torch.set_grad_enabled(tape.is_recording):
            value = function(rows, columns)

        def pullback(grad: Tensor) -> None:
            if value.requires_grad:
                value.backward(grad.sum_to_size(value.shape).to(value.dtype))

        return value.detach(), pullback

    return evaluate_block


def add_blocks(terms: Sequence[BlockFunction]) -> BlockFunction:
    """Build the sum of several matrices."""
    if len(terms) == 1:
        return terms[0]

    def evaluate_block(rows: slice, columns: slice) -> tuple[Array, Pullback]:
        values, term_pullbacks = zip(*(term(rows, columns) for term in terms), strict=True)

        def pullback(grad: Array) -> None:
            for term_pullback in term_pullbacks:
                term_pullback(grad)

        return reduce(add, values), pullback

    return evaluate_block


def multiply_blocks(first: BlockFunction, second: BlockFunction) -> BlockFunction:
    """Build the elementwise product of two matrices."""

    def evaluate_block(rows: slice, columns: slice) -> tuple[Array, Pullback]:
        first_value, first_pullback = first(rows, columns)
        second_value, second_pullback = second(rows, columns)

        def pullback(grad: Array) -> None:
            first_pullback(grad * second_value)
            second_pullback(grad * first_value)

        return first_value * second_value, pullback

    return evaluate_block


def build_constant(constant: WatchedArray) -> BlockFunction:
    """Build a matrix whose entries all equal ``constant``, which has shape ``batch x 1 x 1``."""

    def pullback(grad: Array) -> None:
        constant.grad[..., 0, 0] += grad.sum((-2, -1))

    return lambda rows, columns: (constant.value, pullback)


def build_inner_products(tape: Tape, left: WatchedArray, right: WatchedArray) -> BlockFunction:
    """Build ``left.mT @ right``, for features of shape ``batch x k x n``."""

    def evaluate_block(rows: slice, columns: slice) -> tuple[Array, Pullback]:
        row_features = left.value[..., rows]
        column_features = right.value[..., columns]

        def pullback(grad: Array) -> None:
            grad = tape.xp.asarray(grad, dtype=row_features.dtype)
            left.grad[..., rows] += column_features @ grad.mT
            right.grad[..., columns] += row_features @ grad

        return row_features.mT @ column_features, pullback

    return evaluate_block


def build_squared_distances(tape: Tape, points: WatchedArray) -> BlockFunction:
    """Build the squared distances between ``batch x d x n`` points, as one product of augmented points."""
    xp = tape.xp
    x = points.value
    squared_norms = (x * x).sum(-2)[..., None, :]
    left = xp.concatenate([x, xp.ones_like(squared_norms), squared_norms], axis=-2)
    right = xp.concatenate([-2 * x, squared_norms, xp.ones_like(squared_norms)], axis=-2)

    def evaluate_block(rows: slice, columns: slice) -> tuple[Array, Pullback]:
        def pullback(grad: Array) -> None:
            grad = xp.asarray(grad, dtype=x.dtype)
            for updated, opposite, weights in ((rows, columns, grad.mT), (columns, rows, grad)):
                # The first d rows are weighted sums of the opposite points, and the last sums the weights.
                sums = left[..., :-1, opposite] @ weights
                points.grad[..., updated] += 2 * (x[..., updated] * sums[..., -1:, :] - sums[..., :-1, :])

        return left[..., rows].mT @ right[..., columns], pullback

    return evaluate_block


def apply_matern_profile(tape: Tape, squared_distances: BlockFunction, nu: float) -> BlockFunction:
    """Apply a Matern function to squared distances ``s``, overwriting their blocks.

    With ``r = sqrt(s)``, the function is ``(1 + r) exp(-r)`` for ``nu`` of 3/2, ``(1 + r + s/3) exp(-r)`` for
    5/2, and ``exp(-s)`` for infinity.
    """
    xp = tape.xp

    def evaluate_block(rows: slice, columns: slice) -> tuple[Array, Pullback]:
        square, distance_pullback = squared_distances(rows, columns)
        # In each branch, the derivative with respect to s is coefficient * unscaled_derivative.
        if nu == math.inf:
            value = xp.exp(xp.negative(square, out=square), out=square)
            unscaled_derivative = value
            coefficient = -1.0
        else:
            linear_term = xp.sqrt(xp.abs(square, out=square))  # Rounding can make a zero slightly negative.
            decay = -linear_term
            xp.exp(decay, out=decay)
            linear_term += 1
            linear_term *= decay
            if nu == 1.5:
                value = linear_term
                unscaled_derivative = decay
                coefficient = -1 / 2
            else:
                square *= decay
                square *= 1 / 3
                square += linear_term
                value = square
                unscaled_derivative = linear_term
                coefficient = -1 / 6

        def pullback(grad: Array) -> None:
            grad = grad * unscaled_derivative
            grad *= coefficient
            distance_pullback(grad)

        return value, pullback

    return evaluate_block
