"""A model whose predictions are averaged over samples of its hyperparameters."""

import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, override

import torch
from torch import Tensor, nn

from .._core.chunks import get_chunk_sizes
from .._core.modules import get_tensors, map_tensors
from .._core.state import get_lock, restore_on_error
from ..distributions import TransportMixture
from ..likelihoods import TransportLikelihoodBase
from . import data
from .base import TransportModel
from .fingerprint import CacheFingerprint
from .parameter_references import ParameterReferences, probe_batched_evaluation

# Components are evaluated in batches, whose training covariances have about this many entries in total.
_BATCH_TRAIN_ENTRIES = 2**24
# All components together store cross-covariances of up to twice this many entries, and recompute larger ones.
_TOTAL_CROSS_ENTRIES = 2**22


class AveragedModel(nn.Module):
    """A mixture of models with different hyperparameters. :func:`~gpytorch_transport.average` returns one.

    Call it like the model in eval mode. ``averaged(x)`` is the noise-free
    :class:`~gpytorch_transport.TransportMixture`, and ``likelihood(averaged(x))`` adds the noise of each
    mixture component to that component. The average of a BoTorch surrogate applies the input and outcome
    transforms, as ``posterior`` does. ``len(averaged)`` is the number of components.

    Args:
        model: The model to average. It is copied, so training it further does not change the average.
        draws: Samples of some of its parameters by name, as raw values with shape ``components x ...``.
        log_weights: The ``components x batch`` log weights, with the batch shape of the model's predictions.

    Examples:
        >>> import gpytorch
        >>> import torch
        >>> from gpytorch_transport import AveragedModel, TransportLikelihood
        >>> from gpytorch_transport.models import ConstantMeanGP
        >>> x = torch.linspace(0, 1, 5)
        >>> model = ConstantMeanGP(x, x.sin(), TransportLikelihood(), gpytorch.kernels.RBFKernel())
        >>> draws = {"mean_module.raw_constant": torch.tensor([0.0, 4.0])}
        >>> averaged = AveragedModel(model, draws, torch.tensor([0.75, 0.25]).log())
        >>> len(averaged)
        2
        >>> round(averaged(torch.tensor([100.0])).mean.item(), 3)  # Far from the data, the prior mean.
        1.0
    """

    log_weights: Tensor
    _cache_fingerprint: CacheFingerprint | None = None
    #: The result of :meth:`_probe_batching`, once it has run.
    _cached_probe_result: bool | None = None

    def __init__(self, model: TransportModel, draws: Mapping[str, Tensor], log_weights: Tensor) -> None:
        super().__init__()
        data_copies = {id(tensor): tensor.detach().clone() for tensor in model.get_training_tensors()}
        self.model = copy.deepcopy(model, data_copies).requires_grad_(False)
        self.names = list(draws)
        self.draws = nn.Module()
        for name, values in draws.items():
            self.draws.register_buffer(_get_buffer_name(name), values.detach().clone())
        self.register_buffer("log_weights", log_weights.detach().clone())
        # A replica is a shallow copy of the model for one component or batch. The key is their count.
        self._replicas: dict[int, list[TransportModel]] = {}
        self.eval()

    @property
    def likelihood(self) -> TransportLikelihoodBase:
        """The likelihood of the copied model. Call it on a prediction to add the noise."""
        return self.model.likelihood

    def __len__(self) -> int:
        return len(self.log_weights)

    def member(self, index: int) -> TransportModel:
        """Return the model of one mixture component.

        Args:
            index: The index of the component.

        Returns:
            A model in eval mode that shares this one's tensors.
        """
        return self._create_replica(index)

    def forward(self, *args: Tensor, **kwargs: Any) -> TransportMixture:
        """Predict with every component.

        Args:
            *args: The ``batch x t x d`` test inputs.
            **kwargs: The keyword arguments of the model's call, such as ``series``.

        Returns:
            The weighted mixture of the noise-free predictions, in data units.
        """
        inputs = data.convert_inputs(args, "inputs")
        with get_lock(self):
            replicas = self._get_replicas(self._count_batches(inputs[0].shape[-2]))
        if len(replicas) < len(self):
            # The component dimension follows any batch dimensions that only the inputs have.
            component_dim = -2 - self.log_weights.dim() + self.model.count_output_dims()
            inputs = tuple(x.unsqueeze(component_dim) if x.dim() >= -component_dim else x for x in inputs)
        predictions = [replica.predict_in_data_units(*inputs, **kwargs) for replica in replicas]
        return TransportMixture(predictions, self.log_weights, [replica.likelihood for replica in replicas])

    @override
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load a state as ``torch.nn.Module.load_state_dict`` does. An error leaves the model unchanged."""
        with restore_on_error(self):
            return super().load_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replicas": {}, "_cache_fingerprint": None}

    @override
    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Resize the buffers to the component count of ``state_dict``, and then load them."""
        for module, module_prefix in ((self, prefix), (self.draws, f"{prefix}draws.")):
            for name, current in module.named_buffers(recurse=False):
                loaded = state_dict.get(module_prefix + name, current)
                if loaded.shape[1:] == current.shape[1:]:
                    setattr(module, name, current.new_zeros(loaded.shape).copy_(loaded))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _count_batches(self, point_count: int) -> int:
        """Count the batches in which the components predict ``point_count`` points.

        The result is a power of two that leaves each batch at least two components. If there is none, or the
        model does not support batching, it is the component count.
        """
        train_count = self.model.train_inputs[0].shape[-2]
        max_batch_size = min(
            _BATCH_TRAIN_ENTRIES / train_count**2,
            get_chunk_sizes().mixture_test_entries / max(point_count, 1) ** 2,
        )
        matrix_count = len(self) * self.log_weights[0].numel()
        batch_count = 1
        while matrix_count > batch_count * max_batch_size:
            batch_count *= 2
        if 2 * batch_count > len(self):
            return len(self)
        if self._cached_probe_result is None:
            self._cached_probe_result = self._probe_batching()
        return batch_count if self._cached_probe_result else len(self)

    def _get_replicas(self, count: int) -> list[TransportModel]:
        """Return ``count`` replicas that divide the components among them.

        They are cached with their factorizations, until ``to`` or new data replace a tensor. They share
        the memory of those tensors, so each replica detects in-place writes itself.
        """
        tensors = get_tensors(self) + self.model.get_training_tensors()
        if self._cache_fingerprint is None or not self._cache_fingerprint.matches(tensors):
            self._replicas = {}
            self._cache_fingerprint = CacheFingerprint(tensors, "identity")
        if count not in self._replicas:
            boundaries = [len(self) * index // count for index in range(count + 1)]
            self._replicas[count] = [
                self._create_replica(start if count == len(self) else slice(start, stop))
                for start, stop in pairwise(boundaries)
            ]
        return self._replicas[count]

    def _create_replica(self, index: int | slice) -> TransportModel:
        """Create the model of one component, or of a slice of them in a new first batch dimension."""
        replica = map_tensors(self.model, lambda tensor: tensor)
        replica.max_cross_entries = _TOTAL_CROSS_ENTRIES // len(self)
        references = ParameterReferences(replica, self.names)
        for name in self.names:
            references.set_value(name, self.draws.get_buffer(_get_buffer_name(name))[index])
        if isinstance(index, slice):
            references.add_batch_dimension(len(self.log_weights[index]))
        return replica.train().eval()  # Changing the mode clears the copied caches.

    def _probe_batching(self) -> bool:
        """Return whether a batch of two components predicts the same as each component alone."""
        replica = self._create_replica(0).train()  # In train mode a surrogate holds untransformed inputs.
        inputs = [x.flatten(0, -2)[:3] for x in replica.train_inputs]

        def predict_statistics(index: int | slice) -> Tensor:
            prediction = self._create_replica(index).predict_in_data_units(*inputs)
            return torch.stack([prediction.median, prediction.latent_scale], dim=-1)

        with data.allow_training_inputs():
            return probe_batched_evaluation(
                lambda: predict_statistics(slice(2)),
                lambda: torch.stack([predict_statistics(0), predict_statistics(1)]),
            )


def _get_buffer_name(parameter_name: str) -> str:
    """Return the name of the buffer with a parameter's samples. Torch forbids dots in it."""
    return parameter_name.replace(".", "/")
