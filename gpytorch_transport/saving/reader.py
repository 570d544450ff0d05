"""Build objects from their records, or load the records into objects that the user constructed."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpytorch.priors import Prior
from sklearn.base import clone
from torch import Tensor, nn

from .._core import upstream
from ..likelihoods import TransportLikelihoodBase
from . import module_members
from .module_members import PriorEntry
from .packing import Record
from .registry import Registry
from .schema import Schema
from .upstream_schemas import CLASSES_WITH_DYNAMIC_BUFFERS, FUNCTIONS
from .writer import Writer

REBUILD_HINT = "Construct into in the same way as the saved object."
_UPGRADE_HINT = "A later release may have written it. Upgrade gpytorch_transport."


class LoadError(ValueError):
    """Valid records cannot be loaded. The message is shown to the user, after the path of the file."""


class Reader:
    """Decodes the records of one file.

    In the methods, ``index`` is the index of a record, and ``location`` names its object in error messages,
    as in ``into.covar_module``.

    Args:
        records: The records. The first is that of the saved object.
        tensors: The tensors to which the records refer.
        templates: Objects of the user's. A record without ``"arguments"`` is loaded into a copy of one.
    """

    def __init__(
        self, records: Sequence[Record], tensors: Sequence[Tensor], templates: Sequence[object] = ()
    ) -> None:
        self._records = records
        self._tensors = tensors
        self._templates = templates
        self._registry = Registry()
        self._objects_by_index: dict[int, Any] = {}
        self._parameters_by_tensor_id: dict[int, nn.Parameter] = {}
        # The ids of the user's objects and of the parameters that have received saved values.
        self._loaded_ids: set[int] = set()
        self._template_copy_counts: Counter[str] = Counter()

    def read_root(self, into: nn.Module | None = None) -> Any:
        """Return the object of the first record: a new object, or ``into`` with the saved values."""
        root = self._build_object(0) if into is None else self._load_into(into, 0, "into")
        # Set each state again. The constructor of an owner may have changed it, and a tensor in it may have
        # become a parameter since.
        for index, obj in self._objects_by_index.items():
            record = self._records[index]
            self._set_state(obj, record)
            if isinstance(obj, Prior) and "buffers" in record:
                obj.load_state_dict(obj.state_dict())  # This copies the buffers to its base distribution.
        if into is not None:
            upstream.clear_caches(root)
        return root

    def _decode_value(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._decode_value, value))
        if type(value) is not dict:
            return self._parameters_by_tensor_id.get(id(value), value)
        match value:
            case {"tensor": index}:
                return self._decode_value(self._tensors[index])
            case {"object": index}:
                return self._build_object(index)
            case {"size": items}:
                return torch.Size(items)
            case {"tuple": items}:
                return tuple(self._decode_value(items))
            case {"dict": items}:
                return dict(self._decode_value(items))
            case {"array": items, "dtype": dtype, "shape": shape}:
                return np.array(self._decode_value(items), dtype=dtype).reshape(shape)
            case {"path": text}:
                return Path(text)
            case {"function": name}:
                return FUNCTIONS[name]
        raise LoadError(f"It holds an unknown kind of value, with the keys {list(value)}. {_UPGRADE_HINT}")

    def _decode_values(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key: self._decode_value(value) for key, value in values.items()}

    def _build_object(self, index: int) -> Any:
        """Return the object of a record. On the first call, build it from its schema or from a template."""
        if index in self._objects_by_index:
            return self._objects_by_index[index]
        record = self._records[index]
        class_name = get_class_name(record)
        if "arguments" not in record:
            return self._load_into(self._copy_template(class_name), index, class_name)
        schema = self._registry.find_by_name(record["class"])
        if schema is None:
            raise LoadError(f"It names the unknown class {record['class']!r}. {_UPGRADE_HINT}")
        obj = schema.build_instance(**self._decode_values(record["arguments"]))
        self._objects_by_index[index] = obj
        for name, submodule in self._decode_values(record.get("modules", {})).items():
            if submodule is not upstream.get_submodule_store(obj).get(name):
                setattr(obj, name, submodule)
        self._set_members(obj, record, class_name, is_new=True)
        return obj

    def _copy_template(self, class_name: str) -> Any:
        """Return a copy of the next template of this class."""
        templates = [template for template in self._templates if type(template).__name__ == class_name]
        if not templates:
            raise LoadError(
                f"Its {class_name} requires code that is not stored in the file: a user-defined class, "
                f"function or prior. Construct the model or regressor as before, with its {class_name}, and "
                "call load(path, into=...)."
            )
        # A regressor holds several copies of its arguments. Each has the templates in the same order.
        template = templates[self._template_copy_counts[class_name] % len(templates)]
        self._template_copy_counts[class_name] += 1
        template_copy = clone(template, safe=False)
        if isinstance(template_copy, nn.Module):
            upstream.clear_caches(template_copy)
        return template_copy

    def _load_into(self, obj: Any, index: int, location: str) -> Any:
        """Load a record into the user's ``obj``, which must have been constructed like the saved object.

        Returns:
            The object of the record. That is not ``obj`` if it exists already or is a registered prior.
        """
        if index in self._objects_by_index:
            return self._objects_by_index[index]
        record = self._records[index]
        name, schema = self._registry.find_by_object(obj)
        _require_equal(location, "its class", _strip_library_prefix(name), get_class_name(record))
        if "arguments" in record and isinstance(obj, Prior):  # The arguments fully determine the prior.
            return self._build_object(index)
        if id(obj) in self._loaded_ids:
            raise LoadError(f"{location} is shared with another module, but was not in the saved model.")
        self._objects_by_index[index] = obj
        self._loaded_ids.add(id(obj))
        if "modules" in record:
            self._load_submodules(obj, record, location)
        if schema is not None:
            self._check_settings(obj, schema, record, location)
        if "parameters" in record:
            self._check_parameter_shapes(obj, record, location)
        self._set_members(obj, record, location, is_new=False)
        # Such a record has a registered class, and held a value that could not be saved.
        had_unsupported_value = "arguments" not in record and "attributes" not in record
        if had_unsupported_value and "arguments" in Writer(obj).records[0]:
            raise LoadError(
                f"{location} lacks the user-defined function or distribution of the saved object. "
                f"{REBUILD_HINT}"
            )
        return obj

    def _load_submodules(self, module: nn.Module, record: Record, location: str) -> None:
        submodules = module_members.get_submodules(module)
        _require_equal(location, "its submodules", sorted(submodules), sorted(record["modules"]))
        for name, reference in record["modules"].items():
            loaded = self._load_into(submodules[name], reference["object"], f"{location}.{name}")
            if loaded is not submodules[name]:
                setattr(module, name, loaded)

    def _check_settings(self, obj: object, schema: Schema, record: Record, location: str) -> None:
        """Compare the arguments that loading does not replace, which are all but tensors and modules."""
        saved_arguments = record.get("arguments") or record.get("settings") or {}
        for keyword, value in schema.get_arguments(obj).items():
            if keyword not in saved_arguments:
                continue
            saved_value = saved_arguments[keyword]
            if _is_json_like(value) or isinstance(saved_value, int | float | str | None):
                _require_equal(location, keyword, value, self._decode_value(saved_value))

    def _check_parameter_shapes(self, module: nn.Module, record: Record, location: str) -> None:
        for name, parameter in module_members.get_parameters(module).items():
            saved = self._decode_value(record["parameters"].get(name, parameter))
            if name != "inducing_points":  # Their count may differ, like that of the training rows.
                _require_equal(location, f"the shape of {name}", parameter.shape, saved.shape)

    def _set_members(self, obj: Any, record: Record, location: str, is_new: bool) -> None:
        """Set all of ``record`` except the submodules. ``is_new`` means that a schema built ``obj``."""
        if "parameters" in record:
            vars(obj)["training"] = record["training"]
            self._set_parameters(obj, record, location)
            self._set_buffers(obj, record, location)
            self._set_priors_and_constraints(obj, record, location, is_new)
        self._set_state(obj, record)
        if "extra_state" in record:
            obj.set_extra_state(self._decode_value(record["extra_state"]))

    def _set_state(self, obj: object, record: Record) -> None:
        """Set the ``"attributes"`` and the ``"state"`` of ``record``."""
        for name, value in self._decode_values(record.get("attributes", {})).items():
            if name in upstream.MODULE_ATTRIBUTES:
                continue
            previous = vars(obj).get(name)
            if type(previous) is Tensor and type(value) is Tensor:
                value = value.to(previous.device)  # Module.to does not move an unregistered tensor.
            vars(obj)[name] = value
        state_attributes = self._registry.get_state_attributes(obj) if record["state"] else {}
        for key, value in self._decode_values(record["state"]).items():
            if key not in state_attributes:
                raise LoadError(
                    f"Its {get_class_name(record)} has the unknown state {key!r}. {_UPGRADE_HINT}"
                )
            setattr(obj, state_attributes[key], value)

    def _set_parameters(self, module: nn.Module, record: Record, location: str) -> None:
        existing = module_members.get_parameters(module)
        _require_equal(location, "its parameters", sorted(existing), sorted(record["parameters"]))
        for name, reference in record["parameters"].items():
            value = self._decode_value(reference)
            if id(value) in self._loaded_ids:  # The parameter is shared, and another module has loaded it.
                parameter = value
            else:
                # The user's optimizer may hold the existing parameter, so it is reused unless it has already
                # received the value of another saved parameter.
                parameter = nn.Parameter() if id(existing[name]) in self._loaded_ids else existing[name]
                parameter.grad = None
                parameter.data = value
                parameter.requires_grad_(name not in record["frozen"])
                self._parameters_by_tensor_id[id(value)] = parameter
                self._loaded_ids.add(id(parameter))
            if parameter is not existing[name]:
                setattr(module, name, parameter)

    def _set_buffers(self, module: nn.Module, record: Record, location: str) -> None:
        existing = module_members.get_persistent_buffers(module)
        saved = self._decode_values(record["buffers"])
        if isinstance(module, TransportLikelihoodBase):
            saved.setdefault("usual_range", None)  # Version 1 has no outlier detection.
        has_dynamic_buffers = type(module) in CLASSES_WITH_DYNAMIC_BUFFERS
        if has_dynamic_buffers:
            for name in existing:
                delattr(module, name)
            existing = {}
        for name, value in saved.items():
            if name in existing:
                upstream.get_buffer_store(module)[name] = value
            elif has_dynamic_buffers or "attributes" in record:
                module.register_buffer(name, value)
            else:
                raise LoadError(
                    f"{location} lacks the buffer {name}, which the saved object has. If you registered it, "
                    "register it again and pass the model as into. Otherwise upgrade gpytorch_transport."
                )

    def _set_priors_and_constraints(
        self, module: nn.Module, record: Record, location: str, is_new: bool
    ) -> None:
        def load_member(name: str, reference: dict[str, int]) -> nn.Module:
            index = reference["object"]
            saved = self._records[index]
            existing = upstream.get_submodule_store(module).get(name)
            # The member of a new module is the constructor's default, even if it has the saved class.
            is_from_user = not is_new and type(existing).__name__ == get_class_name(saved)
            if is_from_user and "arguments" not in saved:
                return self._load_into(existing, index, f"{location}.{name}")
            return self._build_object(index)

        existing_priors = module_members.get_priors(module)
        priors = {}
        for name, entry in record["priors"].items():
            prior = load_member(name, entry["prior"])
            if name in existing_priors and existing_priors[name].attribute == entry["on"]:
                priors[name] = existing_priors[name]._replace(prior=prior)
            elif entry["on"] is not None:
                priors[name] = PriorEntry.from_attribute(prior, entry["on"], entry["settable"])
            else:
                raise LoadError(
                    f"{location} lacks the prior {name}, which is on a user-defined function. Register it."
                )
        constraints = {
            name: load_member(name, reference) for name, reference in record["constraints"].items()
        }
        module_members.replace_priors_and_constraints(module, priors, constraints)


def get_class_name(record: Record) -> str:
    """Return the class name of ``record`` without its library prefix.

    A file from before the class was registered has no prefix, and must still match the class.
    """
    return _strip_library_prefix(record["class"])


def _strip_library_prefix(name: str) -> str:
    return name.rpartition(".")[-1]


def _is_json_like(value: object) -> bool:
    """Return whether ``value`` is None, a number or a string, or a list, tuple or dictionary of those."""
    if isinstance(value, dict):
        return all(map(_is_json_like, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_json_like, value))
    return value is None or isinstance(value, int | float | str | np.generic)


def _is_equal(actual: object, saved: object) -> bool:
    """Compare two settings by value. A list equals a tuple with the same items."""
    if isinstance(actual, list | tuple) and isinstance(saved, list | tuple):
        return len(actual) == len(saved) and all(map(_is_equal, actual, saved, strict=True))
    return _is_json_like(actual) and _is_json_like(saved) and actual == saved


def _require_equal(location: str, description: str, actual: object, saved: object) -> None:
    if not _is_equal(actual, saved):
        actual, saved = (list(value) if isinstance(value, tuple) else value for value in (actual, saved))
        raise LoadError(
            f"{location} has {actual!r} as {description}, but the saved object has {saved!r}. {REBUILD_HINT}"
        )
