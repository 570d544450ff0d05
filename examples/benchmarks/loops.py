"""The optimization loop that every model shares, written as a BoTorch user would write it."""

import numpy as np
import optuna
import torch
from botorch import acquisition, fit_gpytorch_mll
from botorch.acquisition.multi_objective.logei import qLogExpectedHypervolumeImprovement
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.exceptions import ModelFittingError
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from objectives import ConstrainedProblem, DiscreteProblem, Problem, TwoObjectiveProblem
from sklearn.preprocessing import power_transform
from torch import Tensor

STEP_COUNT = 40
# Smaller regrets are reported as this value, so a run stops when it reaches it.
MIN_REGRET = 1e-6
RESTART_COUNT = 5
RAW_SAMPLE_COUNT = 256
MONTE_CARLO_SAMPLE_COUNT = 128
UCB_BETA = 4.0


def fit_model(model_name: str, x: Tensor, y: Tensor, bounds: Tensor) -> Model:
    normalize = Normalize(x.shape[-1], bounds=bounds)
    if model_name in ("upstream", "yeo-johnson"):
        model = SingleTaskGP(x, y, input_transform=normalize)
    else:
        from gpytorch_transport.bo import SingleTaskTransportGP, defaults

        if model_name == "ours":
            model = SingleTaskTransportGP(x, y, input_transform=normalize)
        else:
            likelihood = GaussianLikelihood(**defaults.build_noise_arguments(y[:, 0]))
            kernel = defaults.build_kernel(x.shape[-1], torch.Size())
            model = SingleTaskGP(x, y, likelihood=likelihood, covar_module=kernel, input_transform=normalize)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    try:
        fit_gpytorch_mll(mll)
    except ModelFittingError:
        if model_name == "ours":
            raise
        # With very little noise, rounding errors can make every line search fail. A baseline then keeps the
        # parameters that it reached.
        fit_gpytorch_mll(mll, warning_handler=lambda _: True)
    return model


def build_acquisition(
    acquisition_name: str, model: Model, y: Tensor, problem: Problem | DiscreteProblem | None
) -> acquisition.AcquisitionFunction:
    """Build the acquisition function that ``problem`` requires, or else the one that is named."""
    sampler = SobolQMCNormalSampler(torch.Size([MONTE_CARLO_SAMPLE_COUNT]))
    if isinstance(problem, TwoObjectiveProblem):
        reference_point = -problem.function.ref_point
        partitioning = FastNondominatedPartitioning(reference_point, y)
        return qLogExpectedHypervolumeImprovement(model, reference_point, partitioning, sampler)
    if isinstance(problem, ConstrainedProblem):
        is_feasible = (y[:, 1:] <= 0).all(-1)
        best_value = torch.where(is_feasible, y[:, 0], y[:, 0].min()).max()
        objective = LinearMCObjective(torch.eye(y.shape[-1], dtype=y.dtype)[0])
        constraints = [lambda samples, index=index: samples[..., index] for index in range(1, y.shape[-1])]
        return acquisition.qLogExpectedImprovement(
            model, best_value, sampler, objective, constraints=constraints
        )
    minimization = None if problem is None else problem.minimization
    if minimization == "flag":
        return acquisition.LogExpectedImprovement(model, y.min(), maximize=False)
    if minimization == "weight":
        negation = ScalarizedPosteriorTransform(-y.new_ones(1))
        return acquisition.qLogExpectedImprovement(model, -y.min(), sampler, posterior_transform=negation)
    factories = {
        "qLogEI": lambda: acquisition.qLogExpectedImprovement(model, y.max(), sampler),
        "LogEI": lambda: acquisition.LogExpectedImprovement(model, y.max()),
        "UCB": lambda: acquisition.UpperConfidenceBound(model, UCB_BETA),
        "qUCB": lambda: acquisition.qUpperConfidenceBound(model, UCB_BETA, sampler),
    }
    return factories[acquisition_name]()


def propose_candidate(
    model_name: str, acquisition_name: str, x: Tensor, y: Tensor, bounds: Tensor, problem: Problem | None
) -> Tensor:
    """Run one step: fit the model, and optimize the acquisition function."""
    if model_name == "yeo-johnson":  # As in HEBO: scale the losses to unit variance, and fit the power.
        y = -torch.from_numpy(power_transform(np.asarray(-y / y.std())))
    model = fit_model(model_name, x, y, bounds)
    function = build_acquisition(acquisition_name, model, y, problem)
    candidate, _ = optimize_acqf(
        function, bounds, q=1, num_restarts=RESTART_COUNT, raw_samples=RAW_SAMPLE_COUNT
    )
    return candidate.detach()


def run_optimization(
    model_name: str, acquisition_name: str, problem: Problem | DiscreteProblem, seed: int
) -> list[float]:
    """Return the regret after each step. For a discrete problem, return the step count to its optimum."""
    torch.manual_seed(seed)
    noise_generator = torch.Generator().manual_seed(seed)
    x = problem.sample_initial_points(seed)
    y = problem.observe_targets(x, noise_generator)
    initial_count = len(x)
    if isinstance(problem, DiscreteProblem):
        bounds = torch.stack([problem.choices.amin(0), problem.choices.amax(0)])
        while not (x[-1] == problem.best_choice).all():
            model = fit_model(model_name, x, y, bounds)
            function = build_acquisition(acquisition_name, model, y, problem)
            candidate, _ = optimize_acqf_discrete(function, 1, problem.choices, X_avoid=x)
            x = torch.cat([x, candidate])
            y = torch.cat([y, problem.observe_targets(candidate, noise_generator)])
        return [len(x) - initial_count]
    if model_name == "optuna":
        x = run_optuna(problem, x, noise_generator, seed)
    while len(x) < initial_count + STEP_COUNT and problem.compute_regret(x) > MIN_REGRET:
        candidate = propose_candidate(model_name, acquisition_name, x, y, problem.function.bounds, problem)
        x = torch.cat([x, candidate])
        y = torch.cat([y, problem.observe_targets(candidate, noise_generator)])
    return [problem.compute_regret(x[: initial_count + step]) for step in range(STEP_COUNT + 1)]


def run_optuna(
    problem: Problem, initial_points: Tensor, noise_generator: torch.Generator, seed: int
) -> Tensor:
    """Return every point that Optuna's GP sampler evaluates, beginning with ``initial_points``."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=len(initial_points))
    study = optuna.create_study(sampler=sampler, direction="maximize")
    ranges = problem.function.bounds.T.tolist()
    for point in initial_points.tolist():
        study.enqueue_trial({str(column): value for column, value in enumerate(point)})
    points = []

    def evaluate_trial(trial: optuna.Trial) -> float:
        point = [trial.suggest_float(str(column), *bounds) for column, bounds in enumerate(ranges)]
        points.append(point)
        return problem.observe_targets(initial_points.new_tensor([point]), noise_generator).item()

    study.optimize(evaluate_trial, n_trials=len(initial_points) + STEP_COUNT)
    return initial_points.new_tensor(points)
