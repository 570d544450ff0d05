"""The package as a whole: its import, the manual's code and the benchmarks."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import torch

ROOT = Path(__file__).parents[2]
SNIPPETS = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}

IMPORT_CHECK = """
import sys, gpytorch, linear_operator, torch

def get_state():
    owners = [*vars(gpytorch.settings).values(), *vars(linear_operator.settings).values()]
    classes = [dict(vars(c)) for c in [*owners, torch.distributions.Distribution] if isinstance(c, type)]
    return classes, torch.get_default_dtype(), torch.get_num_threads()

before = get_state()
import gpytorch_transport
assert get_state() == before
assert "sklearn" not in sys.modules
gpytorch_transport.save
assert "botorch" not in sys.modules

import botorch
from gpytorch_transport.solvers.exact.dispatch import build_solver_operator
assert build_solver_operator(gpytorch.kernels.RBFKernel()(torch.rand(4100, 1))).is_tiled
"""


def test_import_changes_no_setting_and_botorch_does_not_change_the_solver():
    subprocess.run([sys.executable, "-c", IMPORT_CHECK], check=True)


@pytest.mark.parametrize("page", SNIPPETS)
def test_manual_code_blocks_run(page):
    torch.set_default_dtype(torch.float32)
    names = {}
    exec(SNIPPETS[page], names)
    if page == "README.md":
        assert (
            (names["lower"] > 0) & (names["lower"] < names["mean"]) & (names["mean"] < names["upper"])
        ).all()


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    quotes = re.findall(r"^\| `(.*?)`", page.split("## Our messages")[1].split("##")[0], re.MULTILINE)
    strings = "\n".join(
        node.value
        for file in (ROOT / "gpytorch_transport").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    assert quotes
    assert [quote for quote in quotes if quote not in strings] == []


def test_citation_and_changelog_match_the_package_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert f"version: {version}" in (ROOT / "CITATION.cff").read_text(encoding="utf-8").splitlines()
    assert f"## {version}" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").splitlines()


def test_speed_benchmark_jobs_run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "benchmarks")
    benchmark = vars(importlib.import_module("speed"))
    for kernel in benchmark["KERNELS"]:
        for ours in (False, True):
            model = benchmark["build_model"](ours, kernel, 20, "cpu")
            benchmark["make_step_job"](model)()
            assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
            assert benchmark["make_prediction_job"](model, "first")()[0].isfinite().all()


def test_accuracy_benchmark_scores_a_split(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples" / "benchmarks")
    benchmark = vars(importlib.import_module("accuracy"))
    rows = [benchmark["score_job"](("t-bill", model, 0), tmp_path) for model in ("GP", "warp")]
    assert all(
        row["MAE"] < row["EAE"] < row["ESE"] ** 0.5 < 3 for row in rows
    )  # The standard deviation of the series is 2.8.
    assert "±" in benchmark["summarize_scores"](pd.DataFrame(rows)).loc["t-bill", "warp"]["gain"]
