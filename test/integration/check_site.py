"""The built site, and the examples that it ran. `make docs` runs this file after the build."""

import importlib
import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

ROOT = Path(__file__).parents[2]
PACKAGE = "gpytorch_transport"
SITE = ROOT / "build" / "html"


def read_page(page):
    return BeautifulSoup((SITE / page).read_text(encoding="utf-8"), "html.parser")


def get_printed_output(page):
    return "".join(block.get_text() for block in page.select(".sphx-glr-script-out"))


def find_exports():
    """Yield the full name and the value of each name in the `__all__` of a public top-level module."""
    names = [info.name for info in pkgutil.iter_modules([ROOT / PACKAGE]) if not info.name.startswith("_")]
    for module_name in [PACKAGE, *(f"{PACKAGE}.{name}" for name in names)]:
        module = importlib.import_module(module_name)
        yield from (
            (f"{module_name}.{name}", getattr(module, name)) for name in getattr(module, "__all__", ())
        )


def test_api_reference_documents_every_exported_name():
    described = {
        entry["id"]
        for page in (SITE / "api").glob("*.html")
        for entry in read_page(page).select("dt.sig[id]")
        for text in entry.find_next_sibling("dd").find_all("p", recursive=False)
        if not text.get_text().startswith(("Bases:", "Inherits "))
    }
    values = {name: value for name, value in find_exports() if not inspect.ismodule(value)}
    assert "gpytorch_transport.transports.BoxCox" in values
    found = {id(value) for name, value in values.items() if name in described}
    assert [name for name, value in values.items() if id(value) not in found] == []


@pytest.mark.parametrize("name", sorted(file.stem for file in (ROOT / "examples").glob("*.py")))
def test_example_saves_its_plot_without_a_warning(name):
    page = read_page(f"gallery/{name}.html")
    (picture,) = page.select("img.sphx-glr-single-img")
    assert (SITE / "gallery" / picture["src"]).read_bytes().startswith(b"\x89PNG")
    assert "Warning" not in get_printed_output(page)


def test_only_the_unwarped_gp_samples_negative_values_in_the_demo():
    rows = re.findall(
        r"^ *([A-Za-z ]+?)((?: +-?\d+\.\d\d){5})$",
        get_printed_output(read_page("gallery/sunspots.html")),
        re.M,
    )
    errors, lowest = ({name: float(row.split()[column]) for name, row in rows} for column in (0, -1))
    assert lowest.pop("GP") < 0 <= min(lowest.values())
    assert errors["Transport GP"] < 30  # The training mean scores about 33.


def test_pages_load_nothing_from_the_network():
    pages = list(SITE.rglob("*.html"))
    assert SITE / "mathematics.html" in pages
    remote = re.compile(r'<(?:script|link|img)\b[^>]*\b(?:src|href)="(?:https?:)?//')
    assert [page.name for page in pages if remote.search(page.read_text(encoding="utf-8"))] == []


def test_every_public_parameter_is_documented():
    supported_members = tomllib.loads((ROOT / "docs" / "api.toml").read_text(encoding="utf-8"))
    missing = []
    for name, value in find_exports():
        callables = {name: value}
        if inspect.isclass(value):
            callables |= {f"{name}.{key}": getattr(value, key) for key in supported_members[value.__name__]}
        for label, function in callables.items():
            if not callable(function):
                continue
            docstring = inspect.getdoc(function) or ""
            parameters = inspect.signature(function).parameters.keys() - {"self", "args", "kwargs"}
            missing += [(label, key) for key in parameters if not re.search(rf"\b{key}\b[^\n]*:", docstring)]
    assert missing == []
