"""A monotone spline warp, for shapes that no parametric family has."""

from collections.abc import Sequence
from typing import Any, override

import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor, nn
from torch.nn.functional import pad

from ..._core.default_prior import DefaultPrior
from ..._core.hyperparameters import Hyperparameter, Value
from ..._core.modules import cache_in_snapshot
from ..layer import Layer
from .support import Growth
from .warp import Warp

# The knots interpolate between quantiles and even spacing with this weight on the latter, which keeps them
# distinct where targets are tied.
_EVEN_SPACING_WEIGHT = 0.1


class Knot(Layer):
    """The learned derivative of a :class:`Spline` at one fixed position.

    Args:
        position: The position, in data units.
        slope: The initial derivative, which is positive. None selects 1.
        prior: A prior on ``slope``, or None.
        constraint: A constraint on ``slope``. None selects ``Positive()``.
        batch_shape: The batch shape of ``slope`` and ``position``.
    """

    slope = Hyperparameter(1.0, above=0, default_prior=DefaultPrior(0.0, 0.7))
    position: Tensor

    def __init__(
        self,
        position: float,
        slope: Value | None,
        prior: Prior | None,
        constraint: Interval | None,
        batch_shape: Sequence[int],
    ) -> None:
        super().__init__(batch_shape)
        self.register_hyperparameter("slope", slope, prior, constraint)
        self.register_buffer("position", torch.full_like(self.slope, position, dtype=torch.float64))


