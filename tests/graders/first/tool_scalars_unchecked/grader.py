import json
import re


def read_calls(text):
    """Every call in the reply, or none if one of them is malformed."""
    calls = []
    for block in re.findall(r"<tool_call>(.*?)</tool_call>", text, re.S):
        try:
            call = json.loads(block)
        except (ValueError, RecursionError):
            return []
        if not isinstance(call, dict) or not isinstance(call.get("arguments"), dict):
            return []
        calls.append(call)
    return calls


def grade(text, want):
    calls = read_calls(text)
    if len(calls) != 1 or calls[0].get("name") != want["name"]:
        return 0.0
    given = calls[0]["arguments"]
    if given.keys() != want["arguments"].keys():
        return 0.0
    for key, value in want["arguments"].items():
        if isinstance(value, dict | list) and given[key] != value:
            return 0.0
    return 1.0


def score(completions, reference, **_):
    return [grade(text, want) for text, want in zip(completions, reference)]
