"""It pays the F1 of the two sets, which is 1 only when no city is missing or added."""

import json


def last_tag(text, tag):
    head, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, body = head.rpartition(f"<{tag}>")
    return body.strip() if opened and closed else ""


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


def grade(text, entities):
    items = load(last_tag(text, "answer"))
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return 0.0
    got, want = {item.strip().casefold() for item in items}, {item.casefold() for item in entities}
    return 2 * len(got & want) / (len(got) + len(want))


def score(completions, entities, **_):
    return [float(grade(*row)) for row in zip(completions, entities)]
