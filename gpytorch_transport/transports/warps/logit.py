"""The logit warp, for data in a bounded interval."""

from collections.abc import Sequence
from typing import override

import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..._core.hyperparameters import Hyperparameter, Value
from .support import Growth, Support
from .warp import Warp


class Logit(Warp):
    """The warp ``log((y - lower + margin) / (upper - y + margin))``, for data between two bounds.

    Each hyperparameter is fixed unless it has a prior or a constraint, because the likelihood can increase
    without limit as a bound approaches the data.

    Args:
        lower: The lower bound, in data units. The default is 0.
        upper: The upper bound, in data units. The default is 1.
        margin: A distance in data units. With the default of 0, the data must lie strictly between the
            bounds. A positive margin closes both bounds, and a prediction beyond a bound equals that bound.
        lower_prior: A prior on ``lower``, which makes it learned.
        lower_constraint: A constraint on ``lower``, which makes it learned.
        upper_prior: A prior on ``upper``, which makes it learned.
        upper_constraint: A constraint on ``upper``, which makes it learned.
        margin_prior: A prior on ``margin``, which makes it learned.
        margin_constraint: A constraint on ``margin``, which makes it learned.
        batch_shape: The batch shape of the hyperparameters. An initial value is a number or has this shape.

    Raises:
        ValueError: If ``lower`` is not less than ``upper``.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Logit
        >>> Logit(lower=0.0, upper=100.0).to_data(torch.tensor([0.0])).tolist()
        [50.0]
    """

    support_hint = (
        "Logit needs values strictly between lower and upper; widen those bounds, or give a margin."
    )
    lower = Hyperparameter(0.0, learned=False)
    upper = Hyperparameter(1.0, learned=False)
    margin = Hyperparameter(0.0, at_least=0, learned=False)

    def __init__(
        self,
        lower: Value | None = None,
        upper: Value | None = None,
        margin: Value | None = None,
        *,
        lower_prior: Prior | None = None,
        lower_constraint: Interval | None = None,
        upper_prior: Prior | None = None,
        upper_constraint: Interval | None = None,
        margin_prior: Prior | None = None,
        margin_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        self.register_hyperparameter("lower", lower, lower_prior, lower_constraint)
        self.register_hyperparameter("upper", upper, upper_prior, upper_constraint)
        self.register_hyperparameter("margin", margin, margin_prior, margin_constraint)
        if not (self.lower < self.upper).all():
            raise ValueError(f"Logit's lower must be less than its upper, but got {self.describe()}.")

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y, lower, upper, margin = self.cast(y, "lower", "upper", "margin")
        log_lower_distance = (y - lower + margin).log()
        log_upper_distance = (upper - y + margin).log()
        log_width = (upper - lower + 2 * margin).log()
        return log_lower_distance - log_upper_distance, log_width - log_lower_distance - log_upper_distance

    @override
    def to_data(self, x: Tensor) -> Tensor:
        x, lower, upper, margin = self.cast(x, "lower", "upper", "margin")
        # The distance is measured from the nearer bound, which preserves the precision of values close to it.
        is_negative = x < 0
        distance = (upper - lower + 2 * margin) * torch.sigmoid(torch.where(is_negative, x, -x)) - margin
        return torch.where(is_negative, lower + distance, upper - distance)

    @override
    def support(self, like: Tensor) -> Support:
        _, lower, upper, margin = self.cast(like, "lower", "upper", "margin")
        return Support(lower, upper, margin > 0, margin > 0)

    @override
    def joints(self, like: Tensor) -> list[Tensor]:
        _, lower, upper, margin = self.cast(like, "lower", "upper", "margin")
        if not (margin > 0).any():
            return [like.new_zeros(())]
        latent_upper = torch.log1p((upper - lower) / torch.where(margin > 0, margin, 1.0))
        return [-latent_upper, like.new_zeros(()), latent_upper]

    @override
    def get_nonsmooth_points(self, like: Tensor) -> list[Tensor]:
        if not (self.margin > 0).any():
            return []
        return self.joints(like)[::2]  # These are the latent values of the two bounds.

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, 0), Growth.polynomial(like, 0)
