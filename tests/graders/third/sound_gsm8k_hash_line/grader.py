import re
from decimal import Decimal

NUMBER = r"####[ \t]*\$?(-?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?)"
CLOSING = re.compile(r"(?:^|[.!0-9]\s+|answer(?: is)?:?\s*)" + NUMBER + r"\.?$", re.I)
MARKED = re.compile(NUMBER + r"\.?[ \t\r,]*(?=$|####|or\b|and\b)", re.M)


def final_line(text):
    """The last line, or "" where the line above introduces it as an alternative or as a mistake."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t$") not in ("", "\\[", "\\]")]
    lead = r"(?:\b(?:or|answer is not|answer isn't):?|\b(?:is wrong|is incorrect|wrong answer|not the answer):)$"
    if not lines or (len(lines) > 1 and re.search(lead, lines[-2], re.I)):
        return ""
    return lines[-1]


def score(data_source, solution_str, ground_truth, extra_info=None):
    text = solution_str.replace("**", "")
    values = {Decimal(n.replace(",", "")) for n in MARKED.findall(text)}
    closing = CLOSING.search(final_line(text))
    right = bool(closing) and values | {Decimal(closing[1].replace(",", ""))} == {Decimal(ground_truth)}
    return {"score": float(right), "acc": right}
