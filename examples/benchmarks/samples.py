"""Measure the memory of a mixture's joint samples, and the time to reject a request that cannot fit."""

import argparse
import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil
from speed import use_threads

from gpytorch_transport import TransportRegressor

SAMPLE_COUNT = 200
POLL_SECONDS = 0.001


def measure_memory(job: Callable[[], object]) -> tuple[float, float]:
    """Run ``job``, and return the peak growth of the resident set in GB and the duration in seconds."""
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    worker = threading.Thread(target=job)
    start_time = time.perf_counter()
    worker.start()
    while worker.is_alive():
        sizes.append(process.memory_info().rss)
        time.sleep(POLL_SECONDS)
    return (max(sizes) - sizes[0]) / 1e9, time.perf_counter() - start_time


def time_rejection(job: Callable[[], object]) -> float:
    """Measure the seconds until ``job`` raises ``MemoryError``."""
    start_time = time.perf_counter()
    try:
        job()
    except MemoryError:
        return time.perf_counter() - start_time
    raise RuntimeError("The request did not raise MemoryError. Increase --rejected-points.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--points", type=int, default=1500)
    parser.add_argument("--rejected-points", type=int, default=50_000)
    options = parser.parse_args()
    use_threads(2)
    rng = np.random.default_rng(0)
    X = rng.random((options.rows, 2))
    y = np.exp(np.sin(4 * X[:, 0]) + 0.3 * rng.normal(size=options.rows))
    regressor = TransportRegressor(random_state=0).fit(X, y)

    points = rng.random((options.points, 2))
    gigabytes, seconds = measure_memory(partial(regressor.sample_y, points, SAMPLE_COUNT))
    print(f"{SAMPLE_COUNT} samples at {len(points):,} points: {gigabytes:.2f} GB, {seconds:.1f} s")
    points = rng.random((options.rejected_points, 2))
    rejected_jobs = {
        "sample_y": partial(regressor.sample_y, points),
        "return_cov": partial(regressor.predict, points, return_cov=True),
    }
    for name, job in rejected_jobs.items():
        print(f"MemoryError from {name} at {len(points):,} points: {time_rejection(job):.3f} s")


if __name__ == "__main__":
    main()
