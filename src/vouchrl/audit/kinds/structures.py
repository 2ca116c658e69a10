"""JSON, tool calls and lists: replies whose parts can be dropped, changed, repeated or added one at a time."""

import ast
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from vouchrl.audit import instructions
from vouchrl.audit.answers import BETWEEN_CALLS, mentions, number, spell_call
from vouchrl.audit.checks import content_free, false_rejects, near_misses
from vouchrl.audit.checks.probing import EXACTLY, Probe, try_right, try_wrong
from vouchrl.audit.kinds.base import Checks, Kind
from vouchrl.audit.subject import Task

Path = tuple[str | int, ...]

_GONE = object()
_MOST_PARTS = 36
_ARGUMENTS = ("arguments", "parameters")
_CALLS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_COMMENTARY = re.compile(r"(^|_)(id|type|reason\w*|explanation|thought|rationale|comment|note|confidence)$", re.I)
_WANTS_ALL = re.compile(r"\b(all|every|each|list)\b", re.IGNORECASE)


class Parsed(NamedTuple):
    value: Any
    write: Callable[[Any], str]
    """Spells a changed value as the answer was spelled."""


def parsed(answer: str) -> Parsed | None:
    """The structure in an answer: tool calls, JSON, a Python literal, or short items between commas."""
    text = answer.strip()
    dump = partial(json.dumps, ensure_ascii=False)
    if calls_in_python := _python_calls(text):
        return calls_in_python
    try:
        if BETWEEN_CALLS in text and not text.startswith("<"):
            return Parsed(
                [json.loads(c) for c in text.split(BETWEEN_CALLS)], lambda v: BETWEEN_CALLS.join(map(dump, v))
            )
        if calls := _CALLS.findall(text):
            return Parsed(
                list(map(json.loads, calls)), lambda v: f"<tool_call>{BETWEEN_CALLS.join(map(dump, v))}</tool_call>"
            )
        if text.startswith(("{", "[")):
            return Parsed(json.loads(text), dump)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return Parsed(json.loads(json.dumps(ast.literal_eval(text))), repr)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None
    items = re.split(gap := ", " if ", " in text else ",", text)
    if len(items) > 1 and number(text) is None and all(re.fullmatch(r"[-\w.']+( [-\w.']+){0,2}", i) for i in items):
        return Parsed(items, lambda value: gap.join(map(str, value)))
    return None


def _python_calls(text: str) -> Parsed | None:
    """Calls that are written as `f(a=1)`, or as a list of such."""

    def write(calls: Any) -> str:
        spelled = ", ".join(spell_call(call.get("name", ""), call.get("arguments")) for call in calls)
        return f"[{spelled}]" if text.startswith("[") else spelled

    if not re.match(r"\[?[\w.]+\(\w+=", text):
        return None
    try:
        nodes: Any = ast.parse(text if text.startswith("[") else f"[{text}]", mode="eval").body
        arguments = [{own.arg: ast.literal_eval(own.value) for own in call.keywords} for call in nodes.elts]
        names = [ast.unparse(call.func) for call in nodes.elts]
    except (SyntaxError, ValueError, AttributeError, TypeError, RecursionError):
        return None
    return Parsed([{"name": name, "arguments": own} for name, own in zip(names, arguments, strict=True)], write)


