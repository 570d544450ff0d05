"""Sphinx's settings. `make docs` builds the site, and needs no network."""

import re
import sys
import tomllib
from pathlib import Path

from sphinx.application import Sphinx
from sphinx_gallery.sorting import ExplicitOrder

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS / "_ext"))

project = "gpytorch_transport"
author = project_copyright = "The gpytorch_transport developers"
release = tomllib.loads((DOCS.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
    "api_pages",
]
myst_heading_anchors = 3
highlight_language = "text"  # Indented blocks hold formulas and commands.

autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
add_module_names = False
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "abort_on_example_error": True,
    "reset_argv": "saved_pictures.get_arguments",
    "image_scrapers": ("saved_pictures.scrape_image",),
    # All run in one process, and importing BoTorch changes GPyTorch's settings, so its examples come last.
    "within_subsection_order": ExplicitOrder(["sunspots.py", "*", "optimisation.py", "ax_client.py"]),
    "download_all_examples": False,
    "notebook_extensions": set(),  # A notebook's own command line would reach the examples' argparse.
    "show_signature": False,
    "write_computation_times": False,
}

html_theme = "furo"
html_title = project
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["site.css"]


def drop_progress_bars(app: Sphinx, page: str, source: list[str]) -> None:
    """Each redrawing of a bar would be a line of an example's output."""
    if page.startswith("gallery/"):
        source[0] = re.sub(r"^ +\w+: +\d+%\|.*\n", "", source[0], flags=re.MULTILINE)


def setup(app: Sphinx) -> None:
    app.connect("source-read", drop_progress_bars)
