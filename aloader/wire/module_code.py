"""The code of the user's functions, for a worker that has imported a file that was since edited.

The worker's functions are changed in place, since decorators and containers already hold them.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from aloader.errors import LoaderError
from aloader.wire import own_modules

_CONSTANTS = (type(None), bool, int, float, str, bytes)


class Body(NamedTuple):
    code: types.CodeType
    defaults: tuple[Any, Any] | None
    """Positional and keyword, if they are constants."""


Bodies = dict[tuple[str, int], list[Body]]
"""Those of one module, by name. A property's getter and setter have the same."""
Codes = tuple[types.CodeType | None, ...]
"""Of the functions that one value leads to, in order."""


def identity(function: types.FunctionType) -> tuple[Any, ...]:
    """What an edit doesn't change. Others of its module may have the same."""
    return *_key(function), own_modules.is_outdated(function)


def codes_in(code: Iterable[Any]) -> Codes:
    functions = own_modules.functions_in(code)
    return tuple(each.__code__ if _is_as_written(each) else None for each in functions)


def has_namesakes(code: Iterable[Any], theirs: Codes) -> bool:
    """In a worker: whether the program has another of the file's functions in the place of one.

    A factory's branches may give theirs one name, and so may a registry's entries.
    """
    return any(
        other and _bare(other) != _bare(function.__code__) and _are_in_file([other], function)
        for function, other in zip(own_modules.functions_in(code), theirs, strict=False)
    )


def bodies_of(functions: Iterable[types.FunctionType]) -> dict[str, Bodies]:
    """By module."""
    found: dict[str, Bodies] = {}
    for function in functions:
        if _is_as_written(function):
            module = function.__globals__["__name__"]
            defaults = function.__defaults__, function.__kwdefaults__
            values = *(defaults[0] or ()), *(defaults[1] or {}).values()
            body = Body(function.__code__, defaults if is_constant(values) else None)
            found.setdefault(module, {}).setdefault(_key(function), []).append(body)
    return found


def restore(bodies: dict[str, Bodies], code: Iterable[Any]) -> None:
    """In a worker, for the functions in ``code`` and those that they wrap."""
    for function in own_modules.functions_in(code):
        if theirs := bodies.get(function.__globals__["__name__"], {}).get(_key(function)):
            _restore(function, theirs)


def _restore(function: types.FunctionType, bodies: list[Body]) -> None:
    own = function.__code__
    body = next((each for each in bodies if _bare(each.code) == _bare(own)), None)
    if body is None:
        if (body := _counterpart(own, bodies)) is None:
            if _are_in_file([each.code for each in bodies], function):
                return  # It is only a namesake, and the setting that holds it is replaced.
            raise _edited(function.__globals__["__name__"], own.co_qualname)
        function.__code__ = body.code
    # Each function that a factory made has defaults of its own, which travel as settings.
    if body.defaults is not None and len(bodies) == 1 and "<" not in own.co_qualname:
        function.__defaults__, function.__kwdefaults__ = body.defaults


def _are_in_file(codes: list[types.CodeType], function: types.FunctionType) -> bool:
    if not _is_as_written(function):
        return False
    scope = function.__globals__
    written = _nested(_bare(scope["__loader__"].get_code(scope["__name__"])))
    return set(map(_bare, codes)) <= set(written)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from _nested(each)


def _counterpart(own: types.CodeType, bodies: list[Body]) -> Body | None:
    fitting = {
        body.code: body
        for body in bodies
        if body.code.co_freevars == own.co_freevars
        and (
            inspect.getargs(body.code) == inspect.getargs(own)
            or (len(bodies) == 1 and body.defaults is not None)
        )
    }
    return fitting.popitem()[1] if len(fitting) == 1 else None


def _edited(module: str, name: str) -> LoaderError:
    return LoaderError(
        f"the file of {module} has been edited since the program imported it, and the workers "
        f"can't be given the program's {name}. Reload the module, or start the program again."
    )


def _key(function: types.FunctionType) -> tuple[str, int]:
    code = function.__code__
    return code.co_qualname, code.co_firstlineno if code.co_name == "<lambda>" else 0


def _is_as_written(function: types.FunctionType) -> bool:
    """False if an import hook may have rewritten it, which a worker may lack."""
    return type(function.__globals__.get("__loader__")) is SourceFileLoader


def _bare(code: types.CodeType) -> types.CodeType:
    """Without its lines, which an edit elsewhere in the file moves."""
    constants = (_bare(each) if type(each) is types.CodeType else each for each in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=tuple(constants))


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS
