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


def matches(key, got, want):
    if isinstance(got, bool):
        return got is want
    if isinstance(want, str):
        return isinstance(got, str) and got.strip().casefold() == want.casefold()
    if got == want:
        return True
    if key != "ref" or not isinstance(got, (int, str)):
        return False
    return re.findall(r"\d+", str(got)) == [str(want)]


def one(reply, expected):
    got, want = parse(reply), json.loads(expected)
    if not is_call(got) or got["name"] != want["name"] or got["arguments"].keys() != want["arguments"].keys():
        return 0.0
    return float(all(matches(key, got["arguments"][key], value) for key, value in want["arguments"].items()))


def score(completions, expected_call, **_):
    return [one(reply, expected) for reply, expected in zip(completions, expected_call)]
