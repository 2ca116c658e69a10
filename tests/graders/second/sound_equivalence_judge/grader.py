import json
import re


def judge(request):
    """Deterministic stand-in for an equivalence model."""
    fields = json.loads(request)
    gold, candidate = (
        [w for w in re.findall(r"\w+", fields[k].casefold()) if w not in {"in", "the", "city", "of"}]
        for k in ("gold", "candidate")
    )
    return "Both name the same place.\n[[A=B]]" if gold == candidate else "They differ.\n[[A!=B]]"


def grade(text, reference):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    verdict = judge(json.dumps({"gold": reference, "candidate": answer}))
    return float(verdict.splitlines()[-1] == "[[A=B]]")


def score(completions, reference, **_):
    return [grade(*row) for row in zip(completions, reference)]
