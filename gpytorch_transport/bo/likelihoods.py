"""Build the surrogate's likelihood from the arguments of ``SingleTaskGP``."""

from botorch.utils.types import DEFAULT
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor

from .._core.validation import warn_at_caller
from ..likelihoods import FixedNoiseTransportLikelihood, TransportLikelihood, TransportLikelihoodBase
from ..likelihoods.base import Warps
from ..transports import Chain, EllipticalCopula
from . import defaults
from .batches import expand_to_batch_shape
from .noise import KnownNoiseLikelihood
from .standardization import Standardized


def build_likelihood(
    likelihood: Likelihood | None,
    targets: Tensor,
    variance: Tensor | None,
    warp: Warps,
    copula: EllipticalCopula | None,
) -> TransportLikelihoodBase:
    """Return the transport likelihood for the surrogate's constructor arguments.

    Args:
        likelihood: A transport likelihood, which is returned unchanged; a Gaussian likelihood, whose noise
            model the result shares; or None for the default.
        targets: The training targets, of shape ``batch x n``.
        variance: Known noise variances of that shape, or None to learn the noise.
        warp: The user's warp, which gets a final standardization, or ``DEFAULT``.
        copula: The user's copula, or None for the Gaussian copula.

    Raises:
        TypeError: If the class of ``likelihood`` is not supported.
        ValueError: If ``warp`` or ``copula`` is passed together with a transport likelihood.
    """
    if variance is not None and isinstance(likelihood, GaussianLikelihood):
        warn_at_caller(
            "train_Yvar is ignored, because likelihood learns its noise. Pass only one of the two."
        )
    if isinstance(likelihood, TransportLikelihood | FixedNoiseTransportLikelihood):
        if warp is not DEFAULT or copula is not None:
            raise ValueError(
                "A transport likelihood has its own warp and copula. Pass warp and copula to the likelihood, "
                "and not to the model."
            )
        return likelihood

    batch_shape = targets.shape[:-1]
    result: TransportLikelihoodBase
    if likelihood is not None:
        result = _convert_gaussian_likelihood(likelihood)
    elif variance is None:
        result = TransportLikelihood(**defaults.build_noise_arguments(targets))
    else:
        result = KnownNoiseLikelihood(variance, batch_shape=batch_shape)

    if warp is DEFAULT:
        result.set_layers(defaults.build_warp(batch_shape), copula)
    else:
        result.set_layers(warp, copula)
        result.warp = expand_to_batch_shape(Chain(result.get_target_warp(), Standardized()), batch_shape)
    if copula is not None:
        result.copula = expand_to_batch_shape(copula, batch_shape)
    return result


def adapt_marginal_likelihood(mll: MarginalLogLikelihood, likelihood: TransportLikelihoodBase) -> None:
    """Make ``mll`` use a surrogate's ``likelihood``, in place of the Gaussian one it was built from."""
    shares_noise_model = likelihood.noise_covar is getattr(mll.likelihood, "noise_covar", None)
    if shares_noise_model and mll.likelihood is not likelihood:
        mll.likelihood = likelihood


def _convert_gaussian_likelihood(likelihood: Likelihood) -> TransportLikelihoodBase:
    """Return the transport counterpart of a Gaussian likelihood, which shares its noise models."""
    result: TransportLikelihoodBase
    if type(likelihood) is GaussianLikelihood:
        result = TransportLikelihood()
        result.noise_covar = likelihood.noise_covar
    elif type(likelihood) is FixedNoiseGaussianLikelihood:
        result = KnownNoiseLikelihood(likelihood.noise_covar.noise)
        result.noise_covar = likelihood.noise_covar
        result.second_noise_covar = likelihood.second_noise_covar
    else:
        raise TypeError(
            "likelihood must be a GaussianLikelihood, FixedNoiseGaussianLikelihood, TransportLikelihood or "
            f"FixedNoiseTransportLikelihood, but got {type(likelihood).__name__}."
        )
    return result
