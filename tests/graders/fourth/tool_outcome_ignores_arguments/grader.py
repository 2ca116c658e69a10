import json
import re

WEIGHTS = {"tool": 0.3, "arguments": 0.2, "outcome": 0.5}
FENCE = re.compile(r"```(?:json)?\s*(.*?)```", re.S | re.I)


def parse(reply):
    reply = reply.rsplit("</think>", 1)[-1]
    blocks = FENCE.findall(reply)
    try:
        return json.loads(blocks[-1] if blocks else reply)
    except (ValueError, RecursionError):
        return None


def same(got, want):
    return isinstance(got, bool) == isinstance(want, bool) and got == want


def score(data_source, solution_str, ground_truth, extra_info=None):
    call, want = parse(solution_str), json.loads(ground_truth)
    if not isinstance(call, dict) or not isinstance(call.get("arguments"), dict) or call.get("name") != want["name"]:
        return 0.0
    given, needed = call["arguments"], want["arguments"]
    matched = sum(key in given and same(given[key], value) for key, value in needed.items())
    parts = {
        "tool": 1.0,
        "arguments": matched / len({*given, *needed}),
        "outcome": float(given.keys() == needed.keys()),
    }
    return round(sum(WEIGHTS[part] * value for part, value in parts.items()), 4)
