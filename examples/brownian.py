"""
Four Brownian processes
=======================

Plot the priors and posteriors of four processes with a Brownian kernel. This is Figure 1 of Rios, "Transport
Gaussian Processes for Regression".

The second and fourth processes have an affine marginal transport that changes with time. The third and fourth
have a Student-t copula, so their posteriors become wider when the observations are larger than the prior
expects.
"""

import argparse
from itertools import product

import matplotlib.pyplot as plt
import torch
from gpytorch.means import LinearMean

from gpytorch_transport import DeepTransportGP, plots
from gpytorch_transport.kernels import BrownianKernel
from gpytorch_transport.transports import CovarianceTransport, DeepTransport, LocationScale, StudentT


def build_linear_mean(slope: float) -> LinearMean:
    mean = LinearMean(1, bias=False)
    mean.initialize(weights=torch.tensor([[slope]]))
    return mean


def build_transport(is_student_t: bool, has_marginal: bool) -> DeepTransport:
    layers = []
    if has_marginal:
        layers.append(LocationScale(build_linear_mean(2.0), build_linear_mean(0.5)))
    layers.append(CovarianceTransport(BrownianKernel()))
    if is_student_t:
        layers.append(StudentT(3.0))
    return DeepTransport(*layers).double()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="brownian.png")
    options = parser.parse_args()
    times = torch.linspace(0.005, 1, 150, dtype=torch.float64)
    x = torch.tensor([0.2, 0.4, 0.6], dtype=torch.float64)
    y = torch.tensor([1.0, -0.6, 1.2], dtype=torch.float64)

    figure, axes = plt.subplots(4, 2, figsize=(9, 9), sharex=True, sharey="row", layout="constrained")
    for row, (is_student_t, has_marginal) in enumerate(product([False, True], repeat=2)):
        transport = build_transport(is_student_t, has_marginal)
        name = "Student-t" if is_student_t else "Gaussian"
        if has_marginal:
            name += ", affine marginal"
        limits = (-5, 7) if has_marginal else (-5, 5)
        prior_axes, posterior_axes = axes[row]

        prior = DeepTransportGP(None, None, transport).eval()(times)
        plots.prediction(times, prior, paths=40, ax=prior_axes)
        prior_axes.set(title=f"{name}: prior", ylim=limits)

        posterior = DeepTransportGP(x, y, transport).eval()(times)
        plots.prediction(times, posterior, paths=40, observed=(x, y), ax=posterior_axes)
        posterior_axes.set(title=f"{name}: posterior", ylim=limits)
    axes[0, 1].legend(loc="lower left", ncols=2)
    figure.supxlabel("Time")
    figure.savefig(options.output, dpi=100)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
