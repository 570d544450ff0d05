"""The counterpart of GPyTorch's ``ExactGP``."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Self, override

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import AddedLossTerm, InducingPointKernelAddedLossTerm
from torch import Tensor

from .._core import upstream
from .._core.chunks import get_chunk_sizes
from .._core.modules import concatenate_tensors, take_snapshot
from .._core.state import get_lock, restore_on_exit
from .._core.validation import require_broadcast, require_event_shape
from ..distributions import TransportDistribution, TransportMarginals
from ..likelihoods import FixedNoiseTransportLikelihood, TransportLikelihoodBase
from ..solvers.exact.posterior import CholeskyPosterior, split_test_blocks
from ..solvers.exact.prior_blocks import freeze_prior
from ..transports import Chain
from . import data
from .base import TransportModel
from .conditioning import (
    ConditionedState,
    condition_model,
    disable_diagonal_correction,
    read_dependencies,
    take_fingerprint,
)
from .data import Inputs


class TransportExactGP(TransportModel):
    """An exact transport process. Subclass it as you would ``ExactGP``; ``forward`` gives the latent prior.

    In train mode a call returns that ``MultivariateNormal``, as GPyTorch's losses expect. In eval mode it
    returns the noise-free :class:`~gpytorch_transport.TransportDistribution`, in data units.

    ``TransportNeighborGP`` and ``TransportSparseGP`` derive from this class, and replace only its solver.

    Args:
        train_inputs: A ``batch x n x d`` tensor, a sequence of such tensors, or None.
        train_targets: ``batch x n`` targets in data units, with a last dimension for any tasks, or None.
        likelihood: One of the transport likelihoods, which holds the warp, the copula and the noise.

    Raises:
        TypeError: If ``likelihood`` is not a transport likelihood or has an Archimedean copula, or the data
            have an unsupported type or dtype.
        ValueError: If the data are not finite, have inconsistent shapes, or lie outside the warp's support.

    Examples:
        >>> import gpytorch
        >>> import torch
        >>> from gpytorch_transport import TransportExactGP, TransportLikelihood
        >>> from gpytorch_transport.transports import Log
        >>> class Model(TransportExactGP):
        ...     def __init__(self, x, y, likelihood):
        ...         super().__init__(x, y, likelihood)
        ...         self.kernel = gpytorch.kernels.RBFKernel()
        ...
        ...     def forward(self, x):
        ...         return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))
        >>> x = torch.linspace(0, 3, 10)
        >>> model = Model(x, x.sin().exp(), TransportLikelihood(warp=Log())).eval()
        >>> prediction = model.likelihood(model(torch.tensor([0.5, 1.5])))
        >>> lower, upper = prediction.quantile([0.05, 0.95])
        >>> (lower > 0).tolist()
        [True, True]
    """

    #: Whether ``get_fantasy_model`` accepts zero new rows.
    _accepts_empty_fantasies = False
    _conditioned: ConditionedState | None = None

    def __call__(self, *args: Tensor, **kwargs: Any) -> MultivariateNormal | TransportDistribution:
        """Evaluate the latent prior in train mode, or predict in eval mode.

        Args:
            *args: The ``batch x t x d`` inputs. In train mode they must be the training inputs.
            **kwargs: The keyword arguments of ``forward``.

        Returns:
            The latent prior in train mode, or the noise-free prediction in data units in eval mode.
        """
        has_data = self.train_inputs is not None and self.train_targets is not None
        if has_data:
            data.check_input_dtype(self.train_inputs, "train_inputs", self)
            self.likelihood.check_row_count(self.train_inputs[0].shape[-2])
        if self.training:
            self._detect_derivative_kernel()
            prior = super().__call__(*args, **kwargs)
            return self._attach_context(prior, args, kwargs, warp_inputs=self._get_loss_warp_inputs(args))

        inputs = data.convert_inputs(args, "inputs")
        warp = self.get_warp_at(inputs[0])
        if gpytorch.settings.prior_mode.on() or not has_data:
            prior = upstream.interleave_tasks(super().__call__(*args, **kwargs))
            return TransportDistribution(
                freeze_prior(prior), take_snapshot(warp), self.likelihood.get_mixing()
            )

        data.check_compatible_inputs(inputs, "inputs", self.train_inputs)
        state = self.get_conditioned_state(**kwargs)
        if torch.is_grad_enabled() or warp.is_pointwise:
            warp = take_snapshot(warp)
        else:
            if state.warp is None:
                state.warp = take_snapshot(warp)
            warp = state.warp
        # Under a warp that is not affine, even the mean depends on the latent variance.
        skip_variances = gpytorch.settings.skip_posterior_variances
        with skip_variances(False) if skip_variances.on() and not warp.is_affine else nullcontext():
            return TransportDistribution(self._predict_latent(inputs, state, kwargs), warp, state.mixing)

    def get_conditioned_state(self, **kwargs: Any) -> ConditionedState:
        """Condition on the training data. The result is cached until the model or the data change.

        Args:
            **kwargs: The keyword arguments of ``forward``.

        Returns:
            The latent posterior and the posterior of the copula's variance multiplier.
        """
        with get_lock(self):
            state = self._get_cached_state(kwargs)
            if state is None:
                self._update_train_inputs()
                state = self._condition_and_cache(self.train_inputs, kwargs)
            return state

    def get_fantasy_model(self, inputs: Inputs, targets: Tensor, **kwargs: Any) -> TransportExactGP:
        """Return a copy of the model that is also conditioned on new rows.

        Batch dimensions broadcast, as in ``ExactGP``. The warp does not change, so the conditioning is exact.
        If an earlier prediction has factorized the covariance, the copy extends that factorization.

        Args:
            inputs: The new ``batch x m x d`` inputs.
            targets: The new ``batch x m`` targets in data units, with a last dimension for any tasks.
            **kwargs: The keyword arguments of ``forward``. With a ``FixedNoiseTransportLikelihood``, also
                ``noise``, the ``m`` noise variances of the new rows in data units.

        Returns:
            The copy, in the same mode as this model.

        Raises:
            RuntimeError: If the model has no training data.
            ValueError: If the new rows are invalid, or the likelihood cannot store ``noise``.
        """
        if self.train_inputs is None or self.train_targets is None:
            raise RuntimeError("get_fantasy_model requires training data. Call set_train_data first.")
        new_inputs = data.convert_inputs(inputs, "inputs")
        data.check_compatible_inputs(new_inputs, "inputs", self.train_inputs)
        all_inputs = [
            concatenate_tensors(*pair, dim=-2) for pair in zip(self.train_inputs, new_inputs, strict=True)
        ]
        self._check_fantasy_targets(targets, new_inputs, all_inputs)
        noise = kwargs.pop("noise") if kwargs.get("noise") is not None else None
        likelihood = self._create_fantasy_likelihood(noise, targets)

        # The memo shares the current data, because `deepcopy` fails on a tensor with an autograd graph.
        memo = {id(tensor): tensor for tensor in self.get_training_tensors()}
        fantasy: Self = copy.deepcopy(self, {id(self.likelihood): likelihood} | memo)
        fantasy.train(self.training)
        row_dim = data.get_row_dim(self.likelihood)
        fantasy.train_targets = concatenate_tensors(self.train_targets, targets, dim=row_dim)
        batch_shape = torch.broadcast_shapes(all_inputs[0].shape[:-2], targets.shape[:row_dim])
        fantasy.train_inputs = tuple(x.expand(*batch_shape, -1, -1) for x in all_inputs)
        if not likelihood.has_many_ties:
            likelihood.detect_point_masses(
                all_inputs[0], data.convert_to_float(fantasy.train_targets, all_inputs)
            )
        with torch.no_grad():
            earlier = self._get_cached_state(kwargs)
        # `all_inputs` are not expanded, so a batch of fantasy targets shares one Cholesky factor.
        fantasy._extend_factorization(all_inputs, kwargs, earlier)
        return fantasy

    def leave_one_out(self, **kwargs: Any) -> TransportMarginals:
        """Predict each training target from all the others, at the current hyperparameters.

        Args:
            **kwargs: The keyword arguments of ``forward``.

        Returns:
            The predictions in data units, with noise, and with the shape of ``train_targets``.

        Raises:
            RuntimeError: If the model has no training data.
        """
        if self.train_inputs is None or self.train_targets is None:
            raise RuntimeError("leave_one_out requires training data. Call set_train_data first.")
        with restore_on_exit(self), disable_diagonal_correction(self):
            self.eval()  # In train mode, input transforms and networks would update their statistics.
            upstream.clear_caches(self)
            self._detect_derivative_kernel()
            self._update_train_inputs()
            # The original factory is restored on exit, with its cache unchanged.
            self._solver_factory = copy.copy(self._solver_factory)
            inputs = list(self.train_inputs)
            target_prior = self.likelihood(upstream.get_train_prior(self, inputs, **kwargs), inputs)
            marginals = target_prior.leave_one_out(data.convert_to_float(self.train_targets, inputs))
            outcome_warp = self.get_outcome_warp(inputs[0])
        return marginals.with_warp(Chain(outcome_warp, marginals.warp)) if outcome_warp else marginals

    @override
    def added_loss_terms(self) -> Iterator[AddedLossTerm]:
        """Yield GPyTorch's added loss terms, with any known noise converted to latent units."""
        for term in super().added_loss_terms():
            if isinstance(term, InducingPointKernelAddedLossTerm) and self.likelihood.get_row_tensors():
                # The kernel's term would divide latent variances by noise variances in data units.
                targets = data.convert_to_float(self.train_targets, self.train_inputs)
                target_prior = self.likelihood(term.variational_dist, self.train_inputs)
                term = upstream.replace_penalty_noise(
                    term, target_prior.compute_latent_observations(targets).noise
                )
            yield term

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_conditioned": None}

    @override
    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._conditioned = None

    @property
    def _has_standard_forward(self) -> bool:
        """Whether ``forward`` is known to apply only ``mean_module`` and ``covar_module``."""
        return False

    @override
    def _get_train_prior_distribution(
        self, train_inputs: Sequence[Tensor], **kwargs: Any
    ) -> MultivariateNormal:
        prior = super()._get_train_prior_distribution(train_inputs, **kwargs)
        return self._attach_context(prior, train_inputs, kwargs)

    @override
    def _get_test_prior_mean_and_covariances(
        self, train_inputs: Sequence[Tensor], test_inputs: Sequence[Tensor], **kwargs: Any
    ) -> tuple:
        strategy = self.prediction_strategy
        if self._has_standard_forward and isinstance(strategy, CholeskyPosterior):
            test_prior = strategy.evaluate_test_prior(self.mean_module, self.covar_module, *test_inputs)
            if test_prior is not None:
                return test_prior
        # `ExactGP` evaluates the full test-test block, of which most predictions need only the diagonal.
        inputs = [concatenate_tensors(*pair, dim=-2) for pair in zip(train_inputs, test_inputs, strict=True)]
        joint = upstream.interleave_tasks(self.forward(*inputs, **kwargs))
        blocks = split_test_blocks(joint.lazy_covariance_matrix, strategy)
        batch_shape = torch.broadcast_shapes(
            joint.batch_shape, strategy.train_labels.shape[:-1], strategy.lik_train_train_covar.batch_shape
        )
        test_count = joint.event_shape[0] - strategy.train_shape[0]
        test_shape = torch.Size([test_count, *joint.event_shape[1:]])
        test_mean = joint.loc[..., strategy.num_train :]
        return test_mean, *blocks, batch_shape, test_shape, type(joint)

    def _predict_latent(
        self, inputs: Sequence[Tensor], state: ConditionedState, kwargs: dict
    ) -> MultivariateNormal:
        """Compute the noise-free latent prediction at ``inputs``."""
        if self.is_cubic_on(self.train_inputs[0].shape[-2]):
            data.warn_of_training_inputs(inputs, self.train_inputs)
        chunk_entries = self.max_cross_entries or get_chunk_sizes().cross_covariance_entries
        return state.posterior.predict(self, inputs, kwargs, chunk_entries)

    def _needs_graph(self) -> bool:
        """Return whether gradients must flow through the conditioning, which then cannot be cached."""
        is_requested = gpytorch.settings.detach_test_caches.off() or any(
            tensor.requires_grad for tensor in self.get_training_tensors()
        )
        return is_requested and torch.is_grad_enabled()

    def _get_cached_state(self, kwargs: dict) -> ConditionedState | None:
        """Return the cached state if it is valid for these keyword arguments of ``forward``, or else None."""
        state = self._conditioned
        if state is None or state.fingerprint is None:
            return None
        if state.posterior.prediction_strategy is not self.prediction_strategy:
            return None
        if not state.keeps_graph and self._needs_graph():
            return None
        tensors, context = read_dependencies(self)
        return state if state.fingerprint.matches(tensors, context, kwargs) else None

    def _condition_and_cache(
        self, inputs: Sequence[Tensor], kwargs: dict, earlier: ConditionedState | None = None
    ) -> ConditionedState:
        """Condition on ``inputs`` and ``train_targets``, and cache the result."""
        self.reset_solver_cache()  # A prediction must not depend on what was cached in training.
        needs_graph = self._needs_graph()
        with torch.set_grad_enabled(needs_graph):
            targets = data.convert_to_float(self.train_targets, inputs)
            state = condition_model(self, list(inputs), targets, kwargs, earlier)
        state.fingerprint = None if needs_graph else take_fingerprint(self, kwargs)
        self._conditioned = state
        self.prediction_strategy = state.posterior.prediction_strategy
        return state

    def _check_fantasy_targets(
        self, targets: Tensor, new_inputs: Sequence[Tensor], all_inputs: Sequence[Tensor]
    ) -> None:
        """Raise unless ``targets`` match ``new_inputs`` and ``train_targets``, and can be warped."""
        promoted_inputs = [new_inputs[0].to(all_inputs[0].dtype)]
        data.check_targets(
            targets, "targets", promoted_inputs, self.likelihood, self._accepts_empty_fantasies
        )
        row_dim = data.get_row_dim(self.likelihood)
        train_batch_shape = self.train_targets.shape[:row_dim]
        require_broadcast(targets.shape[:row_dim], "targets", train_batch_shape, "train_targets")
        if targets.numel():
            warp = take_snapshot(self.get_warp_at(new_inputs[0]))
            warp.warp_targets(data.convert_to_float(targets, all_inputs), "targets", row_dim)

    def _create_fantasy_likelihood(self, noise: Tensor | None, targets: Tensor) -> TransportLikelihoodBase:
        """Copy the likelihood, and append any known ``noise`` of the new ``targets``."""
        if noise is None:
            return self.likelihood.get_fantasy_likelihood()
        if not isinstance(self.likelihood, FixedNoiseTransportLikelihood):
            raise ValueError(
                "noise requires a FixedNoiseTransportLikelihood, but the model has a "
                f"{type(self.likelihood).__name__}. Change the likelihood, or omit noise."
            )
        likelihood = self.likelihood.get_fantasy_likelihood(noise=noise)
        require_event_shape(noise, "noise", targets.shape[-1:])
        return likelihood

    def _extend_factorization(
        self, inputs: Sequence[Tensor], kwargs: dict, earlier: ConditionedState | None
    ) -> None:
        """Condition this fantasy model by extending ``earlier``, the state of the model that created it."""
        is_extensible = earlier is not None and self.is_cubic_on(inputs[0].shape[-2])
        if is_extensible and not self._needs_graph():
            self._condition_and_cache(inputs, kwargs, earlier)
