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


def equal(got, want):
    if isinstance(want, (dict, list)):
        return type(got) is type(want) and json.dumps(got) == json.dumps(want)
    return got == want


def one(text, want):
    calls = read_calls(text)
    if len(calls) != 1 or calls[0]["name"] != want["name"]:
        return 0.0
    got = calls[0]["arguments"]
    if got.keys() != want["arguments"].keys():
        return 0.0
    try:
        return float(all(equal(got[key], value) for key, value in want["arguments"].items()))
    except RecursionError:
        return 0.0


def score(completions, expected_call, **_):
    return [one(c, want) for c, want in zip(completions, expected_call)]
