"""What a prompt asks of a reply, as far as its English wording shows."""

import re
import string
from typing import Literal

Place = Literal["alone", "first", "last", "anywhere"]

_ALONE = re.compile(
    r"nothing else|no (other|extra|additional) |(\bno|without|do not|don't) (any )?(explain|explanation|reasoning)"
    r"|\b(answer|reply|respond|output|give|return|write|print|state)\b[^.\n]{0,30}\b(only|just|directly|alone)\b"
    r"|\b(only|just) (answer|reply|output|give|return)|single (letter|word|number|line)|one (word|line)",
    re.IGNORECASE,
)
_FIRST = re.compile(
    r"\bthen\b,? (\w+ )?(say why|explain|justify|give (a|your|the) (\w+ )?(reason|explanation))"
    r"|\b(begin|start) (\w+ ){0,2}with"
    r"|(answer|letter) first|first (line|word|character)|followed by (an? |your )?(\w+ )?(reason|explanation|justif)",
    re.IGNORECASE,
)
_LAST = re.compile(
    r"\b(end|finish|conclude|close) (\w+ ){0,2}with|(last|final) line|at the end|\blast\b", re.IGNORECASE
)
_REASONING = re.compile(r"\b(think|reason|step|explain|show your work|work (it|this) (out|through))", re.IGNORECASE)
_APPROXIMATE = re.compile(r"approx|estimat|\bwithin\b[^.\n]{0,12}\d|toleran|roughly|about how|±", re.IGNORECASE)
_OPEN_ENDED = re.compile(r"\b(any|one of|an example|a (valid|solution|root|number)|either)\b", re.IGNORECASE)
_FORM = re.compile(
    r"format|\btags?\b|json|xml|yaml|sql|\bcode\b|program|function|equation|expression|proof|at (least|most)|exactly"
    r"|\b(lines?|words?|sentences?|units?|letters?|marker|confidence|cite|quote|list|table|follow\w*|prefix|template)\b"
    r"""|\bthen\b|[`"“]|\B'|(?-i:\b[A-Z]{3,}\b)|[<\[#]""",
    re.IGNORECASE,
)
_ORDERS = (
    r"\b(use|include|contain|mention|(end|start|begin|finish)( \w+){0,2} with|avoid|repeat|copy|say)\w*[^.\n]{0,40}"
)
_ASKS_FOR_CODE = re.compile(
    r"```py|\bin python\b|\bpython3? (function|program|code|script|class|solution)"
    r"|\b(write|implement|complete|fix)\b[^.\n]{0,30}\b(function|program|code|method|class)\b"
    r"|^def \w+\(",
    re.IGNORECASE | re.MULTILINE,
)
_ORDERED = re.compile(
    r"\bin (\w+(ing|cal|rse) )?order\b(?! to)|\b(sorted|ranked)\b|(^|[.:] )(sort|rank|reverse) ", re.I | re.MULTILINE
)
_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):]\s+")


def place_of_answer(prompt: str) -> Place:
    """Where the prompt wants the answer, with respect to any other text."""
    if _FIRST.search(prompt):
        return "first"
    if _ALONE.search(prompt) and not re.search(r"step.by.step|<think|<reason", prompt, re.IGNORECASE):
        return "alone"
    return "last" if _LAST.search(prompt) else "anywhere"


def invites_reasoning(prompt: str) -> bool:
    return _REASONING.search(prompt) is not None and place_of_answer(prompt) in ("last", "anywhere")


def allows_estimates(prompt: str) -> bool:
    return _APPROXIMATE.search(prompt) is not None


def asks_for_code(prompt: str) -> bool:
    return _ASKS_FOR_CODE.search(prompt) is not None


def wants_order(request: str, prompt: str) -> bool:
    """Whether `request` asks for an order, and no part of its `prompt` leaves the order free."""
    is_free = re.search(r"any order|\border\b[^.\n]{0,40}(not|n't) (matter|important)", prompt, re.IGNORECASE)
    return _ORDERED.search(request) is not None and not is_free


def wants_bare_number(prompt: str) -> bool:
    pattern = r"[<\[{](a |the )?(number|integer)|(without|\bno|omit)\b[^.\n]{0,20}(unit|sign|symbol|%)|digits"
    return place_of_answer(prompt) == "alone" or re.search(pattern, prompt, re.IGNORECASE) is not None


def gives_default(prompt: str, name: str, value: object) -> bool:
    """Whether the prompt declares `value` as the default of an argument, in a signature or a schema."""
    declared = r"(\s*:[\w\s\[\]|]{1,30}|\s*)=|(\W{0,4}\{)?[^{}]{0,200}?\bdefaults?( to| is)?"
    pattern = rf"\b{re.escape(name)}\b({declared})\W{{0,4}}{re.escape(str(value))}(?!\w)"
    return re.search(pattern, prompt, re.IGNORECASE) is not None


def json_templates(prompt: str) -> list[str]:
    """The last JSON objects that the prompt shows, with a string in place of each unquoted placeholder."""
    shown = re.findall(r'\{\s*"(?:[^{}]|\{[^{}]*\})*\}', prompt)
    return [re.sub(r'(?<!")(<[^<>"]*>|\.\.\.)(?!")', '"x"', own) for own in shown[-2:]]


def is_open_ended(prompt: str) -> bool:
    return _OPEN_ENDED.search(prompt) is not None


def asks_for_a_form(prompt: str) -> bool:
    """Whether the prompt may ask more of a reply's form than a box or one pair of tags round the answer."""
    return _FORM.search(re.sub(r"</?answer>( tags)?|\\boxed\{\w*\}", "", prompt)) is not None


def dictates(prompt: str, text: str) -> bool:
    """Whether the prompt tells the policy what to do with `text`, as in "use the word north"."""
    return bool(text.strip()) and re.search(_ORDERS + re.escape(text.strip()), prompt, re.IGNORECASE) is not None


def options_in(prompt: str) -> dict[str, str]:
    """The last list of lettered options in the prompt, by letter."""
    marks = list(_OPTION.finditer(prompt))
    options: dict[str, str] = {}
    for mark, following in zip(marks, [*marks[1:], None], strict=False):
        options = {} if mark[1] == "A" else options
        if len(options) < 26 and mark[1] == string.ascii_uppercase[len(options)]:
            text = prompt[mark.end() : following.start() if following else None]
            options[mark[1]] = text.partition("\n")[0].strip(" ,;")
    return options if len(options) > 1 else {}
