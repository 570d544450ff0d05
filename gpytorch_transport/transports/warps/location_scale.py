"""An affine warp whose coefficients depend on the inputs."""

from collections.abc import Sequence
from typing import NoReturn, override

import torch
from gpytorch.priors import NormalPrior, Prior
from torch import Tensor, nn

from ..._core.validation import require_finite
from ..layer import Layer
from .rescale import Rescale
from .warp import Warp

_MISSING_INPUTS_MESSAGE = "LocationScale needs the inputs x. Use warp.at(x), which returns an ordinary warp."


class LocationScale(Warp):
    """The warp ``(y - location(x)) / exp(log_scale(x))``, whose scale applies to both signal and noise.

    It can be evaluated only through :meth:`~Warp.at`. It has no ``batch_shape`` argument: for a batch, pass
    modules that have one.

    Args:
        location: A module that maps ``... x n x d`` inputs to ``... x n`` values, such as a GPyTorch mean, a
            :class:`Curve` or a network with one output. None means zero.
        log_scale: A module of the same kind for the logarithm of the scale. None means zero.

    Raises:
        TypeError: If both arguments are None, or one is neither None nor a module.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Curve, LocationScale
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> warp = LocationScale(log_scale=Curve(x))
        >>> warp.at(x).to_latent(torch.tensor([3.0, 4.0])).tolist()
        [3.0, 4.0]
    """

    depends_on_inputs = True

    def __init__(self, location: nn.Module | None = None, log_scale: nn.Module | None = None) -> None:
        super().__init__()
        has_valid_types = isinstance(location, nn.Module | None) and isinstance(log_scale, nn.Module | None)
        if not has_valid_types or (location is None and log_scale is None):
            raise TypeError(
                "LocationScale needs a module as its location, its log_scale or both, such as "
                f"log_scale=Curve(train_x), but got {location!r} and {log_scale!r}."
            )
        self.location = location
        self.log_scale = log_scale

    @override
    def at(self, x: Tensor | None) -> Warp:
        if x is None:
            raise TypeError(
                "LocationScale needs the inputs x. Pass the output of a transport model to the likelihood."
            )
        if x.dim() == 1:
            x = x.unsqueeze(-1)
        location, log_scale = torch.broadcast_tensors(
            self._evaluate_module("location", x), self._evaluate_module("log_scale", x)
        )
        return Rescale.from_tensors(location, log_scale.exp())

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> NoReturn:
        raise TypeError(_MISSING_INPUTS_MESSAGE)

    @override
    def to_data(self, x: Tensor) -> NoReturn:
        raise TypeError(_MISSING_INPUTS_MESSAGE)

    def _evaluate_module(self, name: str, x: Tensor) -> Tensor:
        """Evaluate the submodule ``name`` at ``... x n x d`` inputs, with a result of shape ``... x n``."""
        module = getattr(self, name)
        if module is None:
            return x.new_zeros(x.shape[:-1])
        values = module(x)
        # A network returns ... x n x 1. A GPyTorch mean, which has a batch_shape, has no output dimension.
        has_output_dim = values.dim() >= x.dim() and values.shape[-2:] == (x.shape[-2], 1)
        if has_output_dim and not hasattr(module, "batch_shape"):
            values = values.squeeze(-1)
        if values.shape[-1:] != x.shape[-2:-1]:
            raise ValueError(
                f"{name} must return one value for each row of inputs with shape {tuple(x.shape)}, but "
                f"returned shape {tuple(values.shape)}."
            )
        return values


class Curve(Layer):
    """A learned radial basis expansion, which is additive in the input columns.

    Each column has evenly spaced Gaussian basis functions across its range, and the function is constant
    outside that range. The weights start at zero. The mean over the rows of ``x`` is zero for any weights.

    Args:
        x: ``n x d`` inputs, which determine the range of each column.
        bumps: The number of basis functions for each column.
        columns: The indices of the columns that the function depends on. The default is all of them.
        weights_prior: A prior on the weights. The default is a standard normal, which suits a log scale.
        batch_shape: The batch shape of the weights.

    Raises:
        ValueError: If ``x`` is not finite, or ``bumps`` is less than 2.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Curve
        >>> x = torch.linspace(0, 1, 10).view(5, 2)
        >>> curve = Curve(x, bumps=4)
        >>> tuple(curve.weights.shape), tuple(curve(x).shape)
        ((8,), (5,))
    """

    weights: Tensor
    columns: Tensor
    lower: Tensor  # The minimum of each column.
    span: Tensor  # The width of the range of each column.
    average: Tensor  # The mean of each basis function over the constructor's inputs.

    def __init__(
        self,
        x: Tensor,
        bumps: int = 8,
        columns: Sequence[int] | None = None,
        *,
        weights_prior: Prior | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        require_finite(x, "x", row_dim=-2)
        if bumps < 2:
            raise ValueError(f"bumps must be at least 2, but got {bumps}.")
        column_count = x.shape[-1] if x.dim() > 1 else 1
        x = x.detach().reshape(-1, column_count)
        if not x.is_floating_point():
            x = x.to(torch.get_default_dtype())
        if columns is None:
            columns = range(column_count)
        self.bumps = bumps
        self.register_buffer("columns", torch.tensor(columns, device=x.device))
        lower, upper = x[:, self.columns].aminmax(dim=0)
        self.register_buffer("lower", lower)
        self.register_buffer("span", torch.where(upper > lower, upper - lower, 1.0))
        self.register_buffer("average", self._evaluate_uncentered_basis(x).mean(0))
        self.register_parameter("weights", nn.Parameter(x.new_zeros(*batch_shape, len(self.average))))
        self.register_prior(
            "weights_prior", weights_prior or NormalPrior(0.0, 1.0), _get_weights, _set_weights
        )

    def forward(self, x: Tensor) -> Tensor:
        """Evaluate the function.

        Args:
            x: ``... x n x d`` inputs.

        Returns:
            The ``... x n`` values.
        """
        basis = self.evaluate_basis(x)
        return (basis @ self.weights.to(basis.dtype).unsqueeze(-1)).squeeze(-1)

    def evaluate_basis(self, x: Tensor) -> Tensor:
        """Evaluate the centered basis functions.

        Args:
            x: ``... x n x d`` inputs.

        Returns:
            The ``... x n x weight_count`` design matrix.
        """
        return self._evaluate_uncentered_basis(x) - self.average

    def _evaluate_uncentered_basis(self, x: Tensor) -> Tensor:
        position = ((x[..., self.columns] - self.lower) / self.span).clamp(0, 1) * (self.bumps - 1)
        centers = torch.arange(self.bumps, dtype=position.dtype, device=position.device)
        return torch.exp(-(position.unsqueeze(-1) - centers).square()).flatten(-2)


# The prior's closures are module-level functions, because a Curve with lambdas could not be pickled.
def _get_weights(curve: Curve) -> Tensor:
    return curve.weights


def _set_weights(curve: Curve, value: Tensor) -> None:
    curve.initialize(weights=value)
