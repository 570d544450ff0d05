"""The script that each process of test_distributed.py runs."""

import datetime
import os
import sys
from pathlib import Path

import torch
from gpytorch import kernels

from gpytorch_transport import fit, settings
from support.helpers import (
    NeighborModel,
    SparseModel,
    compute_objective,
    compute_value_and_gradients,
    make_positive_data,
    make_warped_t_likelihood,
)

ROW_COUNT = 301


def make_models():
    torch.manual_seed(0)
    x, y = make_positive_data(ROW_COUNT)
    return [
        NeighborModel(x, y, make_warped_t_likelihood(), kernels.MaternKernel(ard_num_dims=2), neighbors=5),
        SparseModel(x, y, make_warped_t_likelihood(), inducing_points=12, learn_inducing_locations=True),
    ]


def compute_results(checkpoint):
    """Return the losses, gradients, fitted parameters and predictions of both models."""
    results = [compute_value_and_gradients(model) for model in make_models()]
    for model in make_models():
        fit(model, starts=2, max_steps=4, checkpoint=checkpoint)
        results += [dict(model.named_parameters()), model(torch.ones(1, 2)).quantile(0.9)]
    return results


def capture_error_message(function):
    try:
        function()
    except RuntimeError as error:
        return str(error)


def fit_with_different_data(rank):
    """Return the error message of a fit in which each process has different targets."""
    model = make_models()[0]
    model.train_targets = model.train_targets + rank
    return capture_error_message(lambda: fit(model))


def evaluate_with_failing_process(rank):
    """Return the error message of a loss evaluation that raises in rank 1 only."""
    model = make_models()[0]
    compute_objective(model)
    if rank == 1:
        model._solver_factory.neighbor_sets.earlier[-1, 0] = 10**6
    try:
        return capture_error_message(lambda: compute_objective(model))
    except IndexError:
        return "IndexError"


def fit_with_exiting_process(rank):
    """Return the error message of a fit during which rank 1 exits."""
    model = make_models()[0]
    original_forward = model.forward

    def forward_or_exit(x):
        if x.shape[-2] == ROW_COUNT and model._solver_factory.neighbor_sets:
            os._exit(0)
        return original_forward(x)

    if rank == 1:
        model.forward = forward_or_exit
    return capture_error_message(lambda: fit(model, starts=2))


def main(output_directory):
    torch.set_default_dtype(torch.float64)
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    rank = torch.distributed.get_rank()
    with settings.distributed():
        outputs = {
            "results": compute_results(output_directory / "checkpoint.pt"),
            "different_data_error": fit_with_different_data(rank),
            "failing_process_error": evaluate_with_failing_process(rank),
        }
        torch.save(outputs, output_directory / f"{rank}.pt")
        (output_directory / "disconnection_error.txt").write_text(fit_with_exiting_process(rank))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
