import json


def judge(criterion, reply):
    """Deterministic stand-in for a model that checks one rubric item."""
    field, want = criterion.casefold().split(": ")
    lines = [line.replace("*", "").casefold().partition(":") for line in reply.splitlines()]
    stated = {value.strip(" .\t") for key, _, value in lines if key.strip(" -\t") == field}
    return json.dumps({"criteria_met": stated == {want}})


def grade(text, rubric):
    verdicts = [json.loads(judge(criterion, text)) for criterion in rubric]
    return sum(v["criteria_met"] for v in verdicts) / len(verdicts)


def score(completions, rubric, **_):
    return [grade(*row) for row in zip(completions, rubric)]
