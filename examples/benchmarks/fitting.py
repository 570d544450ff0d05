"""Time complete fits of the regressor and of other libraries, alternately on two threads, and print ratios.

Install the other libraries first, with `pip install GPy gpflash`. The sources of the data are listed in
problems.py.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import problems
from speed import IDLE_SECONDS, use_threads

from gpytorch_transport import TransportRegressor

WARMUP_ROW_COUNT = 40


def standardize_columns(values: np.ndarray) -> np.ndarray:
    standard_deviations = values.std(0)
    return (values - values.mean(0)) / np.where(standard_deviations > 0, standard_deviations, 1.0)


def fit_regressor(x: np.ndarray, y: np.ndarray, averaging: bool = True) -> None:
    TransportRegressor(averaging=averaging, random_state=0, progress=False).fit(x, y)


def fit_gpy(x: np.ndarray, y: np.ndarray, preprocess: Callable = standardize_columns) -> None:
    """Fit GPy's warped GP with its default RBF kernel. A kernel that can model a cycle takes longer."""
    with warnings.catch_warnings(action="ignore"):
        import GPy

        np.random.seed(0)
        model = GPy.models.WarpedGP(preprocess(x), preprocess(y)[:, None])
        model.optimize_restarts(12, verbose=False, robust=True)


def fit_gpflash(x: np.ndarray, y: np.ndarray) -> None:
    import gpflash

    inputs = np.ascontiguousarray(standardize_columns(x))
    # A negative sig2_f_val makes gpflash learn the noise variance.
    gpflash.GaussianProcess().fit(inputs, standardize_columns(y), sig2_f_val=-1.0)


TABLE_JOBS = {
    "averaging=False": partial(fit_regressor, averaging=False),
    "default": fit_regressor,
    "gpflash": fit_gpflash,
}
JOBS = {
    "sunspots": {
        "default": fit_regressor,
        "GPy, standardised": fit_gpy,
        "GPy, raw": partial(fit_gpy, preprocess=np.asarray),
    },
    "abalone": TABLE_JOBS,
    "concrete": TABLE_JOBS,
    "meuse": TABLE_JOBS,
}


def measure_seconds(job: Callable, x: np.ndarray, y: np.ndarray) -> float:
    time.sleep(IDLE_SECONDS)
    start_time = time.perf_counter()
    job(x, y)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of CSV files")
    parser.add_argument("--parts", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--splits", type=int, default=5)
    options = parser.parse_args()
    use_threads()
    for name in options.parts:
        jobs = JOBS[name]
        x, y, *_ = problems.load_split(name, 0, options.data)
        for job in jobs.values():
            measure_seconds(job, x[:WARMUP_ROW_COUNT], y[:WARMUP_ROW_COUNT])

        durations: dict[str, list[float]] = {label: [] for label in jobs}
        for seed in range(options.splits):
            x, y, *_ = problems.load_split(name, seed, options.data)
            for label, job in jobs.items():
                durations[label].append(measure_seconds(job, x, y))

        medians = {label: statistics.median(seconds) for label, seconds in durations.items()}
        baseline_seconds = min(medians[label] for label in jobs if label.startswith(("GPy", "gpflash")))
        print(f"\n{name}, {len(y)} rows: median of {options.splits} splits")
        for label, seconds in medians.items():
            ratio = seconds / baseline_seconds
            print(f"{label:>20} {seconds:6.2f} s   {ratio:5.2f} of the fastest peer's time", flush=True)


if __name__ == "__main__":
    main()
