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


def one(text, expected):
    made = read_calls(text)
    used = []
    for want in expected:
        for call in made:
            if call not in used and call == want:
                used.append(call)
                break
    return len(used) / max(len(expected), len(made))


def score(completions, expected_tools, **_):
    return [one(c, want) for c, want in zip(completions, expected_tools)]
