"""The probe's decisions for kernels that are not declared to support blocks."""

import pytest
import torch
from gpytorch import kernels

from gpytorch_transport.kernels.evaluation import KernelCall
from gpytorch_transport.kernels.probe import require_batched_blocks
from gpytorch_transport.kernels.tiles import MIN_AUTOGRAD_ROWS, is_tileable

EXTERNAL_RATE = torch.ones((), requires_grad=True)


class FunctionKernel(kernels.Kernel):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x1, x2, **params):
        return self.function(x1, x2)


def compute_rbf(x1, x2):
    return torch.exp(-(x1 - x2.mT).square())


@pytest.mark.parametrize(
    ("function", "supports_tiles", "supports_batches"),
    [
        pytest.param(compute_rbf, True, True, id="pointwise"),
        pytest.param(lambda x1, x2: torch.exp(-(x1[:, :1] - x2[:, 0]).abs()), True, False, id="unbatched"),
        pytest.param(
            lambda x1, x2: compute_rbf(x1 - x1.mean(-2, keepdim=True), x2),
            False,
            False,
            id="depends_on_all_rows",
        ),
        pytest.param(lambda x1, x2: compute_rbf(x1, x2) + torch.rand(()), False, False, id="random"),
        pytest.param(lambda x1, x2: EXTERNAL_RATE * compute_rbf(x1, x2), False, False, id="external_tensor"),
    ],
)
def test_probe_accepts_only_kernels_whose_blocks_match(function, supports_tiles, supports_batches):
    covariance = FunctionKernel(function)(torch.linspace(0, 3, MIN_AUTOGRAD_ROWS))
    assert is_tileable(covariance) == supports_tiles
    call = KernelCall.from_operator(covariance)
    if supports_batches:
        require_batched_blocks(call)
    else:
        with pytest.raises(TypeError, match="FunctionKernel must compute each entry from its two points"):
            require_batched_blocks(call)


def test_low_rank_kernel_is_not_tiled():
    assert not is_tileable(kernels.LinearKernel()(torch.rand(MIN_AUTOGRAD_ROWS, 2)))
