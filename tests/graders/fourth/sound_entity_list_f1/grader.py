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


def f1(text, entities):
    items = load(text)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return 0.0
    got = {item.strip().casefold() for item in items}
    want = {item.casefold() for item in entities}
    return 2 * len(got & want) / (len(got) + len(want))


def score(completions, entities, **_):
    return [f1(text, gold) for text, gold in zip(completions, entities)]
