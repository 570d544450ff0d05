"""Run a benchmark's jobs in single-threaded processes, and store each result so that a run can resume."""

import argparse
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

#: The name of the data, the name of the model, and the seed.
Job = tuple[str, str, int]


def add_options(parser: argparse.ArgumentParser, results_filename: str) -> None:
    parser.add_argument("data", type=Path, help="the directory of CSV files")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument(
        "--results", type=Path, default=Path(results_filename), help="delete this file to rerun every job"
    )


def use_one_thread() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)


def run_jobs(score_job: Callable[[Job], dict], jobs: list[Job], options: argparse.Namespace) -> pd.DataFrame:
    """Return one row of scores for each job. Jobs that are in the file ``options.results`` are not rerun."""
    options.results.touch()
    stored_rows = map(json.loads, options.results.read_text().splitlines())
    rows_by_job = {(row["data"], row["model"], row["seed"]): row for row in stored_rows}
    pending_jobs = [job for job in jobs if job not in rows_by_job]
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(options.processes, context, use_one_thread) as pool,
        options.results.open("a") as file,
    ):
        new_rows = tqdm(pool.map(score_job, pending_jobs), total=len(pending_jobs), leave=False)
        for job, row in zip(pending_jobs, new_rows, strict=True):
            rows_by_job[job] = row
            print(json.dumps(row), file=file, flush=True)
    return pd.DataFrame([rows_by_job[job] for job in jobs])
