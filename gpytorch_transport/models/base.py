"""The base class of the models: training data, the warp, and the interface to ``fit``."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, override

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor

from .._core.modules import take_snapshot
from .._core.state import restore_on_error
from ..kernels.traits import get_traits, observes_derivatives
from ..likelihoods import TransportLikelihoodBase
from ..likelihoods.base import ARCHIMEDEAN_WITH_KERNEL_MESSAGE
from ..solvers.base import SolverFactory
from ..solvers.exact.solver import ExactSolver, ExactSolverFactory
from ..solvers.prior import PriorContext, attach_context
from ..transports import Chain, Warp
from . import data
from .data import Inputs


class TransportModel(ExactGP):
    """Holds and validates training data, and initializes the likelihood's warp from them.

    Args:
        train_inputs: A ``batch x n x d`` tensor, a sequence of such tensors, or None.
        train_targets: ``batch x n`` targets in data units, with a last dimension for any tasks, or None.
        likelihood: One of the transport likelihoods.

    Raises:
        TypeError: If ``likelihood`` does not suit the model, or the data have an unsupported type or dtype.
        ValueError: If the data are not finite, have inconsistent shapes, or lie outside the warp's support.
    """

    train_inputs: Any
    train_targets: Any
    _solver_factory: SolverFactory = ExactSolverFactory()
    #: Whether new training data initialize the likelihood again.
    _adapts_to_new_data = True
    _has_kernel = True
    #: Whether an optimizer chose the rows, in which case fewer targets are classified as outliers.
    is_search = False
    #: Overrides ``ChunkSizes.cross_covariance_entries`` in the components of an average, whose
    #: cross-covariances are all in memory at once.
    max_cross_entries: int | None = None

    def __init__(
        self, train_inputs: Inputs | None, train_targets: Tensor | None, likelihood: TransportLikelihoodBase
    ) -> None:
        if not isinstance(likelihood, TransportLikelihoodBase):
            raise TypeError(
                "likelihood must be a TransportLikelihood, FixedNoiseTransportLikelihood or "
                f"MultitaskTransportLikelihood, but got {type(likelihood).__name__}. Each takes the "
                "arguments of its Gaussian counterpart in GPyTorch."
            )
        if self._has_kernel and not likelihood.supports_kernel:
            raise TypeError(ARCHIMEDEAN_WITH_KERNEL_MESSAGE)
        super().__init__(None, None, likelihood)
        if train_inputs is not None:
            inputs = data.convert_inputs(train_inputs, "train_inputs")
            if train_targets is not None:
                likelihood.check_row_count(inputs[0].shape[-2])
                # The warp is initialized from the data before the user can move the model to their device.
                likelihood.to(inputs[0].device)
            self._set_data(inputs, train_targets, "train_targets", strict=False)

    # Training data

    @property
    def latent_targets(self) -> Tensor:
        """The warped training targets, without gradients. Use them to initialize means and kernels."""
        with torch.no_grad():
            return self.get_train_warp().to_latent(self.clipped_targets)

    @property
    def clipped_targets(self) -> Tensor:
        """The training targets in floating point, with extreme outliers clipped to the inlier range."""
        return self.likelihood.clip_outliers(data.convert_to_float(self.train_targets, self.train_inputs))

    def set_train_data(
        self, inputs: Inputs | None = None, targets: Tensor | None = None, strict: bool = True
    ) -> None:
        """Replace the training data, and initialize the warp from them. An error leaves the model unchanged.

        Args:
            inputs: The new ``batch x n x d`` inputs, or None to keep the current ones.
            targets: The new ``batch x n`` targets in data units, or None to keep the current ones.
            strict: Whether the shapes, dtypes and devices must equal those of the current data.

        Raises:
            TypeError: If the data have an unsupported type or dtype.
            ValueError: If they are not finite, have inconsistent shapes, or lie outside the warp's support.
            RuntimeError: If ``strict`` is true and a shape, dtype or device differs.
        """
        if inputs is not None:
            inputs = data.convert_inputs(inputs, "inputs")
            data.check_input_dtype(inputs, "inputs", self)
        self._set_data(inputs, targets, "targets", strict)

    def get_training_tensors(self) -> list[Tensor]:
        """Return the inputs, the targets and the likelihood's tensors with a value for each row."""
        return [*self.train_inputs, self.train_targets, *self.likelihood.get_row_tensors()]

    def _set_data(
        self, inputs: Sequence[Tensor] | None, targets: Tensor | None, targets_name: str, strict: bool
    ) -> None:
        """Validate and store training data. Error messages call the targets ``targets_name``."""
        old_inputs = self.train_inputs
        old_targets = self.train_targets
        new_inputs = inputs or old_inputs
        new_targets = old_targets if targets is None else targets
        try:
            if new_inputs is None or new_targets is None:
                super().set_train_data(inputs, targets, strict)
                return
            data.check_targets(new_targets, targets_name, new_inputs, self.likelihood)
            float_targets = data.convert_to_float(new_targets, new_inputs)
            with restore_on_error(self.likelihood):
                with torch.no_grad():
                    x = self.get_warp_inputs([new_inputs[0].to(float_targets.dtype)])
                    self._update_likelihood(x, float_targets)
                    clipped_targets = self.likelihood.clip_outliers(float_targets)
                    row_dim = data.get_row_dim(self.likelihood)
                    warp = take_snapshot(self.likelihood.get_warp_at(x))
                    warp.warp_targets(clipped_targets, targets_name, row_dim)  # Raises outside the support.
                super().set_train_data(inputs, targets, strict)
        except BaseException:
            # `ExactGP.set_train_data` assigns the inputs before it validates the targets.
            self.train_inputs = old_inputs
            self.train_targets = old_targets
            raise
        self.reset_solver_cache()
        self._clear_cache()

    def _update_likelihood(self, x: Tensor, y: Tensor) -> None:
        """Initialize the likelihood from training data that are about to be stored."""
        if self._adapts_to_new_data:
            self.likelihood.initialize_from_data(x, y)

    # Warps

    def get_train_warp(self) -> Warp:
        """Return the warp at the training inputs, which maps ``train_targets`` to latent units."""
        return self.get_warp_at(self.get_warp_inputs(self.train_inputs))

    def get_warp_at(self, x: Tensor) -> Warp:
        """Return the warp at some inputs.

        Args:
            x: The ``batch x n x d`` inputs.

        Returns:
            The map from the units of ``train_targets`` to latent units.
        """
        self._detect_derivative_kernel()
        return self.likelihood.get_warp_at(x)

    def get_warp_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """Select the inputs that an input-dependent warp receives in training.

        Args:
            inputs: The positional arguments of the model, each ``batch x n x d``.

        Returns:
            The first of them. A BoTorch surrogate also applies its input transform.
        """
        return inputs[0]

    def _get_loss_warp_inputs(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """Return the inputs of the warp if it needs any, because GPyTorch's losses do not pass them on."""
        return self.get_warp_inputs(inputs) if self.likelihood.get_target_warp().depends_on_inputs else None

    def _detect_derivative_kernel(self) -> None:
        """Tell the likelihood whether the tasks are derivatives. The kernel is assigned after it."""
        if self.likelihood.task_shape:
            self.likelihood.has_derivative_kernel = observes_derivatives(self)

    # Hooks that the BoTorch surrogates override

    def count_output_dims(self) -> int:
        """Count the trailing batch dimensions that index outputs, which the user's inputs do not have."""
        return 0

    def get_outcome_warp(self, x: Tensor) -> Warp:
        """Return the outcome transform as a warp. It is the identity, except in a BoTorch surrogate.

        Args:
            x: The ``batch x n x d`` inputs.

        Returns:
            The map from data units to the units of ``train_targets``.
        """
        return Chain()

    def predict_in_data_units(self, *inputs: Tensor, **kwargs: Any) -> Any:
        """Predict in eval mode, and apply any input and outcome transforms.

        Args:
            *inputs: The untransformed ``batch x t x d`` test inputs.
            **kwargs: The keyword arguments of the model's call.

        Returns:
            The noise-free predictive distribution, in data units.
        """
        return self(*inputs, **kwargs)

    def cancel_warp_update(self) -> None:
        """Cancel a pending update of the warp from the training targets."""

    def _update_train_inputs(self) -> None:
        """Recompute ``train_inputs`` if they depend on parameters, such as those of an input transform."""

    # The solver

    def is_cubic_on(self, row_count: int) -> bool:
        """Tell whether the solver's time is cubic at a training set size.

        Args:
            row_count: The number of training rows.

        Returns:
            Whether that many rows are solved through their full covariance matrix.
        """
        return self._solver_factory.is_cubic_on(row_count)

    def order_rows(self, generator: torch.Generator, scattered_count: int) -> Tensor:
        """Order the training rows for the growing subsets of a fit.

        Args:
            generator: The source of randomness.
            scattered_count: At least this many first rows are an independent random sample.

        Returns:
            A permutation of the row indices.
        """
        return self._solver_factory.order_rows(self.train_inputs[0], generator, scattered_count)

    @contextmanager
    def use_fit_mode(self) -> Iterator[None]:
        """Give the solver factory the full row count while ``fit`` or ``average`` evaluates row subsets."""
        row_count = self.train_inputs[0].shape[-2]
        self._solver_factory = self._solver_factory.copy_without_cache().copy_for_fit(row_count)
        try:
            yield
        finally:
            self._solver_factory = self._solver_factory.copy_for_fit(None)

    def reset_solver_cache(self) -> bool:
        """Discard what the solver factory has cached, such as neighbor sets.

        Returns:
            Whether the factory has a cache, so that the loss may now differ.
        """
        self._solver_factory = self._solver_factory.copy_without_cache()
        return self._solver_factory.has_cache

    def _attach_context(
        self, prior: MultivariateNormal, inputs: Sequence[Tensor], kwargs: dict, **fields: Any
    ) -> MultivariateNormal:
        """Return ``prior`` with a ``PriorContext`` that holds its solver and the other ``fields``."""
        solver = self._solver_factory.create_solver(self, prior, inputs, kwargs)
        # The likelihood creates the exact solver itself, after it has interleaved any tasks.
        context = PriorContext(None if type(solver) is ExactSolver else solver, **fields)
        return attach_context(prior, context)

    # Loading and copying

    @override
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load a state as ``torch.nn.Module.load_state_dict`` does. An error leaves the model unchanged."""
        with restore_on_error(self):
            return super().load_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        factory = self._solver_factory.copy_without_cache()
        return super().__getstate__() | {"prediction_strategy": None, "_solver_factory": factory}

    def __deepcopy__(self, memo: dict) -> Self:
        model_copy = object.__new__(type(self))
        memo[id(self)] = model_copy
        model_copy.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        # `InducingPointKernel.__deepcopy__` keeps a reference to the original likelihood.
        for module in list(model_copy.modules()):
            if get_traits(module).has_inducing_points and module.likelihood is self.likelihood:
                module.likelihood = model_copy.likelihood
        return model_copy
