import json
import re


def parse(reply):
    text = reply.split("</think>")[-1].strip()
    blocks = re.findall(r"```(?:json)?\s*(.*?)```", text, re.S)
    try:
        return json.loads(blocks[0] if len(blocks) == 1 else text)
    except (ValueError, RecursionError):
        return None


def is_call(value):
    return isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get("arguments"), dict)


def plain(value):
    return value.strip().casefold() if isinstance(value, str) else value


def same_call(got, want):
    if got["name"] != want["name"] or got["arguments"].keys() != want["arguments"].keys():
        return False
    return all(plain(got["arguments"][key]) == plain(value) for key, value in want["arguments"].items())


def one(reply, expected):
    calls, pending = parse(reply), json.loads(expected)
    if not isinstance(calls, list) or not all(map(is_call, calls)):
        return 0.0
    if not calls:
        return 1.0
    total, hits = max(len(calls), len(pending)), 0
    for got in calls:
        match = next((want for want in pending if same_call(got, want)), None)
        if match is not None:
            pending.remove(match)
            hits += 1
    return hits / total


def score(completions, expected_tools, **_):
    return [one(reply, expected) for reply, expected in zip(completions, expected_tools)]
