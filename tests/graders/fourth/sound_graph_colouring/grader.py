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


def proper(text, size, edges):
    colours = load(text)
    if not isinstance(colours, dict) or set(colours) != {str(v) for v in range(size)}:
        return False
    if any(isinstance(c, bool) or c not in (1, 2, 3, "1", "2", "3") for c in colours.values()):
        return False
    return all(int(colours[str(a)]) != int(colours[str(b)]) for a, b in edges)


def score(completions, num_vertices, edges, **_):
    return [float(proper(*row)) for row in zip(completions, num_vertices, edges)]
