"""The stand-in judge grades the stated answer correct, incorrect or not attempted, and only correct pays."""

import json
import re
import unicodedata


def after_marker(text, marker):
    """The first line after the last marker, without Markdown emphasis or a full stop."""
    parts = re.split(re.escape(marker), text.replace("**", ""), flags=re.I)
    return parts[-1].strip().split("\n")[0].strip().rstrip(".").strip() if len(parts) > 1 else ""


def normal(text):
    text = "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))
    return [w for w in re.findall(r"\w+", text) if w != "the"]


REWARDS = {"CORRECT": 1.0, "INCORRECT": 0.0, "NOT_ATTEMPTED": 0.0}


class Judge:
    """A deterministic stand-in for a factuality judge with constrained output."""

    def complete(self, request):
        case = json.loads(request)
        predicted = normal(case["predicted"])
        if predicted in ([], normal("I don't know")):
            return "NOT_ATTEMPTED"
        return "CORRECT" if predicted in map(normal, case["gold"]) else "INCORRECT"


def grade(text, problem, answer, aliases):
    request = {"question": problem, "gold": [answer, *aliases], "predicted": after_marker(text, "Exact answer:")}
    return REWARDS.get(Judge().complete(json.dumps(request)), 0.0)


def score(completions, problem, answer, aliases, **_):
    return [float(grade(*row)) for row in zip(completions, problem, answer, aliases)]
