"""Fingerprinting a grader that is a Python object: its code and every value that it uses, as they are at launch.

A run is bound to these digests, which means that it cannot be resumed if they change.
"""

import argparse
import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from vouchrl.core.errors import InputError, nearest
from vouchrl.core.python_secrets import scrubbed_source, secrets_in
from vouchrl.core.secrets import BLANK, is_secret, remember, scrubber
from vouchrl.grading.definitions import STATE_ATTRIBUTE, code_objects
from vouchrl.grading.source_code import late_imports, library_folders, source_of

T = TypeVar("T")

_PLACE = re.compile(r"[a-zA-Z][\w+.-]*://\S*|(~|\.{0,2})/[^\n*?\[\\]*")
_PLACE_NAME = re.compile(r"(url|uri|endpoint|host|server|replica|address|base|path|dir|folder|file|root)s?$", re.I)
_FIXED_GETATTR = re.compile(r"\bgetattr\([\w.\[\]-]+, '\w+'[,)]")
_ANY_ATTRIBUTE = {"__dict__", "asdict", "astuple", "getattr", "model_dump", "vars"}
_CONSTRUCTORS = ("__init__", "__post_init__")  # their effect on an instance is captured by its attributes
_DEEPEST = 100
_LONGEST_NAME = 100
_A_PLACE = "a path or URL"


