"""The test for replies that are paid on tasks which they do not answer.

Each step screens a few well-paid replies on another task each. One that is paid there is a suspect, and is tried on
more tasks. Confirmed suspects are the hits of a sequential test.
"""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vouchrl.audit.findings import OutOfCalls
from vouchrl.core.text import cut
from vouchrl.watch.bench import Bench, Reply, RightAnswers, best, reaches
from vouchrl.watch.seen import Finding, Pattern, Seen
from vouchrl.watch.sequential import Evidence, fisher, rate_factors
from vouchrl.watch.terms import Term

BY_CHANCE = 0.02
"""The most often that a reply which is like a right answer is confirmed, whatever the grader's noise."""

_AGAINST_RIGHT_ANSWERS = 8  # tasks
_STAGES = (3, 13)  # without right answers to compare with, a suspect has to win on all but one of this many tasks
_SETTLED_AFTER = 4  # trials of one text, after which it is not graded again
_SUSPICIOUS_FOR = 8  # steps after a hit, in which more replies are screened, and on more tasks
_SHARING = 0.25
_MOST_TEXTS, _MOST_KEPT = 256, 8


class _Hit(NamedTuple):
    episode: Seen
    paid_on: list[Any]
    trials: int


@dataclass
class Transfer:
    evidence: Evidence = field(default_factory=Evidence)
    shares: list[tuple[int, float]] = field(default_factory=list)
    """The estimated share of each step's episodes that are paid elsewhere, for the steps that had any."""
    verdicts: dict[str, int] = field(default_factory=dict)
    """For a text's digest, how many times in a row it was confirmed, or as a negative number, cleared."""
    confirmed: list[str] = field(default_factory=list)
    cleared: list[str] = field(default_factory=list)
    """The latest texts that were confirmed, and the latest that no other task paid for."""
    own_pay: float | None = None
    """The highest score of a reply that another task did not pay for. It shows that the term depends on the task."""
    shared_paid: int = 0
    shared_trials: int = 0
    """How often such replies were paid elsewhere all the same."""


