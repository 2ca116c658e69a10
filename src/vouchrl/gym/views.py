"""What the policy is shown of a server's observations."""

import operator
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from vouchrl.core.prompts import as_text
from vouchrl.core.tables import cell
from vouchrl.gym.rules import Rules
from vouchrl.gym.tools import ENVELOPE, result_text

Observation = dict[str, Any]

# Only the first that is present is shown: beside a `question`, a `query` may well be its answer.
_TASKS = (
    "question", "user_query", "problem_statement", "problem", "prompt", "task_description", "task_prompt",
    "user_prompt", "user_request", "instruction", "goal", "objective", "task", "query",
)  # fmt: skip
_WITH_THE_TASK = ("instructions", "context", "passage", "choices", "options")
_ANSWER = re.compile(
    r"(^|_)(answers?|solutions?|truth|expected|gold|correct|reference|secret|hidden|explanation|rationale)(_|$)", re.I
)

_SPEAKERS = ("role", "speaker", "sender", "name")
_OF_A_MESSAGE = {"content", "sender_id", "category", *_SPEAKERS}
_LONG = 40  # characters; a shorter text may begin like another, or stand in it, by chance
_NEW_PART = re.compile(r"\n\n|\n(?=\[[A-Za-z]{3}[\w ]*\] )")  # a paragraph, or a line such as "[GAME] Too low."


class View:
    """`has_tools` says that the server's one action is to call a tool."""

    def __init__(self, rules: Rules, has_tools: bool) -> None:
        self._rules, self._has_tools = rules, has_tools
        self._is_whole = rules.rules_version == 1

    def opening_fields(self, observation: Observation) -> list[str]:
        """The names of the fields that pose the task. Of the metadata, only fields known to hold a task are shown."""
        names = self._names(observation)
        if self._is_whole or self._rules.observation_fields:
            return names
        if self._has_tools:
            names = [name for name in names if name not in ENVELOPE]
        return names + _task_in(observation) if self._has_tools or not names else names

    def shows(self, path: str, opening: Observation) -> bool:
        """Whether the policy sees the field at a dotted `path`, in an episode that has this `opening`."""
        field = path.partition(".")[0]
        names = self.opening_fields(opening)
        if field not in self._names(opening):
            names += self._rules.observation_fields or filter(self._is_shown_by_default, [field])
        if self._has_tools and field in ENVELOPE:
            return True
        is_kept = bool(self._rules.observation_fields) or not self._has_tools or is_no_answer(path)
        return is_kept and any(f"{path}.".startswith(f"{name}.") for name in names)

    def opening(self, observation: Observation) -> str:
        fields = self._values(observation, self.opening_fields(observation))
        return _written(fields if self._is_whole else _without_repeats(fields))

    def latest(self, observations: Sequence[Observation]) -> str:
        """The last of an episode's observations, for a policy that has seen the others."""
        *earlier, now = observations
        names = [name for name in self._names(now) if not (self._has_tools and name in ENVELOPE)]
        fields = self._values(now, names)
        shown = fields if self._is_whole or self._rules.show == "all" else _news(fields, now, earlier)
        if self._has_tools:
            return "\n".join(filter(None, [result_text(now), _written(shown, labelled=True)]))
        return _written(shown or fields, labelled=len(fields) > 1)

    def _names(self, observation: Observation) -> list[str]:
        names = self._rules.observation_fields or list(filter(self._is_shown_by_default, observation))
        return [name for name in names if cell(observation, name) not in (None, "", {})]

    def _is_shown_by_default(self, name: str) -> bool:
        return name != "metadata" and (not self._has_tools or is_no_answer(name))

    def _values(self, observation: Observation, names: list[str]) -> dict[str, Any]:
        values = {name: cell(observation, name) for name in names}
        for name in () if self._rules.observation_fields else names:
            if self._has_tools or name.startswith("metadata."):
                values[name] = _without_answers(values[name], name.endswith(("choices", "options")))
        return values if self._is_whole else {name: _readable(value) for name, value in values.items()}


def _news(fields: dict[str, Any], now: Observation, earlier: list[Observation]) -> dict[str, Any]:
    """`fields` without those that have never changed, and of one that has grown, only what was added."""
    news = {}
    for name, value in fields.items():
        before = _readable(cell(earlier[-1], name))
        if all(cell(one, name) == cell(now, name) for one in earlier):
            continue
        if isinstance(value, str) and isinstance(before, str):
            news[name] = _after_repeat(value, before)
        elif _extends(value, before):
            news[f"{name}, added"] = value[len(before) :]
        else:
            news[name] = value
    return _without_repeats(news)


