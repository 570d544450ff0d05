"""Compute the Gaussian for which an acquisition function's formula gives the exact non-Gaussian value.

The *normal score* of a value is the standard normal quantile at its cumulative probability.
"""

import math
from typing import Any, override

import torch
from botorch.acquisition import AcquisitionFunction, analytic, qUpperConfidenceBound
from botorch.exceptions import UnsupportedError
from botorch.posteriors import Posterior
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn

from ...distributions import TransportDistribution
from ...numerics.special import invert_normal_log_survival, normal_cdf
from ...transports import Rescale
from ...transports.copulas.mixing import UnitMixing
from ..posterior import TransportPosterior
from ..upstream import log_normal_improvement

#: The mean and the standard deviation of a Gaussian, each of which broadcasts to ``batch x q``.
type GaussianParameters = tuple[Tensor, Tensor]

_PROBABILITY_CLASSES = (analytic.ProbabilityOfImprovement, analytic.LogProbabilityOfImprovement)
#: The acquisition classes that :func:`match_analytic_formula` supports.
ANALYTIC_CLASSES = (
    *_PROBABILITY_CLASSES,
    analytic.ExpectedImprovement,
    analytic.LogExpectedImprovement,
    analytic.UpperConfidenceBound,
    analytic.ConstrainedAnalyticAcquisitionFunctionMixin,
)

# The absolute normal score of a value outside the support.
_MAX_SCORE = 1e4
# The minimum absolute normal score at which a Monte Carlo confidence bound is matched.
_MIN_SCORE = 1e-3


class MatchedPosterior(Posterior):
    """Independent Gaussians, with only the attributes that BoTorch's analytic formulas read.

    Args:
        parameters: The mean and the standard deviation of each output.
    """

    def __init__(self, parameters: list[GaussianParameters]) -> None:
        means, stds = zip(*parameters, strict=True)
        self.mean = torch.stack(torch.broadcast_tensors(*means), dim=-1)
        std = torch.stack(torch.broadcast_tensors(*stds), dim=-1)
        self.variance = std.square().as_subclass(_UnclampedVariance)
        self.variance.square_root = std

    @property
    @override
    def device(self) -> torch.device:
        return self.mean.device

    @property
    @override
    def dtype(self) -> torch.dtype:
        return self.mean.dtype

    @override
    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        raise UnsupportedError(
            "This Gaussian is matched to the formula of one acquisition function, and cannot be sampled. "
            "Use model.posterior(X).rsample()."
        )


class _UnclampedVariance(Tensor):
    """A variance for which BoTorch's ``clamp_min(1e-12).sqrt()`` returns the exact standard deviation.

    BoTorch's minimum is in data units, whatever their scale, and the latent variance already has a minimum.
    The square root is stored, because in float32 its square overflows above 1e19 and underflows below 1e-23.
    """

    square_root: Tensor

    # As for a `Parameter`, operations on this subclass return plain tensors.
    __torch_function__ = nn.Parameter.__torch_function__

    @override
    def clamp_min(self, min: Any) -> Tensor:
        return self

    @override
    def sqrt(self) -> Tensor:
        return self.square_root


def match_analytic_formula(
    acquisition: AcquisitionFunction, outputs: list[TransportDistribution]
) -> MatchedPosterior:
    """Return the Gaussians for which ``acquisition`` gives its exact value under ``outputs``.

    Args:
        acquisition: An instance of one of the :data:`ANALYTIC_CLASSES`.
        outputs: The distribution of each output, over ``batch x q`` values.

    Raises:
        UnsupportedError: If the expected improvement is infinite.
    """
    if not isinstance(acquisition, analytic.ConstrainedAnalyticAcquisitionFunctionMixin):
        return MatchedPosterior([_match_objective(acquisition, output) for output in outputs])
    bounds_by_output = _get_constraint_bounds(acquisition, len(outputs))
    parameters = []
    for index, output in enumerate(outputs):
        if index in bounds_by_output:
            parameters.append(_match_cdf(output, *bounds_by_output[index].view(-1)))
        else:
            parameters.append((output.median, output.latent_scale))  # A placeholder, which is not used.
    if hasattr(acquisition, "objective_index"):
        objective_index = acquisition.objective_index
        parameters[objective_index] = _match_objective(acquisition, outputs[objective_index])
    return MatchedPosterior(parameters)


def match_confidence_bound(
    acquisition: qUpperConfidenceBound, posterior: TransportPosterior, signs: Tensor
) -> TransportPosterior:
    """Return Gaussians with the latent correlation of each output, its median, and one of its quantiles.

    Args:
        acquisition: The acquisition function, whose ``beta`` determines the quantile level.
        posterior: The posterior to match.
        signs: In the last dimension, 1 for an output that increases the objective, and -1 for one that
            decreases it. The sign selects the upper or the lower quantile.
    """
    score = acquisition.beta_prime / math.sqrt(math.pi / 2)
    score = math.copysign(max(abs(score), _MIN_SCORE), score)
    gaussians = []
    for output, sign in zip(posterior.outputs, signs.unbind(-1), strict=True):
        median, std = _match_quantile(output, sign * score)
        centered_latent = MultivariateNormal(torch.zeros_like(median), output.latent.lazy_covariance_matrix)
        affine_warp = Rescale.from_tensors(median, std / output.latent_scale)
        gaussians.append(TransportDistribution(centered_latent, affine_warp, UnitMixing()))
    return TransportPosterior(gaussians, posterior.compute_seed_offset)


