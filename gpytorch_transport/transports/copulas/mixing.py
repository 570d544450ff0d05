"""The distribution of the variance multiplier of an elliptical copula."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import override

import torch
from torch import Tensor

from ...numerics.special import normal_cdf, normal_log_survival


class Mixing(ABC):
    """The prior or posterior distribution of ``v`` in ``sqrt(v) * z``, where ``z`` is white noise.

    An instance is an immutable value, which a copula creates for each evaluation. Its tensors are in float64
    and broadcast against the arguments of its methods. Results have the dtype of those arguments. A
    "coordinate" is one entry of ``sqrt(v) * z``.

    Moments of a prediction are integrals over one coordinate. They are computed in float64, in a "quadrature
    coordinate" whose density has about unit width and decays at least exponentially.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import StudentT
        >>> prior = StudentT(df=4.0).get_mixing()
        >>> posterior = prior.condition(quadratic=torch.tensor(11.0), count=3)
        >>> prior.mean(torch.zeros(())).item(), posterior.mean(torch.zeros(())).item()
        (2.0, 3.0)
    """

    #: Whether ``v`` is always 1.
    is_gaussian = False

    #: Whether :meth:`tail_index` is exact. Otherwise it is only a lower bound.
    is_tail_declared = True

    def require_declared_tail(self, may_diverge: Tensor, quantity_name: str) -> None:
        """Require an exact tail index where its lower bound does not prove that a quantity is finite.

        Args:
            may_diverge: Where the quantity would be infinite if :meth:`tail_index` were exact.
            quantity_name: The subject of the error message, such as ``"The variance"``.

        Raises:
            NotImplementedError: If the tail index is only a lower bound and ``may_diverge`` has a true entry.
        """
        if not self.is_tail_declared and may_diverge.any():
            raise NotImplementedError(
                f"{quantity_name} may not exist, because the tail of the mixing distribution is not known "
                "exactly. Pass tail_index to ScaleMixture, avoid an exponential warp such as Log, or use the "
                "median and quantiles."
            )

    def compute_log_joint(self, quadratic: Tensor, log_det: Tensor, log_derivative: Tensor) -> Tensor:
        """Compute the joint log density of ``n`` targets.

        Args:
            quadratic: The quadratic form of the latent residuals and their inverse covariance matrix.
            log_det: The log determinant of that covariance matrix.
            log_derivative: The ``... x n`` log derivatives of the warp.

        Returns:
            The log density in data units, with the batch shape.
        """
        radial_log_density = self.log_density(quadratic, log_derivative.shape[-1])
        return torch.sub(radial_log_density + log_derivative.sum(-1), log_det, alpha=0.5)

    def get_batch_template(self, like: Tensor) -> Tensor:
        """Return a tensor with the batch shape of this distribution.

        Args:
            like: A tensor with the dtype and device of the result.

        Returns:
            A tensor whose values are unspecified.
        """
        return self.mean(like)

    @abstractmethod
    def map(self, function: Callable[[Tensor], Tensor]) -> Mixing:
        """Reshape or index the batch.

        Args:
            function: The operation to apply to each tensor of the distribution.

        Returns:
            A distribution with the resulting tensors.
        """

    @abstractmethod
    def log_density(self, quadratic: Tensor, count: int) -> Tensor:
        """Compute the joint log density of several coordinates.

        Args:
            quadratic: The sum of the squared coordinates.
            count: The number of coordinates.

        Returns:
            The log density for each entry of ``quadratic``.
        """

    @abstractmethod
    def condition(self, quadratic: Tensor, count: int) -> Mixing:
        """Condition on observed coordinates.

        Args:
            quadratic: The sum of the squared coordinates.
            count: The number of coordinates.

        Returns:
            The posterior distribution of ``v``.
        """

    @abstractmethod
    def cdf(self, z: Tensor) -> Tensor:
        """Compute the cdf of one coordinate.

        Args:
            z: Finite values.

        Returns:
            The probability that the coordinate is at most ``z``.
        """

    def log_survival(self, z: Tensor) -> Tensor:
        """Compute the log survival function of one coordinate. Override it if :meth:`cdf` can underflow.

        Args:
            z: Finite values.

        Returns:
            The log probability that the coordinate exceeds ``z``.
        """
        return self.cdf(-z).log()

    @abstractmethod
    def quantile(self, p: Tensor) -> Tensor:
        """Compute quantiles of one coordinate.

        Args:
            p: Probabilities strictly between 0 and 1.

        Returns:
            The quantile for each entry of ``p``.
        """

    @abstractmethod
    def mean(self, like: Tensor) -> Tensor:
        """Compute the mean of ``v``, which is the variance of one coordinate.

        Args:
            like: A tensor with the dtype and device of the result.

        Returns:
            The mean, which may be infinite.
        """

    @abstractmethod
    def rsample(self, shape: torch.Size, like: Tensor) -> Tensor:
        """Draw differentiable samples of ``v``.

        Args:
            shape: The shape of the result, including the batch shape.
            like: A tensor with the dtype and device of the result.

        Returns:
            The samples.
        """

    @abstractmethod
    def from_normal(self, z: Tensor) -> Tensor:
        """Transform standard normal base samples to samples of ``v``.

        Args:
            z: The base samples.

        Returns:
            A value of ``v`` for each entry of ``z``.
        """

    @abstractmethod
    def tail_index(self, like: Tensor) -> Tensor:
        """Return the order below which the moments of one coordinate exist.

        Args:
            like: A float64 tensor on the device of the result.

        Returns:
            The order. Infinity means that the tails are no heavier than those of a normal distribution.
        """

    @abstractmethod
    def to_quadrature_coordinate(self, z: Tensor) -> Tensor:
        """Map values of one coordinate to the quadrature coordinate.

        Args:
            z: Values in float64.

        Returns:
            The quadrature coordinate of each value.
        """

    @abstractmethod
    def from_quadrature_coordinate(self, coordinate: Tensor) -> tuple[Tensor, Tensor]:
        """Invert :meth:`to_quadrature_coordinate`.

        Args:
            coordinate: Values of the quadrature coordinate, in float64.

        Returns:
            The values ``z``, and the log density of the quadrature coordinate.
        """

    @abstractmethod
    def get_quadrature_rate(self, like: Tensor) -> Tensor:
        """Return the asymptotic derivative of ``log |z|`` with respect to the quadrature coordinate.

        Args:
            like: A float64 tensor on the device of the result.

        Returns:
            The derivative. It is 0 for a Gaussian copula, and larger for heavier tails.
        """


class UnitMixing(Mixing):
    """The point mass at ``v = 1``, for which each coordinate is standard normal."""

    is_gaussian = True

    @override
    def map(self, function: Callable[[Tensor], Tensor]) -> Mixing:
        return self

    @override
    def log_density(self, quadratic: Tensor, count: int) -> Tensor:
        return (quadratic + count * math.log(2 * math.pi)) * -0.5

    @override
    def condition(self, quadratic: Tensor, count: int) -> Mixing:
        return self

    @override
    def cdf(self, z: Tensor) -> Tensor:
        return normal_cdf(z)

    @override
    def log_survival(self, z: Tensor) -> Tensor:
        return normal_log_survival(z)

    @override
    def quantile(self, p: Tensor) -> Tensor:
        return torch.special.ndtri(p)

    @override
    def mean(self, like: Tensor) -> Tensor:
        return like.new_ones(())

    @override
    def rsample(self, shape: torch.Size, like: Tensor) -> Tensor:
        return like.new_ones(shape)

    @override
    def from_normal(self, z: Tensor) -> Tensor:
        return torch.ones_like(z)

    @override
    def tail_index(self, like: Tensor) -> Tensor:
        return like.new_full((), math.inf)

    @override
    def to_quadrature_coordinate(self, z: Tensor) -> Tensor:
        return z

    @override
    def from_quadrature_coordinate(self, coordinate: Tensor) -> tuple[Tensor, Tensor]:
        return coordinate, self.log_density(coordinate * coordinate, 1)

    @override
    def get_quadrature_rate(self, like: Tensor) -> Tensor:
        return like.new_zeros(())
