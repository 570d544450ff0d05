"""Measure the held-out accuracy of the default regressor on the paper's series, other series, and tables.

The output has means over splits, with standard errors. The sources of the data are listed in problems.py.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import pandas as pd
import problems
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from runs import Job, add_options, run_jobs
from torch import Tensor

from gpytorch_transport import TransportRegressor, average, metrics

REGRESSOR_OPTIONS: dict[str, dict] = {
    "GP": {"warp": None, "copula": None, "averaging": False},
    "warp": {"copula": None, "averaging": False},
    "warp, copula": {"averaging": False},
    "averaging": {"warp": None},
    "default": {},
}
AVERAGING_OPTIONS: dict[str, dict] = {
    "mode": {"method": "laplace", "members": 1},
    "laplace": {"method": "laplace"},
    "smc": {"method": "smc"},
}

# For each part: its data sets, its models, and its number of splits.
PARTS = {
    "paper": (problems.PAPER_SERIES, ["default"], 100),
    "ablation": (problems.PAPER_SERIES, list(REGRESSOR_OPTIONS), 40),
    "others": (problems.OTHER_SERIES, ["SingleTaskGP", "default"], 20),
    "tables": (problems.TABLES, ["SingleTaskGP", "warp, copula", "default"], 5),
    "methods": ([*problems.PAPER_SERIES, "meuse"], list(AVERAGING_OPTIONS), 10),
}


def predict_with_single_task_gp(train_x: Tensor, train_y: Tensor, test_x: Tensor) -> MultivariateNormal:
    import botorch
    from gpytorch.mlls import ExactMarginalLogLikelihood

    normalize = botorch.models.transforms.Normalize(train_x.shape[-1])
    model = botorch.models.SingleTaskGP(train_x, train_y.unsqueeze(-1), input_transform=normalize)
    botorch.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        posteriors = [model.posterior(chunk, observation_noise=True) for chunk in test_x.split(500)]
        mean = torch.cat([posterior.mean[:, 0] for posterior in posteriors])
        variance = torch.cat([posterior.variance[:, 0] for posterior in posteriors])
    return MultivariateNormal(mean, DiagLinearOperator(variance))


def score_job(job: Job, data_directory: Path) -> dict:
    """Fit one model to one split, and return its time and its test scores."""
    data_name, model_name, seed = job
    train_x, train_y, test_x, test_y = problems.load_split(data_name, seed, data_directory)
    torch.manual_seed(seed)
    noiseless_prediction = None
    start_time = time.perf_counter()
    if model_name == "SingleTaskGP":
        prediction = predict_with_single_task_gp(*map(torch.tensor, (train_x, train_y, test_x)))
    else:
        options = REGRESSOR_OPTIONS.get(model_name, {})
        regressor = TransportRegressor(**options, random_state=seed, progress=False).fit(train_x, train_y)
        if model_name in AVERAGING_OPTIONS:
            start_time = time.perf_counter()  # The time of an averaging method excludes the fit.
            regressor.averaged_ = average(regressor.model_, **AVERAGING_OPTIONS[model_name])
        prediction = regressor.predict_distribution(test_x)
        if data_name in problems.PAPER_SERIES and model_name in REGRESSOR_OPTIONS:
            noiseless_prediction = regressor.predict_distribution(test_x, noise=False)
    row = {"data": data_name, "model": model_name, "seed": seed, "seconds": time.perf_counter() - start_time}

    with torch.no_grad():
        row["log score"] = metrics.log_score(prediction, test_y).item()
        row["coverage"] = metrics.coverage(prediction, test_y).item()
        if data_name not in problems.TABLES:
            row["MAE"] = metrics.mean_absolute_error(prediction, test_y).item()
            row["MSE"] = metrics.mean_squared_error(prediction, test_y).item()
        if noiseless_prediction is not None:  # The paper's sample paths have no noise.
            row["EAE"] = metrics.expected_absolute_error(noiseless_prediction, test_y).item()
            row["ESE"] = metrics.expected_squared_error(noiseless_prediction, test_y).item()
            if model_name == "default":
                row["noisy EAE"] = metrics.expected_absolute_error(prediction, test_y).item()
                row["noisy ESE"] = metrics.expected_squared_error(prediction, test_y).item()
    return row


def summarize_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Format means and standard errors. The gain is the log score minus the first model's on that split."""
    baseline = scores.groupby(["data", "seed"])["log score"].transform("first")
    scores = scores.assign(gain=scores["log score"] - baseline)
    groups = scores.drop(columns="seed").groupby(["data", "model"], sort=False)
    return groups.mean().map("{:.4g}".format) + groups.sem().map(" ± {:.2g}".format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser, "accuracy.jsonl")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--splits", type=int, help="the maximum number of splits")
    options = parser.parse_args()
    for part in options.parts:
        data_names, model_names, split_count = PARTS[part]
        seeds = range(min(split_count, options.splits or split_count))
        jobs = [(data, model, seed) for data in data_names for model in model_names for seed in seeds]
        scores = run_jobs(partial(score_job, data_directory=options.data), jobs, options)
        print(f"\n{part}: {len(seeds)} splits\n{summarize_scores(scores).to_string()}", flush=True)


if __name__ == "__main__":
    main()
