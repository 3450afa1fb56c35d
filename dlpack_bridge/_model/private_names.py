"""The private names of a framework that we use. Any of its releases may rename or drop one."""

import operator
import sys
from typing import Any, ClassVar, NoReturn

from dlpack_bridge._loading import load_framework
from dlpack_bridge._model.errors import BridgeError


class PrivateNames:
    """A framework's table: a subclass with a class attribute for each name. It has no instances.

    A `Name` is something to import. A string is an attribute, a keyword or a key, as it is spelled.
    """

    framework: ClassVar[str]
    releases: ClassVar[str]  # those that are known to have the names

    @classmethod
    def read(cls, x: object, attribute: str) -> Any:
        """`getattr`, but its error says which releases have the attribute."""
        try:
            return getattr(x, attribute)
        except AttributeError:
            raise cls._lacking(f"{type(x).__name__}.{attribute}") from None

    @classmethod
    def _lacking(cls, name: str) -> BridgeError:
        version = getattr(sys.modules.get(cls.framework), "__version__", "as installed")
        return BridgeError(
            f"this call needs the private name {name}, which {cls.framework} {version} does not "
            f"have; install {cls.framework} {cls.releases}, or a newer dlpack-bridge"
        )


class Name:
    """An object at "module:attribute". It is looked up on first use, and is `Missing` if gone."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __set_name__(self, table: type[PrivateNames], alias: str) -> None:
        self._alias = alias

    def __get__(self, instance: None, table: type[PrivateNames]) -> Any:
        module, _, attribute = self.path.partition(":")
        try:
            found = operator.attrgetter(attribute)(load_framework(module))
        except (ImportError, AttributeError):
            found = Missing(table, f"{module}.{attribute}")
        setattr(table, self._alias, found)  # so later uses cost no more than a class attribute
        return found


class Missing:
    """Stands for a name that is gone. It is false, so `name or fallback` works; a use raises."""

    def __init__(self, table: type[PrivateNames], name: str) -> None:
        self._table, self._name = table, name

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._table._lacking(self._name)

    __instancecheck__ = __call__
