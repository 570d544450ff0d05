"""Fit the default regressor to random problems, and report failures and the coverage of 90% intervals.

    python examples/benchmarks/stress.py --fits 1000

The problems vary in shape, scale and distribution. An interval that ends on an atom, such as a censored zero,
contains more probability than its level. Therefore ``coverage`` weights a target on an atom by the fraction
of the atom that lies between the levels 0.05 and 0.95. ``inside`` is the unweighted fraction of targets in
the closed interval. Integer targets are scored against a continuous prediction, without any correction.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import runs
import torch
from scipy import special, stats

from gpytorch_transport import TransportRegressor

TEST_ROW_COUNT = 40
LEVELS = (0.05, 0.95)

# Fits just below 100 rows are the slowest, because they still sample the hyperparameters, so they are rare.
ROW_COUNT_RANGES = [(5, 15), (15, 40), (40, 101), (101, 151)]
RANGE_PROBABILITIES = [0.3, 0.55, 0.04, 0.11]

# Each function computes targets from z, a standardized signal plus noise, and may sample more from rng.
TARGETS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "normal": lambda z, rng: z,
    "offset": lambda z, rng: z + 10 ** rng.uniform(1, 7),
    "lognormal": lambda z, rng: np.exp(rng.uniform(0.3, 1.5) * z),
    "gamma": lambda z, rng: stats.gamma(rng.uniform(0.5, 4)).ppf(special.ndtr(z)),
    "left skew": lambda z, rng: 1 - np.exp(-0.6 * z),
    "heavy tails": lambda z, rng: z + 0.3 * rng.standard_t(rng.uniform(2, 5), len(z)),
    "shares": lambda z, rng: special.expit(rng.uniform(0.5, 2) * z),
    "zeros": lambda z, rng: (z - rng.uniform(-1, 0.5)).clip(0, None) ** rng.uniform(1, 2),
    "capped": lambda z, rng: z.clip(None, rng.uniform(0, 1)),
    "counts": lambda z, rng: rng.poisson(10 ** rng.uniform(0, 1.5) * np.exp(0.5 * z)),
    "ratings": lambda z, rng: (rng.uniform(2.5, 4) + z).round().clip(1, 5),
    "outlier": lambda z, rng: (5 + z) * np.where(np.arange(len(z)) == 0, 1e6, 1),
}


def simulate_problem(target_name: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Simulate 5 to 150 training rows followed by the test rows, with 1 to 6 columns of random scale."""
    rng = np.random.default_rng(seed)
    row_count_range = rng.choice(ROW_COUNT_RANGES, p=RANGE_PROBABILITIES)
    row_count = int(rng.integers(*row_count_range)) + TEST_ROW_COUNT
    column_count = rng.choice([1, 2, 2, 3, 4, 6])
    shape = (row_count, column_count)
    x = rng.normal(size=shape) if rng.random() < 0.5 else rng.uniform(-1.7, 1.7, shape)
    if rng.random() < 0.15:
        x = x.round()

    frequencies = rng.normal(size=(column_count, 8)) * rng.uniform(0.3, 1.5) / np.sqrt(column_count)
    signal = np.cos(x @ frequencies + rng.uniform(0, 2 * np.pi, 8)) @ rng.normal(size=8)
    noise_scale = signal.std() * 10 ** rng.uniform(-1.5, 0.3)
    z = stats.zscore(signal + noise_scale * rng.normal(size=row_count))
    y = TARGETS[target_name](z, rng)
    if target_name not in ("counts", "ratings"):
        y = y * 10 ** rng.uniform(-9, 9)

    x = (x + rng.choice([0, 3, 1e4], column_count)) * 10 ** rng.uniform(-9, 9, column_count)
    if rng.random() < 0.1:
        x = np.column_stack([x, np.ones(row_count)])
    return x, y


def fit_and_score(x: np.ndarray, y: np.ndarray, seed: int) -> dict:
    regressor = TransportRegressor(random_state=seed, progress=False)
    regressor.fit(x[:-TEST_ROW_COUNT], y[:-TEST_ROW_COUNT])
    prediction = regressor.predict_distribution(x[-TEST_ROW_COUNT:])
    test_y = torch.tensor(y[-TEST_ROW_COUNT:])
    lower, upper = prediction.quantile(LEVELS)
    log_densities = prediction.marginal_log_prob(test_y)

    cdf_left_limit = prediction.cdf(test_y.nextafter(test_y - test_y.abs() - 1))
    cdf = prediction.cdf(test_y)
    atom_mass = cdf - cdf_left_limit
    atom_fraction = (cdf.clamp(*LEVELS) - cdf_left_limit.clamp(*LEVELS)) / atom_mass
    is_inside = ((lower <= test_y) & (test_y <= upper)).double()

    # Moments are the slowest statistics, so they are checked on four rows only.
    moments = torch.stack([prediction[:4].mean, prediction[:4].stddev])
    is_finite = moments.isfinite().all() and (upper - lower).isfinite().all() and (lower <= upper).all()
    return {
        "not finite": bool(not is_finite or log_densities.isnan().any() or cdf.isnan().any()),
        "coverage": torch.where(atom_mass > 1e-6, atom_fraction, is_inside).mean().item(),
        "inside": is_inside.mean().item(),
        "impossible": log_densities.isneginf().double().mean().item(),
    }


def score_job(job: runs.Job) -> dict:
    """Fit one problem, and record its scores, its exception and its first warning."""
    target_name, model_name, seed = job
    x, y = simulate_problem(target_name, seed)
    start_time = time.process_time()
    row = {
        "data": target_name,
        "model": model_name,
        "seed": seed,
        "rows": len(y) - TEST_ROW_COUNT,
        "error": "",
    }
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            row |= fit_and_score(x, y.astype(float), seed)
        except Exception as error:
            row["error"] = f"{type(error).__name__}: {error}"
    row["warning"] = str(caught_warnings[0].message) if caught_warnings else ""
    row["seconds"] = time.process_time() - start_time
    return row


def summarize_scores(results: pd.DataFrame) -> pd.DataFrame:
    """Count the failures and average the scores, for each kind of target and for all together."""
    results = results.assign(fits=1, crashed=results["error"] != "", warned=results["warning"] != "")
    totals = dict.fromkeys(["fits", "crashed", "not finite", "warned", "seconds"], "sum")
    means = dict.fromkeys(["coverage", "inside", "impossible"], "mean")
    groups = pd.concat([results, results.assign(data="all")]).groupby("data", sort=False)
    return groups.agg(totals | means).round(3)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fits", type=int, default=1000)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument(
        "--results", type=Path, default=Path("stress.jsonl"), help="delete this file to rerun every job"
    )
    options = parser.parse_args(arguments)
    target_names = list(TARGETS)
    jobs = [(target_names[seed % len(target_names)], "default", seed) for seed in range(options.fits)]
    results = runs.run_jobs(score_job, jobs, options)
    print(summarize_scores(results).to_string())
    for row in results[results["error"] != ""].itertuples():
        print(f"{row.data}, seed {row.seed}: {row.error}")


if __name__ == "__main__":
    main()
