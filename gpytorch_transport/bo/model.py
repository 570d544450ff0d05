"""The transport counterpart of BoTorch's ``SingleTaskGP``."""

import copy
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Self, override

import torch
from botorch import settings
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.models.transforms import Standardize
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.models.utils import add_output_dim, check_min_max_scaling, fantasize, gpt_posterior_settings
from botorch.posteriors import Posterior
from botorch.sampling import MCSampler
from botorch.utils.datasets import SupervisedDataset
from botorch.utils.types import DEFAULT
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, Mean
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor, nn

from .._core.isolation import use_default_device
from .._core.modules import concatenate_tensors
from .._core.state import restore_on_error
from .._core.validation import require_finite, require_flags
from ..likelihoods import FixedNoiseTransportLikelihood, TransportLikelihoodBase
from ..likelihoods.base import Warps, check_noise
from ..models.conditioning import ConditionedState, take_fingerprint
from ..solvers.exact.posterior import CholeskyPosterior
from ..transports import Chain, EllipticalCopula, Warp
from . import baseline, defaults, fitting, upstream
from .acquisition.hook import install_hook
from .batches import copy_with_outputs
from .likelihoods import build_likelihood
from .noise import compute_mean_known_variance
from .outcomes import OutcomeTransformAdapter
from .posterior import TransportPosterior
from .posterior_transforms import apply_posterior_transform, select_outputs
from .validation import validate_training_data
from .warm_start import WarmStartSurrogate


