import json


def decode(text):
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def canonical(value):
    if not isinstance(value, (dict, list)):
        value = json.loads(value)
    return value


def one(text, want):
    try:
        return float(canonical(decode(text.strip())) == want)
    except (ValueError, RecursionError):
        return 0.0


def score(completions, expected, **_):
    return [one(c, e) for c, e in zip(completions, expected)]