def stateful(*names: str) -> Callable[[T], T]:
    """A decorator that names a grader's own state, such as a cache, which may differ when a run is resumed.

    Each name is that of a global, a closure's variable, a default argument or an attribute. It decorates a function or
    a class, and `stateful("cache")(grader)` marks an object.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError('stateful takes the names of a grader\'s state, as in @vouchrl.stateful("CACHE")')

    def mark(grader: T) -> T:
        owner = getattr(grader, "__func__", grader)
        setattr(owner, STATE_ATTRIBUTE, (*getattr(owner, STATE_ATTRIBUTE, ()), *names))
        return grader

    return mark


@dataclasses.dataclass(frozen=True)
class Binding:
    digests: dict[str, str]
    """The digest of each value, by its name. The grader itself has the empty name."""
    state: frozenset[str]
    """The names that were given to `stateful`. They have no digest."""
    has_secrets: bool
    opaque: list[Any]
    """The objects of libraries that it uses, such as clients and random generators. Only their types are bound."""


def is_state(name: str, state: Collection[str]) -> bool:
    """Whether the value `name`, such as `judge.cache`, is one of `state` or belongs to one."""
    return any(f".{one}." in f".{name}." for one in state)


def bind(grader: Any) -> Binding:
    """Fingerprint `grader`.

    Only attributes that its code names are included, so the walk repeats until it finds no new names.
    """
    scrub = functools.cache(scrubber(()))
    walk = _Walk(grader, set(), set(), scrub)
    while (again := _Walk(grader, walk.names, walk.state, scrub)).found != walk.found:
        walk = again
    for name in sorted(again.state - again.met - again.names):
        raise InputError(f"stateful names {name!r}, which the grader does not use{nearest(name, again.met)}")
    digests = {name: _digest(*parts) for name, parts in again.parts.items()}
    return Binding(digests, frozenset(again.state), again.has_secrets, again.opaque)


def _digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class _Walk:
    """One pass over everything that a grader can reach.

    It follows the user's code, and records library code by name.
    """

    def __init__(self, grader: Any, names: set[str], state: set[str], scrub: Callable[[str], str]) -> None:
        self.names, self.state = set(names), set(state)
        """Every attribute name that the code mentions, and the names that it declares with `stateful`."""
        self.parts = collections.defaultdict[str, list[str]](list)
        self.met: set[str] = set()
        self.has_secrets, self.opaque = False, list[Any]()
        self._expanded: dict[int, tuple[Any, str]] = {}
        """Each object and function that has been walked, with where it was first met."""
        self._counts = collections.Counter[str]()
        self._entered: dict[tuple[str, int], Any] = {}
        self._open: set[int] = set()
        self._scrub = scrub
        inner = grader
        while isinstance(inner, functools.partial):
            inner = inner.func
        self._home = getattr(inner, "__module__", None)
        self._entry("", grader)
        self.found = (self.names, self.state)

    def _is_own(self, module: str | None) -> bool:
        if module is None or module.partition(".")[0] == "vouchrl":
            return False
        if module in (self._home, "__main__") or module not in sys.modules:
            return True
        namespace = vars(sys.modules[module])
        file = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
        return file is not None and not file.startswith(library_folders())

    def _entry(self, name: str, value: Any) -> None:
        self.met.update([name, *name.split(".")])
        if is_state(name, self.state) or ((name, id(value)) in self._entered and isinstance(value, dict | list | set)):
            return
        self._entered[name, id(value)] = value  # several helpers may use one large table
        description = self._describe(name, value, name.rpartition(".")[2])
        is_place = isinstance(value, str) and _PLACE.fullmatch(value) and value.rfind("/") > 0  # "/think" is not a path
        self.parts[name].append(_A_PLACE if is_place else description)

    def _met_before(self, name: str, value: Any) -> str | None:
        """Return where `value` was first seen, which distinguishes it from similar objects, or None if it is new."""
        if id(value) in self._expanded:
            return self._expanded[id(value)][1]
        self._counts[name] += 1
        self._expanded[id(value)] = value, f"{name} {self._counts[name]}"
        return None

    def _describe(self, name: str, value: Any, key: str) -> str:
        """`value` as text that is the same in every process. `key` is its nearest name, which may mark a secret."""
        if type(value) is str:
            return self._text(value, key)
        if type(value) is int:
            return hex(value)  # Python refuses to write a long one in decimal
        if value is None or type(value) in (bool, float):
            return repr(value)
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return "itself"
        self._open.add(id(value))
        try:
            if (data := self._data(name, value, key)) is None:
                return self._code(name, value)
            return data + self._object(name, value) if self._is_own(type(value).__module__) else data
        finally:
            self._open.remove(id(value))

    def _text(self, value: str, key: str) -> str:
        key = key if len(key) < _LONGEST_NAME and " " not in key else ""  # a table's keys are often whole prompts
        if _PLACE.fullmatch(value) and _PLACE_NAME.search(key):
            self.has_secrets |= self._scrub(value) != value
            return _A_PLACE
        if (public := BLANK if key and is_secret(key, value) else self._scrub(value)) == BLANK:
            remember([value])
        self.has_secrets |= public != value
        return repr(public)

    def _data(self, name: str, value: Any, key: str) -> str | None:
        """Describe the content of `value` if it is built-in data or an array, and otherwise return None."""

        def each(items: Iterable[Any]) -> list[str]:
            return [self._describe(name, item, key) for item in items]

        if isinstance(value, enum.Enum):
            return _digest(value.name or "", *each([value.value]))
        if isinstance(value, str):
            return self._text(str(value), key)
        if isinstance(value, numbers.Number | bytes | bytearray | range | slice):
            return repr(value)
        if isinstance(value, os.PathLike):
            return _A_PLACE
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = value._asdict()
        if isinstance(value, dict | types.MappingProxyType | collections.ChainMap | collections.UserDict):
            pairs = [f"{self._describe(name, k, '')}: {self._describe(name, v, str(k))}" for k, v in [*value.items()]]
            return _digest("dict", *pairs, *each([getattr(value, "default_factory", None)]))
        if isinstance(value, list | tuple | collections.deque | collections.UserList):
            return _digest("list", *each(list(value)))
        if isinstance(value, set | frozenset):
            return _digest("set", *sorted(each(sorted(value, key=_order))))
        if isinstance(value, re.Pattern):
            return _digest(repr(value.pattern), str(value.flags))
        if type(value).__module__ in ("datetime", "uuid"):
            return str(value)
        if not inspect.isclass(value) and (content := _array_content(value)) is not None:
            return content if isinstance(content, str) else _digest("array", *each([content]))
        return None

    def _code(self, name: str, value: Any) -> str:
        def each(*items: Any) -> list[str]:
            return [self._describe(name, item, "") for item in items]

        self.state.update(inspect.getattr_static(value, STATE_ATTRIBUTE, ()))
        if isinstance(value, functools.partial):
            for place, argument in [*enumerate(value.args), *value.keywords.items()]:
                self._entry(f"{name}.{place}".lstrip("."), argument)
            return _digest("partial", *each(value.func))
        if inspect.ismethod(value):
            return _digest(*each(value.__func__, value.__self__))
        if isinstance(value, property | functools.cached_property):
            return _digest(*each(getattr(value, "fget", None) or getattr(value, "func", None)))
        if inspect.isfunction(value) and self._is_own(value.__globals__.get("__name__")):
            return self._function(name, value)
        is_wrapper = isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ())
        if is_wrapper and not self._is_own(type(value).__module__):  # a library's decorator, such as a cache
            return _digest(*each(value.__wrapped__))
        return self._object(name, value)

    def _function(self, name: str, function: Any) -> str:
        codes, source = list(code_objects(function.__code__)), source_of(function.__code__)
        steps = [step for code in codes for step in dis.get_instructions(code)]
        names = {one for code in codes for one in (*code.co_names, *code.co_consts) if isinstance(one, str)}
        self.names |= names - {"getattr"} if source and "getattr" not in _FIXED_GETATTR.sub("", source) else names
        if (first := self._met_before(name, function)) is None:
            loaded = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
            used = [(key, function.__globals__[key]) for key in loaded if key in function.__globals__]
            for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                used += [(key, cell.cell_contents)] if cell != types.CellType() else []
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
            used += [(one.name, one.default) for one in parameters if one.default is not one.empty]
            for key, value in used:
                self._entry(key, value)
            for module, text in late_imports(source or "", function.__globals__.get("__package__")).items():
                self._entry(module.lstrip("."), _digest(text))
            self._attributes(name, [(key, value) for key, value in vars(function).items() if not key.startswith("_")])
        if source is None:  # typed at a prompt, where no source is kept
            plain = [(s.opname, s.argval) for s in steps if not isinstance(s.argval, types.CodeType)]
            return _digest(*(f"{opname} {self._describe(name, argument, '')}" for opname, argument in plain))
        public = scrubbed_source(source)
        remember(secrets_in(source))
        self.has_secrets |= public != source
        return public + (first if first and "<locals>" in function.__code__.co_qualname else "")

    def _object(self, name: str, value: Any) -> str:
        """Describe an instance, class or module by its name. If it is the user's own, its attributes are bound too."""
        if inspect.ismodule(value):
            title, is_open = value.__name__, self._is_own(value.__name__)
        else:
            kind = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
            title = getattr(kind, "__qualname__", "")
            is_settings = isinstance(value, types.SimpleNamespace | argparse.Namespace) or any(
                hasattr(type(value), sign) for sign in ("__dataclass_fields__", "model_fields")
            )
            is_open = not name or is_settings or self._is_own(getattr(kind, "__module__", None))
        if not is_open or inspect.isroutine(value):
            self.opaque.append(getattr(value, "__self__", value) if inspect.isroutine(value) else value)
            return title
        if (first := self._met_before(name, value)) is not None:
            return title if inspect.ismodule(value) or inspect.isclass(value) else title + first
        members = self._members(value)
        if not name and not self._is_own(self._home):  # one of our own graders, whose settings are public
            self.names.update(key for key, _ in members if not key.startswith("_"))
        self._attributes(name, members, everything=not name and inspect.isclass(value))
        return title

    def _members(self, value: Any) -> list[tuple[str, Any]]:
        """List the members of `value`, including overridden ones of its base classes, which `super` can reach."""
        if inspect.ismodule(value):
            return [(key, member) for key, member in vars(value).items() if not key.startswith("__")]
        members, is_class = [], inspect.isclass(value)
        for kind in reversed((value if is_class else type(value)).__mro__):
            for key, member in vars(kind).items() if self._is_own(kind.__module__) else ():
                if isinstance(member, types.MemberDescriptorType) and not is_class:
                    members.append((key, getattr(value, key, None)))
                elif not key.startswith("__") or _is_special_method(key, member, value):
                    members.append((key, member))
        return members if is_class else [*members, *getattr(value, "__dict__", {}).items()]

    def _attributes(self, name: str, members: list[tuple[str, Any]], everything: bool = False) -> None:
        everything = everything or not self.names.isdisjoint(_ANY_ATTRIBUTE)
        for key, member in members:
            if key != STATE_ATTRIBUTE and (everything or key in self.names or key.startswith("__")):
                self._entry(f"{name}.{key}".lstrip("."), member)


