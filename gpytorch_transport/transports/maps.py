"""The paper's layers, as invertible maps of a whole series."""

import math
from collections.abc import Sequence
from typing import overload, override

import gpytorch
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.means import Mean, ZeroMean
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._core.modules import concatenate_tensors
from .._core.validation import require_event_shape, require_finite
from ..solvers.exact import cholesky
from .copulas.copula import Copula
from .copulas.mixing import UnitMixing
from .warps.chain import Chain
from .warps.warp import Warp


class Transport(gpytorch.Module):
    """An invertible map of ``... x n`` values, which may depend on their ``... x n x d`` inputs.

    A subclass implements :meth:`to_data` and :meth:`to_latent_and_log_det`. A transport has no
    ``batch_shape`` argument: its batch shape comes from the modules that it holds.
    """

    def to_data(self, values: Tensor, x: Tensor | None = None) -> Tensor:
        """Apply the map in the direction from white noise to data.

        Args:
            values: ``... x n`` finite values.
            x: Their ``... x n x d`` inputs. None is allowed if the map does not depend on the inputs.

        Returns:
            The ``... x n`` mapped values.
        """
        raise NotImplementedError

    def to_latent_and_log_det(self, values: Tensor, x: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Apply the map in the direction from data to white noise, and compute its log determinant.

        Args:
            values: ``... x n`` finite values.
            x: Their ``... x n x d`` inputs. None is allowed if the map does not depend on the inputs.

        Returns:
            The ``... x n`` mapped values, and the log determinant of the Jacobian for each series.
        """
        raise NotImplementedError

    def to_latent(self, values: Tensor, x: Tensor | None = None) -> Tensor:
        """Apply the map in the direction from data to white noise.

        Args:
            values: ``... x n`` finite values.
            x: Their ``... x n x d`` inputs. None is allowed if the map does not depend on the inputs.

        Returns:
            The ``... x n`` mapped values.
        """
        return self.to_latent_and_log_det(values, x)[0]

    def log_det(self, values: Tensor, x: Tensor | None = None) -> Tensor:
        """Compute the log determinant of the Jacobian of :meth:`to_latent`.

        The log determinant of :meth:`to_data` is the negative of this, evaluated at its result.

        Args:
            values: ``... x n`` finite values.
            x: Their ``... x n x d`` inputs. None is allowed if the map does not depend on the inputs.

        Returns:
            The log determinant for each series.
        """
        return self.to_latent_and_log_det(values, x)[1]


class MarginalTransport(Transport):
    """The map that applies a warp to each value.

    Args:
        warp: A warp, or a sequence of warps ordered from data to latent.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import Log, MarginalTransport
        >>> round(MarginalTransport(Log()).log_det(torch.tensor([1.0, 2.0])).item(), 4)
        -0.6931
    """

    def __init__(self, warp: Warp | Sequence[Warp]) -> None:
        super().__init__()
        self.warp = warp if isinstance(warp, Warp) else Chain(*warp)

    @override
    def to_data(self, values: Tensor, x: Tensor | None = None) -> Tensor:
        values, x = validate_series(values, x)
        return self.warp.at(x).to_data(values)

    @override
    def to_latent_and_log_det(self, values: Tensor, x: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values, x = validate_series(values, x)
        latent, log_derivative = self.warp.at(x).warp_targets(values, "values")
        _, log_derivative = torch.broadcast_tensors(latent, log_derivative)
        return latent, log_derivative.sum(-1)


class CovarianceTransport(Transport):
    """The map ``mean(x) + L z``, where ``L`` is the Cholesky factor of the kernel matrix plus noise.

    Args:
        kernel: A GPyTorch kernel.
        mean: A GPyTorch mean. The default is zero.
        noise: The initial value of a learned noise variance, in latent units. With it, this map includes the
            paper's noise layer. By default there is no noise.

    Raises:
        ValueError: If ``noise`` is neither None nor a finite positive number.
    """

    def __init__(self, kernel: Kernel, mean: Mean | None = None, noise: float | None = None) -> None:
        super().__init__()
        if noise is not None and not 0 < noise < math.inf:
            raise ValueError(f"noise must be a positive variance or None, but got {noise}.")
        self.kernel = kernel
        self.mean = mean or ZeroMean()
        self.noise_covar = HomoskedasticNoise(noise_constraint=Positive()).requires_grad_(noise is not None)
        self.noise_covar.noise = torch.tensor(noise or 1e-30, dtype=torch.float64)

    @override
    def to_data(self, values: Tensor, x: Tensor | None = None) -> Tensor:
        values, x = validate_series(values, require_inputs(x))
        return self.mean(x) + (self._compute_cholesky_factor(x) @ values.unsqueeze(-1)).squeeze(-1)

    @override
    def to_latent_and_log_det(self, values: Tensor, x: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values, x = validate_series(values, require_inputs(x))
        factor = self._compute_cholesky_factor(x)
        whitened = cholesky.whiten(factor, (values - self.mean(x)).unsqueeze(-1)).squeeze(-1)
        log_det = -factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return whitened, log_det.expand(whitened.shape[:-1])

    def extend_series(
        self, whitened: Tensor, x: Tensor, new_whitened: Tensor, new_x: Tensor, noise: bool
    ) -> Tensor:
        """Apply :meth:`to_data` to a series with appended rows, and return the values of those rows.

        Args:
            whitened: The ``... x n`` whitened residuals of the existing rows, which include noise.
            x: Their ``... x n x d`` inputs, where ``n`` may be 0.
            new_whitened: The ``... x m`` whitened residuals of the appended rows.
            new_x: Their ``... x m x d`` inputs.
            noise: Whether the appended rows include noise.

        Returns:
            The ``... x m`` values at ``new_x``.
        """
        new_covariance = self._compute_noisy_covariance(new_x) if noise else self.kernel(new_x).to_dense()
        row_count = x.shape[-2]
        if not row_count:
            factor = psd_safe_cholesky(new_covariance)
            return self.mean(new_x) + (factor @ new_whitened.unsqueeze(-1)).squeeze(-1)
        covariance_rows = concatenate_tensors(self.kernel(new_x, x).to_dense().mT, new_covariance, dim=-2).mT
        extended_factor = cholesky.extend_factor(self._compute_cholesky_factor(x), covariance_rows)
        factor_rows = extended_factor[..., row_count:, :]
        all_whitened = torch.cat([whitened.expand(*new_whitened.shape[:-1], -1), new_whitened], dim=-1)
        return self.mean(new_x) + (factor_rows @ all_whitened.unsqueeze(-1)).squeeze(-1)

    def _compute_noisy_covariance(self, x: Tensor) -> Tensor:
        return self.kernel(x).add_diagonal(self.noise_covar.noise.to(x.dtype)).to_dense()

    def _compute_cholesky_factor(self, x: Tensor) -> Tensor:
        return psd_safe_cholesky(self._compute_noisy_covariance(x))


class RadialTransport(Transport):
    """The map that rescales the radius of white noise, so that the result has a given copula.

    For an elliptical copula, the result is distributed as ``sqrt(v) z``. For an Archimedean copula, the map
    rescales the 1-norm of the exponential variables ``-log Phi(z)``, and the result consists of the normal
    scores of the copula's uniform values.

    Args:
        copula: An elliptical or an Archimedean copula.

    Examples:
        >>> import torch
        >>> from gpytorch_transport.transports import RadialTransport, StudentT
        >>> round(RadialTransport(StudentT(df=4.0)).to_data(torch.tensor([1.96])).item(), 2)
        2.78
    """

    def __init__(self, copula: Copula) -> None:
        super().__init__()
        self.copula = copula

    @override
    def to_data(self, values: Tensor, x: Tensor | None = None) -> Tensor:
        values, _ = validate_series(values, x)
        return self.copula.apply_radial_map(values.double(), to_data=True).to(values.dtype)

    @override
    def to_latent_and_log_det(self, values: Tensor, x: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values, _ = validate_series(values, x)
        white_noise = self.copula.apply_radial_map(values.double(), to_data=False).to(values.dtype)
        # The map transforms one density exactly into the other, so its Jacobian determinant is their ratio.
        normal_log_density = UnitMixing().log_density(white_noise.square().sum(-1), white_noise.shape[-1])
        return white_noise, self.log_prob(values) - normal_log_density

    def log_prob(self, values: Tensor) -> Tensor:
        """Compute the log density of results of :meth:`~Transport.to_data`.

        This does not evaluate the map or a cdf, so it loses no precision in the tails.

        Args:
            values: ``... x n`` finite values.

        Returns:
            The log density of each series.
        """
        values, _ = validate_series(values, None)
        return self.copula.compute_latent_log_density(values)

    def sample(self, shape: torch.Size, given: Tensor) -> Tensor:
        """Sample more values of a series, conditional on its first values.

        Args:
            shape: The shape of the result, ``... x batch x m``.
            given: The ``batch x n`` first values, where ``n`` may be 0.

        Returns:
            The samples, with the dtype of ``given``.
        """
        return self.copula.sample_latent(shape, given)


@overload
def validate_series(values: Tensor, x: Tensor) -> tuple[Tensor, Tensor]: ...
@overload
def validate_series(values: Tensor, x: None) -> tuple[Tensor, None]: ...
def validate_series(values: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Require finite values with one row of ``x`` each, and convert both to one floating-point dtype."""
    require_finite(values, "values")
    if not values.is_floating_point():
        values = values.to(torch.get_default_dtype())
    if x is None:
        return values, None
    x = require_inputs(x)
    require_finite(x, "x", row_dim=-2)
    require_event_shape(values, "values", x.shape[-2:-1])
    dtype = torch.promote_types(values.dtype, x.dtype)
    return values.to(dtype), x.to(dtype)


def require_inputs(x: Tensor | None) -> Tensor:
    """Require that ``x`` is not None, and return it with shape ``... x n x d``."""
    if x is None:
        raise TypeError("This layer depends on the inputs, but x is None. Pass x with a row for each value.")
    return x.unsqueeze(-1) if x.dim() == 1 else x
