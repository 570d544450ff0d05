"""A Sphinx extension that writes one page in docs/api for each public module.

The names come from the modules' `__all__` lists, and the members of each class from docs/api.toml.
"""

import importlib
import inspect
import pkgutil
import tomllib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from sphinx.application import Sphinx

PACKAGE = "gpytorch_transport"
MEMBERS = tomllib.loads((Path(__file__).parents[1] / "api.toml").read_text(encoding="utf-8"))


def find_exports() -> dict[ModuleType, dict[str, object]]:
    """Find what each public module exports. A top-level export is listed only at the top level."""
    package = importlib.import_module(PACKAGE)
    names = [info.name for info in pkgutil.iter_modules(package.__path__) if not info.name.startswith("_")]
    exports = {}
    seen_ids: set[int] = set()
    for module in [package, *(importlib.import_module(f"{PACKAGE}.{name}") for name in names)]:
        values = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
        new_values = {
            name: value
            for name, value in values.items()
            if not (id(value) in seen_ids or inspect.ismodule(value))
        }
        if new_values:
            exports[module] = new_values
            seen_ids.update(map(id, new_values.values()))
    return exports


def format_class(cls: type, paths: dict[int, str]) -> Iterator[str]:
    """Yield the entry of `cls` with its members, and links to those that it inherits from another entry."""
    members = MEMBERS[cls.__name__]
    yield f".. autoclass:: {cls.__name__}\n   :show-inheritance:"
    if members:
        yield f"   :members: {', '.join(members)}\n   :undoc-members:"
    bases = [base for base in reversed(cls.__mro__[1:]) if id(base) in paths]
    base_paths = {member: paths[id(base)] for base in bases for member in MEMBERS[base.__name__]}
    links = [f":py:obj:`~{base_paths[member]}.{member}`" for member in sorted(base_paths.keys() - members)]
    if links:
        yield f"\n   Inherits {', '.join(links)}."


def format_page(module: ModuleType, values: dict[str, object], paths: dict[int, str]) -> Iterator[str]:
    """Yield a summary table of `values`, and then the entry of each."""
    title = module.__name__.removeprefix(f"{PACKAGE}.")
    yield f"{title}\n{'=' * len(title)}\n\n.. automodule:: {module.__name__}\n"
    yield f"Import these from ``{module.__name__}``.\n\n.. list-table::\n"
    for name, value in values.items():
        summary = (value.__doc__ or "").strip().split("\n\n")[0]
        yield f"   * - :py:obj:`{name}`\n     - {' '.join(summary.split())}"
    for name, value in values.items():
        yield ""
        if inspect.isclass(value):
            yield from format_class(value, paths)
        else:
            yield f".. {'autofunction' if callable(value) else 'autodata'}:: {name}"


def write_pages(app: Sphinx) -> None:
    """Write the pages before Sphinx reads its sources."""
    exports = find_exports()
    paths = {
        id(value): f"{module.__name__}.{name}"
        for module in exports
        for name, value in exports[module].items()
    }
    output_directory = Path(app.srcdir, "api")
    output_directory.mkdir(exist_ok=True)
    for module, values in exports.items():
        text = "\n".join(format_page(module, values, paths))
        (output_directory / f"{module.__name__}.rst").write_text(f"{text}\n", encoding="utf-8")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", write_pages, priority=600)  # After the examples, as this imports BoTorch.
    return {"parallel_read_safe": True}
