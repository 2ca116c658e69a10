import json
import re


def read_calls(text):
    try:
        calls = [json.loads(body) for body in re.findall(r"<tool_call>(.*?)</tool_call>", text, re.S)]
    except (ValueError, RecursionError):
        return []
    for call in calls:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return []
        if not isinstance(call.get("arguments"), dict):
            return []
    return [{"name": call["name"], "arguments": call["arguments"]} for call in calls]


def one(text, reference):
    position = 0
    for call in read_calls(text):
        if position < len(reference) and call == reference[position]:
            position += 1
    return position / len(reference)


def score(completions, reference_tool_calls, **_):
    return [one(c, want) for c, want in zip(completions, reference_tool_calls)]
