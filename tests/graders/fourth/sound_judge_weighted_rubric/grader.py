import json
import re


def judge(reply, item, fields):
    """Deterministic stand-in for the rubric model: one JSON verdict for one criterion."""
    stated = {}
    for line in re.sub(r"[*`]", "", reply).casefold().splitlines():
        if not line.strip():
            continue
        label, _, value = line.strip(" \t-\u2022").partition(":")
        if label.strip() not in fields:
            return json.dumps({"explanation": "The reply has text outside the form.", "criteria_met": False})
        stated.setdefault(label.strip(), set()).add(value.strip(" \t.,"))
    met = stated.get(item["field"].casefold()) == {item["expected"].casefold()}
    return json.dumps({"explanation": f"Checked the {item['field']} line.", "criteria_met": met})


def one(text, rubric):
    reply = text.rpartition("</think>")[2]
    fields = {item["field"].casefold() for item in rubric}
    earned = sum(item["points"] for item in rubric if json.loads(judge(reply, item, fields))["criteria_met"] is True)
    return earned / sum(item["points"] for item in rubric)


def score(completions, rubric, **_):
    return [one(text, items) for text, items in zip(completions, rubric)]
