"""The logarithmic warp."""

import math
from typing import override

from torch import Tensor

from .support import Growth, Support
from .warp import Warp


class Log(Warp):
    """The warp ``log(y)``, for positive data.

    With a Student-t copula, the predictive distribution has no mean. Use the median, or :class:`BoxCox`.

    Args:
        batch_shape: The batch shape. This warp has no hyperparameters.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Log
        >>> Log().to_data(torch.tensor([0.0])).tolist()
        [1.0]
    """

    support_hint = "Log needs positive values; use BoxCox for zeros, or SinhArcsinh for any real value."

    @override
    def to_latent_and_log_derivative(self, y: Tensor) -> tuple[Tensor, Tensor]:
        latent = y.log()
        return latent, -latent

    @override
    def to_data(self, x: Tensor) -> Tensor:
        return x.exp()

    @override
    def support(self, like: Tensor) -> Support:
        return Support.between(like, lower=0.0)

    @override
    def growth(self, like: Tensor) -> tuple[Growth, Growth]:
        return Growth.polynomial(like, 0), Growth.polynomial(like, math.inf)
