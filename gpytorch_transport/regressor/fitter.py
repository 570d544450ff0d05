"""Build and fit the regressor's candidate models."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor

from ..likelihoods import TransportLikelihood
from ..models import ConstantMeanGP, ConstantMeanNeighborGP, ConstantMeanSparseGP
from ..training import FitReport, fit
from ..transports import EllipticalCopula, StudentT, Warp
from .defaults import choose_kernels
from .options import Approximation, RegressorOptions, is_auto, is_default_kernel
from .policies import RegressorPolicy


class FittedModel(NamedTuple):
    """A model at its most probable hyperparameters, and the report of its fit."""

    model: ConstantMeanGP
    report: FitReport


@dataclass(frozen=True)
class ModelFitter:
    """Builds and fits models from the settings that all candidates of one ``fit`` call share.

    Attributes:
        options: The regressor's constructor arguments.
        policy: The thresholds and penalties.
        warp: The unfitted warp layers. Each model gets a copy.
        seed: The seed of the optimizer's starts.
    """

    options: RegressorOptions
    policy: RegressorPolicy
    warp: list[Warp]
    seed: int

    def build_kernels(self, x: Tensor) -> list[Kernel]:
        """Return the candidate kernels for the ``n x d`` features ``x``, the simplest first."""
        if is_default_kernel(self.options.kernel):
            return choose_kernels(x, self.policy.selection)
        if not isinstance(self.options.kernel, Kernel):
            raise TypeError(f"kernel must be a GPyTorch kernel or 'auto', but got {self.options.kernel!r}.")
        kernel = copy.deepcopy(self.options.kernel)
        return [ScaleKernel(kernel) if kernel.has_lengthscale else kernel]

    def build_model(
        self, x: Tensor, y: np.ndarray, kernel: Kernel, approximation: Approximation
    ) -> ConstantMeanGP:
        """Return an unfitted float64 model of the ``n x d`` features ``x`` and the ``n`` targets ``y``."""
        likelihood = TransportLikelihood(
            noise_constraint=Positive(),
            warp=copy.deepcopy(self.warp),
            copula=self._build_copula(),
            drop_outliers=False,  # The pipeline has already removed them, if requested.
        )
        arguments = (x, torch.tensor(y), likelihood, kernel)
        model: ConstantMeanGP
        if approximation == "neighbors":
            model = ConstantMeanNeighborGP(*arguments, neighbors=self.options.neighbors)
        elif approximation == "inducing":
            model = ConstantMeanSparseGP(*arguments, inducing_points=self.options.inducing_points)
        else:
            model = ConstantMeanGP(*arguments)
        return model.to("cpu", torch.float64)

    def fit_model(self, model: ConstantMeanGP, start_count: int | None = None) -> FittedModel:
        """Fit ``model`` in place. ``start_count`` overrides the policy's number of optimizer starts."""
        report = fit(
            model,
            starts=self.policy.selection.starts if start_count is None else start_count,
            weak_priors=True,
            tolerance=self.policy.selection.tolerance,
            seed=self.seed,
            progress=self.options.progress,
            checkpoint=self.options.checkpoint,
        )
        return FittedModel(model, report)

    def _build_copula(self) -> EllipticalCopula | None:
        """Return a new copula, or None for the Gaussian one."""
        options = self.options
        if not is_auto(options.copula):
            return copy.deepcopy(options.copula)
        if options.averaging:  # Averaging already mixes over the scale.
            return None
        if options.warp is None or is_auto(options.warp):
            return StudentT(df=5.0)
        # Under a user's warp, such as Log, a Student-t prediction might have no mean.
        return None
