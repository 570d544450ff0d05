"""Save a regressor or a model to a file, and load it without executing code from the file."""

from .files import load, save

__all__ = ["load", "save"]
