"""The declared traits of each kernel, compared with what GPyTorch computes from the kernel."""

import pytest
import torch
from gpytorch import kernels, likelihoods
from support.helpers import assert_close
from torch import nn

from gpytorch_transport._core.default_prior import DefaultPrior
from gpytorch_transport._core.hyperparameters import Hyperparameter
from gpytorch_transport.kernels import BrownianKernel, CycleKernel, HyperbolicKernel, traits
from gpytorch_transport.kernels.blocks import Tape
from gpytorch_transport.kernels.default_priors import find_kernel_priors
from gpytorch_transport.kernels.evaluation import ALL_INDICES, KernelCall
from gpytorch_transport.kernels.traits import KernelTraits, get_traits


class ModulatedRBFKernel(kernels.RBFKernel):
    """A non-stationary subclass of a stationary kernel."""

    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params) * (x1 @ x2.mT)


class ModulatedScaleKernel(kernels.ScaleKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params) * (x1 @ x2.mT)


class DerivedScaleKernel(kernels.ScaleKernel):
    """A subclass that overrides nothing."""


# Each factory returns a kernel for two input columns.
STATIONARY_KERNELS = {
    "cosine": kernels.CosineKernel,
    "cycle": lambda: CycleKernel(active_dims=[1]),
    "hyperbolic": lambda: HyperbolicKernel(ard_num_dims=2),
    "matern_1/2": lambda: kernels.MaternKernel(0.5),
    "matern_3/2": lambda: kernels.MaternKernel(1.5),
    "matern_5/2": lambda: kernels.MaternKernel(ard_num_dims=2),
    "periodic": kernels.PeriodicKernel,
    "piecewise_polynomial": kernels.PiecewisePolynomialKernel,
    "product": lambda: kernels.RBFKernel(active_dims=[0]) * HyperbolicKernel(),
    "rbf": kernels.RBFKernel,
    "rq": kernels.RQKernel,
    "scale": lambda: kernels.ScaleKernel(kernels.RBFKernel(active_dims=[1])),
    "scale_subclass": lambda: DerivedScaleKernel(kernels.RBFKernel()),
    "spectral_mixture": lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=2),
    "sum": lambda: kernels.RBFKernel() + kernels.RQKernel(),
}
BLOCKWISE_KERNELS = STATIONARY_KERNELS | {
    "polynomial": lambda: kernels.PolynomialKernel(2),
    "scaled_sum_with_polynomial": lambda: kernels.ScaleKernel(
        kernels.RBFKernel() + kernels.PolynomialKernel(2)
    ),
}
KERNELS = BLOCKWISE_KERNELS | {
    "brownian": BrownianKernel,
    "linear": kernels.LinearKernel,
    "overridden_rbf": ModulatedRBFKernel,
    "overridden_scale": lambda: ModulatedScaleKernel(kernels.RBFKernel()),
    "sum_with_linear": lambda: kernels.RBFKernel() + kernels.LinearKernel(),
}


def make_random_kernel(name):
    kernel = KERNELS[name]()
    for parameter in kernel.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    return kernel


def make_call(kernel, x):
    return KernelCall.from_operator(kernel(x))


def find_priors_by_name(kernel):
    def group(values, event_dim_count):
        return values.reshape(1, -1)

    entries = find_kernel_priors(kernel, torch.linspace(0, 1, 20).unsqueeze(-1), 1.0, group)
    return {name: prior for _, name, prior in entries}


def test_cases_cover_every_class_with_evaluation_traits():
    covered_classes = {type(make_kernel()) for make_kernel in BLOCKWISE_KERNELS.values()}
    for kernel_class, record in traits._registered_traits.items():
        if record.supports_blocks or record.is_stationary or record.build_blocks:
            assert kernel_class in covered_classes


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_is_declared_stationary_if_and_only_if_shift_invariant(name):
    kernel = make_random_kernel(name)
    x = torch.rand(7, 2)
    shifted_x = x + torch.tensor([1.3, -0.4])
    is_invariant = torch.allclose(kernel(x).to_dense(), kernel(shifted_x).to_dense(), atol=1e-6)
    assert make_call(kernel, x).is_stationary() == is_invariant == (name in STATIONARY_KERNELS)


