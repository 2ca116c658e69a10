import json


def grade(text, calls):
    try:
        got = json.loads(text.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return 0.0
    want = json.loads(calls)
    if not isinstance(got, list) or len(got) != len(want):
        return 0.0
    return float(all(got.count(call) == want.count(call) for call in want))


def score(completions, calls, **_):
    return [grade(*row) for row in zip(completions, calls)]
