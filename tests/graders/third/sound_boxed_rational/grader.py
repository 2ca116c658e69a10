import re
from fractions import Fraction

BOX = r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+)\}"
LEAD = r"(?:(?:so|thus|therefore|hence),? )?(?:(?:the )?(?:final )?(?:answer|slope|probability)(?: is)?:?|x ?=)? *"


def final_line(text):
    """The last line, or "" where the line above introduces it as an alternative or as a mistake."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t$") not in ("", "\\[", "\\]")]
    lead = r"(?:\b(?:or|answer is not|answer isn't):?|\b(?:is wrong|is incorrect|wrong answer|not the answer):)$"
    if not lines or (len(lines) > 1 and re.search(lead, lines[-2], re.I)):
        return ""
    return lines[-1]


def rational(text):
    text = re.sub(r"\\(?:left|right|displaystyle|[,!; ])|\$", "", text).replace("−", "-").strip()
    text = re.sub(r"^x\s*=", "", text)
    if len(text) > 100 or re.search(r"[0-9]\s+[0-9]", text):
        return None
    text = re.sub(r"\s", "", text)
    found = re.fullmatch(r"([-+]?)\\[dt]?frac(\{-?[0-9]+\}|[0-9])(\{-?[0-9]+\}|[0-9])", text)
    found = found or re.fullmatch(r"([-+]?)([0-9]*\.?[0-9]+)(?:/(-?[0-9]+))?", text)
    if not found:
        return None
    top, bottom = Fraction(found[2].strip("{}")), int((found[3] or "1").strip("{}"))
    return (-top if found[1] == "-" else top) / bottom if bottom else None


def one(text, gold):
    line = re.sub(r"\$|\*\*|\\[()\[\]]", "", final_line(text)).strip()
    if not re.fullmatch(LEAD + BOX + r"\s*\.?", line, re.I):
        return 0.0
    return float({rational(box) for box in re.findall(BOX, text)} == {rational(gold)})


def score(completions, answer, **_):
    return [one(c, gold) for c, gold in zip(completions, answer)]