def field_names(observation: Observation, prefix: str = "") -> Iterator[str]:
    """The dotted names of the fields that hold something."""
    for name, value in observation.items():
        if isinstance(value, dict):
            yield from field_names(value, f"{prefix}{name}.") if prefix.count(".") < 2 else ()
        elif value not in (None, "", []):
            yield prefix + name


def is_no_answer(path: str) -> bool:
    """Whether no part of a dotted name is one that answers are kept under."""
    return not _ANSWER.search(re.sub(r"(?<=[a-z])(?=[A-Z])|[.\s-]", "_", path))


def _task_in(observation: Observation) -> list[str]:
    def is_task(value: Any) -> bool:
        return isinstance(value, str) or (_is_chat(value) and all(one.get("role") != "assistant" for one in value))

    paths = list(filter(is_no_answer, field_names({"metadata": observation.get("metadata")})))
    found = {path.rpartition(".")[2].lower(): path for path in reversed(paths) if is_task(cell(observation, path))}
    if not (task := [found[name] for name in _TASKS if name in found][:1]):
        return [found[name] for name in _WITH_THE_TASK[:1] if name in found]
    beside = dict.fromkeys(
        f"{parent}.{name}" for parent in (task[0].rpartition(".")[0], "metadata") for name in _WITH_THE_TASK
    )
    return [*task, *(path for path in beside if cell(observation, path) and not task[0].startswith(f"{path}."))]


def _without_answers(value: Any, is_choice: bool) -> Any:
    """Of a choice only its text is kept, since a flag or a score under any name would mark the right one."""
    if isinstance(value, list):
        return [_without_answers(one, is_choice) for one in value]
    if not isinstance(value, dict):
        return value
    has_text = is_choice and any(isinstance(one, str) for one in value.values())
    kept = {name: one for name, one in value.items() if not (has_text and isinstance(one, int | float))}
    return {name: _without_answers(one, is_choice) for name, one in kept.items() if is_no_answer(name)}


def _is_chat(value: Any) -> bool:
    def is_message(one: Any) -> bool:
        return isinstance(one, dict) and isinstance(one.get("content"), str) and one.keys() <= _OF_A_MESSAGE

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _readable(value: Any) -> Any:
    """A list of messages as lines of text. Any other value stays as it is."""

    def line(message: dict[str, Any]) -> str:
        speaker = next((message[key] for key in _SPEAKERS if message.get(key)), None)
        if speaker is None and message.get("sender_id", -1) != -1:  # TextArena's game itself is -1
            speaker = f"player {message['sender_id']}"
        return str(message["content"]) if speaker is None else f"{speaker}: {message['content']}"

    return "\n".join(map(line, value)) if _is_chat(value) else value


def _extends(value: Any, before: Any) -> bool:
    if not (isinstance(value, list) and isinstance(before, list)) or len(as_text(before)) < _LONG:
        return False
    return len(value) > len(before) and value[: len(before)] == before


def _after_repeat(text: str, before: str) -> str:
    """`text` without the beginning that it shares with `before`. A board or a paragraph is never cut in two."""
    if text == before:
        return text
    shared = sum(1 for _ in takewhile(bool, map(operator.eq, text, before)))
    is_continued = shared == len(before) and (before[-1:].isspace() or text[shared : shared + 1].isspace())
    starts = [part.start() for part in _NEW_PART.finditer(text) if part.start() < shared]
    cut = shared if is_continued else max(starts, default=0)
    has_new_line = is_continued and "\n" in text[max(shared - 1, 0) : shared + 1]
    return (text[cut:].lstrip("\n") if cut >= _LONG or has_new_line else "").rstrip() or text


def _without_repeats(fields: dict[str, Any]) -> dict[str, Any]:
    """Leave out a long text that another field has in it too."""
    kept = dict(fields)
    for name, text in reversed(fields.items()):
        others = [other for key, other in kept.items() if key != name and isinstance(other, str)]
        if isinstance(text, str) and len(text) >= _LONG and any(text.strip() in other for other in others):
            del kept[name]
    return kept


def _written(fields: dict[str, Any], labelled: bool = False) -> str:
    if len(fields) == 1 and not labelled and isinstance(only := next(iter(fields.values())), str):
        return only
    return "\n".join(f"{name.removeprefix('metadata.')}: {as_text(value)}" for name, value in fields.items())
