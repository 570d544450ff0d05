"""The class of the surrogate's default kernel."""

from gpytorch import kernels
from torch import Tensor


class ScaleKernel(kernels.ScaleKernel):
    """A ``ScaleKernel`` that exposes its base kernel's lengthscale.

    The default kernel of ``SingleTaskGP`` has no output scale, so code that was written for it reads
    ``covar_module.lengthscale``.
    """

    @property
    def lengthscale(self) -> Tensor:
        """The lengthscale of the base kernel."""
        return self.base_kernel.lengthscale

    @lengthscale.setter
    def lengthscale(self, value: Tensor) -> None:
        self.base_kernel.lengthscale = value
