"""Measure the accuracy of input-dependent scales and copulas on real data, and the time of general copulas.

Scores are held-out log densities, in nats per point. The data directory must contain mcycle.csv (Silverman
1985) and eustockmarkets.csv (Erste Bank AG), both from vincentarelbundock/Rdatasets on GitHub.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import problems
import speed
import torch
from gpytorch import kernels
from gpytorch.constraints import Positive
from torch import Tensor

from gpytorch_transport import (
    ArchimedeanProcess,
    TransportLikelihood,
    TransportRegressor,
    TransportSeriesGP,
    fit,
    metrics,
    transports,
)

ARCHIMEDEAN_FAMILIES = [
    transports.Clayton,
    transports.Gumbel,
    transports.Frank,
    transports.Joe,
    transports.AliMikhailHaq,
]
WINDOW_LENGTH = 20


class SeriesModel(speed.ConstantMeanMixin, TransportSeriesGP):
    pass


class LogNormalMixing(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_scale = torch.nn.Parameter(torch.zeros(()))

    def forward(self) -> torch.distributions.Distribution:
        return torch.distributions.LogNormal(0.0, self.log_scale.exp())


ELLIPTICAL_COPULAS = {
    "Gaussian": lambda: None,
    "Student-t": lambda: transports.StudentT(df_constraint=Positive()),
    "Lognormal mixture": lambda: transports.ScaleMixture(LogNormalMixing()),
}


def report_mcycle(data_directory: Path) -> None:
    rows = []
    for seed in range(5):
        train_x, train_y, test_x, test_y = problems.load_split("mcycle", seed, data_directory)
        default_regressor = TransportRegressor(random_state=seed, progress=False).fit(train_x, train_y)
        default_warp = default_regressor.model_.likelihood.warp
        # The regressor adds no input-dependent scale to an explicit warp, so these layers give the default
        # model without that scale.
        fixed_layers = [layer for layer in default_warp if not layer.depends_on_inputs]
        alternative_warps = {"warp": fixed_layers, "spline": transports.Spline(), "no warp": None}
        regressors = {"default": default_regressor}
        for name, warp in alternative_warps.items():
            regressor = TransportRegressor(warp=warp, random_state=seed, progress=False)
            regressors[name] = regressor.fit(train_x, train_y)
        row = {
            name: metrics.log_score(regressor.predict_distribution(test_x), test_y).item()
            for name, regressor in regressors.items()
        }
        rows.append(row | {"has a scale": default_warp.depends_on_inputs})
    table = pd.DataFrame(rows)
    best_alternative = table[list(alternative_warps)].mean().idxmax()
    table["gain"] = table["default"] - table[best_alternative]
    print(f"\nmcycle, 5 splits\n{table.agg(['mean', 'sem']).round(3).to_string()}", flush=True)


def load_returns(data_directory: Path) -> tuple[Tensor, Tensor]:
    """Load the daily log returns in percent, for the first and second half of the period."""
    prices = pd.read_csv(data_directory / "eustockmarkets.csv")[["DAX", "SMI", "CAC", "FTSE"]]
    first_half, second_half = torch.tensor(100 * np.diff(np.log(prices), axis=0)).chunk(2)
    return first_half, second_half


def split_into_windows(values: Tensor) -> Tensor:
    """Reshape a series to rows of ``WINDOW_LENGTH`` values, and drop the remainder."""
    return values[: len(values) // WINDOW_LENGTH * WINDOW_LENGTH].view(-1, WINDOW_LENGTH)


def fit_and_score(model: TransportSeriesGP | ArchimedeanProcess, x: Tensor, test_series: Tensor) -> Tensor:
    """Fit ``model``, and return the joint log density of each test series divided by its length."""
    fit(model.double(), progress=False)
    with torch.no_grad():
        return model.likelihood(model(x)).log_prob(test_series) / test_series.shape[-1]


def print_scores(title: str, results: dict[str, tuple[Tensor, str]]) -> None:
    """Print each model's score, its paired gain over the Gaussian copula, and its copula's parameters."""
    baseline = results["Gaussian"][0]
    print(f"\n{title}")
    for name, (scores, parameters) in sorted(results.items(), key=lambda item: -item[1][0].mean()):
        gains = scores - baseline
        standard_error = gains.std() / len(gains) ** 0.5
        print(
            f"{name:>22} {scores.mean():.3f}, gain {gains.mean():.3f} ± {standard_error:.3f}  {parameters}",
            flush=True,
        )


def describe_copula(copula: torch.nn.Module | None) -> str:
    if copula is None:
        return ""
    if isinstance(copula, transports.ScaleMixture):
        return f"spread={copula.law.log_scale.exp():.3g}"
    return copula.extra_repr()


def report_windows(data_directory: Path) -> None:
    train_windows, test_windows = (split_into_windows(half[:, 0]) for half in load_returns(data_directory))
    days = torch.arange(WINDOW_LENGTH, dtype=torch.float64)
    copula_factories = ELLIPTICAL_COPULAS | {"Student-t, warped": ELLIPTICAL_COPULAS["Student-t"]}
    results = {}
    for name, make_copula in copula_factories.items():
        warp = transports.SinhArcsinh() if "warped" in name else None
        likelihood = TransportLikelihood(warp=warp, copula=make_copula())
        kernel = kernels.ScaleKernel(kernels.MaternKernel())
        model = SeriesModel([days] * len(train_windows), list(train_windows), likelihood, kernel)
        scores = fit_and_score(model, days, test_windows)
        results[name] = (scores, describe_copula(model.likelihood.copula))
    print_scores(f"DAX in windows of {WINDOW_LENGTH} days", results)


def report_groups(data_directory: Path) -> None:
    train_returns, test_returns = load_returns(data_directory)
    x = torch.zeros(4, 1, dtype=torch.float64)
    archimedean_copulas = {}
    for family in ARCHIMEDEAN_FAMILIES:
        archimedean_copulas[family.__name__] = partial(family, rotated=False)
        archimedean_copulas[f"{family.__name__}, rotated"] = partial(family, rotated=True)
    results = {}
    for name, make_copula in (ELLIPTICAL_COPULAS | archimedean_copulas).items():
        # All models learn the same family of marginal warps.
        likelihood = TransportLikelihood(warp=transports.SinhArcsinh(), copula=make_copula())
        inputs = [x] * len(train_returns)
        if name in archimedean_copulas:
            model = ArchimedeanProcess(inputs, list(train_returns), likelihood)
        else:
            # On equal inputs the kernel is constant, which makes an elliptical model exchangeable.
            kernel = kernels.ScaleKernel(kernels.RBFKernel().requires_grad_(False))
            model = SeriesModel(inputs, list(train_returns), likelihood, kernel)
        scores = fit_and_score(model, x, test_returns)
        results[name] = (scores, describe_copula(likelihood.copula))
    print_scores("Four indices on each day", results)


def evaluate_density_and_gradient(copula: transports.ArchimedeanCopula, levels: Tensor) -> None:
    copula.raw_theta.data += 1e-6  # As in training, this invalidates the tables cached for the last theta.
    copula.log_prob(levels).backward()


def report_speed(_: Path) -> None:
    student_model = speed.build_model(True, "matern", 300, "cpu")
    mixture_model = speed.build_model(True, "matern", 300, "cpu")
    large_model = speed.build_model(True, "matern", 3000, "cpu")
    mixture_model.likelihood.copula = transports.ScaleMixture(LogNormalMixing()).double()
    student_ms, mixture_ms = speed.measure_milliseconds(
        speed.make_step_job(student_model), speed.make_step_job(mixture_model), round_count=5
    )
    print(
        f"\nAt 300 rows: Student-t {student_ms:.1f} ms, mixture {mixture_ms:.1f} ms, "
        f"ratio {mixture_ms / student_ms:.2f}"
    )

    jobs = []
    for family in ARCHIMEDEAN_FAMILIES:
        copula = family().double()
        levels = copula.sample([10_000]).clamp(1e-12, 1 - 1e-12)
        jobs.append(partial(evaluate_density_and_gradient, copula, levels))
    step_ms, *density_times = speed.measure_milliseconds(speed.make_step_job(large_model), *jobs)
    print(f"A Student-t step at 3,000 rows: {step_ms:.0f} ms. A density and its gradient at 10,000 points:")
    for family, density_ms in zip(ARCHIMEDEAN_FAMILIES, density_times, strict=True):
        print(f"{family.__name__:>22} {density_ms:.1f} ms, ratio {density_ms / step_ms:.3f}")


def main() -> None:
    parts = {
        "mcycle": report_mcycle,
        "windows": report_windows,
        "groups": report_groups,
        "speed": report_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of CSV files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        if name == "speed":
            speed.use_threads()
        parts[name](options.data)


if __name__ == "__main__":
    main()
