"""Encode objects as records of JSON values that refer to tensors. The manual specifies the format."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gpytorch.priors import Prior
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from .._core import upstream
from . import module_members
from .packing import Record
from .registry import Registry
from .upstream_schemas import FUNCTIONS


class _UnsupportedValueError(TypeError):
    """A value cannot be encoded, because rebuilding it would require the user's code."""


class Writer:
    """Encodes an object and everything that it contains. The constructor does all the work.

    An object is unregistered if its record has no ``"arguments"``, so that loading it requires an instance
    from the user. Either its class has no schema, or it holds a value such as a user-defined function.

    Attributes:
        records: One record for each object. The first is that of ``root``.
        tensors: The tensors to which the records refer. They are not copied.
        unregistered_objects: The unregistered objects that are not inside an unregistered module.
    """

    def __init__(self, root: object) -> None:
        self.records: list[Record] = []
        self.tensors: list[Tensor] = []
        self.unregistered_objects: list[object] = []
        self._registry = Registry()
        self._is_inside_unregistered = False
        # By id, each encoded object or tensor with its reference. Holding it prevents the reuse of its id.
        self._references: dict[int, tuple[object, dict[str, int]]] = {}
        self._encode_object(root)

    def _encode_value(self, value: object) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            return self._encode_tensor(value)
        if type(value) is list:
            return [self._encode_value(item) for item in value]
        if type(value) is tuple:
            return {"tuple": [self._encode_value(item) for item in value]}
        if type(value) is torch.Size:
            return {"size": list(value)}
        if isinstance(value, dict):
            pairs = [(self._encode_value(key), self._encode_value(item)) for key, item in value.items()]
            return {"dict": pairs}
        if isinstance(value, np.ndarray):
            items = self._encode_value(value.ravel().tolist())
            return {"array": items, "dtype": value.dtype.str, "shape": value.shape}
        if isinstance(value, os.PathLike):
            return {"path": os.fspath(value)}
        for name, function in FUNCTIONS.items():
            if value is function:
                return {"function": name}
        if isinstance(value, nn.Module) or self._registry.find_by_object(value)[1] is not None:
            return self._encode_object(value)
        raise _UnsupportedValueError(f"A {type(value).__name__} cannot be saved: {value!r}.")

    def _encode_values(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key: self._encode_value(value) for key, value in values.items()}

    def _encode_supported_values(self, values: dict[str, Any]) -> dict[str, Any]:
        """Encode ``values``, and omit those that cannot be encoded."""
        encoded = {}
        for key, value in values.items():
            with suppress(_UnsupportedValueError):
                encoded[key] = self._encode_value(value)
        return encoded

    def _encode_tensor(self, tensor: Tensor) -> dict[str, int]:
        """Return the reference to ``tensor``, and add it to ``tensors`` if it is new."""
        if id(tensor) not in self._references:
            self._references[id(tensor)] = (tensor, {"tensor": len(self.tensors)})
            self.tensors.append(tensor)
        return self._references[id(tensor)][1]

    def _encode_object(self, obj: object) -> dict[str, int]:
        """Return the reference to ``obj``, and add its record to ``records`` if it is new."""
        if id(obj) not in self._references:
            self._references[id(obj)] = (obj, {"object": len(self.records)})
            record: Record = {}
            self.records.append(record)
            try:
                self._fill_record(record, obj)
            except _UnsupportedValueError:
                del self._references[id(obj)]
                raise
        return self._references[id(obj)][1]

    def _fill_record(self, record: Record, obj: Any) -> None:
        record["class"], schema = self._registry.find_by_object(obj)
        is_module = isinstance(obj, nn.Module)
        arguments = None if schema is None else schema.get_arguments(obj)
        if arguments is not None and not (is_module and _has_prior_on_function(obj)):
            try:
                record["arguments"] = self._encode_values(arguments)
            except _UnsupportedValueError:
                # The user can supply only a module or a regressor. For any other object, the error makes
                # the object that contains it unregistered.
                if not isinstance(obj, nn.Module | BaseEstimator):
                    raise
        state_attributes = self._registry.get_state_attributes(obj)
        state = {key: getattr(obj, name) for key, name in state_attributes.items() if hasattr(obj, name)}
        if "arguments" in record:
            record["state"] = self._encode_values(state)
            # The arguments fully determine a registered prior, and the names of its buffers change between
            # releases of GPyTorch.
            if is_module and not isinstance(obj, Prior):
                record.update(self._encode_module_members(obj))
            return

        if not self._is_inside_unregistered:
            self.unregistered_objects.append(obj)
        if is_module:
            self._fill_unregistered_module(record, obj, arguments, state, state_attributes.values())
        else:
            self._fill_unregistered_estimator(record, obj, state, state_attributes.values())

    def _fill_unregistered_module(
        self,
        record: Record,
        module: nn.Module,
        arguments: dict[str, Any] | None,
        state: dict[str, Any],
        state_attributes: Collection[str],
    ) -> None:
        """Fill the record of an unregistered module. ``arguments`` is None if its class has no schema."""
        was_inside_unregistered = self._is_inside_unregistered
        self._is_inside_unregistered = True
        record.update(self._encode_module_members(module))
        record["state"] = self._encode_supported_values(state)
        if arguments is not None:
            record["settings"] = self._encode_supported_values(arguments)
        else:
            record["attributes"] = self._encode_numeric_attributes(module, state_attributes)
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                record["extra_state"] = self._encode_value(module.get_extra_state())
        self._is_inside_unregistered = was_inside_unregistered

    def _fill_unregistered_estimator(
        self,
        record: Record,
        estimator: BaseEstimator,
        state: dict[str, Any],
        state_attributes: Collection[str],
    ) -> None:
        parameters = estimator.get_params(deep=False)
        encoded_parameters = self._encode_supported_values(parameters)
        numeric_attributes = self._encode_numeric_attributes(estimator, {*parameters, *state_attributes})
        record["attributes"] = encoded_parameters | numeric_attributes
        record["state"] = self._encode_values(state)

    def _encode_module_members(self, module: nn.Module) -> Record:
        parameters = module_members.get_parameters(module)
        return {
            "training": module.training,
            "parameters": self._encode_values(parameters),
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "buffers": self._encode_values(module_members.get_persistent_buffers(module)),
            "modules": self._encode_values(module_members.get_submodules(module)),
            "constraints": self._encode_values(upstream.get_direct_constraints(module)),
            "priors": {
                name: {
                    "prior": self._encode_value(entry.prior),
                    "on": entry.attribute,
                    "settable": bool(entry.setter),
                }
                for name, entry in module_members.get_priors(module).items()
            },
        }

    def _encode_numeric_attributes(self, obj: Any, excluded_names: Collection[str]) -> dict[str, Any]:
        """Encode the numeric attributes that a pickle would keep, since they may depend on the data."""
        backing_names = (f"_{name}" for name in excluded_names)  # An excluded name may be a property.
        excluded = upstream.MODULE_ATTRIBUTES.union(excluded_names, backing_names)
        attributes = obj.__getstate__().items()
        return self._encode_values(
            {name: value for name, value in attributes if name not in excluded and _is_numeric(value)}
        )


def _has_prior_on_function(module: nn.Module) -> bool:
    """Return whether ``module`` has a prior on a user-defined function, as opposed to an attribute."""
    return any(
        entry.attribute is None and name not in module_members.BUILT_IN_PRIOR_NAMES
        for name, entry in module_members.get_priors(module).items()
    )


def _is_numeric(value: object) -> bool:
    """Return whether ``value`` is a number, tensor or numeric array, or a built-in container of those."""
    if type(value) is list or type(value) is tuple:
        return all(map(_is_numeric, value))
    if type(value) is dict:
        return bool(value) and all(type(key) in (int, str) and _is_numeric(value[key]) for key in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor) or type(value) in (bool, int, float)
