"""The nearest-neighbor model."""

from torch import Tensor

from .._core.validation import require_count
from ..likelihoods import TransportLikelihoodBase
from ..solvers.vecchia.factory import NeighborSolverFactory
from .data import Inputs, require_one_output
from .exact import TransportExactGP


class TransportNeighborGP(TransportExactGP):
    """A transport process in which each row depends on its nearest earlier rows (Vecchia's approximation).

    Subclass it as you would ``TransportExactGP``. It suits rough functions of up to about 20 columns, and
    its time and memory are linear in the row count. Distances are measured in lengthscales, between the
    inputs that ``forward`` passes to the kernel. The neighbors are recomputed as the lengthscales change.

    Args:
        train_inputs: A ``batch x n x d`` tensor, a sequence of such tensors, or None.
        train_targets: ``batch x n`` targets in data units, or None.
        likelihood: A transport likelihood with one output.
        neighbors: The number of earlier rows on which each training row is conditioned. A prediction uses
            more rows, including some from coarser spatial scales.

    Raises:
        TypeError: If ``likelihood`` has several tasks.
        ValueError: If ``neighbors`` is not a positive integer, or the data are invalid.

    Examples:
        >>> import gpytorch
        >>> import torch
        >>> from gpytorch_transport import TransportLikelihood, TransportNeighborGP
        >>> class Model(TransportNeighborGP):
        ...     def __init__(self, x, y, likelihood):
        ...         super().__init__(x, y, likelihood, neighbors=10)
        ...         self.kernel = gpytorch.kernels.MaternKernel()
        ...
        ...     def forward(self, x):
        ...         return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))
        >>> x = torch.linspace(0, 10, 200)
        >>> model = Model(x, x.sin(), TransportLikelihood()).eval()
        >>> model(torch.tensor([1.5, 4.5])).mean.round().tolist()
        [1.0, -1.0]
    """

    _solver_factory: NeighborSolverFactory

    def __init__(
        self,
        train_inputs: Inputs | None,
        train_targets: Tensor | None,
        likelihood: TransportLikelihoodBase,
        neighbors: int = 20,
    ) -> None:
        require_one_output(likelihood, self)
        super().__init__(train_inputs, train_targets, likelihood)
        self.neighbors = neighbors

    @property
    def neighbors(self) -> int:
        """The number of earlier rows on which each row is conditioned. It can be changed after a fit."""
        return self._solver_factory.neighbor_count

    @neighbors.setter
    def neighbors(self, value: int) -> None:
        self._solver_factory = NeighborSolverFactory(require_count(value, "neighbors"))
        self._clear_cache()