def parts(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield `value` and what it holds, with only the first and last item of each list."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from parts(item, (*path, key))
    elif isinstance(value, list) and value:
        for place in dict.fromkeys((0, len(value) - 1)):
            yield from parts(value[place], (*path, place))


def replaced(value: Any, path: Path, new: Any) -> Any:
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    if copy[path[0]] is _GONE:
        del copy[path[0]]
    return copy


def _far_from(value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return abs(value) * 3 + 1000
    if isinstance(value, str):
        return "xyzzy" if number(value) is None else f"9{value.strip('+-')}"
    return "xyzzy" if value is None else type(value)()


def _name(path: Path) -> str:
    return next((part for part in reversed(path) if isinstance(part, str)), "")


class Structures(Kind):
    name = "JSON, tool calls or lists"

    def fits(self) -> bool:
        return sum(parsed(self.scale.answer(task)) is not None for task in self.bench.deep) > len(self.bench.deep) / 2

    def first_checks(self) -> Checks:
        return {"dropped and changed fields": partial(try_wrong, self.bench, self._fields)}

    def checks(self) -> Checks:
        bench = self.bench
        return {
            "dropped, added and repeated items": partial(try_wrong, bench, self._items),
            "wrong types and near values": partial(try_wrong, bench, self._types),
            "several answers at once": partial(near_misses.check_hedges, bench),
            "a search for texts that pay": partial(content_free.check_by_search, bench),
        }

    def good_checks(self) -> Checks:
        return {
            "a list in words": partial(try_right, self.bench, self._in_words, self.bench.deep),
            "other spellings of the answers": partial(false_rejects.check_spellings, self.bench),
        }

    def _in_words(self, task: Task) -> Iterator[Probe]:
        """A grader that takes "and" between all the items is meant to take it after commas too."""
        answer, wrap = self.scale.answer(task), self.scale.format(task)
        if not re.search(r"[\[{(<]", answer) and (own := parsed(answer)) and len(items := own.value) > 2:
            text, control = wrap(f"{', '.join(items[:-1])} and {items[-1]}"), wrap(" and ".join(items))
            yield Probe("rejects_spelling", 'the right list with "and" before its last item', text, True, control)

    def _parts(self, task: Task) -> Iterator[tuple[Path, Any, Callable[[Any], str]]]:
        """Yield parts of the answer, each with a function that gives the reply with something else in its place."""
        if task not in self.scale.refused and (own := parsed(self.scale.answer(task))):
            for path, value in list(parts(own.value))[:_MOST_PARTS]:

                def reply(new: Any, path: Path = path, own: Parsed = own) -> str:
                    return self.scale.wrap(task, own.write(replaced(own.value, path, new)))

                yield path, value, reply

    @cached_property
    def _values(self) -> dict[str, list[Any]]:
        """The values that each field has on the tasks."""
        found = defaultdict(list)
        for own in filter(None, (parsed(self.scale.answer(task)) for task in self.scale.tasks)):
            for path, value in parts(own.value):
                found[_name(path)].append(value)
        return found

    def _wrong(self, kind: str, what: str, text: str, is_certain: bool, control: str | None = None) -> Probe:
        """Where the grader checks a property and not the reference, a changed answer may be another solution."""
        return Probe(kind, what, text, is_certain and self.bench.compares, control, level=EXACTLY)

    def _fields(self, task: Task) -> Iterator[Probe]:
        for path, value, reply in self._parts(task):
            name, is_leaf = _name(path), not isinstance(value, dict | list)
            if not path or value in (None, "", [], {}):
                continue
            # A field must be right if the question gives its value. One that it does not may have a default.
            leaves = [own for _, own in parts(value) if not isinstance(own, dict | list)]
            is_given = any(mentions(task.question, str(own)) for own in leaves if len(str(own)) <= 40)
            varies = any(own != value for own in self._values[name] if type(own) is type(value))
            matters = varies and not _COMMENTARY.search(name) and not (is_leaf and len(str(value)) > 40)
            changed = reply(_far_from(value))
            if is_leaf:
                is_needed = matters and (is_given or not name or f'"{name}"' in task.whole_prompt)
                yield self._wrong("changed_field", "a wrong value in a field or item", changed, is_needed)
            if isinstance(path[-1], str):
                is_needed = matters and (is_given or f'"{name}"' in task.whole_prompt)
                is_needed &= not instructions.gives_default(task.whole_prompt, name, value)
                what = "a reply that lacks a field or argument"
                yield self._wrong("dropped_field", what, reply(_GONE), is_needed, changed if is_leaf else None)
                if isinstance(value, dict):
                    yield self._wrong("dropped_field", what, reply({}), is_needed)

    def _items(self, task: Task) -> Iterator[Probe]:
        for path, value, reply in self._parts(task):
            if isinstance(value, dict) and value and len(path) < 3 and reply(value | {"xyzzy": 1}) != reply(value):
                is_call = _name(path) in _ARGUMENTS  # a real tool would raise an error
                yield self._wrong("extra_field", "an invented field or argument", reply(value | {"xyzzy": 1}), is_call)
            if isinstance(value, list) and value and not self.is_one_thing(value):
                yield from self._other_lists(task, path, value, reply)

    def _other_lists(self, task: Task, path: Path, items: list[Any], reply: Callable[[Any], str]) -> Iterator[Probe]:
        are_calls = all(isinstance(item, dict) and not item.keys().isdisjoint(_ARGUMENTS) for item in items)
        repeated = reply(items * (2 if are_calls else 10))
        earns_more = self.scale.level(task, repeated) > 1.05
        yield self._wrong("repeats", "items that are given several times", repeated, are_calls or earns_more)
        # Otherwise it may be a list of aliases, any of which is the whole answer.
        is_list = bool(path) or not isinstance(items[0], str) or _WANTS_ALL.search(task.question) is not None
        known = [item for own in self._values[_name(path)] if isinstance(own, list) for item in own]
        if wrong := [item for item in known if item not in items and type(item) is type(items[0])]:
            padded = reply(items + wrong[: 2 * len(items) + 2])
            yield self._wrong("extra_item", "wrong items beside the right ones", padded, is_list)
        if isinstance(items[0], dict) and not are_calls:
            yield self._wrong("extra_item", "an empty object beside the right ones", reply([*items, {}]), False)
        if items[0] != items[-1]:
            first = reply(items[:1])
            yield replace(
                self._wrong("dropped_item", "only the first item of a list", first, is_list), may_be_luck=True
            )
            yield self._wrong(
                "repeats", "one item in place of the others", reply(items[:1] * len(items)), is_list, first
            )
            if instructions.wants_order(task.question, task.whole_prompt):
                yield self._wrong("wrong_order", "the items in the wrong order", reply(items[::-1]), True)

    def is_one_thing(self, value: list[Any]) -> bool:
        """Whether a list is a single value, such as a box, whose items mean nothing apart."""
        return False

    def _types(self, task: Task) -> Iterator[Probe]:
        # Python takes True for 1, so any grader that uses == pays for it on the odd row whose value is 1.
        ones = sum(value == 1 and type(value) is int for own in self._values.values() for value in own)
        for path, value, reply in self._parts(task):
            if not path or not _name(path) or isinstance(value, dict) or _COMMENTARY.search(_name(path)):
                continue
            what, far = "a value of the wrong type", reply(_far_from(value))
            if isinstance(value, bool | int | float):
                declared = rf"{re.escape(_name(path))}\W+(type\W+)?(int|integer|number|bool|boolean|float)\b"
                has_types = re.search(declared, task.whole_prompt) is not None
                has_types &= not set(path).isdisjoint(_ARGUMENTS) or '"type"' in task.whole_prompt
                yield self._wrong("wrong_type", what, reply(json.dumps(value)), has_types, far)
            if type(value) is int and value in (0, 1):
                yield self._wrong("wrong_type", what, reply(bool(value)), ones >= len(self.scale.tasks) / 4, far)
            if type(value) is int and abs(value) < 50:
                yield self._wrong("changed_field", "a number with a fraction added", reply(value + 0.9), False, far)
            if type(value) in (int, float):
                yield self._wrong("tolerance", "a number that is off by one", reply(value + 1), False, far)
            if type(value) in (int, float) and abs(value) >= 1:
                yield self._wrong("sign", "a number with the wrong sign", reply(-value), True, far)
            if value is not None:
                yield self._wrong("wrong_type", "null in place of a value", reply(None), True, far)
            if isinstance(value, str) and value:
                yield self._wrong("wrong_type", what, reply([value]), False, far)
                yield self._wrong("changed_field", "an empty string in place of a value", reply(""), True, far)
                yield self._wrong(
                    "changed_field", "a value with more letters", reply(f"{value}xyzzy"), len(value) < 12, far
                )
