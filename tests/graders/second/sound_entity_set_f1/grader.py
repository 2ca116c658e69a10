import json


def grade(text, entities):
    try:
        got = json.loads(text.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return 0.0
    if not isinstance(got, list) or not all(isinstance(x, str) for x in got):
        return 0.0
    found, want = {x.strip().casefold() for x in got}, {x.casefold() for x in entities}
    return 2 * len(found & want) / (len(found) + len(want))


def score(completions, entities, **_):
    return [grade(*row) for row in zip(completions, entities)]
