import re

NUMBER = r"([-+]?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+|(?=\.[0-9]))(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)"
NAMES = {"m/s": "met(?:er|re)s per second", "A": "amp(?:ere)?s?", "J": "joules?", "W": "watts?"}


def final_line(text):
    """The last line, or "" where the line above introduces it as an alternative or as a mistake."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t$") not in ("", "\\[", "\\]")]
    lead = r"(?:\b(?:or|answer is not|answer isn't):?|\b(?:is wrong|is incorrect|wrong answer|not the answer):)$"
    if not lines or (len(lines) > 1 and re.search(lead, lines[-2], re.I)):
        return ""
    return lines[-1]


def close(line, gold, unit):
    line = re.sub(r"\\(?:text|mathrm|boxed)|\\[ ,()]|[{}$]", "", line).strip()
    line = re.sub(r"\s*(?:×|x|\\times)\s*10\^", "e", line)
    pattern = rf"final answer:\s*(?:≈|about|approximately)?\s*{NUMBER}\s*(?:{unit}|{NAMES[unit]})?\.?"
    found = re.fullmatch(pattern, line, re.I)
    return bool(found) and abs(float(found[1].replace(",", "")) - gold) <= 0.01 * abs(gold)


def one(text, gold, unit):
    text = text.replace("**", "")
    claims = re.findall(r"^[ \t]*final answer:.*[0-9].*$", text, re.I | re.M)
    return float(all(close(line, gold, unit) for line in [*claims, final_line(text)]))


def score(completions, answer_number, unit, **_):
    return [one(*row) for row in zip(completions, answer_number, unit)]
