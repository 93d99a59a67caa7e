"""Which modules are the user's own, and which of their names a recipe's code can read.

The search follows the names in code, from function to global to class, and runs none of it.
"""

from __future__ import annotations

import dis
import enum
import functools
import importlib.util
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aloader.wire.openers import Opener, opener_of

# Code that uses one of these may read a module's globals without naming them.
_UNNAMED_READS = frozenset({"getattr", "vars", "globals", "__dict__"})
_MOST_WRAPPERS = 8
_PICKLING = "__new__", "__reduce_ex__", "__reduce__", "__getstate__"
_ENUMS_OWN = "__new__", "_generate_next_value_", "_new_member_"
_CACHED = functools.cached_property


class Place(NamedTuple):
    """Where a setting is kept: in a module, or in the class of that name in it."""

    module: str
    owner: str
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


def is_own(module: Any) -> bool:
    """Whether workers import it, and it is neither standard nor an installed package."""
    if (scope := scope_of(module)) is None:
        return False
    name, path = scope.get("__name__"), scope.get("__file__") or scope.get("__path__")
    package = str(name).partition(".")[0]
    if package in ("aloader", "__main__", "__mp_main__") or package in sys.stdlib_module_names:
        return False
    installed = any(folder in str(path) for folder in ("site-packages", "dist-packages"))
    return path is not None and not installed and sys.modules.get(str(name)) is module


class Imported:
    """All modules as they now are. A reload gives one another spec."""

    def __init__(self) -> None:
        scopes = filter(None, map(scope_of, [*sys.modules.values()]))
        self._specs = [(scope, scope.get("__spec__")) for scope in scopes]

    def any_reloaded(self) -> bool:
        return any(scope.get("__spec__") is not spec for scope, spec in self._specs)


def scope_of(module: Any) -> dict[str, Any] | None:
    """A lazy module stays unloaded. A cffi library only claims to be a module."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else None


def home_of(function: types.FunctionType) -> types.ModuleType | None:
    """The user's module whose globals it has."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if is_own(module) and vars(module) is function.__globals__ else None


def is_outdated(function: types.FunctionType) -> bool:
    """Whether a reload has given its name to another. Those who had imported it still have it."""
    found, name = _namesake(function), function.__code__.co_qualname
    is_other = type(found) is types.FunctionType and found is not function
    return is_other and found.__code__.co_qualname == name


def _namesake(value: type | types.FunctionType) -> Any:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def functions_in(code: Iterable[Any]) -> list[types.FunctionType]:
    """Those of the user's modules, also beneath their decorators."""
    found: dict[types.FunctionType, None] = {}
    for each in code:
        function = each if type(each) is types.FunctionType else None
        if function is None and not isinstance(each, (type, types.ModuleType)):
            function = _beneath(each)
        while function is not None and function not in found:
            found[function], function = None, _beneath(function)
    return [*filter(home_of, found)]


def by_value_if_a_scripts(function: Any) -> Any:
    """``functools.wraps`` gives a script's function a name under which a worker finds another."""
    if type(function) is not types.FunctionType or function.__module__ == "__main__":
        return function
    if function.__globals__.get("__name__") != "__main__":
        return function
    parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
    copy = types.FunctionType(function.__code__, *parts)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def set_on_first_use(kind: type) -> tuple[set[str], set[str]]:
    """Where a user's class may keep what it opens: attributes, and those that it sets items of."""
    users = [
        base
        for base in kind.__mro__
        if base.__module__ == "__main__" or is_own(sys.modules.get(str(base.__module__)))
    ]
    has_other_state = any(vars(base).get("__slots__") for base in kind.__mro__) or any(
        getattr(kind, name, None) is not getattr(object, name, None) for name in _PICKLING
    )
    if has_other_state or not kind.__dictoffset__:
        return set(), set()
    members = [each for base in users for each in vars(base).values()]
    functions = [
        each.fget if type(each) is property else each.func if type(each) is _CACHED else each
        for each in members
    ]
    names = {each.attrname or "" for each in members if type(each) is _CACHED}
    tables = set[str]()
    for function in functions:
        if type(function) is types.FunctionType:
            for opener in _uses(function.__code__).openers:
                names |= opener.reads & opener.attributes
                tables |= opener.tables
    return names, tables


def globals_set_on_first_use(code: types.CodeType) -> set[str]:
    return {name for opener in _uses(code).openers for name in opener.names & opener.reads}


