"""
Sunspots that stay above zero
=============================

Fit a GP, a warped GP and a transport GP to 15% of the yearly sunspot numbers, and plot their predictions.

The first three panels reproduce Figure 2 of Rios, "Transport Gaussian Processes for Regression". The last
panel averages the transport GP over its hyperparameters. The series covers 1700 to 2008. It is the copy in
statsmodels, which credits the US National Geophysical Data Center.
"""

import argparse
from pathlib import Path

import gpytorch
import numpy as np
import torch
from matplotlib.figure import Figure
from statsmodels.datasets import sunspots
from torch import Tensor

from gpytorch_transport import TransportExactGP, TransportLikelihood, average, fit, metrics, plots
from gpytorch_transport.transports import BoxCox, StudentT

COLORS = {"GP": "tab:blue", "Warped GP": "tab:green", "Transport GP": "tab:purple", "Averaged": "tab:red"}
TRAIN_FRACTION = 0.15


class SpectralModel(TransportExactGP):
    def __init__(self, x: Tensor, y: Tensor, likelihood: TransportLikelihood) -> None:
        super().__init__(x, y, likelihood)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.SpectralMixtureKernel(num_mixtures=2)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def fit_models(x: Tensor, y: Tensor) -> dict[str, torch.nn.Module]:
    likelihoods = {
        "GP": TransportLikelihood(),
        "Warped GP": TransportLikelihood(warp=BoxCox(shift=0.5)),
        "Transport GP": TransportLikelihood(warp=BoxCox(shift=0.5), copula=StudentT(df=5.0)),
    }
    models = {name: SpectralModel(x, y, likelihood).double() for name, likelihood in likelihoods.items()}
    for name, model in models.items():
        report = fit(model)
        print(f"{name:>12}: {report}")
    return {**models, "Averaged": average(models["Transport GP"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("sunspots.png"))
    parser.add_argument("--seed", type=int, default=0, help="the seed for selecting the training years")
    options = parser.parse_args()

    years, counts = torch.tensor(sunspots.load_pandas().data.to_numpy(np.float64)).T
    permutation = torch.from_numpy(np.random.default_rng(options.seed).permutation(len(years)))
    train_rows, test_rows = permutation.tensor_split([round(TRAIN_FRACTION * len(years))])
    train_data = (years[train_rows], counts[train_rows])
    test_counts = counts[test_rows]
    models = fit_models(*train_data)

    scores = {}
    figure = Figure(figsize=(11, 9), layout="constrained")
    axes = figure.subplots(len(models), sharex=True, sharey=True)
    for ax, (name, model) in zip(axes, models.items(), strict=True):
        with torch.no_grad():
            prediction = model.likelihood(model(years))
        plots.prediction(years, prediction, paths=25, observed=train_data, ax=ax, color=COLORS[name])
        test_prediction = prediction[test_rows]
        scores[name] = {
            "MAE": metrics.mean_absolute_error(test_prediction, test_counts).item(),
            "RMSE": metrics.mean_squared_error(test_prediction, test_counts).sqrt().item(),
            "log score": metrics.log_score(test_prediction, test_counts).item(),
            "95% covers": metrics.coverage(test_prediction, test_counts).item(),
            "lowest drawn": ax.dataLim.ymin,
        }
        ax.axhline(0, color="black", linewidth=0.6)
        ax.plot(years[test_rows], test_counts, ".", color="dimgray", markersize=2.5, label="Held out")
        ax.set(ylabel="Sunspot number", xlim=(years.min().item(), years.max().item()))
        ax.set_title("Transport GP, averaged" if name == "Averaged" else name, loc="left")
        ax.legend(loc="lower right", bbox_to_anchor=(1, 0.96), ncols=5, frameon=False)
    axes[-1].set_xlabel("Year")
    figure.savefig(options.output, dpi=100)

    print(f"\nTrained on {len(train_rows)} years, scored on the other {len(test_rows)}")
    print(" " * 12 + "".join(f"{column:>14}" for column in scores["GP"]))
    for name, row in scores.items():
        print(f"{name:>12}" + "".join(f"{value:>14.2f}" for value in row.values()))
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