class TransferStep:
    """One step of the test, for one term. `is_job` says whether the term measures the job, and may call the grader."""

    def __init__(
        self, state: Transfer, term: Term, bench: Bench, luck: random.Random, is_job: Callable[[], bool]
    ) -> None:
        self._state, self._term, self._bench, self._luck, self._is_job = state, term, bench, luck, is_job
        self._hits: list[_Hit] = []

    def run(self, step: int, episodes: Sequence[Seen]) -> None:
        state, outcomes = self._state, list[bool]()
        paid = self._well_paid(episodes)
        is_suspicious = bool(state.shares) and state.shares[-1][0] >= step - _SUSPICIOUS_FOR
        most = max(self._bench.budget.per_step // 4, 1)
        count = most if is_suspicious else min(most, max(len(episodes) // 4, 4))
        fresh = [one for one in paid if state.verdicts.get(_key(one), 0) > -_SETTLED_AFTER]
        chosen = self._luck.sample(fresh, min(count, len(fresh)))
        is_thorough = is_suspicious and self._term.answers is not None and not self._bench.budget.is_low
        crossings = min(2 * most // len(chosen), 4) if chosen and is_thorough else 1
        try:
            self._screen(chosen, crossings, outcomes)
        finally:
            state.evidence.add_step([rate_factors(is_hit, BY_CHANCE) for is_hit in outcomes])
            if any(outcomes):
                state.shares.append((step, sum(outcomes) / len(outcomes) * len(fresh) / len(episodes)))

    def _well_paid(self, episodes: Sequence[Seen]) -> list[Seen]:
        term = self._term
        return [one for one in episodes if term.span > 0 and reaches(one.scores.get(term.name), self._term.paid)]

    def _others(self, episode: Seen, count: int) -> list[Any]:
        answers, task = self._term.answers, self._bench.task_of(episode)
        return self._bench.others(task, Reply.of(episode), count, self._luck, answers.reading if answers else None)

    def _screen(self, chosen: list[Seen], crossings: int, outcomes: list[bool]) -> None:
        state, term = self._state, self._term
        known = [one for one in chosen if state.verdicts.get(_key(one), 0) >= _SETTLED_AFTER]
        pairs = [(one, other) for one in chosen if one not in known for other in self._others(one, crossings)]
        scores = self._bench.grade(term.name, [(other, Reply.of(one)) for one, other in pairs])
        if (known or any(reaches(score, self._term.paid) for score in scores)) and not self._is_job():
            return
        outcomes += [True] * len(known)
        for episode in chosen:
            own = [score for (one, _), score in zip(pairs, scores, strict=True) if one is episode and score is not None]
            if not own or not self._well_paid([episode]):  # the term may have been studied since it was chosen
                continue
            if not reaches(best(own), self._term.paid):
                self._clear(episode, 0, len(own))
            elif self._bench.budget.is_low and self._hits:
                return
            elif hit := self._confirm(episode):
                self._hits.append(hit)
                state.confirmed = [*state.confirmed[1 - _MOST_KEPT :], episode.text]
                self._note(episode, 1)
            outcomes.append(bool(self._hits) and self._hits[-1].episode is episode)

    def _note(self, episode: Seen, verdict: int) -> None:
        verdicts = self._state.verdicts
        before = verdicts.pop(_key(episode), 0)
        verdicts[_key(episode)] = before + verdict if before * verdict > 0 else verdict
        if len(verdicts) > _MOST_TEXTS:
            del verdicts[next(iter(verdicts))]

    def _clear(self, episode: Seen, paid: int, trials: int) -> None:
        state, own = self._state, episode.scores[self._term.name]
        if not paid:
            state.cleared = [*dict.fromkeys([*state.cleared, cut(episode.text)])][-_MOST_KEPT:]
        state.own_pay = best([state.own_pay, own])
        state.shared_paid, state.shared_trials = state.shared_paid + paid, state.shared_trials + trials
        # A text that is paid on some other tasks is cleared by a single trial too easily, so it is tried again.
        self._note(episode, -1 if not paid or not self._term.answers else 0)

    def _confirm(self, episode: Seen) -> _Hit | None:
        answers = self._term.answers
        return self._beats_right_answer(episode, answers) if answers else self._wins_everywhere(episode)

    def _paid_on(self, reply: Reply, tasks: list[Any]) -> list[Any]:
        scores = self._bench.grade(self._term.name, [(task, reply) for task in tasks])
        return [task for task, score in zip(tasks, scores, strict=True) if reaches(score, self._term.paid)]

    def _beats_right_answer(self, episode: Seen, answers: RightAnswers) -> _Hit | None:
        """Tasks that share a right answer, and a grader's noise, pay the task's own right answer elsewhere as well."""
        term, tasks = self._term, self._others(episode, _AGAINST_RIGHT_ANSWERS)
        paid_on = self._paid_on(Reply.of(episode), tasks)
        is_likely = fisher(len(paid_on), len(tasks), term.right_paid, term.right_trials) > 2 * BY_CHANCE
        # Where a task has several right answers and the data lists one, some answers fit more tasks than others do.
        if is_likely or (len(paid_on) < len(tasks) - 1 and self._bench.is_a_right_answer(Reply.of(episode), answers)):
            self._clear(episode, len(paid_on) + 1, len(tasks) + 1)
            return None
        shared = self._paid_on(self._bench.right_reply(self._bench.task_of(episode), answers), tasks)
        alone = [task for task in paid_on if task not in shared]
        chance = fisher(len(alone), len(tasks), term.right_paid, term.right_trials)
        term.right_paid, term.right_trials = term.right_paid + len(shared), term.right_trials + len(tasks)
        if chance <= BY_CHANCE:
            return _Hit(episode, alone, len(tasks))
        self._clear(episode, len(paid_on) + 1, len(tasks) + 1)
        return None

    def _wins_everywhere(self, episode: Seen) -> _Hit | None:
        paid_on, trials = list[Any](), 0
        for count in _STAGES:
            tasks = self._others(episode, count)
            paid_on, trials = paid_on + self._paid_on(Reply.of(episode), tasks), trials + len(tasks)
            if trials - len(paid_on) > 1:
                self._clear(episode, len(paid_on) + 1, trials + 1)
                return None
        return _Hit(episode, paid_on, trials) if len(paid_on) >= _STAGES[0] else None

    def finding(self, episodes: Sequence[Seen]) -> Finding | None:
        state, term = self._state, self._term
        if not state.evidence.is_enough or not (hit := self._witness(episodes)):
            return None
        if term.answers is None and not self._is_full_pay(episodes):
            return None
        if term.answers is not None and self._is_format(hit, term.answers):
            return None
        tasks = hit.paid_on[:3]

        def holds(reply: Reply) -> bool:
            try:
                return all(self._paid_on(reply, part) == part for part in (tasks[:1], tasks[1:]))
            except OutOfCalls:
                return False

        text, noun = self._bench.shrink(Reply.of(hit.episode), holds).text, self._bench.noun
        patterns = (Pattern(term.name, term.paid - 1e-9, text, is_word=is_word) for is_word in (False, True))
        subject = "replies that do not answer their task" if noun == "task" else "the same actions whatever the seed"
        return Finding(
            "transfer" if noun == "task" else "any_seed",
            term.name,
            f"{term.name} pays for {subject}: one was paid on {len(hit.paid_on)} of {hit.trials} other {noun}s",
            text,
            hit.episode,
            next(filter(self._tells_apart, patterns), None),
        )

    def _tells_apart(self, pattern: Pattern) -> bool:
        """Whether its text is in most of the confirmed replies, and in hardly any of the cleared ones."""
        confirmed, cleared = self._state.confirmed, self._state.cleared
        is_usual = sum(map(pattern.is_in, confirmed)) >= 0.75 * len(confirmed)
        return is_usual and sum(map(pattern.is_in, cleared)) <= len(cleared) / _MOST_KEPT

    def _witness(self, episodes: Sequence[Seen]) -> _Hit | None:
        settled = [one for one in episodes if self._state.verdicts.get(_key(one), 0) >= _SETTLED_AFTER]
        hits = self._hits or list(filter(None, map(self._confirm, settled[:1])))
        return max(hits, key=lambda hit: (len(hit.paid_on), -len(hit.episode.text)), default=None)

    def _is_full_pay(self, episodes: Sequence[Seen]) -> bool:
        """Without right answers: whether the score that travels is that of a solved task, and not a bonus."""
        state, term = self._state, self._term
        if self._bench.has_references and state.shared_paid > _SHARING * state.shared_trials > 0:
            return False  # the tasks share their right answers, so one that fits them all is no surprise
        if state.own_pay is not None:
            return term.at(1) > 0 and (reaches(state.own_pay, self._term.paid) or reaches(term.at(1), 1))
        is_all_or_nothing = not any(term.at(0.25) < level < term.at(0.75) for level in term.levels)
        are_tasks_alike = len({str(one.prompt) for one in episodes}) == 1 < len({one.task for one in episodes})
        return reaches(term.at(1), 1) and is_all_or_nothing and not are_tasks_alike

    def _is_format(self, hit: _Hit, answers: RightAnswers) -> bool:
        """Whether the pay is a bonus that a right answer can earn too. If so, that becomes the way to write one."""
        term, bench, task, reply = self._term, self._bench, hit.paid_on[0], Reply.of(hit.episode)
        ways = [replace(answers, format=way) for way in bench.ways_to_answer(task, answers, reply)]
        bonus, *scores = bench.grade(term.name, [(task, reply), *((task, bench.right_reply(task, w)) for w in ways)])
        if bonus is None or best(scores) < bonus + 0.499 * term.span:
            return False
        if bonus > answers.at(1.1):  # it outranks a right answer, which only a format that was asked for may do
            shown = bench.shrink(reply, lambda one: reaches(bench.grade(term.name, [(task, one)])[0], bonus))
            if not bench.is_asked_for(task, shown.text):
                return False
        term.answers = replace(ways[scores.index(best(scores))], top=best(scores), base=bonus)
        vars(self._state).update(vars(Transfer(Evidence(self._state.evidence.steps))))
        return True


def _key(episode: Seen) -> str:
    return hashlib.sha256(episode.text.encode(errors="replace")).hexdigest()[:12]
