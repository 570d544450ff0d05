"""Adapt the acquisition functions that have an ``X_baseline``, such as the noisy expected improvements."""

from functools import partial

import torch
from botorch.acquisition import AcquisitionFunction, qLogNoisyExpectedImprovement, qNoisyExpectedImprovement
from botorch.utils.transforms import match_batch_shape
from torch import Tensor

from ..baseline import baseline_row_count
from ..upstream import NOISY_SAMPLING_METHOD


def register_baseline_hooks(acquisition: AcquisitionFunction) -> None:
    """Make ``acquisition`` set ``baseline_row_count`` during each call. This is idempotent."""
    if getattr(acquisition, "has_baseline_hooks", False):
        return
    acquisition.register_forward_pre_hook(_set_baseline_row_count)
    acquisition.register_forward_hook(_reset_baseline_row_count, always_call=True)
    acquisition.has_baseline_hooks = True


def support_one_to_many_transform(acquisition: AcquisitionFunction) -> None:
    """Let a noisy improvement use an input transform that expands each point, like ``InputPerturbation``.

    BoTorch supports that only when it caches the Cholesky factor of a Gaussian posterior. Otherwise it splits
    the samples as if there were one for each point. A subclass with its own sampling method is not changed.
    """
    sampling_method = getattr(type(acquisition), NOISY_SAMPLING_METHOD, None)
    for upstream_class in (qLogNoisyExpectedImprovement, qNoisyExpectedImprovement):
        if sampling_method is getattr(upstream_class, NOISY_SAMPLING_METHOD):
            setattr(acquisition, NOISY_SAMPLING_METHOD, partial(_sample_with_baseline, acquisition))


def _sample_with_baseline(acquisition: AcquisitionFunction, X: Tensor) -> tuple[Tensor, Tensor]:
    """Return the candidates' samples and objective values, and store the baseline's on ``acquisition``."""
    baseline_count = acquisition.X_baseline.shape[-2]
    points = torch.cat([match_batch_shape(acquisition.X_baseline, X), X], dim=-2)
    posterior = acquisition.model.posterior(points, posterior_transform=acquisition.posterior_transform)
    samples = acquisition.get_posterior_samples(posterior)
    objectives = acquisition.objective(samples, X=points)

    def split_baseline(values: Tensor, dim: int) -> tuple[Tensor, ...]:
        # The input transform, and a risk measure, can change the number of values for each point.
        split_index = baseline_count * values.shape[dim] // points.shape[-2]
        return values.tensor_split([split_index], dim)

    acquisition.baseline_samples, candidate_samples = split_baseline(samples, -2)
    acquisition.baseline_obj, candidate_objectives = split_baseline(objectives, -1)
    return candidate_samples, candidate_objectives


def _set_baseline_row_count(acquisition: AcquisitionFunction, *_: object) -> None:
    points = getattr(acquisition, "X_baseline", None)
    baseline_row_count.set(0 if points is None else points.shape[-2])


def _reset_baseline_row_count(*_: object) -> None:
    baseline_row_count.set(0)
