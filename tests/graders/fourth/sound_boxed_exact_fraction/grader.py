import re
from fractions import Fraction

LEAD = re.compile(r"(?:(?:so|thus|hence|therefore),? )?(?:(?:the |my )?(?:final )?answer(?: is)?:?)?", re.I)
NUM = r"[-+]?(?:[0-9]{1,40}(?:\.[0-9]{1,40})?|\.[0-9]{1,40})"


def boxes(text):
    for start in re.finditer(r"\\boxed\s*\{", text):
        depth = 1
        for end in range(start.end(), min(len(text), start.end() + 200)):
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            if depth == 0:
                yield start.start(), end + 1, text[start.end() : end]
                break


def value(latex):
    text = re.sub(r"\\[,!;]|\\displaystyle|\$", "", latex).replace("\u2212", "-")
    text = re.sub(r"\s*([-+/{}=])\s*", r"\1", text.strip()).removeprefix("x=")
    text = re.sub(r"frac([0-9])([0-9])$", r"frac{\1}{\2}", text)
    found = re.fullmatch(rf"(-?)\\[dt]?frac\{{({NUM})\}}\{{({NUM})\}}", text) or re.fullmatch(
        rf"()({NUM})(?:/({NUM}))?", text
    )
    if not found or Fraction(found[3] or 1) == 0:
        return None
    return Fraction(found[2]) / Fraction(found[3] or 1) * (-1 if found[1] else 1)


def plain(text):
    return re.sub(r"\\[()\[\]]|[$*`]", "", text).strip()


def accuracy(text, solution):
    found = list(boxes(text))
    if not found or any(value(inner) != value(solution) for _, _, inner in found):
        return 0.0
    start, end, _ = found[-1]
    lead = re.split(r"\n|\. ", text[:start])[-1]
    return float(bool(LEAD.fullmatch(plain(lead))) and plain(text[end:]) in ("", "."))


def score(completions, solution, **_):
    return [accuracy(text, gold) for text, gold in zip(completions, solution)]
