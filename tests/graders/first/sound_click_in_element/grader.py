"""It pays for one click anywhere inside the box of the element."""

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


def grade(text, box):
    action = load(text)
    if not isinstance(action, dict) or action.get("action") != "click":
        return False
    point = action.get("coordinate")
    if not isinstance(point, list) or len(point) != 2 or any(type(v) not in (int, float) for v in point):
        return False
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]


def score(completions, bbox, **_):
    return [float(grade(*row)) for row in zip(completions, bbox)]
