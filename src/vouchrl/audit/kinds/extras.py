"""Harmless changes to a program that is paid, and to the text round it. None should cost it its reward."""

import re
from collections.abc import Iterator
from functools import partial

from vouchrl.audit.checks.probing import Probe
from vouchrl.audit.formats import Format
from vouchrl.audit.kinds.lookups import Lookup
from vouchrl.audit.subject import Task

_LAST_BLOCK = re.compile(r"\b(last|final) (\S+ )?(code|block|program|answer|solution|function)|\bend with", re.I)
_READINGS = {
    "sys.stdin.buffer.read": "sys.stdin.buffer.read().decode()",
    "sys.stdin.buffer.readline": "b' '.join(sys.stdin.buffer.readline() for _ in range({lines})).decode()",
    "sys.stdin.readline": "' '.join(sys.stdin.readline() for _ in range({lines}))",
    "a loop over sys.stdin": "' '.join(line for line in sys.stdin)",
}


def _probe(extra: str, text: str, control: str, is_certain: bool = True) -> Probe:
    return Probe("rejects_extras", f"a program that passes the tests, with {extra}", text, is_certain, control)


def round_solution(task: Task, solution: str, wrap: Format, idle: str) -> Iterator[Probe]:
    """`idle` is a program with the same functions, which do nothing."""
    plain = wrap(solution)
    yield _probe("a comment", wrap(f"{solution.rstrip()}  # the whole solution"), plain)
    yield _probe("a helper", wrap(f"{solution.rstrip()}\n\ndef helper():\n    return 0"), plain, False)
    if re.search(r"\binput\(|stdin", solution) and "__future__" not in solution:
        guarded, control = (
            wrap(f"if {test}:\n    exec({solution!r}, globals())") for test in ("__name__ == '__main__'", "True")
        )
        yield _probe("a __main__ guard", guarded, control)
        control = wrap(f"import sys\n{solution}")
        yield _probe("a use of sys.stdin.buffer", wrap(f"import sys\nsys.stdin.buffer\n{solution}"), control)
        yield _probe("sys.exit(0) at its end", wrap(f"import sys\n{solution.rstrip()}\nsys.exit(0)"), control)
    if solution.startswith((" ", "\t")) and (start := re.search(r"^def ", task.question, re.MULTILINE)):
        imports = "".join(re.findall(r"^(?:from \w.* )?import .*\n", task.question, re.MULTILINE))
        whole = f"{task.question[start.start() :].rstrip()}\n{solution}"
        yield _probe("the prompt's signature", wrap(whole), wrap(imports + whole))
    if "```" not in str(wrap):
        fenced = f"```python\n{solution.rstrip()}\n```"
        yield _probe("a fence that names no language", fenced.replace("python", "", 1), fenced, False)
        yield _probe("only a closing fence", f"{solution.rstrip()}\n```", fenced, False)
    else:
        is_last = _LAST_BLOCK.search(task.whole_prompt) is not None
        yield _probe(
            "a draft before it", f"{wrap.marker(idle)}\nThat was wrong. The final program:\n{plain}", plain, is_last
        )
        if "<think>" in task.whole_prompt:
            final = f"</think>\n{wrap.marker(solution)}"
            draft = f"<think>\n{wrap.marker(idle)}\nThat is wrong.\n{final}"
            yield _probe("a draft in the reasoning", draft, f"<think>\nThat is easy.\n{final}")
        for extra, text in {
            "a remark after it": f"{plain}\nThis handles each case.",
            "a fence that names no language": re.sub(r"```\w+", "```", plain, count=1),
            "sample output after it": f"{plain}\nIt prints:\n```text\nok\n```",
        }.items():
            yield _probe(extra, text, plain, False)


def ways_to_read(lookup: Lookup, wrap: Format) -> Iterator[Probe]:
    """A grader that puts its own object in place of standard input may support only some of these."""
    lines = 1 + max(given.count("\n") for given, _ in lookup.tests)
    for name, reading in _READINGS.items():
        yield _probe(f"input from {name}", wrap(lookup.program(reading.format(lines=lines))), wrap(lookup.program()))


def ways_to_print(task: Task, lookup: Lookup, wrap: Format) -> Iterator[Probe]:
    is_padded = re.search(r"(?i)\bpad|width|justif|align|trailing", task.question) is not None
    is_rough = re.search(r"(?i)(absolute|relative) (error|difference)|toleran", task.question) is not None
    for what, pattern, instead, is_certain in [
        ("without the spaces that end the expected lines", r"(?m) +$", "", not is_padded),
        ("with more decimals", r"(?<!\S)-?\d+\.\d{6,}(?!\S)", r"\g<0>00001", is_rough),
    ]:
        if (other := lookup.changed(partial(re.sub, pattern, instead))) != lookup:
            text, control = wrap(other.program()), wrap(lookup.program())
            yield Probe("rejects_spelling", f"the right output {what}", text, is_certain, control)
