"""A list of surrogates with one joint posterior, and an adapter for BoTorch's model lists."""

from functools import partial
from typing import Any

from botorch.acquisition.objective import PosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models import ModelList, ModelListGP
from botorch.posteriors import Posterior, PosteriorList
from torch import Tensor

from .._core.state import restore_on_error
from .posterior import TransportPosterior
from .posterior_transforms import apply_posterior_transform, get_output_distributions


class TransportModelList(ModelListGP):
    """A ``ModelListGP`` with one joint posterior, so that it supports explicit samplers.

    Args:
        *gp_models: Transport surrogates, or BoTorch GPs with one output each.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.bo import SingleTaskTransportGP, TransportModelList
        >>> train_X = torch.linspace(0, 1, 8, dtype=torch.float64).unsqueeze(-1)
        >>> cost = SingleTaskTransportGP(train_X, torch.exp(3 * train_X))
        >>> quality = SingleTaskTransportGP(train_X, torch.sin(3 * train_X))
        >>> TransportModelList(cost, quality).posterior(train_X[:3]).median.shape
        torch.Size([3, 2])
    """

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """Compute the joint posterior of all models, in data units.

        Args:
            X: Untransformed inputs of shape ``batch x q x d``.
            output_indices: The outputs to include. The default is all of them.
            observation_noise: Whether to add each model's noise, or a ``batch x q x m`` tensor of noise
                variances. A transport surrogate takes them in squared data units.
            posterior_transform: A transform to apply to the result.

        Returns:
            A :class:`TransportPosterior` over ``batch x q x m`` values, or the result of
            ``posterior_transform`` for it.

        Raises:
            botorch.exceptions.UnsupportedError: If the posterior of a model is neither a transport
                posterior nor a Gaussian with one output.
        """
        posterior_list = ModelList.posterior(self, X, output_indices, observation_noise)
        outputs = get_output_distributions(posterior_list)
        if outputs is None:
            class_names = ", ".join(type(posterior).__name__ for posterior in posterior_list.posteriors)
            raise UnsupportedError(
                "Each model of a TransportModelList must return a transport posterior or a Gaussian with one "
                f"output, but they returned {class_names}. Use ModelListGP, with its default sampler or a "
                "ListSampler."
            )
        return apply_posterior_transform(TransportPosterior(outputs), posterior_transform, X)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Load a state, as in BoTorch. After an error, every model is unchanged.

        Args:
            *args: The positional arguments of BoTorch's ``load_state_dict``.
            **kwargs: Its keyword arguments.
        """
        with restore_on_error(self):
            super().load_state_dict(*args, **kwargs)

    def condition_on_observations(self, X: list[Tensor], Y: Tensor, **kwargs: Any) -> TransportModelList:
        """Condition a copy of each model on additional rows.

        Args:
            X: Inputs of shape ``batch x q x d`` for each output. A model with several outputs uses the
                entry of its first output.
            Y: Targets of shape ``batch x q x m``, in data units.
            **kwargs: Passed to each model. ``noise`` holds known variances with the shape of ``Y``, and
                each model gets its own columns.

        Returns:
            A list of the conditioned models.

        Raises:
            ValueError: If ``len(X)`` or the number of columns of ``Y`` differs from the number of outputs.
        """
        if not len(X) == Y.shape[-1] == self.num_outputs:
            raise ValueError(
                f"X must have one tensor, and Y one column, for each of the {self.num_outputs} outputs, but "
                f"X has {len(X)} tensors and Y has {Y.shape[-1]} columns."
            )
        noise = kwargs.pop("noise", None)
        conditioned_models = []
        first_column = 0
        for model in self.models:
            columns = slice(first_column, first_column + model.num_outputs)
            if noise is not None:
                kwargs["noise"] = noise[..., columns]
            conditioned_models.append(
                model.condition_on_observations(X[first_column], Y[..., columns], **kwargs)
            )
            first_column = columns.stop
        return type(self)(*conditioned_models)


def adapt_model_list(model_list: ModelList) -> None:
    """Give a BoTorch model list a ``posterior`` method that is correct for transport surrogates.

    BoTorch's method would treat a weighted sum as Gaussian, and its seeded samplers would correlate the
    models. Ax builds such lists itself, so they cannot be replaced by :class:`TransportModelList`. This
    function is idempotent, and does not change a subclass that overrides ``posterior``.
    """
    if type(model_list).posterior in (ModelList.posterior, ModelListGP.posterior):
        model_list.posterior = partial(_compute_list_posterior, model_list)


def _compute_list_posterior(
    model_list: ModelList,
    X: Tensor,
    output_indices: list[int] | None = None,
    observation_noise: bool | Tensor = False,
    posterior_transform: PosteriorTransform | None = None,
) -> Posterior:
    posterior = ModelList.posterior(model_list, X, output_indices, observation_noise)
    _assign_seed_offsets(posterior)
    return apply_posterior_transform(posterior, posterior_transform, X)


def _assign_seed_offsets(posterior: Posterior, *list_indices: int) -> None:
    """Make the seed offset of each transport posterior depend on its indices in nested lists."""
    if isinstance(posterior, TransportPosterior):
        posterior.compute_seed_offset = partial(posterior.compute_seed_offset, *list_indices)
    elif isinstance(posterior, PosteriorList):
        for index, component in enumerate(posterior.posteriors):
            _assign_seed_offsets(component, *list_indices, index)