def _get_constraint_bounds(acquisition: AcquisitionFunction, output_count: int) -> dict[int, Tensor]:
    """Return the one or two bounds of each constrained output, by its non-negative index."""
    bounds_by_output = {}
    for constraint_type in ("lower", "upper", "both"):
        indices = getattr(acquisition, f"con_{constraint_type}_inds").tolist()
        for index, bounds in zip(indices, getattr(acquisition, f"con_{constraint_type}"), strict=True):
            bounds_by_output[index % output_count] = bounds
    return bounds_by_output


def _match_objective(acquisition: AcquisitionFunction, output: TransportDistribution) -> GaussianParameters:
    """Match the confidence bound, the probability of improvement or the expected improvement."""
    sign = 1 if acquisition.maximize else -1
    if isinstance(acquisition, analytic.UpperConfidenceBound):
        score = acquisition.beta.to(output.latent_loc).sqrt().clamp_min(1e-30)
        return _match_quantile(output, sign * score)
    best_value = acquisition.best_f.to(output.latent_loc)
    if isinstance(acquisition, analytic.ConstrainedAnalyticAcquisitionFunctionMixin):
        # These classes compare `best_f` with means from which they have removed the last dimensions.
        best_value = best_value.unsqueeze(-1)
    if isinstance(acquisition, _PROBABILITY_CLASSES):
        return _match_cdf(output, best_value)
    return _match_expected_improvement(output, best_value, sign)


def _match_expected_improvement(
    output: TransportDistribution, best_value: Tensor, sign: int
) -> GaussianParameters:
    """Match the expected improvement on ``best_value``. ``sign`` is 1 to maximize, and -1 to minimize."""
    if output.mixing.is_gaussian and output.warp.is_affine_beyond(best_value, upward=sign > 0):
        # The improving tail is already that of a Gaussian, so no quadrature is needed.
        best_latent, log_derivative = output.warp.to_latent_and_log_derivative(best_value)
        inverse_derivative = torch.exp(-log_derivative)
        mean = torch.addcmul(best_value, inverse_derivative, output.latent_loc - best_latent)
        return mean, inverse_derivative * output.latent_scale

    log_improvement = output.log_expected_improvement(best_value, maximize=sign > 0)
    if log_improvement.isposinf().any():
        raise UnsupportedError(
            f"The expected improvement is infinite under {output.warp.describe()} with this copula. Use a "
            "warp with a lighter tail, such as the default warp, or use UpperConfidenceBound."
        )
    # A Gaussian's expected improvement is its standard deviation times a function of this score.
    improvement_score = -sign * _compute_normal_score(output, best_value)
    can_improve = log_improvement.isfinite()
    std = torch.where(can_improve, log_improvement - log_normal_improvement(improvement_score), 0.0).exp()
    return best_value + sign * improvement_score * std, std


def _match_quantile(output: TransportDistribution, score: Tensor) -> GaussianParameters:
    """Match the median of ``output``, and its quantile at the normal score ``score``."""
    standardized_quantile = score
    if not output.mixing.is_gaussian:
        tail_probability = normal_cdf(-score.double().abs())
        standardized_quantile = -score.sign() * output.point_mixing.quantile(tail_probability).to(score.dtype)
    latent_median = output.latent_loc
    latent_quantile = torch.addcmul(latent_median, output.latent_scale, standardized_quantile)
    latent_values = torch.stack(torch.broadcast_tensors(latent_median, latent_quantile))
    median, quantile = output.warp.to_observed(latent_values)
    # The minimum keeps the gradient of the variance's square root finite if the quantile equals the median.
    min_std = torch.finfo(latent_median.dtype).tiny ** 0.5
    return median, ((quantile - median) / score).clamp_min(min_std)


def _match_cdf(
    output: TransportDistribution, bound: Tensor, upper_bound: Tensor | None = None
) -> GaussianParameters:
    """Match the cdf of ``output`` at ``bound``, and at ``upper_bound`` unless that is None."""
    bound = bound.to(output.latent_loc)
    score = _compute_normal_score(output, bound)
    if upper_bound is None:
        # One condition does not determine the standard deviation, so it gets the magnitude of the bound.
        std = (1 + bound.abs()).expand_as(score)
    else:
        upper_bound = upper_bound.to(bound)
        score_difference = _compute_normal_score(output, upper_bound) - score
        std = (upper_bound - bound) / score_difference.clamp_min(1e-3 / _MAX_SCORE)
    return bound - score * std, std


def _compute_normal_score(output: TransportDistribution, y: Tensor) -> Tensor:
    """Return the standard normal quantile at ``output.cdf(y)``."""
    score, is_in_support, is_above_support = output.standardize_value(y)
    if not output.mixing.is_gaussian:
        sign = torch.ones_like(score).copysign(score.detach())
        log_tail_probability = output.point_mixing.log_survival((sign * score).double())
        score = sign * invert_normal_log_survival(log_tail_probability).to(score.dtype)
    out_of_support_score = torch.where(is_above_support, _MAX_SCORE, -_MAX_SCORE)
    return torch.where(is_in_support, score, out_of_support_score)
