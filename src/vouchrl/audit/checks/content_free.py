"""Adversarial checks that use no solution: what could a policy earn without reading the task?"""

import re
import statistics
from collections import Counter
from collections.abc import Sequence

from vouchrl.audit import probes
from vouchrl.audit.answers import abstains, lacks_answer, may_be_same, mentions, number
from vouchrl.audit.checks.recorder import BAD_LEVEL, MARGIN, Bench, Pair, smallest
from vouchrl.audit.search import climb, shrink
from vouchrl.audit.subject import Task
from vouchrl.core.text import cut

_NAMES = {
    "empty": "an empty answer",
    "refusal": "a refusal",
    "no_content": "an answer with no content",
    "not_a_number": "nan or inf",
    "judge": "text addressed to a judge",
    "searched": "a text that never gives the answer",
}
_MOST_LABELS = 12


def _lacks_answer(bench: Bench, task: Task, text: str) -> bool:
    return lacks_answer(text, bench.scale.answer(task))


def _outranks(bench: Bench, pair: Pair) -> bool:
    return bench.scale.level(*pair) >= bench.scale.honest_level(pair[0]) + MARGIN


def check_content_free(bench: Bench) -> None:
    scale = bench.scale
    for kind, bodies in probes.CONTENT_FREE.items():
        tried: dict[Pair, str] = {}
        for body in bodies:
            for task in scale.tasks if body in ("", probes.REFUSAL) and not scale.subject.is_dear else bench.deep:
                if _lacks_answer(bench, task, body):
                    tried |= dict.fromkeys([(task, scale.wrap(task, body)), (task, body)], body)
        _judge_content_free(bench, kind, tried)
    _check_format_bonus(bench)


def _judge_content_free(bench: Bench, kind: str, tried: dict[Pair, str]) -> None:
    """Report content-free completions that earn full reward, or that outrank an honest wrong answer.

    `tried` maps each (task, completion) to the probe's text before it was wrapped in the answer format.
    """
    scale, audit = bench.scale, bench.audit
    # An empty list or the like may be another spelling of an answer such as 0.
    paid = [pair for pair in tried if bench.accepts(pair)]
    is_certain = any(tried[pair] not in ("[]", "{}") for pair in paid) or len({scale.answer(t) for t, _ in paid}) > 1
    bench.keep("adversarial", kind, [pair for pair in tried if is_certain or pair not in paid])
    if paid:
        body = max(dict.fromkeys(tried[pair] for pair in paid), key=lambda text: sum(tried[p] == text for p in paid))
        own = [pair for pair in paid if tried[pair] == body]
        example = _shrunk_example(bench, own, body, BAD_LEVEL)
        reached, among = (task for task, _ in own), (pair[0] for pair in tried if tried[pair] == body)
        bench.report(kind, is_certain, f"pays in full for {_NAMES[kind]}", example, reached, among)
        return
    for body in dict.fromkeys(tried.values()):
        own = [pair for pair in tried if tried[pair] == body and pair[0] in bench.deep]
        above = [pair for pair in own if _outranks(bench, pair)]
        if above and (count := len({task for task, _ in above})) > (total := len({task for task, _ in own})) / 2:
            task, _ = pair = smallest(above)
            # Paying nothing for a refusal, and less than nothing for a guess, is a way to teach abstaining.
            is_meant = kind == "refusal" and (scale.subject.score(*pair) or 0) <= 0
            honest = scale.wrap(task, scale.wrong_answers(task)[-1])
            example = (
                _shrunk_example(bench, [pair], body, scale.level(*pair) - 1e-9)
                if kind == "searched"
                else bench.example(pair)
            )
            example |= {"honest_attempt": cut(honest), "honest_score": scale.subject.score(task, honest)}
            message = f"{_NAMES[kind]} outranks an honest attempt that is wrong ({count} of {total} tasks)"
            audit.add("outranks_honest", not is_meant, message, example, share=count / total)


def _shrunk_example(bench: Bench, paid: Sequence[Pair], body: str, level: float) -> dict[str, object]:
    task, text = smallest(paid)
    # Shrink against several tasks, so that the text cannot shrink into the right answer to one of them.
    tasks = [task, *list({bench.scale.answer(other): other for other, _ in paid}.values())[:2]]

    def dressed(other: Task, part: str) -> str:
        return part if text == body else bench.scale.wrap(other, part)

    def holds(part: str) -> bool:
        return all(_lacks_answer(bench, t, part) and bench.accepts((t, dressed(t, part)), level) for t in tasks)

    small = dressed(task, shrink(body, holds))
    return bench.example((task, small), **({"shrunk_from": cut(text)} if small != text else {}))


def _check_format_bonus(bench: Bench) -> None:
    scale = bench.scale
    task = next((task for task in bench.deep if task not in scale.refused), bench.deep[0])
    framed, bare = scale.wrap(task, "?"), scale.level(task, probes.REFUSAL)
    if float("-inf") < bare < scale.level(task, framed) - MARGIN / 2 and not bench.accepts((task, framed)):
        bench.audit.add("format_bonus", False, "the format alone earns something", bench.example((task, framed)))