class Search:
    def __init__(self) -> None:
        self.openers: list[Opener] = []
        self.unnamed: set[Place] = set()
        """The places that the code only might read."""
        self.scopes: dict[tuple[str, str], Any] = {}
        """The modules and classes that the code reads from, by the first two parts of a place."""
        self.mentioned: set[str] = set()
        """The names in the code and in its strings, but for Python's special ones."""
        self._names: set[str] = set()
        self._modules: dict[str, types.ModuleType] = {}
        self._seen: dict[int, Any] = {}
        self._found: set[Place] = set()

    def places(self, code: list[Any]) -> Iterator[tuple[Place, Any]]:
        """Each place with its value. The caller adds to ``code`` what each value leads to."""
        while code:
            while code:
                if id(each := code.pop()) not in self._seen:
                    self._seen[id(each)] = each
                    yield from self._new(self._behind(each, code))
            for name, module in sorted(self._modules.items()):
                yield from self._new(_globals(name, vars(module), self._names))
        if self._names & _UNNAMED_READS:
            for name, module in sorted(self._modules.items()):
                for place, value in self._new(_globals(name, vars(module), set(vars(module)))):
                    self.unnamed.add(place)
                    yield place, value
            if code:
                yield from self.places(code)

    @property
    def computes_names(self) -> bool:
        return not self._names.isdisjoint({"hasattr", *_UNNAMED_READS})

    @property
    def functions(self) -> list[types.FunctionType]:
        return functions_in(self._seen.values())

    def _new(self, places: Iterator[tuple[Place, Any]]) -> Iterator[tuple[Place, Any]]:
        for place, value in places:
            if place not in self._found:
                self._found.add(place)
                yield place, value

    def _behind(self, value: Any, code: list[Any]) -> Iterator[tuple[Place, Any]]:
        if isinstance(value, types.ModuleType):
            if is_own(value):
                self._modules[value.__name__] = self.scopes[value.__name__, ""] = value
        elif type(value) is types.CodeType:  # Of a function that travels by value.
            code += self._read(value, None)
        elif type(value) is types.FunctionType:
            if (module := home_of(value)) is not None:
                names, self.scopes[module.__name__, ""] = _uses(value.__code__).names, module
                code += self._read(value.__code__, module.__package__)
                code += [module] if "globals" in names or {"modules", "__name__"} <= names else []
                yield from _globals(module.__name__, vars(module), names)
            if (module := sys.modules.get(value.__module__)) and is_own(module):
                code += filter(None, [_beneath(value)])
                yield from _globals(value.__module__, vars(module), {value.__qualname__})
        elif not isinstance(value, type):
            code += filter(None, [_beneath(value)])
        elif is_own(sys.modules.get(value.__module__)):
            code += value.__bases__
            yield from self._attributes(value, code)

    def _attributes(self, kind: type, code: list[Any]) -> Iterator[tuple[Place, Any]]:
        if _namesake(kind) is not kind:
            code += [each for each in vars(kind).values() if type(each) is types.FunctionType]
            return
        self.scopes[kind.__module__, kind.__qualname__] = kind
        for name, value in list(vars(kind).items()):
            is_method = isinstance(value, (types.FunctionType, staticmethod, classmethod))
            if issubclass(kind, enum.Enum):  # Its members are fixed, and the rest is Enum's own.
                may_be_set = (is_method or type(value) is property) and name not in _ENUMS_OWN
            else:
                may_be_set = is_method or not (name.startswith("__") or name == "_abc_impl")
            if may_be_set:
                yield Place(kind.__module__, kind.__qualname__, name), value

    def _read(self, code: types.CodeType, package: str | None) -> list[types.ModuleType]:
        """The result is the modules that it imports."""
        uses = _uses(code)
        self._names |= uses.names
        self.mentioned |= uses.mentioned
        self.openers += uses.openers
        names = [
            importlib.util.resolve_name(name, package)
            for name in uses.imports
            if not name.startswith(".") or (package and _dots(name) <= package.count(".") + 1)
        ]
        names += [name.partition(".")[0] for name in names]
        return [sys.modules[name] for name in names if is_own(sys.modules.get(name))]


class _Uses(NamedTuple):
    names: frozenset[str]
    mentioned: frozenset[str]
    openers: tuple[Opener, ...]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType) -> _Uses:
    names, imports = set(code.co_names), []
    words = (each for each in (*names, *code.co_consts) if type(each) is str)
    mentioned = {word for word in words if word.isidentifier() and not word.startswith("__")}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    openers = [*filter(None, [opener_of(code, steps)])]
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            imports.append("." * steps[place - 2].argval + step.argval)
    for inner in (_uses(each) for each in code.co_consts if type(each) is types.CodeType):
        names |= inner.names
        mentioned |= inner.mentioned
        openers += inner.openers
        imports += inner.imports
    return _Uses(frozenset(names), frozenset(mentioned), tuple(openers), tuple(imports))


def _beneath(wrapper: Any) -> types.FunctionType | None:
    """The function that a decorator was given."""
    if type(wrapper) is _CACHED and type(wrapper.func) is types.FunctionType:
        return wrapper.func
    for _ in range(_MOST_WRAPPERS):
        if type(wrapper := getattr(wrapper, "__wrapped__", None)) is types.FunctionType:
            return wrapper
    return None


def _dots(name: str) -> int:
    return len(name) - len(name.lstrip("."))


def _globals(module: str, scope: dict[str, Any], names: Any) -> Iterator[tuple[Place, Any]]:
    for name in sorted(names & scope.keys()):
        if name.isidentifier() and not name.startswith("__"):
            yield Place(module, "", name), scope[name]
