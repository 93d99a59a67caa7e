"""The settings of the user's own modules, on their way to a worker that has imported them afresh.

A setting is a global or a class attribute that the recipe's code can read. The worker takes the
parent's value where its own differs. One that can't be pickled, such as a lock or a connection,
stays the worker's own if it has the like of it. Otherwise the start is refused.
"""

from __future__ import annotations

import argparse
import contextlib
import enum
import functools
import importlib
import io
import marshal
import pathlib
import sys
import types
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

import numpy as np

from aloader._util.attributes import named_attributes, slots_of
from aloader.errors import LoaderError, summary
from aloader.wire import class_shapes, module_code, own_modules
from aloader.wire.digests import Digests
from aloader.wire.own_modules import Place

_MISSING = object()
_DEEPEST = 4
_LACKS = "__dict__"  # This setting lists what a module or a class lacks, and has a class's shape.
_CODE = "__code__"  # This one of a module has its functions' code.
_SPECIAL = {"__call__", "__getattr__", "__getitem__", "__getitems__", "__iter__", "__setstate__"}
_REGISTRY = False, "registry"
_MADE_TO_SHARE = "multiprocessing.sharedctypes"
Path = tuple[tuple[bool, Any], ...]
"""Into a value that can't be pickled whole: whether each step is an item, and its key or name."""


class Setting(NamedTuple):
    place: Place
    path: Path
    value: Any
    """In the parent, the value. On the way, its pickle, or None if it has none."""
    digest: bytes | None
    likeness: tuple[str, ...]
    optional: bool = False
    """Whether the code only might read it, so that it is left out if it can't travel."""
    openers: frozenset[int] = frozenset()
    """The functions, by number, that may set it on first use."""
    parts: frozenset[tuple[bool, Any]] = frozenset()
    """Of one that can't be pickled, the step to each part that it has."""
    codes: Any = ()
    """In the parent, the code that it leads to. On the way, its functions' code, marshalled."""
    lacks: Set[str] = frozenset()
    has: Set[str] | None = None
    """All its names, where the code may read one without naming it."""

    def rules_out(self, name: str) -> bool:
        """Whether the code may read that name of a module or a class, and the program has none."""
        is_extra = self.has is not None and name not in self.has
        return name in self.lacks or (is_extra and not name.startswith("__"))

    @property
    def last_step(self) -> tuple[bool, Any]:
        return self.path[-1] if self.path else (False, self.place.name)

    def __str__(self) -> str:
        steps = (f"[{key!r}]" if is_item else f".{key}" for is_item, key in self.path)
        return f"{self.place}{''.join(steps)}"


def settings_behind(digests: Digests) -> list[Setting]:
    """Those that ``digests.code`` leads to."""
    search = own_modules.Search()
    found = [
        setting
        for place, value in search.places(digests.code)
        for setting in _settings_in(place, (), value, digests)
    ]

    def judged(setting: Setting) -> Setting:
        place, path, opened = setting.place, setting.path, setting.digest is None
        openers = (
            number
            for number, opener in enumerate(search.openers)
            if opener.may_set(place.name, path, opened)
        )
        return setting._replace(optional=place in search.unnamed, openers=frozenset(openers))

    def lacking(module: str, owner: str, scope: Any) -> Setting:
        digests.by_identity.append(spec := vars(scope).get("__spec__"))  # A reload replaces it.
        place, names = Place(module, owner, _LACKS), search.mentioned | _SPECIAL
        names -= (own := set(vars(scope)))
        has = own if search.computes_names else None
        shape = class_shapes.shape_of(scope) if owner else None
        digest = repr((id(spec), shape)).encode()
        return Setting(place, (), shape, digest, (), lacks=names, has=has)

    code = [
        Setting(Place(module, "", _CODE), (), bodies, digests(bodies), ())
        for module, bodies in module_code.bodies_of(search.functions).items()
    ]
    lacks = [lacking(*key, scope) for key, scope in search.scopes.items()]
    return [*map(judged, found), *lacks, *code]


