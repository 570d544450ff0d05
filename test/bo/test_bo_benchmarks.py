"""The code of the regret benchmark, run for one optimization step."""

import importlib
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.botorch_settings


@pytest.fixture
def regret_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks")
    monkeypatch.setattr(importlib.import_module("loops"), "STEP_COUNT", 1)
    return importlib.import_module("regret")


def test_every_model_starts_from_the_same_points(regret_module):
    models = ["ours", "upstream", "our-priors", "yeo-johnson", "optuna"]
    regret_histories = [
        regret_module.score_job(("Beale", f"{model} qLogEI", 0), Path())["regrets"] for model in models
    ]
    assert len({first for first, _ in regret_histories}) == 1
    assert all(0 <= last <= first for first, last in regret_histories)


def test_regret_ratios_are_paired_by_seed_and_clamped(regret_module):
    final_regrets = {"ours UCB": [0.0, 1e-2], "upstream UCB": [1e-5, 1e-1]}
    rows = [
        {"data": "Beale", "model": model, "seed": seed, "regrets": [9.0, value]}
        for model, values in final_regrets.items()
        for seed, value in enumerate(values)
    ]
    assert regret_module.summarize_scores(pd.DataFrame(rows)).loc["All", "upstream / ours"] == "10 (10 to 10)"
