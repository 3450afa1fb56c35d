"""The names of a function's parameters, whether it is written in Python or is native."""

import inspect
import re
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

_Kind = inspect.Parameter
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_BRACKETED = re.compile(r"\([^()]*\)|\[[^][]*\]|\{[^{}]*\}|<[^<>]*>")
# As in `range([start,] stop)`. Such a text does not give a parameter one position.
_OPTIONAL_GROUP = re.compile(r"^\[|\[\s*,|,\s*\]")
# `x: float = 1` from nanobind and pybind11, and `float x=1` from Cython.
_PARAMETER = re.compile(r"(?:[\w .]+ )?(\*{0,2})(\w+)\s*(?::[^=]*)?(?:=\s*(.*))?")


class Parameter(NamedTuple):
    name: str
    kind: int = _Kind.POSITIONAL_OR_KEYWORD
    is_required: bool = False


class Signature:
    """The parameters of a function, or of one of its overloads."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = [*parameters]
        self._by_position = [p for p in self.parameters if p.kind < _Kind.VAR_POSITIONAL]
        named = _Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY
        self._by_keyword = {p.name: p for p in self.parameters if p.kind in named}
        by_kind = {p.kind: p for p in self.parameters}
        self.var_positional = by_kind.get(_Kind.VAR_POSITIONAL)
        self.var_keyword = by_kind.get(_Kind.VAR_KEYWORD)

    def parameter_for(self, key: int | str) -> Parameter | None:
        """The parameter that receives the argument with this position or keyword."""
        if isinstance(key, str):
            return self._by_keyword.get(key, self.var_keyword)
        return self._by_position[key] if key < len(self._by_position) else self.var_positional

    def takes(self, keys: Collection[int | str]) -> bool:
        """Whether it can be called with just these positions and keywords."""
        given = [*map(self.parameter_for, keys)]
        single = [p for p in given if p not in (self.var_positional, self.var_keyword)]
        if None in given or len({*single}) < len(single):
            return False
        return all(p in single for p in self.parameters if p.is_required)


def signatures_of(function: Any) -> list[Signature]:
    """One for each overload, or none if the function does not name its parameters."""
    if any(cls.__module__ == "torch.nn.modules.module" for cls in type(function).__mro__):
        function = function.forward
    try:
        return [Signature(map(_inspected, inspect.signature(function).parameters.values()))]
    except (TypeError, ValueError):
        function = inspect.unwrap(function)
    overloads = [*map(_parsed, _signature_texts(function))]
    is_bound = inspect.ismethod(function) or type(function).__name__ == "nb_bound_method"
    if None in overloads:
        return []
    found = [Signature(each[1:] if is_bound else each) for each in overloads if each is not None]
    # nanobind and pybind11 make up `arg`, `arg0` and so on for a parameter that has no name.
    names = (p.name for signature in found for p in signature.parameters)
    return [] if all(re.fullmatch(r"self|arg\d*", name) for name in names) else found


def _inspected(found: inspect.Parameter) -> Parameter:
    is_variadic = found.kind in (found.VAR_POSITIONAL, found.VAR_KEYWORD)
    is_required = found.default is found.empty and not is_variadic
    return Parameter(found.name, found.kind, is_required)


def _signature_texts(function: Any) -> list[str]:
    """For each overload, what follows the opening parenthesis of its signature."""
    if overloads := getattr(function, "__nb_signature__", None):
        return [text.partition("def ")[2].partition("(")[2] for text, *_ in overloads]
    # pybind11, and Cython with `embedsignature`, begin the docstring with the signature.
    name, doc = re.escape(getattr(function, "__name__", "")), function.__doc__ or ""
    if isinstance(function, types.MethodDescriptorType):  # its docstring may leave out `self`
        return []
    if doc.partition("\n")[2].startswith("Overloaded function."):
        return re.findall(rf"^\d+\. {name}\((.*)", doc, re.MULTILINE)
    return re.findall(rf"^{name}\((.*)", doc.partition("\n\n")[0], re.MULTILINE)


def _parsed(text: str) -> list[Parameter] | None:
    """None if the text is not understood. Its types and defaults need not be valid Python."""
    text, removed = _QUOTED.sub("_", text), 1
    if _OPTIONAL_GROUP.search(text):
        return None
    while removed:  # only the commas between parameters are then left
        text, removed = _BRACKETED.subn("", text)
    text, closed, _ = text.partition(")")
    parameters: list[Parameter] = []
    kind: int = _Kind.POSITIONAL_OR_KEYWORD
    for item in filter(None, map(str.strip, text.split(","))):
        if item == "/":
            parameters = [p._replace(kind=_Kind.POSITIONAL_ONLY) for p in parameters]
        elif item == "*":
            kind = _Kind.KEYWORD_ONLY
        elif not (match := _PARAMETER.fullmatch(item)):
            return None
        elif match[1] == "**":
            parameters.append(Parameter(match[2], _Kind.VAR_KEYWORD))
        elif match[1] == "*":
            parameters.append(Parameter(match[2], _Kind.VAR_POSITIONAL))
            kind = _Kind.KEYWORD_ONLY
        else:
            parameters.append(Parameter(match[2], kind, match[3] is None))
    return parameters if closed else None
