"""LinearOperator's conjugate gradients (CG), with a strict tolerance and a check of the true residual."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, override

import torch
from linear_operator import settings
from linear_operator.operators import SumLinearOperator
from linear_operator.utils import linear_cg
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from .._core import upstream
from .._core.errors import NumericalError
from .._core.isolation import ignore_warnings
from ..settings import get_cg_limits

# `linear_cg` stops on a recursively updated residual, averaged over the columns. So the true residual of a
# column may exceed the tolerance, and is accepted up to this factor.
_MAX_RESIDUAL_RATIO = 30
# The Lanczos quadrature of the log determinant converges within this fraction of the solve's iterations.
_LANCZOS_STEP_FRACTION = 0.4


class ConvergedOperator(SumLinearOperator):
    """Wraps one operator, so that its iterative solves either converge or raise ``NumericalError``.

    The solves run in float64, because CG stalls in float32.
    """

    @override
    def inv_quad_logdet(self, inv_quad_rhs: Tensor | None = None, *args: Any, **kwargs: Any) -> tuple:
        if self.dtype == torch.float64:
            return super().inv_quad_logdet(inv_quad_rhs, *args, **kwargs)
        results = self.double().inv_quad_logdet(_to_float64(inv_quad_rhs), *args, **kwargs)
        return tuple(None if result is None else result.to(self.dtype) for result in results)

    @override
    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        if self.dtype == torch.float64:
            return super().solve(right_tensor, left_tensor)
        return self.double().solve(right_tensor.double(), _to_float64(left_tensor)).to(self.dtype)

    def _preconditioner(self) -> tuple:
        return upstream.get_preconditioner(self.linear_ops[0])

    def _solve(
        self, rhs: Tensor, preconditioner: Callable | None = None, num_tridiag: int | None = 0
    ) -> Tensor | tuple[Tensor, Tensor]:
        tolerance, max_iterations = get_cg_limits()
        product_count = 0

        def multiply_columns(columns: Tensor) -> Tensor:
            nonlocal product_count
            product_count += 1
            return self._matmul(columns)

        # With the default `eps`, which guards against division by zero, CG stalls near a residual of 1e-5.
        eps = torch.finfo(rhs.dtype).tiny ** 0.5
        run_cg = partial(linear_cg, multiply_columns, eps=eps, preconditioner=preconditioner)
        with ignore_warnings(NumericalWarning):
            solution = run_cg(rhs, tolerance=tolerance, max_iter=max_iterations, max_tridiag_iter=1)
        residual_norms = (self._matmul(solution) - rhs).norm(dim=-2)
        relative_residuals = residual_norms / rhs.norm(dim=-2).clamp_min(1e-18)
        stopped_at_limit = product_count > max_iterations and relative_residuals.mean() > tolerance
        if stopped_at_limit or not relative_residuals.max() <= _MAX_RESIDUAL_RATIO * tolerance:
            raise NumericalError(
                f"Conjugate gradients did not converge: after {product_count - 1} iterations the relative "
                f"residual is {relative_residuals.max():.2g}, and the tolerance is {tolerance:g}. Raise "
                "max_iterations in settings.solver, gpytorch.settings.max_preconditioner_size, or the lower "
                "bound of noise_constraint. Alternatively, use settings.solver('cholesky') or "
                "TransportNeighborGP."
            )
        if not num_tridiag:
            return solution

        step_count = max(
            math.ceil(_LANCZOS_STEP_FRACTION * product_count),
            settings.max_lanczos_quadrature_iterations.value(),
        )
        _, tridiagonal = run_cg(
            rhs[..., :num_tridiag],
            n_tridiag=num_tridiag,
            tolerance=math.inf,
            max_iter=step_count + 2,
            max_tridiag_iter=step_count,
        )
        if not tridiagonal.isfinite().all():
            raise NumericalError(
                f"The Lanczos matrix of the log determinant has non-finite entries after {step_count} steps "
                f"(n={self.shape[-1]}). Raise the lower bound of noise_constraint, or use "
                "settings.solver('cholesky')."
            )
        return solution, tridiagonal


def _to_float64(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.double()
