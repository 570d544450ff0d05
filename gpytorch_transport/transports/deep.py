"""The composition of transport maps into a stochastic process."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, override

import torch
from torch import Tensor

from .._core.modules import broadcast_shapes
from .copulas.copula import Copula
from .copulas.gaussian import Gaussian
from .maps import (
    CovarianceTransport,
    MarginalTransport,
    RadialTransport,
    Transport,
    require_inputs,
    validate_series,
)
from .warps.chain import Chain
from .warps.warp import Warp

Stackable = Transport | Warp | Copula


class DeepTransport(Transport):
    """A stochastic process that is a composition of layers.

    The layers are any number of marginal layers, then at most one covariance layer, then at most one radial
    layer. No other order defines a consistent process.

    Args:
        *layers: The layers, ordered from data to white noise. A warp is wrapped in a
            :class:`MarginalTransport` and a copula in a :class:`RadialTransport`. A nested ``DeepTransport``
            is flattened.

    Raises:
        TypeError: If a layer has an unsupported type.
        ValueError: If the layers are in another order, or combine a kernel with an Archimedean copula.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from gpytorch_transport.transports import CovarianceTransport, DeepTransport, Log, StudentT
        >>> process = DeepTransport(Log(), CovarianceTransport(RBFKernel(), noise=0.1), StudentT(4.0))
        >>> x = torch.tensor([0.0, 1.0, 2.0])
        >>> y = torch.tensor([1.0, 2.0, 1.5])
        >>> tuple(process.sample_posterior(y, x, torch.tensor([0.5, 1.5]), [100]).shape)
        (100, 2)
    """

    def __init__(self, *layers: Stackable) -> None:
        super().__init__()
        transports = [transport for layer in layers for transport in _convert_to_transports(layer)]
        # ModuleList has no type parameter for its Transport elements.
        self.layers: Any = torch.nn.ModuleList(transports)
        for index, inner in enumerate(transports):
            for outer in transports[:index]:
                if reason := _find_inconsistency(outer, inner):
                    raise ValueError(
                        f"The layers do not define a consistent process: {reason} List the warps, then at "
                        "most one CovarianceTransport, then at most one copula."
                    )

    @property
    def warp(self) -> Chain:
        """The composition of the warps of the marginal layers."""
        return Chain(*(layer.warp for layer in self.layers if isinstance(layer, MarginalTransport)))

    @property
    def covariance(self) -> CovarianceTransport | None:
        """The covariance layer, or None if there is none."""
        return next((layer for layer in self.layers if isinstance(layer, CovarianceTransport)), None)

    @property
    def radial(self) -> RadialTransport:
        """The radial layer. If there is none, this is the Gaussian one, which is the identity."""
        for layer in self.layers:
            if isinstance(layer, RadialTransport):
                return layer
        return RadialTransport(Gaussian())

    @override
    def to_data(self, values: Tensor, x: Tensor | None = None) -> Tensor:
        for layer in reversed(self.layers):
            values = layer.to_data(values, x)
        return values

    @override
    def to_latent_and_log_det(self, values: Tensor, x: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return _pull_back_values(self.layers, values, x)

    def log_prob(self, y: Tensor, x: Tensor | None = None) -> Tensor:
        """Compute the log likelihood of a series, by the paper's Algorithm 1.

        Args:
            y: ``... x n`` values in data units.
            x: Their ``... x n x d`` inputs. None is allowed if no layer depends on the inputs.

        Returns:
            The log likelihood of each series.

        Raises:
            ValueError: If ``y`` is not finite, is outside the support, or does not match the rows of ``x``.
        """
        latent, log_det = _pull_back_values(self._triangular_layers, y, x)
        return self.radial.log_prob(latent) + log_det

    def sample_posterior(
        self, y: Tensor, x: Tensor, new_x: Tensor, sample_shape: Sequence[int] = (), noise: bool = False
    ) -> Tensor:
        """Sample jointly at new inputs, conditional on observations, by the paper's Algorithm 2.

        Args:
            y: ``... x n`` observed values in data units. With ``n = 0``, the prior is sampled.
            x: Their ``... x n x d`` inputs.
            new_x: The ``... x m x d`` inputs at which to sample.
            sample_shape: The leading dimensions of the result.
            noise: Whether the samples include the noise of the covariance layer.

        Returns:
            The samples in data units, with shape ``sample_shape x batch x m``.

        Raises:
            ValueError: If ``y`` is not finite, is outside the support, or does not match the rows of ``x``.
        """
        y, x = validate_series(y, require_inputs(x))
        new_x = require_inputs(new_x).to(x.dtype)
        observed = _pull_back_values(self._triangular_layers, y, x)[0] if y.shape[-1] else y
        module_batch_shapes = [getattr(module, "batch_shape", ()) for module in self.modules()]
        batch_shape = broadcast_shapes(observed.shape[:-1], new_x.shape[:-2], *module_batch_shapes)
        observed = observed.expand(*batch_shape, observed.shape[-1])
        samples = self.radial.sample(torch.Size([*sample_shape, *batch_shape, new_x.shape[-2]]), observed)
        if self.covariance is not None:
            samples = self.covariance.extend_series(observed, x, samples, new_x, noise)
        return self.warp.at(new_x).to_observed(samples)

    @property
    def _triangular_layers(self) -> list[Transport]:
        """The layers whose Jacobian is triangular, which are all but the radial one."""
        return [layer for layer in self.layers if not isinstance(layer, RadialTransport)]


def _pull_back_values(layers: Iterable[Transport], values: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor]:
    """Apply ``to_latent`` of each layer in order, and return the result with the total log determinant."""
    values, x = validate_series(values, x)
    total_log_det = values.new_zeros(values.shape[:-1])
    for layer in layers:
        values, log_det = layer.to_latent_and_log_det(values, x)
        total_log_det = total_log_det + log_det
    return values, total_log_det


def _convert_to_transports(layer: Stackable) -> Iterator[Transport]:
    if isinstance(layer, DeepTransport):
        yield from layer.layers
    elif isinstance(layer, MarginalTransport | CovarianceTransport | RadialTransport):
        yield layer
    elif isinstance(layer, Warp):
        yield MarginalTransport(layer)
    elif isinstance(layer, Copula):
        yield RadialTransport(layer)
    else:
        raise TypeError(
            "A layer must be a warp, a copula, a MarginalTransport, a CovarianceTransport, a RadialTransport "
            f"or a DeepTransport, but got {layer!r}."
        )


def _find_inconsistency(outer: Transport, inner: Transport) -> str | None:
    """Return the reason why ``outer`` cannot be applied to the result of ``inner``, or None if it can."""
    if isinstance(outer, RadialTransport):
        return (
            "a radial map must act on white noise. On other values, its result depends on how many points "
            "there are, and since it is not triangular, it cannot be conditioned."
        )
    if not isinstance(outer, CovarianceTransport):
        return None
    if isinstance(inner, RadialTransport) and inner.copula.supports_kernel:
        return None
    return (
        "a covariance layer must act on spherical values, from white noise or an elliptical copula. After a "
        "warp, another covariance layer or an Archimedean copula, its result depends on the order of the "
        "points."
    )
