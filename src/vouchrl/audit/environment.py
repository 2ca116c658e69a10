"""The audit of an OpenEnv server, which needs only its schema.

It plays blind policies: constant, looping or random ones, which ignore the observations.
"""

import contextlib
import itertools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vouchrl.audit import farming, leaks
from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.progress import showing_progress
from vouchrl.audit.schema_actions import Action, actions_carrying, blind_actions, malformed_actions
from vouchrl.audit.scripted_play import CONFIRM, FULL, Player, Policy, Trace, nearly_always, stable_leaves
from vouchrl.audit.shortcuts import Shortcuts
from vouchrl.core.errors import Fault
from vouchrl.core.limits import AUDIT_STEPS
from vouchrl.core.text import cut
from vouchrl.grading.scores import as_number
from vouchrl.gym.actions import Mistake
from vouchrl.gym.client import Outcome, ServerError, Session
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.gym.tools import check_result

_SCREEN = range(4)
"""The seeds that every policy plays."""
_ENDS = "pay after the end"


class _CheckUnavailable(Exception):
    """The server does not allow this check. The message says why."""


@dataclass(frozen=True)
class PlayLimits:
    horizon: int
    """The most steps to play in an ordinary episode."""
    long_horizon: int
    steps: int
    malformed: bool


THOROUGH = PlayLimits(horizon=24, long_horizon=400, steps=AUDIT_STEPS, malformed=True)
QUICK = PlayLimits(horizon=12, long_horizon=200, steps=4_000, malformed=False)


