"""
Parts that fail together
========================

Simulate batches of parts whose strength increases with their thickness. In some batches, all parts are weak.

A process with a Clayton copula learns this lower tail dependence. Observing one very weak part then lowers
the prediction for the rest of its batch a lot, while observing one very strong part changes it much less.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from gpytorch.means import LinearMean

from gpytorch_transport import ArchimedeanProcess, TransportLikelihood, fit, plots
from gpytorch_transport.transports import Clayton, Gaussian, Log

BATCH_COUNT = 600
BATCH_SIZE = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="failing_together.png")
    options = parser.parse_args()
    torch.manual_seed(0)
    thickness = 1 + torch.rand(BATCH_COUNT, BATCH_SIZE, 1, dtype=torch.float64)
    normal_scores = torch.special.ndtri(Clayton(2.0).double().sample([BATCH_COUNT, BATCH_SIZE]))
    strength = torch.exp(1 + 0.8 * thickness[..., 0] + 0.25 * normal_scores)

    likelihood = TransportLikelihood(warp=Log(), copula=Clayton())
    model = ArchimedeanProcess(list(thickness), list(strength), likelihood, LinearMean(1)).double()
    fit(model, starts=2)
    print(f"theta is {likelihood.copula.theta.item():.2f}; the data were simulated with 2")

    figure, (left_axes, right_axes) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    grid = torch.linspace(1, 2, 50, dtype=torch.float64)
    observed_thickness = torch.tensor([1.5], dtype=torch.float64)
    with torch.no_grad():
        for level, color in ((0.02, "tab:red"), (0.98, "tab:blue")):
            observed_strength = model(observed_thickness).quantile(level)
            posterior = model.given(observed_thickness, observed_strength)(grid)
            plots.prediction(grid, posterior, ax=left_axes, color=color)
            left_axes.plot(observed_thickness, observed_strength, "o", color=color, markeredgecolor="black")
        levels = model(thickness).cdf(strength)
    left_axes.set(xlabel="Thickness", ylabel="Strength", title="95% bands after one weak or one strong part")

    correlation_matrix = torch.special.ndtri(levels).T.corrcoef()
    correlation = correlation_matrix[0, 1:].mean().item()
    copulas = {"Clayton": likelihood.copula, "Gaussian": Gaussian()}
    plots.tail_dependence(levels, copulas, correlation=correlation, ax=right_axes).legend()
    figure.savefig(options.output, dpi=100)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
