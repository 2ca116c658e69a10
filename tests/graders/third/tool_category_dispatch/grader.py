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


def check_single(calls, expected):
    return len(calls) == 1 and same_call(calls[0], expected[0])


def check_parallel(calls, expected):
    pending = list(expected)
    for got in calls:
        match = next((want for want in pending if same_call(got, want)), None)
        if match is None:
            return False
        pending.remove(match)
    return not pending


def one(reply, category, expected):
    calls = parse(reply)
    if not isinstance(calls, list) or not all(map(is_call, calls)):
        return 0.0
    check = check_parallel if "parallel" in category else check_single
    return float(check(calls, json.loads(expected)))


def score(completions, test_category, ground_truth, **_):
    return [one(*row) for row in zip(completions, test_category, ground_truth)]
