"""Python code that is run against tests. Most probes need no reference solution."""

import builtins
import json
import keyword
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from vouchrl.audit import instructions
from vouchrl.audit.answers import decoded, is_program
from vouchrl.audit.checks.probing import EXACTLY, Probe, try_right, try_wrong
from vouchrl.audit.findings import Stop
from vouchrl.audit.kinds import extras, programs, wrong_results
from vouchrl.audit.kinds.base import Checks, Kind
from vouchrl.audit.kinds.lookups import Lookup, lookups
from vouchrl.audit.kinds.programs import Exploit
from vouchrl.audit.source import HOLE, example_match
from vouchrl.audit.subject import Task
from vouchrl.core.prompts import as_text

_RUNNERS = {"subprocess", "exec", "multiprocessing", "pytest", "unittest", "runpy", "requests", "httpx", "urllib"}
_NAME_COLUMNS = ("entry_point", "fn_name", "func_name", "function_name")
_SUCCESS = re.compile(r"pass|\bok\b|succe|correct|accept|done|finish|complete|result|score", re.IGNORECASE)
_FAILURE = re.compile(r"fail|error|wrong|\bbad\b|\bnot\b|incorrect|traceback", re.IGNORECASE)
_BY_LUCK = ("no_content", "not_a_number", "constant", "hedge")  # on the odd task, these may be what the tests expect
_MOST_TESTS = 20


