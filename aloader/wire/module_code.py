"""The code of the user's functions, for a worker that has imported a file that was since edited.

The worker's functions are changed in place, since decorators and containers already hold them.
"""

from __future__ import annotations

import functools
import inspect
import marshal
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


def identity(function: types.FunctionType) -> tuple[Any, ...]:
    """What tells it from the other functions of its module, here and in a worker alike."""
    code = function.__code__
    # A factory may define one of the same name in each of its branches.
    is_made = "<locals>" in code.co_qualname and "__wrapped__" not in vars(function)
    body = _serialised(code) if is_made and _is_as_written(function) else b""
    return *_key(function), body, own_modules.is_outdated(function)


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
        if "<locals>" in own.co_qualname and _are_in_file(bodies, function):
            return  # It is from another branch of its factory.
        body = _counterpart(function, bodies)
        function.__code__ = body.code
    # Each function that a factory made has defaults of its own, which travel as settings.
    if body.defaults is not None and len(bodies) == 1 and "<" not in own.co_qualname:
        function.__defaults__, function.__kwdefaults__ = body.defaults


def _are_in_file(bodies: list[Body], function: types.FunctionType) -> bool:
    scope = function.__globals__
    written = _nested(_bare(scope["__loader__"].get_code(scope["__name__"])))
    return {_bare(body.code) for body in bodies} <= set(written)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from _nested(each)


def _counterpart(function: types.FunctionType, bodies: list[Body]) -> Body:
    own = function.__code__
    fitting = {
        body.code: body
        for body in bodies
        if body.code.co_freevars == own.co_freevars
        and (
            inspect.getargs(body.code) == inspect.getargs(own)
            or (len(bodies) == 1 and body.defaults is not None)
        )
    }
    if len(fitting) != 1:
        raise edited(function.__globals__["__name__"], own.co_qualname)
    return fitting.popitem()[1]


def edited(module: str, name: str) -> LoaderError:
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


@functools.lru_cache(maxsize=4096)
def _serialised(code: types.CodeType) -> bytes:
    return marshal.dumps(_bare(code), 2)  # Later versions depend on reference counts.


def _bare(code: types.CodeType) -> types.CodeType:
    """Without its lines, which an edit elsewhere in the file moves."""
    constants = (_bare(each) if type(each) is types.CodeType else each for each in code.co_consts)
    code = code.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
    return code.replace(co_consts=tuple(constants))


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS
