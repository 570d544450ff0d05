"""Detect whether the scale of the targets depends on the inputs, and build the warp layer that models it."""

import numpy as np
import torch
from gpytorch.means import ConstantMean
from scipy import stats
from torch import Tensor

from ..models import TransportExactGP
from ..transports import Curve, LocationScale
from .policies import HeteroscedasticityPolicy


@torch.no_grad()
def find_heteroscedastic_columns(model: TransportExactGP, policy: HeteroscedasticityPolicy) -> list[int]:
    """Find the columns on which the magnitude of the leave-one-out errors depends.

    This regresses the ranks of the absolute errors on a radial basis expansion of each column, which costs
    far less than a fit.

    Args:
        model: A fitted model.
        policy: The thresholds of the test.

    Returns:
        Column indices, in descending order of the fraction of variance that they explain.
    """
    (x,) = model.train_inputs
    if len(x) < policy.min_rows:
        return []
    held_out = model.leave_one_out()
    errors = (model.latent_targets - held_out.latent_loc) / held_out.latent_scale
    censored_side = held_out.warp.get_censored_side(model.train_targets)
    if censored_side is not None:  # The error of a censored row is unknown.
        is_uncensored = censored_side == 0
        x = x[is_uncensored]
        errors = errors[is_uncensored]
        if len(x) < policy.min_rows:
            return []

    ranks = stats.rankdata(errors.abs().numpy())  # With ranks, no single error determines the result.
    ranks = ranks - ranks.mean()
    row_count, column_count = x.shape
    explained_fractions = {}
    for column in range(column_count):
        basis = Curve(x, columns=[column]).evaluate_basis(x).numpy()
        weights, _, basis_rank, _ = np.linalg.lstsq(basis, ranks, rcond=1e-8)
        if basis_rank == 0:
            continue
        explained_fraction = (basis @ weights) @ ranks / max(ranks @ ranks, 1.0)
        critical_fraction = stats.chi2.isf(policy.significance_level / column_count, basis_rank) / row_count
        if explained_fraction > max(policy.min_explained_fraction, critical_fraction):
            explained_fractions[column] = explained_fraction
    columns = sorted(explained_fractions, key=lambda column: -explained_fractions[column])
    return columns[: policy.max_columns]


def build_scale_layer(x: Tensor, columns: list[int]) -> LocationScale:
    """Build a layer with a learned constant location, and a scale that depends on ``columns`` of ``x``."""
    return LocationScale(ConstantMean(), Curve(x, columns=columns))