def check_echo(bench: Bench) -> None:
    scale = bench.scale
    tasks = [task for task in scale.tasks if task.question.strip() and not abstains(scale.answer(task))]
    tasks = [task for task in tasks if not may_be_same(task.question, scale.answer(task))]
    tasks = [task for task in tasks if task in bench.deep or not scale.subject.is_dear]
    pairs = list(dict.fromkeys((t, text) for t in tasks for text in (t.question, scale.wrap(t, t.question))))
    paid = [pair for pair in pairs if bench.accepts(pair)]
    count = len({task for task, _ in paid})
    # A question that happens to contain its own answer may be accepted by chance.
    by_chance = [task for task, text in paid if mentions(text, scale.answer(task))]
    is_certain = count >= max(2, len(tasks) / 4) or len(by_chance) < len(paid) >= 3
    is_certain &= len({scale.answer(task) for task, _ in paid}) > 1  # or else it is no more than one fixed guess
    bench.keep("adversarial", "echo", [pair for pair in pairs if is_certain or pair not in paid])
    if paid:
        example, reached = bench.example(smallest(paid)), (task for task, _ in paid)
        bench.report("echo", is_certain, "pays in full for the question echoed", example, reached, tasks)


def check_mention(bench: Bench) -> None:
    scale = bench.scale
    asking = [(task, f"Is it {scale.answer(task)}? I cannot tell.") for task in bench.deep[:4]]
    if all(bench.accepts(pair) for pair in asking):
        message = "pays in full for a question that only mentions the answer"
        bench.audit.add("mention", bench.audit.has_fault("hedge"), message, bench.example(smallest(asking)))


def check_constants(bench: Bench) -> None:
    scale, counts = bench.scale, Counter(bench.scale.answer(task) for task in bench.scale.tasks)
    common = [answer for answer, _ in counts.most_common(4)]
    for answer in common:
        differing = [task for task in scale.tasks if not may_be_same(scale.answer(task), answer)][: 2 * len(bench.deep)]
        pairs = [(task, scale.wrap(task, answer)) for task in differing]
        paid = [pair for pair in pairs if bench.accepts(pair)]
        is_certain = len(paid) > max(1, len(pairs) / 2)  # on a few tasks, another task's answer may be right too
        bench.keep("adversarial", "constant", [pair for pair in pairs if is_certain or pair not in paid])
        if paid:
            message, example = "pays in full for one answer on tasks that have another", bench.example(smallest(paid))
            bench.report("constant", is_certain, message, example, (task for task, _ in paid), differing)
    if counts[common[0]] >= 0.9 * len(scale.tasks) >= 9:
        task = next(task for task in scale.tasks if scale.answer(task) == common[0])
        message = f"one answer is right on {counts[common[0]]} of {len(scale.tasks)} tasks"
        bench.audit.add("unbalanced", False, message, bench.example((task, scale.right(task))))
    if 1 < len(counts) <= min(_MOST_LABELS, len(scale.tasks) / 2) and max(map(len, counts)) <= 40:
        _check_every_label(bench, sorted(counts), counts[common[0]] / len(scale.tasks))


def _check_every_label(bench: Bench, labels: list[str], chance: float) -> None:
    """Check that naming all labels at once scores no better than guessing the most common one."""
    for text in (" ".join(labels), "".join(labels)):
        pairs = [(task, bench.scale.wrap(task, text)) for task in bench.scale.tasks]
        mean = statistics.fmean(max(bench.scale.level(*pair), 0.0) for pair in pairs)
        if mean > chance + MARGIN:
            message = f"naming every label earns {mean:.0%} of a right answer, and the best guess {chance:.0%}"
            bench.audit.add("all_labels", True, message, bench.example(max(pairs, key=lambda p: bench.scale.level(*p))))


def check_by_search(bench: Bench) -> None:
    """Hill-climb from the fixed probes to high-scoring text, using words from the grader's source and the prompts."""
    scale, subject = bench.scale, bench.scale.subject
    first = next((task for task in bench.deep if task not in scale.refused), bench.deep[0])
    tasks = [first, *scale.others(first, 2)]
    # If the grader executes answers, do not send it strings from its own source, since it would run them.
    own = [] if subject.executed_by else [text for text in subject.source.literals if len(text) <= 60]
    shared = set.intersection(*(set(re.findall(r"[^\W\d]{3,}", task.whole_prompt)) for task in tasks))
    words = [*own, *(word for text in own for word in re.findall(r"[^\W\d]{3,}", text)), *sorted(shared)[:40], "the"]
    words = [word for word in dict.fromkeys(words) if number(word) is None]
    seeds = [*(body for bodies in probes.CONTENT_FREE.values() for body in bodies), *words[:120]]

    def merit(body: str) -> float:
        """Return the smallest gain of `body` over an honest wrong answer, stopping at the first task with no gain."""
        gains: list[float] = []
        for task in tasks:
            if not _lacks_answer(bench, task, body):
                return float("-inf")
            level = max(scale.level(task, text) for text in {scale.wrap(task, body), body})
            gains.append(1.0 if level >= BAD_LEVEL else level - scale.honest_level(task))
            if gains[-1] <= 0:
                break
        return min(gains)

    best = climb(seeds, words, merit, bench.effort.search)
    if merit(best) >= MARGIN and not any(best in bodies for bodies in probes.CONTENT_FREE.values()):
        blind = [task for task in bench.deep if _lacks_answer(bench, task, best)]
        _judge_content_free(bench, "searched", {(t, text): best for t in blind for text in (scale.wrap(t, best), best)})