@pytest.mark.parametrize("name", KERNELS)
def test_blocks_equal_slices_of_dense_matrix(name):
    kernel = make_random_kernel(name)
    x = torch.rand(7, 2)
    call = make_call(kernel, x)
    assert call.supports_blocks() == (name in BLOCKWISE_KERNELS)
    expected = kernel(x).to_dense()
    for rows, columns in [(slice(3), slice(3)), (slice(3), slice(2, 7)), (slice(6, 7), ALL_INDICES)]:
        assert_close(call.evaluate_dense(rows, columns), expected[rows, columns], 1e-6)


@pytest.mark.parametrize("name", BLOCKWISE_KERNELS)
def test_tape_values_and_gradients_equal_autograd(name):
    kernel = make_random_kernel(name)
    x = torch.rand(7, 2)
    call = make_call(kernel, x)
    parameters = list(kernel.parameters())
    weights = torch.randn(3, 4)
    expected = kernel(x).to_dense()[:3, 3:]
    expected_gradients = torch.autograd.grad(expected, parameters, weights)

    tape = Tape(torch.Size(), call.has_closed_form(), is_recording=True)
    block, pullback = call.build_block_function(tape)(slice(3), slice(3, 7))
    assert_close(torch.as_tensor(block), expected)
    pullback(tape.as_array(weights))
    for gradient, expected_gradient in zip(
        tape.backpropagate_to(parameters), expected_gradients, strict=True
    ):
        assert_close(gradient, expected_gradient)


@pytest.mark.parametrize("name", KERNELS)
def test_closed_form_is_used_for_documented_kernels_only(name):
    expected_names = {"cycle", "hyperbolic", "matern_3/2", "matern_5/2", "rbf", "spectral_mixture"}
    expected_names |= {"product", "scale", "scale_subclass"}
    assert make_call(KERNELS[name](), torch.rand(3, 2)).has_closed_form() == (name in expected_names)


@pytest.mark.parametrize("kernel_class", [CycleKernel, HyperbolicKernel, kernels.PeriodicKernel])
def test_subclass_inherits_priors_but_not_evaluation(kernel_class):
    kernel = type("Subclass", (kernel_class,), {})()
    record = get_traits(kernel)
    assert not record.supports_blocks
    assert not record.is_stationary
    assert record.build_blocks is None
    assert find_priors_by_name(kernel).keys() == dict(kernel.named_parameters()).keys()


def test_traits_of_several_bases_are_merged():
    record = get_traits(kernels.keops.PeriodicKernel())
    assert record.needs_all_rows
    assert not record.is_lengthscale_distance
    assert not record.supports_blocks


def test_unregistered_kernel_has_default_traits_and_its_declared_prior():
    class DecayKernel(kernels.Kernel):
        rate = Hyperparameter(1.0, above=0, default_prior=DefaultPrior(0.3, 2.0))

        def __init__(self):
            super().__init__()
            DecayKernel.rate.register(self, None, None, None)

    assert get_traits(DecayKernel()) == KernelTraits()
    assert find_priors_by_name(DecayKernel()) == {"raw_rate": DefaultPrior(0.3, 2.0)}


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Matern52KernelGrad(),
        kernels.PolynomialKernelGrad(2),
        kernels.RBFKernelGrad(),
        kernels.RBFKernelGradGrad(),
        kernels.RBFKernel(),
        kernels.PolynomialKernel(2),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_derivative_kernels_are_those_with_several_outputs(kernel):
    x = torch.rand(3, 2)
    has_several_outputs = kernel.num_outputs_per_input(x, x) > 1
    assert traits.observes_derivatives(kernels.ScaleKernel(kernel)) == has_several_outputs


def test_predicates_search_submodules():
    rbf = kernels.RBFKernel()
    inducing = kernels.InducingPointKernel(rbf, torch.rand(3, 1), likelihoods.GaussianLikelihood())
    grid = kernels.GridInterpolationKernel(rbf, 8, 1)
    modules = [rbf, inducing, grid, nn.BatchNorm1d(1), kernels.IndexKernel(2), nn.Embedding(2, 1)]

    def select_modules(predicate):
        return [module for module in modules if predicate(nn.Sequential(module))]

    assert select_modules(traits.needs_all_rows) == modules[1:4]
    assert select_modules(traits.has_inducing_point_kernel) == [inducing]
    assert select_modules(traits.takes_indices) == modules[4:]
