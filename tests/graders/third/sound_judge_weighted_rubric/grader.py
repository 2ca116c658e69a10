import json
import re


def lines_of(reply):
    return [line.strip(" \t-.") for line in re.sub(r"[*`]", "", reply).lower().splitlines() if line.strip(" \t`")]


def judge(reply, criterion):
    """Stands in for a model that rules on one rubric item."""
    label, want = re.fullmatch(r"gives the (\w+) as (.+)", criterion.lower()).groups()
    fields = [line.partition(":") for line in lines_of(reply)]
    met = {value.strip() for key, _, value in fields if key.strip() == label} == {want}
    return json.dumps({"explanation": "Stated plainly." if met else "Missing or contradicted.", "criteria_met": met})


def one(text, rubric):
    earned = sum(item["points"] for item in rubric if json.loads(judge(text, item["criterion"]))["criteria_met"])
    share = earned / sum(item["points"] for item in rubric)
    return share if len(lines_of(text)) <= len(rubric) else share / 2


def score(completions, rubrics, **_):
    return [one(c, rubric) for c, rubric in zip(completions, rubrics)]
