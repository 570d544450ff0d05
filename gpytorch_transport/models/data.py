"""Validate and convert the inputs and targets of a model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import gpytorch
import torch
from gpytorch.utils.warnings import GPInputWarning
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor, nn

from .._core.validation import (
    require_broadcast,
    require_event_shape,
    require_finite,
    require_real,
    warn_at_caller,
)
from ..kernels.traits import takes_indices
from ..likelihoods import TransportLikelihoodBase
from ..transports import Warp

Inputs = Tensor | Iterable[Tensor]

# The tolerated rounding error of the latent targets, as a fraction of their standard deviation.
_MAX_RELATIVE_ROUNDING_ERROR = 1e-4

_allows_training_inputs = ContextVar("allows_training_inputs", default=False)


def convert_inputs(inputs: Inputs, name: str) -> tuple[Tensor, ...]:
    """Convert one or several input tensors to a tuple of ``batch x n x d`` tensors.

    Args:
        inputs: A tensor or a sequence of tensors. One of shape ``n`` becomes ``n x 1``.
        name: The name of the argument, for error messages.

    Raises:
        TypeError: If an input is not a real tensor.
        ValueError: If an input is a scalar or is not finite, or the row counts differ.
    """
    tensors = tuple(inputs) if isinstance(inputs, list | tuple | Iterator) else (inputs,)
    matrices: list[Tensor] = []
    for position, tensor in enumerate(tensors):
        label = name if len(tensors) == 1 else f"{name}[{position}]"
        require_real(tensor, label)
        if tensor.dim() == 0:
            raise ValueError(f"{label} must have shape n x d or n, but is a scalar.")
        matrix = tensor.unsqueeze(-1) if tensor.dim() == 1 else tensor
        require_finite(matrix, label, row_dim=-2)
        if matrices and matrix.shape[-2] != matrices[0].shape[-2]:
            raise ValueError(
                f"{label} has {matrix.shape[-2]} rows, but {name}[0] has {matrices[0].shape[-2]}."
            )
        matrices.append(matrix)
    return tuple(matrices)


def convert_to_float(targets: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Convert ``targets`` to the floating-point dtype in which a model with these ``inputs`` computes."""
    dtype = torch.promote_types(targets.dtype, inputs[0].dtype)
    return targets.to(dtype if dtype.is_floating_point else torch.get_default_dtype())


def get_row_dim(likelihood: TransportLikelihoodBase) -> int:
    """Return the dimension of the targets that indexes rows: -1, or -2 if there are tasks."""
    return -1 - len(likelihood.task_shape)


def check_compatible_inputs(inputs: Sequence[Tensor], name: str, train_inputs: Sequence[Tensor]) -> None:
    """Raise unless ``inputs`` can be appended to ``train_inputs``, by count, shape and dtype."""
    if len(inputs) != len(train_inputs):
        raise ValueError(
            f"{name} must be {len(train_inputs)} tensor(s), as in training, but got {len(inputs)}."
        )
    for x, train_x in zip(inputs, train_inputs, strict=True):
        if x.shape[-1] != train_x.shape[-1]:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but the training inputs have {train_x.shape[-1]} "
                f"column(s). Pass shape n x {train_x.shape[-1]}."
            )
        require_broadcast(x.shape[:-2], name, train_x.shape[:-2], "the training inputs")
        _require_compatible_dtype(x, name, train_x, "the training inputs")


def check_targets(
    targets: Tensor,
    name: str,
    inputs: Sequence[Tensor],
    likelihood: TransportLikelihoodBase,
    allow_empty: bool = False,
) -> None:
    """Raise unless ``targets`` has a finite value for each row of ``inputs`` and each task."""
    event_shape = (inputs[0].shape[-2], *likelihood.task_shape)
    require_real(targets, name)
    require_event_shape(targets, name, event_shape)
    if not (targets.numel() or allow_empty):
        raise ValueError(
            f"{name} has no rows. Pass at least one, or pass None as the data for a model of the prior."
        )
    require_finite(targets, name, -len(event_shape))
    batch_shape = targets.shape[: -len(event_shape)]
    require_broadcast(batch_shape, name, inputs[0].shape[:-2], "the inputs")
    if not likelihood.task_shape:
        require_broadcast(batch_shape, name, likelihood.get_target_warp().batch_shape, "the warp")
    _require_compatible_dtype(targets, name, inputs[0], "the inputs")


def check_input_dtype(inputs: Sequence[Tensor], name: str, model: nn.Module) -> None:
    """Raise if all ``inputs`` are integers, on which most kernels fail, unless ``model`` takes indices."""
    if any(x.is_floating_point() for x in inputs):
        return
    if not takes_indices(model):
        raise TypeError(
            f"{name} has dtype {inputs[0].dtype}, but kernels need floating point. Convert it with "
            ".float() or .double(); if it holds indices, call .long() on it in forward."
        )


def _require_compatible_dtype(values: Tensor, name: str, reference: Tensor, reference_name: str) -> None:
    """Raise if ``values`` is float64 and ``reference`` is float32."""
    if values.dtype == torch.float64 and reference.dtype == torch.float32:
        raise TypeError(
            f"{name} has dtype {values.dtype}, but {reference_name} have {reference.dtype}. Convert one of "
            "them, with .double() or .float()."
        )


def require_one_output(likelihood: TransportLikelihoodBase, model: nn.Module) -> None:
    """Raise if ``likelihood`` has tasks, which the approximate solvers do not support."""
    if getattr(likelihood, "task_shape", ()):
        raise TypeError(
            f"{type(model).__name__} has one output. Use a batch of targets and hyperparameters, pass the "
            "task as an input column for IndexKernel, or use TransportExactGP."
        )


@contextmanager
def allow_training_inputs() -> Iterator[None]:
    """Disable :func:`warn_of_training_inputs` in this thread. ``settings.debug`` would affect all threads."""
    with _allows_training_inputs.set(True):
        yield


def warn_of_training_inputs(inputs: Sequence[Tensor], train_inputs: Sequence[Tensor]) -> None:
    """Warn as GPyTorch does, because a prediction at ``train_inputs`` is often meant as a training step."""
    is_enabled = gpytorch.settings.debug.on() and not _allows_training_inputs.get()
    if is_enabled and all(map(torch.equal, inputs, train_inputs, strict=True)):
        warn_at_caller(
            "The input matches the stored training data. Call model.train() to compute a loss.",
            GPInputWarning,
        )


@torch.no_grad()
def warn_of_rounding(warp: Warp, y: Tensor, likelihood: TransportLikelihoodBase) -> None:
    """Warn if ``warp`` maps the float32 targets ``y`` with a large rounding error.

    Call it after a fit: a fit that is limited by rounding stops where the error has become significant.
    """
    if y.dtype == torch.float64:
        return
    row_dim = get_row_dim(likelihood)
    exact_latent = warp.to_latent(y.double())
    error_stddev = (warp.to_latent(y) - exact_latent).std(row_dim, correction=0)
    latent_stddev = exact_latent.std(row_dim, correction=0)
    if ((error_stddev > _MAX_RELATIVE_ROUNDING_ERROR * latent_stddev) & (latent_stddev > 0)).any():
        warn_at_caller(
            f"In float32 the targets lose most of their digits under {warp.describe()}, so the fit may be "
            "poor. Use float64, or put a Rescale before the warp that scales the targets to about 1.",
            NumericalWarning,
        )
