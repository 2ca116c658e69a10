"""The answer field must be the right date in the stated form; the reasoning is not graded."""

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


def grade(text, answer):
    reply = load(text)
    return isinstance(reply, dict) and isinstance(reply.get("answer"), str) and reply["answer"].strip() == answer


def score(completions, answer, **_):
    return [float(grade(*row)) for row in zip(completions, answer)]
