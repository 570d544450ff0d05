"""The counterpart of ``MultitaskGaussianLikelihood``."""

from collections.abc import Sequence
from typing import override

import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.priors import Prior
from torch import Tensor

from .._core.modules import map_tensors
from ..transports import EllipticalCopula, Rescale, Warp
from .base import TransportLikelihoodBase, Warps, resolve_noise_constraint


class MultitaskTransportLikelihood(TransportLikelihoodBase, MultitaskGaussianLikelihood):
    """A warp, a copula and learned noise, for ``batch x n x num_tasks`` targets in data units.

    All tasks share one variance multiplier ``v``. The noise is that of ``MultitaskGaussianLikelihood``, in
    latent units.

    Args:
        num_tasks: The number of tasks.
        rank: The rank of the noise covariance between tasks. With 0, that covariance is diagonal.
        batch_shape: The batch shape of the noise.
        task_prior: The prior of the ``num_tasks x num_tasks`` latent noise covariance. It needs ``rank > 0``.
        noise_prior: The prior of the noise variances, in latent units.
        noise_constraint: The constraint of those variances. The default has a lower bound of 1e-4.
        has_global_noise: Whether to learn a noise variance that all tasks share.
        has_task_noise: Whether to learn noise for each task.
        warp: One warp, a list of warps ordered from data to latent, or None for the identity. The tasks share
            a warp unless its batch shape is ``(*batch_shape, num_tasks)``. For example,
            ``BoxCox(batch_shape=[num_tasks])`` learns a power for each task.
        copula: An elliptical copula, or None for the Gaussian one.
        censor: Whether targets at a closed bound of the warp are censored. With None, they are if at least 4,
            and at least 2%, of the training targets are at a bound.
        drop_outliers: Whether to down-weight a target whose distance from the others is over 1000 times their
            range. ``fit`` and the BoTorch surrogate replace None by True.

    Attributes:
        observes_derivatives: Whether the tasks after the first are derivatives of the first. Set it for a
            custom kernel, or in a variational model. An exact model detects GPyTorch's derivative kernels.

    Raises:
        ValueError: If the batch shape of ``warp`` does not match ``num_tasks``.
        TypeError: If ``warp`` depends on the inputs, or ``warp``, ``copula`` or a flag has the wrong type.

    Examples:
        >>> from gpytorch_transport import MultitaskTransportLikelihood
        >>> from gpytorch_transport.transports import BoxCox
        >>> likelihood = MultitaskTransportLikelihood(3, warp=BoxCox(batch_shape=[3]))
        >>> likelihood.warp.power.shape
        torch.Size([3, 1])
    """

    observes_derivatives = False
    #: Set on each call by the exact model that holds this likelihood.
    has_derivative_kernel = False

    def __init__(
        self,
        num_tasks: int,
        rank: int = 0,
        batch_shape: Sequence[int] = (),
        task_prior: Prior | None = None,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        has_global_noise: bool = True,
        has_task_noise: bool = True,
        *,
        warp: Warps = None,
        copula: EllipticalCopula | None = None,
        censor: bool | None = None,
        drop_outliers: bool | None = None,
    ) -> None:
        super().__init__(
            num_tasks,
            rank,
            torch.Size(batch_shape),
            task_prior,
            noise_prior,
            resolve_noise_constraint(noise_constraint),
            has_global_noise,
            has_task_noise,
        )
        self.task_shape = (num_tasks,)
        self.batch_dim_count = len(batch_shape)
        self.set_layers(warp, copula)
        self.censor = censor
        self.drop_outliers = drop_outliers
        warp_batch_shape = tuple(super().get_target_warp().batch_shape)
        if len(warp_batch_shape) > len(batch_shape) and warp_batch_shape[-1] not in (1, num_tasks):
            raise ValueError(
                f"warp has batch shape {warp_batch_shape}. Use {tuple(batch_shape)} to share it between "
                f"tasks, or {(*batch_shape, num_tasks)} for one in each task."
            )

    @override
    def get_target_warp(self) -> Warp:
        def align_with_targets(tensor: Tensor) -> Tensor:
            """Reshape ``batch x num_tasks x 1`` to ``batch x 1 x num_tasks``, and ``batch x 1`` likewise."""
            if tensor.dim() < 2 or tensor.shape[-1] != 1:
                return tensor
            return tensor.mT if tensor.dim() - 1 > self.batch_dim_count else tensor.unsqueeze(-1)

        warp = super().get_target_warp()
        return map_tensors(warp, align_with_targets) if warp.batch_shape else warp

    @override
    def _get_uncensored_warp(self, x: Tensor | None) -> Warp:
        """By the chain rule, an affine warp scales derivatives like the values, and does not shift them."""
        warp = self.get_target_warp()
        if not ((self.observes_derivatives or self.has_derivative_kernel) and self.warp):
            return warp
        if not warp.is_affine:
            raise NotImplementedError(
                f"Under {warp.describe()} a derivative depends on the function value, so derivative "
                "observations cannot be warped separately. Use an affine warp (Rescale or Affine), or "
                "transform the values and their derivatives yourself."
            )
        zeros = next(self.parameters()).new_zeros(1, *self.task_shape, dtype=torch.float64)
        offset = warp.to_data(zeros)
        scale = torch.exp(-warp.log_derivative(zeros))
        is_function_value = torch.arange(self.num_tasks, device=zeros.device) == 0
        has_valid_offset = (offset == offset[..., :1]).all() or (offset[..., 1:] == 0).all()
        if (scale != scale[..., :1]).any() or not has_valid_offset:
            raise ValueError(
                f"{warp.describe()} maps the derivative observations and the values differently, which "
                "violates the chain rule. Give all tasks one warp, without a batch dimension for them."
            )
        return Rescale.from_tensors(offset * is_function_value, scale)
