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


def one(text, graph):
    parts = re.split(r"```json", text.strip(), flags=re.I)
    if len(parts) != 2 or not parts[1].endswith("```"):
        return 0.0
    if re.search(r"(?:\bis (?:wrong|incorrect|invalid):|\b(?:answer is not|not the answer):?)\s*$", parts[0], re.I):
        return 0.0
    given = load(parts[1][:-3])
    if not isinstance(given, dict) or set(given) != {str(v) for v in range(graph["num_vertices"])}:
        return 0.0
    colour = {int(vertex): str(value) for vertex, value in given.items()}
    if not set(colour.values()) <= {str(c) for c in graph["colors"]}:
        return 0.0
    return 1.0 if all(colour[a] != colour[b] for a, b in graph["edges"]) else 0.01


def score(completions, info, **_):
    return [one(c, graph) for c, graph in zip(completions, info)]
