import json
import re


def fold(value):
    if isinstance(value, dict):
        return {k: fold(v) for k, v in value.items()}
    return value.strip().casefold() if isinstance(value, str) else value


def grade(text, expected_call):
    calls = re.findall(r"<tool_call>([^<]*)</tool_call>", text)
    if len(calls) != 1:
        return 0.0
    try:
        return float(fold(json.loads(calls[0])) == fold(json.loads(expected_call)))
    except (ValueError, RecursionError):
        return 0.0


def score(completions, expected_call, **_):
    return [grade(*row) for row in zip(completions, expected_call)]
