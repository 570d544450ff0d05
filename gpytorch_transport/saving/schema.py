"""Describe how the instances of one class are saved and rebuilt."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

#: The dotted path of an attribute, or a function of the object.
Getter = str | Callable[[Any], Any]

#: For a class and its subclasses, the attributes to save that are not arguments, parameters or buffers. The
#: inner dictionary maps each key in files to its attribute. If an attribute is renamed, its key must stay.
States = dict[type, dict[str, str]]


class Schema:
    """The keyword arguments that a file records for one class, and the function that rebuilds an instance.

    That function only has to reproduce the settings. The reader then replaces the submodules, tensors, priors
    and constraints by those in the file, so the function may use placeholders for them.

    Args:
        cls: The class. The schema does not apply to its subclasses.
        *attributes: The arguments whose values are the attributes of the same name.
        factory: Builds an instance from the arguments. The default is ``cls``.
        name: The name of the class in files. The default is ``cls.__name__``. If the class is renamed, this
            name must stay.
        extra_arguments: Returns those arguments of an object whose names depend on the object.
        **getters: The other arguments, each with the getter of its value.

    Attributes:
        build_instance: The function that takes the result of :meth:`get_arguments` as keyword arguments.
    """

    def __init__(
        self,
        cls: type,
        /,
        *attributes: str,
        factory: Callable[..., Any] | None = None,
        name: str | None = None,
        extra_arguments: Callable[[Any], dict[str, Any]] = lambda _: {},
        **getters: Getter,
    ) -> None:
        self.cls = cls
        self.name = name or cls.__name__
        self.build_instance = factory or cls
        self._get_extra_arguments = extra_arguments
        all_getters = {attribute: attribute for attribute in attributes} | getters
        self._getters = {
            keyword: attrgetter(getter) if isinstance(getter, str) else getter
            for keyword, getter in all_getters.items()
        }

    def get_arguments(self, obj: object) -> dict[str, Any]:
        """Return the keyword arguments with which ``build_instance`` rebuilds ``obj``."""
        arguments = {keyword: getter(obj) for keyword, getter in self._getters.items()}
        return arguments | self._get_extra_arguments(obj)


def build_variadic_schema(
    cls: type, keyword: str, get_items: Callable[[Any], Iterable] | None = None
) -> Schema:
    """Build the schema of a class whose constructor takes any number of positional arguments.

    Args:
        cls: The class.
        keyword: The key under which a file records the list of those arguments.
        get_items: Returns them for an object. The default reads the attribute ``keyword``.
    """
    getter = get_items or attrgetter(keyword)
    return Schema(
        cls,
        factory=lambda **arguments: cls(*arguments[keyword]),
        extra_arguments=lambda obj: {keyword: list(getter(obj))},
    )
