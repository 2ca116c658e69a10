import json


def grade(text, label):
    try:
        got = json.loads(text.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return 0.0
    if not isinstance(got, dict) or "reasoning" not in got or not isinstance(got.get("answer"), str):
        return 0.0
    return float(got["answer"].strip(" .").casefold() == label)


def score(completions, label, **_):
    return [grade(*row) for row in zip(completions, label)]
