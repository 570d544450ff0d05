"""The counterpart of ``GaussianLikelihood``."""

from collections.abc import Sequence
from typing import Any, override

import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.priors import Prior
from linear_operator import LinearOperator
from linear_operator.operators import ConstantDiagLinearOperator

from ..distributions.prior import LogNoiseScale
from ..transports.copulas.copula import Copula
from .base import TransportLikelihoodBase, Warps, resolve_noise_constraint


class TransportLikelihood(TransportLikelihoodBase, GaussianLikelihood):
    """A warp, a copula and one learned noise variance, for ``batch x n`` targets in data units.

    Without a warp and a copula, it is equivalent to ``GaussianLikelihood``. The attribute ``noise`` is the
    variance in latent units, of shape ``batch_shape x 1``.

    Args:
        noise_prior: The prior of the noise variance, in latent units.
        noise_constraint: The constraint of that variance. The default has a lower bound of 1e-4, which
            ``fit`` lowers if the latent targets have a small scale.
        batch_shape: The batch shape of the noise. The warp and the copula have their own.
        warp: One warp, a list of warps ordered from data to latent, or None for the identity.
        copula: A copula, or None for the Gaussian one. An Archimedean copula needs ``ArchimedeanProcess``.
        censor: Whether targets at a closed bound of the warp are censored. With None, they are if at least 4,
            and at least 2%, of the training targets are at a bound.
        drop_outliers: Whether to down-weight a target whose distance from the others is over 1000 times their
            range. ``fit`` and the BoTorch surrogate replace None by True. Unlike the regressor's option
            of this name, it removes no rows.

    Raises:
        TypeError: If ``noise_prior``, ``warp``, ``copula`` or a flag has the wrong type.

    Examples:
        >>> import torch
        >>> from gpytorch.distributions import MultivariateNormal
        >>> from gpytorch_transport import TransportLikelihood
        >>> from gpytorch_transport.transports import Log, StudentT
        >>> likelihood = TransportLikelihood(warp=Log(), copula=StudentT(df=5.0))
        >>> latent_prior = MultivariateNormal(torch.zeros(2), torch.eye(2))
        >>> likelihood(latent_prior).median.tolist()
        [1.0, 1.0]
    """

    def __init__(
        self,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        *,
        warp: Warps = None,
        copula: Copula | None = None,
        censor: bool | None = None,
        drop_outliers: bool | None = None,
    ) -> None:
        if not isinstance(noise_prior, Prior | None):
            raise TypeError(
                f"noise_prior must be a Prior, but got {noise_prior!r}. Pass layers as warp= and copula=."
            )
        super().__init__(noise_prior, resolve_noise_constraint(noise_constraint), torch.Size(batch_shape))
        self.set_layers(warp, copula)
        self.censor = censor
        self.drop_outliers = drop_outliers

    @override
    def compute_latent_noise(
        self, shape: torch.Size, log_noise_scale: LogNoiseScale, *params: Any, **kwargs: Any
    ) -> LinearOperator | None:
        if type(self.noise_covar) is HomoskedasticNoise and len(shape) == 1 and not kwargs:
            # The parent class gives the same result, but its reshaping takes 5% of a small model's step.
            return ConstantDiagLinearOperator(self.noise_covar.noise, shape[-1])
        return super().compute_latent_noise(shape, log_noise_scale, *params, **kwargs)
