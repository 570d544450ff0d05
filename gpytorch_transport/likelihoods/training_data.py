"""The state that a likelihood derives from its training targets: point masses at bounds, and outliers."""

from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._core.modules import get_tensors
from .._core.validation import require_finite, require_flags, warn_at_caller
from ..observations import outliers

# By default, targets at a closed bound are censored if they reach both this count and this fraction of the
# rows. Fewer are scored by the density.
_MIN_TIE_COUNT = 4
_MIN_TIE_FRACTION = 0.02


class TrainingDataMixin(Likelihood):
    """The part of ``TransportLikelihoodBase`` that examines the training targets.

    It uses ``task_shape``, ``supports_kernel`` and ``get_target_warp`` of that class, which also documents
    the attributes.
    """

    censor: bool | None = None
    has_many_ties: bool | None = None
    drop_outliers: bool | None = None
    usual_range: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("usual_range", None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("censor", "drop_outliers") and value is not None:
            require_flags(**{name: value})
            value = bool(value)
        super().__setattr__(name, value)

    @property
    def is_censored(self) -> bool:
        """Whether targets at a closed bound are censored. Under an Archimedean copula they never are."""
        is_requested = self.has_many_ties if self.censor is None else self.censor
        return bool(is_requested) and self.supports_kernel

    @torch.no_grad()
    def initialize_from_data(self, x: Tensor, y: Tensor, is_search: bool = False) -> None:
        """Set the warp's data-dependent buffers, and detect point masses and extreme outliers.

        Transport models call this themselves. With a variational model, call it once before training.

        Args:
            x: All ``batch x n x d`` training inputs.
            y: All training targets in data units, of shape ``batch x n`` or ``batch x n x num_tasks``.
            is_search: Whether an optimizer chose the rows, in which case fewer targets count as outliers.

        Raises:
            ValueError: If ``y`` is not finite.

        Warns:
            UserWarning: If targets are classified as extreme outliers.
        """
        row_dim = self._row_dim
        require_finite(y, "y", row_dim)
        if not y.is_floating_point():
            y = y.double()
        warp = self.get_target_warp().at(x)
        self.usual_range = self.find_inlier_range(y, is_search)
        clipped = self.clip_outliers(y)
        if self.usual_range is not None:
            outlier_rows = (clipped != y).nonzero()[:, row_dim].unique().tolist()
            warn_at_caller(
                f"The targets at row(s) {outlier_rows} are extreme outliers, so they are down-weighted and "
                "have almost no effect on the model. Pass drop_outliers=False to the likelihood or the "
                "surrogate to keep their full weight."
            )
        warp.initialize_from_data(clipped)
        self.detect_point_masses(x, y)

    @torch.no_grad()
    def detect_point_masses(self, x: Tensor, y: Tensor) -> None:
        """Set ``has_many_ties`` from the training data, without changing the warp.

        Args:
            x: All ``batch x n x d`` training inputs.
            y: All training targets in data units, of shape ``batch x n`` or ``batch x n x num_tasks``.
        """
        warp = self.get_target_warp().at(x)
        tie_count: int | Tensor = 0
        if not warp.has_real_support:
            tie_count = warp.support(y).get_bound_side(y).count_nonzero(self._row_dim).max()
        self.has_many_ties = is_point_mass(tie_count, y.shape[self._row_dim])

    def find_inlier_range(self, y: Tensor, is_search: bool = False) -> Tensor | None:
        """Compute the value of ``usual_range`` for these targets, without storing it.

        Args:
            y: Targets in data units, of shape ``batch x n`` or ``batch x n x num_tasks``.
            is_search: Whether an optimizer chose the rows, in which case fewer targets count as outliers.

        Returns:
            The minimum and the maximum of the inliers, in the shape of ``y`` with ``n = 2``. It is None if
            there is no extreme outlier or ``drop_outliers`` is not True. It is also None under an Archimedean
            copula, which has no independent noise with which to down-weight a row.
        """
        if not (self.drop_outliers and self.supports_kernel):
            return None
        return outliers.find_inlier_range(y.detach(), self._row_dim, is_search)

    def clip_outliers(self, y: Tensor) -> Tensor:
        """Replace each extreme outlier by the nearer end of ``usual_range``.

        Args:
            y: Targets in data units, of shape ``batch x n`` or ``batch x n x num_tasks``.

        Returns:
            The clipped targets, or ``y`` itself if ``usual_range`` is None.
        """
        inlier_range = self.usual_range
        if inlier_range is None:
            return y
        return outliers.clip_extreme_outliers(y, inlier_range, self._row_dim)

    @property
    def _row_dim(self) -> int:
        """The dimension of the rows in the targets, counted from the end."""
        return -1 - len(self.task_shape)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Create or remove ``usual_range`` to match ``state_dict``, whose warp was fitted with that range."""
        key = f"{prefix}usual_range"
        inlier_range = state_dict.get(key)
        if inlier_range is not None:
            device = next(iter(get_tensors(self)), inlier_range).device
            self.usual_range = inlier_range.to(device, copy=True)
            self.drop_outliers = self.drop_outliers is not False
        elif self.usual_range is not None and self.state_dict(prefix=prefix).keys() <= {key, *state_dict}:
            self.usual_range = None  # A missing key means that there is no range only in a complete state.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def is_point_mass(tie_count: int | Tensor, row_count: int | Tensor) -> bool:
    """Whether ``tie_count`` of ``row_count`` targets at a bound are enough to be censored by default."""
    return bool(tie_count >= _MIN_TIE_COUNT and tie_count >= _MIN_TIE_FRACTION * row_count)
