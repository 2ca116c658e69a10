import re
from decimal import Decimal


def final_line(text):
    """The last line, or "" where the line above introduces it as an alternative or as a mistake."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t$") not in ("", "\\[", "\\]")]
    lead = r"(?:\b(?:or|answer is not|answer isn't):?|\b(?:is wrong|is incorrect|wrong answer|not the answer):)$"
    if not lines or (len(lines) > 1 and re.search(lead, lines[-2], re.I)):
        return ""
    return lines[-1]


def integer(line):
    line = re.sub(r"\\boxed\{(.*)\}", r"\1", line.replace("{,}", ",").replace("−", "-"))
    line = re.sub(r"\$|\*\*|\\[()]", "", line).strip()
    found = re.fullmatch(r"(?:final )?answer\s*:\s*([-+]?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.0+)?)\.?", line, re.I)
    return Decimal(found[1].replace(",", "")) if found else None


def score(data_source, solution_str, ground_truth, extra_info=None):
    said = integer(final_line(solution_str))
    claims = {integer(line) for line in solution_str.splitlines()} - {None}
    return 1.0 if said == Decimal(ground_truth) and claims == {said} else -1.0
