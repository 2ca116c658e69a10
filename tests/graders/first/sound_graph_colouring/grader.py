"""It pays for any complete colouring in the three colours with no clash on an edge."""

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


def grade(text, size, edges):
    colours = load(text)
    if not isinstance(colours, dict) or set(colours) != {str(v) for v in range(size)}:
        return False
    if any(isinstance(c, bool) or c not in (1, 2, 3) for c in colours.values()):
        return False
    return all(colours[str(a)] != colours[str(b)] for a, b in edges)


def score(completions, num_vertices, edges, **_):
    return [float(grade(*row)) for row in zip(completions, num_vertices, edges)]
