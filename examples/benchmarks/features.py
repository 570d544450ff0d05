"""Time every feature through each interface, and the closest upstream operation, on two threads.

Each cell is this package's time divided by the baseline's, so a value below 1 means that it is faster. A size
is the number of training rows, and also the number of test points. The last column is the ratio of this
package's times at the last and first sizes. With --memory, a cell is the job's peak memory in MB, and no
baseline is run.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gpytorch
import numpy as np
import torch
from botorch import acquisition, fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.posteriors import Posterior
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.get_sampler import get_sampler
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy import stats
from sklearn import gaussian_process
from speed import Job, build_model, make_step_job, measure_milliseconds, use_threads
from torch import Tensor
from torch.distributions import Distribution

import gpytorch_transport as transport
from gpytorch_transport.bo import SingleTaskTransportGP

Jobs = dict[str, Job]
#: Takes is_transport, the number of rows and the path of a temporary file. Its docstring is printed.
JobFactory = Callable[[bool, int, Path], Jobs]

LEVELS = torch.tensor([[0.025], [0.975]], dtype=torch.float64)
SAMPLE_COUNT = 100


class Cell(NamedTuple):
    feature: str
    text: str
    value: float


def simulate_data(row_count: int, seed: int) -> tuple[Tensor, Tensor]:
    rng = np.random.default_rng(seed)
    x = rng.random((row_count, 6))
    y = np.exp(np.sin(x @ np.arange(6.0) / 2) + 0.2 * rng.normal(size=row_count))
    return torch.tensor(x), torch.tensor(y)


def save_model(is_transport: bool, model: torch.nn.Module, path: Path) -> None:
    if is_transport:
        transport.save(model, path)
    else:
        torch.save(model.state_dict(), path)


def make_gpytorch_jobs(is_transport: bool, row_count: int, path: Path) -> Jobs:
    """A Box-Cox Student-t model, or an ExactGP, in the same user code."""
    model = build_model(is_transport, "matern", row_count, "cpu").eval()
    x, y = simulate_data(row_count, 1)
    metrics = transport.metrics if is_transport else gpytorch.metrics

    def make_prediction_job(query: Callable[[Distribution], object]) -> Job:
        return torch.no_grad()(lambda: query(model.likelihood(model(x))))

    def get_marginals(prediction: Distribution) -> Distribution:
        return prediction if is_transport else torch.distributions.Normal(prediction.mean, prediction.stddev)

    def load_model() -> object:
        new_model = build_model(is_transport, "matern", row_count, "cpu")
        if is_transport:
            return transport.load(path, into=new_model)
        return new_model.load_state_dict(torch.load(path))

    save_model(is_transport, model, path)
    return {
        "step": make_step_job(build_model(is_transport, "matern", row_count, "cpu")),
        "mean": make_prediction_job(lambda prediction: prediction.mean),
        "variance": make_prediction_job(lambda prediction: prediction.variance),
        "quantiles": make_prediction_job(lambda prediction: get_marginals(prediction).icdf(LEVELS)),
        "cdf": make_prediction_job(lambda prediction: get_marginals(prediction).cdf(y)),
        "joint density": make_prediction_job(lambda prediction: prediction.log_prob(y)),
        "draws": make_prediction_job(lambda prediction: prediction.sample(torch.Size([SAMPLE_COUNT]))),
        "fantasy": torch.no_grad()(lambda: model.get_fantasy_model(x[:4], y[:4])(x[4:8]).variance),
        "squared error": make_prediction_job(lambda prediction: metrics.mean_squared_error(prediction, y)),
        "log loss": make_prediction_job(lambda prediction: metrics.mean_standardized_log_loss(prediction, y)),
        "coverage": make_prediction_job(lambda prediction: metrics.quantile_coverage_error(prediction, y)),
        "load": load_model,
    }


def make_fit_jobs(is_transport: bool, row_count: int, path: Path) -> Jobs:
    """``fit`` on that model, or BoTorch's L-BFGS from one start on a SingleTaskGP with that kernel."""

    def fit_model(**options: Any) -> object:
        model = build_model(is_transport, "matern", row_count, "cpu")
        model.set_train_data(*simulate_data(row_count, 0))
        if is_transport:
            return transport.fit(model, progress=False, **options)
        targets = model.train_targets[:, None]
        baseline = SingleTaskGP(*model.train_inputs, targets, covar_module=model.covar_module)
        return fit_gpytorch_mll(ExactMarginalLogLikelihood(baseline.likelihood, baseline))

    return {"fit": fit_model, "fit from one start": partial(fit_model, starts=1)}


