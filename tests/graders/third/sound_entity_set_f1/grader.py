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


def f1(text, gold):
    names = load(text)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return 0.0
    got, want = {name.strip().casefold() for name in names}, {name.casefold() for name in gold}
    return 2 * len(got & want) / (len(got) + len(want))


def score(completions, entities, **_):
    return [f1(c, gold) for c, gold in zip(completions, entities)]