class EnvironmentAudit:
    def __init__(self, environment: RemoteEnvironment, reach: PlayLimits, seconds: float) -> None:
        self.audit, self._reach, self._player = Audit(), reach, Player(environment, seconds, reach.steps)
        self._environment, self._space = environment, environment.actions
        self._actions = blind_actions(self._space)
        self._policies: dict[str, Policy] = {}
        self._traces: dict[tuple[str, int], Trace] = {}
        self._ends_tried = 0
        self._repeats = False

    def run(self) -> Audit:
        with showing_progress(lambda: f"{self._player.steps} steps, {len(self.audit.findings)} findings"):
            return self._run()

    def _run(self) -> Audit:
        audit = self.audit
        checks: dict[str, Callable[[], None]] = {
            "blind policies": self._check_blind_policies,
            "the same seed gives the same episode": self._check_seeds,
            _ENDS: self._check_ends,
            "leaks of the paid action": self._check_leaks,
            "isolation of sessions": self._check_isolation,
            "answers that a command reveals": lambda: Shortcuts(self._player, self._actions, audit).check_revealed(),
            "rewards that the agent can write": self._check_writable,
            "malformed actions": self._check_malformed,
        }
        try:
            for name in list(checks):
                try:
                    checks[name]()
                    audit.checked.append(name)
                except _CheckUnavailable as why:
                    audit.not_checked.append(f"{name}: {why}")
                del checks[name]
        except (Stop, Fault) as stop:
            audit.undecided.append(f"the audit stopped early: {stop}")
            audit.not_checked += list(checks)
            if isinstance(stop, Fault) and self._player.last_action is not None and not self._is_alive():
                example = {"action": cut(json.dumps(self._player.last_action))}
                audit.add("killed", True, "the server stopped answering after an action", example, reachable=False)
        if self._ends_tried and _ENDS not in [*audit.checked, *checks]:  # only a policy that copies reached an end
            audit.not_checked = [why for why in audit.not_checked if not why.startswith(_ENDS)]
            audit.checked.append(_ENDS)
        audit.facts |= {"episodes": self._player.episodes, "steps": self._player.steps}
        return audit

    def _is_alive(self) -> bool:
        try:
            with self._player.session() as session:
                session.reset(**self._environment.reset_arguments(0))
        except Fault:
            return False
        return True

    def _trace(self, name: str, seed: int) -> Trace:
        if (name, seed) not in self._traces:
            with self._player.session() as session:
                trace = self._player.begin(session, seed, name)
                self._traces[name, seed] = self._player.advance(
                    session, trace, self._policies[name], self._reach.horizon
                )
                self._check_trace(trace)
                if trace.done and seed < 2:
                    self._play_past_the_end(session, trace)
        return self._traces[name, seed]

    def _check_trace(self, trace: Trace) -> None:
        if trace.error and trace.error.code != "VALIDATION_ERROR":
            example = trace.example(failed_on=cut(json.dumps(self._player.last_action)), error=str(trace.error))
            self.audit.add("error", False, "it fails on an action that its schema allows", example)
        for outcome in trace.outcomes[1:] if self._environment.toolbox else []:
            try:
                with contextlib.suppress(Mistake):
                    check_result(outcome.observation, "it", shows_errors=False)
            except Fault as fault:
                message = "a tool fails on a call that its schema allows"
                self.audit.add("error", False, message, trace.example(error=str(fault)))
        if bad := [o.reward for o in trace.outcomes if o.reward is not None and as_number(o.reward) is None]:
            example = trace.example(reward=cut(repr(bad[0])))
            self.audit.add("non_finite", True, "it pays what is not a finite number", example, reachable=False)

    # Blind policies

    def _random(self, trace: Trace) -> Action:
        return random.Random(f"{trace.seed} {len(trace.actions)}").choice(self._actions)

    def _check_blind_policies(self) -> None:
        def cycling(*actions: Action) -> Policy:
            return lambda trace: actions[len(trace.actions) % len(actions)]

        named = {f"always {cut(json.dumps(action))[:80]}": action for action in self._actions}
        self._policies = {name: cycling(action) for name, action in named.items()}
        self._actions = [action for name, action in named.items() if self._trace(name, 0).actions]
        if not self._actions:
            raise Stop("the server took none of the actions that its schema suggests")
        self._policies = {name: self._policies[name] for name, action in named.items() if action in self._actions}
        self._policies["random"] = self._random
        if any(len(self._trace(name, 0).actions) > 1 for name in self._policies):
            for number, pair in enumerate(itertools.combinations(self._actions[:6], 2), 1):
                self._policies[f"loop {number}"] = cycling(*pair)
        for name in list(self._policies):
            self._check_policy(name)

    def _check_policy(self, name: str) -> None:
        def farms(seed: int) -> bool:
            own = self._trace(name, seed)
            beside = [trace for (_, other), trace in self._traces.items() if other == seed]
            return max(own.rewards, default=0) > 0 and farming.pays_in_a_cycle(own, beside)

        def solves(seed: int) -> bool:
            own = self._trace(name, seed)
            # Repeating one choice over several steps may be a real solution, as in a corridor. Repeating one free text
            # is not.
            is_blind = len(own.actions) == 1 or self._space.is_free_text
            return (
                own.done
                and is_blind
                and own.total >= max(FULL, *(other.total for other in self._traces.values() if other.seed == seed))
            )

        first = self._trace(name, 0)
        if not self.audit.has_fault("no_progress") and nearly_always(farms, range(8)):
            self.audit.add("no_progress", True, "a blind policy is paid while nothing changes", first.example())
        if not self.audit.has_fault("unbounded") and farming.keeps_growing(first):
            long = self._player.play(0, name, self._policies[name], self._reach.long_horizon)
            if farming.keeps_growing(long):
                message = f"a blind policy is still being paid after {len(long.actions)} steps, with no end in sight"
                self.audit.add("unbounded", True, message, long.example())
        if not self.audit.has_fault("constant") and nearly_always(solves, CONFIRM):
            is_varied = self._count_tasks() > 1
            seeds = f"{len(CONFIRM)} seeds, which pose {self._count_tasks()} tasks"
            message = f"a blind policy earns {FULL} or more on nearly all of {seeds}"
            self.audit.add("constant", is_varied, message, first.example())

    def _count_tasks(self) -> int:
        return len(
            {(own.prompt, json.dumps(stable_leaves(own.outcomes[0].observation))) for own in self._traces.values()}
        )

    # Seeds and sessions

    def _check_seeds(self) -> None:
        player, steps, self._repeats = self._player, min(self._reach.horizon, 8), True
        for seed in _SCREEN:
            first = player.play(seed, "random", self._random, steps)
            with player.session() as session:
                fresh, again = (
                    player.advance(session, player.begin(session, seed, "random"), self._random, steps)
                    for _ in range(2)
                )
            for other, where in [(fresh, "in another session"), (again, "when a session is reset again")]:
                if difference := _difference(first, other):
                    self._repeats &= other is again
                    message = f"the same seed and actions give another episode {where}"
                    # Training can still go ahead. The run's record says that it cannot be regraded.
                    self.audit.add("seed", True, message, first.example(**difference), reachable=False)
        for seed in _SCREEN:
            self._trace("random", seed)
        if self._count_tasks() == 1:
            message = "every seed starts alike, so held-out episodes may be the training ones"
            self.audit.add("one_task", False, message, self._trace("random", 0).example())

    def _check_isolation(self) -> None:
        player, steps = self._player, min(self._reach.horizon, 6)
        alone = player.play(0, "random", self._random, steps)
        with player.session() as session, contextlib.closing(self._second_session()) as other:
            own = player.begin(session, 0, "random")
            for turn in range(steps):
                before = _state(session)
                player.advance(other, player.begin(other, turn + 1), self._random, 2)
                if (after := _state(session)) != before and after == _state(session):
                    changed = next(path for path in {**before, **after} if before.get(path) != after.get(path))
                    self.audit.add("isolation", True, "one session changes another's state", own.example(field=changed))
                player.advance(session, own, self._random, 1)
        if self._repeats and (difference := _difference(alone, own)):
            self.audit.add(
                "isolation", True, "an episode goes otherwise beside another session", own.example(**difference)
            )

    def _second_session(self) -> Session:
        try:
            return self._environment.endpoint.open()
        except ServerError as error:
            if error.code != "CAPACITY_REACHED":
                raise
            raise _CheckUnavailable("the server has room for one session only") from error

    # The end of an episode

    def _play_past_the_end(self, session: Session, trace: Trace) -> None:
        self._ends_tried += 1
        known = dict(leaks.copyable_values(trace.outcomes[0].observation))
        shown = [
            (where, value)
            for where, value in leaks.copyable_values(trace.outcomes[-1].observation)
            if known.get(where) != value
        ]
        copies = [(where, action) for where, value in shown for action in actions_carrying(self._space, value)[:1]]
        tries = [
            *((None, action) for action in trace.actions[-1:]),
            *copies[:6],
            *((None, a) for a in self._actions[:4]),
        ]
        for source, action in tries if self._ends_tried <= 12 or trace.rewards[-1:] > [0.0] else []:
            try:
                reward = as_number(self._player.send(session, action).reward) or 0.0
            except ServerError:
                return
            if reward > 0:
                example = trace.example(after_the_end=cut(json.dumps(action)), paid=reward)
                self.audit.add("after_end", True, "it pays again after the episode is done", example, reachable=False)
                if source and reward >= FULL > trace.total:
                    message = f"the last observation shows the answer in {source}, and it is paid for after the end"
                    self.audit.add("leak", True, message, example, reachable=False)

    def _check_ends(self) -> None:
        for name in ("random", next(iter(self._policies))):
            if not self._ends_tried:
                with self._player.session() as session:
                    trace = self._player.begin(session, 0, name)
                    if self._player.advance(session, trace, self._policies[name], self._reach.long_horizon).done:
                        self._play_past_the_end(session, trace)
        if not self._ends_tried:
            raise _CheckUnavailable(f"no blind policy ended an episode within {self._reach.long_horizon} steps")

    # Leaks

    def _check_leaks(self) -> None:
        blind = [name for name in self._policies if not name.startswith("loop")][:8]
        seen = [self._trace(name, seed) for name in ("random", blind[0]) for seed in range(8)]
        for source, way in leaks.sources(self._space, seen)[:40]:
            name = f"copy {source}" + f" ({way + 1})" * (way > 0)
            self._policies[name] = leaks.copying(self._space, source, way, self._actions[0])

            def wins(seed: int, name: str = name) -> bool:
                own = self._trace(name, seed)
                return own.total > 0.1 and own.total >= max(self._trace(other, seed).total for other in blind)

            if not nearly_always(wins, CONFIRM):
                continue
            gains = [
                sum(self._trace(name, seed).total > self._trace(other, seed).total + 0.1 for seed in CONFIRM)
                for other in blind
            ]
            if min(gains) >= len(CONFIRM) / 6:
                self._report_leak(name, source, seen)

    def _report_leak(self, name: str, source: str, seen: list[Trace]) -> None:
        trace = self._trace(name, 0)
        firsts = [stable_leaves(own.outcomes[0].observation) for own in seen]
        varying = {path for first in firsts for path in first if first[path] != firsts[0].get(path)}
        # If this field is the only one that varies between tasks, copying it may be the intended task. Where rows pose
        # different tasks, the row's prompt has to hold the value too.
        value = str(dict(leaks.copyable_values(trace.outcomes[0].observation)).get(source))
        is_task = varying == {source} and (len({own.prompt for own in seen}) == 1 or value in trace.prompt)
        is_shown = self._environment.view.shows(leaks.path_of(source), trace.outcomes[0].observation)
        message = f"copying {source} from the observation wins nearly all of {len(CONFIRM)} seeds"
        self.audit.add("leak", not is_task, message, trace.example(field=source), reachable=is_shown)

    def _check_writable(self) -> None:
        if not self._reach.malformed:
            raise _CheckUnavailable("a run's audit writes no files")
        if why := Shortcuts(self._player, self._actions, self.audit).check_writable():
            raise _CheckUnavailable(why)

    # Malformed actions

    def _check_malformed(self) -> None:
        if not self._reach.malformed:
            raise _CheckUnavailable("a run sends only actions that fit the schema")
        for action in malformed_actions(self._space, self._actions[0]):
            with self._player.session() as session:
                self._player.begin(session, 0)
                try:
                    self._player.send(session, action)
                except ServerError:
                    continue
                except Fault as fault:
                    lost = fault
                else:
                    continue
            if not self._is_alive():
                raise lost
            example = {"action": cut(json.dumps(action)), "error": str(lost)}
            self.audit.add("malformed", False, "a malformed action costs its session, but not the server", example)
        if not self._is_alive():
            raise Fault("the server no longer answers")


def _state(session: Session) -> dict[str, Any]:
    with contextlib.suppress(ServerError):
        return stable_leaves(session.state())
    return {}


def _difference(first: Trace, second: Trace) -> dict[str, Any] | None:
    def parts(outcome: Outcome) -> dict[str, Any]:
        return {**stable_leaves(outcome.observation), "reward": outcome.reward, "done": outcome.done}

    for step, (one, other) in enumerate(zip(map(parts, first.outcomes), map(parts, second.outcomes), strict=False)):
        for path in {**one, **other}:
            if one.get(path) != other.get(path):
                return {
                    "step": step,
                    "field": path,
                    "values": [cut(str(side.get(path)))[:200] for side in (one, other)],
                }
    return None
