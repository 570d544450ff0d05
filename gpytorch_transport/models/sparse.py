"""The inducing-point model."""

import numpy as np
from torch import Tensor, nn

from .._core.validation import require_count
from ..likelihoods import TransportLikelihoodBase
from ..solvers.inducing import InducingSolverFactory
from ..solvers.vecchia.search import SpatialIndex
from . import data
from .exact import TransportExactGP


class TransportSparseGP(TransportExactGP):
    """A transport process that is approximated by inducing points, for smooth functions of many columns.

    Subclass it as you would ``TransportExactGP``, and do not wrap the kernel in an ``InducingPointKernel``.
    Its objective is a lower bound on the log marginal likelihood for every elliptical copula. With ``m``
    inducing points, a training step takes ``O(n m^2)`` time and ``O(n + m^2)`` memory.

    Args:
        train_inputs: One ``batch x n x d`` tensor, or None.
        train_targets: ``batch x n`` targets in data units, or None.
        likelihood: A transport likelihood with one output.
        inducing_points: An ``m x d`` tensor, or the number of evenly spaced training rows to use.
        learn_inducing_locations: Whether the inducing points are trained with the hyperparameters.

    Raises:
        TypeError: If ``likelihood`` has several tasks.
        ValueError: If there are several input tensors, ``inducing_points`` is a count and ``train_inputs``
            is None, or the data are invalid.

    Examples:
        >>> import gpytorch
        >>> import torch
        >>> from gpytorch_transport import TransportLikelihood, TransportSparseGP
        >>> class Model(TransportSparseGP):
        ...     def __init__(self, x, y, likelihood):
        ...         super().__init__(x, y, likelihood, inducing_points=12)
        ...         self.kernel = gpytorch.kernels.MaternKernel()
        ...
        ...     def forward(self, x):
        ...         return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))
        >>> x = torch.linspace(0, 10, 200)
        >>> model = Model(x, x.sin(), TransportLikelihood()).eval()
        >>> model.inducing_points.shape
        torch.Size([12, 1])
        >>> model(torch.tensor([1.5, 4.5])).mean.round().tolist()
        [1.0, -1.0]
    """

    def __init__(
        self,
        train_inputs: data.Inputs | None,
        train_targets: Tensor | None,
        likelihood: TransportLikelihoodBase,
        inducing_points: int | Tensor = 500,
        learn_inducing_locations: bool = False,
    ) -> None:
        data.require_one_output(likelihood, self)
        super().__init__(train_inputs, train_targets, likelihood)
        self._solver_factory = InducingSolverFactory()
        if self.train_inputs is not None and len(self.train_inputs) > 1:
            raise ValueError(
                f"train_inputs must be one tensor, like inducing_points, but got {len(self.train_inputs)}. "
                "Concatenate their columns."
            )
        if isinstance(inducing_points, Tensor):
            (points,) = data.convert_inputs(inducing_points, "inducing_points")
            require_count(points.shape[-2], "The number of inducing_points")
            if self.train_inputs is not None:
                data.check_compatible_inputs([points], "inducing_points", self.train_inputs)
        elif self.train_inputs is None:
            raise ValueError("inducing_points cannot be chosen without train_inputs. Pass them as a tensor.")
        else:
            point_count = require_count(inducing_points, "inducing_points")
            points = _select_inducing_points(self.train_inputs[0], point_count)
        points = data.convert_to_float(points, self.train_inputs or [points]).detach().clone()
        self.inducing_points = nn.Parameter(points, requires_grad=learn_inducing_locations)


def _select_inducing_points(x: Tensor, max_count: int) -> Tensor:
    """Select up to ``max_count`` distinct rows that cover ``x`` evenly. All batch elements share them."""
    rows = x.detach().flatten(0, -2)
    rows = rows[SpatialIndex.from_standardized_inputs(rows).order]
    # Deduplicate all the rows only if the first `max_count` contain duplicates.
    for candidates in (rows[:max_count], rows):
        _, first_indices = np.unique(candidates.cpu().numpy(), axis=0, return_index=True)
        if len(first_indices) >= max_count:
            break
    return rows[np.sort(first_indices)[:max_count].tolist()]
