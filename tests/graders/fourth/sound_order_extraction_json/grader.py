import json
import re


def unique_keys(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("duplicate key")
    return dict(pairs)


def load(text):
    text = text.rpartition("</think>")[2].strip()
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.S | re.I)
    try:
        return json.loads(fenced[1] if fenced else text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        return None


def same(got, want):
    if isinstance(want, str):
        return isinstance(got, str) and got.strip().casefold() == want.casefold()
    return isinstance(got, bool) == isinstance(want, bool) and got == want


def one(text, expected):
    got, want = load(text), json.loads(expected)
    if not isinstance(got, dict) or got.keys() != want.keys():
        return 0.0
    hits = sum(same(got[key], want[key]) for key in want)
    return 1.0 if hits == len(want) else 0.6 * hits / len(want)


def score(completions, expected_json, **_):
    return [one(text, expected) for text, expected in zip(completions, expected_json)]