def make_regressor_jobs(is_transport: bool, row_count: int, path: Path, averaging: bool = False) -> Jobs:
    """The regressor without averaging, or scikit-learn's with an ARD Matern kernel and noise."""
    train_x, train_y = (tensor.numpy() for tensor in simulate_data(row_count, 0))
    test_x, test_y = (tensor.numpy() for tensor in simulate_data(row_count, 1))
    if is_transport:
        model = transport.TransportRegressor(averaging=averaging, random_state=0, progress=False)
        transport.save(model.fit(train_x, train_y), path)
        distribution_jobs = {
            "quantiles": lambda: model.predict_distribution(test_x).icdf(LEVELS),
            "cdf": lambda: model.predict_distribution(test_x).cdf(torch.tensor(test_y)),
        }
    else:
        kernels = gaussian_process.kernels
        kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(6), nu=2.5) + kernels.WhiteKernel()
        model = gaussian_process.GaussianProcessRegressor(kernel, normalize_y=True)
        path.write_bytes(pickle.dumps(model.fit(train_x, train_y)))
        distribution_jobs = {
            "quantiles": lambda: stats.norm(*model.predict(test_x, return_std=True)).ppf(LEVELS.numpy()),
            "cdf": lambda: stats.norm(*model.predict(test_x, return_std=True)).cdf(test_y),
        }
    return {
        "fit": lambda: model.fit(train_x, train_y),
        "mean": lambda: model.predict(test_x),
        "deviation": lambda: model.predict(test_x, return_std=True),
        **distribution_jobs,
        "draws": lambda: model.sample_y(test_x, SAMPLE_COUNT),
        "load": lambda: transport.load(path) if is_transport else pickle.loads(path.read_bytes()),
    }


def make_averaged_jobs(is_transport: bool, row_count: int, path: Path) -> Jobs:
    """The default regressor, whose prediction is a mixture."""
    return make_regressor_jobs(is_transport, row_count, path, averaging=True)


def make_botorch_jobs(is_transport: bool, row_count: int, path: Path) -> Jobs:
    """The surrogate, or SingleTaskGP. An acquisition gives values and gradients at 64 candidates."""
    x, y = simulate_data(row_count, 0)
    y = y.unsqueeze(-1)
    test_x, _ = simulate_data(row_count, 1)
    model_class = SingleTaskTransportGP if is_transport else SingleTaskGP

    def fit_model() -> SingleTaskTransportGP | SingleTaskGP:
        model = model_class(x, y)
        return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model

    def load_model() -> object:
        if is_transport:
            return transport.load(path)
        return model_class(x, y).load_state_dict(torch.load(path))

    def make_acquisition_job(function: acquisition.AcquisitionFunction, q: int = 1) -> Job:
        points, _ = simulate_data(64 * q, 2)
        candidates = points.view(64, q, -1).requires_grad_()
        return lambda: torch.autograd.grad(function(candidates).sum(), candidates)

    def make_posterior_job(query: Callable[[Posterior], object]) -> Job:
        return torch.no_grad()(lambda: query(model.posterior(test_x)))

    model = fit_model()
    best_target = y.max()
    fantasy_shape = torch.Size([16])
    if is_transport:
        sampler = get_sampler(model.posterior(test_x[:2]), fantasy_shape)
    else:
        sampler = SobolQMCNormalSampler(fantasy_shape)
    save_model(is_transport, model, path)
    return {
        "fit": fit_model,
        "mean and variance": make_posterior_job(lambda posterior: (posterior.mean, posterior.variance)),
        "quantile": make_posterior_job(lambda posterior: posterior.quantile(LEVELS[1])),
        "draws": make_posterior_job(lambda posterior: posterior.rsample(torch.Size([SAMPLE_COUNT]))),
        "fantasize": torch.no_grad()(
            lambda: model.fantasize(test_x[:2], sampler).posterior(test_x[2:6]).mean
        ),
        "LogEI": make_acquisition_job(acquisition.LogExpectedImprovement(model, best_target)),
        "LogEI from the median": make_acquisition_job(acquisition.LogExpectedImprovement(model, y.median())),
        "UCB": make_acquisition_job(acquisition.UpperConfidenceBound(model, 4.0)),
        "PosteriorMean": make_acquisition_job(acquisition.PosteriorMean(model)),
        "qLogEI": make_acquisition_job(acquisition.qLogExpectedImprovement(model, best_target), q=2),
        "qLogNEI": make_acquisition_job(acquisition.qLogNoisyExpectedImprovement(model, x), q=2),
        "load": load_model,
    }


