"""The problems of the regret benchmark. Each provides initial points, observations and the regret."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
from botorch import test_functions as functions
from botorch.test_functions.synthetic import ConstrainedGramacy
from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning
from botorch.utils.sampling import draw_sobol_samples
from torch import Tensor


@dataclass
class Problem:
    """A function to minimize. By default its observations are negated, and the acquisition maximizes them.

    Attributes:
        function: The test function.
        noise: The standard deviation of the observations.
        minimization: If it is set, the observations keep their sign. With ``"flag"`` the acquisition function
            gets ``maximize=False``, and with ``"weight"`` a posterior transform with a negative weight.
    """

    function: functions.SyntheticTestFunction
    noise: float = 0.0
    minimization: Literal["flag", "weight"] | None = None

    def sample_initial_points(self, seed: int) -> Tensor:
        return draw_sobol_samples(self.function.bounds, 2 * self.function.dim + 2, 1, seed=seed).squeeze(-2)

    def observe_targets(self, x: Tensor, generator: torch.Generator) -> Tensor:
        values = self.function.evaluate_true(x).view(len(x), -1)
        values = values + self.noise * torch.randn(values.shape, generator=generator, dtype=x.dtype)
        return values if self.minimization else -values

    def compute_regret(self, x: Tensor) -> float:
        """Compute the noiseless regret of the best of the points ``x``."""
        return self.function.evaluate_true(x).min().item() - self.function.optimal_value


class ConstrainedProblem(Problem):
    """A problem whose outputs after the first are constraints, which are satisfied where they are <= 0."""

    def observe_targets(self, x: Tensor, generator: torch.Generator) -> Tensor:
        objective = super().observe_targets(x, generator)
        return torch.cat([objective, -self.function.evaluate_slack_true(x)], dim=-1)

    def compute_regret(self, x: Tensor) -> float:
        is_feasible = (self.function.evaluate_slack_true(x) >= 0).all(-1)
        if not is_feasible.any():
            return self.function.worst_feasible_value - self.function.optimal_value
        return super().compute_regret(x[is_feasible])


class TwoObjectiveProblem(Problem):
    def compute_regret(self, x: Tensor) -> float:
        """Compute the maximum hypervolume minus that of the points ``x``."""
        partitioning = DominatedPartitioning(-self.function.ref_point, -self.function.evaluate_true(x))
        return self.function.max_hv - partitioning.compute_hypervolume().item()


class DiscreteProblem:
    """Measured perovskite compositions, whose instability is minimized. Repeated measurements are averaged.

    The file is from Sun et al. 2021 and Liang et al. 2021, in the repository PV-Lab/Benchmarking.
    """

    minimization = None

    def __init__(self, data_directory: Path) -> None:
        measurements = pd.read_csv(data_directory / "bo_perovskite.csv")
        means = measurements.groupby(["cspbi", "fapbi", "mapbi"]).mean()
        table = torch.tensor(means.reset_index().to_numpy(), dtype=torch.float64)
        self.choices = table[:, :-1]
        self.values = -table[:, -1:]
        self.best_choice = self.choices[self.values.argmax()]

    def sample_initial_points(self, seed: int) -> Tensor:
        """Sample eight of the choices, excluding the best."""
        suboptimal_choices = self.choices[(self.choices != self.best_choice).any(-1)]
        permutation = torch.randperm(len(suboptimal_choices), generator=torch.Generator().manual_seed(seed))
        return suboptimal_choices[permutation[:8]]

    def observe_targets(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return self.values[torch.cdist(x, self.choices).argmin(-1)]


# Each factory takes the data directory.
PROBLEM_SETS: dict[str, dict[str, Callable[[Path], Problem | DiscreteProblem]]] = {
    "main": {
        "Branin": lambda _: Problem(functions.Branin()),
        "Beale": lambda _: Problem(functions.Beale()),
        "ThreeHumpCamel": lambda _: Problem(functions.ThreeHumpCamel()),
        "Hartmann 3": lambda _: Problem(functions.Hartmann(3)),
        "Rosenbrock 4": lambda _: Problem(functions.Rosenbrock(4)),
        "Ackley 4": lambda _: Problem(functions.Ackley(4)),
        "Powell 4": lambda _: Problem(functions.Powell(4)),
        "Hartmann 6": lambda _: Problem(functions.Hartmann(6)),
    },
    "variants": {
        "Branin, noise 1": lambda _: Problem(functions.Branin(), noise=1.0),
        "Beale, noise 1": lambda _: Problem(functions.Beale(), noise=1.0),
        "Hartmann 3, noise 0.1": lambda _: Problem(functions.Hartmann(3), noise=0.1),
        "Beale, maximize=False": lambda _: Problem(functions.Beale(), minimization="flag"),
        "Branin, negative weight": lambda _: Problem(functions.Branin(), minimization="weight"),
        "Gramacy, constrained": lambda _: ConstrainedProblem(ConstrainedGramacy()),
        "BraninCurrin": lambda _: TwoObjectiveProblem(functions.BraninCurrin()),
        "Perovskite": DiscreteProblem,
    },
    # The surrogate's defaults were chosen before they were run on any of these problems.
    "further": {
        "SixHumpCamel": lambda _: Problem(functions.SixHumpCamel()),
        "Michalewicz 2": lambda _: Problem(functions.Michalewicz(2)),
        "StyblinskiTang 3": lambda _: Problem(functions.StyblinskiTang(3)),
        "DixonPrice 3": lambda _: Problem(functions.DixonPrice(3)),
        "Levy 4": lambda _: Problem(functions.Levy(4)),
        "Griewank 4": lambda _: Problem(functions.Griewank(4)),
    },
}
