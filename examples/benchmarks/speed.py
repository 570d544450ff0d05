"""Time a Box-Cox Student-t model ("ours") against GPyTorch's ExactGP with Cholesky ("upstream").

Both run the same user code on simulated data, in float64 on two threads, in alternating rounds. To time the
GP of gpflash as well, run `pip install gpflash` and pass --gpflash.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import gpytorch
import torch
from gpytorch import kernels
from gpytorch.models import ExactGP
from threadpoolctl import threadpool_limits
from torch import Tensor

from gpytorch_transport import TransportExactGP, TransportLikelihood
from gpytorch_transport.transports import BoxCox, StudentT

Job = Callable[[], object]

THREAD_COUNT = 2
TEST_POINT_COUNT = 1000
# This pause lets the previous job's threads stop busy-waiting, so that they do not slow the next job.
IDLE_SECONDS = 0.2

# For each name: the number of input columns, and a factory for the kernel.
KERNELS: dict[str, tuple[int, Callable[[], kernels.Kernel]]] = {
    "matern": (6, lambda: kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=6))),
    "rbf": (6, lambda: kernels.ScaleKernel(kernels.RBFKernel())),
    "spectral": (1, lambda: kernels.SpectralMixtureKernel(num_mixtures=2)),
    "sum": (6, lambda: kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=6)) + kernels.MaternKernel(1.5)),
    "product": (
        6,
        lambda: kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=6) * kernels.MaternKernel(1.5)),
    ),
    # The package has no closed form for these two, so autograd differentiates their tiles, as for a user's.
    "rq": (6, lambda: kernels.ScaleKernel(kernels.RQKernel(ard_num_dims=6))),
    "rbf*periodic": (1, lambda: kernels.ScaleKernel(kernels.RBFKernel() * kernels.PeriodicKernel())),
}


class ConstantMeanMixin:
    """The user code that all models in the benchmarks share."""

    def __init__(
        self, x: Tensor, y: Tensor, likelihood: gpytorch.Module, kernel: kernels.Kernel, **options: object
    ) -> None:
        super().__init__(x, y, likelihood, **options)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = kernel

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class BaselineModel(ConstantMeanMixin, ExactGP):
    pass


class ExactModel(ConstantMeanMixin, TransportExactGP):
    pass


def build_model(is_transport: bool, kernel_name: str, row_count: int, device: str) -> ExactGP:
    """Build the transport model or the baseline, on the same simulated data."""
    torch.manual_seed(0)
    column_count, make_kernel = KERNELS[kernel_name]
    x = torch.rand(row_count, column_count, dtype=torch.float64)
    y = torch.exp(torch.sin(3 * x.sum(-1)) + 0.2 * torch.randn_like(x[:, 0]))
    if is_transport:
        model = ExactModel(x, y, TransportLikelihood(warp=BoxCox(), copula=StudentT(df=5.0)), make_kernel())
    else:
        model = BaselineModel(x, y, gpytorch.likelihoods.GaussianLikelihood(), make_kernel())
    return model.double().to(device)


@contextmanager
def use_benchmark_settings(model: ExactGP) -> Iterator[None]:
    """Force Cholesky for the baseline, keep the defaults for a transport model, and synchronize on exit."""
    setting = gpytorch.settings.max_cholesky_size
    with setting(setting.value() if isinstance(model, TransportExactGP) else sys.maxsize):
        yield
    if model.train_targets.is_cuda:
        torch.cuda.synchronize()


def make_step_job(model: ExactGP) -> Job:
    """Make a job that computes the loss and its gradients."""
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def run_step() -> None:
        with use_benchmark_settings(model):
            model.zero_grad()
            loss = -mll(model(*model.train_inputs), model.train_targets)
            loss.backward()

    return run_step


def make_prediction_job(model: ExactGP, mode: str) -> Job:
    """Make a job that predicts. The ``mode`` is "first" (empty caches), "later" or "fast_pred_var"."""
    x = torch.rand(TEST_POINT_COUNT, model.train_inputs[0].shape[-1]).to(model.train_targets)
    model.eval()

    def run_prediction() -> object:
        if mode == "first":
            model.train().eval()
        with (
            use_benchmark_settings(model),
            torch.no_grad(),
            gpytorch.settings.fast_pred_var(mode == "fast_pred_var"),
        ):
            prediction = model.likelihood(model(x))
            interval = prediction.quantile([0.025, 0.975]) if isinstance(model, ExactModel) else None
            return prediction.mean, prediction.variance, interval

    return run_prediction


def make_gpflash_job(model: ExactGP) -> Job:
    """Make a job that computes gpflash's loss and gradients on the data of ``model``."""
    import gpflash

    x = model.train_inputs[0].cpu().numpy()
    y = model.train_targets.cpu().numpy()
    hyperparameters = gpflash.HpVal()
    hyperparameters.hp_gamma_vec = [1.44] * x.shape[1]
    hyperparameters.hp_sig2_k = 0.69
    hyperparameters.hp_sig2_f_val = 0.69
    # The default kernel is an ARD Matern 5/2. A negative sig2_f_val makes gpflash learn the noise variance.
    process = gpflash.GaussianProcess()
    return lambda: process.eval_mll(x, y, hyperparameters, return_mll_gradient=True, sig2_f_val=-1.0)