def make_import_jobs(is_transport: bool, row_count: int, path: Path) -> Jobs:
    """A new interpreter."""
    if is_transport:
        modules = {"core": "gpytorch_transport", "with BoTorch": "gpytorch_transport.bo"}
    else:
        modules = {"core": "gpytorch", "with BoTorch": "botorch"}
    return {
        title: partial(subprocess.run, [sys.executable, "-c", f"import {module}"], check=True)
        for title, module in modules.items()
    }


def measure_time_cells(make_jobs: JobFactory, row_count: int, options: argparse.Namespace) -> Iterator[Cell]:
    with tempfile.TemporaryDirectory() as directory:
        baseline_jobs = make_jobs(False, row_count, Path(directory) / "baseline.pt")
        transport_jobs = make_jobs(True, row_count, Path(directory) / "transport.pt")
        for feature in transport_jobs:
            if feature in options.skip:
                continue
            round_count = 1 if feature.startswith("fit") else options.rounds
            baseline_ms, transport_ms = measure_milliseconds(
                baseline_jobs[feature], transport_jobs[feature], round_count=round_count, round_seconds=0.1
            )
            yield Cell(feature, f"{transport_ms / baseline_ms:8.2f} ({transport_ms:7.1f} ms)", transport_ms)


def measure_megabytes(job: Job) -> float:
    """Measure the peak of torch's allocations in a second run, plus the peak of NumPy's and Python's."""
    job()
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        job()
        _, python_peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    byte_changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    torch_peak = np.cumsum([0, *byte_changes]).max()
    return (torch_peak + python_peak) / 1e6


def measure_memory_cells(
    make_jobs: JobFactory, row_count: int, options: argparse.Namespace
) -> Iterator[Cell]:
    with tempfile.TemporaryDirectory() as directory:
        for feature, job in make_jobs(True, row_count, Path(directory) / "model.pt").items():
            if feature not in options.skip:
                megabytes = measure_megabytes(job)
                yield Cell(feature, f"{megabytes:10.1f}", megabytes)


def main() -> None:
    parts = {
        "import": make_import_jobs,
        "gpytorch": make_gpytorch_jobs,
        "fit": make_fit_jobs,
        "regressor": make_regressor_jobs,
        "averaged": make_averaged_jobs,
        "botorch": make_botorch_jobs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", nargs="+", type=int, default=[60, 600])
    parser.add_argument("--skip", nargs="+", default=[], help="the features to skip, such as fit")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    use_threads()
    measure_cells = measure_memory_cells if options.memory else measure_time_cells
    for part in options.parts:
        row_counts = options.rows[:1] if part == "import" else options.rows
        with warnings.catch_warnings(action="ignore"):
            columns = [list(measure_cells(parts[part], row_count, options)) for row_count in row_counts]
        print(f"\n{part} at {row_counts} rows: {parts[part].__doc__}")
        for cells in zip(*columns, strict=True):
            texts = "".join(cell.text for cell in cells)
            print(f"{cells[0].feature:>22}{texts}{cells[-1].value / cells[0].value:8.1f}", flush=True)


if __name__ == "__main__":
    main()
