"""Install the package with pip, without network access, and run it. `make installs` runs this file."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from test_package import ROOT, SNIPPETS

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE_OPTIONS = ["--no-deps", "--no-index", "--no-build-isolation"]


def run_git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).splitlines()


def build_wheel(directory):
    """Return a wheel and its source files. It is built from a copy, which has no stale build products."""
    listed_files = run_git("ls-files", "--cached", "--others", "--exclude-standard")
    files = [file for file in listed_files if (ROOT / file).is_file()]
    for file in files:
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, directory / file)
    subprocess.run([*PIP, "wheel", *OFFLINE_OPTIONS, "--wheel-dir", directory, directory], check=True)
    (wheel_path,) = directory.glob("*-py3-none-any.whl")
    return wheel_path, files


def get_git_url(directory):
    """Return the URL of the current commit, and its files."""
    commit = run_git("rev-parse", "HEAD")[0]
    return f"git+{ROOT.as_uri()}@{commit}", run_git("ls-tree", "-r", "--name-only", "HEAD")


def link_requirements(package, directory, linked_names):
    """Link the requirements of `package`, without extras, from the current environment into `directory`."""
    for requirement in map(Requirement, package.requires or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        dependency = distribution(requirement.name)
        assert requirement.specifier.contains(dependency.version, prereleases=True), requirement
        if dependency.name not in linked_names:
            linked_names.add(dependency.name)
            for top_level_name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (directory / top_level_name).exists():
                    (directory / top_level_name).symlink_to(dependency.locate_file(top_level_name))
            link_requirements(dependency, directory, linked_names)


@pytest.mark.parametrize("get_source", [build_wheel, get_git_url])
def test_installation_contains_all_files_and_runs_the_readme(get_source, tmp_path):
    target, files = get_source(tmp_path / "source")
    site_directory = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE_OPTIONS, "--target", site_directory, target], check=True)

    (package,) = Distribution.discover(path=[str(site_directory)])
    installed = {str(file) for file in package.files if file.suffix != ".pyc"}
    assert "gpytorch_transport/py.typed" in installed
    assert {file for file in installed if not Path(file).parts[0].endswith(".dist-info")} == {
        file for file in files if file.startswith("gpytorch_transport/")
    }

    link_requirements(package, site_directory, set())
    imported_path = "sys.modules['gpytorch_transport'].__file__"
    assertion = f"assert 0 < lower.min() and {imported_path}.startswith({str(site_directory)!r})"
    # -S hides the environment's site-packages, including the editable install of the checkout.
    command = [sys.executable, "-S", "-c", f"import sys\n{SNIPPETS['README.md']}\n{assertion}"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site_directory)}, check=True)
