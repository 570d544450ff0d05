"""The double-exponential substitutions."""

import pytest
import torch
from support.helpers import assert_close

from gpytorch_transport.numerics import quadrature

SUBSTITUTIONS = {
    "half_line": quadrature.map_nodes_to_half_line,
    "exponent": lambda t: quadrature.map_nodes_to_exponent(t, 1.2),
    "real_line": lambda t: quadrature.map_nodes_to_interval(t, None, None),
    "lower_bound": lambda t: quadrature.map_nodes_to_interval(t, torch.tensor(0.5), None),
    "upper_bound": lambda t: quadrature.map_nodes_to_interval(t, None, torch.tensor(-0.5)),
    "both_bounds": lambda t: quadrature.map_nodes_to_interval(t, torch.tensor(-1.0), torch.tensor(2.0)),
}


@pytest.mark.parametrize("map_nodes", SUBSTITUTIONS.values(), ids=SUBSTITUTIONS)
def test_substitution_derivative_matches_autograd(map_nodes):
    t = torch.linspace(-4, 4, 17, requires_grad=True)
    nodes, derivative = map_nodes(t)
    assert_close(derivative, torch.autograd.grad(nodes.sum(), t)[0])


def test_half_line_quadrature_matches_gamma_function():
    shape = torch.tensor([0.5, 1.0, 4.5])

    def evaluate_integrand(t):
        nodes, derivative = quadrature.map_nodes_to_half_line(t)
        return nodes ** (shape - 1) * torch.exp(-nodes) * derivative

    assert_close(quadrature.integrate_real_line(evaluate_integrand, shape, 4), shape.lgamma().exp())