def _settings_in(place: Place, path: Path, value: Any, digests: Digests) -> Iterator[Setting]:
    before = len(digests.code)
    digest = None if isinstance(value, io.IOBase) else digests(value)
    parts, codes = _parts(value) if digest is None else {}, digests.code[before:]
    yield Setting(place, path, value, digest, _likeness(value), parts=frozenset(parts), codes=codes)
    if _dispatches(value):
        yield from _settings_in(place, (*path, _REGISTRY), dict(value.registry), digests)
    if len(path) < _DEEPEST:
        for step, part in parts.items():
            yield from _settings_in(place, (*path, step), part, digests)


def _dispatches(value: Any) -> bool:
    """Whether it is from ``functools.singledispatch``, whose name doesn't bring its registry."""
    is_function = type(value) is types.FunctionType
    return is_function and value.__globals__ is vars(functools) and hasattr(value, "registry")


def _parts(value: Any) -> dict[tuple[bool, Any], Any]:
    """What the user may have set in it. The inside of a library's object is that library's."""
    if isinstance(value, dict):
        return {(True, key): part for key, part in value.items() if _is_key(key)}
    if type(value) in (list, tuple):
        return {(True, index): part for index, part in enumerate(value)}
    is_plain = type(value) in (types.SimpleNamespace, argparse.Namespace)
    if is_plain or own_modules.is_own(sys.modules.get(type(value).__module__)):
        return {(False, name): part for name, part in named_attributes(value).items()}
    return {}


def _is_key(key: Any) -> bool:
    """Whether it finds the same item in a worker."""
    if type(key) in (tuple, frozenset):
        return all(map(_is_key, key))
    if isinstance(kind := type(key) if isinstance(key, enum.Enum) else key, type):
        named = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get(kind.__qualname__)
        return named is kind and kind.__module__ != "__main__"
    if type(key).__module__.startswith(("numpy", "pathlib")):
        return isinstance(key, (np.integer, np.str_, pathlib.PurePath))
    return key is None or type(key) in (str, int, bool, float, bytes)


def _likeness(value: Any) -> tuple[str, ...]:
    kind = type(value)
    if kind is types.FunctionType:
        return "function", value.__code__.co_qualname, str(value.__globals__.get("__name__"))
    name = getattr(value, "name", "") if isinstance(value, io.IOBase) else ""
    return kind.__name__, kind.__module__, name if isinstance(name, str) else ""


def packed(setting: Setting, pickle: Callable[[Any], bytes]) -> Setting:
    value = setting.value
    setting = setting._replace(codes=marshal.dumps(module_code.codes_in(setting.codes)))
    if type(value) is types.FunctionType and (home := own_modules.home_of(value)):
        value = _WholeFunction(value, home)
    try:
        return setting._replace(value=None if setting.digest is None else pickle(value))
    except Exception:
        return setting._replace(value=None)


def adopt(settings: list[Setting], unpickle: Callable[[bytes], Any]) -> None:
    """In a worker. Names that had one object in the parent get one object here."""
    digests, changes, removals, reopened = Digests(), [], [], set[int]()
    bodies: dict[str, module_code.Bodies] = {}
    for setting in settings:  # All are compared first, since one may be a part of another.
        try:
            holder = _holder_of(setting)
        except ImportError:  # Then no code can read it here.
            continue
        own = _part(holder, *setting.last_step)
        if holder is _MISSING or holder is None:
            continue
        if type(own) is functools.cached_property:  # Before Python 3.12 it can't be pickled.
            digests.code.append(own)
        if setting.place.name == _CODE:
            bodies[setting.place.module] = unpickle(setting.value)
        elif setting.place.name == _LACKS:
            if setting.place.owner and isinstance(holder, type):
                class_shapes.impose(unpickle(setting.value), holder)
            removals += [
                (setting, holder, (False, name))
                for name, part in getattr(holder, "__dict__", {}).items()
                # An import adds a module to its package.
                if setting.rules_out(name) and not isinstance(part, types.ModuleType)
            ]
        elif setting.value is not None:
            if own is _MISSING or _differs(own, setting, digests):
                changes.append((setting, holder))
        elif setting.openers and (own is None or own is _MISSING):
            reopened |= setting.openers
        elif not setting.optional and (
            _likeness(own) != setting.likeness or setting.likeness[1] == _MADE_TO_SHARE
        ):
            raise _refusal(setting, f"it is a {setting.likeness[0]} that can't be pickled")
        elif setting.digest is None and _likeness(own) == setting.likeness:
            removals += [
                (setting, own, step)
                for step, part in _parts(own).items()
                if step not in setting.parts and not (setting.optional and digests(part) is None)
            ]
    module_code.restore(bodies, digests.code)
    for setting, own, step in reversed(removals):  # A list's last item first.
        if type(own) is not tuple:
            with contextlib.suppress(LookupError, AttributeError):  # Two names may have led to it.
                _remove(own, *step)
        elif not setting.optional:
            raise _refusal(setting, "it is a tuple that can't be pickled")
    values: dict[int, Any] = {}
    for setting, holder in changes:
        if setting.openers & reopened:
            continue  # It may say that the thing is open already.
        try:
            if id(setting.value) not in values:
                values[id(setting.value)] = unpickle(setting.value)
            _assign(holder, *setting.last_step, values[id(setting.value)])
        except Exception as error:
            if not setting.optional:
                raise _refusal(setting, summary(error)) from error


