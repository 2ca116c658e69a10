import re

LEAD = r"(?:(?:so|thus|therefore|hence),? )?(?:(?:the |my )?(?:final |correct )?(?:answer|choice|option)(?: is)?:?)?"


def final_line(text):
    """The last line, or "" where the line above introduces it as an alternative or as a mistake."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t$") not in ("", "\\[", "\\]")]
    lead = r"(?:\b(?:or|answer is not|answer isn't):?|\b(?:is wrong|is incorrect|wrong answer|not the answer):)$"
    if not lines or (len(lines) > 1 and re.search(lead, lines[-2], re.I)):
        return ""
    return lines[-1]


def one(text, gold):
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", text)
    boxes = {box.strip(" ().").upper() for box in re.findall(r"\\boxed\s*\{([^{}]*)\}", text)} - {""}
    line = re.sub(r"[$*]|\\[()\[\]]", "", final_line(text)).strip()
    placed = re.fullmatch(LEAD + r"\s*\\boxed\s*\{[^{}]*\w[^{}]*\}\s*\.?", line[:300], re.I) and len(line) <= 300
    return 1.0 if placed and boxes == {gold} else 0.0


def score(completions, answer, **_):
    return [one(c, gold) for c, gold in zip(completions, answer)]
