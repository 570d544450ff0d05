"""The schemas of the classes, and the functions, of GPyTorch, torch and NumPy that a file may name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gpytorch import constraints, kernels, likelihoods, means, priors
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from gpytorch.models import ExactGP
from gpytorch.utils.transforms import inv_sigmoid, inv_softplus
from torch import distributions, nn

from .._core import upstream
from .schema import Getter, Schema, States, build_variadic_schema

#: The transforms of constraints and priors, by their names in files.
FUNCTIONS = {
    "exp": torch.exp,
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "inv_sigmoid": inv_sigmoid,
    "softplus": nn.functional.softplus,
    "inv_softplus": inv_softplus,
}


def get_kernel_shape_arguments(kernel: kernels.Kernel) -> dict[str, Any]:
    """Return ``batch_shape``, and ``ard_num_dims`` unless it is None, which some kernels reject."""
    arguments = {} if kernel.ard_num_dims is None else {"ard_num_dims": kernel.ard_num_dims}
    return arguments | {keyword: getattr(kernel, name) for keyword, name in upstream.KERNEL_KEYWORDS.items()}


def has_second_noise(likelihood: likelihoods.FixedNoiseGaussianLikelihood) -> bool:
    """Return the value of ``learn_additional_noise`` with which ``likelihood`` was constructed."""
    return likelihood.second_noise_covar is not None


def _build_kernel_schema(cls: type, *attributes: str, **options: Any) -> Schema:
    return Schema(cls, *attributes, extra_arguments=get_kernel_shape_arguments, **options)


def _build_prior_schema(cls: type, *attributes: str, **getters: Any) -> Schema:
    getters |= upstream.PRIOR_KEYWORDS
    return Schema(cls, *attributes, **getters)


def _build_constraint_schema(cls: type, *placeholder_bounds: float) -> Schema:
    """The bounds are loaded as buffers, because the constructor would round them to the default dtype."""
    getters: dict[str, Any] = upstream.CONSTRAINT_KEYWORDS | {"transform": _get_constraint_transform}
    return Schema(cls, factory=partial(cls, *placeholder_bounds), **getters)


def _get_constraint_transform(constraint: constraints.Interval) -> Callable | None:
    """Return the transform of ``constraint`` as a function, not as a module."""
    transform = getattr(constraint, upstream.CONSTRAINT_KEYWORDS["transform"])
    if type(transform) is nn.Softplus and (transform.beta, transform.threshold) == (1, 20):
        return nn.functional.softplus
    # The writer cannot encode a bound method, so a constraint with any other module requires ``into``.
    return transform.forward if isinstance(transform, nn.Module) else transform


def _build_linear_mean_schema(cls: type) -> Schema:
    return Schema(
        cls,
        input_size=lambda mean: mean.weights.shape[-2],
        batch_shape=lambda mean: mean.weights.shape[:-2],
        bias=lambda mean: mean.bias is not None,
    )


def _build_size_getter(parameter_name: str, dim: int) -> Getter:
    return lambda module: module.get_parameter(parameter_name).shape[dim]


def _get_delta_function(kernel: kernels.ArcKernel) -> Callable | None:
    return None if kernel.delta_func == kernel.default_delta_func else kernel.delta_func


def _build_random_state(state: tuple | dict) -> np.random.RandomState:
    classes = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
    classes_by_name = {cls.__name__: cls for cls in classes}
    name = state["bit_generator"] if isinstance(state, dict) else state[0]
    random_state = np.random.RandomState(classes_by_name[name](0))
    random_state.set_state(state)
    return random_state


GPYTORCH_SCHEMAS = [
    _build_kernel_schema(kernels.RBFKernel),
    _build_kernel_schema(kernels.RBFKernelGrad),
    _build_kernel_schema(kernels.RBFKernelGradGrad),
    _build_kernel_schema(kernels.MaternKernel, "nu"),
    _build_kernel_schema(kernels.Matern52KernelGrad),
    _build_kernel_schema(kernels.RQKernel),
    _build_kernel_schema(kernels.PeriodicKernel),
    _build_kernel_schema(kernels.CosineKernel),
    _build_kernel_schema(kernels.LinearKernel),
    _build_kernel_schema(kernels.SphericalLinearKernel, "bounds", "normalize_lengthscale"),
    _build_kernel_schema(kernels.PolynomialKernel, "power"),
    _build_kernel_schema(kernels.PolynomialKernelGrad, "power"),
    _build_kernel_schema(kernels.PiecewisePolynomialKernel, "q"),
    _build_kernel_schema(kernels.GaussianSymmetrizedKLKernel),
    _build_kernel_schema(kernels.SpectralMixtureKernel, "num_mixtures"),
    _build_kernel_schema(kernels.SpectralDeltaKernel, "num_dims", num_deltas=_build_size_getter("raw_Z", -2)),
    _build_kernel_schema(kernels.RFFKernel, "num_samples"),
    _build_kernel_schema(kernels.ScaleKernel, "base_kernel"),
    _build_kernel_schema(kernels.CylindricalKernel, "num_angular_weights", "radial_base_kernel", "eps"),
    _build_kernel_schema(
        kernels.ArcKernel,
        # The base kernel is a placeholder, because the constructor resets its lengthscale.
        factory=lambda **arguments: kernels.ArcKernel(kernels.RBFKernel(), **arguments),
        delta_func=_get_delta_function,
    ),
    _build_kernel_schema(
        kernels.IndexKernel,
        num_tasks=_build_size_getter("covar_factor", -2),
        rank=_build_size_getter("covar_factor", -1),
        prior=lambda kernel: getattr(kernel, "IndexKernelPrior", None),
    ),
    _build_kernel_schema(
        kernels.MultitaskKernel,
        "data_covar_module",
        "num_tasks",
        rank=_build_size_getter("task_covar_module.covar_factor", -1),
    ),
    Schema(
        kernels.LCMKernel,
        base_kernels=lambda kernel: [term.data_covar_module for term in kernel.covar_module_list],
        num_tasks=lambda kernel: kernel.covar_module_list[0].num_tasks,
    ),
    Schema(kernels.ConstantKernel, "batch_shape"),
    Schema(kernels.HammingIMQKernel, "vocab_size", "batch_shape"),
    Schema(kernels.InducingPointKernel, "base_kernel", "inducing_points", "likelihood"),
    Schema(kernels.GridKernel, "base_kernel", "grid", "interpolation_mode"),
    Schema(kernels.GridInterpolationKernel, "base_kernel", "num_dims", grid_size="grid_sizes"),
    build_variadic_schema(kernels.AdditiveKernel, "kernels"),
    build_variadic_schema(kernels.ProductKernel, "kernels"),
    Schema(means.ZeroMean, "batch_shape"),
    Schema(means.ConstantMean, "batch_shape"),
    Schema(means.ConstantMeanGrad, "batch_shape"),
    Schema(means.ConstantMeanGradGrad, "batch_shape"),
    *map(_build_linear_mean_schema, [means.LinearMean, means.LinearMeanGrad, means.LinearMeanGradGrad]),
    Schema(means.MultitaskMean, "num_tasks", base_means=lambda mean: list(mean.base_means)),
    _build_constraint_schema(constraints.Interval, 0.0, 1.0),
    _build_constraint_schema(constraints.GreaterThan, 0.0),
    _build_constraint_schema(constraints.LessThan, 0.0),
    _build_constraint_schema(constraints.Positive),
    _build_prior_schema(priors.NormalPrior, "loc", "scale"),
    _build_prior_schema(priors.LogNormalPrior, "loc", "scale"),
    _build_prior_schema(priors.HalfNormalPrior, "scale"),
    _build_prior_schema(priors.HalfCauchyPrior, "scale"),
    _build_prior_schema(priors.HorseshoePrior, "scale"),
    _build_prior_schema(priors.GammaPrior, "concentration", "rate"),
    _build_prior_schema(priors.UniformPrior, a="low", b="high"),
    _build_prior_schema(priors.SmoothedBoxPrior, "a", "b", "sigma"),
    _build_prior_schema(priors.MultivariateNormalPrior, "loc", **upstream.MULTIVARIATE_PRIOR_KEYWORDS),
    _build_prior_schema(priors.LKJPrior, "n", "eta"),
    _build_prior_schema(priors.LKJCholeskyFactorPrior, "n", "eta"),
    Schema(priors.LKJCovariancePrior, "sd_prior", n="correlation_prior.n", eta="correlation_prior.eta"),
    Schema(HomoskedasticNoise, batch_shape=lambda noise: noise.raw_noise.shape[:-1]),
    Schema(FixedGaussianNoise, factory=lambda: FixedGaussianNoise(torch.ones(1))),
    Schema(likelihoods.GaussianLikelihood),
    Schema(
        likelihoods.FixedNoiseGaussianLikelihood,
        factory=lambda **arguments: likelihoods.FixedNoiseGaussianLikelihood(torch.ones(1), **arguments),
        learn_additional_noise=has_second_noise,
    ),
    build_variadic_schema(likelihoods.LikelihoodList, "likelihoods"),
]

TORCH_SCHEMAS = [
    Schema(nn.Module),
    Schema(nn.ModuleList),
    Schema(distributions.Beta, "concentration1", "concentration0"),
    Schema(distributions.Categorical, "logits"),
    Schema(distributions.Chi2, "df"),
    Schema(distributions.Exponential, "rate"),
    Schema(distributions.FisherSnedecor, "df1", "df2"),
    Schema(distributions.Gamma, "concentration", "rate"),
    Schema(distributions.HalfCauchy, "scale"),
    Schema(distributions.HalfNormal, "scale"),
    Schema(distributions.InverseGamma, "concentration", "rate"),
    Schema(distributions.LogNormal, "loc", "scale"),
    Schema(distributions.MixtureSameFamily, "mixture_distribution", "component_distribution"),
    Schema(distributions.Pareto, "scale", "alpha"),
    Schema(distributions.Uniform, "low", "high"),
]

NUMPY_SCHEMAS = [
    Schema(np.random.RandomState, factory=_build_random_state, state=lambda rng: rng.get_state(legacy=False))
]

STATES: States = {
    ExactGP: {"train_inputs": "train_inputs", "train_targets": "train_targets"},
    constraints.Interval: {"default_lower_bound": "default_lower_bound"},
    FixedGaussianNoise: {"noise": "noise"},
    kernels.GridInterpolationKernel: {"grid_bounds": "grid_bounds", "grid_is_dynamic": "grid_is_dynamic"},
    distributions.Categorical: {"logits": "logits"},  # The constructor normalizes the logits again.
}

#: The classes whose instances register buffers after construction.
CLASSES_WITH_DYNAMIC_BUFFERS = (nn.Module, kernels.RFFKernel)
