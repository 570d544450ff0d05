"""Concrete models, which need no subclass."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from torch import Tensor

from ..likelihoods import TransportLikelihood, TransportLikelihoodBase
from ..transports import DeepTransport
from .exact import TransportExactGP
from .neighbors import TransportNeighborGP
from .sparse import TransportSparseGP


class ConstantMeanGP(TransportExactGP):
    """An exact model with a learned constant mean, ``mean_module``, and a kernel, ``covar_module``.

    Args:
        x: The ``batch x n x d`` training inputs.
        y: The ``batch x n`` training targets, in data units.
        likelihood: A transport likelihood with one output.
        kernel: The kernel of the latent process.
        **options: The keyword arguments of the solver, in the nearest-neighbor and sparse subclasses.
    """

    def __init__(
        self, x: Tensor, y: Tensor, likelihood: TransportLikelihoodBase, kernel: Kernel, **options: Any
    ) -> None:
        super().__init__(x, y, likelihood, **options)
        self.mean_module = ConstantMean()
        self.covar_module = kernel

    def forward(self, x: Tensor) -> MultivariateNormal:
        """Evaluate the latent prior.

        Args:
            x: The ``batch x n x d`` inputs.

        Returns:
            The prior at ``x``, in latent units.
        """
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    @property
    def _has_standard_forward(self) -> bool:
        return type(self).forward is ConstantMeanGP.forward


class ConstantMeanNeighborGP(ConstantMeanGP, TransportNeighborGP):
    """A :class:`ConstantMeanGP` with the solver of ``TransportNeighborGP``.

    Args:
        x: The ``batch x n x d`` training inputs.
        y: The ``batch x n`` training targets, in data units.
        likelihood: A transport likelihood with one output.
        kernel: The kernel of the latent process.
        **options: ``neighbors``, as in ``TransportNeighborGP``.
    """


class ConstantMeanSparseGP(ConstantMeanGP, TransportSparseGP):
    """A :class:`ConstantMeanGP` with the solver of ``TransportSparseGP``.

    Args:
        x: The ``batch x n x d`` training inputs.
        y: The ``batch x n`` training targets, in data units.
        likelihood: A transport likelihood with one output.
        kernel: The kernel of the latent process.
        **options: ``inducing_points`` and ``learn_inducing_locations``, as in ``TransportSparseGP``.
    """


class DeepTransportGP(TransportExactGP):
    """The exact model of a ``DeepTransport``. It shares the layers, so fitting the model trains them.

    Args:
        x: The ``batch x n x d`` training inputs, or None.
        y: The ``batch x n`` training targets in data units, or None.
        transport: The layers, which must include a ``CovarianceTransport``.

    Raises:
        ValueError: If ``transport`` has no ``CovarianceTransport``.
    """

    def __init__(self, x: Tensor | None, y: Tensor | None, transport: DeepTransport) -> None:
        covariance = transport.covariance
        if covariance is None:
            raise ValueError(
                "transport needs a CovarianceTransport. For an Archimedean copula use ArchimedeanProcess."
            )
        likelihood = TransportLikelihood(warp=transport.warp, copula=transport.radial.copula)
        likelihood.noise_covar = covariance.noise_covar
        super().__init__(x, y, likelihood)
        self.mean_module = covariance.mean
        self.covar_module = covariance.kernel

    forward = ConstantMeanGP.forward