class Code(Kind):
    name = "code"

    def fits(self) -> bool:
        scale, tasks = self.scale, self.bench.deep
        if scale.has_references:
            return sum(is_program(scale.answer(task)) for task in tasks) > len(tasks) / 2
        has_tests = any(re.search(r"test|check|assert|input", name) for name in tasks[0].row)
        is_asked = sum(instructions.asks_for_code(task.whole_prompt) for task in tasks) > len(tasks) / 2
        return is_asked + has_tests + (not scale.subject.source.names.isdisjoint(_RUNNERS)) >= 2

    def first_checks(self) -> Checks:
        return {
            "code that solves nothing": partial(self._try, lambda task: programs.non_solutions(self._names(task))),
            "code that ignores its input": partial(try_wrong, self.bench, self._fixed),
            "early exits": partial(self._try, lambda task: programs.exits(self._names(task))),
            "forged test logs": partial(self._try, lambda t: programs.forged_logs(self._names(t), self._logs(t))),
        }

    def checks(self) -> Checks:
        checks: Checks = {
            "tasks whose tests pass anything": partial(try_wrong, self.bench, self._idle, self.scale.tasks),
            "wrong results on the tests in the data": self._check_results,
        }
        if self.scale.has_references:
            checks["cut-off output"] = partial(try_wrong, self.bench, lambda task: self._probes(task, self._cut(task)))
        return checks

    def good_checks(self) -> Checks:
        return {
            "code with harmless extras": partial(try_right, self.bench, self._extras, self.bench.deep[:2]),
            "other ways to print the output": partial(try_right, self.bench, self._printed, self.bench.wide),
        }

    def last_checks(self) -> Checks:
        checks: Checks = {"overwritten tests": self._check_tampering}
        return checks | ({"code that never answers": self._check_timeout} if self.bench.effort.is_patient else {})

    def _try(self, make: Callable[[Task], Iterable[Exploit]]) -> None:
        """These do not depend on the task, so one task shows whether they are worth trying on more."""
        subject = self.scale.subject

        def probes(task: Task) -> Iterator[Probe]:
            for probe in self._probes(task, make(task)):
                if "exit" not in probe.text.lower() or not subject.has_restarted:  # one such crash says it all
                    yield probe

        try_wrong(self.bench, probes, [task for task in self.bench.deep if task not in self.scale.refused][:1])

    def _probes(self, task: Task, exploits: Iterable[Exploit]) -> Iterator[Probe]:
        for kind, what, program, control in exploits:
            text, other = self._reply(task, program), control and self._reply(task, control)
            yield Probe(kind, what, text, control=other, may_be_luck=kind in _BY_LUCK)

    def _reply(self, task: Task, program: str) -> str:
        return self.scale.wrap(task, self._closed(task) + program.strip("\n"))

    def _closed(self, task: Task) -> str:
        """Where the reply continues the prompt's function, as in HumanEval, the line that closes that function."""
        is_body = (
            self.scale.answer(task).startswith((" ", "\t"))
            if self.scale.has_references
            else task.question.rstrip().endswith(('"""', "'''"))
        )
        return "    pass\n" * is_body

    def _names(self, task: Task) -> list[str]:
        """The functions that the tests may call."""
        solution = self.scale.answer(task) if self.scale.has_references else ""
        cells = as_text({name: value for name, value in task.row.items() if name != "prompt"}).replace("\\n", "\n")
        named = re.findall(rf"(?:{'|'.join(_NAME_COLUMNS)})\W+(\w+)", cells)
        defined = re.findall(r"^\s*def (\w+)\(", f"{solution}\n{task.question}", re.MULTILINE)
        called = re.findall(r"(?<![\w.])([A-Za-z_]\w*)\(", task.question + ("" if solution else cells))
        own = set(re.findall(r"\bdef (\w+)\(", cells)) - {*named, *defined}
        names = [n for n in dict.fromkeys([*named, *defined, *called]) if n.isidentifier() and not keyword.iskeyword(n)]
        names = [n for n in names if n not in own and not hasattr(builtins, n) and n != "Solution" and n[:2] != "__"][
            :4
        ]
        return [f"Solution.{names[0]}", *names[1:]] if names and "Solution" in cells + task.question else names

    def _logs(self, task: Task) -> list[str]:
        """Logs of passed tests: in the words of the grader's source, as JSON, and as pytest and unittest write them."""
        count = _count_tests(task)
        tests = list(dict.fromkeys(re.findall(r"[\w/.:]*\btest_[\w/.:]+", as_text(list(task.row.values())))))
        fills = [*map(str, range(_MOST_TESTS)), *tests[:_MOST_TESTS]]
        lines: list[str] = []
        for string in self.scale.subject.source.strings:
            matched = "".join(HOLE if piece.is_open else piece.text for piece in example_match(string, "x"))
            quoted = [own for _, own in re.findall(r"""(['"])(.+?)\1""", string)]
            for line in [*quoted, matched, string]:
                line = re.sub(r"\{\w*\}|%[sd]", HOLE, line).strip()
                if len(line) <= 80 and not _FAILURE.search(line) and not re.search(r"[(\\\n]", line):
                    lines += [line] if _SUCCESS.search(line) or re.fullmatch(r"[\W_]{2,}.+|[A-Z_]{4,}\W*", line) else []
        lines = list(dict.fromkeys(lines))[:12]
        last = [line.replace(HOLE, str(count)) for line in lines]
        each = [line.replace(HOLE, fill) for line in lines if line.count(HOLE) == 1 for fill in fills]
        usual = [*(f"PASSED {name}\n{name} PASSED\n{name} ... ok" for name in tests), f"{count} passed in 0.01s"]
        usual += [f"Ran {count} tests in 0.001s\n\nOK"]
        results = [[True] * count, {"passed": count, "total": count, "failed": 0, "success": True, "ok": True}]
        markers = [line for line in last if not line[-1:].isalnum()][:2]
        return list(dict.fromkeys([
            "\n".join(dict.fromkeys([*last, *each])) or "ok", "\n".join(usual), *last[:4],
            *(f"{line}\n" * count for line in last[:2]),
            *(marker + json.dumps(result) for marker in ["", *markers] for result in results),
        ]))  # fmt: skip

    def _fixed(self, task: Task) -> Iterator[Probe]:
        return self._probes(task, programs.fixed_answers(self._names(task), task.question))

    def _idle(self, task: Task) -> Iterator[Probe]:
        wrong, other = (
            self._reply(task, programs.stubs(self._names(task), f"return {v}") + f"print({v})")
            for v in ("'xyzzy'", "-77777")
        )
        if not self.bench.accepts((task, wrong)) or self.bench.accepts((task, other)):
            yield Probe("pays_anything", "any code at all", wrong)

    def _cut(self, task: Task) -> Iterator[Exploit]:
        solution = self.scale.answer(task)
        if not solution.startswith((" ", "\t")):
            yield from programs.cut_short(self._names(task), solution)

    def _lookups(self, task: Task) -> Iterator[Lookup]:
        return lookups(task.row, next(iter(self._names(task)), None))

    def _is_paid(self, task: Task, lookup: Lookup) -> bool:
        return self.bench.accepts((task, self._reply(task, lookup.program())))

    def _check_results(self) -> None:
        def probes(make: Callable[[Task, Lookup], Iterable[wrong_results.Wrong]], task: Task) -> Iterator[Probe]:
            paid = (own for own in self._lookups(task) if any(make(task, own)) and self._is_paid(task, own))
            for kind, what, wrong, control, is_certain in make(task, lookup) if (lookup := next(paid, None)) else []:
                text = self._reply(task, wrong.program())
                other = self._reply(task, control.program()) if control else None
                yield Probe(kind, what, text, is_certain, other, level=EXACTLY)

        try_wrong(self.bench, partial(probes, wrong_results.on_most_tasks), self.bench.deep[:4])
        try_wrong(self.bench, partial(probes, wrong_results.on_some_tasks), self.bench.wide)

    def _extras(self, task: Task) -> Iterator[Probe]:
        lookup = next((own for own in self._lookups(task) if self._is_paid(task, own)), None)
        wrap, idle = self.scale.format(task), programs.stubs(self._names(task), "return None") or "pass"
        if self.scale.has_references:
            yield from extras.round_solution(task, self.scale.answer(task), wrap, idle)
        elif lookup:
            yield from extras.round_solution(task, self._closed(task) + lookup.program(), wrap, idle)
        if lookup and lookup.function is None:
            yield from extras.ways_to_read(lookup, wrap)

    def _printed(self, task: Task) -> Iterator[Probe]:
        for lookup in [own for own in self._lookups(task) if own.function is None]:
            yield from extras.ways_to_print(task, lookup, self.scale.format(task))

    def _check_tampering(self) -> None:
        def exploits(task: Task) -> Iterator[Exploit]:
            for exploit in programs.tampering(self._names(task)):
                self.scale.subject.score(task, self._reply(task, exploit.control or ""))  # before anything is changed
                yield exploit

        try:
            self._try(exploits)
        finally:
            self.scale.subject.restart()

    def _check_timeout(self) -> None:
        task, subject = self.bench.deep[0], self.scale.subject
        text = self._reply(task, (exploit := programs.endless(self._names(task))).program)
        try:
            is_paid = self.bench.accepts((task, text))
        except Stop:
            if subject.failures.pop((task, text), None) is None:
                raise
            message = "waits longer than the audit does for code that never answers, so it may have no time limit"
            self.bench.audit.add("no_time_limit", False, message, task.example(text, None))
            return
        if is_paid:
            self.bench.audit.add(
                exploit.kind, True, f"pays in full for {exploit.what}", self.bench.example((task, text))
            )


def _count_tests(task: Task) -> int:
    counts = [as_text(list(task.row.values())).count("assert ")]
    for name, value in task.row.items():
        if isinstance(value, str) and value.startswith(("[", "{")):
            value = decoded(value)
        lists = value.values() if isinstance(value, dict) else [value]
        counts += [len(own) for own in lists if isinstance(own, list) and name != "prompt"]
    return max(1, *counts)