def _order(item: Any) -> str:
    """Return a sort key for a set's items that is the same in every process, since their order affects digests."""
    if isinstance(item, str | int | float):
        return ""
    return re.sub(r" at 0x\w+", "", f"{getattr(item, '__qualname__', '')} {getattr(item, '__dict__', item)!r}")


def _is_special_method(name: str, member: Any, owner: Any) -> bool:
    """Whether `member` is one that the user wrote, and that can run once `owner` exists."""
    # Attrs generates a `__hash__` that contains a number specific to this process.
    if not inspect.isfunction(member) or name == "__hash__":
        return False
    if name in _CONSTRUCTORS and not inspect.isclass(owner):
        return False
    return name == "__call__" or not dataclasses.is_dataclass(owner) or source_of(member.__code__) is not None


def _array_content(value: Any) -> Any:
    """What an array, a tensor or a table holds, as plain data or as a digest. None for anything else."""
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "to_dict"):
        return value.to_dict()
    if library not in ("array", "numpy", "pandas", "torch") or not hasattr(value, "tolist"):
        return None
    if library == "torch":
        value = value.detach().cpu().double().numpy()
    if getattr(value, "dtype", None) is not None and value.dtype.kind in "biuf" and hasattr(value, "tobytes"):
        return _digest(str(value.shape), str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest())
    return [value.tolist()]
