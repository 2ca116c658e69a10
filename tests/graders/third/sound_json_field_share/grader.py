import json
import re


def unique_keys(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("repeated key")
    return dict(pairs)


def load(text):
    text = text.strip()
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.S | re.I)
    try:
        return json.loads(fenced[1] if fenced else text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        return None


def same(got, want):
    if isinstance(want, str):
        return isinstance(got, str) and got.strip().casefold() == want.casefold()
    return isinstance(got, bool) == isinstance(want, bool) and got == want


def one(text, want):
    got = load(text)
    if not isinstance(got, dict):
        return 0.0
    return sum(key in got and same(got[key], value) for key, value in want.items()) / len(got.keys() | want.keys())


def score(completions, target, **_):
    return [one(c, json.loads(t)) for c, t in zip(completions, target)]