def measure_milliseconds(*jobs: Job, round_count: int = 3, round_seconds: float = 0.3) -> list[float]:
    """Measure the median time of each job. In each round, it runs once untimed and then repeatedly."""
    durations: list[list[float]] = [[] for _ in jobs]
    for _ in range(round_count):
        for job, job_durations in zip(jobs, durations, strict=True):
            time.sleep(IDLE_SECONDS)
            job()
            deadline = time.perf_counter() + round_seconds
            while (start_time := time.perf_counter()) < deadline:
                job()
                job_durations.append(time.perf_counter() - start_time)
    return [1000 * statistics.median(job_durations) for job_durations in durations]


def use_threads(thread_count: int = THREAD_COUNT) -> None:
    torch.set_num_threads(thread_count)
    threadpool_limits(thread_count)


def get_peak_megabytes() -> float:
    """Get the peak resident set size of this process."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def measure_two_steps(is_transport: bool, row_count: int, device: str) -> tuple[float, float]:
    """Return the peak memory in MB of this process or of its GPU, and the seconds of the second step."""
    use_threads()
    run_step = make_step_job(build_model(is_transport, "matern", row_count, device))
    run_step()
    start_time = time.perf_counter()
    run_step()
    seconds = time.perf_counter() - start_time
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e6, seconds
    return get_peak_megabytes(), seconds


def measure_in_new_process(is_transport: bool, row_count: int, device: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_two_steps, is_transport, row_count, device).result()


def report_memory(options: argparse.Namespace) -> None:
    print("\nPeak memory of a process that takes two steps (matern)")
    baseline_mb, _ = measure_in_new_process(False, 3000, options.device)
    transport_mb, _ = measure_in_new_process(True, 3000, options.device)
    ratio = transport_mb / baseline_mb
    print(
        f"  3000 rows: upstream {baseline_mb:.0f} MB, ours {transport_mb:.0f} MB, ours/upstream {ratio:.2f}"
    )
    large_mb, seconds = measure_in_new_process(True, 10_000, options.device)
    print(f" 10000 rows: ours {large_mb:.0f} MB, {seconds:.1f} s a step", flush=True)


def format_row(label: str, row_count: int, baseline_ms: float, transport_ms: float, ratio: float) -> str:
    return f"{label:>13} {row_count:>6} {baseline_ms:>9.2f} {transport_ms:>9.2f} {ratio:>11.2f}"


def report_steps(options: argparse.Namespace) -> None:
    print("\nOne step: loss and gradients")
    print(f"{'kernel':>13} {'rows':>6} {'upstream ms':>9} {'ours ms':>9} {'upstream/ours':>11}")
    for kernel_name in options.kernels:
        for row_count in options.rows:
            baseline = build_model(False, kernel_name, row_count, options.device)
            model = build_model(True, kernel_name, row_count, options.device)
            jobs = [make_step_job(baseline), make_step_job(model)]
            if options.gpflash and kernel_name == "matern":
                jobs.append(make_gpflash_job(baseline))
            baseline_ms, transport_ms, *gpflash_times = measure_milliseconds(*jobs)
            text = format_row(kernel_name, row_count, baseline_ms, transport_ms, baseline_ms / transport_ms)
            for gpflash_ms in gpflash_times:
                text += f"   gpflash {gpflash_ms:.2f} ms, ours/gpflash {transport_ms / gpflash_ms:.2f}"
            print(text, flush=True)


def report_predictions(options: argparse.Namespace) -> None:
    kernel_name = options.kernels[0]
    print(f"\nMean and variance at {TEST_POINT_COUNT} points; ours also gives a 95% interval ({kernel_name})")
    print(f"{'call':>13} {'rows':>6} {'upstream ms':>9} {'ours ms':>9} {'ours/upstream':>11}")
    for mode in ("first", "later", "fast_pred_var"):
        for row_count in options.rows:
            jobs = [
                make_prediction_job(build_model(is_transport, kernel_name, row_count, options.device), mode)
                for is_transport in (False, True)
            ]
            baseline_ms, transport_ms = measure_milliseconds(*jobs)
            text = format_row(mode, row_count, baseline_ms, transport_ms, transport_ms / baseline_ms)
            print(text, flush=True)


def main() -> None:
    # A new process inherits the recorded peak memory of its parent, so "memory" runs first.
    parts = {"memory": report_memory, "steps": report_steps, "predictions": report_predictions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--rows", nargs="+", type=int, default=[50, 300, 1000, 3000])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gpflash", action="store_true")
    options = parser.parse_args()
    use_threads()
    for name, report_part in parts.items():
        if name in options.parts:
            report_part(options)


if __name__ == "__main__":
    main()
