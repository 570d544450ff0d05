"""Time and score the models for large data sets, in float64 on two threads.

The part "satellite" needs the data directory and `pip install gpboost`. The other parts simulate their data.
With --device cuda, the part "steps" times every solver on the GPU.
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import torch
from gpytorch import kernels
from linear_operator.operators import DiagLinearOperator
from speed import (
    THREAD_COUNT,
    BaselineModel,
    ConstantMeanMixin,
    ExactModel,
    build_model,
    get_peak_megabytes,
    make_step_job,
    measure_milliseconds,
    use_threads,
)
from torch import Tensor

from gpytorch_transport import (
    TransportLikelihood,
    TransportNeighborGP,
    TransportRegressor,
    TransportSparseGP,
    fit,
    metrics,
    settings,
)
from gpytorch_transport.transports import BoxCox, StudentT

BOX_COX_POWER = 0.25
NOISE_SCALE = 0.3
TEST_ROW_COUNT = 20_000


class NeighborModel(ConstantMeanMixin, TransportNeighborGP):
    pass


class SparseModel(ConstantMeanMixin, TransportSparseGP):
    pass


def simulate_data(row_count: int, column_count: int = 2) -> tuple[Tensor, Tensor]:
    """Simulate 100 sinusoids with heavy-tailed frequencies plus noise, and apply an inverse Box-Cox warp."""
    rng = np.random.default_rng(0)
    frequencies = 8 * rng.standard_t(3, (100, column_count))
    phases = rng.uniform(0, 2 * np.pi, 100)
    x = rng.random((row_count, column_count))
    latent = 2 + NOISE_SCALE * rng.normal(size=row_count)
    for frequency, phase in zip(frequencies, phases, strict=True):
        latent += np.cos(x @ frequency + phase) / np.sqrt(50)
    return torch.tensor(x), torch.tensor((1 + BOX_COX_POWER * latent) ** (1 / BOX_COX_POWER))


def build_simulated_model(
    model_class: type, row_count: int, column_count: int, device: str = "cpu", **options: object
) -> gpytorch.models.ExactGP:
    kernel = kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=column_count))
    likelihood = TransportLikelihood(warp=BoxCox(), copula=StudentT(df=5.0))
    x, y = simulate_data(row_count, column_count)
    return model_class(x, y, likelihood, kernel, **options).double().to(device)


def format_scores(prediction: torch.distributions.Distribution, y: Tensor) -> str:
    rmse = metrics.mean_squared_error(prediction, y).sqrt()
    crps = metrics.crps(prediction, y)
    coverage = metrics.coverage(prediction, y)
    return f"RMSE {rmse:.3f}, CRPS {crps:.3f}, 95% intervals cover {coverage:.2%}"


def report_satellite(options: argparse.Namespace) -> None:
    """Compare with GPBoost on MODIS land surface temperatures, as split by Heaton et al. (2019)."""
    import gpboost

    table = pd.read_csv(options.data / "heaton_satellite.csv")
    train_table, test_table = (group for _, group in table.groupby("is_test"))
    train_x = train_table[["lon", "lat"]].to_numpy()
    train_y = train_table["temp"].to_numpy()
    test_x = test_table[["lon", "lat"]].to_numpy()
    test_y = torch.tensor(test_table["temp"].to_numpy())

    timestamps = [time.perf_counter()]
    regressor = TransportRegressor(random_state=0, progress=False).fit(train_x, train_y)
    timestamps.append(time.perf_counter())
    transport_prediction = regressor.predict_distribution(test_x)
    _ = (transport_prediction.mean, transport_prediction.variance)  # These are computed lazily.
    timestamps.append(time.perf_counter())
    print(regressor.summary(), flush=True)

    baseline = gpboost.GPModel(
        gp_coords=train_x, cov_function="exponential", gp_approx="vecchia", num_parallel_threads=THREAD_COUNT
    )
    baseline.fit(train_y, X=np.ones((len(train_y), 1)))
    timestamps.append(time.perf_counter())
    moments = baseline.predict(gp_coords_pred=test_x, X_pred=np.ones((len(test_x), 1)), predict_var=True)
    timestamps.append(time.perf_counter())
    baseline_prediction = gpytorch.distributions.MultivariateNormal(
        torch.tensor(moments["mu"]), DiagLinearOperator(torch.tensor(moments["var"]))
    )

    durations = np.diff(timestamps).reshape(2, 2)
    predictions = {"ours": transport_prediction, "GPBoost": baseline_prediction}
    for name, (fit_seconds, predict_seconds) in zip(predictions, durations, strict=True):
        scores = format_scores(predictions[name], test_y)
        print(f"{name}: fit {fit_seconds:.1f} s, predict {predict_seconds:.1f} s, {scores}")
    print(f"GPBoost's time / ours: {durations[1].sum() / durations[0].sum():.2f}")


def fit_and_report(row_count: int) -> float:
    """Fit and score the default regressor, print the results, and return the seconds of the fit."""
    use_threads()
    x, y = simulate_data(row_count + TEST_ROW_COUNT)
    start_time = time.perf_counter()
    regressor = TransportRegressor(random_state=0, progress=False)
    regressor.fit(x[:row_count].numpy(), y[:row_count].numpy())
    fit_end_time = time.perf_counter()
    fit_seconds = fit_end_time - start_time
    scores = format_scores(regressor.predict_distribution(x[row_count:].numpy()), y[row_count:])
    print(f"{row_count} rows, {regressor.approximation_}: fit {fit_seconds:.0f} s,")
    print(f"  predict and score {time.perf_counter() - fit_end_time:.0f} s,")

    # A warp is identified only up to an affine map, so the best affine map is applied first.
    grid = y.quantile(torch.linspace(0.001, 0.999, 999, dtype=y.dtype))
    learned_latent = regressor.model_.likelihood.warp.to_latent(grid).detach().numpy()
    true_latent = grid.numpy() ** BOX_COX_POWER
    affine_map = np.polynomial.Polynomial.fit(learned_latent, true_latent, 1)
    warp_error = np.abs(affine_map(learned_latent) - true_latent).max() / true_latent.std()
    print(
        f"  peak {get_peak_megabytes():.0f} MB, {scores}, warp within {warp_error:.4f} latent deviations",
        flush=True,
    )
    return fit_seconds


def report_million(options: argparse.Namespace) -> None:
    """Run the default regressor on 100,000 and 1,000,000 rows, each in a separate process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        small_seconds, large_seconds = pool.map(fit_and_report, [100_000, 1_000_000])
    print(f"Ten times the rows take {large_seconds / small_seconds:.1f} times as long to fit")


