"""
Optimization with BoTorch
=========================

Minimize Beale's function with ``SingleTaskGP`` and with ``SingleTaskTransportGP``, and plot the regret of
each. The optimization loop is the same for both.
"""

import argparse
import os
import warnings

import matplotlib.pyplot as plt
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Beale
from botorch.utils.sampling import draw_sobol_samples
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_transport.bo import SingleTaskTransportGP

QUICK = os.environ.get("QUICK") == "1"
INITIAL_POINT_COUNT = 6
beale = Beale()  # Its minimum is 0, and its maximum is over 100,000.


def run_optimization(model_class: type, step_count: int, seed: int) -> torch.Tensor:
    """Return the regret after the initial points and after each step."""
    torch.manual_seed(seed)
    x = draw_sobol_samples(beale.bounds, INITIAL_POINT_COUNT, 1, seed=seed).squeeze(-2)
    for _ in range(step_count):
        y = beale(x).unsqueeze(-1)
        model = model_class(x, y, input_transform=Normalize(2, bounds=beale.bounds))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        acquisition = LogExpectedImprovement(model, best_f=y.min(), maximize=False)
        candidate, _ = optimize_acqf(acquisition, beale.bounds, 1, num_restarts=5, raw_samples=256)
        x = torch.cat([x, candidate])
    return beale(x).cummin(0).values[INITIAL_POINT_COUNT - 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3 if QUICK else 40)
    parser.add_argument("--seeds", type=int, default=1 if QUICK else 3)
    parser.add_argument("--output", default="regret.png")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Optimization failed")  # BoTorch warns when it restarts a search.
    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    for model_class, color in ((SingleTaskGP, "tab:gray"), (SingleTaskTransportGP, "tab:blue")):
        runs = [run_optimization(model_class, options.steps, seed) for seed in range(options.seeds)]
        regrets = torch.stack(runs)
        geometric_mean = regrets.log().mean(0).exp()
        axes.semilogy(regrets.T, color=color, alpha=0.3, linewidth=0.8)
        axes.semilogy(geometric_mean, color=color, linewidth=2, label=model_class.__name__)
    axes.set(
        xlabel="Experiments after the first six",
        ylabel="Regret",
        title="Beale: each seed, and the geometric mean",
    )
    axes.legend()
    figure.savefig(options.output, dpi=120)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
