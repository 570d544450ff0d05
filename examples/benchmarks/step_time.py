"""Time one optimization step, a fit and an acquisition search, for the surrogate and for SingleTaskGP.

The step is that of the regret benchmark, on two threads, with random points of problems in 2 to 6 dimensions.
"""

import argparse
import time
import warnings

import pandas as pd
import torch
from botorch import test_functions
from loops import propose_candidate
from speed import use_threads

FUNCTIONS = [test_functions.SixHumpCamel(), test_functions.Levy(4), test_functions.Hartmann(6)]
MODEL_NAMES = ["upstream", "ours"]


def measure_step_seconds(
    model_name: str,
    acquisition_name: str,
    function: test_functions.SyntheticTestFunction,
    row_count: int,
    seed: int,
    device: str,
) -> float:
    torch.manual_seed(seed)
    lower, upper = function.bounds
    x = lower + (upper - lower) * torch.rand(row_count, function.dim, dtype=lower.dtype)
    y = -function(x).unsqueeze(-1).to(device)
    x = x.to(device)
    bounds = function.bounds.to(device)
    start_time = time.perf_counter()
    propose_candidate(model_name, acquisition_name, x, y, bounds, None).cpu()
    return time.perf_counter() - start_time


def report_step_times(acquisition_name: str, row_count: int, options: argparse.Namespace) -> None:
    records = [
        {
            name: measure_step_seconds(name, acquisition_name, function, row_count, seed, options.device)
            for name in MODEL_NAMES
        }
        for function in FUNCTIONS
        for seed in range(options.seeds)
    ]
    durations = pd.DataFrame(records)
    baseline_seconds, transport_seconds = durations.mean()
    worst_ratio = (durations["ours"] / durations["upstream"]).max()
    print(
        f"{acquisition_name:>7} {row_count:>5} rows: upstream {baseline_seconds:.2f} s, "
        f"ours {transport_seconds:.2f} s, "
        f"ours/upstream {transport_seconds / baseline_seconds:.2f} (worst {worst_ratio:.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[20, 200, 1000])
    parser.add_argument("--rules", nargs="+", default=["qLogEI"], choices=["qLogEI", "LogEI", "UCB", "qUCB"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    use_threads()
    warnings.simplefilter("ignore")
    for acquisition_name in options.rules:
        for model_name in MODEL_NAMES:  # Warm up, because the first step includes lazy imports.
            measure_step_seconds(model_name, acquisition_name, FUNCTIONS[0], 10, 0, options.device)
        for row_count in options.rows:
            report_step_times(acquisition_name, row_count, options)


if __name__ == "__main__":
    main()
