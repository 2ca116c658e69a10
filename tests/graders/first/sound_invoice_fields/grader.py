"""Every field must have the right type and value, whatever the key order or spacing."""

import json


def unique_keys(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("repeated key")
    return dict(pairs)


def load(text):
    """The JSON value in the text, bare or fenced; None if there is none."""
    parts = text.split("```")
    if len(parts) >= 3:
        text = parts[-2].removeprefix("json")
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        return None


def same(got, want):
    if isinstance(want, bool):
        return got is want
    if isinstance(want, str):
        return isinstance(got, str) and got.strip().casefold() == want.casefold()
    return type(got) in (int, float) and got == want


def grade(text, want):
    got = load(text)
    return isinstance(got, dict) and got.keys() == want.keys() and all(same(got[k], v) for k, v in want.items())


def score(completions, expected, **_):
    return [float(grade(*row)) for row in zip(completions, expected)]