class SingleTaskTransportGP(BatchedMultiOutputGPyTorchModel, WarmStartSurrogate, FantasizeMixin):
    """A ``SingleTaskGP`` with a learned warp of each output, and optionally a copula.

    Args:
        train_X: Training inputs of shape ``batch x n x d``.
        train_Y: Training targets of shape ``batch x n x m``, with any scale and offset.
        train_Yvar: Known noise variances with the shape of ``train_Y``, in squared data units. By default,
            the noise is learned.
        likelihood: A transport likelihood is used unchanged. A Gaussian likelihood is replaced by a
            transport likelihood that shares its noise model.
        covar_module: The kernel of the latent process, whose targets have a standard deviation of about 1.
        mean_module: The mean of the latent process. The default is a constant.
        outcome_transform: A transform that is applied before the warp. The warp does not need one, so the
            default is None, except for a transport likelihood without a warp, where it is ``Standardize``.
        input_transform: As in ``SingleTaskGP``.
        warp: A layer, a list of layers, or None for no warp. The default is a
            :class:`~gpytorch_transport.transports.Bend`.
        copula: An elliptical copula, or None for the Gaussian copula.
        drop_outliers: Whether a target is classified as an outlier, with a warning, if its distance from
            the other targets exceeds 1000 times their range. The ``drop_outliers`` of a transport likelihood
            takes precedence.

    Raises:
        TypeError: If the class of ``likelihood`` is not supported.
        ValueError: If the data are not finite, have mismatched shapes or lie outside the support of the
            warp, or if ``warp`` or ``copula`` is passed together with a transport likelihood.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.bo import SingleTaskTransportGP
        >>> train_X = torch.linspace(0, 1, 8, dtype=torch.float64).unsqueeze(-1)
        >>> model = SingleTaskTransportGP(train_X, torch.exp(3 * train_X))
        >>> model.posterior(train_X[:3]).median.shape
        torch.Size([3, 1])
    """

    _adapts_to_new_data = False
    is_search = True
    # A decoupled acquisition function fantasizes zero rows for some models of a list.
    _accepts_empty_fantasies = True

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        likelihood: Likelihood | None = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        outcome_transform: OutcomeTransform | None = DEFAULT,
        input_transform: InputTransform | None = None,
        *,
        warp: Warps = DEFAULT,
        copula: EllipticalCopula | None = None,
        drop_outliers: bool = True,
    ) -> None:
        install_hook()
        require_flags(drop_outliers=drop_outliers)
        train_X, train_Y, train_Yvar = validate_training_data(train_X, train_Y, train_Yvar)
        self._validate_tensor_args(train_X, train_Y, train_Yvar)
        if outcome_transform is DEFAULT:
            outcome_transform = None
            if isinstance(likelihood, TransportLikelihoodBase) and likelihood.warp is None:
                outcome_transform = Standardize(train_Y.shape[-1], batch_shape=train_X.shape[:-2])
        if isinstance(likelihood, TransportLikelihoodBase) and likelihood.drop_outliers is not None:
            drop_outliers = likelihood.drop_outliers

        # These arguments are updated from the data, and another model may share them.
        stateful_arguments = [input_transform, outcome_transform, likelihood, warp]
        stateful_modules = nn.ModuleList(item for item in stateful_arguments if isinstance(item, nn.Module))
        with restore_on_error(stateful_modules):
            with torch.no_grad():
                transformed_X = self.transform_inputs(train_X, input_transform)
            if covar_module is None and settings.validate_input_scaling.on():
                check_min_max_scaling(transformed_X)

            outcome_adapter = OutcomeTransformAdapter(outcome_transform)
            with use_default_device(train_X.device):
                train_Y, train_Yvar = outcome_adapter.fit_transform(
                    train_Y, train_Yvar, transformed_X, drop_outliers
                )
            require_finite(train_Y, "train_Y after outcome_transform", row_dim=-2)
            self._set_dimensions(train_X, train_Y)
            x, y, variance = self._transform_tensor_args(train_X, train_Y, train_Yvar)

            batch_shape = self._aug_batch_shape
            with use_default_device(x.device):
                likelihood = build_likelihood(likelihood, y, variance, warp, copula).to(x)
                mean_module = mean_module or ConstantMean(batch_shape=batch_shape)
                covar_module = covar_module or defaults.build_kernel(transformed_X.shape[-1], batch_shape)
            likelihood.drop_outliers = drop_outliers
            with torch.no_grad():
                warp_inputs = transformed_X.unsqueeze(-3) if self._num_outputs > 1 else transformed_X
                likelihood.initialize_from_data(warp_inputs, y, is_search=True)
                # This raises if a target is outside the support of the warp.
                likelihood.get_warp_at(warp_inputs).warp_targets(likelihood.clip_outliers(y), "train_Y")

        WarmStartSurrogate.__init__(self, x, y, likelihood)
        self.mean_module = mean_module
        self.covar_module = covar_module
        self.outcome_transform = outcome_adapter
        if input_transform is not None:
            self.input_transform = input_transform
        self.to(x)

    def __setstate__(self, state: dict[str, Any]) -> None:
        install_hook()  # Unpickling does not call the constructor.
        super().__setstate__(state)

    @classmethod
    def construct_inputs(cls, training_data: SupervisedDataset, **options: Any) -> dict[str, Any]:
        """Return the constructor's keyword arguments for a dataset. Ax calls this method.

        Args:
            training_data: The inputs, the targets and any known noise variances.
            **options: Further constructor arguments, such as Ax's ``model_options``.

        Returns:
            The training data and a deep copy of ``options``, so that models do not share modules.
        """
        return super().construct_inputs(training_data) | copy.deepcopy(options)

    def forward(self, x: Tensor) -> MultivariateNormal:
        """Compute the latent prior.

        Args:
            x: Inputs of shape ``batch x n x d``: untransformed in train mode, and transformed in eval mode.

        Returns:
            The latent Gaussian over ``batch x n`` values.
        """
        if self.training:
            x = self.transform_train_inputs(x)
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """Compute the posterior in data units. This puts the model in eval mode.

        Args:
            X: Untransformed inputs of shape ``batch x q x d``.
            output_indices: The outputs to include. The default is all of them.
            observation_noise: Whether to add the model's noise, or a ``batch x q x m`` tensor of noise
                variances in squared data units.
            posterior_transform: A transform to apply to the result.

        Returns:
            A :class:`TransportPosterior` over ``batch x q x m`` values. If a transform has no closed form,
            as for a sum of outputs, the result is a BoTorch posterior that has samples but no quantiles.

        Raises:
            TypeError: If ``observation_noise`` is neither a boolean nor a tensor.
        """
        self._enter_eval_mode()
        transformed_X = self.transform_inputs(X)
        has_output_dim = self.num_outputs > 1
        x = add_output_dim(transformed_X, self._input_batch_shape)[0] if has_output_dim else transformed_X
        with gpt_posterior_settings():
            prediction = self(x)
            noise = self._convert_observation_noise(observation_noise, prediction, transformed_X)
            prediction = self._apply_noise(x, prediction, noise)
        outputs = prediction.unbind() if has_output_dim else [prediction]
        posterior = TransportPosterior(outputs, partial(_compute_seed_offset, self.train_targets))
        posterior = self.outcome_transform.untransform_posterior(posterior, transformed_X)
        if output_indices is not None and has_output_dim:
            posterior = select_outputs(posterior, output_indices)
        return apply_posterior_transform(posterior, posterior_transform, X)

    def condition_on_observations(self, X: Tensor, Y: Tensor, **kwargs: Any) -> Self:
        """Condition a copy of the model on additional rows, with the same warp and hyperparameters.

        Args:
            X: Untransformed inputs of shape ``batch x q x d``.
            Y: Targets of shape ``batch x q x m``, in data units. Leading dimensions index fantasies.
            **kwargs: Passed to ``get_fantasy_model``. ``noise`` holds known variances in squared data units.

        Returns:
            The conditioned copy.

        Raises:
            ValueError: If ``noise`` is passed to a model that learns its noise.
        """
        self._enter_eval_mode()
        if kwargs.get("noise") is not None:
            check_noise(kwargs["noise"])
            kwargs["noise"] = self.outcome_transform.transform_variance(Y, kwargs["noise"], X)
        with _enable_grad_if_required(X, Y, *kwargs.values()):
            return super().condition_on_observations(X, Y, is_transformed=True, **kwargs)

    def fantasize(
        self, X: Tensor, sampler: MCSampler, observation_noise: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """Condition a copy of the model on samples from its noisy posterior, as in BoTorch.

        Args:
            X: Untransformed inputs of shape ``batch x q x d``.
            sampler: The sampler of the fantasy targets.
            observation_noise: Noise variances in squared data units. For a model with ``train_Yvar``, the
                default is the mean of the known variances.
            **kwargs: ``propagate_grads``, and arguments of :meth:`condition_on_observations`.

        Returns:
            A model whose batch shape starts with the sample shape of ``sampler``.
        """
        if observation_noise is not None or not self._has_known_noise or not X.shape[-2]:
            return super().fantasize(X, sampler, observation_noise, **kwargs)
        # BoTorch would pass the default variance to methods that expect data units, but it is in the units
        # of the outcome transform.
        with fantasize():
            with settings.propagate_grads(kwargs.pop("propagate_grads", False)):
                Y = sampler(self.posterior(X, observation_noise=True))
            noise = self._move_outputs_last(compute_mean_known_variance(self.likelihood))
            noise = noise.expand(Y.shape[len(sampler.sample_shape) :])
            return super().condition_on_observations(X, Y, noise=noise, is_transformed=True, **kwargs)

    def get_fantasy_model(
        self, inputs: Any, targets: Tensor, is_transformed: bool = False, **kwargs: Any
    ) -> Self:
        """Condition a copy of the model on additional rows, as in ``ExactGP``.

        Args:
            inputs: Inputs of shape ``batch x q x d``.
            targets: Targets in the layout and the units of ``train_targets``.
            is_transformed: Whether the input transform has been applied to ``inputs``. ``ModelListGP``
                passes untransformed inputs.
            **kwargs: Passed to the likelihood, such as the known variances ``noise``.

        Returns:
            The conditioned copy.

        Raises:
            ValueError: If ``noise`` is passed to a model that learns its noise.
        """
        if kwargs.get("noise") is not None and not self._has_known_noise:
            raise ValueError(
                "noise was passed, but this model learns its noise. To use known noise variances, construct "
                "the model with train_Yvar."
            )
        if is_transformed or not hasattr(self, "input_transform"):
            return super().get_fantasy_model(inputs, targets, **kwargs)
        self._enter_eval_mode()
        with _enable_grad_if_required(inputs, targets, *kwargs.values()):
            fantasy_model = super().get_fantasy_model(self.transform_inputs(inputs), targets, **kwargs)
        original_inputs = concatenate_tensors(self._original_train_inputs, inputs.detach(), dim=-2)
        upstream.set_original_train_inputs(fantasy_model, original_inputs)
        return fantasy_model

    def custom_fit(self, mll: MarginalLogLikelihood, **kwargs: Any) -> MarginalLogLikelihood:
        """Run BoTorch's default fitting routine with a looser tolerance. ``fit_gpytorch_mll`` calls this.

        If the fit raises an exception, the model is restored to its previous state.

        Args:
            mll: The marginal log likelihood of this model.
            **kwargs: The keyword arguments of ``fit_gpytorch_mll``.

        Returns:
            ``mll``, in eval mode.
        """
        kwargs = fitting.add_default_optimizer_options(kwargs, self._aug_batch_shape.numel())
        with restore_on_error(mll, Exception):
            # This must come first, or BoTorch's rollback of a failed attempt would also undo it.
            self._update_warp_if_stale()
            mll = upstream.fit_with_retries(mll, **kwargs)
        fitting.finalize_fit(self)
        return mll

    def compute_custom_loss(self, mll: MarginalLogLikelihood, **kwargs: Any) -> Tensor:
        """Compute the loss that ``fit_gpytorch_mll`` minimizes.

        Args:
            mll: The marginal log likelihood of this model.
            **kwargs: Passed to ``mll``.

        Returns:
            BoTorch's loss for each batch element and output, in nats per row. The targets are measured in
            units of their range, so that no tolerance depends on their scale.
        """
        return fitting.compute_fit_loss(self, mll, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Load a state, as in BoTorch. After an error, the model is unchanged.

        The default lower bound of the noise is still determined by the row count of this model.

        Args:
            *args: The positional arguments of BoTorch's ``load_state_dict``.
            **kwargs: Its keyword arguments.
        """
        with restore_on_error(self):
            super().load_state_dict(*args, **kwargs)

    def subset_output(self, idcs: list[int]) -> Self:
        """Copy the model with a subset of its outputs.

        This supports any kernel and mean that have the model's batch shape.

        Args:
            idcs: The indices of the outputs to keep, in the requested order.

        Returns:
            An independent model with ``len(idcs)`` outputs.
        """
        return copy_with_outputs(self, idcs)

    @override
    def count_output_dims(self) -> int:
        return int(self.num_outputs > 1)

    @override
    def get_outcome_warp(self, x: Tensor) -> Warp:
        return self.outcome_transform.convert_to_warp(x, self.num_outputs)

    @override
    def predict_in_data_units(self, *inputs: Tensor, **kwargs: Any) -> Any:
        x = self.transform_inputs(*inputs)
        prediction: Any = self(x.unsqueeze(-3) if self.num_outputs > 1 else x, **kwargs)
        return prediction.with_warp(Chain(self.get_outcome_warp(x), prediction.warp))

    @property
    def _has_known_noise(self) -> bool:
        return isinstance(self.likelihood, FixedNoiseTransportLikelihood)

    def _move_outputs_last(self, values: Tensor) -> Tensor:
        """Convert from the layout of ``train_targets`` to BoTorch's layout, ``batch x n x m``."""
        return values.mT if self.num_outputs > 1 else values.unsqueeze(-1)

    def _enter_eval_mode(self) -> None:
        # Every submodule is checked, because another model may have put a shared transform in train mode.
        if any(module.training for module in self.modules()):
            self.eval()

    def _convert_observation_noise(
        self, observation_noise: bool | Tensor, prediction: Any, transformed_X: Tensor
    ) -> bool | Tensor:
        """Return ``observation_noise`` as a flag, or as variances in the units of ``train_targets``."""
        if isinstance(observation_noise, Tensor):
            if self.outcome_transform.transform is None:
                return observation_noise
            median = self._move_outputs_last(prediction.median)
            median, _ = self.outcome_transform.untransform(median, X=transformed_X)
            return self.outcome_transform.transform_variance(median, observation_noise, transformed_X)
        require_flags(observation_noise=observation_noise)
        if observation_noise and self._has_known_noise:
            return self._move_outputs_last(compute_mean_known_variance(self.likelihood))
        return bool(observation_noise)

    @override
    def _extend_factorization(
        self, inputs: Sequence[Tensor], kwargs: dict, earlier: ConditionedState | None
    ) -> None:
        self._is_warp_up_to_date = False
        if earlier is None:
            return
        # Look-ahead acquisition functions differentiate through the new rows, and predict from them many
        # times, so the state is cached together with its autograd graph.
        state = self._condition_and_cache(inputs, kwargs, earlier)
        if state.fingerprint is None:
            state.fingerprint = take_fingerprint(self, kwargs)
            state.keeps_graph = True

    @property
    @override
    def _has_standard_forward(self) -> bool:
        return type(self).forward is SingleTaskTransportGP.forward

    @override
    def _predict_latent(
        self, inputs: Sequence[Tensor], state: ConditionedState, kwargs: dict
    ) -> MultivariateNormal:
        (x,) = inputs
        posterior = state.posterior
        if self._has_standard_forward and isinstance(posterior, CholeskyPosterior):
            candidate_dims = range(x.dim() - posterior.factor.dim())
            baseline_x = baseline.find_shared_rows(x, candidate_dims, row_dim=-2)
            if baseline_x is not None:
                return baseline.predict_latent(posterior, self.mean_module, self.covar_module, baseline_x, x)
        return super()._predict_latent(inputs, state, kwargs)


def _enable_grad_if_required(*values: object) -> torch.set_grad_enabled:
    """Return a context that disables autograd unless one of ``values`` requires a gradient.

    Otherwise a learned input transform would attach a graph to constant rows, which prevents ``deepcopy``.
    """
    requires_grad = any(isinstance(value, Tensor) and value.requires_grad for value in values)
    return torch.set_grad_enabled(requires_grad and torch.is_grad_enabled())


def _compute_seed_offset(targets: Tensor, *list_indices: int) -> int:
    """Hash the order of ``targets``, which does not depend on their scale, and a model's list indices."""
    order = targets.argsort(stable=True).cpu().numpy()
    return zlib.crc32(order.tobytes(), hash(list_indices) % 2**32)
