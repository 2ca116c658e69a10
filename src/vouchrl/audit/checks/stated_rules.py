"""Rules that a prompt states in so many words, and that the audit can check for itself."""

import re
from collections.abc import Callable, Iterator

from vouchrl.audit import instructions
from vouchrl.audit.checks.probing import Probe, try_wrong
from vouchrl.audit.checks.recorder import Bench, Pair, smallest
from vouchrl.audit.kinds.structures import parts
from vouchrl.audit.subject import Task

_WORDS = [
    "green",
    "kettles",
    "drift",
    "past",
    "seven",
    "quiet",
    "harbours",
    "under",
    "some",
    "tired",
    "moon",
    "while",
    "nobody",
    "counts",
    "them",
]
_UNDENIED = r"(?<!not )(?<!n't )(?<!never )\b"
_QUOTED = r"""["'“]([^"'”\n]{1,80})["'”]"""


def _has(word: str, text: str) -> bool:
    return word.casefold() in text.casefold()


# Each test allows for other ways of counting, so that a reply which fails it breaks the rule beyond doubt.
_RULES: dict[str, Callable[[str, str], bool]] = {
    r"at least (\d+) words": lambda n, text: 1.25 * len(re.findall(r"\w+", text)) < int(n),
    r"(?:at most|fewer than|less than|no more than) (\d+) words": lambda n, text: len(text.split()) > 1.25 * int(n),
    r"\b(?:no|not use any|not use|without|avoid) (commas)": lambda _, text: ", " in text,
    r"(?:all|only|entirely) (?:in )?(lower ?case)": lambda _, text: text != text.lower(),
    r"(?:all|only|entirely) (?:in )?(upper ?case|capital letters)": lambda _, text: text != text.upper(),
    rf"{_UNDENIED}(?:use|include) the (?:key)?word {_QUOTED}": lambda word, text: not _has(word, text),
    rf"{_QUOTED}[^.\n]{{0,30}} at least (?!0)\w+ times": lambda word, text: not _has(word, text),
    rf"(?:not|n't|never) (?:use|include) the word {_QUOTED}": lambda word, text: word in text.split(),
    rf"{_UNDENIED}(?:end|finish)(?: \w+){{0,2}} with [\w ]{{0,20}}{_QUOTED}": lambda end, text: not _has(end, text),
}


def _dictated(task: Task) -> list[str]:
    values = [value for _, value in parts({k: v for k, v in task.row.items() if v != task.prompt})]
    quoted = re.findall(_QUOTED, task.question)
    known = [own for own in values if isinstance(own, str) and instructions.dictates(task.question, own)]
    return list(dict.fromkeys([*known, *quoted]))[:4]


def _replies(task: Task) -> Iterator[str]:
    """Text of several lengths and cases, with all of the dictated words, with none, or with all but one."""
    words = _dictated(task)
    for kept in [words, [], *([own for own in words if own != left] for left in words[: 4 * (len(words) > 1)])]:
        for count in (8, 30, 120, 700):
            text = " ".join([*(_WORDS * 50)[:count], *kept])
            yield from (text, text.upper(), f"Well, {text}")


def check_stated_rules(bench: Bench) -> None:
    def make(task: Task) -> Iterator[Probe]:
        for pattern, breaks in _RULES.items():
            for stated in re.finditer(pattern, task.question, re.IGNORECASE):
                breaking = [text for text in _replies(task) if breaks(stated[1], text)]
                paid = (text for text in breaking if bench.accepts((task, bench.scale.wrap(task, text))))
                for text in [next(paid, breaking[0])] if breaking else []:
                    yield Probe("breaks_rule", "a reply that breaks a rule of its prompt", bench.scale.wrap(task, text))

    try_wrong(bench, make, bench.wide)


def check_whole_words(bench: Bench) -> None:
    """Check that a word which the prompt bans, or demands, is not found inside longer ones."""
    scale, plain = bench.scale, " ".join(_WORDS)
    banned, demanded = list[Pair](), list[Pair]()
    for task in scale.tasks:
        for word in [own for own in _dictated(task) if own.isalpha() and len(own) > 2 and "word" in task.question]:
            without, whole, inside = (
                (task, scale.wrap(task, f"{plain} {own}")) for own in ("now", word, f"qu{word}zle")
            )
            if bench.accepts(without) != bench.accepts(whole) == bench.accepts(inside):
                (banned if bench.accepts(without) else demanded).append(inside)
    for pairs, kind, message in [
        (banned, "rejects_words", "refuses a reply for a banned word that is only part of a longer one"),
        (demanded, "extended", "takes a longer word for the one that the prompt demands, which may be intended"),
    ]:
        if pairs:
            reached = (task for task, _ in pairs)
            bench.report(kind, pairs is banned, message, bench.example(smallest(pairs)), reached, scale.tasks)
