"""The Student-t copula."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import override

import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..._core.default_prior import DefaultPrior
from ..._core.hyperparameters import Hyperparameter, Value
from ...numerics import student_t
from ...numerics.special import log_gamma_ratio, transform_normal_to_gamma
from .copula import EllipticalCopula
from .mixing import Mixing


@dataclass(frozen=True, eq=False)
class InverseGammaMixing(Mixing):
    """The distribution of a sum of squares divided by a chi-squared variable.

    A coordinate is then Student-t, and its squared scale is the sum of squares divided by ``df``.
    """

    #: The degrees of freedom: those of the prior plus the number of observed coordinates.
    df: Tensor
    #: The sum of squares: the prior's degrees of freedom plus the squares of the observed coordinates.
    sum_of_squares: Tensor

    @override
    def map(self, function: Callable[[Tensor], Tensor]) -> Mixing:
        return InverseGammaMixing(function(self.df), function(self.sum_of_squares))

    @override
    def log_density(self, quadratic: Tensor, count: int) -> Tensor:
        half_df = self.df / 2
        half_count = count / 2
        log_constant = torch.sub(
            log_gamma_ratio(half_df, half_count), torch.log(self.sum_of_squares * math.pi), alpha=half_count
        )
        log_base = torch.log1p(quadratic.double() / self.sum_of_squares)
        return torch.addcmul(log_constant, half_df + half_count, log_base, value=-1).to(quadratic.dtype)

    @override
    def condition(self, quadratic: Tensor, count: int) -> Mixing:
        return InverseGammaMixing(self.df + count, self.sum_of_squares + quadratic.double())

    @override
    def cdf(self, z: Tensor) -> Tensor:
        return student_t.cdf(z.double() / self._scale, self.df).to(z.dtype)

    @override
    def log_survival(self, z: Tensor) -> Tensor:
        return student_t.log_survival(z.double() / self._scale, self.df).to(z.dtype)

    @override
    def quantile(self, p: Tensor) -> Tensor:
        return (student_t.quantile(p.double(), self.df) * self._scale).to(p.dtype)

    @override
    def mean(self, like: Tensor) -> Tensor:
        is_finite = self.df > 2
        finite_mean = self.sum_of_squares / torch.where(is_finite, self.df - 2, 1.0)
        return torch.where(is_finite, finite_mean, math.inf).to(like.dtype)

    @override
    def rsample(self, shape: torch.Size, like: Tensor) -> Tensor:
        return (self.sum_of_squares / torch.distributions.Chi2(self.df.expand(shape)).rsample()).to(
            like.dtype
        )

    @override
    def from_normal(self, z: Tensor) -> Tensor:
        return (self.sum_of_squares / (2 * transform_normal_to_gamma(self.df / 2, -z))).to(z.dtype)

    @override
    def tail_index(self, like: Tensor) -> Tensor:
        return self.df

    # For a standard Student-t value t, the quadrature coordinate is u = sqrt(df) asinh(t / sqrt(df)). Its
    # density is proportional to cosh(u / sqrt(df))^-df.
    @override
    def to_quadrature_coordinate(self, z: Tensor) -> Tensor:
        return torch.asinh(z / self.sum_of_squares.sqrt()) * self.df.sqrt()

    @override
    def from_quadrature_coordinate(self, coordinate: Tensor) -> tuple[Tensor, Tensor]:
        ratio = torch.sinh(coordinate * self.get_quadrature_rate(coordinate))
        log_constant = student_t.log_density_at_zero(self.df)
        log_density = torch.addcmul(log_constant, torch.log1p(ratio * ratio), self.df / -2)
        return ratio * self.sum_of_squares.sqrt(), log_density

    @override
    def get_quadrature_rate(self, like: Tensor) -> Tensor:
        return self.df.rsqrt()

    @property
    def _scale(self) -> Tensor:
        return (self.sum_of_squares / self.df).sqrt()


class StudentT(EllipticalCopula):
    """The Student-t copula, whose variance multiplier is inverse-gamma with shape and scale ``df / 2``.

    The kernel matrix is then the scale matrix, and the covariance is ``df / (df - 2)`` times it. The copula
    widens predictions when there are few training rows. It is not robust to outliers, because the latent
    mean remains linear in the latent targets.

    Args:
        df: The degrees of freedom, which are positive. The default is 5. They are fixed unless they have a
            prior or a constraint, because on one series with a learned kernel scale, the likelihood is always
            maximal at infinity.
        df_prior: A prior on ``df``, which makes it learned.
        df_constraint: A constraint on ``df``, which makes it learned.
        batch_shape: The batch shape of ``df``. Its initial value is a number or has this shape.

    Examples:
        >>> from gpytorch_transport.transports import StudentT
        >>> lower, upper = StudentT(df=4.0).tail_dependence(correlation=0.5)
        >>> round(lower.item(), 3)
        0.253
    """

    df = Hyperparameter(5.0, above=0, learned=False, default_prior=DefaultPrior(2.0, 1.0))

    def __init__(
        self,
        df: Value | None = None,
        *,
        df_prior: Prior | None = None,
        df_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_shape)
        self.register_hyperparameter("df", df, df_prior, df_constraint)

    @override
    def get_mixing(self) -> Mixing:
        df = self.df.squeeze(-1).to(torch.float64, copy=True)
        return InverseGammaMixing(df, df)
