"""The Box-Cox warp, extended so that its range is the real line."""

import math
from collections.abc import Sequence
from typing import override

import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..._core.default_prior import DefaultPrior
from ..._core.hyperparameters import Hyperparameter, Value
from ..._core.modules import cache_in_snapshot
from ...numerics.special import expm1_over, log1p_over
from .support import Growth, Support
from .warp import Warp


class BoxCox(Warp):
    """The warp ``((y + shift)^power - 1) / power``, for non-negative data. At power 0 it is a logarithm.

    That formula produces no latent values below ``-1 / power``. So below a breakpoint, the warp continues as
    a logarithm with the same value and derivative, which leaves the likelihood of the data unchanged. With a
    positive shift, the breakpoint is at ``y = 0``, and a prediction below it equals 0. Without a shift, the
    breakpoint is at half the smallest training target, and predictions are positive.

    Args:
        power: The initial exponent, which is non-negative and learned. The default is 0.5.
        shift: A non-negative offset in data units. The default is 0 for positive targets, and half the
            smallest positive target if there are zeros. It is fixed unless it has a prior or a constraint,
            because with zeros in the data the likelihood increases without limit as the shift decreases.
        power_prior: A prior on ``power``.
        power_constraint: A constraint on ``power``. The default is ``Positive()``.
        shift_prior: A prior on ``shift``, which makes it learned.
        shift_constraint: A constraint on ``shift``, which makes it learned.
        batch_shape: The batch shape of the hyperparameters. An initial value is a number or has this shape.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import BoxCox
        >>> round(BoxCox(power=0.5).to_latent(torch.tensor([9.0])).item(), 4)
        4.0
    """

    support_hint = (
        "BoxCox needs positive values, or zeros with a positive shift; use SinhArcsinh for any real value. "
        "A variational model gets that shift from likelihood.initialize_from_data."
    )
    # The default prior has a maximum because, for targets far from zero such as years, the power would
    # otherwise increase until the lower tail of the prediction reaches zero.
    power = Hyperparameter(0.5, at_least=0, default_prior=DefaultPrior(-0.6, 0.6, maximum=5.0))
    shift = Hyperparameter(0.0, at_least=0, learned=False)
    unshifted_joint: Tensor  # The breakpoint in data units, which is used where the shift is 0.

    def __init__(
        self,
        power: Value | None = None,
        shift: Value | None = None,
        *,
        power_prior: Prior | None = None,
        power_constraint: Interval | None = None,
        shift_prior: Prior | None = None,
        shift_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        self.register_hyperparameter("power", power, power_prior, power_constraint)
        self.register_hyperparameter("shift", shift, shift_prior, shift_constraint)
        self._shift_from_data = shift is None and shift_prior is None and shift_constraint is None
        self.register_buffer("unshifted_joint", torch.full_like(self.power, 1e-30, dtype=torch.float64))

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y, power, shift, shifted_breakpoint = self._cast_with_breakpoint(y)
        shifted = y + shift
        log_shifted = shifted.log()
        is_above_breakpoint = shifted >= shifted_breakpoint
        if is_above_breakpoint.all():
            return expm1_over(power, log_shifted), (power - 1) * log_shifted
        log_clamped = torch.where(is_above_breakpoint, log_shifted, shifted_breakpoint.log())
        # The logarithm of the derivative of the latent value with respect to log_shifted.
        log_rate = power * log_clamped
        latent = expm1_over(power, log_clamped) + log_rate.exp() * (log_shifted - log_clamped)
        return latent, log_rate - log_shifted

    @override
    def to_data(self, x: Tensor) -> Tensor:
        x, power, shift = self.cast(x, "power", "shift")
        latent_breakpoint, rate = self._compute_lower_tail(x)
        clamped = x.clamp_min(latent_breakpoint)
        log_shifted = torch.addcdiv(log1p_over(power, clamped), x - clamped, rate)
        return log_shifted.exp() - shift

    @override
    @cache_in_snapshot
    def support(self, like: Tensor) -> Support:
        return Support.between(like, lower=0.0)._replace(is_lower_closed=self.shift > 0)

    @override
    @cache_in_snapshot
    def joints(self, like: Tensor) -> list[Tensor]:
        _, power, _, shifted_breakpoint = self._cast_with_breakpoint(like)
        return [expm1_over(power, shifted_breakpoint.log())]

    @override
    @cache_in_snapshot
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, 0), Growth.polynomial(like, 1 / self.power.double())

    @override
    @torch.no_grad()
    def initialize_from_data(self, y: Tensor) -> None:
        min_positive = self._compute_batch_minimum(torch.where(y > 0, y, math.inf))
        self.unshifted_joint.copy_(torch.where(min_positive.isfinite(), min_positive / 2, 0.5))
        if self._shift_from_data:
            needs_shift = (self._compute_batch_minimum(y.abs()) == 0) & (self.shift == 0)
            self.shift.copy_(torch.where(needs_shift, self.unshifted_joint, self.shift))

    @override
    def warp_and_check_support(self, y: Tensor) -> tuple[Tensor, Tensor, bool]:
        min_value = y.min().item()
        # Training targets can lie below the breakpoint after a state is loaded, or after an earlier warp in a
        # chain is trained. The breakpoint is then lowered.
        if self.training and 0 < min_value < self.unshifted_joint.max().item():
            batch_minimum = self._compute_batch_minimum(y.detach())
            needs_update = (batch_minimum < self.unshifted_joint) & (self.shift == 0)
            self.unshifted_joint.copy_(torch.where(needs_update, batch_minimum / 2, self.unshifted_joint))
        return *self.to_latent_and_log_derivative(y), min_value >= 0

    def _compute_batch_minimum(self, y: Tensor) -> Tensor:
        """Compute the minimum of the values of each batch element, with shape ``batch x 1``."""
        return self.group_values(y, self.unshifted_joint).amin(-1)

    def _cast_with_breakpoint(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return ``values``, the power, the shift, and ``y + shift`` at the breakpoint, in one dtype."""
        values, power, shift, unshifted_breakpoint = self.cast(values, "power", "shift", "unshifted_joint")
        return values, power, shift, torch.where(shift > 0, shift, unshifted_breakpoint)

    @cache_in_snapshot
    def _compute_lower_tail(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the latent value at the breakpoint, and its derivative in ``log(y + shift)`` there."""
        _, power, _, shifted_breakpoint = self._cast_with_breakpoint(like)
        float_info = torch.finfo(like.dtype)
        log_breakpoint = shifted_breakpoint.log()
        latent = expm1_over(power, log_breakpoint)
        rate = (power * log_breakpoint).exp().clamp_min(float_info.tiny**0.25)
        # The latent value can round to -1 / power, where log1p has no finite value or gradient.
        margin = 8 * float_info.eps
        return torch.where(rate < margin, latent * (1 - margin), latent), rate
