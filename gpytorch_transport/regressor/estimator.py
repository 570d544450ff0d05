"""The scikit-learn interface of the regressor. ``pipeline.py`` chooses and fits its model."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._core.columns import convert_to_numbers
from .._core.files import PathLike
from .._core.isolation import use_default_device
from .._core.memory import COVARIANCE_MATRIX_COUNT, SAMPLING_MATRIX_COUNT, require_memory
from .._core.validation import require_flags
from ..distributions import TransportDistribution, TransportMixture
from ..distributions.predictive import require_sample_memory
from ..models import AveragedModel, ConstantMeanGP, TransportNeighborGP
from ..models.data import allow_training_inputs
from ..training import FitReport
from ..transports import EllipticalCopula, Warp
from .features import Features
from .options import Approximation, Auto, RegressorOptions, is_default_kernel, sample_seed
from .pipeline import run_fit_pipeline
from .policies import DEFAULT_POLICY, RegressorPolicy
from .summary import describe_regressor
from .validation import read_prediction_inputs, read_training_data

# `predict` computes means and variances in chunks of this many rows, so that all components of a mixture fit
# in one batch.
_EXACT_CHUNK_SIZE = 512
_APPROXIMATE_CHUNK_SIZE = 2**14
# Features are clipped at this many standard deviations, where the default kernels are already uncorrelated
# with the training data. One more distant row would remove all precision from the distances among the others.
_MAX_FEATURE_MAGNITUDE = 1e4


@contextmanager
def _isolate_from_global_state() -> Iterator[None]:
    """Compute on the CPU and ignore NumPy's floating-point errors, whatever the process-wide settings are.

    GPyTorch's warning about a prediction at the training inputs is disabled too.
    """
    with use_default_device("cpu"), np.errstate(all="ignore"), allow_training_inputs():
        yield


class TransportRegressor(RegressorMixin, BaseEstimator):
    """A scikit-learn regressor whose predictions can be skewed, and stay within the bounds of the targets.

    It chooses a warp and a kernel, fits a transport process, and averages over the hyperparameters. All
    computation is in float64 on the CPU.

    Args:
        kernel: A GPyTorch kernel, which receives standardized inputs. It is wrapped in a ``ScaleKernel`` if
            it has a lengthscale itself. By default the kernel is chosen from the inputs.
        warp: A warp layer, a list of layers ordered from data units to latent units, or None for no warp. By
            default the warp is chosen from the support and the shape of the targets.
        copula: An elliptical copula, or None for the Gaussian one. The default is ``StudentT(df=5)``, but it
            is Gaussian if ``warp`` is a layer or a list, or with ``averaging``, which already mixes over the
            scale.
        bounds: The closed ``(lower, upper)`` bounds of the targets, in data units. None or infinity leaves a
            side unbounded. By default the minimum or the maximum of the targets is a bound if many targets
            equal it. Otherwise the lower bound is zero, unless a target is negative or all are far from
            zero. ``bounds`` cannot be combined with ``warp``.
        averaging: Whether to average predictions over hyperparameters. If False, the most probable
            hyperparameters are used.
        drop_outliers: Whether to remove, with a warning, isolated targets whose distance from all others is
            several times the range of those. If ``warp`` is passed, it must be 1000 times that range.
        approximation: The solver: ``"exact"``, ``"neighbors"`` or ``"inducing"``. The default is exact up to
            10,000 rows, and beyond that depends on the number of columns and the marginal likelihood.
        neighbors: The number of neighbors of each row, for the ``"neighbors"`` approximation.
        inducing_points: The number of inducing points, for the ``"inducing"`` approximation.
        checkpoint: The path of a file that records the progress of the fit. If the process is killed, the
            same call resumes from it.
        random_state: The seed of the optimizer's starts and of the averaging.
        progress: Whether to show a progress bar if fitting takes more than a few seconds.

    Attributes:
        approximation_: The solver that was used: ``"exact"``, ``"neighbors"`` or ``"inducing"``.
        model_: The :class:`~gpytorch_transport.TransportExactGP` at the most probable hyperparameters. To
            replace it, first set ``averaged_`` to None, because ``averaged_`` makes the predictions.
        averaged_: The :class:`~gpytorch_transport.AveragedModel` of ``model_``, or None without averaging.
        report_: The :class:`~gpytorch_transport.FitReport` of ``model_``.
        outliers_: The indices of the training rows that were removed as outliers.
        features_: The function that maps an array or a DataFrame to the inputs of those models.

    Examples:
        >>> import numpy as np
        >>> from gpytorch_transport import TransportRegressor
        >>> X = np.linspace(0, 3, 12).reshape(6, 2)
        >>> y = np.exp(X[:, 0])
        >>> regressor = TransportRegressor(averaging=False, random_state=0).fit(X, y)
        >>> mean, std = regressor.predict(X[:2], return_std=True)
        >>> mean.shape
        (2,)
        >>> bool(regressor.predict_distribution(X).quantile(0.001).min() >= 0)
        True
    """

    approximation_: Approximation
    model_: ConstantMeanGP
    averaged_: AveragedModel | None
    report_: FitReport
    outliers_: np.ndarray
    features_: Features

    # The thresholds and penalties of the model selection. A subclass can override them.
    _policy: ClassVar[RegressorPolicy] = DEFAULT_POLICY
    # Whether the regressor was fitted by a release that read Polars and Arrow times as ticks, not seconds.
    _may_hold_ticks = False

    def __init__(
        self,
        *,
        kernel: Kernel | Auto | None = "auto",
        warp: Warp | Sequence[Warp] | Auto | None = "auto",
        copula: EllipticalCopula | Auto | None = "auto",
        bounds: tuple[float | None, float | None] | None = None,
        averaging: bool = True,
        drop_outliers: bool = True,
        approximation: Literal["auto", "exact", "neighbors", "inducing"] = "auto",
        neighbors: int = 20,
        inducing_points: int = 500,
        checkpoint: PathLike | None = None,
        random_state: int | np.random.RandomState | None = None,
        progress: bool = True,
    ) -> None:
        self.kernel = kernel
        self.warp = warp
        self.copula = copula
        self.bounds = bounds
        self.averaging = averaging
        self.drop_outliers = drop_outliers
        self.approximation = approximation
        self.neighbors = neighbors
        self.inducing_points = inducing_points
        self.checkpoint = checkpoint
        self.random_state = random_state
        self.progress = progress

    def __setattr__(self, name: str, value: object) -> None:
        """Set an attribute.

        Args:
            name: The name of the attribute.
            value: Its new value.

        Raises:
            AttributeError: If ``model_`` is replaced while ``averaged_`` is not None.
        """
        replaces_model = name == "model_" and value is not vars(self).get(name)
        if replaces_model and vars(self).get("averaged_") is not None:
            raise AttributeError(
                "Assigning model_ would have no effect, as averaged_ makes the predictions. Set averaged_ to "
                "None first. Afterwards you can set it to average(model_)."
            )
        super().__setattr__(name, value)

    def __sklearn_tags__(self) -> Tags:
        """Declare that sparse inputs are accepted.

        Returns:
            The estimator tags of scikit-learn.
        """
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @_isolate_from_global_state()
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Choose and fit a model. After an error or an interrupt, the regressor is unchanged.

        Args:
            X: ``n x d`` inputs, as an array, a tensor, a sparse matrix, a list of rows or a DataFrame. Dates
                and durations are converted to seconds.
            y: ``n`` targets.

        Returns:
            The regressor itself.

        Raises:
            ValueError: If ``X`` or ``y`` is empty, not numeric or not finite, if their row counts differ, if
                a target is outside ``bounds`` or the support of ``warp``, if both of those are passed, or if
                a constructor argument has an invalid value.
            TypeError: If a constructor argument or an entry of the data has an unsupported type.
            MemoryError: If the kernel matrix of the exact solver does not fit in memory.

        Warns:
            UserWarning: If rows are removed as outliers.
        """
        require_flags(averaging=self.averaging, drop_outliers=self.drop_outliers)
        # scikit-learn's validation sets `n_features_in_` and `feature_names_in_`, so it receives a copy.
        validated = copy.copy(self)
        data = read_training_data(validated, X, y)
        result = run_fit_pipeline(data, self._get_options(), self._policy)

        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(
            vars(validated),
            approximation_=result.approximation,
            model_=result.model,
            averaged_=result.averaged,
            report_=result.report,
            outliers_=result.outliers,
            features_=result.features,
            _column_labels=data.column_labels,
            _may_hold_ticks=False,
        )
        return self

    @_isolate_from_global_state()
    def predict(
        self, X: ArrayLike, return_std: bool = False, return_cov: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Predict the mean of a new observation at each row.

        Args:
            X: ``m x d`` inputs. The columns of a DataFrame are matched by label.
            return_std: Whether to also return the standard deviations, which include the noise.
            return_cov: Whether to also return the covariance matrix, which includes the noise.

        Returns:
            The ``m`` means, in data units. With ``return_std``, a tuple of the means and the ``m`` standard
            deviations. With ``return_cov``, a tuple of the means and the ``m x m`` covariance matrix.

        Raises:
            sklearn.exceptions.NotFittedError: If ``fit`` has not been called.
            ValueError: If ``X`` is empty, not numeric or not finite, or lacks the training columns.
            TypeError: If ``return_std`` or ``return_cov`` is not a boolean.
            RuntimeError: If both ``return_std`` and ``return_cov`` are True.
            MemoryError: If the covariance matrix does not fit in memory.
        """
        require_flags(return_std=return_std, return_cov=return_cov)
        if return_std and return_cov:
            raise RuntimeError("At most one of return_std and return_cov can be requested.")
        x = self._compute_features(X)
        if return_cov:
            require_memory((COVARIANCE_MATRIX_COUNT, len(x), len(x)), x.dtype, x.device)
            with torch.no_grad():
                prediction = self._predict(x, noise=True)
                return prediction.mean.numpy(), prediction.covariance_matrix.numpy()

        chunk_size = _EXACT_CHUNK_SIZE if self.approximation_ == "exact" else _APPROXIMATE_CHUNK_SIZE
        means = []
        standard_deviations = []
        with torch.no_grad():
            for chunk in x.split(chunk_size):
                prediction = self._predict(chunk, noise=True)
                if return_std:
                    standard_deviations.append(prediction.stddev)
                means.append(prediction.mean)
        mean = torch.cat(means).numpy()
        return (mean, torch.cat(standard_deviations).numpy()) if return_std else mean

    @_isolate_from_global_state()
    def predict_distribution(
        self, X: ArrayLike, noise: bool = True
    ) -> TransportDistribution | TransportMixture:
        """Predict the joint distribution at all rows.

        Args:
            X: ``m x d`` inputs. The columns of a DataFrame are matched by label.
            noise: Whether to predict new observations. If False, the noise-free function is predicted.

        Returns:
            A distribution of ``m`` values in data units, whose methods return float64 tensors. With
            averaging, it is a mixture over hyperparameters.

        Raises:
            sklearn.exceptions.NotFittedError: If ``fit`` has not been called.
            ValueError: If ``X`` is empty, not numeric or not finite, or lacks the training columns.
            TypeError: If ``noise`` is not a boolean.
        """
        require_flags(noise=noise)
        x = self._compute_features(X)
        with torch.no_grad():
            return self._predict(x, noise)

    @_isolate_from_global_state()
    def sample_y(
        self, X: ArrayLike, n_samples: int = 1, random_state: int | np.random.RandomState | None = 0
    ) -> np.ndarray:
        """Sample new observations jointly at all rows.

        Args:
            X: ``m x d`` inputs. The columns of a DataFrame are matched by label.
            n_samples: The number of joint samples.
            random_state: The seed of the samples. Torch's global generator is not used.

        Returns:
            ``m x n_samples`` values in data units, which include the noise.

        Raises:
            sklearn.exceptions.NotFittedError: If ``fit`` has not been called.
            ValueError: If ``X`` is empty, not numeric or not finite, or lacks the training columns.
            MemoryError: If the samples or their covariance matrix do not fit in memory.
        """
        x = self._compute_features(X)
        require_sample_memory(n_samples, len(x), x.dtype, x.device)
        if not isinstance(self.model_, TransportNeighborGP):  # That model samples without a dense matrix.
            require_memory((SAMPLING_MATRIX_COUNT, len(x), len(x)), x.dtype, x.device)
        with torch.no_grad():
            prediction = self._predict(x, noise=True)
            return prediction.sample_with_seed(n_samples, sample_seed(random_state)).mT.numpy()

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the coefficient of determination of the predictive mean.

        Args:
            X: ``m x d`` inputs. The columns of a DataFrame are matched by label.
            y: ``m`` true targets.
            sample_weight: ``m`` weights, or None for equal weights.

        Returns:
            The coefficient of determination, which is 1 for exact predictions and can be negative.

        Raises:
            sklearn.exceptions.NotFittedError: If ``fit`` has not been called.
            ValueError: If ``X`` or ``y`` is empty, not numeric or not finite, if their row counts differ, or
                if ``X`` lacks the training columns.
        """
        targets = convert_to_numbers(y, "y").subtract(0.0)
        return super().score(X, targets, sample_weight)

    @_isolate_from_global_state()
    def summary(self) -> str:
        """Describe the chosen model and its most probable hyperparameters.

        Returns:
            Several lines of text. Lengthscales and periods are in the units of the inputs.

        Raises:
            sklearn.exceptions.NotFittedError: If ``fit`` has not been called.
        """
        check_is_fitted(self)
        default_names = [f"x{index}" for index in range(self.n_features_in_)]
        names, scales = self.features_.get_names_and_scales(getattr(self, "feature_names_in_", default_names))
        return describe_regressor(self.model_, self.averaged_, self.report_, names, scales)

    def _get_options(self) -> RegressorOptions:
        """Collect the constructor arguments. Unlike ``get_params``, this ignores those of a subclass.

        Returns:
            Their current values.
        """
        names = [field.name for field in dataclasses.fields(RegressorOptions)]
        return RegressorOptions(**{name: getattr(self, name) for name in names})

    def _compute_features(self, X: ArrayLike) -> Tensor:
        """Validate the inputs of a prediction, and convert them to the inputs of the model.

        Args:
            X: ``m x d`` inputs, in their original units.

        Returns:
            The standardized float64 features, with ``m`` rows.

        Raises:
            sklearn.exceptions.NotFittedError: If ``fit`` has not been called.
            ValueError: If ``X`` is empty, not numeric or not finite, or lacks the training columns.
        """
        check_is_fitted(self)
        # A regressor from an old file may have no `_column_labels`.
        labels = getattr(self, "feature_names_in_", getattr(self, "_column_labels", []))
        tick_minima = self.features_.least if self._may_hold_ticks else None
        inputs = read_prediction_inputs(self, X, list(labels), tick_minima)
        x = torch.tensor(self.features_(inputs))
        if is_default_kernel(self.kernel):
            return x.clamp(-_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE)
        return x

    def _predict(self, x: Tensor, noise: bool) -> TransportDistribution | TransportMixture:
        """Evaluate ``averaged_``, or ``model_`` if there is no average.

        Args:
            x: The standardized features, with ``m`` rows.
            noise: Whether to add the observation noise.

        Returns:
            The joint distribution of ``m`` values, in data units.
        """
        model: Any = self.model_ if self.averaged_ is None else self.averaged_
        if model.training:  # The user has assigned or trained the model.
            model.eval()
        return model.likelihood(model(x)) if noise else model(x)