def _differs(own: Any, setting: Setting, digests: Digests) -> bool:
    before = len(digests.code)
    if digests(own) != setting.digest:
        return True
    return module_code.has_namesakes(digests.code[before:], marshal.loads(setting.codes))


def _remove(holder: Any, is_item: bool, key: Any) -> None:
    if isinstance(holder, type):
        delattr(holder, key)
    elif not is_item and (slot := slots_of(holder).get(key)):
        slot.__delete__(holder)
    else:
        del (holder if is_item else vars(holder))[key]


def _assign(holder: Any, is_item: bool, key: Any, value: Any) -> None:
    if _dispatches(holder):
        for kind, function in value.items():
            holder.register(kind, function)
    elif isinstance(holder, type):
        setattr(holder, key, value)
    elif not is_item and (slot := slots_of(holder).get(key)):
        slot.__set__(holder, value)
    elif type(holder) is list and key == len(holder):
        holder.append(value)
    else:
        (holder if is_item else vars(holder))[key] = value


def _holder_of(setting: Setting) -> Any:
    module, owner, name = setting.place
    steps = [(False, each) for each in (*filter(None, owner.split(".")), name)]
    return functools.reduce(
        lambda holder, step: _part(holder, *step),
        [*steps, *setting.path][:-1],
        importlib.import_module(module),
    )


def _part(holder: Any, is_item: bool, key: Any) -> Any:
    if _dispatches(holder) and (is_item, key) == _REGISTRY:
        return dict(holder.registry)
    if is_item and type(holder) in (list, tuple) and type(key) is int:
        return holder[key] if 0 <= key < len(holder) else _MISSING
    if is_item:
        return holder.get(key, _MISSING) if isinstance(holder, dict) else _MISSING
    return named_attributes(holder).get(key, _MISSING)


def _refusal(setting: Setting, why: str) -> LoaderError:
    return LoaderError(
        f"the program has set {setting}, which can't be sent to the workers: {why}. Create it on "
        "first use, or as its module is imported."
    )


class _WholeFunction:
    """Pickles a module's function with its defaults and closure, which its name wouldn't bring."""

    def __init__(self, function: types.FunctionType, home: types.ModuleType) -> None:
        self._function, self._home = function, home

    def __reduce__(self) -> tuple[Any, ...]:
        function = self._function
        parts = function.__name__, function.__defaults__, function.__closure__
        names = "__kwdefaults__", "__module__", "__qualname__", "__dict__"
        attributes = {name: getattr(function, name) for name in names}
        return _function, (marshal.dumps(function.__code__), self._home, parts, attributes)


def _function(code: bytes, home: Any, parts: Any, attributes: dict[str, Any]) -> Any:
    function = types.FunctionType(marshal.loads(code), vars(home), *parts)
    for name, value in attributes.items():
        setattr(function, name, value)
    return function
