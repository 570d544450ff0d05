"""Run GPyTorch's base test cases on the likelihoods, models and kernels."""

import unittest

import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from gpytorch.test.base_likelihood_test_case import BaseLikelihoodTestCase
from gpytorch.test.model_test_case import BaseModelTestCase
from support.helpers import Model, make_warped_t_likelihood

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLikelihood,
)
from gpytorch_transport.kernels import BrownianKernel, HyperbolicKernel
from gpytorch_transport.transports import SinhArcsinh

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch.utils.warnings.GPInputWarning")


class TestLikelihood(BaseLikelihoodTestCase, unittest.TestCase):
    seed = 0

    def create_likelihood(self):
        return TransportLikelihood()


class TestWarpedLikelihood(TestLikelihood):
    def create_likelihood(self):
        return TransportLikelihood(warp=SinhArcsinh(0.2, 1.2))

    def _create_targets(self, batch_shape=()):
        return torch.randn(*batch_shape, 5) / 2

    def _test_marginal(self, batch_shape):
        if not batch_shape:  # With a batch it is too slow: each point needs 30,000 means by quadrature.
            super()._test_marginal(batch_shape)


class TestFixedNoiseLikelihood(TestLikelihood):
    def create_likelihood(self):
        return FixedNoiseTransportLikelihood(0.5 + torch.rand(5))


class TestMultitaskLikelihood(TestLikelihood):
    def create_likelihood(self):
        return MultitaskTransportLikelihood(num_tasks=2)

    def _create_conditional_input(self, batch_shape=()):
        return torch.randn(*batch_shape, 5, 2)

    _create_targets = _create_conditional_input

    def _create_marginal_input(self, batch_shape=()):
        root = torch.randn(*batch_shape, 10, 10) / 4
        return MultitaskMultivariateNormal(
            torch.randn(*batch_shape, 5, 2), root @ root.mT + torch.eye(10) / 4
        )


class TestModel(BaseModelTestCase, unittest.TestCase):
    make_likelihood = TransportLikelihood

    def create_model(self, train_x, train_y, likelihood):
        return Model(train_x, train_y, likelihood)

    def create_test_data(self):
        return self.create_batch_test_data(())

    def create_likelihood_and_labels(self):
        return self.create_batch_likelihood_and_labels(())

    def create_batch_test_data(self, batch_shape=(3,)):
        return torch.randn(*batch_shape, 12, 1)

    def create_batch_likelihood_and_labels(self, batch_shape=(3,)):
        return self.make_likelihood(batch_shape=batch_shape), torch.rand(*batch_shape, 12)


class TestWarpedModel(TestModel):
    make_likelihood = staticmethod(make_warped_t_likelihood)


class TestBrownianKernel(BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return BrownianKernel(**kwargs)


class TestHyperbolicKernel(BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return HyperbolicKernel(**kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        return HyperbolicKernel(ard_num_dims=num_dims, **kwargs)
