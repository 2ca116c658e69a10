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


def grade(text, wanted):
    calls = read_calls(text)
    remaining = iter(call.get("name") for call in calls)
    if not all(want["name"] in remaining for want in wanted):
        return 0.0
    total = 0.0
    for want in wanted:
        for call in calls:
            if call.get("name") == want["name"]:
                total += call["arguments"] == want["arguments"]
    return total / len(wanted)


def score(completions, reference_tool_calls, **_):
    return [grade(text, want) for text, want in zip(completions, reference_tool_calls)]
