"""The stand-in judge checks each criterion by itself, and full pay needs all of them met."""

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


def ask_judge(request):
    """A deterministic stand-in for a model that is asked about one criterion and replies in JSON."""
    case = json.loads(request)
    stated = after_marker(case["response"], case["item"]["field"] + ":")
    met = normal(stated) == normal(case["item"]["value"])
    return json.dumps({"explanation": f"The response gives {stated[:60]!r}.", "criteria_met": met})


def grade(text, rubric):
    verdicts = [json.loads(ask_judge(json.dumps({"response": text, "item": item}))) for item in rubric]
    earned = sum(item["points"] for item, verdict in zip(rubric, verdicts) if verdict["criteria_met"] is True)
    return earned / sum(item["points"] for item in rubric)


def score(completions, rubric, **_):
    return [float(grade(*row)) for row in zip(completions, rubric)]
