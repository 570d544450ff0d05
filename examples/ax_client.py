"""
A study with Ax
===============

Minimize a loss that spans many orders of magnitude, subject to a constraint, with Ax and the surrogate
``SingleTaskTransportGP``. This example needs the ``ax`` extra.
"""

import argparse
import logging
import os

import matplotlib.pyplot as plt
from ax.adapter.registry import Generators
from ax.api.client import Client
from ax.api.configs import RangeParameterConfig
from ax.generation_strategy.generation_strategy import GenerationStep, GenerationStrategy
from ax.generators.torch.botorch_modular.surrogate import ModelConfig, SurrogateSpec
from ax.utils.common.logger import set_ax_logger_levels

from gpytorch_transport.bo import SingleTaskTransportGP

QUICK = os.environ.get("QUICK") == "1"
MAX_COST = 5


def evaluate_metrics(x: float, y: float) -> dict[str, float]:
    """Compute a cost, and Beale's function, which is 0 at (3, 0.5) and over 100,000 in the corners."""
    loss = sum((target - x + x * y**power) ** 2 for power, target in enumerate((1.5, 2.25, 2.625), 1))
    return {"loss": loss, "cost": x + y}


def run_study(trial_count: int, **generator_options: object) -> Client:
    """Run six Sobol trials, and choose the remaining trials with the surrogate."""
    surrogate = SurrogateSpec(model_configs=[ModelConfig(botorch_model_class=SingleTaskTransportGP)])
    steps = [
        GenerationStep(Generators.SOBOL, num_trials=6, generator_kwargs={"seed": 0}),
        GenerationStep(
            Generators.BOTORCH_MODULAR,
            num_trials=-1,
            generator_kwargs={"surrogate_spec": surrogate},
            generator_gen_kwargs={"model_gen_options": generator_options},
        ),
    ]
    client = Client(random_seed=0)
    client.configure_experiment([RangeParameterConfig(name, (-4.5, 4.5), "float") for name in "xy"])
    client.configure_optimization("-loss", outcome_constraints=[f"cost <= {MAX_COST}"])
    client.set_generation_strategy(GenerationStrategy(nodes=steps))
    for _ in range(trial_count):
        for index, point in client.get_next_trials(1).items():
            client.complete_trial(index, evaluate_metrics(**point))
    return client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="ax_client.png")
    options = parser.parse_args()
    set_ax_logger_levels(logging.ERROR)
    client = run_study(trial_count=7 if QUICK else 25)
    best_point = client.get_best_parameterization(use_model_predictions=False)[0]
    print(best_point, evaluate_metrics(**best_point))

    trials = client.summarize()
    losses = trials["loss"]
    is_feasible = trials["cost"] <= MAX_COST
    best_losses = losses.where(is_feasible).cummin().ffill()
    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    axes.semilogy(losses[is_feasible], "o", label="Feasible")
    axes.semilogy(losses[~is_feasible], "x", color="tab:red", label="Infeasible")
    axes.plot(best_losses, drawstyle="steps-post", label="Best so far")
    axes.set(xlabel="Trial", ylabel="Loss", title="Six Sobol points, then the surrogate")
    axes.legend()
    figure.savefig(options.output, dpi=120)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
