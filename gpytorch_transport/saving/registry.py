"""The fixed registry of the classes that a file may name. A name from a file never causes an import."""

from . import package_schemas, upstream_schemas
from .schema import Schema

# The prefixes of the class names in files, and of the Python modules, that require BoTorch.
_BOTORCH_NAME_PREFIXES = ("bo", "botorch")
_BOTORCH_MODULE_PREFIXES = ("botorch.", "gpytorch_transport.bo.")


class Registry:
    """The schemas by name and by class. BoTorch is imported on the first lookup of a class that needs it.

    Attributes:
        schemas: The schemas that are registered so far, by the name of their class in files.
    """

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}
        self._names_by_class: dict[type, str] = {}
        self._states = upstream_schemas.STATES | package_schemas.STATES
        self._has_botorch = False
        self._register_schemas("", package_schemas.SCHEMAS)
        self._register_schemas("gpytorch.", upstream_schemas.GPYTORCH_SCHEMAS)
        self._register_schemas("torch.", upstream_schemas.TORCH_SCHEMAS)
        self._register_schemas("numpy.", upstream_schemas.NUMPY_SCHEMAS)

    def find_by_name(self, name: str) -> Schema | None:
        """Return the schema of the class with this name in files, or None."""
        if name.partition(".")[0] in _BOTORCH_NAME_PREFIXES:
            self._register_botorch()
        return self.schemas.get(name)

    def find_by_object(self, obj: object) -> tuple[str, Schema | None]:
        """Return the name in files of the class of ``obj``, and its schema or None."""
        cls = type(obj)
        self._register_dependencies(cls)
        name = self._names_by_class.get(cls)
        if name is None:
            return cls.__name__, None
        return name, self.schemas[name]

    def get_state_attributes(self, obj: object) -> dict[str, str]:
        """Return the attribute of ``obj`` for each key of the ``"state"`` in its record."""
        self._register_dependencies(type(obj))
        attributes: dict[str, str] = {}
        for base in type(obj).__mro__:
            attributes |= self._states.get(base, {})
        return attributes

    def _register_schemas(self, prefix: str, schemas: list[Schema]) -> None:
        for schema in schemas:
            self.schemas[prefix + schema.name] = schema
            self._names_by_class[schema.cls] = prefix + schema.name

    def _register_dependencies(self, cls: type) -> None:
        """Register BoTorch's classes if ``cls`` is or derives from one of them or from a class in ``bo``."""
        if cls in self._names_by_class:
            return
        if any(base.__module__.startswith(_BOTORCH_MODULE_PREFIXES) for base in cls.__mro__):
            self._register_botorch()

    def _register_botorch(self) -> None:
        if self._has_botorch:
            return
        from . import bo_schemas

        self._register_schemas("bo.", bo_schemas.PACKAGE_SCHEMAS)
        self._register_schemas("botorch.", bo_schemas.BOTORCH_SCHEMAS)
        self._states = self._states | bo_schemas.STATES
        self._has_botorch = True
