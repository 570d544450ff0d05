"""Hooks for sphinx-gallery, which show the image that an example saves to its `--output`."""

import os
from pathlib import Path
from typing import Any

from sphinx_gallery.scrapers import figure_rst


def _get_image_path(gallery: dict[str, Any]) -> Path:
    return Path(gallery["src_dir"], gallery["gallery_dirs"], "saved.png")


def get_arguments(gallery: dict[str, Any], example: dict[str, Any]) -> list[str]:
    return ["--output", os.path.relpath(_get_image_path(gallery), Path(example["src_file"]).parent)]


def scrape_image(block: object, example: dict[str, Any], gallery: dict[str, Any]) -> str:
    if not _get_image_path(gallery).exists():
        return ""
    image_path = _get_image_path(gallery).replace(next(example["image_path_iterator"]))
    return figure_rst([str(image_path)], gallery["src_dir"])
