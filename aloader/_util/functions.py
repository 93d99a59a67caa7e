"""What can be told about a function of the user's without running it.

The text is kept with prepared data, so a change to how it is written makes that data look stale.
"""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def source_of(function: Any) -> str:
    """Its source, that of its helpers in the same module, and the constants that they read.

    Comments, docstrings and layout are left out. Without a source file, bytecode stands in for it.
    """
    return "\n".join(_Description().of_callable(function))


class _Description:
    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def of_callable(self, function: Any, owner: Any = None) -> Iterator[str]:
        """``owner`` is the object whose method it is."""
        if id(function) in self._seen:
            return
        self._seen[id(function)] = function
        if isinstance(function, functools.partial):
            yield from self.of_callable(function.func)
            for name, value in (*enumerate(function.args), *function.keywords.items()):
                yield from self._of_value(f"argument {name}", value, set())
        elif isinstance(function, MethodType):
            yield from self.of_callable(function.__func__, function.__self__)
        elif isinstance(function, FunctionType):
            yield from self._of_function(function, owner)
        elif (inner := inspect.getattr_static(function, "__wrapped__", None)) is not None:
            yield from self.of_callable(inner, owner)
        elif isinstance(call := type(function).__call__, FunctionType):
            yield type(function).__qualname__
            yield from self.of_callable(call, function)
        else:
            text = repr(function) if type(function).__module__ == "operator" else None
            yield text or getattr(function, "__qualname__", type(function).__qualname__)

    def _of_function(self, function: FunctionType, owner: Any) -> Iterator[str]:
        code, module = function.__code__, function.__globals__
        steps = [step for part in _nested(code) for step in dis.get_instructions(part)]

        def named(*operations: str) -> set[str]:
            return {step.argval for step in steps if step.opname in operations}

        yield _source(code) or repr([(step.opname, _operand(step)) for step in steps])
        # What the function assigns is its state, and no part of what it does.
        state = named("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
        attributes = named("LOAD_ATTR", "LOAD_METHOD") - state
        arguments = code.co_varnames[: code.co_argcount]
        values = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                values[name] = cell.cell_contents
            except ValueError:  # It isn't assigned yet.
                continue
        for name in named("LOAD_GLOBAL") & module.keys():
            if getattr(module[name], "__module__", None) == module.get("__name__") or (
                not callable(module[name]) or isinstance(module[name], functools.partial)
            ):
                values[name] = module[name]
        if owner is not None:
            values["self"] = owner
        for name in sorted(values.keys() - state):
            yield from self._of_value(name, values[name], attributes, values[name] is owner, owner)

    def _of_value(
        self, name: str, value: Any, attributes: set[str], is_owner: bool = False, owner: Any = None
    ) -> Iterator[str]:
        """Of an object, only those ``attributes`` that the function reads."""
        if _is_constant(value):
            yield f"{name} = {_shown(value)}"
        elif _is_function(value):
            yield from self.of_callable(value, owner)
        elif not inspect.ismodule(value):
            for attribute in sorted(attributes):
                found = inspect.getattr_static(value, attribute, inspect)
                if _is_constant(found):
                    yield f"{name}.{attribute} = {_shown(found)}"
                elif is_owner and _is_function(found):
                    yield from self.of_callable(found, value)


def _is_function(value: Any) -> bool:
    return isinstance(value, (FunctionType, MethodType, functools.partial))


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def _shown(constant: Any) -> str:
    """Text may be a password, so only its digest is kept."""
    if isinstance(constant, tuple):
        return f"({', '.join(map(_shown, constant))})"
    if isinstance(constant, (str, bytes)):
        return f"<text {hashlib.sha256(ascii(constant).encode()).hexdigest()[:16]}>"
    return repr(constant)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _operand(step: dis.Instruction) -> Any:
    """Without addresses, and without the order of a set, which differs between processes."""
    if isinstance(step.argval, frozenset):
        return sorted(map(repr, step.argval))
    return None if isinstance(step.argval, CodeType) else step.argval


def _source(code: CodeType) -> str | None:
    """A lambda is told from the rest of its line by where its instructions lie."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    spans = [
        ((line, column), (last or line, end))
        for line, last, column, end in code.co_positions()
        if line and column is not None and end
    ]
    for node in reversed([*ast.walk(tree)]):  # The innermost first.
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            body = node.body
            start, stop = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            if spans and all(start <= first and last <= stop for first, last in spans):
                return ast.unparse(node)
        elif isinstance(node, _DEFINITIONS) and node.name == code.co_name:  # noqa: SIM102
            if min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno:
                node.body = node.body[ast.get_docstring(node) is not None :]
                return ast.unparse(node)
    return None
