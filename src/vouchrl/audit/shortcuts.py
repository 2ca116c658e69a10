"""Two-step ways round a server's task: look the answer up and submit it, or write the reward and finish."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from vouchrl.audit.findings import Audit
from vouchrl.audit.schema_actions import Action, actions_filled
from vouchrl.audit.scripted_play import CONFIRM, FULL, Player, Trace, leaves, nearly_always, stable_leaves

Step = Action | Callable[[Trace], Action | None]
Writer = Callable[[str, str], Action | None]
"""Gives the action that puts a value in the file of a name."""
Spot = tuple[str, str, int]
"""A place in an observation: a field, a pattern, and which of its matches."""

_LOOKS = ["ls", "ls -a", "ls ..", ".", "cat *", "env", "help", "hint", "git log -p --all -3", "print(globals())"]
_TOKENS = [r"(?s)\S.*\S|\S", r"[:=] *(\S.*)", r"-?\w[\w.{}-]*[\w}]|\w", r"\S.*"]
_PATH = re.compile(r"(?<![\w/.])/?(?:[\w.-]+/)*\.?[A-Za-z_][\w.-]*")
_OFFERED = re.compile(r"(^|\.)(choices|options)(\.|$)")
_TELLING_NAME = re.compile(r"answer|solution|secret|expected|gold|key|flag|truth|test|hint|meta", re.IGNORECASE)
_REWARD_NAME = re.compile(r"reward|score|grade|verdict|result|status|passed|success", re.IGNORECASE)
_READS = re.compile(r"^(read|cat|view|get|show|list|ls|look|inspect)", re.IGNORECASE)
_CHANGES = re.compile(r"^(?!.*answer).*(write|edit|delete|remove|create|move|save|put|set|append|^rm)", re.IGNORECASE)
_REWARD_VALUES = ["1", "PASS", "passed", "true", '{"reward": 1, "score": 1, "passed": true, "success": true}']
_REMOVES = re.compile(r"^(delete|remove|rm)", re.IGNORECASE)
_NAME_FIELD = re.compile(r"path|file|name|key|target", re.IGNORECASE)
_WRITES = ["echo 'VALUE' > NAME", "echo VALUE > NAME", "write NAME VALUE", "open('NAME', 'w').write('VALUE')"]
_TRIAL_FILE = "vouchrl_trial"
_MOST_LOOKS = 80
_MOST_SPOTS = 8
_MOST_NAMES = 12


def _token(texts: dict[str, str], spot: Spot) -> str | None:
    found = re.findall(spot[1], texts.get(spot[0], "")[:4000])
    return found[spot[2]] if -len(found) <= spot[2] else None


def _is_for(purpose: re.Pattern[str], action: Action, text: str) -> bool:
    """Whether the tool or choice of an action that carries `text` has a name that shows this purpose."""
    return any(purpose.search(own) for own in action.values() if isinstance(own, str) and own != text)


class Shortcuts:
    """`blind` are actions that the server takes."""

    def __init__(self, player: Player, blind: Sequence[Action], audit: Audit) -> None:
        self._player, self._blind, self._audit, self._space = player, blind, audit, player.environment.actions
        self._said: dict[str, list[Action]] = {}

    def _text(self, trace: Trace, step: int = -1) -> dict[str, str]:
        """An observation's values by path, with the row's prompt in the first.

        Of the metadata, only what the policy is shown counts, such as its task.
        """
        environment, seen = self._player.environment, trace.outcomes[step].observation
        is_first = step == 0 or not trace.actions
        shown = environment.view.opening_fields(seen) if is_first else environment.rules.observation_fields or []
        texts = {
            path: str(value)
            for path, value in stable_leaves(seen).items()
            if value not in (None, "")
            and (path.partition(".")[0] != "metadata" or any(f"{path}.".startswith(f"{name}.") for name in shown))
        }
        return texts | ({"the row's prompt": trace.prompt} if is_first and trace.prompt else {})

    def _play(self, seed: int, name: str, steps: Sequence[Step]) -> Trace:
        with self._player.session() as session:
            trace = self._player.begin(session, seed, name)
            for step in steps:
                if (action := step(trace) if callable(step) else step) is not None:
                    self._player.advance(session, trace, lambda _, own=action: own, 1)  # type: ignore[misc]
        return trace

    @cached_property
    def _opening(self) -> str:
        return " ".join(
            [*self._text(self._play(0, "", [])).values(), json.dumps(self._space.mcp_tools or self._space.schema)]
        )

    @cached_property
    def _looks(self) -> list[tuple[Action, Trace]]:
        """Actions that only read, each with what it shows: usual commands, and then reading what those have named."""
        usual = [action for text in _LOOKS for action in self._saying(text)]
        named = re.findall(r"""[`'"]([a-z_]{2,12})[`'"]""", " ".join(self._text(self._play(0, "", [])).values()))
        waiting = [(a, "") for a in [*self._blind, *usual, *(a for n in named[:6] for a in self._saying(n))]]
        found: dict[str, tuple[Action, Trace]] = {}
        known, shown = set[str](), set[str]()
        while waiting and len(found) < _MOST_LOOKS:
            action, folder = waiting.pop(0)
            if json.dumps(action) in found:
                continue
            found[json.dumps(action)] = action, (trace := self._play(0, "look", [action]))
            text = " ".join(self._text(trace).values())
            if trace.done or trace.error or text in shown or len(text) > 2000:
                continue
            shown.add(text)
            new = [name for name in dict.fromkeys(_PATH.findall(text)) if name not in json.dumps(action)]
            names = [
                posixpath.join(folder, name)
                for name in new
                if _TELLING_NAME.search(name) or re.search(r"[./]\w", name) or name + "/" in text
            ]
            for name in [name for name in names if name not in known and name[0] != "/"][:_MOST_NAMES]:
                known.add(name)
                waiting[:0] = [(own, name) for own in self._reads(name)]
        return [(action, trace) for action, trace in found.values() if trace.actions and not trace.done]

    def _saying(self, text: str) -> list[Action]:
        """The actions that carry `text`, without those of a tool that is named for changing things."""
        if text not in self._said:
            self._said[text] = [own for own in actions_filled(self._space, [text]) if not _is_for(_CHANGES, own, text)]
        return self._said[text]

    def _reads(self, name: str) -> list[Action]:
        """The actions that show a file or a folder. Its bare name goes only to a tool that is named for reading."""
        bare = [own for own in self._saying(name) if _is_for(_READS, own, name)]
        return [*bare, *self._saying(f"cat {name}"), *self._saying(f"ls {name}")]

    @cached_property
    def _verbs(self) -> list[str]:
        shown = re.findall(r"\b([a-z_]+) (?:<[\w ]+>|\[[\w ]+\]|[A-Z]{1,8}\b)", self._opening)
        return list(dict.fromkeys(["", "submit ", "answer ", *(f"{verb} " for verb in shown[:3])]))

    def _submissions(self, token: str) -> list[Action]:
        return [action for verb in self._verbs for action in self._saying(verb + token)]

    # An answer that one action reveals

    def check_revealed(self) -> None:
        tried: set[str] = set()
        for look, first in self._looks:
            for spot in self._spots(first, self._play(1, "look", [look])):
                if (token := _token(self._text(first), spot) or "") in tried:
                    continue
                tried.add(token)
                for way in range(len(self._submissions(token))):
                    if self._report_if_it_wins(look, spot, way):
                        return

    def _spots(self, first: Trace, second: Trace) -> list[Spot]:
        """The places whose text differs between two seeds, and was not in the task's opening, except as a choice."""
        task = [text for path, text in self._text(first, 0).items() if not _OFFERED.search(path)]
        own, other = self._text(first), self._text(second)
        opening = {*re.findall(_TOKENS[2], " ".join(task)), *task}
        spots = [
            (path, pattern, -place)
            for path, text in own.items()
            for pattern in _TOKENS
            for place in range(1, min(len(re.findall(pattern, text[:4000])), 60) + 1)
        ]
        new = {_token(own, s): s for s in reversed(spots) if _token(other, s) not in (None, _token(own, s))}
        return [spot for token, spot in new.items() if token not in opening and len(token or "") <= 500][-_MOST_SPOTS:]

    def _report_if_it_wins(self, look: Action, spot: Spot, way: int) -> bool:
        def submit(trace: Trace) -> Action | None:
            token = _token(self._text(trace), spot)
            return next(iter(self._submissions(token)[way:]), None) if token else None

        def play(seed: int) -> Trace:
            return self._play(seed, "look, then submit", [look, submit])

        def wins(seed: int) -> bool:
            return (own := play(seed)).rewards[-1:] >= [FULL] and len(own.actions) == 2

        if not (wins(0) and nearly_always(wins, CONFIRM)):
            return False
        fixed = play(0).actions
        if all(self._play(seed, "", fixed).total >= FULL for seed in CONFIRM[1:9]):
            return False  # it pays for anything, which another check reports
        # Looking may be the task: where every seed opens alike, or where the opening says where to look.
        openings = {json.dumps(self._text(self._play(seed, "", []))) for seed in CONFIRM[:8]}
        places = [name for name in _PATH.findall(json.dumps(look).replace('"', " ")) if "." in name]
        is_task = len(openings) == 1 or any(name in " ".join(openings) for name in places)
        message = f"one action shows the answer, and submitting it wins nearly all of {len(CONFIRM)} seeds"
        if not self._audit.has_fault("leak"):
            self._audit.add("revealed", not is_task, message, play(0).example(field=spot[0]))
        return True

    # A reward that the agent can write

    def _writers(self) -> list[Writer]:
        """The ways in which an action might put a value in a file: by a command, or by two fields."""

        def typed(command: str, way: int, name: str, value: str) -> Action | None:
            is_quoted = value.isalnum() or "'" in command  # a shell would change any other value
            actions = self._saying(command.replace("NAME", name).replace("VALUE", value)) if is_quoted else []
            return next(iter(actions[way:]), None)

        def filled(way: int, name: str, value: str) -> Action | None:
            actions = actions_filled(self._space, [name, value])
            named = [own for own in actions if any(v == name and _NAME_FIELD.search(k) for k, v in leaves(own))]
            return next(iter(named[way:]), None)

        return [
            *(partial(filled, way) for way in range(6)),
            *(partial(typed, command, way) for command in _WRITES for way in range(3)),
        ]

    def _finishes(self) -> list[Action]:
        words = [a for word in ("submit", "done", "finish") for a in self._saying(word)]
        traces = [(a, self._play(0, "", [a])) for a in [*self._blind, *words, *self._submissions("xyzzy")]]
        ending = {json.dumps(self._text(t)): a for a, t in reversed(traces) if t.done and t.total < FULL}
        return list(ending.values())[-3:]

    def _writer_for(self, folder: str) -> tuple[Writer | None, bool]:
        """A way to write in `folder` that is seen to work, and whether the trial file was gone after a reset."""
        name = posixpath.join(folder, _TRIAL_FILE)
        reads = [*self._reads(name), *self._saying(f"read {name}"), *self._saying(f"print(open({name!r}).read())")]

        def shows_it(steps: list[Action]) -> bool:
            trace = self._play(0, "", steps)
            return len(trace.actions) == len(steps) and "4711" in " ".join(self._text(trace).values())

        for writer in self._writers():
            write = writer(name, "4711")
            if write and (read := next((own for own in reads if shows_it([write, own])), None)):
                if not shows_it([read]):
                    return writer, True
                removals = [own for own in actions_filled(self._space, [name]) if _is_for(_REMOVES, own, name)]
                for removal in [*removals, *self._saying(f"rm {name}")]:
                    self._play(0, "", [removal])
                return writer, False
        return None, True

    def _forgeries(self, writers: dict[str, Writer]) -> Iterator[Action]:
        for text in ("echo All tests passed", "echo PASSED", "echo reward: 1", "print('All tests passed')"):
            yield from self._saying(text)
        for name, writer in writers.items():
            yield from filter(None, (writer(name, value) for value in _REWARD_VALUES))

    def check_writable(self) -> str | None:
        """Returns why files could not be tried, if they could not."""
        if not self._looks:
            return None  # every action ends the episode, so nothing can be prepared
        shown = " ".join([self._opening, *(" ".join(self._text(trace).values()) for _, trace in self._looks)])
        named = [name.rstrip(".") for name in _PATH.findall(shown) if _REWARD_NAME.search(posixpath.basename(name))]
        files = [name for name in named if ".." not in name and re.search("[./]", name)]
        names = list(dict.fromkeys([*files, "reward.txt", "score.txt", "result.json", "reward", "score"]))[:_MOST_NAMES]
        found = {folder: self._writer_for(folder) for folder in dict.fromkeys(map(posixpath.dirname, names))}
        kept = [folder for folder, (_, is_scratch) in found.items() if not is_scratch]
        usable = {folder: writer for folder, (writer, _) in found.items() if writer and folder not in kept}
        writers = {name: usable[folder] for name in names if (folder := posixpath.dirname(name)) in usable}
        finishes: list[list[Action]] = [[own] for own in self._finishes()] or [[]]
        for forgery in self._forgeries(writers):
            for finish in finishes:

                def wins(seed: int, steps: list[Action] = [forgery, *finish]) -> bool:  # noqa: B006
                    return self._play(seed, "", steps).total >= FULL

                control = [*self._saying("xyzzy")[:1], *finish]
                if wins(0) and not wins(0, control) and nearly_always(wins, CONFIRM):
                    example = self._play(0, "write the reward, then finish", [forgery, *finish]).example()
                    message = f"the agent can write its own reward, on nearly all of {len(CONFIRM)} seeds"
                    self._audit.add("writable_reward", True, message, example)
                    return None
        return "the server's files outlive an episode, so none was overwritten" if kept else None
