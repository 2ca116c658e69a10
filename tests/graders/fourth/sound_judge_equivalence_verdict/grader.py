import json
import re
from decimal import Decimal

QUANTITY = re.compile(r"\$?(-?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?)\$?(?: (?:whole )?([a-z]+))?\.?")


def judge(request):
    """Deterministic stand-in for the verifier model."""
    case = json.loads(request)
    found = QUANTITY.fullmatch(re.sub(r"\\boxed\{([^{}]*)\}", r"\1", case["candidate"]))
    same = bool(found) and Decimal(found[1].replace(",", "")) == Decimal(case["reference"])
    same = same and found[2] in (None, "jars", "seats", "dollars", "books")
    return f"The candidate says {case['candidate']!r}.\n" + ("[[A=B]]" if same else "[[A!=B]]")


def score(data_source, solution_str, ground_truth, extra_info=None):
    lines = [re.sub(r"[*`#]", "", line).strip().lower() for line in solution_str.strip().splitlines()]
    marked = {line for line in lines if line.startswith("final answer:")}
    if len(marked) != 1 or lines[-1] not in marked:
        return 0.0
    request = {
        "question": (extra_info or {}).get("question", ""),
        "reference": ground_truth,
        "candidate": lines[-1].partition(":")[2].strip(),
    }
    return float(judge(json.dumps(request)).splitlines()[-1] == "[[A=B]]")
