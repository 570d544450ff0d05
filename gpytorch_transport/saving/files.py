"""The public functions ``save`` and ``load``, and their in-memory counterparts."""

from collections import Counter
from typing import Any

import torch
from sklearn.base import clone
from torch import Tensor, nn

from .._core import files
from .._core.isolation import LocalGenerator, use_default_device
from .._core.state import restore_on_error
from ..models import AveragedModel
from ..regressor.estimator import TransportRegressor
from .migrations import migrate_records
from .packing import Record, pack_content, unpack_content
from .reader import REBUILD_HINT, LoadError, Reader, get_class_name
from .writer import Writer

#: The version of the file format. Increment it whenever an earlier release could misread a new file.
VERSION = 3

_FILE_KIND = "model saved by gpytorch_transport.save"

Saveable = TransportRegressor | nn.Module


def save(obj: Saveable, path: files.PathLike) -> None:
    """Write a regressor or a model to a file, with its training data.

    The file holds tensors and JSON text, and no code. The write is atomic: if it fails or the process is
    killed, an existing file at ``path`` is unchanged.

    Args:
        obj: A :class:`~gpytorch_transport.TransportRegressor`, fitted or not, or a module such as a model,
            an averaged model or a BoTorch surrogate.
        path: The path of the file. Its directory must exist. An existing file is replaced, and a symbolic
            link is followed.

    Raises:
        TypeError: If ``obj`` is neither a regressor nor a ``torch.nn.Module``.
        OSError: If the directory does not exist, ``path`` is read-only or not a regular file, or the write
            fails.

    Examples:
        >>> import tempfile
        >>> from pathlib import Path
        >>> from gpytorch_transport import TransportRegressor, load, save
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory) / "regressor.pt"
        ...     save(TransportRegressor(random_state=7), path)
        ...     load(path).random_state
        7
    """
    _require_saveable(obj, "obj")
    files.write_archive(serialize(obj), path)


def load(path: files.PathLike, into: Saveable | None = None) -> Any:
    """Read a file that :func:`save` wrote in this or an earlier release. No code from the file is executed.

    Args:
        path: The path of the file.
        into: A model or regressor that was constructed like the saved one, with any training data or none.
            It is required if the saved object contains user-defined classes or functions. For a saved
            :class:`~gpytorch_transport.AveragedModel`, it may also be a model like the one that was averaged.

    Returns:
        ``into``, on its own device, with the saved values and training data. Without ``into``, or if it is
        the model that was averaged, the result is a new object. Without ``into``, that is on the CPU.

    Raises:
        TypeError: If ``into`` is neither a regressor nor a ``torch.nn.Module``.
        OSError: If the file cannot be opened.
        ValueError: If the file is damaged, was not written by :func:`save`, or has a newer format, or if
            ``into`` is required but missing or was constructed differently. ``into`` is then unchanged.

    Examples:
        >>> import tempfile
        >>> from pathlib import Path
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from gpytorch_transport import TransportLikelihood, load, save
        >>> from gpytorch_transport.models import ConstantMeanGP
        >>> x = torch.linspace(0, 3, 8)
        >>> model = ConstantMeanGP(x, x.sin(), TransportLikelihood(), RBFKernel())
        >>> empty_model = ConstantMeanGP(None, None, TransportLikelihood(), RBFKernel())
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory) / "model.pt"
        ...     save(model, path)
        ...     loaded = load(path, into=empty_model)
        >>> loaded is empty_model, torch.equal(loaded.train_targets, model.train_targets)
        (True, True)
    """
    if into is not None:
        _require_saveable(into, "into")
    content = files.read_archive(path, _FILE_KIND)
    try:
        return deserialize(content, into)
    except LoadError as error:
        raise ValueError(f"{path} cannot be loaded. {error}") from None
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, or from a later release. {type(error).__name__}: {error}"
        ) from error


def serialize(obj: Saveable) -> dict[str, Any]:
    """Return the content of a saved file, which consists of tensors, strings and numbers."""
    writer = Writer(obj)
    return {"kind": _FILE_KIND, "version": VERSION} | pack_content(writer.records, writer.tensors)


@torch.inference_mode(False)
def deserialize(content: dict[str, Any], into: Saveable | None = None) -> Any:
    """Invert :func:`serialize`, for this or an earlier format version. See :func:`load` for ``into``."""
    if content["version"] > VERSION:
        raise LoadError(
            f"It has format version {content['version']}, and this release reads up to {VERSION}. "
            "Upgrade gpytorch_transport."
        )
    records, tensors = unpack_content(content)
    migrate_records(records, tensors, content["version"])
    with LocalGenerator(0), use_default_device("cpu"):  # Some constructors sample initial values.
        if into is None:
            return Reader(records, tensors).read_root()
        if isinstance(into, TransportRegressor):
            return _load_into_regressor(records, tensors, into)
        return _load_into_module(records, tensors, into)


def _load_into_regressor(
    records: list[Record], tensors: list[Tensor], into: TransportRegressor
) -> TransportRegressor:
    """Build a new regressor with copies of the user-defined objects in ``into``, and move its state there."""
    saved_class_name = get_class_name(records[0])
    if saved_class_name != type(into).__name__:
        raise LoadError(f"It holds a {saved_class_name}, but into is a {type(into).__name__}.")
    loaded = Reader(records, tensors, Writer(into).unregistered_objects).read_root()
    missing_classes = _count_unregistered_arguments(loaded) - _count_unregistered_arguments(into)
    if missing_classes:
        raise LoadError(f"into has too few instances of the class {min(missing_classes)}. {REBUILD_HINT}")
    into.__dict__ = vars(loaded)
    return into


def _load_into_module(records: list[Record], tensors: list[Tensor], into: nn.Module) -> nn.Module:
    if get_class_name(records[0]) == "AveragedModel" and not isinstance(into, AveragedModel):
        # The model that was averaged only supplies the user-defined objects of a new AveragedModel.
        return Reader(records, tensors, Writer(into).unregistered_objects).read_root()
    device = next(into.parameters(), torch.empty(0)).device
    with restore_on_error(into):
        loaded = Reader(records, tensors).read_root(into)
        return loaded if device.type == "cpu" else loaded.to(device)


def _count_unregistered_arguments(regressor: TransportRegressor) -> Counter[str]:
    """Count, by class name, the objects in the constructor arguments that a file cannot rebuild."""
    return Counter(type(obj).__name__ for obj in Writer(clone(regressor)).unregistered_objects)


def _require_saveable(obj: object, name: str) -> None:
    if not isinstance(obj, Saveable):
        raise TypeError(f"{name} must be a TransportRegressor or a model, but got {type(obj).__name__}.")
