"""A BoTorch posterior whose outputs are independent transport processes."""

from collections.abc import Callable, Sequence
from typing import NoReturn, override

import torch
from botorch.exceptions import UnsupportedError
from botorch.posteriors import GPyTorchPosterior
from torch import Tensor

from .._core.modules import broadcast_shapes
from ..distributions import TransportDistribution
from . import baseline


class IndependentOutputs(torch.distributions.Distribution):
    """The joint distribution of ``m`` independent outputs at ``q`` points.

    Values have shape ``batch x q x m``, or ``batch x q`` for one output, as in GPyTorch. The attributes of a
    Gaussian, such as ``covariance_matrix``, raise an error, so that code which assumes a Gaussian fails
    instead of returning a wrong result.

    Args:
        outputs: The distribution of each output, over ``batch x q`` values.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, outputs: Sequence[TransportDistribution]) -> None:
        self.outputs = list(outputs)
        self._output_shape = (len(outputs),) if len(outputs) > 1 else ()
        shape = broadcast_shapes(*(output.latent_loc.shape for output in outputs))
        super().__init__(shape[:-1], shape[-1:] + self._output_shape, validate_args=False)

    @property
    @override
    def mean(self) -> Tensor:
        return self._stack_outputs([output.mean for output in self.outputs])

    @property
    @override
    def variance(self) -> Tensor:
        return self._stack_outputs([output.variance for output in self.outputs])

    @property
    def median(self) -> Tensor:
        """The marginal median of each point and output."""
        return self._stack_outputs([output.median for output in self.outputs])

    @property
    def base_sample_shape(self) -> torch.Size:
        """The shape of one base sample. Any mixing variable uses the first row, so new points append rows."""
        row_count = max(output.base_sample_shape[0] for output in self.outputs)
        return torch.Size([row_count, *self._output_shape])

    def confidence_region(self) -> tuple[Tensor, Tensor]:
        """Return the lower and upper ends of each output's ``confidence_region``."""
        lower, upper = zip(*(output.confidence_region() for output in self.outputs), strict=True)
        return self._stack_outputs(lower), self._stack_outputs(upper)

    @override
    def icdf(self, value: Tensor) -> Tensor:
        return self._stack_outputs(self._map_outputs(TransportDistribution.icdf, value))

    @override
    def cdf(self, value: Tensor) -> Tensor:
        return self._stack_outputs(self._map_outputs(TransportDistribution.cdf, value))

    def marginal_log_prob(self, value: Tensor) -> Tensor:
        """Return the marginal log density of each point and output at ``value``."""
        return self._stack_outputs(self._map_outputs(TransportDistribution.marginal_log_prob, value))

    @override
    def log_prob(self, value: Tensor) -> Tensor:
        log_densities = self._map_outputs(TransportDistribution.log_prob, value)
        return torch.stack(torch.broadcast_tensors(*log_densities)).sum(0)

    @override
    def rsample(self, sample_shape: Sequence[int] = (), base_samples: Tensor | None = None) -> Tensor:
        outputs = [
            output if output.batch_shape == self.batch_shape else output.expand(self.batch_shape)
            for output in self.outputs
        ]
        if base_samples is None:
            return self._stack_outputs([output.rsample(sample_shape) for output in outputs])
        columns = base_samples.unbind(-1) if self._output_shape else [base_samples]
        samples = []
        for output, column in zip(outputs, columns, strict=True):
            # An output without a mixing variable skips the first row, if another output needs that row.
            row_count = output.base_sample_shape[0]
            samples.append(baseline.sample_output(output, column[..., -row_count:]))
        return self._stack_outputs(samples)

    def _raise_not_gaussian(self) -> NoReturn:
        raise UnsupportedError(
            "The calling code requires a Gaussian posterior, but a transport posterior is not Gaussian. Use "
            "posterior.mean, variance, quantile or rsample, or a Monte Carlo acquisition function."
        )

    loc = property(_raise_not_gaussian)
    covariance_matrix = property(_raise_not_gaussian)
    lazy_covariance_matrix = property(_raise_not_gaussian)
    scale_tril = property(_raise_not_gaussian)
    islazy = property(_raise_not_gaussian)

    def _map_outputs(
        self, method: Callable[[TransportDistribution, Tensor], Tensor], value: Tensor
    ) -> list[Tensor]:
        """Call ``method`` on each output, with its column of ``value``."""
        if not self._output_shape:
            return [method(self.outputs[0], value)]
        columns = value.expand(*value.shape[:-1], *self._output_shape).unbind(-1)
        return [method(output, column) for output, column in zip(self.outputs, columns, strict=True)]

    def _stack_outputs(self, columns: Sequence[Tensor]) -> Tensor:
        """Stack one tensor for each output along a new last dimension, unless there is only one output."""
        return torch.stack(torch.broadcast_tensors(*columns), dim=-1) if self._output_shape else columns[0]


