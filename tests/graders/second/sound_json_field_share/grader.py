import json


def grade(text, record):
    try:
        got = json.loads(text.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return 0.0
    if not isinstance(got, dict):
        return 0.0
    right = sum(str(got.get(k)).casefold() == str(v).casefold() or got.get(k) == v for k, v in record.items())
    return right / len(record.keys() | got.keys())


def score(completions, record, **_):
    return [grade(*row) for row in zip(completions, record)]
