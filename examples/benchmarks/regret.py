"""Compare the final regret of optimization with each surrogate, from the same initial points.

Each figure is a baseline's regret divided by that of SingleTaskTransportGP ("ours"), as a geometric mean over
seeds with a paired 90% interval. A value above 1 means that the baseline is worse. The loop is in loops.py,
and the problems are in objectives.py. Optuna must be installed.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from loops import MIN_REGRET, run_optimization
from objectives import PROBLEM_SETS
from runs import Job, add_options, run_jobs
from scipy import stats

# For each part: its set of problems, its acquisition function, and its baselines.
PARTS = {
    "qLogEI": ("main", "qLogEI", ["upstream"]),
    "variants": ("variants", "qLogEI", ["upstream"]),
    "LogEI": ("main", "LogEI", ["upstream"]),
    "UCB": ("main", "UCB", ["upstream"]),
    "qUCB": ("main", "qUCB", ["upstream"]),
    "others": ("main", "qLogEI", ["optuna", "yeo-johnson", "our-priors"]),
    "further": ("further", "qLogEI", ["upstream"]),
}


def score_job(job: Job, data_directory: Path) -> dict:
    """Run one optimization. The job's model is a model name and an acquisition name, separated by a space."""
    problem_name, method, seed = job
    model_name, acquisition_name = method.split()
    make_problem = next(
        problems[problem_name] for problems in PROBLEM_SETS.values() if problem_name in problems
    )
    problem = make_problem(data_directory)
    with warnings.catch_warnings(action="ignore"):
        regrets = run_optimization(model_name, acquisition_name, problem, seed)
    return {"data": problem_name, "model": method, "seed": seed, "regrets": regrets}


def format_ratio(log_ratios: pd.Series) -> str:
    """Format the geometric mean of paired ratios, with its 90% interval."""
    half_width = stats.t.ppf(0.95, len(log_ratios) - 1) * log_ratios.sem()
    mean, lower, upper = np.exp(log_ratios.mean() + half_width * np.array([0, -1, 1]))
    return f"{mean:.3g} ({lower:.3g} to {upper:.3g})"


def summarize_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Format the geometric mean of each model's final regret, and its ratio to that of "ours"."""
    scores = scores.assign(log_regret=[np.log(max(regrets[-1], MIN_REGRET)) for regrets in scores["regrets"]])
    log_regrets = scores.pivot_table("log_regret", ["data", "seed"], "model", sort=False)
    overall_means = pd.concat({"All": log_regrets.groupby("seed").mean()}, names=["data"])
    log_regrets = pd.concat([log_regrets, overall_means])
    table = np.exp(log_regrets.groupby("data", sort=False).mean()).map("{:.3g}".format)
    for transport_column in log_regrets.filter(regex="^ours "):
        for baseline_column in log_regrets.columns.drop(transport_column):
            log_ratios = log_regrets[baseline_column] - log_regrets[transport_column]
            table[f"{baseline_column.split()[0]} / ours"] = log_ratios.groupby("data").agg(format_ratio)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser, "regret.jsonl")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", help="run only these models, such as ours or upstream")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for part in options.parts:
        set_name, acquisition_name, baselines = PARTS[part]
        model_names = ["ours", *baselines]
        if options.models:
            model_names = [name for name in model_names if name in options.models]
        jobs = [
            (problem_name, f"{model_name} {acquisition_name}", seed)
            for problem_name in PROBLEM_SETS[set_name]
            for model_name in model_names
            for seed in range(options.seeds)
        ]
        scores = run_jobs(partial(score_job, data_directory=options.data), jobs, options)
        print(f"\n{part}: {options.seeds} seeds\n{summarize_scores(scores).to_string()}", flush=True)


if __name__ == "__main__":
    main()
