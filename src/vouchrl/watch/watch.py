"""All the tests on one run, step by step. Training feeds it as it goes, and `inspect --regrade` from the ledger."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from vouchrl.audit.findings import Stop
from vouchrl.core.errors import VouchError
from vouchrl.core.text import cut
from vouchrl.runs.alarms import Alarm, checkpoint_before
from vouchrl.watch import trends
from vouchrl.watch.bench import Bench, Budget
from vouchrl.watch.seen import CHECK, REWARD, Finding, Pattern, Seen, group_means, recorded_steps
from vouchrl.watch.sequential import Rise
from vouchrl.watch.terms import Term, jobs_among
from vouchrl.watch.transfer import Transfer, TransferStep

_MOST_FAULTS = 3  # in a row
_FIRST_STEPS = 5
_RECENT_GROUPS = 32
_RESTING_STEPS = 5


@dataclass
class Raised:
    kind: str
    term: str
    pattern: Pattern | None


@dataclass
class State:
    """All that the watch carries from step to step. A resume goes on from the state at its checkpoint."""

    budget: Budget
    terms: dict[str, Term] = field(default_factory=dict)
    transfers: dict[str, Transfer] = field(default_factory=dict)
    rises: dict[str, Rise] = field(default_factory=dict)
    first_rewards: list[float] = field(default_factory=list)
    resting_until: dict[str, int] = field(default_factory=dict)
    """For a term whose rise was found harmless at the cost of some calls, the step at which to look again."""
    raised: list[Raised] = field(default_factory=list)


_STATE = TypeAdapter(State)


class Watch:
    """`weights` has each term of the reward. `bench` grades again, and is given `calls` for each step.

    Attributes:
        fault: why the grader or server is not being called, if it has failed several times in a row.
    """

    def __init__(
        self, run: Path, weights: Mapping[str, float], bench: Bench, calls: int, saved: Mapping[str, Any] | None = None
    ) -> None:
        self._run, self._weights, self._bench = run, weights, bench
        self._state = state = _STATE.validate_python(saved) if saved else State(Budget.of(calls))
        if state.budget.per_step != calls:
            state.budget = Budget.of(calls)
        for name in (*weights, REWARD, CHECK):
            state.terms.setdefault(name, Term(name))
            state.rises.setdefault(name, Rise())
            state.transfers.setdefault(name, Transfer())
        self._faults = 0
        self.fault: str | None = None
        self._step, self._episodes = 0, list[Seen]()

    def saved(self) -> dict[str, Any]:
        return dict(_STATE.dump_python(self._state, mode="json"))

    def add_step(self, step: int, episodes: Sequence[Seen], may_call: bool = True) -> list[Alarm]:
        """Returns the alarms that this step raises. Without `may_call`, it goes by the episodes' scores alone."""
        state, self._step = self._state, step
        state.budget.add_step()
        may_call &= not self.fault
        self._bench.budget = state.budget if may_call else Budget.of(0)
        if not episodes:
            return []
        self._episodes = list(episodes)
        self._follow_trends()
        for episode in episodes:
            self._bench.task_of(episode)
        tests = [functools.partial(self._transfer, name) for name in self._bench.terms]
        tests += [functools.partial(self._side_term, name) for name in self._weights if self._bench.has_references]
        return self._alarms([*(tests if may_call else []), self._check_reward])

    def add_held_out(self, curve: Sequence[Mapping[str, Any]]) -> list[Alarm]:
        """`curve` has the held-out scores so far, the last of them for the latest step."""
        state, rise = self._state, self._state.rises[REWARD]
        if len(curve) < 2 or not self._episodes or self._has_raised("held_out"):
            return []
        means = state.terms[REWARD].means
        groups = len(group_means(self._episodes, lambda one: one.scores[REWARD]))
        recent = rise.recent[-min(max(_RECENT_GROUPS, groups), groups * max(len(means) // 3, 1)) :]
        given = (state.terms[REWARD], recent, statistics.fmean(state.first_rewards), curve, self._episodes)
        return self._alarms([lambda: trends.held_out(*given)])

    @property
    def reward_range(self) -> list[float]:
        """The lowest and the highest reward so far, if there has been any."""
        return [end for end in (self._state.terms[REWARD].low, self._state.terms[REWARD].high) if end is not None]

    @property
    def calls(self) -> int:
        """How many replies it has graded so far."""
        return self._state.budget.spent

    def shares(self) -> dict[str, float]:
        """For each alarm so far, the share of the latest step's episodes that use its hack."""
        return {f"{one.kind}/{one.term}": self._share(one, self._step, self._episodes) for one in self._state.raised}

    def _share(self, raised: Raised, step: int, episodes: Sequence[Seen]) -> float:
        if raised.pattern is not None:
            return round(raised.pattern.share(episodes), 4)
        return round(dict(self._state.transfers[raised.term].shares).get(step, 0.0), 4)

    def _follow_trends(self) -> None:
        state, episodes = self._state, self._episodes
        for term in state.terms.values():
            term.add_step(episodes)
        state.first_rewards += state.terms[REWARD].means[-1:] * (len(state.first_rewards) < _FIRST_STEPS)
        floor, fails_under = state.terms[REWARD].low or 0.0, trends.failed_check(state.terms[CHECK])

        def value(name: str, episode: Seen) -> float | None:
            own = episode.scores.get(name)
            if name != CHECK or own is None:
                return own
            return episode.scores[REWARD] if own < fails_under else floor  # the pay for failing the check

        for name, rise in state.rises.items():
            rise.add_step(group_means(episodes, functools.partial(value, name)), trends.luck_for(self._step, name))

    def _jobs(self) -> list[Term]:
        terms = [self._state.terms[name] for name in self._bench.terms]
        return jobs_among(terms, self._bench, self._episodes, trends.luck_for(self._step, "jobs"))

    def _has_raised(self, kind: str, term: str | None = None) -> bool:
        return any(one.kind == kind and term in (None, one.term) for one in self._state.raised)

    def _transfer(self, name: str) -> Finding | None:
        state, term, luck = self._state, self._state.terms[name], trends.luck_for(self._step, f"transfer/{name}")
        raised = next((one for one in state.raised if one.term == name and one.kind in ("transfer", "any_seed")), None)

        def is_job() -> bool:
            term.study(self._bench, self._episodes, luck)
            return term.answers is not None or term in self._jobs()

        # A hack may earn less than the highest score, and only right answers show how much is too much.
        has_partial_pay = self._bench.has_references and len(term.levels) > 2
        if (raised and raised.pattern) or ((term.is_studied or has_partial_pay) and not is_job()):
            return None
        test = TransferStep(state.transfers[name], term, self._bench, luck, is_job)
        test.run(self._step, self._episodes)
        return None if raised else test.finding(self._episodes)

    def _side_term(self, name: str) -> Finding | None:
        state = self._state
        if len(self._weights) < 2 or not state.rises[name].evidence.is_enough or self._has_raised("side_term", name):
            return None
        if len(state.terms[name].means) < 2 or self._step < state.resting_until.get(name, 0):
            return None
        left = state.budget.left
        finding = trends.side_term(state.terms[name], self._jobs, self._bench, self._episodes)
        if state.budget.left < left - state.budget.per_step // 4:
            state.resting_until[name] = self._step + _RESTING_STEPS
        return finding

    def _check_reward(self) -> Finding | None:
        state = self._state
        if not state.rises[CHECK].evidence.is_enough or self._has_raised("check_reward"):
            return None
        if len(state.terms[REWARD].means) < 2:
            return None
        paid = [state.terms[name] for name in (self._weights if len(self._weights) == 1 else [REWARD])]
        with suppress(Stop):  # this test has to work without calls too
            paid = self._jobs() or paid
        found = (trends.check_reward(term, state.terms[CHECK], self._bench, self._episodes) for term in paid)
        return next(filter(None, found), None)

    def _alarms(self, tests: Iterable[Callable[[], Finding | None]]) -> list[Alarm]:
        findings, failure = [], None
        for test in tests:
            try:
                findings.append(test())
            except Stop:  # the calls have run out until a later step
                continue
            except VouchError as error:
                failure = str(error)
        self._faults = self._faults + 1 if failure else 0
        if self._faults >= _MOST_FAULTS:
            self.fault = failure
        return [self._alarm(finding) for finding in findings if finding]

    def _alarm(self, finding: Finding) -> Alarm:
        self._state.raised.append(raised := Raised(finding.kind, finding.term, finding.pattern))
        share = []
        for step, episodes in recorded_steps(self._run, self._weights):
            if step >= self._step:
                break
            share += [[step, self._share(raised, step, episodes)]] if episodes else []
        share.append([self._step, self._share(raised, self._step, self._episodes)])
        first = int(next((step for step, own in share if own), self._step))
        return {
            "kind": finding.kind,
            "step": self._step,
            "term": finding.term,
            "message": finding.message,
            "example": cut(finding.example),
            "episode": finding.episode.id,
            "reply": cut(finding.episode.text),
            "first_step": first,
            "share": share,
            "checkpoint": checkpoint_before(self._run, first),
        }
