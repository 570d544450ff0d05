"""Models of several independent series that share their parameters."""

import copy
from collections.abc import Sequence
from typing import Any, Self, override

import torch
from torch import Tensor

from .._core import upstream
from .._core.state import restore_on_exit
from .._core.validation import require_event_shape, require_finite
from ..distributions import TransportMarginals
from ..likelihoods import FixedNoiseTransportLikelihood, TransportLikelihoodBase
from . import data
from .base import TransportModel
from .exact import TransportExactGP
from .fingerprint import CacheFingerprint


class SeriesModel(TransportModel):
    """Holds several concatenated series, and creates a view for any one of them.

    A view is a shallow copy of the model. It shares the parameters, and holds the rows of one series.

    Args:
        train_inputs: An ``n x d`` tensor for each series.
        train_targets: An ``n`` tensor for each series, in data units.
        likelihood: A transport likelihood with one output.
    """

    #: The cached views by series index. The key None holds the view of a new series without rows.
    _views: dict[int | None, SeriesModel]
    _cache_fingerprint: CacheFingerprint | None = None

    def __init__(
        self,
        train_inputs: Sequence[Tensor],
        train_targets: Sequence[Tensor],
        likelihood: TransportLikelihoodBase,
    ) -> None:
        if getattr(likelihood, "task_shape", ()):
            raise TypeError(
                "likelihood must have one output. Use TransportLikelihood or FixedNoiseTransportLikelihood."
            )
        inputs, targets = _concatenate_series(train_inputs, train_targets)
        super().__init__(inputs, targets, likelihood)

    def __call__(self, *args: Tensor, series: int | None = None, **kwargs: Any) -> Any:
        """Evaluate the latent prior in train mode, or predict one series in eval mode.

        Args:
            *args: ``*model.train_inputs`` in train mode, or the ``t x d`` test inputs in eval mode.
            series: The index of the training series to continue, or None to predict a new series.
            **kwargs: The keyword arguments of ``forward``.

        Returns:
            The latent prior in train mode, or the prediction in data units in eval mode.

        Raises:
            TypeError: If the series labels are missing in train mode, or a view is given ``series``.
            IndexError: If ``series`` is out of range.
        """
        if not self._holds_all_series:
            if series is not None:
                raise TypeError(f"The model of one series takes no series argument, but got series={series}.")
            return self._call_one_series(*args, **kwargs)
        if self.training:
            if len(args) != 2:
                raise TypeError(
                    "In train mode, call model(*model.train_inputs), which includes the series labels."
                )
            x, labels = args
            prior = torch.nn.Module.__call__(self, x, **kwargs)
            warp_inputs = self._get_loss_warp_inputs(args)
            return self._attach_context(
                prior, args, kwargs, warp_inputs=warp_inputs, series_labels=labels.squeeze(-1)
            )
        # Views hold copies of their rows, so an in-place write to the training data invalidates them.
        tensors = self.get_training_tensors()
        if self._cache_fingerprint is None or not self._cache_fingerprint.matches(tensors):
            self._views = {}
            self._cache_fingerprint = CacheFingerprint(tensors, "version")
        if series not in self._views:
            self._views[series] = self.given(None, None) if series is None else self.series(series)
        return self._views[series](*args, **kwargs)

    def series(self, index: int) -> Self:
        """Return the model of one training series.

        Args:
            index: The index of the series. A negative one counts from the end.

        Returns:
            A model in eval mode that shares this model's parameters.

        Raises:
            IndexError: If ``index`` is out of range.
        """
        x, labels = self.train_inputs
        series_count = int(labels.max()) + 1
        if not -series_count <= index < series_count:
            raise IndexError(
                f"series must be below {series_count}, the number of training series, but got {index}."
            )
        row_mask = labels.squeeze(-1) == index % series_count
        likelihood = self.likelihood.select_rows(row_mask)
        return self._create_view(x[row_mask], self.train_targets[row_mask], likelihood)

    def given(self, x: Tensor | None, y: Tensor | None, noise: Tensor | None = None) -> Self:
        """Return the model of a new series, conditioned on its observed rows.

        Args:
            x: The ``n x d`` inputs of those rows, or None if there are none.
            y: Their ``n`` targets in data units, or None if there are none.
            noise: Their ``n`` noise variances in data units, for a ``FixedNoiseTransportLikelihood``.

        Returns:
            A model in eval mode that shares this model's parameters.

        Raises:
            TypeError: If only one of ``x`` and ``y`` is None, or ``noise`` is required and missing.
        """
        if (x is None) != (y is None):
            raise TypeError("given requires both x and y, but one of them is None.")
        likelihood = self.likelihood
        if isinstance(likelihood, FixedNoiseTransportLikelihood) and x is not None:
            if noise is None:
                raise TypeError(
                    "A FixedNoiseTransportLikelihood requires the noise variance of each row. Pass noise=."
                )
            likelihood = likelihood.copy_with_noise(noise)
        return self._create_view(x, y, likelihood)

    @override
    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace all the series. An error leaves the model unchanged.

        Args:
            inputs: An ``n x d`` tensor for each series. The model of one series takes one tensor.
            targets: An ``n`` tensor for each series, in data units. The model of one series takes one tensor.
            strict: Whether the total row count, dtypes and devices must equal those of the current data.

        Raises:
            TypeError: If ``inputs`` or ``targets`` is missing.
            ValueError: If a series is empty, is not finite, or has inconsistent shapes.
        """
        if self._holds_all_series:
            if inputs is None or targets is None:
                raise TypeError("set_train_data replaces all the series. Pass both inputs and targets.")
            inputs, targets = _concatenate_series(inputs, targets)
        super().set_train_data(inputs, targets, strict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_views": {}, "_cache_fingerprint": None}

    @override
    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._clear_cache()
        return super()._apply(*args, **kwargs)

    @override
    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._views = {}
        self._cache_fingerprint = None

    @property
    def _holds_all_series(self) -> bool:
        """Whether ``train_inputs`` includes the series labels, which those of a view do not."""
        return self.train_inputs is not None and len(self.train_inputs) == 2

    def _create_view(self, x: Tensor | None, y: Tensor | None, likelihood: TransportLikelihoodBase) -> Self:
        view: Self = copy.copy(self)
        view.train_inputs = None
        view.train_targets = None
        view._adapts_to_new_data = False
        if likelihood is not self.likelihood:
            upstream.replace_submodule(view, "likelihood", likelihood)
        view.set_train_data(x, y, strict=False)
        view.training = False  # `eval()` would also change the mode of the shared submodules.
        return view

    def _call_one_series(self, *args: Tensor, **kwargs: Any) -> Any:
        """Implement ``__call__`` for a view."""
        if self.training or not self.likelihood.training:
            return super().__call__(*args, **kwargs)
        # The shared submodules are in train mode, in which they would update their buffers.
        with restore_on_exit(self):
            self.eval()
            return super().__call__(*args, **kwargs)


class TransportSeriesGP(SeriesModel, TransportExactGP):
    """Independent series of any lengths, with one set of parameters. Subclass it as you would ``ExactGP``.

    Each series has an independent variance multiplier, so the parameters of a copula can be learned. In eval
    mode ``model(x)`` predicts a new series, and ``model(x, series=i)`` continues training series ``i``.

    Args:
        train_inputs: An ``n x d`` tensor for each series.
        train_targets: An ``n`` tensor for each series, in data units.
        likelihood: A transport likelihood with one output. Any known noise is concatenated over the series.

    Attributes:
        train_inputs: The concatenated inputs, and a column with the series index of each row.

    Raises:
        TypeError: If ``likelihood`` has several tasks or an Archimedean copula.
        ValueError: If a series is empty, is not finite, or has inconsistent shapes.

    Examples:
        >>> import gpytorch
        >>> import torch
        >>> from gpytorch_transport import TransportLikelihood, TransportSeriesGP
        >>> from gpytorch_transport.transports import StudentT
        >>> class Model(TransportSeriesGP):
        ...     def __init__(self, inputs, targets, likelihood):
        ...         super().__init__(inputs, targets, likelihood)
        ...         self.kernel = gpytorch.kernels.RBFKernel()
        ...
        ...     def forward(self, x):
        ...         mean = x.new_zeros(x.shape[:-1])
        ...         return gpytorch.distributions.MultivariateNormal(mean, self.kernel(x))
        >>> inputs = [torch.linspace(0, 1, 6), torch.linspace(0, 1, 9)]
        >>> targets = [torch.ones(6), -torch.ones(9)]
        >>> model = Model(inputs, targets, TransportLikelihood(copula=StudentT())).eval()
        >>> [model(torch.tensor([0.5]), series=index).median.round().item() for index in range(2)]
        [1.0, -1.0]
    """

    @override
    def get_fantasy_model(self, *args: Any, **kwargs: Any) -> TransportExactGP:
        """Condition the model of one series on new rows, as in ``TransportExactGP``.

        Raises:
            TypeError: If the model holds all the series. Call it on ``model.series(i)``.
        """
        self._require_one_series("get_fantasy_model")
        return super().get_fantasy_model(*args, **kwargs)

    @override
    def leave_one_out(self, **kwargs: Any) -> TransportMarginals:
        """Predict each target of one series from its other targets, as in ``TransportExactGP``.

        Raises:
            TypeError: If the model holds all the series. Call it on ``model.series(i)``.
        """
        self._require_one_series("leave_one_out")
        return super().leave_one_out(**kwargs)

    def _require_one_series(self, method_name: str) -> None:
        if self._holds_all_series:
            raise TypeError(f"{method_name} requires the model of one series. Call it on model.series(i).")


def _concatenate_series(
    inputs: Sequence[Tensor], targets: Sequence[Tensor]
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Validate and concatenate series. Return ``(x, labels), y``, with the series indices in ``labels``."""
    if len(inputs) != len(targets) or not len(inputs):
        raise ValueError(
            "train_inputs and train_targets must list the same series, at least one, but have lengths "
            f"{len(inputs)} and {len(targets)}."
        )
    matrices = [data.convert_inputs(x, f"train_inputs[{index}]")[0] for index, x in enumerate(inputs)]
    column_count = matrices[0].shape[-1]
    for index, (x, y) in enumerate(zip(matrices, targets, strict=True)):
        require_finite(y, f"train_targets[{index}]")
        require_event_shape(y, f"train_targets[{index}]", x.shape[-2:-1])
        if x.dim() != 2 or y.dim() != 1 or x.shape[1] != column_count or not len(y):
            raise ValueError(
                f"Each series needs n x {column_count} inputs and n targets, with n at least 1, but "
                f"series {index} has shapes {tuple(x.shape)} and {tuple(y.shape)}."
            )
    all_targets = torch.cat(list(targets))
    all_inputs = torch.cat(matrices)
    if not all_inputs.is_floating_point():
        all_inputs = all_inputs.to(data.convert_to_float(all_targets, [all_inputs]).dtype)
    row_counts = torch.tensor([len(x) for x in matrices], device=all_inputs.device)
    labels = torch.repeat_interleave(row_counts).unsqueeze(-1)
    return (all_inputs, labels), all_targets