def _hash_list_indices(*list_indices: int) -> int:
    return hash(list_indices) if list_indices else 0


class TransportPosterior(GPyTorchPosterior):
    """A posterior in data units. Its moments, quantiles and densities are those of the warped process.

    Args:
        outputs: The distribution of each of the ``m`` independent outputs, over ``batch x q`` values.
        compute_seed_offset: Returns a number that the default sampler combines with its seed, so that the
            samples are independent of other models' samples. Its arguments are the model's indices in any
            nested model lists.

    Attributes:
        outputs: A list with the :class:`~gpytorch_transport.TransportDistribution` of each output.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.bo import SingleTaskTransportGP
        >>> train_X = torch.linspace(0, 1, 8, dtype=torch.float64).unsqueeze(-1)
        >>> posterior = SingleTaskTransportGP(train_X, torch.exp(3 * train_X)).posterior(train_X[:3])
        >>> posterior.quantile(torch.tensor([0.05, 0.95], dtype=torch.float64)).shape
        torch.Size([2, 3, 1])
    """

    def __init__(
        self,
        outputs: Sequence[TransportDistribution],
        compute_seed_offset: Callable[..., int] = _hash_list_indices,
    ) -> None:
        self.outputs = list(outputs)
        self.compute_seed_offset = compute_seed_offset
        self.distribution = IndependentOutputs(outputs)
        self._is_mt = len(outputs) > 1
        self._device = outputs[0].latent_loc.device
        self._dtype = outputs[0].latent_loc.dtype

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        """Transform standard normal samples into differentiable samples from the posterior.

        Args:
            sample_shape: The shape of the sample dimensions.
            base_samples: Standard normal samples of shape ``sample_shape + base_sample_shape``.

        Returns:
            Samples of shape ``sample_shape x batch x q x m``, in data units.

        Raises:
            RuntimeError: If ``base_samples`` has another shape.
        """
        expected_shape = sample_shape + self.base_sample_shape
        if base_samples.shape != expected_shape:
            raise RuntimeError(
                f"base_samples must have shape {tuple(expected_shape)}, but has {tuple(base_samples.shape)}."
            )
        return self._ensure_output_dim(self.distribution.rsample(base_samples=base_samples))

    @property
    def median(self) -> Tensor:
        """The marginal medians, of shape ``batch x q x m``, in data units."""
        return self._ensure_output_dim(self.distribution.median)

    def quantile(self, value: Tensor) -> Tensor:
        """Compute the marginal quantiles of each point and output.

        Args:
            value: One probability level, or a vector of ``k`` levels.

        Returns:
            Quantiles in data units, of shape ``batch x q x m``, or ``k x batch x q x m`` if ``k > 1``.
        """
        return self._evaluate_at_scalars(self.distribution.icdf, value)

    def density(self, value: Tensor) -> Tensor:
        """Compute the marginal density of each point and output.

        Args:
            value: One value, or a vector of ``k`` values, in data units.

        Returns:
            Densities of shape ``batch x q x m``, or ``k x batch x q x m`` if ``k > 1``.
        """
        return self._evaluate_at_scalars(self.distribution.marginal_log_prob, value).exp()

    def _evaluate_at_scalars(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Call ``function`` with each element of ``values``, and stack the results if there are several."""
        if values.numel() > 1:
            return torch.stack([self._evaluate_at_scalars(function, value) for value in values])
        return self._ensure_output_dim(function(values.reshape(()).to(self.device)))

    def _ensure_output_dim(self, values: Tensor) -> Tensor:
        return values if self._is_mt else values.unsqueeze(-1)