def report_steps(options: argparse.Namespace) -> None:
    """Time one evaluation of the loss and its gradients for pairs of models."""
    device = options.device

    def compare_steps(title: str, first_model: gpytorch.Module, second_model: gpytorch.Module) -> None:
        first_ms, second_ms = measure_milliseconds(
            make_step_job(first_model), make_step_job(second_model), round_count=options.rounds
        )
        print(f"{title}: {first_ms:.1f} ms / {second_ms:.1f} ms = {first_ms / second_ms:.2f}", flush=True)

    sparse_model = build_simulated_model(
        SparseModel, 100_000, 6, device, inducing_points=500, learn_inducing_locations=True
    )
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    inducing_points = sparse_model.inducing_points.detach().clone()
    kernel = kernels.InducingPointKernel(sparse_model.covar_module, inducing_points, likelihood)
    baseline = BaselineModel(*sparse_model.train_inputs, sparse_model.train_targets, likelihood, kernel)
    baseline = baseline.double().to(device)
    compare_steps("Upstream SGPR / ours, 100,000 rows and 500 learned points", baseline, sparse_model)
    compare_steps(
        "Neighbours, 200,000 rows / 20,000",
        build_simulated_model(NeighborModel, 200_000, 2, device),
        build_simulated_model(NeighborModel, 20_000, 2, device),
    )
    if device != "cpu":
        compare_steps(
            "Upstream Cholesky / ours, 10,000 rows",
            build_model(False, "matern", 10_000, device),
            build_model(True, "matern", 10_000, device),
        )
        grid_models = [build_simulated_model(ExactModel, row_count, 2) for row_count in (100_000, 10_000)]
        for model in grid_models:
            model.covar_module = kernels.GridInterpolationKernel(kernels.RBFKernel(), 64, 2).double()
            model.to(device)
        compare_steps("KISS-GP by CG, 100,000 rows / 10,000", *grid_models)


def run_worker(options: argparse.Namespace) -> None:
    """Run as one of torchrun's processes. Rank 0 prints the seconds of two kinds of step and of a fit."""
    torch.distributed.init_process_group("gloo")
    neighbor_model = build_simulated_model(NeighborModel, 100_000, 2)
    sparse_model = build_simulated_model(SparseModel, 100_000, 6, inducing_points=200)
    step_jobs = [make_step_job(neighbor_model), make_step_job(sparse_model)]
    durations = []
    with settings.distributed():
        for job in step_jobs:  # Warm up.
            job()
        for job in [*step_jobs, lambda: fit(neighbor_model, tolerance=1e-4, progress=False)]:
            torch.distributed.barrier()
            start_time = time.perf_counter()
            job()
            durations.append(time.perf_counter() - start_time)
    if torch.distributed.get_rank() == 0:
        print(*durations)
    torch.distributed.destroy_process_group()


def launch_workers(process_count: int) -> list[float]:
    """Run :func:`run_worker` in ``process_count`` processes, and return the durations that it prints."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={process_count}", __file__, "--parts", "worker"]
    return [float(text) for text in subprocess.check_output(command).split()]


def report_processes(options: argparse.Namespace) -> None:
    """Compare one and two single-threaded processes on 100,000 rows."""
    names = ["Neighbour step", "Inducing step", "Neighbour fit"]
    for name, serial_seconds, parallel_seconds in zip(
        names, launch_workers(1), launch_workers(2), strict=True
    ):
        speedup = serial_seconds / parallel_seconds
        print(
            f"{name}: one process {serial_seconds:.2f} s, two {parallel_seconds:.2f} s, ratio {speedup:.2f}"
        )


def main() -> None:
    # A new process inherits the recorded peak memory of its parent, so "million" runs first.
    parts = {
        "million": report_million,
        "satellite": report_satellite,
        "steps": report_steps,
        "processes": report_processes,
        "worker": run_worker,
    }
    default_parts = [name for name in parts if name != "worker"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the directory of CSV files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=default_parts)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    use_threads(1 if "worker" in options.parts else THREAD_COUNT)
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
