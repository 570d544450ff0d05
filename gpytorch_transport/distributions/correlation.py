"""Convert latent correlations to correlations in data units."""

import math

import numpy as np
import torch
from torch import Tensor

from ..transports import Mixing, Warp

_HERMITE_TERM_COUNT = 48
# The number of Gauss-Hermite nodes for the variance multiplier.
_MULTIPLIER_NODE_COUNT = 24


def compute_warped_correlation(
    loc: Tensor,
    scale: Tensor,
    latent_correlation: Tensor,
    warp: Warp,
    mixing: Mixing,
    mean: Tensor,
    variance: Tensor,
) -> Tensor:
    """Compute the correlation matrix in data units, by Mehler's expansion in powers of the latent one.

    The truncated terms are combined into one more power, so that the result is positive semi-definite and has
    a unit diagonal.

    Args:
        loc: The ``batch x event`` latent centers.
        scale: The ``batch x event`` latent standard deviations at ``v = 1``.
        latent_correlation: ``batch x N x N``, where ``N`` is the number of entries of an event.
        warp: The map between data and latent units.
        mixing: The distribution of the variance multiplier ``v``.
        mean: The ``batch x event`` means in data units.
        variance: The ``batch x event`` variances in squared data units.
    """
    result_dtype = loc.dtype
    loc = loc.double()
    scale = scale.double()
    latent_correlation = latent_correlation.double()
    mean = mean.double()
    stddev = variance.double().clamp_min(1e-300).sqrt()

    z = torch.linspace(-12, 12, 385, dtype=loc.dtype, device=loc.device)
    basis = _build_weighted_hermite_basis(z)
    z = z.view(-1, *[1] * loc.dim())
    nodes, weights = np.polynomial.hermite_e.hermegauss(1 if mixing.is_gaussian else _MULTIPLIER_NODE_COUNT)
    node_coefficients = []
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        multiplier = mixing.from_normal(loc.new_tensor(node))
        values = warp.to_observed(loc + scale * multiplier.sqrt() * z)
        node_coefficients.append(torch.tensordot(basis, (values - mean) / stddev, dims=1) * math.sqrt(weight))
    coefficients = torch.stack(node_coefficients, dim=-1)
    coefficients = coefficients.reshape(_HERMITE_TERM_COUNT, *latent_correlation.shape[:-1], len(nodes))

    explained_fraction = coefficients.square().sum((0, -1)).unsqueeze(-1)
    coefficients = coefficients * explained_fraction.clamp_min(1).rsqrt()
    remainder = (1 - explained_fraction).clamp_min(1e-30).sqrt()
    correlation = remainder * remainder.mT
    for coefficient in coefficients.flip(0):  # Horner's method.
        correlation = correlation * latent_correlation + coefficient @ coefficient.mT
    return correlation.to(result_dtype)


def _build_weighted_hermite_basis(z: Tensor) -> Tensor:
    """Return the orthonormal Hermite polynomials on the grid ``z`` as rows, times its normal weights."""
    basis = [(-z * z / 2).softmax(0)]
    for degree in range(1, _HERMITE_TERM_COUNT):
        previous_term = math.sqrt(degree - 1) * basis[-2] if degree > 1 else 0
        basis.append((z * basis[-1] - previous_term) / math.sqrt(degree))
    return torch.stack(basis)
