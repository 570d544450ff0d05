"""Test cases that together contain every class in the registry of `save` and `load`.

`PYTHONPATH=test python -m saved.cases` writes a file and its expected outputs for each case that has none.
For a new format version, it also writes those in `CASES_IN_EVERY_VERSION`. It never rewrites a file.

The name of a case function is the name of its files, and those files contain the names of the classes defined
here. Do not rename either.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import input as inputs
from botorch.models.transforms import outcome
from botorch.utils.constraints import LogTransformedInterval, NonTransformedInterval
from gpytorch import kernels as k
from gpytorch import means, priors
from gpytorch.constraints import GreaterThan, Interval, LessThan, Positive
from gpytorch.distributions import MultitaskMultivariateNormal
from support.helpers import (
    DeepModel,
    LogNormalMixing,
    MeanAndKernelMixin,
    Model,
    compute_objective,
    make_positive_data,
    make_warped_t_likelihood,
)
from torch import distributions as d

import gpytorch_transport as gt
from gpytorch_transport import TransportLikelihood, TransportRegressor
from gpytorch_transport import transports as t
from gpytorch_transport.bo import SingleTaskTransportGP, TransportModelList
from gpytorch_transport.kernels import BrownianKernel, CycleKernel, HyperbolicKernel
from gpytorch_transport.models import ConstantMeanGP, ConstantMeanNeighborGP, ConstantMeanSparseGP
from gpytorch_transport.saving.files import VERSION

SAVED_DIRECTORY = Path(__file__).parent
#: By name, the builders of the cases that load without `into`.
SELF_CONTAINED_CASES = {}
#: By name, the builders of the cases that contain user-defined code, and so require `into`.
USER_CODE_CASES = {}
CASES_IN_EVERY_VERSION = {"known_noise_in_a_float32_batch", "regressor_with_own_kernel"}


def register_case(group):
    """Return a decorator that adds a builder to `group` under its name."""
    return lambda build: group.setdefault(build.__name__, build)


def build_trained_case(name):
    """Build a case. A regressor is fitted, and the parameters of a model are perturbed."""
    torch.manual_seed(1)
    obj = (SELF_CONTAINED_CASES | USER_CODE_CASES)[name]()
    if isinstance(obj, TransportRegressor):
        return obj.fit(*make_regressor_data(name))
    with torch.no_grad():
        for parameter in obj.parameters():
            parameter.add_(0.05 * torch.rand_like(parameter))
    return obj.eval()


def build_load_target(name):
    """Build the `into` argument for a case, with different training data, or None if it needs none."""
    torch.manual_seed(2)
    return USER_CODE_CASES[name]() if name in USER_CODE_CASES else None


def make_regressor_data(name):
    """Return the training data of a regressor case."""
    rng = np.random.default_rng(0)
    if name != "regressor_of_a_table":
        X = rng.uniform(0, 2, (7, 1))
        return X, np.exp(np.sin(3 * X[:, 0]) + 0.2 * rng.normal(size=7))
    latent = rng.normal(size=30)
    X = pd.DataFrame({"size": np.exp(latent), "área": np.exp(latent + 0.2 * rng.normal(size=30))})
    return X, np.append(latent[:-1] + 0.1 * rng.normal(size=29), -9999.0)


def make_test_inputs(column_count, dtype=torch.float64, device="cpu"):
    """Return three test points with this many columns."""
    return torch.linspace(0.15, 0.6, 3 * column_count, dtype=dtype).view(3, column_count).to(device)


def compute_outputs(obj):
    """Compute the predictions of `obj`, and the objective of each model in it."""
    if isinstance(obj, TransportRegressor):
        X = make_test_inputs(obj.n_features_in_).numpy()
        X = pd.DataFrame(X, columns=obj.feature_names_in_) if hasattr(obj, "feature_names_in_") else X
        return [
            torch.tensor(obj.predict(X)),
            obj.predict_distribution(X).quantile(0.9),
            *compute_outputs(obj.model_),
        ]
    device = next(obj.parameters()).device
    if isinstance(obj, ModelListGP):
        model_outputs = [value for model in obj.models for value in compute_outputs(model)]
        return [obj.posterior(make_test_inputs(2, device=device)).mean, *model_outputs]
    if isinstance(obj, gt.AveragedModel):
        prediction = obj.likelihood(obj(make_test_inputs(obj.model.train_inputs[0].shape[-1], device=device)))
        return [prediction.mean, prediction.quantile(0.9)]
    with torch.no_grad():
        if hasattr(obj, "posterior"):
            posterior = obj.posterior(make_test_inputs(2, obj.train_targets.dtype, device))
            results = [posterior.mean, posterior.variance]
        else:
            x = make_test_inputs(obj.train_inputs[0].shape[-1], obj.train_targets.dtype, device)
            prediction = obj(x, series=1) if hasattr(obj, "series") else obj(x)
            has_known_noise = isinstance(obj.likelihood, gt.FixedNoiseTransportLikelihood)
            prediction = prediction if has_known_noise else obj.likelihood(prediction)
            results = [prediction.median, prediction.quantile(0.9)]
        results.append(compute_objective(obj))
    obj.eval()
    return results


@register_case(SELF_CONTAINED_CASES)
def warps():
    x, y = make_positive_data(8)
    warp = [
        t.Rescale(-1.0, 2.0, unit_prior=priors.LogNormalPrior(0.5, 1.0)),
        t.Logit(0.25, 9.0, 0.01, upper_constraint=GreaterThan(8.0)),
        t.Affine(0.2, -3.0, shift_constraint=LessThan(-1.0)).requires_grad_(False),
        t.Reflected(
            t.SinhArcsinh(skew_constraint=Interval(-1.0, 1.0), tail_prior=priors.GammaPrior(2.0, 2.0))
        ),
        t.Bend(),
        t.Spline(3, slopes_prior=priors.HalfCauchyPrior(1.0)),
        t.LocationScale(means.LinearMean(2), t.Curve(x, 3, [1], weights_prior=priors.HorseshoePrior(1.0))),
    ]
    likelihood = TransportLikelihood(priors.HalfNormalPrior(1.0), warp=warp, copula=t.StudentT(6.0))
    return ConstantMeanGP(x, y, likelihood, k.MaternKernel(1.5, ard_num_dims=2))


@register_case(SELF_CONTAINED_CASES)
def kernels():
    shared = k.RBFKernel(lengthscale_prior=priors.UniformPrior(0.1, 5.0), active_dims=[1])
    scale = k.ScaleKernel(k.RQKernel(), outputscale_constraint=Positive(torch.exp, torch.log))
    scale.register_prior("on_raw", priors.SmoothedBoxPrior(-0.01, 0.01, 0.1), "raw_outputscale")
    prior = priors.MultivariateNormalPrior(torch.zeros(2), torch.tensor([[2.0, 1.0], [1.0, 2.0]]))
    terms = [
        shared * k.PeriodicKernel() + shared * k.CosineKernel(active_dims=[0]),
        scale,
        k.LinearKernel(ard_num_dims=2, variance_prior=prior),
        k.PolynomialKernel(2) * k.ConstantKernel(),
        k.PiecewisePolynomialKernel(1),
        k.SpectralMixtureKernel(2, ard_num_dims=2),
        k.SpectralDeltaKernel(2, 3),
        k.RFFKernel(3),
        k.ArcKernel(k.MaternKernel(), ard_num_dims=2),
        k.CylindricalKernel(2, k.RBFKernel()),
        BrownianKernel(active_dims=[0]) * CycleKernel(active_dims=[0]),
        HyperbolicKernel(smoothness_prior=priors.GammaPrior(2.0, 1.0)),
    ]
    periodic_product, cosine_product = terms[0].kernels
    cosine_product.kernels[1].raw_period_length = periodic_product.kernels[1].raw_period_length
    x, y = make_positive_data(8)
    return ConstantMeanGP(
        x / 3, y, TransportLikelihood(warp=t.Log(), copula=t.Gaussian()), k.AdditiveKernel(*terms)
    )


@register_case(SELF_CONTAINED_CASES)
def known_noise_in_a_float32_batch():
    x, y = make_positive_data(8, batch=(2,))
    likelihood = gt.FixedNoiseTransportLikelihood(0.1 * y, True, [2], warp=t.BoxCox(batch_shape=[2]))
    return ConstantMeanGP(x, y, likelihood, k.RBFKernel(batch_shape=torch.Size([2]))).float()


@register_case(SELF_CONTAINED_CASES)
def inducing_point_kernel():
    x, y = make_positive_data(8)
    likelihood = TransportLikelihood(warp=t.BoxCox(shift=0.0))
    return ConstantMeanGP(x, y, likelihood, k.InducingPointKernel(k.RBFKernel(), x[:3].clone(), likelihood))


@register_case(SELF_CONTAINED_CASES)
def spherical_linear():
    kernel = k.SphericalLinearKernel(torch.tensor([[0.0, 0], [5, 6]]), 2, normalize_lengthscale=False)
    return ConstantMeanGP(*make_positive_data(8), TransportLikelihood(warp=t.Log()), kernel)


@register_case(SELF_CONTAINED_CASES)
def grid_interpolation():
    mixing_distribution = d.MixtureSameFamily(
        d.Categorical(torch.tensor([0.3, 0.7])), d.LogNormal(torch.tensor([0, 1.0]), 0.5)
    )
    likelihood = TransportLikelihood(copula=t.ScaleMixture(mixing_distribution))
    kernel = k.GridInterpolationKernel(k.RBFKernel(), 8, grid_bounds=[(-1.0, 3.0)])
    return ConstantMeanGP(*make_positive_data(8, 1), likelihood, kernel)


@register_case(SELF_CONTAINED_CASES)
def ties_at_zero():
    x, y = make_positive_data(12)
    return ConstantMeanGP(x, (y - y.median()).relu(), TransportLikelihood(warp=t.BoxCox()), k.RBFKernel())


@register_case(SELF_CONTAINED_CASES)
def deep():
    covariance = t.CovarianceTransport(k.RBFKernel(), noise=0.1)
    return gt.DeepTransportGP(*make_positive_data(8), t.DeepTransport(t.BoxCox(), covariance, t.StudentT()))


@register_case(SELF_CONTAINED_CASES)
def archimedean():
    likelihood = TransportLikelihood(warp=t.Log(), copula=t.Gumbel(1.5, rotated=True))
    groups = zip(make_positive_data(3), make_positive_data(4), strict=True)
    return gt.ArchimedeanProcess(*groups, likelihood, means.LinearMean(2, bias=False))


@register_case(SELF_CONTAINED_CASES)
def averaged():
    return make_averaged_model(
        ConstantMeanGP(*make_positive_data(8), TransportLikelihood(warp=t.Log()), k.RBFKernel())
    )


@register_case(SELF_CONTAINED_CASES)
def neighbors():
    return ConstantMeanNeighborGP(
        *make_positive_data(8), make_warped_t_likelihood(), k.MaternKernel(), neighbors=3
    )


@register_case(SELF_CONTAINED_CASES)
def sparse():
    options = {"inducing_points": 3, "learn_inducing_locations": True}
    return ConstantMeanSparseGP(
        *make_positive_data(8), make_warped_t_likelihood(), k.MaternKernel(), **options
    )


def make_averaged_model(model):
    """Return an `AveragedModel` with three random perturbations of `model`."""
    raw_values = {
        name: p + 0.1 * torch.randn(3, *p.shape) for name, p in model.named_parameters() if "raw" in name
    }
    return gt.AveragedModel(model, raw_values, torch.randn(3).log_softmax(0))


@register_case(SELF_CONTAINED_CASES)
def regressor():
    return TransportRegressor(random_state=0, bounds=(0, None))


@register_case(SELF_CONTAINED_CASES)
def regressor_of_a_table():
    return TransportRegressor(random_state=np.random.RandomState(0), averaging=False, copula=t.StudentT(7.0))


@register_case(SELF_CONTAINED_CASES)
def surrogate():
    x, y = make_positive_data(8)
    Y = torch.stack([y, 1 / y], dim=-1)
    return SingleTaskTransportGP(
        x, Y, input_transform=inputs.Normalize(2), outcome_transform=outcome.Standardize(2)
    )


@register_case(SELF_CONTAINED_CASES)
def surrogate_with_defaults():
    x, y = make_positive_data(8)
    return SingleTaskTransportGP(x / 2, y.unsqueeze(-1))


@register_case(SELF_CONTAINED_CASES)
def surrogates():
    x, y = make_positive_data(8)
    x = x / 2
    Y = y.unsqueeze(-1)
    input_chain = inputs.ChainedInputTransform(
        log=inputs.Log10([0]),
        unit=inputs.Normalize(2, bounds=torch.tensor([[-4.0, 0.0], [0.0, 1.0]])),
        warp=inputs.Warp(2, [1], concentration0_prior=priors.LogNormalPrior(0.0, 1.0)),
    )
    outcome_chain = outcome.ChainedOutcomeTransform(root=outcome.Power(0.5), log=outcome.Log())
    kernel = k.RBFKernel(lengthscale_constraint=LogTransformedInterval(0.1, 10.0, 0.5))
    return TransportModelList(
        SingleTaskTransportGP(x, Y, 0.01 * Y, input_transform=input_chain, warp=t.BoxCox()),
        SingleTaskTransportGP(x, Y, covar_module=kernel, outcome_transform=outcome_chain),
        SingleTaskGP(x, Y),
        SingleTaskGP(x, Y, 0.01 * Y),
    )


class Series(MeanAndKernelMixin, gt.TransportSeriesGP):
    pass


class Tasks(gt.TransportExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.mean_module = means.MultitaskMean(means.ConstantMean(), 2)
        self.covar_module = k.LCMKernel([k.RBFKernel(), k.MaternKernel()], 2)
        self.middle = x.mean(0)

    def forward(self, x):
        return MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x - self.middle))


class OwnKernel(k.Kernel):
    has_lengthscale = True

    def __init__(self, distance=torch.square):
        super().__init__()
        self.distance = distance

    def forward(self, x1, x2, **params):
        return 1 / (1 + self.distance(self.covar_dist(x1, x2, **params) / self.lengthscale.squeeze()))


@register_case(USER_CODE_CASES)
def network():
    model = DeepModel(*make_positive_data(8), TransportLikelihood(copula=t.ScaleMixture(LogNormalMixing())))
    model.covar_module.register_prior("coded", priors.NormalPrior(0.0, 1.0), lambda m: m.outputscale.sqrt())
    return model


@register_case(USER_CODE_CASES)
def series():
    return Series(
        *zip(make_positive_data(3), make_positive_data(4), strict=True), TransportLikelihood(warp=t.BoxCox())
    )


class Neighbors(MeanAndKernelMixin, gt.TransportNeighborGP):
    pass


@register_case(USER_CODE_CASES)
def own_neighbors():
    model = Neighbors(*make_positive_data(8), make_warped_t_likelihood())
    model.neighbors = 2 + torch.initial_seed()  # The seed differs for the `into` model.
    return model


@register_case(USER_CODE_CASES)
def tasks():
    x, y = make_positive_data(6)
    likelihood = gt.MultitaskTransportLikelihood(2, rank=1, warp=t.BoxCox(batch_shape=[2]))
    return Tasks(x, torch.stack([y, 1 / y], dim=-1), likelihood)


@register_case(USER_CODE_CASES)
def averaged_of_own_class():
    return make_averaged_model(Model(*make_positive_data(8), TransportLikelihood(warp=t.BoxCox())))


@register_case(USER_CODE_CASES)
def regressor_with_own_kernel():
    options = {"warp": [t.Log()], "averaging": False, "random_state": 0}
    return TransportRegressor(kernel=OwnKernel() + OwnKernel(torch.abs), **options)


def spare_parts():
    """Build one instance of each registered class that no case above contains."""
    mixing_distributions = [
        *(d.Beta(2.0, 3.0), d.Chi2(3.0), d.Exponential(2.0), d.FisherSnedecor(5.0, 6.0), d.Gamma(2.0, 3.0)),
        *(
            d.HalfCauchy(2.0),
            d.HalfNormal(2.0),
            d.InverseGamma(3.0, 2.0),
            d.Pareto(1.0, 3.0),
            d.Uniform(1.0, 2.0),
        ),
    ]
    covariance_prior = priors.LKJCovariancePrior(2, 1.5, priors.SmoothedBoxPrior(0.1, 2.0))
    x, y = make_positive_data(4)
    return torch.nn.ModuleList(
        [
            *(t.ScaleMixture(mixing_distribution, 0.4) for mixing_distribution in mixing_distributions),
            *(t.AliMikhailHaq(0.4), t.Clayton(2.0), t.Frank(2.0), t.Joe(2.0)),
            t.DeepTransport(t.Log(), t.CovarianceTransport(k.RBFKernel()), t.Gaussian()),
            *(k.RBFKernelGrad(), k.RBFKernelGradGrad(), k.Matern52KernelGrad(), k.PolynomialKernelGrad(3)),
            *(
                k.GaussianSymmetrizedKLKernel(),
                k.HammingIMQKernel(4),
                k.IndexKernel(2, prior=covariance_prior),
            ),
            k.GridKernel(k.RBFKernel(), [torch.linspace(0, 1, 3)]),
            k.LCMKernel([k.RBFKernel()], 3, rank=2),
            gt.MultitaskTransportLikelihood(3, batch_shape=[2], has_global_noise=False),
            *(means.ConstantMeanGrad(priors.NormalPrior(0.0, 1.0)), means.ConstantMeanGradGrad()),
            *(means.LinearMeanGrad(2), means.LinearMeanGradGrad(2), means.MultitaskMean(means.ZeroMean(), 2)),
            *(
                priors.LKJPrior(2, 1.5),
                priors.LKJCholeskyFactorPrior(2, 1.5),
                NonTransformedInterval(1.0, 3.0),
            ),
            ModelListGP(SingleTaskGP(x / 2, y.unsqueeze(-1), outcome_transform=outcome.Standardize(1, [0]))),
            outcome.Bilog([0]),
            inputs.AffineInputTransform(2, torch.rand(2), torch.rand(2), reverse=True),
            inputs.InputStandardize(3, [1], min_std=0.1),
            inputs.Round([0], {1: 2}),
            inputs.FilterFeatures(torch.tensor([1])),
            inputs.AppendFeatures(torch.rand(2, 1)),
            inputs.InputPerturbation(torch.rand(2, 1), multiplicative=True),
        ]
    )


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    version_directory = SAVED_DIRECTORY / f"v{VERSION}"
    version_directory.mkdir(exist_ok=True)
    for name in SELF_CONTAINED_CASES | USER_CODE_CASES:
        path = version_directory / f"{name}.pt"
        is_saved = (
            path.exists() if name in CASES_IN_EVERY_VERSION else any(SAVED_DIRECTORY.glob(f"v*/{path.name}"))
        )
        if not is_saved:
            obj = build_trained_case(name)
            expected = compute_outputs(obj)
            gt.save(obj, path)
            path.with_suffix(".json").write_text(json.dumps([value.tolist() for value in expected]) + "\n")
    if not any(SAVED_DIRECTORY.glob("v*/spare_parts.pt")):
        gt.save(spare_parts(), version_directory / "spare_parts.pt")
