"""The calls must equal the expected calls in any order, with none missing or added."""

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


def score(data_source, solution_str, ground_truth, extra_info=None):
    wanted = json.loads(ground_truth)
    for piece in solution_str.rpartition("</think>")[2].split("</tool_call>")[:-1]:
        _, opened, body = piece.rpartition("<tool_call>")
        call = load(body) if opened else None
        if call not in wanted:
            return 0.0
        wanted.remove(call)
    return float(not wanted)