class Spline(Warp):
    """A monotone quadratic spline, whose derivative is learned at each knot.

    The derivative is linear between knots and constant outside them, so the inverse has a closed form. By
    default the warp starts as the identity. The middle knot is always a fixed point.

    Args:
        knots: Increasing positions in data units, or the number of knots to put near evenly spaced quantiles
            of the training targets.
        slopes: The positive initial derivative at each knot. The default is 1.
        slopes_prior: A prior on each derivative.
        slopes_constraint: A constraint on each derivative. The default is ``Positive()``.
        batch_shape: The batch shape of the derivatives and the positions.

    Raises:
        ValueError: If there are fewer than 2 knots, the positions are not finite and increasing, or the
            length of ``slopes`` is not the number of knots.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Spline
        >>> warp = Spline(knots=[-1.0, 0.0, 1.0], slopes=[1.0, 1.0, 3.0])
        >>> round(warp.to_latent(torch.tensor([1.0])).item(), 4)
        2.0
    """

    def __init__(
        self,
        knots: int | Sequence[float] | Tensor = 7,
        slopes: Sequence[Value] | Tensor | None = None,
        *,
        slopes_prior: Prior | None = None,
        slopes_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        self._follows_data = isinstance(knots, int)  # Whether the training targets determine the positions.
        positions = _create_initial_positions(max(knots, 0)) if isinstance(knots, int) else knots
        positions = torch.as_tensor(positions, dtype=torch.float64)
        has_valid_shape = positions.dim() == 1 and len(positions) >= 2
        if not (has_valid_shape and positions.isfinite().all() and (positions.diff() > 0).all()):
            raise ValueError(
                f"knots must be a count of at least 2, or at least 2 increasing numbers, but got {knots}."
            )
        if slopes is not None and len(slopes) != len(positions):
            raise ValueError(
                f"slopes must have one value for each of {len(positions)} knots, but has {len(slopes)}."
            )
        self.knots: Any = nn.ModuleList()  # ModuleList has no type parameter for its Knot elements.
        for index, position in enumerate(positions.tolist()):
            slope = None if slopes is None else slopes[index]
            self.knots.append(Knot(position, slope, slopes_prior, slopes_constraint, batch_shape))

    @property
    def slopes(self) -> Tensor:
        """The derivative at each knot, with shape ``batch x knot_count``."""
        return torch.cat([knot.slope for knot in self.knots], dim=-1)

    @property
    def needs_initialization(self) -> bool:  # type: ignore[override]
        """Whether the positions depend on the training targets and still have their initial values."""
        if not self._follows_data:
            return False
        initial_positions = _create_initial_positions(len(self.knots)).tolist()
        return all(
            ((knot.position - position).abs() < 1e-6).all()
            for knot, position in zip(self.knots, initial_positions, strict=True)
        )

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y, (position, knot_latent, slope, curvature) = self._find_segments(y, is_latent=False)
        distance = y - position
        latent = knot_latent + distance * (slope + curvature * distance / 2)
        return latent, torch.log(slope + curvature * distance)

    @override
    def to_data(self, x: Tensor) -> Tensor:
        x, (position, knot_latent, slope, curvature) = self._find_segments(x, is_latent=True)
        # This form of the quadratic formula has no cancellation, and is valid where the curvature is 0.
        increment = x - knot_latent
        discriminant = (slope * slope + 2 * curvature * increment).clamp_min(torch.finfo(x.dtype).tiny)
        return position + 2 * increment / (slope + discriminant.sqrt())

    @override
    def joints(self, like: Tensor) -> list[Tensor]:
        _, knot_latents, _ = self._compute_knot_values(like)
        return list(knot_latents.unbind(-1))

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, 1), Growth.polynomial(like, 1)

    @override
    @torch.no_grad()
    def initialize_from_data(self, y: Tensor) -> None:
        if not self._follows_data:
            return
        targets = self.group_values(y, self.knots[0].position).double()
        levels = torch.linspace(0, 1, len(self.knots), dtype=targets.dtype, device=targets.device)
        lower = targets.amin(-1)
        upper = targets.amax(-1)
        width = torch.where(upper > lower, upper - lower, 1 + lower.abs())
        even_positions = lower + width * levels.view(-1, *[1] * lower.dim())
        positions = torch.lerp(targets.quantile(levels, dim=-1), even_positions, _EVEN_SPACING_WEIGHT)
        for knot, position in zip(self.knots, positions, strict=True):
            knot.position.copy_(position)

    @override
    def extra_repr(self) -> str:
        return f"knots={len(self.knots)}"

    @cache_in_snapshot
    def _compute_knot_values(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the positions, latent values and slopes, each with shape ``batch x 1 x knot_count``."""
        pairs = [knot.cast(like, "position", "slope")[1:] for knot in self.knots]
        knot_positions, knot_slopes = zip(*pairs, strict=True)
        positions = torch.stack(torch.broadcast_tensors(*knot_positions), -1)
        slopes = torch.stack(torch.broadcast_tensors(*knot_slopes), -1)
        increments = positions.diff() * (slopes[..., 1:] + slopes[..., :-1]) / 2
        integrals = pad(increments.cumsum(-1), (1, 0))
        middle_index = len(self.knots) // 2
        offset = positions[..., middle_index, None] - integrals[..., middle_index, None]
        return positions, integrals + offset, slopes

    def _find_segments(self, values: Tensor, is_latent: bool) -> tuple[Tensor, list[Tensor]]:
        """Find the quadratic segment that contains each value.

        Args:
            values: Latent values if ``is_latent`` is true, and otherwise values in data units.
            is_latent: Whether ``values`` is in latent units.

        Returns:
            ``values`` in floating point, and four tensors for its segments: the position, the latent value
            and the slope at the segment's knot, and the second derivative.
        """
        values = self.knots[0].cast(values, "slope")[0]
        positions, knot_latents, slopes = self._compute_knot_values(values)
        boundaries = knot_latents if is_latent else positions
        segment_index = (values.unsqueeze(-1) >= boundaries).sum(-1, keepdim=True)
        curvatures = pad(slopes.diff() / positions.diff(), (1, 1))
        knot_index = (segment_index - 1).clamp_min(0)
        shape = torch.broadcast_shapes(segment_index.shape[:-1], knot_latents.shape[:-1])
        lookups = [
            (positions, knot_index),
            (knot_latents, knot_index),
            (slopes, knot_index),
            (curvatures, segment_index),
        ]
        return values, [
            table.expand(*shape, -1).gather(-1, index.expand(*shape, 1))[..., 0] for table, index in lookups
        ]


def _create_initial_positions(knot_count: int) -> Tensor:
    return torch.linspace(-2, 2, knot_count, device="cpu")
